"""How both update kernels cut  A22 := A22 - L21 L21ᵀ  into one tile a CTA."""

from typing import Any

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from gluon_kernels.prepare import Scratch
from gluon_kernels.shadow import TILE
from gluon_kernels.strided import strides_of

BAND = gl.constexpr(16)


@gluon.jit
def locate_tile(n: gl.tensor, first: gl.tensor, last: gl.tensor, HEIGHT: gl.constexpr, WIDTH: gl.constexpr) -> gl.tuple:
    """This CTA's matrix, and its corner in tiles of 32. CTAs walk down bands of columns, to share operands in L2."""
    down, across = gl.cdiv(n - first * TILE, HEIGHT), gl.cdiv((last - first) * TILE, WIDTH)
    member, task = gl.program_id(0) // (down * across), gl.program_id(0) % (down * across)
    band, task = task // (down * BAND), task % (down * BAND)
    width = gl.minimum(BAND, across - band * BAND)
    return member, first + task // width * (HEIGHT // TILE), first + (band * BAND + task % width) * (WIDTH // TILE)


def tile_update(
    source: torch.Tensor,
    factor: torch.Tensor,
    scratch: Scratch,
    finished: range,
    columns: range,
    height: int,
    width: int,
) -> tuple[int, dict[str, Any]]:
    """The programs and arguments that subtract the `finished` columns from `columns`."""
    batch, n, _ = source.shape
    assert columns.stop == n or len(columns) % width == 0, "a tile would reach into columns that are not its own"
    start, first, last = (triton.cdiv(edge, TILE.value) for edge in (finished.start, columns.start, columns.stop))
    matrices = dict(SOURCE=source, source=strides_of(source), FACTOR=factor, factor=strides_of(factor))
    programs = batch * triton.cdiv(n - columns.start, height) * triton.cdiv(len(columns), width)
    return programs, matrices | dict(SCALES=scratch.SCALES, n=n, start=start, first=first, last=last)
