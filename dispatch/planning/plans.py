"""Make a `Call` ready to run on one tier.

A runner takes the inputs, and then a place for each result that is not to be new. Sizes reach it as arguments of a
`partial`; `traced` says why.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

from dispatch.call import Call
from dispatch.planning.folding import Folding, folding_for
from dispatch.planning.limits import check_grids
from dispatch.planning.routes import primitives_of
from dispatch.records import FrozenMapping, Kernel, Record
from dispatch.runtime import runners
from dispatch.runtime.program import Inputs, Place, Program, Results, Runner
from dispatch.runtime.view import Memory, View, one_stride
from dispatch.tiers.configs import Setup
from dispatch.tiers.known_answers import check_products


class Plan(NamedTuple):
    record: Record
    run: Runner


def make_plan(tier: str, call: Call, setup: Setup) -> Plan:
    (name, precision), matrix, nothing = call.op.labels(*call.options), call.matrix, FrozenMapping()
    details = nothing if call.columns is None else FrozenMapping(columns=call.columns)
    record = Record(name, tier, (), matrix.shape, matrix.dtype, matrix.device, precision, nothing, (), details)
    return getattr(call.op, "plan", direct_plan)(record, call, setup)


def direct_plan(record: Record, call: Call, setup: Setup) -> Plan:
    """The operation's `launches` or its `on_torch`, after whatever rearranging its operands need."""
    if (result := call.results()[0]).numel() == 0:
        return Plan(record, partial(run_nothing, result.shape))
    if folding := folding_for(call, record.tier):
        joined = call._replace(inputs=(folding.distinct(call.matrix), folding.fold(call.inputs[1])), out=None)
        record, inner = direct_plan(record, joined, setup)
        return Plan(record, partial(run_folded, folding, inner))
    if record.tier == "torch":
        kernel = Kernel(call.op.torch_kernel(record.device), "torch")
        return torch_plan(replace(record, kernels=(kernel,)), call, call.op.on_torch)
    whole = [broadcast(view, rank, call.batch()) for view, rank in zip(call.inputs, call.op.ranks, strict=False)]
    copies = [view.shape if view and one_stride(call.batch(), view.strides) is None else None for view in whole]
    if not any(copies):
        return compiled_plan(record, program_for(record.tier, call, setup), setup)
    inputs = tuple(view.new_empty(shape) if shape else view for view, shape in zip(call.inputs, copies, strict=True))
    record, inner = direct_plan(record, call._replace(inputs=inputs), setup)
    return Plan(record, partial(run_on_copies, copies, inner))


def torch_plan(record: Record, call: Call, function: Callable[..., Any]) -> Plan:
    """From a function that always makes new results."""
    new = call._replace(out=None).results()[0]
    return Plan(record, partial(run_on_torch, function, call.options, new.shape, new.strides))


def run_nothing(shape: Any, inputs: Inputs, out: Place = None) -> Results:
    return (inputs[0].new_empty(shape) if out is None else out,)


def run_on_torch(
    function: Callable[..., Any], options: tuple[Any, ...], shape: Any, strides: Any, inputs: Inputs, *places: Place
) -> Results:
    results = function(*inputs, *options)
    results = results if isinstance(results, tuple) else (results,)
    if (not places or places[0] is None) and results[0].stride() != strides:
        first = results[0].contiguous()  # which leaves the stride of a dimension of size 1 as it finds it
        results = first.as_strided_(shape, strides) if 1 in shape else first, *results[1:]
    if not places:
        return results
    return tuple(result if place is None else place.copy_(result) for result, place in zip_longest(results, places))


def run_folded(folding: Folding, inner: Runner, inputs: Inputs, out: Place = None) -> Results:
    matrix, B = inputs
    X, *info = inner((folding.distinct(matrix), folding.fold(B)))
    return folding.unfold(X, out), *(each.view(matrix.shape[:-2]).clone() for each in info)


def run_on_copies(shapes: list[Any], inner: Runner, inputs: Inputs, *places: Place) -> Results:
    """Kernels take one batch stride for each tensor. Inputs that have none are copied first."""
    pairs = zip(inputs, shapes, strict=True)
    return inner(tuple(tensor.expand(shape).contiguous() if shape else tensor for tensor, shape in pairs), *places)


def broadcast(view: Any, rank: int, batch: tuple[int, ...]) -> Any:
    return view and view.expand((*batch, *view.shape[view.dim() - rank :]))


def program_for(tier: str, call: Call, setup: Setup) -> Program:
    batch, primitives = call.batch(), primitives_of(tier)(setup, math.prod(call.batch()), call.matrix)

    def as_batch(view: View, rank: int) -> View:
        whole, count = broadcast(view, rank, batch), math.prod(batch)
        member = 1 if rank == 0 and count == 1 else one_stride(batch, whole.strides)  # 1 saves a compiled variant
        return whole.as_strided((count, *whole.shape[len(batch) :]), (member, *whole.strides[len(batch) :]))

    # The caller may give one tensor twice, but need not do so the next time.
    inputs, results = (
        [view and replace(view, memory=Memory()) for view in each] for each in (call.inputs, call.results())
    )
    batches = [view and as_batch(view, rank) for view, rank in zip(inputs + results, call.op.ranks, strict=False)]
    launches = list(call.op.launches(primitives, *batches, *call.options))
    launches = [*primitives.prologue(), *launches]
    config = FrozenMapping(**primitives.numbers if len(launches) > 1 else {})  # a single launch has nothing to tune
    return Program(launches, [view for view in inputs if view], results, config)


def compiled_plan(record: Record, program: Program, setup: Setup) -> Plan:
    """Completes the record with the program's kernels."""
    device = setup.device
    check_grids(record.op, program, device)
    check_products(program.launches, record.device, device)
    make_runner = runners.interpreted_runner if device.interpreted or setup.emulated else runners.native_runner
    functions = dict.fromkeys(kernel.fn for kernel, _, _ in program.launches)
    kernels = tuple(Kernel(each.__name__, each.__module__.partition("_kernels")[0]) for each in functions)
    return Plan(replace(record, kernels=kernels, config=program.config), make_runner(program, record.device, device))
