"""Subtract finished columns from the columns to their right:  A22 := A22 - L21 L21ᵀ,  from the shadow of L21.

A CTA owns one square tile of A22 and waits for no other. Its operands, 32 columns of L at a time, pass through a
ring of shared-memory stages, so that the next two steps are on their way while this one multiplies.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from gluon_kernels import Launch
from gluon_kernels.compat import barrier
from gluon_kernels.prepare import Scratch
from gluon_kernels.shadow import SWIZZLED, TILE, load_scaled, load_scales, reciprocal, request, split_product, stage_of
from gluon_kernels.strided import Strides, indices, inside, offsets, strides_of

STAGES = gl.constexpr(3)  # 96 KiB at the largest tile, which every GPU from sm_80 on has
BAND = gl.constexpr(8)


@gluon.jit
def locate_tile(task: gl.tensor, n: gl.tensor, first: gl.tensor, last: gl.tensor, SIZE: gl.constexpr) -> gl.tuple:
    """A task's matrix, and its corner in tiles of 32. Tasks walk down bands of columns, to share operands in L2."""
    down, across = gl.cdiv(n - first * TILE, SIZE), gl.cdiv((last - first) * TILE, SIZE)
    member, task = task // (down * across), task % (down * across)
    band, task = task // (down * BAND), task % (down * BAND)
    width = gl.minimum(BAND, across - band * BAND)
    return member, first + task // width * (SIZE // TILE), first + (band * BAND + task % width) * (SIZE // TILE)


@gluon.jit
def store_unscaled(
    FACTOR: gl.tensor, strides: Strides, SCALES: gl.tensor, member: gl.tensor, n: gl.tensor,
    top: gl.tensor, left: gl.tensor, tile: gl.tensor,
) -> None:  # fmt: skip
    layout: gl.constexpr = tile.type.layout
    rows, columns = indices(tile.shape[0], tile.shape[1], layout)
    rows, columns = rows + top, columns + left
    tile = tile * reciprocal(load_scales(SCALES, member, n, rows)) * reciprocal(load_scales(SCALES, member, n, columns))
    gl.store(FACTOR + offsets(strides, member, rows, columns), tile, inside(strides, rows, columns, n))


@gluon.jit(do_not_specialize=["source", "factor", "n", "start", "first", "last"])
def split_update(
    SOURCE: gl.tensor, source: Strides, FACTOR: gl.tensor, factor: Strides,
    HIGH: gl.tensor, LOW: gl.tensor, SCALES: gl.tensor,
    n: gl.tensor, start: gl.tensor, first: gl.tensor, last: gl.tensor, SIZE: gl.constexpr,
) -> None:  # fmt: skip
    """Subtract tile columns `start` to `first` - 1 from tile columns `first` to `last` - 1."""
    mma: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [2, gl.num_warps() // 2], [16, 8])
    member, i, j = locate_tile(gl.program_id(0), n, first, last, SIZE)
    if j <= i:
        tile = load_scaled(SOURCE, source, SCALES, member, n, i * TILE, j * TILE, SIZE, mma)
        ring = gl.allocate_shared_memory(gl.float16, [4 * STAGES, SIZE, TILE], SWIZZLED)
        for k in range(start - (STAGES - 1), first):
            async_copy.wait_group(STAGES - 2)
            barrier()  # step k has arrived for every warp, and no warp still reads the stage that is refilled next
            ahead = k + STAGES - 1
            if ahead < first:
                request(stage_of(ring, ahead)[0], HIGH, LOW, member, n, i, ahead)
                request(stage_of(ring, ahead)[1], HIGH, LOW, member, n, j, ahead)
            async_copy.commit_group()
            if k >= start:
                l_ik, l_jk = stage_of(ring, k)
                tile -= split_product(l_ik, l_jk, mma)
        store_unscaled(FACTOR, factor, SCALES, member, n, i * TILE, j * TILE, tile)


def launch_update(
    source: torch.Tensor, factor: torch.Tensor, scratch: Scratch, finished: range, columns: range, size: int
) -> Launch:
    """Subtract the `finished` columns from `columns`, in tiles of `size`, 64 or 128. `columns` end at a tile or at n."""
    batch, n, _ = source.shape
    start, first, last = (triton.cdiv(edge, TILE.value) for edge in (finished.start, columns.start, columns.stop))
    arguments = dict(SOURCE=source, source=strides_of(source), FACTOR=factor, factor=strides_of(factor))
    shadow = dict(HIGH=scratch.HIGH, LOW=scratch.LOW, SCALES=scratch.SCALES)
    sizes = dict(n=n, start=start, first=first, last=last, SIZE=size, num_warps=size // 16)
    programs = batch * triton.cdiv(n - columns.start, size) * triton.cdiv(len(columns), size)
    return split_update, programs, arguments | shadow | sizes
