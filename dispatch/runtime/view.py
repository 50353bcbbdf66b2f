"""What the planner has in place of a tensor: its shape and its place in memory, as integers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

ALIGNMENT = 16  # bytes: the widest memory access of any kernel
PassesForTensor: Any = object  # a base of unknown type, so that a type checker lets a launcher take a `View`


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(size or 1 for size in shape[dim + 1 :]) for dim in range(len(shape)))


def one_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """The one stride that steps through all these dimensions, if there is one."""
    steps = [(size, stride) for size, stride in zip(shape, strides, strict=False) if size > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in zip(steps, steps[1:], strict=False)):
        return None
    return steps[-1][1] if steps else 0


def has_one_batch_stride(matrices: torch.Tensor) -> bool:
    """Kernels take no other batch."""
    return matrices.dim() <= 3 or one_stride(matrices.shape[:-2], matrices.stride()) is not None


@dataclass(eq=False)
class Memory:
    """One allocation, which all its views share."""

    size: int = 0  # in bytes; known only for scratch


@dataclass(frozen=True)
class View(PassesForTensor):
    """Has those of a tensor's methods that the planner and the kernels' launchers use."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    offset: int = 0  # in elements, from an aligned address
    memory: Memory = field(default_factory=Memory, compare=False)

    @staticmethod
    def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "View":
        return View(
            tuple(shape), contiguous_strides(shape), dtype, device, 0, Memory(math.prod(shape) * dtype.itemsize)
        )

    def new_empty(self, *shape: Any, dtype: torch.dtype | None = None) -> "View":
        return View.empty(shape[0] if isinstance(shape[0], tuple) else shape, dtype or self.dtype, self.device)

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def element_size(self) -> int:
        return self.dtype.itemsize

    def storage_offset(self) -> int:
        return self.offset

    def data_ptr(self) -> int:
        """As if its memory began at address 0."""
        return self.offset * self.dtype.itemsize

    def as_strided(self, shape: Sequence[int], strides: Sequence[int]) -> "View":
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def resize_(self, count: int) -> "View":
        self.memory.size = count * self.dtype.itemsize
        return self.as_strided([count], [1])

    def permute(self, *dims: int) -> "View":
        return self.as_strided([self.shape[dim] for dim in dims], [self.strides[dim] for dim in dims])

    @property
    def mT(self) -> "View":
        return self.permute(*range(self.dim() - 2), -1, -2)

    def expand(self, shape: Sequence[int]) -> "View":
        added = len(shape) - self.dim()
        own = zip(shape[added:], self.shape, self.strides, strict=True)
        return self.as_strided(shape, [0] * added + [stride if new == old else 0 for new, old, stride in own])

    def flatten(self, first: int, last: int) -> "View":
        """Like torch's, a new tensor if those dimensions have no one stride."""
        end = last % self.dim() + 1
        shape = (*self.shape[:first], math.prod(self.shape[first:end]), *self.shape[end:])
        if (stride := one_stride(self.shape[first:end], self.strides[first:end])) is None:
            return self.new_empty(shape)
        return self.as_strided(shape, (*self.strides[:first], stride, *self.strides[end:]))

    def __getitem__(self, index: Any) -> "View":
        """Takes integers and slices that lie inside the view, for its leading dimensions."""
        cuts = index if isinstance(index, tuple) else (index,)
        shape, strides, offset = [], [], self.offset
        for cut, size, stride in zip(cuts, self.shape, self.strides, strict=False):
            start = cut if not isinstance(cut, slice) else 0 if cut.start is None else cut.start
            offset += start * stride
            if isinstance(cut, slice):
                shape.append((size if cut.stop is None else cut.stop) - start)
                strides.append(stride)
        rest = slice(len(cuts), None)
        return replace(self, shape=(*shape, *self.shape[rest]), strides=(*strides, *self.strides[rest]), offset=offset)
