"""Factor one narrow panel:  L11 := chol(A11)  in one launch,  L21 := A21 L11⁻ᵀ  in the next.

`factor_block` has one program a matrix, and is the whole factorization for n <= 32. `solve_below` has one program
for every 32 rows. Each program reads only the part of A that it overwrites, so the factor may replace the source.

A tile is a tuple of column vectors and the loops are unrolled, so an entry of L11 costs one shuffle. Picking
columns out of a 2-D tile with reductions is several times slower.
"""

import torch
import triton
import triton.language as tl

from triton_kernels.cholesky import Launch
from triton_kernels.cholesky.quantized import Quantized, store_quantized
from triton_kernels.cholesky.ragged import BAD_SIZE, or_identity, size_of
from triton_kernels.cholesky.rounding import over_root, root_of
from triton_kernels.cholesky.strided import load_columns, pointers, store_columns

WIDTH = tl.constexpr(32)
SPAN = tl.constexpr(8)
INFINITY = tl.constexpr(float("inf"))
NO_FAILURE = tl.constexpr(2**31 - 1)


@triton.jit
def minus_earlier(column: tl.tensor, finished: tl.tuple, l11: tl.tuple, row: tl.tensor) -> tl.tensor:
    """column - Σ finished[k] L11[row, k]

    Each subtraction rounds, and 31 errors of one sign would use up the accuracy promise. So products are summed in
    groups of SPAN, except the latest ones, which the next pivot waits for.
    """
    GROUPED: tl.constexpr = max(0, len(finished) - 1) // SPAN * SPAN
    for first in tl.static_range(0, GROUPED, SPAN):
        group = finished[first] * tl.gather(l11[first], row, 0)
        for k in tl.static_range(first + 1, first + SPAN):
            group += finished[k] * tl.gather(l11[k], row, 0)
        column -= group
    for k in tl.static_range(GROUPED, len(finished)):
        column -= finished[k] * tl.gather(l11[k], row, 0)
    return column


@triton.jit
def is_positive_normal(pivots: tl.tensor) -> tl.tensor:
    smallest = tl.full((), 2.0**-1022 if pivots.dtype == tl.float64 else 2.0**-126, pivots.dtype)
    return (pivots >= smallest) & (pivots < INFINITY)


@triton.jit(do_not_specialize=["first"])
def factor_block(
    SOURCE: tl.tensor, source: tl.tuple, FACTOR: tl.tensor, factor: tl.tuple, INFO: tl.tensor, SIZES: tl.tensor,
    n: tl.tensor, first: tl.tensor, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """What lies above the diagonal or below row n, NaN included, never reaches the entries that are kept."""
    member, index = tl.program_id(0), tl.arange(0, SIZE)
    rows, size = first * WIDTH + index, size_of(SIZES, member, n)
    a11 = load_columns(SOURCE, source, member, size, rows, first * WIDTH)
    l11: tl.tuple = ()
    pivots = a11[0]
    for j in tl.static_range(SIZE):
        row = tl.full([SIZE], j, tl.int32)
        column = minus_earlier(a11[j], l11, l11, row)
        pivots = tl.where(index == j, column, pivots)
        l11 += (tl.where(index >= j, over_root(column, root_of(tl.gather(column, row, 0))), 0.0),)
    store_columns(FACTOR, factor, member, n, rows, first * WIDTH, or_identity(SIZES, size, l11, rows, first * WIDTH))

    failure = tl.min(tl.where(is_positive_normal(pivots) | (rows >= size), NO_FAILURE, rows + 1))
    if SIZES is not None:
        failure = tl.where(size == BAD_SIZE, BAD_SIZE, failure)
    earlier = tl.load(INFO + member, first > 0, other=0)
    tl.store(INFO + member, tl.where(failure == NO_FAILURE, 0, failure), earlier == 0)


@triton.jit(do_not_specialize=["first"])
def solve_below(
    SOURCE: tl.tensor, source: tl.tuple, FACTOR: tl.tensor, factor: tl.tuple, SIZES: tl.tensor, QUANTIZED: tl.tensor,
    UNITS: tl.tensor, n: tl.tensor, first: tl.tensor,
) -> None:  # fmt: skip
    """By substitution, which is as accurate for an ill-conditioned L11 as for any other."""
    tiles_below = tl.cdiv(n, WIDTH) - first - 1
    member = tl.program_id(0) // tiles_below
    columns = first * WIDTH + tl.arange(0, WIDTH)
    rows = columns + (1 + tl.program_id(0) % tiles_below) * WIDTH
    size = size_of(SIZES, member, n)
    tl.store(pointers(FACTOR, factor, member, columns[:, None], rows[None, :]), 0.0, rows[None, :] < n)
    if SIZES is not None and tl.min(rows) >= size:
        tl.store(pointers(FACTOR, factor, member, rows[:, None], columns[None, :]), 0.0, rows[:, None] < n)
        return
    a21 = load_columns(SOURCE, source, member, size, rows, first * WIDTH)
    l11 = load_columns(FACTOR, factor, member, n, columns, first * WIDTH)
    reciprocals = 1.0 / tl.load(pointers(FACTOR, factor, member, columns, columns))
    l21: tl.tuple = ()
    for j in tl.static_range(WIDTH):
        row = tl.full([WIDTH], j, tl.int32)
        l21 += (minus_earlier(a21[j], l21, l11, row) * tl.gather(reciprocals, row, 0),)
    store_columns(FACTOR, factor, member, n, rows, first * WIDTH, or_identity(SIZES, size, l21, rows, first * WIDTH))
    if QUANTIZED is not None:
        store_quantized(QUANTIZED, UNITS, member, n, rows, first * WIDTH, l21)


def launch_panel(
    source: torch.Tensor, factor: torch.Tensor, info: torch.Tensor, sizes: torch.Tensor | None, columns: slice,
    quantized: Quantized | None,
) -> list[Launch]:  # fmt: skip
    """Factor at most 32 `columns`, which start at a multiple of 32, and every row below them."""
    batch, n, _ = source.shape
    matrices = dict(SOURCE=source, source=source.stride(), FACTOR=factor, factor=factor.stride())
    arguments = matrices | dict(SIZES=sizes, n=n, first=columns.start // WIDTH.value, num_warps=1)
    size = min(WIDTH.value, max(4, triton.next_power_of_2(n)))
    launches = [(factor_block, batch, arguments | dict(INFO=info, SIZE=size))]
    if columns.stop < n:
        copy = dict(zip(("QUANTIZED", "UNITS"), quantized or (None, None), strict=True))
        launches.append((solve_below, batch * triton.cdiv(n - columns.stop, WIDTH.value), arguments | copy))
    return launches
