"""`ryuko_panel`: factor a panel of any width in one launch, one warp a 32 x 32 tile.

The owner of tile (i, j) computes, with k running over the panel's columns to the left of j,

    A[i,j] := A[i,j] - Σ L[i,k] L[j,k]ᵀ        on tensor cores, with `mma_v2`
    L[i,j] := A[i,j] L[j,j]⁻ᵀ                  by substitution, one row a lane

If i = j + 1 it also owns the diagonal tile to its right, whose update reuses the same operands:

    L[i,i] := chol(A[i,i] - Σ L[i,k] L[i,k]ᵀ)

It waits for tiles (i, k), (j, k) and (j, j), which hold earlier tickets (see `schedule`). Warps exchange tiles only
through scratch, and each reads just the part of A that it will overwrite, so the factor may replace the source.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from gluon_kernels import Launch
from gluon_kernels.compat import barrier
from gluon_kernels.pivots import (
    BY_LANE,
    BY_ROW,
    NO_FAILURE,
    column_of,
    factor_block_column,
    failing_minor,
    lower_triangle,
    side_by_side,
)
from gluon_kernels.prepare import Scratch
from gluon_kernels.schedule import COUNTER_STRIDE, draw_ticket, publish, tasks_in_panel, wait_for
from gluon_kernels.shadow import (
    SWIZZLED,
    TILE,
    load_scaled,
    load_scales,
    reciprocal,
    request,
    shadow_row,
    split,
    split_product,
    stage_of,
    tile_offsets,
)
from gluon_kernels.strided import Strides, coalesced, indices, inside, offsets, strides_of

MMA = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [1, 1], [16, 8]))


@gluon.jit
def solve_rows(tile: gl.tensor, DIAGONAL: gl.tensor) -> gl.tensor:
    """tile L⁻ᵀ. Row k at DIAGONAL is column k of L, with the reciprocal on the diagonal.

    Substitution is as accurate for an ill-conditioned L as for any other; multiplying by an inverse is not.
    """
    rows, columns = indices(TILE, TILE, coalesced(TILE, TILE, False, 4))
    transposed = gl.load(DIAGONAL + rows * TILE + columns, cache_modifier=".cg")
    unswizzled: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    shared = gl.allocate_shared_memory(gl.float32, [TILE, TILE], unswizzled, transposed)
    solved = ()
    for k in gl.static_range(TILE):
        multipliers, _ = gl.broadcast(shared.slice(k, 1).load(BY_ROW), tile)
        column = (column_of(tile, k) * column_of(multipliers, k))[:, None]
        tile -= column * multipliers
        solved += (column,)
    return side_by_side(solved)


@gluon.jit
def store_tile(
    FACTOR: gl.tensor, strides: Strides, member: gl.tensor, n: gl.tensor, i: gl.tensor, j: gl.tensor, tile: gl.tensor
) -> None:
    layout: gl.constexpr = coalesced(TILE, TILE, strides.lines_are_columns, strides.vector)
    rows, columns = indices(TILE, TILE, layout)
    rows, columns = rows + i * TILE, columns + j * TILE
    where = offsets(strides, member, rows, columns)
    gl.store(FACTOR + where, gl.convert_layout(tile, layout), inside(strides, rows, columns, n))


@gluon.jit
def report(INFO: gl.tensor, failure: gl.tensor) -> None:
    """Keep the smallest failing order, whichever warp gets here first."""
    if failure != NO_FAILURE:
        gl.atomic_cas(INFO, 0, failure, sem="relaxed")
        gl.atomic_min(INFO, failure, sem="relaxed")


@gluon.jit(do_not_specialize=["source", "factor", "batch", "cohort", "n", "first", "last"])
def ryuko_panel(
    SOURCE: gl.tensor, source: Strides, FACTOR: gl.tensor, factor: Strides, INFO: gl.tensor,
    HIGH: gl.tensor, LOW: gl.tensor, DIAGONALS: gl.tensor, SCALES: gl.tensor, PROGRESS: gl.tensor, TICKETS: gl.tensor,
    batch: gl.tensor, cohort: gl.tensor, n: gl.tensor, first: gl.tensor, last: gl.tensor,
) -> None:  # fmt: skip
    """Factor tile columns `first` to `last` - 1, from which all earlier columns have been subtracted."""
    tiles = gl.cdiv(n, TILE)
    member, i, j = draw_ticket(TICKETS + first, batch, cohort, first, tiles)
    PROGRESS += member.to(gl.int64) * tiles * COUNTER_STRIDE
    DIAGONALS += member.to(gl.int64) * (tiles - 1) * (TILE * TILE)
    owns_diagonal = (i == j + 1) & (i < last)
    matrix_rows = i * TILE + gl.arange(0, TILE, BY_LANE)
    unscale = reciprocal(load_scales(SCALES, member, n, matrix_rows))

    diagonal = gl.full([TILE, TILE], 0, gl.float32, MMA)
    if owns_diagonal:
        diagonal = load_scaled(SOURCE, source, SCALES, member, n, i * TILE, i * TILE, TILE, MMA)

    solved = gl.full([TILE, TILE], 0, gl.float32, BY_ROW)
    if j >= first:
        tile = load_scaled(SOURCE, source, SCALES, member, n, i * TILE, j * TILE, TILE, MMA)
        ring = gl.allocate_shared_memory(gl.float16, [4 * 2, TILE, TILE], SWIZZLED)
        ready = 0
        for k in range(first - 1, j):
            if k + 1 < j:  # the next step's operands travel while this one multiplies
                ready = wait_for(PROGRESS, i, j, k + 1, ready)
                request(stage_of(ring, k + 1)[0], HIGH, LOW, member, n, i, k + 1)
                request(stage_of(ring, k + 1)[1], HIGH, LOW, member, n, j, k + 1)
            async_copy.commit_group()
            if k >= first:
                async_copy.wait_group(1)
                barrier()  # every lane's share of step k has arrived
                l_ik, l_jk = stage_of(ring, k)
                tile -= split_product(l_ik, l_jk, MMA)
                if owns_diagonal:
                    diagonal -= split_product(l_ik, l_ik, MMA)

        unsolved = gl.convert_layout(tile, BY_ROW)
        wait_for(PROGRESS, j, j, j, ready)
        solved = solve_rows(unsolved, DIAGONALS + j * (TILE * TILE))
        l_ij = [gl.allocate_shared_memory(gl.float16, [TILE, TILE], SWIZZLED, part) for part in split(solved)]
        _, within = tile_offsets(TILE)
        start = shadow_row(member, n, i, j).to(gl.int64) * TILE
        gl.store(HIGH + start + within, l_ij[0].load(within.type.layout))
        gl.store(LOW + start + within, l_ij[1].load(within.type.layout))
        if owns_diagonal:
            diagonal -= split_product(l_ij, l_ij, MMA)
        publish(PROGRESS, i, j)

    if owns_diagonal:
        finished, _, pivots = factor_block_column(((gl.convert_layout(diagonal, BY_ROW),),))
        if i + 1 < tiles:
            rows, columns = indices(TILE, TILE, BY_ROW)
            handed_on = gl.where(rows == columns, gl.rsqrt(pivots)[:, None], finished[0])
            gl.store(DIAGONALS + i * (TILE * TILE) + columns * TILE + rows, handed_on)
            publish(PROGRESS, i, i)
        report(INFO + member, gl.min(failing_minor(pivots * unscale * unscale, matrix_rows, n), 0))
        store_tile(FACTOR, factor, member, n, i, i, lower_triangle(finished[0]) * unscale[:, None])

    # Nothing waits for the caller's copy, so it comes last.
    if j >= first:
        store_tile(FACTOR, factor, member, n, i, j, solved * unscale[:, None])
        store_tile(FACTOR, factor, member, n, j, i, gl.full([TILE, TILE], 0, gl.float32, BY_ROW))


def launch_panel(
    source: torch.Tensor, factor: torch.Tensor, info: torch.Tensor, scratch: Scratch, columns: range, cohort: int
) -> Launch:
    """Factor `columns`, which start at a multiple of 32, and every row below them."""
    batch, n, _ = source.shape
    first, last, tiles = (triton.cdiv(edge, TILE.value) for edge in (columns.start, columns.stop, n))
    arguments = dict(SOURCE=source, source=strides_of(source), FACTOR=factor, factor=strides_of(factor), INFO=info)
    sizes = dict(batch=batch, cohort=min(cohort, batch), n=n, first=first, last=last)
    programs = batch * tasks_in_panel(tiles - first, last - first)
    return ryuko_panel, programs, arguments | scratch._asdict() | sizes | dict(num_warps=1, maxnreg=168)
