"""The first launch of a blocked factorization: choose each row's scale, and reset counters, mailboxes and `info`.

The scales come from A's diagonal, which `out=A` overwrites later. Being a kernel, the reset is in stream order
and is replayed with a CUDA graph.
"""

from typing import NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from gluon_kernels import Launch
from gluon_kernels.chained import chaining, follow_previous_launch
from gluon_kernels.mail import WORDS, clear, mailbox, mailboxes_for
from gluon_kernels.registers import BY_LANE
from gluon_kernels.schedule import COUNTER_STRIDE
from gluon_kernels.shadow import TILE, scale_for, shadow_rows_for


class Scratch(NamedTuple):
    """What the launches of one factorization share."""

    SHADOW: torch.Tensor
    MAIL: torch.Tensor
    SCALES: torch.Tensor
    PROGRESS: torch.Tensor
    TICKETS: torch.Tensor


def scratch_for(source: torch.Tensor) -> Scratch:
    """At most 1.1 times the size of the source (at n = 129), and half of it for large n."""
    batch, n, _ = source.shape
    tiles = triton.cdiv(n, TILE.value)
    return Scratch(
        SHADOW=source.new_empty(batch * shadow_rows_for(tiles), TILE.value, dtype=torch.float16),
        MAIL=source.new_empty(batch, mailboxes_for(tiles), WORDS.value, dtype=torch.uint32),
        SCALES=source.new_empty(batch, tiles, TILE.value),
        PROGRESS=source.new_empty(batch, tiles, COUNTER_STRIDE.value, dtype=torch.int32),
        TICKETS=source.new_empty(tiles, dtype=torch.int32),
    )


@gluon.jit(do_not_specialize=["member_stride", "diagonal_stride", "n", "mailed"])
def prepare(
    SOURCE: gl.tensor, member_stride: gl.tensor, diagonal_stride: gl.tensor, INFO: gl.tensor, MAIL: gl.tensor,
    SCALES: gl.tensor, PROGRESS: gl.tensor, TICKETS: gl.tensor, n: gl.tensor, mailed: gl.tensor, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    """One warp a tile row."""
    follow_previous_launch(CHAINED)
    tiles = gl.cdiv(n, TILE)
    tile_row = gl.program_id(0).to(gl.int64)
    member, i = gl.program_id(0) // tiles, gl.program_id(0) % tiles
    lane = gl.arange(0, TILE, BY_LANE)
    rows = (i * TILE + lane).to(gl.int64)
    diagonal = gl.load(SOURCE + member.to(gl.int64) * member_stride + rows * diagonal_stride, rows < n, other=1.0)
    gl.store(PROGRESS + tile_row * COUNTER_STRIDE, 0)
    gl.store(TICKETS + i, 0, member == 0)
    gl.store(INFO + member, 0, i == 0)
    if (i + 1 < tiles) & (mailed != 0):
        clear(mailbox(MAIL, member, n, i, i))
        if i > 0:
            clear(mailbox(MAIL, member, n, i, i - 1))
    gl.store(SCALES + tile_row * TILE + lane, scale_for(diagonal))


def launch_prepare(source: torch.Tensor, info: torch.Tensor, scratch: Scratch, mailed: bool, chained: bool) -> Launch:
    """`mailed` says whether the panels need empty mailboxes."""
    batch, n, _ = source.shape
    member, row, column = source.stride()
    arguments = dict(SOURCE=source, member_stride=member, diagonal_stride=row + column, INFO=info, n=n, num_warps=1)
    shared = dict(MAIL=scratch.MAIL, SCALES=scratch.SCALES, PROGRESS=scratch.PROGRESS, TICKETS=scratch.TICKETS)
    programs = batch * triton.cdiv(n, TILE.value)
    return prepare, programs, arguments | shared | dict(mailed=int(mailed)) | chaining(chained)
