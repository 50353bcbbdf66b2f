"""`split_update`: subtract finished columns from those to their right,  A22 := A22 - L21 L21ᵀ,  with `mma_v2`.

A CTA owns one square tile of A22 and waits for no other. The shadow of L21 passes through a ring of shared-memory
stages, so that the next two steps are on their way while this one multiplies. A step is 32 columns, or 16 in float64.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from gluon_kernels import Launch
from gluon_kernels.chained import chaining, follow_previous_launch
from gluon_kernels.compat import barrier
from gluon_kernels.prepare import Scratch
from gluon_kernels.products import TILE, minus_product, mma_layout, new_parts
from gluon_kernels.ragged import size_of
from gluon_kernels.shadow import load_scaled, request, stage_of, store_unscaled
from gluon_kernels.strided import Operands, Strides
from gluon_kernels.update_tiles import locate_tile, tile_update

SIZE = gl.constexpr(128)
STAGES = gl.constexpr(3)  # 96 KiB, which every GPU from sm_80 on has


@gluon.jit(do_not_specialize=["source", "factor", "n", "start", "first", "last"])
def split_update(
    SOURCE: gl.tensor, source: Strides, FACTOR: gl.tensor, factor: Strides, SIZES: gl.tensor, SHADOW: gl.tensor,
    SCALES: gl.tensor, n: gl.tensor, start: gl.tensor, first: gl.tensor, last: gl.tensor, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    """Subtract tile columns `start` to `first` - 1 from tile columns `first` to `last` - 1."""
    follow_previous_launch(CHAINED)
    dtype: gl.constexpr = SOURCE.dtype.element_ty
    MMA: gl.constexpr = mma_layout(dtype, 2, 4)
    PARTS: gl.constexpr = 1 if dtype == gl.float64 else 2  # of each operand, in a step
    member, i, j = locate_tile(n, first, last, SIZE, SIZE)
    if (j <= i) & (i * TILE < size_of(SIZES, member, n)):
        tile = gl.full([SIZE, SIZE], 0, dtype, MMA)
        if dtype == gl.float32:
            tile = load_scaled(SOURCE, source, SCALES, member, n, i * TILE, j * TILE, (SIZE, SIZE), MMA)
        ring = new_parts(dtype, 2 * PARTS * STAGES, SIZE)
        begin, end = start * (2 // PARTS), first * (2 // PARTS)
        for step in range(begin - (STAGES - 1), end):
            async_copy.wait_group(STAGES - 2)
            barrier()  # this step has arrived for every warp, and no warp still reads the stage that is refilled next
            ahead = step + STAGES - 1
            if ahead < end:
                request(stage_of(ring, ahead, PARTS)[0], SHADOW, member, n, i, ahead)
                request(stage_of(ring, ahead, PARTS)[1], SHADOW, member, n, j, ahead)
            async_copy.commit_group()
            if step >= begin:
                l_ik, l_jk = stage_of(ring, step, PARTS)
                tile = minus_product(tile, l_ik, l_jk)
        if dtype == gl.float64:  # A comes in last: see `minus_product`
            tile += load_scaled(SOURCE, source, SCALES, member, n, i * TILE, j * TILE, (SIZE, SIZE), MMA)
        store_unscaled(FACTOR, factor, SCALES, member, n, i * TILE, j * TILE, tile)


def launch_split_update(operands: Operands, scratch: Scratch, finished: range, columns: range, chained: bool) -> Launch:
    programs, arguments = tile_update(operands, scratch, finished, columns, SIZE.value, SIZE.value)
    return split_update, programs, arguments | chaining(chained) | dict(SHADOW=scratch.SHADOW, num_warps=8)
