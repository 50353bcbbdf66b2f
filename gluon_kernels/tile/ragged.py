"""Batches whose members have sizes of their own. For any other batch SIZES is None, and none of this is compiled.

Entry (i, j) of L depends on no row below i. So kernels carry whatever lies past a member's size along with the rest,
and replace it on the way out. A program whose rows are all past the size only writes the identity.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

BAD_SIZE = gl.constexpr(-1)


@gluon.jit
def size_of(SIZES: gl.tensor, member: gl.tensor, n: gl.tensor) -> gl.tensor:
    """A size outside 0 to n becomes BAD_SIZE, which leaves the member no rows and is also its `info`."""
    if SIZES is None:
        return n
    else:
        size = gl.load(SIZES + member)
        return gl.where((size >= 0) & (size <= n), size.to(gl.int32), BAD_SIZE)


@gluon.jit
def or_bad_size(SIZES: gl.tensor, size: gl.tensor, info: gl.tensor) -> gl.tensor:
    if SIZES is not None:
        info = gl.where(size == BAD_SIZE, BAD_SIZE, info)
    return info


@gluon.jit
def or_identity(SIZES: gl.tensor, size: gl.tensor, tile: gl.tensor, rows: gl.tensor, columns: gl.tensor) -> gl.tensor:
    if SIZES is not None:
        tile = gl.where(rows < size, tile, (rows == columns).to(tile.dtype))
    return tile
