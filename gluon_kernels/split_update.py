"""`split_update`: subtract finished columns from those to their right,  A22 := A22 - L21 L21ᵀ,  with `mma_v2`.

A CTA owns one square tile of A22 and waits for no other. The shadow of L21, 32 columns at a time, passes through a
ring of shared-memory stages, so that the next two steps are on their way while this one multiplies.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from gluon_kernels import Launch
from gluon_kernels.chained import chaining, follow_previous_launch
from gluon_kernels.compat import barrier
from gluon_kernels.prepare import Scratch
from gluon_kernels.shadow import SWIZZLED, TILE, load_scaled, request, split_product, stage_of, store_unscaled
from gluon_kernels.strided import Strides
from gluon_kernels.update_tiles import locate_tile, tile_update

SIZE = gl.constexpr(128)
MMA = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [2, 4], [16, 8]))
STAGES = gl.constexpr(3)  # 96 KiB, which every GPU from sm_80 on has


@gluon.jit(do_not_specialize=["source", "factor", "n", "start", "first", "last"])
def split_update(
    SOURCE: gl.tensor, source: Strides, FACTOR: gl.tensor, factor: Strides, SHADOW: gl.tensor, SCALES: gl.tensor,
    n: gl.tensor, start: gl.tensor, first: gl.tensor, last: gl.tensor, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    """Subtract tile columns `start` to `first` - 1 from tile columns `first` to `last` - 1."""
    follow_previous_launch(CHAINED)
    member, i, j = locate_tile(n, first, last, SIZE, SIZE)
    if j <= i:
        tile = load_scaled(SOURCE, source, SCALES, member, n, i * TILE, j * TILE, (SIZE, SIZE), MMA)
        ring = gl.allocate_shared_memory(gl.float16, [4 * STAGES, SIZE, TILE], SWIZZLED)
        for k in range(start - (STAGES - 1), first):
            async_copy.wait_group(STAGES - 2)
            barrier()  # step k has arrived for every warp, and no warp still reads the stage that is refilled next
            ahead = k + STAGES - 1
            if ahead < first:
                request(stage_of(ring, ahead)[0], SHADOW, member, n, i, ahead)
                request(stage_of(ring, ahead)[1], SHADOW, member, n, j, ahead)
            async_copy.commit_group()
            if k >= start:
                l_ik, l_jk = stage_of(ring, k)
                tile -= split_product(l_ik, l_jk, MMA)
        store_unscaled(FACTOR, factor, SCALES, member, n, i * TILE, j * TILE, tile)


def launch_split_update(
    source: torch.Tensor, factor: torch.Tensor, scratch: Scratch, finished: range, columns: range, chained: bool
) -> Launch:
    programs, arguments = tile_update(source, factor, scratch, finished, columns, SIZE.value, SIZE.value)
    return split_update, programs, arguments | chaining(chained) | dict(SHADOW=scratch.SHADOW, num_warps=8)
