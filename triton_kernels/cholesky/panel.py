"""`factor_block`: the whole factorization for n <= 32, with one program a matrix and one row a lane.

A tile is a tuple of column vectors and the loops are unrolled, so an entry of L costs one shuffle. Picking
columns out of a 2-D tile with reductions is several times slower.
"""

import torch
import triton
import triton.language as tl

from triton_kernels.cholesky import Launch
from triton_kernels.cholesky.ragged import BAD_SIZE, or_identity, size_of
from triton_kernels.cholesky.rounding import over_root, root_of
from triton_kernels.cholesky.strided import load_columns, store_columns

WIDTH = tl.constexpr(32)
SPAN = tl.constexpr(8)
INFINITY = tl.constexpr(float("inf"))
NO_FAILURE = tl.constexpr(2**31 - 1)


@triton.jit
def minus_earlier(column: tl.tensor, finished: tl.tuple, row: tl.tensor) -> tl.tensor:
    """column - Σ L[:, k] L[row, k], over the `finished` columns of L.

    Each subtraction rounds, and 31 errors of one sign would use up the accuracy promise. So products are summed in
    groups of SPAN, except the latest ones, which the next pivot waits for.
    """
    GROUPED: tl.constexpr = max(0, len(finished) - 1) // SPAN * SPAN
    for first in tl.static_range(0, GROUPED, SPAN):
        group = finished[first] * tl.gather(finished[first], row, 0)
        for k in tl.static_range(first + 1, first + SPAN):
            group += finished[k] * tl.gather(finished[k], row, 0)
        column -= group
    for k in tl.static_range(GROUPED, len(finished)):
        column -= finished[k] * tl.gather(finished[k], row, 0)
    return column


@triton.jit
def is_positive_normal(pivots: tl.tensor) -> tl.tensor:
    smallest = tl.full((), 2.0**-1022 if pivots.dtype == tl.float64 else 2.0**-126, pivots.dtype)
    return (pivots >= smallest) & (pivots < INFINITY)


@triton.jit
def first_failure(SIZES: tl.tensor, size: tl.tensor, rows: tl.tensor, pivots: tl.tensor) -> tl.tensor:
    """A matrix's `info`, judging by the pivots of these rows."""
    failure = tl.min(tl.where(is_positive_normal(pivots) | (rows >= size), NO_FAILURE, rows + 1))
    if SIZES is not None:
        failure = tl.where(size == BAD_SIZE, BAD_SIZE, failure)
    return tl.where(failure == NO_FAILURE, 0, failure)


@triton.jit
def factor_block(
    SOURCE: tl.tensor, source: tl.tuple, FACTOR: tl.tensor, factor: tl.tuple, INFO: tl.tensor, SIZES: tl.tensor,
    n: tl.tensor, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """What lies above the diagonal or below row n, NaN included, never reaches the entries that are kept."""
    member, rows = tl.program_id(0), tl.arange(0, SIZE)
    size = size_of(SIZES, member, n)
    given = load_columns(SOURCE, source, member, size, rows)
    finished: tl.tuple = ()
    pivots = given[0]
    for j in tl.static_range(SIZE):
        row = tl.full([SIZE], j, tl.int32)
        column = minus_earlier(given[j], finished, row)
        pivots = tl.where(rows == j, column, pivots)
        finished += (tl.where(rows >= j, over_root(column, root_of(tl.gather(column, row, 0))), 0.0),)
    store_columns(FACTOR, factor, member, n, rows, or_identity(SIZES, size, finished, rows))
    tl.store(INFO + member, first_failure(SIZES, size, rows, pivots))


def launch_block(source: torch.Tensor, factor: torch.Tensor, info: torch.Tensor, sizes: torch.Tensor | None) -> Launch:
    batch, n, _ = source.shape
    matrices = dict(SOURCE=source, source=source.stride(), FACTOR=factor, factor=factor.stride(), INFO=info)
    return factor_block, batch, matrices | dict(SIZES=sizes, n=n, SIZE=max(4, triton.next_power_of_2(n)), num_warps=1)
