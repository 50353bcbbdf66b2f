"""Subtract finished columns from the columns to their right:  A22 := A22 - L21 L21ᵀ.

A program owns one square tile of A22, on or below the diagonal.
"""

import torch
import triton
import triton.language as tl

from triton_kernels.cholesky import Launch
from triton_kernels.cholesky.panel import WIDTH
from triton_kernels.cholesky.ragged import size_of
from triton_kernels.cholesky.strided import pointers


@triton.jit(do_not_specialize=["start", "first", "last"])
def dot_update(
    SOURCE: tl.tensor, source: tl.tuple, FACTOR: tl.tensor, factor: tl.tuple, SIZES: tl.tensor,
    n: tl.tensor, start: tl.tensor, first: tl.tensor, last: tl.tensor,
    SIZE: tl.constexpr, DEPTH: tl.constexpr, ARITHMETIC: tl.constexpr,
) -> None:  # fmt: skip
    """Subtract panels `start` to `first` - 1 from panels `first` to `last` - 1."""
    down, across = tl.cdiv(n - first * WIDTH, SIZE), tl.cdiv((last - first) * WIDTH, SIZE)
    member, task = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    if (task % across <= task // across) & (first * WIDTH + task // across * SIZE < size_of(SIZES, member, n)):
        rows = (first * WIDTH + task // across * SIZE + tl.arange(0, SIZE))[:, None]
        columns = (first * WIDTH + task % across * SIZE + tl.arange(0, SIZE))[None, :]
        depths = start * WIDTH + tl.arange(0, DEPTH)
        left = pointers(FACTOR, factor, member, rows, depths[None, :])
        right = pointers(FACTOR, factor, member, columns, depths[:, None])
        inside = (rows < n) & (columns < n) & (columns < last * WIDTH)
        tile = tl.load(pointers(SOURCE, source, member, rows, columns), inside, other=0.0)

        # Tensor cores round their sums toward zero, so each short product starts from zero and is subtracted outside.
        for k in range(0, (first - start) * WIDTH, DEPTH):
            step = tl.cast(k, tl.int64) * factor[2]
            l_ik, l_jk = tl.load(left + step, rows < n, other=0.0), tl.load(right + step, columns < n, other=0.0)
            tile -= tl.dot(l_ik, l_jk, input_precision=ARITHMETIC, out_dtype=tile.dtype)

        tl.store(pointers(FACTOR, factor, member, rows, columns), tile, inside)


def launch_update(
    source: torch.Tensor, factor: torch.Tensor, sizes: torch.Tensor | None, finished: range, columns: range, size: int,
    arithmetic: str,
) -> Launch:  # fmt: skip
    """Subtract the `finished` columns from `columns`, in tiles of `size`. `arithmetic` is `tl.dot`'s precision."""
    batch, n, _ = source.shape
    start, first, last = (triton.cdiv(edge, WIDTH.value) for edge in (finished.start, columns.start, columns.stop))
    matrices = dict(SOURCE=source, source=source.stride(), FACTOR=factor, factor=factor.stride(), SIZES=sizes)
    numbers = dict(n=n, start=start, first=first, last=last, SIZE=size, DEPTH=128 // source.element_size())
    programs = batch * triton.cdiv(n - columns.start, size) * triton.cdiv(len(columns), size)
    return dot_update, programs, matrices | numbers | dict(ARITHMETIC=arithmetic, num_warps=size // 16)
