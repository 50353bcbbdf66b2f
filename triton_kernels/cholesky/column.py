"""`factor_column`: finish one block column of 32 in one launch.

    A11 := A11 - L10 L10ᵀ        L11 := chol(A11)
    A21 := A21 - L20 L10ᵀ        L21 := A21 L11⁻ᵀ

L10 and L20 are the panel's earlier columns, from the `packed` copy. Without that copy a panel is one block column.

A program is one warp, which owns 32 rows of A21. It waits for no other, because it factors A11 for itself (see
`strips`). That costs less than a launch for A11 alone would.

The factor may replace the source, so L11 cannot be stored while other programs still read A11. A matrix's first
program leaves it in PENDING, and that of the next launch moves it to its place.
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
    scale_for,
    scales_of,
    split_product,
    store_parts,
)
from triton_kernels.cholesky.pivots import SPAN, WIDTH, first_failure
from triton_kernels.cholesky.ragged import size_of
from triton_kernels.cholesky.rounding import root_of
from triton_kernels.cholesky.strided import load_tile, pointers, store_tile
from triton_kernels.cholesky.strips import factor_strip, move_up, side_by_side, strips_of


@triton.jit
def as_mask(condition: tl.tensor) -> tl.tensor:
    """Emits no instruction. Triton's interpreter broadcasts a scalar comparison as an integer, which 3.9's refuses."""
    return tl.where(condition, True, False)


@triton.jit
def minus_panel(
    a11: tl.tensor, a21: tl.tensor, across: tl.tensor, down: tl.tensor, PACKED: tl.tensor, member: tl.tensor,
    n: tl.tensor, columns: tl.tensor, rows: tl.tensor, start: tl.tensor, stop: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Subtract tile columns `start` to `stop` - 1. `across` and `down` are the scales of `columns` and `rows`."""
    a11, a21 = a11 * across[:, None] * across[None, :], a21 * down[:, None] * across[None, :]
    for k in range(start, stop):
        parts = parts_of(PACKED, member, n, k)
        l10, l20 = load_parts(parts, columns), load_parts(parts, rows)
        a11 -= split_product(l10, l10, None)
        a21 -= split_product(l20, l10, None)
    across, down = reciprocal(across), reciprocal(down)
    return a11 * across[:, None] * across[None, :], a21 * down[:, None] * across[None, :]


@triton.jit
def lower_triangle(l11: tl.tensor, pivots: tl.tensor, strip: tl.tensor, SIZES: tl.tensor, size: tl.tensor) -> tl.tensor:
    """The columns `strip` of L11 as they are stored: with exact roots, and with the identity from row `size` on."""
    rows, columns, roots = tl.arange(0, WIDTH)[:, None], strip[None, :], root_of(pivots)[0][:, None]
    if SIZES is not None:
        l11, roots = tl.where(rows < size, l11, 0.0), tl.where(rows < size, roots, 1.0)
    return tl.where(rows > columns, l11, tl.where(rows == columns, roots, 0.0))


@triton.jit
def report(INFO: tl.tensor, failure: tl.tensor, j: tl.tensor) -> None:
    """The first block column sets a matrix's `info`. A later one may only replace a 0."""
    if j == 0:
        tl.store(INFO, failure)
    elif failure != 0:
        tl.store(INFO, failure, tl.load(INFO) == 0)


@triton.jit(do_not_specialize=["start", "j"])
def factor_column(
    SOURCE: tl.tensor, source: tl.tuple, FACTOR: tl.tensor, factor: tl.tuple, INFO: tl.tensor, SIZES: tl.tensor,
    PENDING: tl.tensor, PACKED: tl.tensor, SCALES: tl.tensor, n: tl.tensor, start: tl.tensor, j: tl.tensor,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Tile column j, of the panel that begins at tile column `start`. The last one has a program but no A21."""
    follow_previous_launch(PDL)
    below = tl.cdiv(n, WIDTH) - j - 1
    member, place = tl.program_id(0) // tl.maximum(below, 1), tl.program_id(0) % tl.maximum(below, 1)
    index, top, size = tl.arange(0, WIDTH), (j + 1 + place) * WIDTH, size_of(SIZES, member, n)
    rows, columns = top + index, j * WIDTH + index
    store_tile(FACTOR, factor, member, n, columns, rows, 0.0)
    if SIZES is not None and place > 0 and top >= size:
        store_tile(FACTOR, factor, member, n, rows, columns, 0.0)
        return

    # Every load is issued before the first is used, so that the program waits for memory once.
    pending = PENDING + member.to(tl.int64) * (WIDTH * WIDTH)
    moves = (place == 0) & (j > 0) & (below > 0)
    l00 = tl.load(pending + offsets_of(index), as_mask(moves))
    a11 = load_tile(SOURCE, source, member, size, columns, columns)
    a21 = load_tile(SOURCE, source, member, size, rows, columns)
    if PACKED is not None:  # the first launch chooses the scales, before A's diagonal is overwritten
        last, known, stop = j + below, j > 0, j
        if SIZES is not None:  # past the size there are neither scales nor packed tiles
            last = tl.cdiv(size, WIDTH) - 1
            known, stop = known & (j <= last), tl.where(j <= last, j, start)
        own, scales = tl.minimum(top, last * WIDTH) + index, scales_of(SCALES, member, n)
        diagonal = tl.load(pointers(SOURCE, source, member, rows, rows), (rows < size) & as_mask(j == 0), other=1.0)
        across, down = tl.load(scales + columns, as_mask(known), other=1.0), tl.load(scales + own, as_mask(known))
        down = tl.where(j == 0, scale_for(diagonal), down)
    if moves:
        store_tile(FACTOR, factor, member, n, columns - WIDTH, columns - WIDTH, l00)
        tl.debug_barrier()  # every lane has read it before any overwrites it
    if PACKED is not None:
        tl.store(scales + rows, down, as_mask(j == 0))
        a11, a21 = minus_panel(a11, a21, across, down, PACKED, member, n, columns, own, start, stop)

    tops, bottoms, pivots = strips_of(a11), strips_of(a21), tl.zeros([WIDTH], a11.dtype)
    for left in range(0, WIDTH, SPAN):
        l11, l21, pivots = factor_strip(tops[0], bottoms[0], pivots, left)
        strip, l2 = tl.arange(0, SPAN) + left, side_by_side(l21)
        if SIZES is not None:
            l2 = tl.where(rows[:, None] < size, l2, 0.0)
        store_tile(FACTOR, factor, member, n, rows, j * WIDTH + strip, l2)
        if PACKED is not None:
            store_parts(parts_of(PACKED, member, n, j), rows, strip, l2 * down[:, None], as_mask(below > 0))
        tops, bottoms = move_up(tops, bottoms, l11, l21, left)
        if place == 0:
            l1 = lower_triangle(side_by_side(l11), pivots, strip, SIZES, size - j * WIDTH)
            if below > 1:
                tl.store(pending + index[:, None] * WIDTH + strip[None, :], l1)
            else:
                store_tile(FACTOR, factor, member, n, columns, j * WIDTH + strip, l1)
    if place == 0:
        report(INFO + member, first_failure(SIZES, size, columns, pivots), j)


def pending_for(source: torch.Tensor) -> torch.Tensor:
    """Up to n = 64 a matrix has one program, which never touches it."""
    batch, n, _ = source.shape
    return source.new_empty(batch if n > 2 * WIDTH.value else 1, WIDTH.value, WIDTH.value)


def launch_columns(
    source: torch.Tensor, factor: torch.Tensor, info: torch.Tensor, sizes: torch.Tensor | None, pending: torch.Tensor,
    packed: Packed | None, columns: slice, pdl: bool,
) -> list[Launch]:  # fmt: skip
    """Factor a panel's `columns`, which start at a multiple of 32, and every row below them. n is more than 32."""
    batch, n, _ = source.shape
    start, stop, tiles = (triton.cdiv(edge, WIDTH.value) for edge in (columns.start, columns.stop, n))
    matrices = dict(SOURCE=source, source=source.stride(), FACTOR=factor, factor=factor.stride(), INFO=info)
    scratch = dict(PENDING=pending) | (packed._asdict() if packed else dict.fromkeys(Packed._fields))
    options = dict(num_warps=1, num_stages=2) | pdl_options(pdl)
    arguments = matrices | scratch | dict(SIZES=sizes, n=n, start=start) | options
    return [(factor_column, batch * max(1, tiles - j - 1), arguments | dict(j=j)) for j in range(start, stop)]
