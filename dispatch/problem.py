"""Everything about a call that can change its launches. A `Problem` is the exact key of the plan cache."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from dispatch.internals import read_address

ALIGNMENT = 16  # bytes: the widest memory access of any kernel

# Strides, and the distance in bytes from an aligned address.
Placement = tuple[tuple[int, ...], int]


class Problem(NamedTuple):
    op: str
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    source: Placement
    out: Placement | None  # None for a new, contiguous result
    upper: bool
    precision: str
    tier: str | None
    ragged: bool = False  # whether the call has `sizes`

    @property
    def n(self) -> int:
        return self.shape[-1]

    @property
    def batch(self) -> int:
        return self.shape[:-2].numel()

    @property
    def source_needs_copy(self) -> bool:
        """Kernels take one batch stride. Any other source is copied to the factor's place and factored there."""
        return member_stride(self.shape, self.source[0]) is None


def placement_of(tensor: torch.Tensor) -> Placement:
    return tensor.stride(), read_address(tensor) % ALIGNMENT


@functools.lru_cache(maxsize=1024)
def member_stride(shape: torch.Size, strides: tuple[int, ...]) -> int | None:
    """The one stride that steps through all batch dimensions, if there is one."""
    steps = [(size, stride) for size, stride in zip(shape[:-2], strides, strict=False) if size > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in zip(steps, steps[1:], strict=False)):
        return None
    return steps[-1][1] if steps else 0


def stand_in(shape: Sequence[int], dtype: torch.dtype, placement: Placement | None = None) -> torch.Tensor:
    """A meta tensor that is placed like a real one, or like a new one."""
    tensor = torch.empty(shape, dtype=dtype, device="meta")
    return tensor if placement is None else tensor.as_strided(shape, placement[0], placement[1] // dtype.itemsize)


def as_batch(tensor: torch.Tensor) -> torch.Tensor:
    """A view with one batch dimension. The tensor must have a `member_stride`."""
    member = member_stride(tensor.shape, tensor.stride())
    assert member is not None
    return tensor.as_strided((tensor.shape[:-2].numel(), *tensor.shape[-2:]), (member, *tensor.stride()[-2:]))


def plain_problem(batch: int, n: int, dtype: torch.dtype, device: torch.device, upper: bool = False) -> Problem:
    """A contiguous batch, for tools that plan without a tensor."""
    return Problem("cholesky", torch.Size((batch, n, n)), dtype, device, ((n * n, n, 1), 0), None, upper, "full", None)
