"""What `solve` and `logdet` share. Their matrix is not factored yet, and its gradient is Hermitian.

Besides `info`, each operator returns the factor of a large A, which spares the backward pass a second factorization.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from dispatch.bridge.operator import Operator
from dispatch.bridge.tensors import is_tracked
from dispatch.call import Call, Shapes
from dispatch.ops.factor import FACTOR
from dispatch.ops.kept_factor import is_kept, shape_for, with_kept_factor
from dispatch.planning.execution import run
from dispatch.planning.folding import repeats_work, without_repeats
from dispatch.planning.plans import Plan, direct_plan, make_plan
from dispatch.records import Record
from dispatch.runtime.program import Inputs, Results, Runner
from dispatch.tiers.configs import LARGEST_FUSED, Setup


class Definite(Operator):
    """A plan returns the factor too, if it stored one. That has one member for all that `expand` made of a matrix."""

    factors = True
    after_factor: Callable[..., Plan]  # from the record, the call, the setup and the plan of the factorization

    def plan(self, record: Record, call: Call, setup: Setup) -> Plan:
        (A, *B), shape = call.inputs, call.results()[0].shape
        if repeats_work(call, record.tier):
            inputs = without_repeats(A), *(each.expand(shape) for each in B)
            record, inner = self.plan(record, call._replace(inputs=inputs), setup)
            return Plan(record, partial(once_for_repeats, shape, inner))
        if record.tier != "torch" and math.prod(shape) > 0 and 0 < call.n <= LARGEST_FUSED:
            return direct_plan(record, call, setup)
        factor = Call(FACTOR, (A, None), (record.op, False, "full"), record.tier)
        return self.after_factor(record, call, setup, make_plan(record.tier, factor, setup))

    def compute(self, inputs: Inputs, options: tuple[Any, ...], tracked: bool = True) -> Results:
        results = run(self, inputs, options)
        return with_kept_factor(results, inputs[0], is_kept(inputs[0]), options[-1]) if tracked else results[:2]

    def declared(self, A: Tensor, *rest: Any) -> Shapes:
        return [*self.shapes(A, *rest), (shape_for(A, is_kept(A)), A.dtype)]

    def as_declared(self, results: Results) -> Results:
        """Compiled code asserts the factor's strides, and Inductor's disk cache keeps such code across our releases."""
        result, info, L = results
        return result, info, L.contiguous()


def once_for_repeats(shape: Sequence[int], inner: Runner, inputs: Inputs) -> Results:
    A, *B = inputs
    result, info, *L = inner((without_repeats(A), *(each.expand(shape) for each in B)))
    return result if B else result.expand(shape).contiguous(), info.expand(A.shape[:-2]).contiguous(), *L


def serves(L: Tensor, A: Tensor) -> bool:
    """The stored factor has no derivatives, so it cannot stand for an A that is being differentiated again."""
    return L.shape[-1] > 0 and not is_tracked(A)
