"""`ryuko_panel`: factor a panel of any width in one launch, one warp a 32 x 32 tile.

The owner of tile (i, j) computes, with k running over the panel's columns to the left of j,

    update      A[i,j] := A[i,j] - Σ L[i,k] L[j,k]ᵀ                 on tensor cores, with `mma_v2`
    solve       L[i,j] := A[i,j] L[j,j]⁻ᵀ                           by substitution, one row a lane

If i = j + 1 it also owns the diagonal tile to its right, whose update reuses the same operands:

    update      A[i,i] := A[i,i] - Σ L[i,k] L[i,k]ᵀ - L[i,j] L[i,j]ᵀ
    factor      L[i,i] := chol(A[i,i])                              by the pivot loop

It waits for tiles (i, k), (j, k) and (j, j), which hold earlier tickets (see `schedule`). Tiles (j, j - 1) and (j, j)
come through a `mailbox`, and the others from the `packed` copy. Warps exchange tiles only through that scratch, and
each reads just the part of A that it will overwrite, so the factor may replace the source.

In float32 the tiles are those of S A S (see `scales`) until they are stored. In float64 each sum starts from zero and
A is added at its end (see `minus_product`), and A[i,i] is kept in shared memory.
"""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from gluon_kernels.factor.packed import packed_rows, prefetch_parts, store_packed
from gluon_kernels.factor.prepare import PanelScratch, Scratch
from gluon_kernels.factor.quantized import store_quantized, with_diagonal_shift
from gluon_kernels.factor.scales import load_scaled, load_scales, reciprocal
from gluon_kernels.launch import Launch
from gluon_kernels.sync.dependent_launch import follow_previous_launch, pdl_options
from gluon_kernels.sync.mailbox import WHOLE_TILE, post, receive, tile_mailbox
from gluon_kernels.sync.ring import stage_of, wait_for_copies
from gluon_kernels.sync.schedule import COUNTER_STRIDE, draw_ticket, publish, report, tile_at, tiles_in_panel, wait_for
from gluon_kernels.tile.long_sums import between_runs, end_of_run, new_leading, plan_runs
from gluon_kernels.tile.pivots import factor_block_column, failing_minor, for_solving, lower_triangle, solve_rows
from gluon_kernels.tile.products import TILE, minus_product, mma_layout, new_operand, new_parts, parts_for, split_into
from gluon_kernels.tile.ragged import or_identity, size_of
from gluon_kernels.tile.registers import BY_LANE, BY_ROW, UNSWIZZLED, side_by_side, swizzled
from gluon_kernels.tile.strided import Operands, Strides, coalesced, indices, inside, offsets


class Task(NamedTuple):
    """A warp's tile (i, j), in a panel of tile columns `first` to `last` - 1."""

    member: gl.tensor
    n: gl.tensor
    i: gl.tensor
    j: gl.tensor
    first: gl.tensor
    last: gl.tensor
    owns_diagonal: gl.tensor  # whether it also factors tile (i, i)
    rows: gl.tensor  # each lane's row of the matrix
    size: gl.tensor  # the member's own order: see `ragged`


@gluon.jit
def draw_tile(
    TICKETS: gl.tensor, batch: gl.tensor, interleaved: gl.tensor, tiles: gl.tensor, first: gl.tensor
) -> gl.tuple:
    """This warp's matrix, i and j.

    The panel's first diagonal tile has no tile to its left. Its owner gets j = first - 1, and only factors.
    """
    member, number = draw_ticket(TICKETS + first, batch, interleaved)
    i, j = tile_at(number - 1, first, tiles - 1)
    return member, gl.where(number == 0, first, i + 1), j


@gluon.jit
def columns_of(j: gl.tensor) -> gl.tensor:
    """The matrix's column numbers in tile column j."""
    return j * TILE + gl.arange(0, TILE, gl.SliceLayout(0, BY_ROW))[None, :]


@gluon.jit
def load_tile(SOURCE: gl.tensor, source: Strides, task: Task, scratch: PanelScratch, j: gl.tensor) -> gl.tensor:
    """Tile (i, j) of S A S, in the tensor cores' layout."""
    MMA: gl.constexpr = mma_layout(SOURCE.dtype.element_ty, 1, 1)
    return load_scaled(SOURCE, source, scratch.SCALES, task.member, task.n, task.i * TILE, j * TILE, (TILE, TILE), MMA)


@gluon.jit
def start_diagonal(SOURCE: gl.tensor, source: Strides, task: Task, scratch: PanelScratch) -> gl.base_value:
    """What the update of A[i,i] starts from: in registers for float32, and in shared memory for float64.

    In registers a float64 tile would spill to the L1 cache, which each acquire empties.
    """
    dtype: gl.constexpr = SOURCE.dtype.element_ty
    a_ii = gl.zeros([TILE, TILE], dtype, mma_layout(dtype, 1, 1))
    if task.owns_diagonal & (dtype == gl.float32 or task.j < task.first):  # otherwise `update_float64` adds A
        a_ii = load_tile(SOURCE, source, task, scratch, task.i)
    if dtype == gl.float64:
        return gl.allocate_shared_memory(dtype, [TILE, TILE], swizzled(dtype, False), a_ii)
    else:
        return a_ii


@gluon.jit
def subtract_from(part: gl.shared_memory_descriptor, left: gl.tuple, right: gl.tuple, HOLDS_A: gl.constexpr) -> None:
    """part := part - left rightᵀ in float64. Once the part HOLDS_A, each product is summed from zero by itself.

    Until then it rounds just as the tiles beside it do. A more exact diagonal would make their error indefinite.
    """
    MMA: gl.constexpr = mma_layout(gl.float64, 1, 1)
    if HOLDS_A:
        product = minus_product(gl.full(part.shape, 0, gl.float64, MMA), left, right)
        part.store(part.load(MMA) + product)
    else:
        part.store(minus_product(part.load(MMA), left, right))


@gluon.jit
def minus_square(a_ii: gl.base_value, l_ik: gl.tuple, HOLDS_A: gl.constexpr = True) -> gl.base_value:
    """A[i,i] - L[i,k] L[i,k]ᵀ. float64's products are slow enough to leave out the quarter above the diagonal."""
    if a_ii.dtype == gl.float64:
        HALF: gl.constexpr = TILE // 2
        upper, lower = [part.slice(0, HALF) for part in l_ik], [part.slice(HALF, HALF) for part in l_ik]
        subtract_from(a_ii.slice(0, HALF, 1), l_ik, upper, HOLDS_A)
        subtract_from(a_ii.slice(HALF, HALF).slice(HALF, HALF, 1), lower, lower, HOLDS_A)
        return a_ii
    else:
        return minus_product(a_ii, l_ik, l_ik)


@gluon.jit
def prefetch_step(
    ring: gl.shared_memory_descriptor, k: gl.tensor, task: Task, scratch: PanelScratch, PARTS: gl.constexpr
) -> None:
    """Start copying L[i,k] and L[j,k]. L[j,j-1] is not in the packed copy: it comes through its mailbox."""
    prefetch_parts(stage_of(ring, k, PARTS).left, scratch.PACKED, packed_rows(task.member, task.n, task.i, k), None)
    if k < task.j - 1:
        l_jk = stage_of(ring, k, PARTS).right
        prefetch_parts(l_jk, scratch.PACKED, packed_rows(task.member, task.n, task.j, k), None)
    async_copy.commit_group()


@gluon.jit
def await_step(
    ring: gl.shared_memory_descriptor, k: gl.tensor, published: gl.tensor, prefetched: gl.tensor, task: Task,
    scratch: PanelScratch, PARTS: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Wait until L[i,k] and L[j,k] are in a ring of two stages. Prefetch step k + 1 if its tiles are published already.

    Takes and returns the first step that is not yet `published`, and the first that is not yet `prefetched`.
    """
    if k == task.j - 1:
        dtype: gl.constexpr = gl.float64 if ring.dtype == gl.float64 else gl.float32
        box = tile_mailbox(scratch.MAIL, task.member, task.n, task.j, k)
        split_into(stage_of(ring, k, PARTS).right, receive(box, dtype, WHOLE_TILE, task.i - task.j))
    if published <= k:
        published = wait_for(scratch.PROGRESS, task.i, task.j, k, MAILED=True)
    while prefetched < gl.minimum(published, k + 2):
        prefetch_step(ring, prefetched, task, scratch, PARTS)
        prefetched += 1
    if prefetched == k + 1:
        async_copy.commit_group()  # an empty group in place of step k + 1, so that the wait covers step k
    wait_for_copies(1)
    return published, prefetched


@gluon.jit
def update(
    SOURCE: gl.tensor, source: Strides, a_ii: gl.tensor, task: Task, scratch: PanelScratch, PARTS: gl.constexpr
) -> gl.tuple:
    """A[i,j] - Σ L[i,k] L[j,k]ᵀ  and  A[i,i] - Σ L[i,k] L[i,k]ᵀ"""
    a_ij = load_tile(SOURCE, source, task, scratch, task.j)
    ring, published, prefetched = new_parts(gl.float32, 4 * PARTS, TILE), task.first, task.first
    if PARTS == 2:  # see `long_sums`. The runs end before the last step, which the pivots wait for
        leading_ij, leading_ii = new_leading((a_ij, a_ii), gl.float16)
        runs, due = plan_runs(task.n, task.first, task.j, 1)
    for k in range(task.first, task.j):
        if PARTS == 2 and k == due:
            a_ij, due = between_runs(a_ij, leading_ij, runs, k), end_of_run(runs, k)
            if task.owns_diagonal:
                a_ii = between_runs(a_ii, leading_ii, runs, k)
        published, prefetched = await_step(ring, k, published, prefetched, task, scratch, PARTS)
        l_ik, l_jk = stage_of(ring, k, PARTS)
        a_ij = minus_product(a_ij, l_ik, l_jk)
        if task.owns_diagonal:
            a_ii = minus_square(a_ii, l_ik)
    return a_ij, a_ii


@gluon.jit
def update_float64(
    SOURCE: gl.tensor, source: Strides, a_ii: gl.shared_memory_descriptor, task: Task, scratch: PanelScratch
) -> gl.tensor:
    """The same from zero.

    A is loaded before the last step, which has to wait anyway. Later it would delay the pivots.
    """
    MMA: gl.constexpr = mma_layout(gl.float64, 1, 1)
    total, last = gl.zeros([TILE, TILE], gl.float64, MMA), task.j - 1
    ring, published, prefetched = new_parts(gl.float64, 8, TILE), task.first, task.first
    for k in range(task.first, last):
        published, prefetched = await_step(ring, k, published, prefetched, task, scratch, 2)
        l_ik, l_jk = stage_of(ring, k)
        total = minus_product(total, l_ik, l_jk)
        if task.owns_diagonal:
            minus_square(a_ii, l_ik, HOLDS_A=False)

    if task.owns_diagonal:
        given = load_tile(SOURCE, source, task, scratch, task.i)
        a_ii.store(a_ii.load(MMA) + given)
    a_ij = load_tile(SOURCE, source, task, scratch, task.j)
    if last >= task.first:
        await_step(ring, last, published, prefetched, task, scratch, 2)
        l_ik, l_jk = stage_of(ring, last)
        a_ij += minus_product(total, l_ik, l_jk)
        if task.owns_diagonal:
            minus_square(a_ii, l_ik)
    return a_ij


@gluon.jit
def solve(a_ij: gl.tensor, task: Task, scratch: PanelScratch, PRECISION: gl.constexpr) -> gl.tensor:
    """A[i,j] L[j,j]⁻ᵀ"""
    unsolved = gl.convert_layout(a_ij, BY_ROW)
    box = tile_mailbox(scratch.MAIL, task.member, task.n, task.j, task.j)
    l_jj = receive(box, a_ij.dtype, WHOLE_TILE, task.i - task.j)
    transposed = gl.allocate_shared_memory(l_jj.dtype, [TILE, TILE], UNSWIZZLED, gl.permute(l_jj, [1, 0]))
    if PRECISION == "coarse" and task.i >= task.last:  # the updates will read this tile in fp8: see `quantized`
        l_ij = solve_rows(unsolved, transposed, gl.float8e4nv)
    else:
        l_ij = solve_rows(unsolved, transposed)
    return l_ij


@gluon.jit
def publish_tile(parts: gl.tuple, task: Task, scratch: PanelScratch, PRECISION: gl.constexpr) -> None:
    """Hand L[i,j] to later tiles through the packed copy."""
    store_packed(parts, scratch.PACKED, task.member, task.n, task.i, task.j)
    publish(scratch.PROGRESS, task.i, task.j)
    if scratch.QUANTIZED is not None and task.i >= task.last:  # the updates read it, and only the rows below a panel
        store_quantized(parts[0], scratch.QUANTIZED, task.member, task.n, task.i, task.j, PRECISION)


@gluon.jit
def has_readers(task: Task) -> gl.tensor:
    """Nobody waits for the tiles of the last tile row."""
    return task.i + 1 < gl.cdiv(task.n, TILE)


@gluon.jit
def factor_diagonal(a_ii: gl.base_value, original: gl.tensor, task: Task, scratch: PanelScratch) -> gl.tuple:
    """chol(A[i,i]) and its pivots. The tiles below get it at once, through its mailbox."""
    tile = a_ii.load(BY_ROW) if a_ii.dtype == gl.float64 else gl.convert_layout(a_ii, BY_ROW)
    if scratch.DIAGONAL is not None:
        tile = with_diagonal_shift(tile, original, task.rows[:, None] == columns_of(task.i))
    block_column, _, pivots = factor_block_column(((tile,),), EXACT=False)  # a triangle of one block
    l_ii = block_column[0]
    if has_readers(task):
        post(tile_mailbox(scratch.MAIL, task.member, task.n, task.i, task.i), for_solving(l_ii, pivots))
    return l_ii, pivots


@gluon.jit
def store_tile(FACTOR: gl.tensor, strides: Strides, task: Task, i: gl.tensor, j: gl.tensor, tile: gl.tensor) -> None:
    layout: gl.constexpr = coalesced(TILE, TILE, strides.lines_are_columns, strides.vector)
    rows, columns = indices(TILE, TILE, layout)
    rows, columns = rows + i * TILE, columns + j * TILE
    where, mask = FACTOR + offsets(strides, task.member, rows, columns), inside(strides, rows, columns, task.n)
    gl.store(where, gl.convert_layout(tile, layout), mask, eviction_policy="evict_first")


@gluon.jit
def store_diagonal(
    FACTOR: gl.tensor, factor: Strides, SIZES: gl.tensor, task: Task, l_ii: gl.tensor, pivots: gl.tensor,
    unscale: gl.tensor,
) -> None:  # fmt: skip
    """Write L[i,i] to the caller's factor."""
    l_ii = lower_triangle(l_ii, pivots, EXACT=False) * unscale[:, None]
    l_ii = or_identity(SIZES, task.size, l_ii, task.rows[:, None], columns_of(task.i))
    store_tile(FACTOR, factor, task, task.i, task.i, l_ii)


@gluon.jit
def store_below(
    FACTOR: gl.tensor, factor: Strides, SIZES: gl.tensor, task: Task, l_ij: gl.tensor, parts: gl.tuple,
    unscale: gl.tensor,
) -> None:  # fmt: skip
    """Write L[i,j] to the caller's factor, and zeros to tile (j, i)."""
    if l_ij.dtype == gl.float64:  # its parts hold it exactly, so it need not stay in registers during the pivot loop
        l_ij = side_by_side([part.load(BY_ROW) for part in parts])
    l_ij = or_identity(SIZES, task.size, l_ij * unscale[:, None], task.rows[:, None], columns_of(task.j))
    store_tile(FACTOR, factor, task, task.i, task.j, l_ij)
    store_tile(FACTOR, factor, task, task.j, task.i, gl.zeros_like(l_ij))


@gluon.jit
def store_padding(FACTOR: gl.tensor, factor: Strides, task: Task) -> None:
    """Past a ragged member's size, the factor is the identity."""
    dtype: gl.constexpr = FACTOR.dtype.element_ty
    if task.owns_diagonal:
        store_tile(FACTOR, factor, task, task.i, task.i, (task.rows[:, None] == columns_of(task.i)).to(dtype))
    if task.j >= task.first:
        store_tile(FACTOR, factor, task, task.i, task.j, gl.zeros([TILE, TILE], dtype, BY_ROW))
        store_tile(FACTOR, factor, task, task.j, task.i, gl.zeros([TILE, TILE], dtype, BY_ROW))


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
    PARTS: gl.constexpr = parts_for(PRECISION)
    tiles = gl.cdiv(n, TILE)
    member, i, j = draw_tile(TICKETS, batch, interleaved, tiles, first)
    PROGRESS += member.to(gl.int64) * tiles * COUNTER_STRIDE
    scratch = PanelScratch(PACKED, QUANTIZED, DIAGONAL, MAIL, SCALES, PROGRESS)
    owns_diagonal, rows = (i == j + 1) & (i < last), i * TILE + gl.arange(0, TILE, BY_LANE)
    task = Task(member, n, i, j, first, last, owns_diagonal, rows, size_of(SIZES, member, n))
    if SIZES is not None and i * TILE >= task.size:
        store_padding(FACTOR, factor, task)
        return
    unscale, original = reciprocal(load_scales(SCALES, member, n, rows)), load_scales(DIAGONAL, member, n, rows)

    a_ii = start_diagonal(SOURCE, source, task, scratch)
    l_ij = gl.zeros([TILE, TILE], dtype, BY_ROW)
    if j >= first:
        if dtype == gl.float64:
            a_ij = update_float64(SOURCE, source, a_ii, task, scratch)
        else:
            a_ij, a_ii = update(SOURCE, source, a_ii, task, scratch, PARTS)
        l_ij = solve(a_ij, task, scratch, PRECISION)

    parts = new_operand(dtype, TILE, PARTS)  # allocated only now, so that it can reuse the ring's shared memory
    if j >= first:
        split_into(parts, l_ij)
        if owns_diagonal:
            if has_readers(task):
                post(tile_mailbox(MAIL, member, n, i, j), l_ij)
            a_ii = minus_square(a_ii, parts)
        else:
            publish_tile(parts, task, scratch, PRECISION)

    if owns_diagonal:
        l_ii, pivots = factor_diagonal(a_ii, original, task, scratch)
        report(INFO + member, gl.min(failing_minor(pivots * unscale * unscale, rows, task.size), 0))
        store_diagonal(FACTOR, factor, SIZES, task, l_ii, pivots, unscale)

    if j >= first:  # no warp waits for the caller's copy, so it is written last
        store_below(FACTOR, factor, SIZES, task, l_ij, parts, unscale)


def launch_panel(operands: Operands, scratch: Scratch, columns: slice, interleaved: int, pdl: bool) -> Launch:
    """Factor `columns`, which start at a multiple of 32, and every row below them."""
    batch, n, _ = operands.source.shape
    first, last, tiles = (triton.cdiv(edge, TILE.value) for edge in (columns.start, columns.stop, n))
    sizes = dict(batch=batch, interleaved=min(interleaved, batch), n=n, first=first, last=last, num_warps=1)
    programs = batch * (1 + tiles_in_panel(tiles - first - 1, last - first))
    return ryuko_panel, programs, operands.arguments() | scratch._asdict() | sizes | pdl_options(pdl)
