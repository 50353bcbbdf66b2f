"""The packed copy: finished tiles of L, kept in scratch as the two parts that `products` multiplies.

Each tile is split once, by the program that finished it, and not by each of its many readers. In float32 the parts
are fp16, and hold the factor with its rows scaled to fit (see `scales`):

    S L  =  high + low            high = fp16(S L),  low = fp16(S L - high)

PACKED is one array, as wide as a part. It holds each matrix's block columns in turn: first the high parts of the
tiles below the diagonal, then their low parts. For a matrix of 4 x 4 tiles, the order is:

    high   .               low    .
           0  .                   3  .
           1  6  .                4  8  .
           2  7 10  .             5  9 11  .

What nobody will read stays unwritten: the low parts at reduced precision, and tiles that are read only from a
`mailbox` or from the `quantized` copy.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from gluon_kernels.compat import async_load
from gluon_kernels.tile.products import TILE
from gluon_kernels.tile.strided import indices


def packed_rows_for(tiles: int) -> int:
    """For one matrix of this many tile rows."""
    return tiles * (tiles - 1) * TILE.value


@gluon.jit
def packed_rows(member: gl.tensor, n: gl.tensor, i: gl.tensor, k: gl.tensor) -> gl.tuple:
    """The rows of PACKED at which the high and the low part of tile (i, k) start."""
    tiles = gl.cdiv(n, TILE)
    high = member * (tiles * (tiles - 1)) + k * (2 * tiles - k - 1) + (i - k - 1)
    return high * TILE, (high + tiles - k - 1) * TILE


@gluon.jit
def part_pointers(PACKED: gl.tensor, starts: gl.tuple, buffers: gl.tuple) -> gl.tuple:
    """Row numbers, and pointers for moving the parts that start at these rows to or from `buffers`, 16 bytes a lane."""
    height: gl.constexpr = buffers[0].shape[0]
    width: gl.constexpr = buffers[0].shape[1]
    vector: gl.constexpr = 128 // PACKED.dtype.element_ty.primitive_bitwidth
    lanes: gl.constexpr = width // vector
    layout: gl.constexpr = gl.BlockedLayout([1, vector], [32 // lanes, lanes], [gl.num_warps(), 1], [1, 0])
    rows, columns = indices(height, width, layout)
    return rows, [PACKED + start.to(gl.int64) * width + (rows * width + columns) for start in starts]


@gluon.jit
def store_packed(
    buffers: gl.tuple, PACKED: gl.tensor, member: gl.tensor, n: gl.tensor, i: gl.tensor, k: gl.tensor
) -> None:
    _, pointers = part_pointers(PACKED, packed_rows(member, n, i, k), buffers)
    for part in gl.static_range(len(buffers)):
        gl.store(pointers[part], buffers[part].load(pointers[part].type.layout))


@gluon.jit
def prefetch_parts(buffers: gl.tuple, PACKED: gl.tensor, starts: gl.tuple, height: gl.tensor) -> None:
    """Start copying. Buffers taller than a tile may reach past the matrix, so they take at most `height` rows."""
    rows, pointers = part_pointers(PACKED, starts, buffers)
    mask = None if height is None else rows < height
    for part in gl.static_range(len(buffers)):
        async_load(buffers[part], pointers[part], mask, cache_modifier=".cg")
