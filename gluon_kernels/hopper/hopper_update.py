"""`hopper_update`: the same  A22 := A22 - L21 L21ᵀ  as `split_update`, on TMA and `warpgroup_mma`. For sm_90 only.

A CTA owns a tile of 128 columns, cut into slabs of 64 rows, and has three roles:

    one warp            copies the operands, in `steps`, into a ring of stages
    warpgroup 0         multiplies the upper half of the slabs
    warpgroup 1         multiplies the lower half

Except for "fast", a warpgroup must stop after each step to add the product to its total (see `split_product`). The two
never wait for each other, so they drift apart, and one multiplies while the other adds. Each stage has two mbarriers:
`filled` orders the copies before the products, and `drained` orders the products before the next copies. One lane
arrives for its warpgroup, so `drained` counts two arrivals.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from gluon_kernels.compat import tma_load
from gluon_kernels.factor.prepare import Scratch
from gluon_kernels.factor.scales import load_scaled, store_unscaled
from gluon_kernels.factor.steps import ROW_BYTES, new_ring, operand_at, step_rows, tiles_a_step
from gluon_kernels.factor.update_tiles import locate_tile, tile_update
from gluon_kernels.hopper.warpgroup import (
    SLAB,
    WIDTH,
    block_columns,
    copies_of,
    fence_async_global,
    new_barriers,
    slab_product,
    wgmma_layout,
)
from gluon_kernels.launch import Launch
from gluon_kernels.sync.dependent_launch import chaining, follow_previous_launch
from gluon_kernels.tile.long_sums import between_runs, end_of_run, new_leading, plan_runs
from gluon_kernels.tile.products import TILE, parts_for
from gluon_kernels.tile.ragged import size_of
from gluon_kernels.tile.registers import replaced
from gluon_kernels.tile.strided import Operands, Strides, coalesced

COPIER_REGISTERS, MULTIPLIER_REGISTERS = gl.constexpr(40), gl.constexpr(232)


@gluon.jit
def copy_steps(ring: gl.tuple, task: gl.tuple, L21: tma.tensor_descriptor, PRECISION: gl.constexpr) -> None:
    """A stage is a row of buffers: an operand for the tile's columns, then for each 128 of its rows."""
    buffers, filled, drained = ring
    member, n, i, j, begin, steps = task
    STAGES: gl.constexpr = filled.shape[0]
    PARTS: gl.constexpr = parts_for(PRECISION)
    OPERANDS: gl.constexpr = buffers.shape[0] // STAGES // PARTS
    fence_async_global()  # the previous launch wrote the operands with ordinary stores
    for step in range(steps):
        stage = step % STAGES
        mbarrier.wait(drained.index(stage), step // STAGES % 2 ^ 1)  # passes at once in the first lap
        mbarrier.expect(filled.index(stage), OPERANDS * WIDTH * ROW_BYTES)
        for operand in gl.static_range(OPERANDS):
            tile_row = j if operand == 0 else i + (operand - 1) * (WIDTH // TILE)
            rows = step_rows(member, n, tile_row, begin + step, PRECISION)
            for part in gl.static_range(PARTS):
                buffer = buffers.index((stage * OPERANDS + operand) * PARTS + part)
                tma_load(L21, [rows[part], 0], filled.index(stage), buffer)


@gluon.jit
def with_step(
    total: gl.tensor, buffers: gl.shared_memory_descriptor, first: gl.tensor, slab: gl.constexpr,
    PRECISION: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Take one slab through the stage that starts at buffer `first`.

    Beside the rounding of one fp16 product, the bias of a long sum is small. So for "fast" the tensor cores keep the
    sum, which is a tenth faster. It starts from zero, and A comes in last.
    """
    PARTS: gl.constexpr = parts_for(PRECISION)
    left, right = operand_at(buffers, first + (1 + slab // 2) * PARTS, PARTS), operand_at(buffers, first, PARTS)
    if PRECISION == "fast":
        total = warpgroup_mma(left[0].slice(slab % 2 * SLAB, SLAB), right[0].permute([1, 0]), total, is_async=True)
        return warpgroup_mma_wait(0, [total])
    else:
        return total - slab_product(left, right, slab % 2)


@gluon.jit
def store_slab(
    total: gl.tensor, SOURCE: gl.tensor, source: Strides, FACTOR: gl.tensor, factor: Strides, SCALES: gl.tensor,
    member: gl.tensor, n: gl.tensor, top: gl.tensor, j: gl.tensor, FROM_ZERO: gl.constexpr,
) -> None:  # fmt: skip
    """32 columns at a time, through shared memory. In a product's layout each access would touch eight lines."""
    READ: gl.constexpr = coalesced(SLAB, TILE, source.lines_are_columns, source.vector, 4)
    WRITE: gl.constexpr = coalesced(SLAB, TILE, factor.lines_are_columns, factor.vector, 4)
    if FROM_ZERO:
        given = [
            load_scaled(SOURCE, source, SCALES, member, n, top, (j + c) * TILE, (SLAB, TILE), READ)
            for c in (0, 1, 2, 3)
        ]
    columns = block_columns(total)
    for c in gl.static_range(len(columns)):
        tile = gl.convert_layout(columns[c], WRITE)
        if FROM_ZERO:
            tile = gl.convert_layout(given[c], WRITE) - tile
        store_unscaled(FACTOR, factor, SCALES, member, n, top, (j + c) * TILE, tile)


@gluon.jit
def multiply_steps(
    ring: gl.tuple, task: gl.tuple, SOURCE: gl.tensor, source: Strides, FACTOR: gl.tensor, factor: Strides,
    SCALES: gl.tensor, FIRST_SLAB: gl.constexpr, SLABS: gl.constexpr, PRECISION: gl.constexpr,
) -> None:  # fmt: skip
    buffers, filled, drained = ring
    member, n, i, j, begin, steps = task
    STAGES: gl.constexpr = filled.shape[0]
    WGMMA: gl.constexpr = wgmma_layout(buffers.dtype)
    FROM_ZERO: gl.constexpr = PRECISION == "fast"
    top = i * TILE + FIRST_SLAB * SLAB
    totals: gl.tuple = ()
    for slab in gl.static_range(SLABS):
        if FROM_ZERO:
            total = gl.zeros([SLAB, WIDTH], gl.float32, WGMMA)
        else:
            total = load_scaled(SOURCE, source, SCALES, member, n, top + slab * SLAB, j * TILE, (SLAB, WIDTH), WGMMA)
        totals += (total,)

    if PRECISION == "full":  # see `long_sums`
        leading = new_leading(totals, gl.float8e4nv)
        runs, due = plan_runs(n, begin, begin + steps, 1)
    for step in range(steps):
        if PRECISION == "full" and begin + step == due:
            for slab in gl.static_range(SLABS):
                totals = replaced(totals, slab, between_runs(totals[slab], leading[slab], runs, due))
            due = end_of_run(runs, due)
        stage = step % STAGES
        mbarrier.wait(filled.index(stage), step // STAGES % 2)
        updated: gl.tuple = ()
        for slab in gl.static_range(SLABS):
            first = stage * (buffers.shape[0] // STAGES)
            updated += (with_step(totals[slab], buffers, first, FIRST_SLAB + slab, PRECISION),)
        totals = updated
        mbarrier.arrive(drained.index(stage))

    for slab in gl.static_range(SLABS):
        store_slab(totals[slab], SOURCE, source, FACTOR, factor, SCALES, member, n, top + slab * SLAB, j, FROM_ZERO)


@gluon.jit(do_not_specialize=["source", "factor", "n", "start", "first", "last"])
def hopper_update(
    SOURCE: gl.tensor, source: Strides, FACTOR: gl.tensor, factor: Strides, SIZES: gl.tensor,
    L21: tma.tensor_descriptor, SCALES: gl.tensor, n: gl.tensor, start: gl.tensor, first: gl.tensor, last: gl.tensor,
    HEIGHT: gl.constexpr, PRECISION: gl.constexpr, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    """Subtract tile columns `start` to `first` - 1 from tile columns `first` to `last` - 1."""
    follow_previous_launch(CHAINED)
    STAGES: gl.constexpr = 4
    SLABS: gl.constexpr = HEIGHT // SLAB // 2
    TILES: gl.constexpr = tiles_a_step(PRECISION)
    member, i, j = locate_tile(n, first, last, HEIGHT, WIDTH)
    if (j * TILE < i * TILE + HEIGHT) & (i * TILE < size_of(SIZES, member, n)):
        buffers = new_ring(gl.float32, STAGES * (1 + HEIGHT // WIDTH), WIDTH, PRECISION)
        filled, drained = new_barriers(STAGES, 1), new_barriers(STAGES, 2)
        fence_async_shared()  # orders the barriers' first state before the copy engine's first arrival
        ring, task = (buffers, filled, drained), (member, n, i, j, start // TILES, (first - start) // TILES)
        gl.warp_specialize(
            [
                (multiply_steps, (ring, task, SOURCE, source, FACTOR, factor, SCALES, 0, SLABS, PRECISION)),
                (multiply_steps, (ring, task, SOURCE, source, FACTOR, factor, SCALES, SLABS, SLABS, PRECISION)),
                (copy_steps, (ring, task, L21, PRECISION)),
            ],
            [4, 1],  # warps of each partition but the first, which has the launch's own
            [MULTIPLIER_REGISTERS, COPIER_REGISTERS],
        )


def launch_hopper_update(operands: Operands, scratch: Scratch, finished: range, columns: range, height: int) -> Launch:
    """In tiles of 128 columns and `height` rows, which is 128 or 256."""
    programs, arguments = tile_update(operands, scratch, finished, columns, height, WIDTH.value)
    variant = dict(L21=copies_of(scratch), HEIGHT=height, num_warps=4)
    return hopper_update, programs, arguments | chaining(True) | variant
