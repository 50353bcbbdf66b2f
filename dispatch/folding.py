"""Members of a batch that share one matrix are one system with more columns.

    T of (n, n),  B of (b, n, k)      becomes      T of (n, n),  B of (n, b k)

That reads T once and fills the tensor cores' tiles, and a broadcast T is never copied.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from dispatch.problem import member_stride
from dispatch.system import System, View

LARGEST_UNFOLDED = 32  # up to this order a shared matrix stays in L1, and rearranging B would cost more than it saves
MOST_COPIED = 1 << 14  # entries. torch copies a shared matrix for each member, which up to here is the quicker way


class Folding(NamedTuple):
    shape: Sequence[int]  # of X
    shared: tuple[int, ...]  # its batch dimensions along which the matrix stays the same
    left: bool = True  # if not, the rows are joined

    @property
    def kept(self) -> list[int]:
        return [dim for dim in range(len(self.shape) - 2) if dim not in self.shared]

    def distinct(self, matrices: torch.Tensor) -> torch.Tensor:
        index = tuple(0 if dim in self.shared else slice(None) for dim in range(len(self.shape) - 2))
        return matrices.expand(*self.shape[:-2], -1, -1)[index]

    def arranged(self, X: torch.Tensor) -> torch.Tensor:
        return X.permute(*self.kept, -2, *self.shared, -1) if self.left else X.permute(*self.kept, *self.shared, -2, -1)

    def fold(self, B: torch.Tensor) -> torch.Tensor:
        (*_, rows, columns), joined = self.shape, math.prod(self.shape[dim] for dim in self.shared)
        matrix = (rows, joined * columns) if self.left else (joined * rows, columns)
        return self.arranged(B.expand(self.shape)).reshape(*(self.shape[dim] for dim in self.kept), *matrix)

    def unfold(self, folded: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
        X = folded.new_empty(self.shape) if out is None else out
        place = self.arranged(X)
        place.copy_(folded.view(place.shape))
        return X


def broadcast_dims(matrices: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    """The batch dimensions of `shape` that matrices of the first shape lack."""
    sizes = [1] * (len(shape) - len(matrices)) + list(matrices)
    return tuple(dim for dim in range(len(shape) - 2) if sizes[dim] == 1 and shape[dim] != 1)


def distinct_shape(matrices: torch.Tensor | View) -> torch.Size:
    """Their shape, with 1 for each batch dimension along which `expand` has repeated them."""
    strides = matrices.strides if isinstance(matrices, View) else matrices.stride()
    batch = [min(size, 1) if stride == 0 else size for size, stride in zip(matrices.shape[:-2], strides, strict=False)]
    return torch.Size((*batch, *matrices.shape[-2:]))


def without_repeats(matrices: torch.Tensor) -> torch.Tensor:
    """A view that undoes `expand`. It must not be differentiated, as each repeat has a derivative of its own."""
    return matrices.as_strided(distinct_shape(matrices), matrices.stride()) if 0 in matrices.stride() else matrices


def folding_for(system: System, shape: torch.Size, tier: str) -> Folding | None:
    if system.B is None or system.op not in ("solve_triangular", "cholesky_solve", "solve", "solve_ex"):
        return None
    whole = system.matrix.stand_in().expand(*shape[:-2], -1, -1)
    if system.factors:  # `info` has an entry for each of A's own members, and takes one stride too
        shared, needed = broadcast_dims(system.matrix.shape, shape), system.matrix.shape[:-2].numel() > 1
    else:
        shared = tuple(dim for dim, size in enumerate(shape[:-2]) if size > 1 and whole.stride(dim) == 0)
        if tier == "torch":
            needed = whole.numel() > MOST_COPIED
        else:
            needed = system.n > LARGEST_UNFOLDED or member_stride(whole.shape, whole.stride()) is None
    return Folding(shape, shared, system.left) if shared and needed else None
