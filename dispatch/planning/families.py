"""The cache of plans. A shape that is new to it costs some arithmetic, if the planner has seen one like it.

the same shapes and strides as a recent call        its plan
other numbers, but the same decisions               a plan from that family's function; see `traced`
anything else                                       the planner runs, and leaves a new family
"""

import functools
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, TypeVar

import torch

from dispatch.call import Call, Op
from dispatch.planning.traced import Trace
from dispatch.runtime.internals import read_address
from dispatch.runtime.view import ALIGNMENT, View

MOST_PLANS = MOST_KINDS = 1024  # the least recently used one goes, so memory is bounded
MOST_FAMILIES = 128  # of one kind

Planned = TypeVar("Planned")
Description = tuple[Any, ...] | None
_caches: list[Any] = []


def describe(tensor: torch.Tensor | None) -> Description:
    """All of a tensor that can change a plan. A plain tuple, since a warm call has no time to build an object."""
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, read_address(tensor) % ALIGNMENT


def call_of(op: Op, options: tuple[Any, ...], kind: list[Any], numbers: Iterator[int]) -> Call:
    def view(rank: int, dtype: torch.dtype, device: torch.device, misalignment: int) -> Any:
        shape, strides = tuple(islice(numbers, rank)), tuple(islice(numbers, rank))
        return View(shape, strides, dtype, device, misalignment // dtype.itemsize)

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
        for family in families:
            if (plan := family(*numbers)) is not NotImplemented:
                break
        else:
            trace = Trace(numbers)
            family = trace.function(make(call_of(op, options, kind, iter(trace.inputs))))
            plan = family(*numbers)
        if families[:1] != [family]:  # two threads at once can only lose a family, which is then made again
            families[:] = [family, *(other for other in families if other is not family)][:MOST_FAMILIES]
        return plan

    _caches.extend((families_of, plan_for))
    return plan_for


def forget_plans() -> None:
    """Compiled kernels are kept elsewhere, and stay."""
    for cache in _caches:
        cache.cache_clear()
