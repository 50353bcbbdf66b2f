"""`packed_update`: subtract finished columns from those to their right,  A22 := A22 - L21 L21ᵀ,  in split fp16.

A program owns one square tile of A22, and waits for no other. It reads L21 from the `packed` copy, 32 columns a step.
Triton chooses the instruction and writes the pipeline around it: mma.sync, wgmma, tcgen05 or mfma.
"""

import torch
import triton
import triton.language as tl

from triton_kernels.cholesky import Launch
from triton_kernels.cholesky.dependent_launch import follow_previous_launch, pdl_options
from triton_kernels.cholesky.packed import (
    Packed,
    load_parts,
    offsets_of,
    parts_of,
    reciprocal,
    scales_of,
    split_product,
)
from triton_kernels.cholesky.pivots import WIDTH
from triton_kernels.cholesky.ragged import size_of
from triton_kernels.cholesky.rounding import compensated
from triton_kernels.cholesky.strided import locate_tile, pointers, store_tile


@triton.jit
def load_scales(SCALES: tl.tensor, member: tl.tensor, n: tl.tensor, size: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return tl.load(scales_of(SCALES, member, n) + rows, rows < tl.cdiv(size, WIDTH) * WIDTH)


@triton.jit
def load_lower(
    BASE: tl.tensor, strides: tl.tuple, member: tl.tensor, size: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """As `load_tile`, but with zeros above the diagonal tiles of 32, which an earlier update may not have written."""
    rows, columns = rows[:, None], columns[None, :]
    wanted = (rows < size) & (columns < size) & (columns // WIDTH <= rows // WIDTH)
    return tl.load(pointers(BASE, strides, member, rows, columns), wanted, other=0.0)


@triton.jit
def minus_full_product(
    tile: tl.tensor, PACKED: tl.tensor, member: tl.tensor, n: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    start: tl.tensor, stop: tl.tensor, FROM_ZERO: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each product starts from the carry. FROM_ZERO adds the carry afterwards, which takes less tensor memory."""
    carry = tl.zeros_like(tile)
    for k in range(start, stop):
        parts = parts_of(PACKED, member, n, k)
        l_ik, l_jk = load_parts(parts, rows), load_parts(parts, columns)
        product = split_product(l_ik, l_jk, None) + carry if FROM_ZERO else split_product(l_ik, l_jk, carry)
        tile, carry = compensated(tile, product)
    return tile


@triton.jit
def high_product(
    PACKED: tl.tensor, member: tl.tensor, n: tl.tensor, rows: tl.tensor, columns: tl.tensor, start: tl.tensor,
    stop: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Of the high parts alone, two tiles a step. One long sum, whose bias is small beside fp16's own rounding."""
    product = tl.zeros([rows.shape[0], columns.shape[0]], tl.float32)
    for k in range(start, stop, 2):
        for half in tl.static_range(2):
            high = parts_of(PACKED, member, n, k + half)[0]
            product = tl.dot(tl.load(high + offsets_of(rows)), tl.trans(tl.load(high + offsets_of(columns))), product)
    return product


@triton.jit(do_not_specialize=["start", "first", "last"])
def packed_update(
    SOURCE: tl.tensor, source: tl.tuple, FACTOR: tl.tensor, factor: tl.tuple, SIZES: tl.tensor, PACKED: tl.tensor,
    SCALES: tl.tensor, n: tl.tensor, start: tl.tensor, first: tl.tensor, last: tl.tensor, SIZE: tl.constexpr,
    PRECISION: tl.constexpr, FROM_ZERO: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Subtract tile columns `start` to `first` - 1 from tile columns `first` to `last` - 1."""
    follow_previous_launch(PDL)
    member, top, left = locate_tile(n - first * WIDTH, (last - first) * WIDTH, SIZE)
    size = size_of(SIZES, member, n)  # nothing has been packed past it
    if left <= top and first * WIDTH + top < size:
        index = tl.arange(0, SIZE) + first * WIDTH
        rows, columns = top + index, left + index
        i, j = tl.minimum(rows, size - 1), tl.minimum(columns, size - 1)  # which spares the loop its masks
        if PRECISION == "full":
            down, across = load_scales(SCALES, member, n, size, rows), load_scales(SCALES, member, n, size, columns)
            tile = load_lower(SOURCE, source, member, size, rows, columns) * down[:, None] * across[None, :]
            tile = minus_full_product(tile, PACKED, member, n, i, j, start, first, FROM_ZERO)
        else:
            tile = high_product(PACKED, member, n, i, j, start, first)
        # This is the same index, in a form that the compiler does not recognise. Otherwise it would keep the masks
        # and scales in registers through the loop, and spill.
        index = tl.arange(0, SIZE) + tl.maximum(start, first) * WIDTH
        rows, columns = top + index, left + index
        down, across = load_scales(SCALES, member, n, size, rows), load_scales(SCALES, member, n, size, columns)
        tile = tile * reciprocal(down)[:, None] * reciprocal(across)[None, :]
        if PRECISION != "full":
            tile = load_lower(SOURCE, source, member, size, rows, columns) - tile
        store_tile(FACTOR, factor, member, n, rows, columns, tile)


def launch_packed_update(
    source: torch.Tensor, factor: torch.Tensor, sizes: torch.Tensor | None, packed: Packed, finished: slice,
    columns: slice, size: int, precision: str, pdl: bool, from_zero: bool = False,
) -> Launch:  # fmt: skip
    """Subtract the `finished` columns from `columns`, in tiles of `size`."""
    (batch, n, _), count = source.shape, columns.stop - columns.start
    assert columns.stop == n or count % size == 0, "a tile would reach into columns that are not its own"
    assert finished.start % 64 == finished.stop % 64 == 0, "a step of reduced precision would be partial"
    start, first, last = (triton.cdiv(edge, WIDTH.value) for edge in (finished.start, columns.start, columns.stop))
    matrices = dict(SOURCE=source, source=source.stride(), FACTOR=factor, factor=factor.stride(), SIZES=sizes)
    numbers = dict(n=n, start=start, first=first, last=last)
    variant = dict(SIZE=size, PRECISION=precision, FROM_ZERO=from_zero, num_warps=size // 16) | pdl_options(pdl)
    programs = batch * triton.cdiv(n - columns.start, size) * triton.cdiv(count, size)
    return packed_update, programs, matrices | packed._asdict() | numbers | variant
