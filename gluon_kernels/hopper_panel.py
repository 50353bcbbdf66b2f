"""`hopper_panel`: factor a panel of any width in one launch, one CTA a block of 128 x 128. For sm_90 only.

The owner of block (i, j) computes, with k running over the panel's columns to the left of j,

    A[i,j] := A[i,j] - Σ L[i,k] L[j,k]ᵀ        on TMA and `warpgroup_mma`, 32 columns a step
    L[i,j] := A[i,j] L[j,j]⁻ᵀ                  or chol(A[j,j]) if i = j: see `block`

Blocks go out by ticket (see `schedule`), and each takes its steps as their operands appear. That is the look-ahead:
while one CTA works down the pivots, those of the next columns are already multiplying. Four warps compute, and a
fifth does the waiting for them: first it polls and copies, and then it publishes, which takes a fence.

Compared with `ryuko_panel` it loads a quarter as much for each product, but takes longer from one pivot to the next.
Indices count tiles of 32, and a row of blocks uses the progress counter of its first tile. Each CTA reads just the
part of A that it will overwrite, so the factor may replace the source.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from gluon_kernels import Launch
from gluon_kernels.block import HEIGHT, ROWS, WARPS, finish_block, store_identity
from gluon_kernels.chained import chaining, follow_previous_launch
from gluon_kernels.compat import async_load, barrier, tma_load
from gluon_kernels.prepare import Scratch
from gluon_kernels.products import SWIZZLED, TILE
from gluon_kernels.ragged import size_of
from gluon_kernels.schedule import COUNTER_STRIDE, draw_ticket, publish, tile_at, tiles_in_panel, wait_for
from gluon_kernels.shadow import load_scales, reciprocal, shadow_rows, stage_of
from gluon_kernels.strided import Operands, Strides, coalesced, indices, inside, offsets
from gluon_kernels.warpgroup import SLAB, WGMMA, new_barriers, retire, slab_product

STAGES = gl.constexpr(3)
# Two CTAs of two warpgroups share an SM. The fifth warp's group hands all but 24 registers to the one that computes.
REGISTERS = 128
HELPER_REGISTERS = gl.constexpr(24)


@gluon.constexpr_function
def in_pairs(by_column: bool) -> gl.SwizzledSharedLayout:
    """No bank conflicts for a tensor-core layout, in which a lane has pairs of columns."""
    return gl.SwizzledSharedLayout(8, 2, 4, [0, 1]) if by_column else gl.SwizzledSharedLayout(8, 1, 4, [1, 0])


@gluon.jit
def load_slabs(SOURCE: gl.tensor, strides: Strides, SCALES: gl.tensor, task: gl.tuple) -> gl.tuple:
    """The block of S A S, in two halves. It passes through shared memory so that whole lines travel together."""
    member, n, size, i, j, _ = task
    reach = gl.minimum(n, gl.cdiv(size, TILE) * TILE)
    staged = gl.allocate_shared_memory(gl.float32, [HEIGHT, HEIGHT], in_pairs(strides.lines_are_columns))
    rows, columns = indices(HEIGHT, HEIGHT, coalesced(HEIGHT, HEIGHT, strides.lines_are_columns, strides.vector))
    rows, columns = rows + i * TILE, columns + j * TILE
    where = SOURCE + offsets(strides, member, rows, columns)
    needed = inside(strides, rows, columns, reach) & (columns // TILE <= rows // TILE)
    async_load(staged, where, needed, eviction_policy="evict_first")
    async_copy.commit_group()
    down, across = indices(SLAB, HEIGHT, WGMMA)
    row_scales = [load_scales(SCALES, member, n, i * TILE + slab * SLAB + down) for slab in (0, 1)]
    column_scales = load_scales(SCALES, member, n, j * TILE + across)
    async_copy.wait_group(0)
    barrier()  # every lane's share has arrived
    return [staged.slice(slab * SLAB, SLAB).load(WGMMA) * row_scales[slab] * column_scales for slab in (0, 1)]


@gluon.jit
def fence_async_global() -> None:
    """Orders the stores that this thread has seen before the loads that it then asks of the copy engine."""
    gl.inline_asm_elementwise("fence.proxy.async.global; // $0", "=r", [], gl.int32, False, 1)


@gluon.jit
def copy_steps(ring: gl.tuple, task: gl.tuple, COPIES: tma.tensor_descriptor, PROGRESS: gl.tensor) -> None:
    """`filled` orders a stage's copies before its products, and `drained` its products before the next copies.

    A partial block's copies run on into other parts of the shadow. Those rows reach only entries that are never kept.
    """
    buffers, filled, drained = ring
    member, n, _, i, j, first = task
    ready = first
    for k in range(first, j):
        if ready <= k:
            ready = wait_for(PROGRESS, i, j, k, MAILED=False)
            fence_async_global()
        rows = shadow_rows(member, n, i, k) + shadow_rows(member, n, j, k)
        mbarrier.wait(drained.index(k % STAGES), (k - first) // STAGES % 2 ^ 1)  # passes at once in the first lap
        mbarrier.expect(filled.index(k % STAGES), 4 * HEIGHT * TILE * 2)
        for part in gl.static_range(4):
            tma_load(COPIES, [rows[part], 0], filled.index(k % STAGES), buffers.index(k % STAGES * 4 + part))


@gluon.jit
def multiply_steps(ring: gl.tuple, task: gl.tuple, slabs: gl.tuple) -> gl.tuple:
    buffers, filled, drained = ring
    _, n, size, i, j, first = task
    top, bottom = slabs
    for k in range(first, j):
        mbarrier.wait(filled.index(k % STAGES), (k - first) // STAGES % 2)
        l_ik, l_jk = stage_of(buffers, k)
        # A branch for each slab: in straight code both products would be in registers at once, and spill.
        if i * TILE < n:  # always
            top -= slab_product(l_ik, l_jk, 0)
        if i * TILE + SLAB < size:
            bottom -= slab_product(l_ik, l_jk, 1)
        mbarrier.arrive(drained.index(k % STAGES))  # one lane, after a barrier that the compiler adds
    return top, bottom


@gluon.jit
def as_block(slabs: gl.tuple) -> gl.shared_memory_descriptor:
    """Move two slabs of 64 x 128 to shared memory, as four block columns of 128 x 32."""
    whole = gl.reshape(gl.permute(gl.join(slabs[0], slabs[1]), [2, 0, 1]), [HEIGHT, 2, 2, TILE])
    even, odd = [gl.split(pair) for pair in gl.split(gl.permute(whole, [0, 3, 1, 2]))]
    block = gl.allocate_shared_memory(gl.float32, [WARPS, HEIGHT, TILE], in_pairs(False))
    for c in gl.static_range(WARPS):
        block.index(c).store((even, odd)[c % 2][c // 2])
    return block


@gluon.jit
def publish_steps(
    stored: gl.shared_memory_descriptor, PROGRESS: gl.tensor, i: gl.tensor, j: gl.tensor, count: gl.tensor
) -> None:
    for c in range(count):
        mbarrier.wait(stored.index(c), 0)
        publish(PROGRESS, i, j + c)


@gluon.jit(do_not_specialize=["source", "factor", "batch", "cohort", "n", "first"])
def hopper_panel(
    SOURCE: gl.tensor, source: Strides, FACTOR: gl.tensor, factor: Strides, INFO: gl.tensor, SIZES: gl.tensor,
    SHADOW: gl.tensor, MAIL: gl.tensor, SCALES: gl.tensor, PROGRESS: gl.tensor, TICKETS: gl.tensor,
    COPIES: tma.tensor_descriptor, batch: gl.tensor, cohort: gl.tensor, n: gl.tensor, first: gl.tensor,
    CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    """Factor tile columns from `first` on, from which all earlier columns have been subtracted. COPIES is SHADOW."""
    filled, drained, stored = new_barriers(STAGES, 1), new_barriers(STAGES, 1), new_barriers(WARPS, 1)
    follow_previous_launch(CHAINED)
    tiles = gl.cdiv(n, TILE)
    member, number = draw_ticket(TICKETS + first, batch, cohort)
    i, j = [index * WARPS for index in tile_at(number, first // WARPS, gl.cdiv(n, HEIGHT))]
    size = size_of(SIZES, member, n)
    task = (member, n, size, i, j, first)
    if SIZES is not None and i * TILE >= size:
        store_identity(FACTOR, factor, member, n, i, j)
        if i != j:
            store_identity(FACTOR, factor, member, n, j, i)
        return
    PROGRESS += member.to(gl.int64) * tiles * COUNTER_STRIDE
    unscale = reciprocal(load_scales(SCALES, member, n, i * TILE + gl.arange(0, HEIGHT, gl.SliceLayout(1, ROWS))))
    slabs = load_slabs(SOURCE, source, SCALES, task)

    ring = (gl.allocate_shared_memory(gl.float16, [4 * STAGES, HEIGHT, TILE], SWIZZLED), filled, drained)
    fence_async_shared()  # orders the barriers' first state, and the ring's earlier use, before the first copy
    slabs = gl.warp_specialize(
        [(multiply_steps, (ring, task, slabs)), (copy_steps, (ring, task, COPIES, PROGRESS))], [1], [HELPER_REGISTERS]
    )

    scratch = (SHADOW, MAIL, PROGRESS)
    block, count = as_block(slabs), gl.minimum(WARPS, gl.cdiv(size, TILE) - j)
    gl.warp_specialize(
        [
            (finish_block, (block, stored, task, scratch, FACTOR, factor, unscale, INFO, SIZES, count)),
            (publish_steps, (stored, PROGRESS, i, j, count)),
        ],
        [1],
        [HELPER_REGISTERS],
    )
    retire(filled)
    retire(drained)
    retire(stored)


def launch_hopper_panel(operands: Operands, scratch: Scratch, columns: range, cohort: int) -> Launch:
    """Factor `columns`, which start at a multiple of 128, and every row below them."""
    batch, n, _ = operands.source.shape
    first, last, blocks = (triton.cdiv(edge, HEIGHT.value) for edge in (columns.start, columns.stop, n))
    shadow = TensorDescriptor.from_tensor(scratch.SHADOW, [HEIGHT.value, TILE.value], SWIZZLED.value)
    sizes = dict(batch=batch, cohort=min(cohort, batch), n=n, first=first * WARPS.value)
    options = dict(num_warps=WARPS.value, maxnreg=REGISTERS) | chaining(True)
    programs = batch * tiles_in_panel(blocks - first, last - first)
    return hopper_panel, programs, operands.arguments() | scratch._asdict() | dict(COPIES=shadow) | sizes | options
