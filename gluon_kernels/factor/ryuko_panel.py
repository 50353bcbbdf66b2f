"""`ryuko_panel`: factor a panel of any width in one launch, one warp a 32 x 32 tile.

The owner of tile (i, j) computes, with k running over the panel's columns to the left of j,

    A[i,j] := A[i,j] - Σ L[i,k] L[j,k]ᵀ        on tensor cores, with `mma_v2`
    L[i,j] := A[i,j] L[j,j]⁻ᵀ                  by substitution, one row a lane

If i = j + 1 it also owns the diagonal tile to its right, whose update reuses the same operands:

    L[i,i] := chol(A[i,i] - Σ L[i,k] L[i,k]ᵀ)

It waits for tiles (i, k), (j, k) and (j, j), which hold earlier tickets (see `schedule`). Warps exchange tiles only
through scratch, and each reads just the part of A that it will overwrite, so the factor may replace the source.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from gluon_kernels.factor.packed import packed_rows, prefetch_parts, store_packed
from gluon_kernels.factor.prepare import Scratch
from gluon_kernels.factor.quantized import store_quantized, with_diagonal_shift
from gluon_kernels.factor.scales import load_scaled, load_scales, reciprocal
from gluon_kernels.launch import Launch
from gluon_kernels.sync.dependent_launch import follow_previous_launch, pdl_options
from gluon_kernels.sync.mailbox import WHOLE_TILE, post, receive, tile_mailbox
from gluon_kernels.sync.ring import stage_of, wait_for_copies
from gluon_kernels.sync.schedule import COUNTER_STRIDE, draw_ticket, publish, report, tile_at, tiles_in_panel, wait_for
from gluon_kernels.tile.long_sums import between_runs, end_of_run, new_leading, plan_runs
from gluon_kernels.tile.pivots import (
    factor_block_column,
    failing_minor,
    for_solving,
    lower_triangle,
    solve_rows,
)
from gluon_kernels.tile.products import TILE, minus_product, mma_layout, new_operand, new_parts, parts_for, split_into
from gluon_kernels.tile.ragged import or_identity, size_of
from gluon_kernels.tile.registers import BY_LANE, BY_ROW, UNSWIZZLED, side_by_side, swizzled
from gluon_kernels.tile.strided import Operands, Strides, coalesced, indices, inside, offsets


@gluon.jit
def set_aside(tile: gl.tensor) -> gl.base_value:
    """Move a float64 tile to shared memory. In registers it would spill to the L1 cache, which each acquire empties."""
    if tile.dtype == gl.float64:
        return gl.allocate_shared_memory(tile.dtype, tile.shape, swizzled(tile.dtype, False), tile)
    else:
        return tile


@gluon.jit
def minus_square(diagonal: gl.base_value, parts: gl.tuple) -> gl.base_value:
    """Subtract L Lᵀ from a tile that was set aside."""
    if diagonal.dtype == gl.float64:
        diagonal.store(minus_product(diagonal.load(mma_layout(gl.float64, 1, 1)), parts, parts))
        return diagonal
    else:
        return minus_product(diagonal, parts, parts)


@gluon.jit
def absorb(
    tile: gl.tensor, diagonal: gl.base_value, owns_diagonal: gl.tensor, PACKED: gl.tensor, MAIL: gl.tensor,
    PROGRESS: gl.tensor, member: gl.tensor, n: gl.tensor, i: gl.tensor, j: gl.tensor, first: gl.tensor,
    PARTS: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Subtract block columns `first` to j - 1. If the next one is published, it travels while this one multiplies."""
    ring = new_parts(tile.dtype, 4 * PARTS, TILE)
    published, prefetched = first, first
    IN_RUNS: gl.constexpr = tile.dtype == gl.float32 and PARTS == 2
    if IN_RUNS:  # see `long_sums`. They end before the last step, which the pivots wait for
        leading = new_leading((tile, diagonal), gl.float16)
        runs, due = plan_runs(n, first, j, 1)
    for k in range(first, j):
        if IN_RUNS and k == due:
            tile, due = between_runs(tile, leading[0], runs, k), end_of_run(runs, k)
            if owns_diagonal:
                diagonal = between_runs(diagonal, leading[1], runs, k)
        l_ik, l_jk = stage_of(ring, k, PARTS)
        if k == j - 1:
            split_into(l_jk, receive(tile_mailbox(MAIL, member, n, j, k), tile.dtype, WHOLE_TILE, i - j))
        if published <= k:
            published = wait_for(PROGRESS, i, j, k, MAILED=True)
        while prefetched < gl.minimum(published, k + 2):
            prefetch_parts(stage_of(ring, prefetched, PARTS)[0], PACKED, packed_rows(member, n, i, prefetched), None)
            if prefetched < j - 1:
                prefetch_parts(
                    stage_of(ring, prefetched, PARTS)[1], PACKED, packed_rows(member, n, j, prefetched), None
                )
            async_copy.commit_group()
            prefetched += 1
        if prefetched == k + 1:
            async_copy.commit_group()  # an empty group stands in for the step that is not published
        wait_for_copies(1)
        tile = minus_product(tile, l_ik, l_jk)
        if owns_diagonal:
            diagonal = minus_square(diagonal, l_ik)
    return tile, diagonal


@gluon.jit
def store_tile(
    FACTOR: gl.tensor, strides: Strides, member: gl.tensor, n: gl.tensor, i: gl.tensor, j: gl.tensor, tile: gl.tensor
) -> None:
    layout: gl.constexpr = coalesced(TILE, TILE, strides.lines_are_columns, strides.vector)
    rows, columns = indices(TILE, TILE, layout)
    rows, columns = rows + i * TILE, columns + j * TILE
    where, mask = FACTOR + offsets(strides, member, rows, columns), inside(strides, rows, columns, n)
    gl.store(where, gl.convert_layout(tile, layout), mask, eviction_policy="evict_first")


@gluon.jit(do_not_specialize=["source", "factor", "batch", "interleaved", "n", "first", "last"])
def ryuko_panel(
    SOURCE: gl.tensor, source: Strides, FACTOR: gl.tensor, factor: Strides, INFO: gl.tensor, SIZES: gl.tensor,
    PACKED: gl.tensor, QUANTIZED: gl.tensor, DIAGONAL: gl.tensor, MAIL: gl.tensor, SCALES: gl.tensor,
    PROGRESS: gl.tensor, TICKETS: gl.tensor, batch: gl.tensor, interleaved: gl.tensor, n: gl.tensor, first: gl.tensor,
    last: gl.tensor, PRECISION: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """Factor tile columns `first` to `last` - 1, from which all earlier columns have been subtracted."""
    follow_previous_launch(PDL)
    dtype: gl.constexpr = SOURCE.dtype.element_ty
    MMA: gl.constexpr = mma_layout(dtype, 1, 1)
    PARTS: gl.constexpr = parts_for(PRECISION)
    tiles = gl.cdiv(n, TILE)
    member, task = draw_ticket(TICKETS + first, batch, interleaved)
    i, j = tile_at(task - 1, first, tiles - 1)
    i = gl.where(task == 0, first, i + 1)  # the first diagonal tile has none to its left: (first, first - 1)
    PROGRESS += member.to(gl.int64) * tiles * COUNTER_STRIDE
    owns_diagonal = (i == j + 1) & (i < last)
    rows = i * TILE + gl.arange(0, TILE, BY_LANE)
    across = gl.arange(0, TILE, gl.SliceLayout(0, BY_ROW))[None, :]
    size, zero = size_of(SIZES, member, n), gl.zeros([TILE, TILE], dtype, BY_ROW)
    if SIZES is not None and i * TILE >= size:
        if owns_diagonal:
            store_tile(FACTOR, factor, member, n, i, i, (rows[:, None] == i * TILE + across).to(dtype))
        if j >= first:
            store_tile(FACTOR, factor, member, n, i, j, zero)
            store_tile(FACTOR, factor, member, n, j, i, zero)
        return
    unscale, original = reciprocal(load_scales(SCALES, member, n, rows)), load_scales(DIAGONAL, member, n, rows)

    # In float64 the sums start from zero (see `minus_product`), and A is loaded while L[j,j] is still being factored.
    diagonal = gl.zeros([TILE, TILE], dtype, MMA)
    if owns_diagonal & (dtype == gl.float32 or j < first):
        diagonal = load_scaled(SOURCE, source, SCALES, member, n, i * TILE, i * TILE, (TILE, TILE), MMA)
    diagonal = set_aside(diagonal)

    solved = zero
    if j >= first:
        tile = gl.zeros([TILE, TILE], dtype, MMA)
        if dtype == gl.float32:
            tile = load_scaled(SOURCE, source, SCALES, member, n, i * TILE, j * TILE, (TILE, TILE), MMA)
        tile, diagonal = absorb(tile, diagonal, owns_diagonal, PACKED, MAIL, PROGRESS, member, n, i, j, first, PARTS)
        if dtype == gl.float64:
            tile += load_scaled(SOURCE, source, SCALES, member, n, i * TILE, j * TILE, (TILE, TILE), MMA)
            if owns_diagonal:
                given = load_scaled(SOURCE, source, SCALES, member, n, i * TILE, i * TILE, (TILE, TILE), MMA)
                diagonal.store(diagonal.load(MMA) + given)
        unsolved = gl.convert_layout(tile, BY_ROW)
        l_jj = receive(tile_mailbox(MAIL, member, n, j, j), dtype, WHOLE_TILE, i - j)
        transposed = gl.allocate_shared_memory(l_jj.dtype, [TILE, TILE], UNSWIZZLED, gl.permute(l_jj, [1, 0]))
        if PRECISION == "coarse" and i >= last:
            solved = solve_rows(unsolved, transposed, gl.float8e4nv)
        else:
            solved = solve_rows(unsolved, transposed)

    l_ij = new_operand(dtype, TILE, PARTS)  # only now, so that it can take the ring's place in shared memory
    if j >= first:
        split_into(l_ij, solved)
        if owns_diagonal:
            if i + 1 < tiles:
                post(tile_mailbox(MAIL, member, n, i, j), solved)
            if dtype == gl.float64:  # A is in the tile by now, so this sum must not go straight into it
                square = minus_product(gl.zeros([TILE, TILE], dtype, MMA), l_ij, l_ij)
                diagonal.store(diagonal.load(MMA) + square)
            else:
                diagonal = minus_product(diagonal, l_ij, l_ij)
        else:
            store_packed(l_ij, PACKED, member, n, i, j)
            publish(PROGRESS, i, j)
            if QUANTIZED is not None and i >= last:  # only updates read it, and only the rows below a panel
                store_quantized(l_ij[0], QUANTIZED, member, n, i, j, PRECISION)

    if owns_diagonal:
        a_ii = diagonal.load(BY_ROW) if dtype == gl.float64 else gl.convert_layout(diagonal, BY_ROW)
        if DIAGONAL is not None:
            a_ii = with_diagonal_shift(a_ii, original, rows[:, None] == i * TILE + across)
        finished, _, pivots = factor_block_column(((a_ii,),), EXACT=False)
        if i + 1 < tiles:
            post(tile_mailbox(MAIL, member, n, i, i), for_solving(finished[0], pivots))
        report(INFO + member, gl.min(failing_minor(pivots * unscale * unscale, rows, size), 0))
        l_ii = lower_triangle(finished[0], pivots, EXACT=False) * unscale[:, None]
        store_tile(FACTOR, factor, member, n, i, i, or_identity(SIZES, size, l_ii, rows[:, None], i * TILE + across))

    # Nothing waits for the caller's copy, so it comes last.
    if j >= first:
        if dtype == gl.float64:  # its parts hold it exactly, which leaves the registers to the diagonal tile
            solved = side_by_side([part.load(BY_ROW) for part in l_ij])
        solved = or_identity(SIZES, size, solved * unscale[:, None], rows[:, None], j * TILE + across)
        store_tile(FACTOR, factor, member, n, i, j, solved)
        store_tile(FACTOR, factor, member, n, j, i, zero)


def launch_panel(operands: Operands, scratch: Scratch, columns: range, interleaved: int, pdl: bool) -> Launch:
    """Factor `columns`, which start at a multiple of 32, and every row below them."""
    batch, n, _ = operands.source.shape
    first, last, tiles = (triton.cdiv(edge, TILE.value) for edge in (columns.start, columns.stop, n))
    sizes = dict(batch=batch, interleaved=min(interleaved, batch), n=n, first=first, last=last, num_warps=1)
    programs = batch * (1 + tiles_in_panel(tiles - first - 1, last - first))
    return ryuko_panel, programs, operands.arguments() | scratch._asdict() | sizes | pdl_options(pdl)
