"""The way of a call on plain tensors: find its plan, run it, and write its record.

`options` are the operation's, and then the pinned tier or None. The plan comes from a cache:

    the same shapes and strides as a recent call        its plan
    other numbers, but the same decisions               a plan from that family's function; see `traced`
    anything else                                       the planner runs, and leaves a new family

Only a likelihood that a loop repeats skips even the cache: see `latest`.
"""

import functools
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, TypeVar

import torch

from dispatch import records
from dispatch.call import Call, Inputs, Op, Plan, Results
from dispatch.planning.selection import FAMILY_CACHES, PLAN_CACHES, is_deferred, is_overtaken, retry_if_due, select
from dispatch.planning.traced import Trace
from dispatch.runtime.internals import read_address
from dispatch.runtime.program import ALIGNMENT, View

MOST_PLANS = MOST_KINDS = 1024  # the least recently used one goes, so memory is bounded
MOST_FAMILIES = 128  # of one kind

Planned = TypeVar("Planned")
Description = tuple[Any, ...] | None


def describe(tensor: torch.Tensor | None) -> Description:
    """All of a tensor that can change a plan. A plain tuple, since a warm call has no time to build an object."""
    if tensor is None:
        return None
    return (
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.device,
        read_address(tensor) % ALIGNMENT,
        tensor.is_conj(),
    )


def call_of(op: Op, options: tuple[Any, ...], kind: list[Any], numbers: Iterator[int]) -> Call:
    def view(rank: int, dtype: torch.dtype, device: torch.device, misalignment: int, conjugated: bool) -> Any:
        shape, strides = tuple(islice(numbers, rank)), tuple(islice(numbers, rank))
        return View(shape, strides, dtype, device, misalignment // dtype.itemsize, conjugated=conjugated)

    out, *inputs = (each and view(each[0], *each[1]) for each in kind)
    return Call(op, tuple(inputs), options[:-1], options[-1], out)


def cached(make: Callable[[Call], Planned]) -> Callable[..., Planned]:
    """Returns a function of an `Op`, its options and the tier, and the descriptions of `out` and of each input."""

    @functools.lru_cache(MOST_KINDS)
    def families_of(*kind: Any) -> list[Callable[..., Planned]]:
        """A kind is a call but for its sizes and strides. The family that was used last comes first."""
        return []

    @functools.lru_cache(MOST_PLANS)
    def plan_for(op: Op, options: tuple[Any, ...], *tensors: Description) -> Planned:
        numbers: list[int] = []
        kind: list[Any] = []
        for tensor in tensors:
            if tensor is not None:
                numbers += *tensor[0], *tensor[1]
            kind.append(tensor and (len(tensor[1]), tensor[2:]))
        families = families_of(op, options, *kind)
        for family in tuple(families):
            if (plan := family(*numbers)) is NotImplemented:
                continue
            if not is_overtaken(getattr(plan, "run", None)):
                break
            families[:] = [other for other in families if other is not family]
        else:
            trace = Trace(numbers)
            family = trace.function(make(call_of(op, options, kind, iter(trace.inputs))))
            plan = family(*numbers)
        if families[:1] != [family]:  # two threads at once can only lose a family, which is then made again
            families[:] = [family, *(other for other in families if other is not family)][:MOST_FAMILIES]
        return plan

    FAMILY_CACHES.append(families_of)
    PLAN_CACHES.append(plan_for)
    return plan_for


plan_for = cached(select)  # `select` runs only for the first call of a family of shapes


def run(op: Op, inputs: Inputs, options: tuple[Any, ...]) -> Results:
    record, replay = plan_for(op, options, None, *map(describe, inputs))
    results = replay(inputs)
    records.write(record)
    return results


def plan(op: Op, inputs: Inputs, options: tuple[Any, ...], out: torch.Tensor | None = None) -> Plan:
    """For a caller that has more to do between those steps. Kernels must be able to write to `out`."""
    return plan_for(op, options, describe(out), *map(describe, inputs))


def run_on_kernels(op: Op, inputs: Inputs, options: tuple[Any, ...]) -> Results:
    """For a derivative's steps as one plan, which saves host time. Returns nothing if no kernel of ours would run.

    If they are only not compiled yet, it runs `on_torch`, as the separate steps would ask for yet other kernels.
    """
    record, replay = plan(op, inputs, options)
    if (record.tier == "torch" and not is_deferred(replay)) or not record.kernels:
        retry_if_due(replay)  # as running it would have
        return ()
    results = replay(inputs)
    records.write(record)
    return results
