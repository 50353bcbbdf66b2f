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
from gluon_kernels.chained import chaining, follow_previous_launch
from gluon_kernels.compat import barrier
from gluon_kernels.mail import mailbox, post, receive
from gluon_kernels.pivots import (
    factor_block_column,
    failing_minor,
    for_solving,
    lower_triangle,
    solve_rows,
)
from gluon_kernels.prepare import Scratch
from gluon_kernels.registers import BY_LANE, BY_ROW, UNSWIZZLED
from gluon_kernels.schedule import COUNTER_STRIDE, draw_ticket, publish, report, tile_at, tiles_in_panel, wait_for
from gluon_kernels.shadow import (
    SWIZZLED,
    TILE,
    load_scaled,
    load_scales,
    reciprocal,
    request,
    split_into,
    split_product,
    stage_of,
    store_shadow,
)
from gluon_kernels.strided import Strides, coalesced, indices, inside, offsets, strides_of

MMA = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [1, 1], [16, 8]))


@gluon.jit
def absorb(
    tile: gl.tensor, diagonal: gl.tensor, owns_diagonal: gl.tensor, SHADOW: gl.tensor, MAIL: gl.tensor,
    PROGRESS: gl.tensor, member: gl.tensor, n: gl.tensor, i: gl.tensor, j: gl.tensor, first: gl.tensor,
) -> gl.tuple:  # fmt: skip
    """Subtract block columns `first` to j - 1. If the next one is ready, it travels while this one multiplies."""
    ring = gl.allocate_shared_memory(gl.float16, [4 * 2, TILE, TILE], SWIZZLED)
    ready, requested = first, first
    for k in range(first, j):
        l_ik, l_jk = stage_of(ring, k)
        if k == j - 1:
            split_into(l_jk, receive(mailbox(MAIL, member, n, j, k), i - j))
        if ready <= k:
            ready = wait_for(PROGRESS, i, j, k, MAILED=True)
        while requested < gl.minimum(ready, k + 2):
            request(stage_of(ring, requested)[0], SHADOW, member, n, i, requested)
            if requested < j - 1:
                request(stage_of(ring, requested)[1], SHADOW, member, n, j, requested)
            async_copy.commit_group()
            requested += 1
        if requested == k + 1:
            async_copy.commit_group()  # an empty group stands in for the step that is not ready
        async_copy.wait_group(1)
        barrier()  # every lane's share of step k has arrived
        tile -= split_product(l_ik, l_jk, MMA)
        if owns_diagonal:
            diagonal -= split_product(l_ik, l_ik, MMA)
    return tile, diagonal


@gluon.jit
def store_tile(
    FACTOR: gl.tensor, strides: Strides, member: gl.tensor, n: gl.tensor, i: gl.tensor, j: gl.tensor, tile: gl.tensor
) -> None:
    layout: gl.constexpr = coalesced(TILE, TILE, strides.lines_are_columns, strides.vector)
    rows, columns = indices(TILE, TILE, layout)
    rows, columns = rows + i * TILE, columns + j * TILE
    where = offsets(strides, member, rows, columns)
    gl.store(
        FACTOR + where,
        gl.convert_layout(tile, layout),
        inside(strides, rows, columns, n),
        eviction_policy="evict_first",
    )


@gluon.jit(do_not_specialize=["source", "factor", "batch", "cohort", "n", "first", "last"])
def ryuko_panel(
    SOURCE: gl.tensor, source: Strides, FACTOR: gl.tensor, factor: Strides, INFO: gl.tensor,
    SHADOW: gl.tensor, MAIL: gl.tensor, SCALES: gl.tensor, PROGRESS: gl.tensor, TICKETS: gl.tensor,
    batch: gl.tensor, cohort: gl.tensor, n: gl.tensor, first: gl.tensor, last: gl.tensor, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    """Factor tile columns `first` to `last` - 1, from which all earlier columns have been subtracted."""
    follow_previous_launch(CHAINED)
    tiles = gl.cdiv(n, TILE)
    member, task = draw_ticket(TICKETS + first, batch, cohort)
    i, j = tile_at(task - 1, first, tiles - 1)
    i = gl.where(task == 0, first, i + 1)  # the first diagonal tile has none to its left: (first, first - 1)
    PROGRESS += member.to(gl.int64) * tiles * COUNTER_STRIDE
    owns_diagonal = (i == j + 1) & (i < last)
    rows = i * TILE + gl.arange(0, TILE, BY_LANE)
    unscale = reciprocal(load_scales(SCALES, member, n, rows))

    diagonal = gl.full([TILE, TILE], 0, gl.float32, MMA)
    if owns_diagonal:
        diagonal = load_scaled(SOURCE, source, SCALES, member, n, i * TILE, i * TILE, (TILE, TILE), MMA)

    solved = gl.full([TILE, TILE], 0, gl.float32, BY_ROW)
    if j >= first:
        tile = load_scaled(SOURCE, source, SCALES, member, n, i * TILE, j * TILE, (TILE, TILE), MMA)
        tile, diagonal = absorb(tile, diagonal, owns_diagonal, SHADOW, MAIL, PROGRESS, member, n, i, j, first)
        unsolved = gl.convert_layout(tile, BY_ROW)
        l_jj = receive(mailbox(MAIL, member, n, j, j), i - j)
        transposed = gl.allocate_shared_memory(l_jj.dtype, [TILE, TILE], UNSWIZZLED, gl.permute(l_jj, [1, 0]))
        solved = solve_rows(unsolved, transposed)
        parts = gl.allocate_shared_memory(gl.float16, [2, TILE, TILE], SWIZZLED)
        l_ij = (parts.index(0), parts.index(1))
        split_into(l_ij, solved)
        if owns_diagonal:
            if i + 1 < tiles:
                post(mailbox(MAIL, member, n, i, j), solved)
            diagonal -= split_product(l_ij, l_ij, MMA)
        else:
            store_shadow(l_ij, SHADOW, member, n, i, j)
            publish(PROGRESS, i, j)

    if owns_diagonal:
        finished, _, pivots = factor_block_column(((gl.convert_layout(diagonal, BY_ROW),),))
        if i + 1 < tiles:
            post(mailbox(MAIL, member, n, i, i), for_solving(finished[0], pivots))
        report(INFO + member, gl.min(failing_minor(pivots * unscale * unscale, rows, n), 0))
        store_tile(FACTOR, factor, member, n, i, i, lower_triangle(finished[0]) * unscale[:, None])

    # Nothing waits for the caller's copy, so it comes last.
    if j >= first:
        store_tile(FACTOR, factor, member, n, i, j, solved * unscale[:, None])
        store_tile(FACTOR, factor, member, n, j, i, gl.full([TILE, TILE], 0, gl.float32, BY_ROW))


def launch_panel(
    source: torch.Tensor, factor: torch.Tensor, info: torch.Tensor, scratch: Scratch, columns: range, cohort: int,
    chained: bool,
) -> Launch:  # fmt: skip
    """Factor `columns`, which start at a multiple of 32, and every row below them."""
    batch, n, _ = source.shape
    first, last, tiles = (triton.cdiv(edge, TILE.value) for edge in (columns.start, columns.stop, n))
    arguments = dict(SOURCE=source, source=strides_of(source), FACTOR=factor, factor=strides_of(factor), INFO=info)
    sizes = dict(batch=batch, cohort=min(cohort, batch), n=n, first=first, last=last, num_warps=1)
    programs = batch * (1 + tiles_in_panel(tiles - first - 1, last - first))
    return ryuko_panel, programs, arguments | scratch._asdict() | sizes | chaining(chained)
