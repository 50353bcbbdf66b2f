"""Members of a batch that share one matrix are one system with more columns.

    T of (n, n),  B of (b, n, k)      becomes      T of (n, n),  B of (n, b k)

That reads T once and fills the tensor cores' tiles, and a broadcast T is never copied.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from dispatch.call import Call
from dispatch.runtime.program import View, has_one_batch_stride
from dispatch.tiers.configs import LARGEST_FUSED

LARGEST_UNFOLDED = 32  # up to this order a shared matrix stays in L1, and rearranging B would cost more than it saves
MOST_COPIED = 1 << 14  # entries. torch copies a shared matrix for each member, which up to here is the quicker way
LEAST_WORTH_SHARING = 1 << 28  # batch x n³. Less work than this takes no longer than the launches that copy results


class Folding(NamedTuple):
    shape: Sequence[int]  # of X
    shared: tuple[int, ...]  # its batch dimensions along which the matrix stays the same
    left: bool = True  # if not, the rows are joined

    @property
    def kept(self) -> list[int]:
        return [dim for dim in range(len(self.shape) - 2) if dim not in self.shared]

    @property
    def first_repeat(self) -> tuple[int | slice, ...]:
        """An index into the batch."""
        return tuple(0 if dim in self.shared else slice(None) for dim in range(len(self.shape) - 2))

    def distinct(self, matrices: torch.Tensor) -> torch.Tensor:
        return matrices.expand((*self.shape[:-2], *matrices.shape[-2:]))[self.first_repeat]

    def arranged(self, X: torch.Tensor) -> torch.Tensor:
        return X.permute(*self.kept, -2, *self.shared, -1) if self.left else X.permute(*self.kept, *self.shared, -2, -1)

    def fold(self, B: torch.Tensor) -> torch.Tensor:
        B, first = self.arranged(B.expand(self.shape)), len(self.kept) + self.left
        end = first + len(self.shared) + 1
        if isinstance(B, View):
            return B.flatten(first, end - 1)
        # `flatten` would fail under autograd's `is_grads_batched`.
        return B.reshape(*B.shape[:first], math.prod(B.shape[first:end]), *B.shape[end:])

    def unfold(self, folded: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
        X = folded.new_empty(self.shape) if out is None else out
        place = self.arranged(X)
        place.copy_(folded.view(place.shape))
        return X


def broadcast_dims(matrices: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    """The batch dimensions of `shape` that matrices of the first shape lack."""
    sizes = [1] * (len(shape) - len(matrices)) + list(matrices)
    return tuple(dim for dim in range(len(shape) - 2) if sizes[dim] == 1 and shape[dim] != 1)


def without_repeats(matrices: torch.Tensor) -> torch.Tensor:
    """A view that undoes `expand`. It must not be differentiated, as each repeat has a derivative of its own."""
    if 0 not in (strides := matrices.stride()):
        return matrices
    batch = [min(size, 1) if stride == 0 else size for size, stride in zip(matrices.shape[:-2], strides, strict=False)]
    return matrices.as_strided((*batch, *matrices.shape[-2:]), strides)


def repeats_work(call: Call, tier: str) -> bool:
    """Whether an expanded matrix would be factored or inverted for each of its repeats, at a cost worth avoiding."""
    A = call.matrix
    if not call.op.skips_repeats or without_repeats(A).shape == A.shape:
        return False
    if tier == "torch" or call.n > LARGEST_FUSED or not has_one_batch_stride(A):
        return True
    # A fused solve is the same launch for an expanded matrix as for a broadcast one.
    return call.columns is None and A.numel() * call.n > LEAST_WORTH_SHARING


def folding_for(call: Call, tier: str) -> Folding | None:
    if not call.op.joins_columns:
        return None
    matrix, shape = call.matrix, call.results()[0].shape
    whole = matrix.expand((*shape[:-2], *matrix.shape[-2:]))
    if call.op.factors:  # `info` has an entry for each of A's own members, and takes one stride too
        shared, needed = broadcast_dims(matrix.shape, shape), math.prod(matrix.shape[:-2]) > 1
    elif not (shared := tuple(dim for dim, size in enumerate(shape[:-2]) if whole.stride(dim) == 0 and size > 1)):
        return None
    elif tier == "torch":
        needed = whole.numel() > MOST_COPIED
    else:
        needed = call.n > LARGEST_UNFOLDED or not has_one_batch_stride(whole)
    return Folding(shape, shared, call.op.columns_along(*call.options) == -1) if shared and needed else None
