"""`hopper_update`: the same  A22 := A22 - L21 L21ᵀ  as `split_update`, on TMA and `warpgroup_mma`. For sm_90 only.

A CTA owns a tile of 128 columns, cut into slabs of 64 rows, and has three roles:

    one warp            copies the shadow, 32 columns a step, into a ring of stages
    warpgroup 0         multiplies the upper half of the slabs
    warpgroup 1         multiplies the lower half

A warpgroup must stop after each step to add the product to its total (see `split_product`). The two never wait
for each other, so they drift apart, and one multiplies while the other adds. Each stage has two mbarriers:
`filled` orders the copies before the products, and `drained` orders the products before the next copies.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from gluon_kernels import Launch
from gluon_kernels.chained import chaining, follow_previous_launch
from gluon_kernels.compat import tma_load
from gluon_kernels.prepare import Scratch
from gluon_kernels.products import SWIZZLED, TILE
from gluon_kernels.ragged import size_of
from gluon_kernels.shadow import load_scaled, shadow_rows, store_unscaled
from gluon_kernels.strided import Operands, Strides
from gluon_kernels.update_tiles import locate_tile, tile_update
from gluon_kernels.warpgroup import SLAB, WGMMA, WIDTH, new_barriers, slab_product


@gluon.jit
def copy_steps(ring: gl.tuple, task: gl.tuple, SHADOW: tma.tensor_descriptor) -> None:
    """A stage is a row of buffers of 128 x 32: (high, low) for the tile's columns, then for each 128 of its rows."""
    buffers, filled, drained = ring
    member, n, i, j, start, first = task
    STAGES: gl.constexpr = filled.shape[0]
    BUFFERS: gl.constexpr = buffers.shape[0] // STAGES
    for step in range(first - start):
        stage = step % STAGES
        mbarrier.wait(drained.index(stage), step // STAGES % 2 ^ 1)  # passes at once in the first lap
        mbarrier.expect(filled.index(stage), BUFFERS * WIDTH * TILE * 2)
        for pair in gl.static_range(BUFFERS // 2):
            rows = shadow_rows(member, n, j if pair == 0 else i + (pair - 1) * (WIDTH // TILE), start + step)
            for part in gl.static_range(2):
                tma_load(SHADOW, [rows[part], 0], filled.index(stage), buffers.index(stage * BUFFERS + 2 * pair + part))


@gluon.jit
def stage_product(buffers: gl.shared_memory_descriptor, stage_start: gl.tensor, slab: gl.constexpr) -> gl.tensor:
    left = [buffers.index(stage_start + 2 + slab // 2 * 2 + part) for part in (0, 1)]
    return slab_product(left, [buffers.index(stage_start + part) for part in (0, 1)], slab % 2)


@gluon.jit
def multiply_steps(
    ring: gl.tuple, task: gl.tuple, SOURCE: gl.tensor, source: Strides, FACTOR: gl.tensor, factor: Strides,
    SCALES: gl.tensor, FIRST_SLAB: gl.constexpr, SLABS: gl.constexpr,
) -> None:  # fmt: skip
    buffers, filled, drained = ring
    member, n, i, j, start, first = task
    STAGES: gl.constexpr = filled.shape[0]
    top = i * TILE + FIRST_SLAB * SLAB
    totals: gl.tuple = ()
    for slab in gl.static_range(SLABS):
        totals += (load_scaled(SOURCE, source, SCALES, member, n, top + slab * SLAB, j * TILE, (SLAB, WIDTH), WGMMA),)

    for step in range(first - start):
        stage = step % STAGES
        mbarrier.wait(filled.index(stage), step // STAGES % 2)
        updated: gl.tuple = ()
        for slab in gl.static_range(SLABS):
            updated += (totals[slab] - stage_product(buffers, stage * (buffers.shape[0] // STAGES), FIRST_SLAB + slab),)
        totals = updated
        mbarrier.arrive(drained.index(stage))

    for slab in gl.static_range(SLABS):
        store_unscaled(FACTOR, factor, SCALES, member, n, top + slab * SLAB, j * TILE, totals[slab])


@gluon.jit(do_not_specialize=["source", "factor", "n", "start", "first", "last"])
def hopper_update(
    SOURCE: gl.tensor, source: Strides, FACTOR: gl.tensor, factor: Strides, SIZES: gl.tensor,
    SHADOW: tma.tensor_descriptor, SCALES: gl.tensor, n: gl.tensor, start: gl.tensor, first: gl.tensor, last: gl.tensor,
    HEIGHT: gl.constexpr, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    """Subtract tile columns `start` to `first` - 1 from tile columns `first` to `last` - 1."""
    follow_previous_launch(CHAINED)
    BUFFERS: gl.constexpr = 2 + 2 * HEIGHT // WIDTH
    STAGES: gl.constexpr = 4
    SLABS: gl.constexpr = HEIGHT // SLAB // 2
    member, i, j = locate_tile(n, first, last, HEIGHT, WIDTH)
    if (j * TILE < i * TILE + HEIGHT) & (i * TILE < size_of(SIZES, member, n)):
        buffers = gl.allocate_shared_memory(gl.float16, [STAGES * BUFFERS, WIDTH, TILE], SWIZZLED)
        filled, drained = new_barriers(STAGES, 1), new_barriers(STAGES, 2)
        fence_async_shared()  # orders the barriers' first state before the copy engine's first arrival
        ring, task = (buffers, filled, drained), (member, n, i, j, start, first)
        gl.warp_specialize(
            [
                (multiply_steps, (ring, task, SOURCE, source, FACTOR, factor, SCALES, 0, SLABS)),
                (multiply_steps, (ring, task, SOURCE, source, FACTOR, factor, SCALES, SLABS, SLABS)),
                (copy_steps, (ring, task, SHADOW)),
            ],
            [4, 1],
            [232, 40],
        )


def launch_hopper_update(operands: Operands, scratch: Scratch, finished: range, columns: range, height: int) -> Launch:
    """In tiles of 128 columns and `height` rows, which is 128 or 256."""
    programs, arguments = tile_update(operands, scratch, finished, columns, height, WIDTH.value)
    shadow = TensorDescriptor.from_tensor(scratch.SHADOW, [WIDTH.value, TILE.value], SWIZZLED.value)
    return hopper_update, programs, arguments | chaining(True) | dict(SHADOW=shadow, HEIGHT=height, num_warps=4)
