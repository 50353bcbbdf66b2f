"""The first launch of a blocked factorization: choose each row's scale, and zero the counters and `info`.

The scales come from A's diagonal, which `out=A` overwrites later. Being a kernel, the reset is in stream order
and is replayed with a CUDA graph.
"""

from typing import NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from gluon_kernels import Launch
from gluon_kernels.pivots import BY_LANE
from gluon_kernels.schedule import COUNTER_STRIDE
from gluon_kernels.shadow import TILE, scale_for


class Scratch(NamedTuple):
    """What the launches of one factorization share."""

    HIGH: torch.Tensor
    LOW: torch.Tensor
    DIAGONALS: torch.Tensor
    SCALES: torch.Tensor
    PROGRESS: torch.Tensor
    TICKETS: torch.Tensor


def scratch_for(source: torch.Tensor) -> Scratch:
    """At most 1.25 times the size of the source (at n = 65), and half of it for large n."""
    batch, n, _ = source.shape
    tiles = triton.cdiv(n, TILE.value)
    shadow = (batch * tiles * (tiles - 1) // 2 * TILE.value, TILE.value)
    return Scratch(
        HIGH=source.new_empty(shadow, dtype=torch.float16),
        LOW=source.new_empty(shadow, dtype=torch.float16),
        DIAGONALS=source.new_empty(batch, tiles - 1, TILE.value, TILE.value),
        SCALES=source.new_empty(batch, tiles, TILE.value),
        PROGRESS=source.new_empty(batch, tiles, COUNTER_STRIDE.value, dtype=torch.int32),
        TICKETS=source.new_empty(tiles, dtype=torch.int32),
    )


@gluon.jit(do_not_specialize=["member_stride", "diagonal_stride", "n"])
def prepare(
    SOURCE: gl.tensor, member_stride: gl.tensor, diagonal_stride: gl.tensor, INFO: gl.tensor,
    SCALES: gl.tensor, PROGRESS: gl.tensor, TICKETS: gl.tensor, n: gl.tensor,
) -> None:  # fmt: skip
    """One warp a tile row."""
    tile_row = gl.program_id(0).to(gl.int64)
    member, i = tile_row // gl.cdiv(n, TILE), tile_row % gl.cdiv(n, TILE)
    lane = gl.arange(0, TILE, BY_LANE)
    rows = i * TILE + lane
    diagonal = gl.load(SOURCE + member * member_stride + rows * diagonal_stride, rows < n, other=1.0)
    gl.store(SCALES + tile_row * TILE + lane, scale_for(diagonal))
    gl.store(PROGRESS + tile_row * COUNTER_STRIDE, 0)
    gl.store(TICKETS + i, 0, member == 0)
    gl.store(INFO + member, 0, i == 0)


def launch_prepare(source: torch.Tensor, info: torch.Tensor, scratch: Scratch) -> Launch:
    batch, n, _ = source.shape
    member, row, column = source.stride()
    arguments = dict(SOURCE=source, member_stride=member, diagonal_stride=row + column, INFO=info)
    shared = dict(SCALES=scratch.SCALES, PROGRESS=scratch.PROGRESS, TICKETS=scratch.TICKETS)
    return prepare, batch * triton.cdiv(n, TILE.value), arguments | shared | dict(n=n, num_warps=1)
