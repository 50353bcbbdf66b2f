"""Factor one narrow panel:  L11 := chol(A11)  in one launch,  L21 := A21 L11⁻ᵀ  in the next.

`factor_block` has one program a matrix, and is the whole factorization for n <= 32. `solve_below` has one program
for every 32 rows. Each program reads only the part of A that it overwrites, so the factor may replace the source.
"""

import torch
import triton
import triton.language as tl

from triton_kernels.cholesky import Launch
from triton_kernels.cholesky.strided import pointers

WIDTH = tl.constexpr(32)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def column_of(tile: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Selects, because a product with zero would let a NaN through from another column."""
    return tl.sum(tl.where(tl.arange(0, tile.shape[1])[None, :] == k, tile, 0.0), 1)


@triton.jit
def eliminate(tile: tl.tensor, k: tl.tensor, column: tl.tensor, multipliers: tl.tensor) -> tl.tensor:
    """Make `column` column k, and subtract its multiples from the columns to the right."""
    columns = tl.arange(0, tile.shape[1])[None, :]
    rest = tl.where(columns > k, tile - column[:, None] * multipliers[None, :], tile)
    return tl.where(columns == k, column[:, None], rest)


@triton.jit
def is_positive_normal(pivot: tl.tensor) -> tl.tensor:
    smallest = tl.full((), 2.0**-1022 if pivot.dtype == tl.float64 else 2.0**-126, pivot.dtype)
    return (pivot >= smallest) & (pivot < INFINITY)


@triton.jit(do_not_specialize=["first"])
def factor_block(
    SOURCE: tl.tensor, source: tl.tuple, FACTOR: tl.tensor, factor: tl.tuple, INFO: tl.tensor,
    n: tl.tensor, first: tl.tensor, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    member = tl.program_id(0)
    index = tl.arange(0, SIZE)
    rows, columns = first * WIDTH + index[:, None], first * WIDTH + index[None, :]
    inside = (rows < n) & (columns < n)
    tile = tl.load(pointers(SOURCE, source, member, rows, columns), inside, other=0.0)

    failure = 0
    for k in range(0, tl.minimum(SIZE, n - first * WIDTH)):
        column = column_of(tile, k)
        pivot = tl.sum(tl.where(index == k, column, 0.0))
        failure = tl.where((failure != 0) | is_positive_normal(pivot), failure, first * WIDTH + k + 1)
        column *= tl.rsqrt(pivot)
        tile = eliminate(tile, k, column, column)

    tl.store(pointers(FACTOR, factor, member, rows, columns), tl.where(columns <= rows, tile, 0.0), inside)
    earlier = tl.load(INFO + member, first > 0, other=0)
    tl.store(INFO + member, failure, earlier == 0)


@triton.jit(do_not_specialize=["first"])
def solve_below(
    SOURCE: tl.tensor, source: tl.tuple, FACTOR: tl.tensor, factor: tl.tuple, n: tl.tensor, first: tl.tensor
) -> None:
    """By substitution, which is as accurate for an ill-conditioned L11 as for any other."""
    tiles_below = tl.cdiv(n, WIDTH) - first - 1
    member = tl.program_id(0) // tiles_below
    rows = (first + 1 + tl.program_id(0) % tiles_below) * WIDTH + tl.arange(0, WIDTH)
    columns = first * WIDTH + tl.arange(0, WIDTH)
    tile = tl.load(pointers(SOURCE, source, member, rows[:, None], columns[None, :]), rows[:, None] < n, other=0.0)

    for k in range(WIDTH):
        pivot = first * WIDTH + k
        column = column_of(tile, k) * (1.0 / tl.load(pointers(FACTOR, factor, member, pivot, pivot)))
        tile = eliminate(tile, k, column, tl.load(pointers(FACTOR, factor, member, columns, pivot)))

    tl.store(pointers(FACTOR, factor, member, rows[:, None], columns[None, :]), tile, rows[:, None] < n)
    tl.store(pointers(FACTOR, factor, member, columns[:, None], rows[None, :]), 0.0, rows[None, :] < n)


def launch_panel(source: torch.Tensor, factor: torch.Tensor, info: torch.Tensor, columns: range) -> list[Launch]:
    """Factor at most 32 `columns`, which start at a multiple of 32, and every row below them."""
    batch, n, _ = source.shape
    matrices = dict(SOURCE=source, source=source.stride(), FACTOR=factor, factor=factor.stride())
    arguments = matrices | dict(n=n, first=columns.start // WIDTH.value, num_warps=1)
    size = min(WIDTH.value, max(8, triton.next_power_of_2(n)))
    launches = [(factor_block, batch, arguments | dict(INFO=info, SIZE=size))]
    if columns.stop < n:
        launches.append((solve_below, batch * triton.cdiv(n - columns.stop, WIDTH.value), arguments))
    return launches
