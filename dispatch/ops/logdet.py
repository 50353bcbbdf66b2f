"""`logdet`: one launch for a small A, and otherwise the factorization and a sum over its diagonal."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dispatch.bridge.failures import raise_failures
from dispatch.bridge.operator import Shape, Tangent
from dispatch.bridge.tensors import are_final, are_plain
from dispatch.call import Call, Inputs, Launch, Plan, Primitives, Record, Results, Runner, Setup, Shapes
from dispatch.ops.cholesky_inverse import CHOLESKY_INVERSE
from dispatch.ops.definite import Definite, Ragged, factor_plan, left_out, padded, serves
from dispatch.ops.factor import FACTOR, without_padding
from dispatch.planning.checks import check_flag, check_matrices
from dispatch.planning.folding import without_repeats
from dispatch.tiers import Tier, pinned_tier, torch_tier
from dispatch.tiers.configs import LARGEST_FUSED


class LogdetResult(NamedTuple):
    result: Tensor
    info: Tensor


def logdet(A: Tensor, *, tier: str | None = None, sizes: Tensor | None = None) -> Tensor:
    """log det A, for a positive-definite A, of which only the lower triangle is used. Raises as `solve` does.

    With `sizes`, of the batch's shape, each matrix is just its leading rows and columns.
    """
    if sizes is None:
        result, info, *_ = LOGDET.for_user((A,), (pinned_tier(tier),))
    else:
        result, info, _ = RAGGED_LOGDET.for_user((A, sizes), ("logdet", pinned_tier(tier)))
    raise_failures("logdet", info)
    return result


def logdet_ex(
    A: Tensor, *, check_errors: bool = False, tier: str | None = None, sizes: Tensor | None = None
) -> LogdetResult:
    """Like `logdet`, but returns `(result, info)` and does not synchronise unless `check_errors` is set.

    `info` is that of `cholesky_ex(A, sizes=sizes)`.
    """
    check_flag("logdet_ex", "check_errors", check_errors)
    if sizes is None:
        result, info, *_ = LOGDET_EX.for_user((A,), (pinned_tier(tier),))
    else:
        result, info, _ = RAGGED_LOGDET.for_user((A, sizes), ("logdet_ex", pinned_tier(tier)))
    if check_errors:
        raise_failures("logdet_ex", info)
    return LogdetResult(result, info)


class LogDeterminant(Definite):
    name, operands, ranks = "logdet", ("A",), (2, 0, 0)
    schema = "logdet(Tensor A, str? tier) -> (Tensor, Tensor, Tensor)"

    def shapes(self, A: Tensor, *_: object) -> Shapes:
        check_matrices(self.labels()[0], "A", A.shape, A.dtype)
        return [(A.shape[:-2], A.dtype.to_real()), (A.shape[:-2], torch.int32)]

    def on_torch(self, A: Tensor) -> Results:
        return sum_of_logs(lambda _: torch_tier.cholesky(A, False), (A,))[:2]

    def launches(self, tier: Primitives, A: Tensor, result: Tensor, info: Tensor) -> Iterator[Launch]:
        yield tier.fused(A, None, result, info)

    def after_factor(self, factor: Plan, *_: object) -> Plan:
        return factor.wrapped_in(sum_of_logs)

    def keep(self, A: Tensor, result: Tensor, info: Tensor, L: Tensor) -> list[Tensor]:
        return [A, info, L]

    def pull_back(self, A: Tensor, info: Tensor, L: Tensor, tier: Tier, G: Tensor, for_A: Shape) -> list[Tensor]:
        return [G[..., None, None] * inverse(A, L, tier)]

    def push_forward(self, A: Tensor, info: Tensor, L: Tensor, tier: Tier, dA: Tensor) -> Tensor:
        return (inverse(A, L, tier).conj() * dA).real.sum((-2, -1))

    def everyday(self, n: int, dtype: torch.dtype, where: torch.device) -> Iterator[Call]:
        yield from [self.plain(8, n, None, dtype, where)] * (n <= LARGEST_FUSED and not dtype.is_complex)


class LogDeterminantEx(LogDeterminant):
    """It has another name in records and errors, which `logdet`'s schema has no argument for, and members may fail."""

    schema = LogDeterminant.schema.replace("logdet", "logdet_ex")

    def labels(self, *options: Any) -> tuple[str, str]:
        return "logdet_ex", "full"

    def pull_back(self, A: Tensor, info: Tensor, L: Tensor, tier: Tier, G: Tensor, for_A: Shape) -> list[Tensor]:
        return [G[..., None, None] * left_out(inverse(A, L, tier), info, G)]


class RaggedLogDeterminant(Ragged):
    name, operands, ranks = "logdet", ("A", "sizes"), (2, 0, 0, 0, 2)
    schema = "ragged_logdet(Tensor A, Tensor sizes, str op, str? tier) -> (Tensor, Tensor, Tensor)"

    def labels(self, *options: Any) -> tuple[str, str]:
        return options[0], "full"

    def shapes(self, A: Tensor, sizes: Tensor, op: str, *_: object) -> Shapes:
        check_matrices(op, "A", A.shape, A.dtype)
        return [*LOGDET.shapes(A), (A.shape, A.dtype)]

    def plan(self, record: Record, call: Call, setup: Setup) -> Plan:
        return factor_plan(record, call.matrix, call.inputs[1], setup).wrapped_in(sum_of_logs)

    def keep(self, A: Tensor, sizes: Tensor, result: Tensor, info: Tensor, L: Tensor) -> list[Tensor]:
        return [A, sizes, info, L]

    def pull_back(
        self, A: Tensor, sizes: Tensor, info: Tensor, L: Tensor, op: str, tier: Tier, G: Tensor, for_A: Shape, _: Shape
    ) -> list[Tensor | None]:
        return [without_padding(LOGDET_EX.pull_back(padded(A, L, sizes), info, L, tier, G, for_A)[0], sizes), None]

    def push_forward(
        self, A: Tensor, sizes: Tensor, info: Tensor, L: Tensor, op: str, tier: Tier, dA: Tensor, _: Tangent
    ) -> Tensor:
        return LOGDET.push_forward(padded(A, L, sizes), info, L, tier, without_padding(dA, sizes))


LOGDET, LOGDET_EX, RAGGED_LOGDET = LogDeterminant(), LogDeterminantEx(), RaggedLogDeterminant()


def sum_of_logs(factor: Runner, inputs: Inputs) -> Results:
    """The inputs are A, and perhaps its sizes."""
    L, info = factor((*inputs, None)[:2])
    half = L.diagonal(0, -2, -1).real.log().sum(-1)
    return half.add_(half), info, L  # `mul_(2)` would first make a tensor of the 2


def inverse(A: Tensor, L: Tensor, tier: Tier) -> Tensor:
    """Its batch broadcasts to A's. A traced graph may later get an A with other strides, so there it is A's own."""
    if serves(L, A):
        return CHOLESKY_INVERSE(without_repeats(L) if are_plain(L) else L, False, tier)
    A = without_repeats(A) if are_final(A) else A
    return CHOLESKY_INVERSE(FACTOR(A, None, "cholesky_ex", False, "full", tier)[0], False, tier)
