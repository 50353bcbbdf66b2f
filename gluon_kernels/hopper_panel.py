"""`hopper_panel`: factor a panel of any width in one launch, one CTA a 128 x 128 block. For sm_90 only.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from gluon_kernels import Launch
from gluon_kernels.chained import chaining, follow_previous_launch
from gluon_kernels.compat import async_load, barrier, reinterpret, tma_load
from gluon_kernels.mail import mailbox
from gluon_kernels.pivots import NO_FAILURE, failing_minor, for_solving, solve_rows
from gluon_kernels.prepare import Scratch
from gluon_kernels.registers import UNSWIZZLED
from gluon_kernels.schedule import COUNTER_STRIDE, draw_ticket, publish, report, tile_at, tiles_in_panel, wait_for
from gluon_kernels.shadow import (
    SWIZZLED,
    TILE,
    load_scaled,
    load_scales,
    reciprocal,
    shadow_pointers,
    shadow_rows,
    split_into,
    split_product,
    stage_of,
)
from gluon_kernels.strided import Strides, coalesced, indices, inside, offsets, strides_of
from gluon_kernels.tall import HEIGHT, MMA, ROWS, WARPS, factor_tall, relayout, swizzled

SLAB = gl.constexpr(64)
WGMMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEIGHT.value, 16]))
STAGES = gl.constexpr(3)


@gluon.jit
def start_product(left: gl.tuple, right: gl.tuple, slab: gl.constexpr) -> gl.tensor:
    right_high, right_low = [part.permute([1, 0]) for part in right]
    left_high, left_low = [part.slice(slab * SLAB, SLAB) for part in left]
    product = gl.full([SLAB, HEIGHT], 0, gl.float32, WGMMA)
    product = warpgroup_mma(left_low, right_high, product, use_acc=False, is_async=True)
    product = warpgroup_mma(left_high, right_low, product, is_async=True)
    return warpgroup_mma(left_high, right_high, product, is_async=True)


@gluon.jit
def fence_async_global() -> None:
    """Orders the stores that this thread has seen before the loads that it then asks of the copy engine."""
    gl.inline_asm_elementwise("fence.proxy.async.global; // $0", "=r", [], gl.int32, False, 1)


@gluon.jit
def absorb(
    slabs: gl.tuple, BLOCKS: tma.tensor_descriptor, PROGRESS: gl.tensor, member: gl.tensor, n: gl.tensor, i: gl.tensor,
    j: gl.tensor, first: gl.tensor,
) -> gl.tuple:  # fmt: skip
    ring = gl.allocate_shared_memory(gl.float16, [4 * STAGES, HEIGHT, TILE], SWIZZLED)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), 1)
    fence_async_shared()
    top, bottom = slabs
    ready, requested = first, first
    for k in range(first, j):
        if ready <= k:
            ready = gl.minimum(wait_for(PROGRESS, i, j, k, MAILED=False), j)
            fence_async_global()
        barrier()
        while requested < gl.minimum(ready, k + STAGES):
            arrival = filled.index(requested % STAGES)
            mbarrier.expect(arrival, 4 * HEIGHT * TILE * 2)
            rows = shadow_rows(member, n, i, requested) + shadow_rows(member, n, j, requested)
            for part in gl.static_range(4):
                tma_load(BLOCKS, [rows[part], 0], arrival, ring.index(requested % STAGES * 4 + part))
            requested += 1
        mbarrier.wait(filled.index(k % STAGES), (k - first) // STAGES % 2)
        l_ik, l_jk = stage_of(ring, k)
        if i * TILE < n:
            top -= warpgroup_mma_wait(0, [start_product(l_ik, l_jk, 0)])
        if i * TILE + SLAB < n:
            bottom -= warpgroup_mma_wait(0, [start_product(l_ik, l_jk, 1)])
    for stage in gl.static_range(STAGES):
        mbarrier.invalidate(filled.index(stage))
    return top, bottom


@gluon.jit
def block_columns(slabs: gl.tuple) -> gl.tuple:
    """Two slabs of 64 x 128 as four block columns of 128 x 32. Emits no instruction."""
    block = gl.reshape(gl.permute(gl.join(slabs[0], slabs[1]), [2, 0, 1]), [HEIGHT, 2, 2, TILE])
    even, odd = gl.split(gl.permute(block, [0, 3, 1, 2]))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    return [gl.convert_layout(column, MMA, assert_trivial=True) for column in (first, second, third, fourth)]


@gluon.jit
def tiles_of(parts: gl.tuple) -> gl.tuple:
    return [reinterpret(part, gl.float16, [WARPS, TILE, TILE], SWIZZLED) for part in parts]


@gluon.jit
def subtract_column(columns: gl.tuple, left: gl.tuple, right: gl.tuple, c: gl.tensor, count: gl.tensor) -> gl.tuple:
    """Update the block columns after c, and move each up one place."""
    moved: gl.tuple = ()
    for step in gl.static_range(1, WARPS):
        column = columns[step]
        if c + step < count:
            column -= split_product(left, [part.index(c + step) for part in tiles_of(right)], MMA)
        moved += (column,)
    return moved + (columns[WARPS - 1],)


@gluon.jit
def store_rows(
    parts: gl.tuple, SHADOW: gl.tensor, member: gl.tensor, n: gl.tensor, i: gl.tensor, k: gl.tensor
) -> None:
    rows, pointers = shadow_pointers(SHADOW, member, n, i, k, HEIGHT)
    mask = (rows >= (k + 1 - i) * TILE) & (rows < n - i * TILE)
    values = [parts[part].load(pointers[part].type.layout) for part in (0, 1)]
    for part in gl.static_range(2):
        gl.store(pointers[part], values[part], mask)


@gluon.jit
def factor_diagonal(
    columns: gl.tuple, parked: gl.shared_memory_descriptor, SHADOW: gl.tensor, MAIL: gl.tensor, SCALES: gl.tensor,
    PROGRESS: gl.tensor, INFO: gl.tensor, member: gl.tensor, n: gl.tensor, j: gl.tensor, count: gl.tensor,
) -> None:  # fmt: skip
    rows, across = indices(HEIGHT, TILE, ROWS)
    own = gl.arange(0, HEIGHT, gl.SliceLayout(1, ROWS))
    kept = gl.full([HEIGHT], 1, gl.float32, gl.SliceLayout(1, ROWS))
    unscale = reciprocal(load_scales(SCALES, member, n, j * TILE + own))
    followed = j * TILE + HEIGHT < n
    for c in range(count):
        finished, pivots = factor_tall(relayout(columns[0], ROWS, False), c)  #T factor
        kept = gl.where(own // TILE == c, pivots, kept)
        if followed:
            words = for_solving(finished, pivots).to(gl.uint32, bitcast=True)
            gl.store(mailbox(MAIL, member, n, j + c, j + c) + across * TILE + rows % TILE, words, rows // TILE == c)
        parked.index(c).store(finished)  #T park
        if c + 1 < count:
            parts = [gl.allocate_shared_memory(gl.float16, [HEIGHT, TILE], SWIZZLED) for _ in (0, 1)]
            split_into(parts, finished)
            if followed:
                store_rows(parts, SHADOW, member, n, j, j + c)
            columns = subtract_column(columns, parts, parts, c, count)  #T products
        if followed:
            publish(PROGRESS, j, j + c)  #T publish
    report(INFO + member, gl.min(failing_minor(kept * unscale * unscale, j * TILE + own, n), 0))


@gluon.jit
def solve_below(
    columns: gl.tuple, parked: gl.shared_memory_descriptor, SHADOW: gl.tensor, MAIL: gl.tensor, PROGRESS: gl.tensor,
    member: gl.tensor, n: gl.tensor, i: gl.tensor, j: gl.tensor,
) -> None:  # fmt: skip
    lines, along = indices(TILE, TILE, gl.BlockedLayout([1, 4], [4, 8], [WARPS, 1], [1, 0]))
    ready = j
    for c in range(WARPS):
        k = j + c
        unsolved = relayout(columns[0], ROWS, False)  #T relayout
        if ready <= k:
            ready = wait_for(PROGRESS, j, j, k, MAILED=False)  #T wait
        l_kk = gl.allocate_shared_memory(gl.uint32, [TILE, TILE], UNSWIZZLED)
        l_jk = [gl.allocate_shared_memory(gl.float16, [HEIGHT, TILE], SWIZZLED) for _ in (0, 1)]
        async_load(l_kk, mailbox(MAIL, member, n, k, k) + lines * TILE + along, None, cache_modifier=".cg")
        async_copy.commit_group()
        rows, pointers = shadow_pointers(SHADOW, member, n, j, k, HEIGHT)
        for part in gl.static_range(2):
            async_load(l_jk[part], pointers[part], rows >= (c + 1) * TILE, cache_modifier=".cg")
        async_copy.commit_group()
        async_copy.wait_group(1)
        barrier()  #T fetch
        solved = solve_rows(unsolved, reinterpret(l_kk, gl.float32, [TILE, TILE], UNSWIZZLED))
        l_ik = [gl.allocate_shared_memory(gl.float16, [HEIGHT, TILE], SWIZZLED) for _ in (0, 1)]
        split_into(l_ik, solved)
        parked.index(c).store(solved)
        async_copy.wait_group(0)
        barrier()  #T solve
        store_rows(l_ik, SHADOW, member, n, i, k)
        columns = subtract_column(columns, l_ik, l_jk, c, WARPS)  #T products
        publish(PROGRESS, i, k)  #T publish


@gluon.jit
def store_block(
    FACTOR: gl.tensor, strides: Strides, SCALES: gl.tensor, member: gl.tensor, n: gl.tensor, i: gl.tensor,
    j: gl.tensor, parked: gl.shared_memory_descriptor, count: gl.tensor,
) -> None:  # fmt: skip
    layout: gl.constexpr = coalesced(HEIGHT, TILE, strides.lines_are_columns, strides.vector)
    down, across = indices(HEIGHT, TILE, layout)
    rows = i * TILE + down
    unscale = reciprocal(load_scales(SCALES, member, n, rows))
    for c in range(count):
        columns = (j + c) * TILE + across
        column = gl.where(columns <= rows, parked.index(c).load(layout) * unscale, 0.0)
        gl.store(FACTOR + offsets(strides, member, rows, columns), column, inside(strides, rows, columns, n), eviction_policy="evict_first")
    if i != j:
        for c in range(gl.minimum(WARPS, gl.cdiv(n, TILE) - i)):
            above, right = j * TILE + down, (i + c) * TILE + across
            gl.store(FACTOR + offsets(strides, member, above, right), 0.0, inside(strides, above, right, n), eviction_policy="evict_first")


@gluon.jit(do_not_specialize=["source", "factor", "batch", "cohort", "n", "first"])
def hopper_panel(
    SOURCE: gl.tensor, source: Strides, FACTOR: gl.tensor, factor: Strides, INFO: gl.tensor,
    SHADOW: gl.tensor, MAIL: gl.tensor, SCALES: gl.tensor, PROGRESS: gl.tensor, TICKETS: gl.tensor,
    BLOCKS: tma.tensor_descriptor, batch: gl.tensor, cohort: gl.tensor, n: gl.tensor, first: gl.tensor, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    """Factor tile columns from `first` on, from which all earlier columns have been subtracted."""
    follow_previous_launch(CHAINED)
    tiles = gl.cdiv(n, TILE)
    member, task = draw_ticket(TICKETS + first, batch, cohort)
    i, j = [index * WARPS for index in tile_at(task, first // WARPS, gl.cdiv(n, HEIGHT))]
    PROGRESS += member.to(gl.int64) * tiles * COUNTER_STRIDE  #T ticket
    slabs = [
        load_scaled(SOURCE, source, SCALES, member, n, i * TILE + slab * SLAB, j * TILE, (SLAB, HEIGHT), WGMMA)
        for slab in (0, 1)
    ]  #T load
    columns = block_columns(absorb(slabs, BLOCKS, PROGRESS, member, n, i, j, first))  #T absorb
    parked = gl.allocate_shared_memory(gl.float32, [WARPS, HEIGHT, TILE], swizzled(factor.lines_are_columns))
    count = gl.minimum(WARPS, tiles - j)
    if i == j:
        factor_diagonal(columns, parked, SHADOW, MAIL, SCALES, PROGRESS, INFO, member, n, j, count)
    else:
        solve_below(columns, parked, SHADOW, MAIL, PROGRESS, member, n, i, j)
    store_block(FACTOR, factor, SCALES, member, n, i, j, parked, count)  #T store


def launch_hopper_panel(
    source: torch.Tensor, factor: torch.Tensor, info: torch.Tensor, scratch: Scratch, columns: range, cohort: int,
    chained: bool,
) -> Launch:  # fmt: skip
    """Factor `columns`, which start at a multiple of 128, and every row below them."""
    batch, n, _ = source.shape
    first, last, blocks = (triton.cdiv(edge, HEIGHT.value) for edge in (columns.start, columns.stop, n))
    arguments = dict(SOURCE=source, source=strides_of(source), FACTOR=factor, factor=strides_of(factor), INFO=info)
    sizes = dict(batch=batch, cohort=min(cohort, batch), n=n, first=first * WARPS.value, num_warps=WARPS.value)
    programs = batch * tiles_in_panel(blocks - first, last - first)
    shadow = TensorDescriptor.from_tensor(scratch.SHADOW, [HEIGHT.value, TILE.value], SWIZZLED.value)
    return hopper_panel, programs, arguments | scratch._asdict() | dict(BLOCKS=shadow) | sizes | chaining(chained)
