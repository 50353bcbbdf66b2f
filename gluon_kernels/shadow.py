"""The shadow: finished tiles of L in scratch, as the two parts that `products` multiplies.

In float32 the parts are fp16, and must fit its range. Since |L[i,j]| <= sqrt(A[i,i]), multiplying row i by a power
of two near 2¹⁴ / sqrt(A[i,i]) does that exactly, whatever the input's units. The kernels work on the scaled matrix
S A S, whose factor is S L:

    S L  =  high + low            high = fp16(S L),  low = fp16(S L - high)

A row overflows only if its own pivot fails anyway. float64 needs no scaling: SCALES is None, and every scale is 1.

SHADOW is one array, as wide as a part. It holds each matrix's block columns in turn: first the high parts of the
tiles below the diagonal, then their low parts.

    high   .               low    .
           0  .                   3  .
           1  6  .                4  8  .
           2  7 10  .             5  9 11  .
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from gluon_kernels.compat import async_load
from gluon_kernels.products import TILE
from gluon_kernels.strided import Strides, indices, inside, offsets


@gluon.jit
def scale_for(diagonal: gl.tensor) -> gl.tensor:
    """The power of two that takes sqrt(diagonal) into [2¹³, 2¹⁴). Finite for any bits."""
    if diagonal.dtype == gl.float64:
        return gl.full(diagonal.shape, 1, gl.float32, diagonal.type.layout)
    else:
        exponent = (diagonal.to(gl.int32, bitcast=True) >> 23) & 0xFF
        return ((127 + 14 - ((exponent - 125) >> 1)) << 23).to(gl.float32, bitcast=True)


@gluon.jit
def reciprocal(scale: gl.tensor) -> gl.tensor:
    """Exact, for a power of two."""
    return ((254 << 23) - scale.to(gl.int32, bitcast=True)).to(gl.float32, bitcast=True)


@gluon.jit
def load_scales(SCALES: gl.tensor, member: gl.tensor, n: gl.tensor, rows: gl.tensor) -> gl.tensor:
    if SCALES is None:
        return gl.full(rows.shape, 1, gl.float32, rows.type.layout)
    else:
        padded = gl.cdiv(n, TILE) * TILE
        return gl.load(SCALES + member.to(gl.int64) * padded + rows, rows < padded, other=1.0)


@gluon.jit
def load_scaled(
    SOURCE: gl.tensor, strides: Strides, SCALES: gl.tensor, member: gl.tensor, n: gl.tensor,
    top: gl.tensor, left: gl.tensor, shape: gl.constexpr, layout: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """A tile of S A S. It is read once, so it should leave L2 before the shadow does."""
    rows, columns = indices(shape[0], shape[1], layout)
    rows, columns = rows + top, columns + left
    tile = gl.load(
        SOURCE + offsets(strides, member, rows, columns),
        inside(strides, rows, columns, n),
        other=0.0,
        eviction_policy="evict_first",
    )
    return tile * load_scales(SCALES, member, n, rows) * load_scales(SCALES, member, n, columns)


@gluon.jit
def store_unscaled(
    FACTOR: gl.tensor, strides: Strides, SCALES: gl.tensor, member: gl.tensor, n: gl.tensor,
    top: gl.tensor, left: gl.tensor, tile: gl.tensor,
) -> None:  # fmt: skip
    """The inverse of `load_scaled`."""
    layout: gl.constexpr = tile.type.layout
    rows, columns = indices(tile.shape[0], tile.shape[1], layout)
    rows, columns = rows + top, columns + left
    tile = tile * reciprocal(load_scales(SCALES, member, n, rows)) * reciprocal(load_scales(SCALES, member, n, columns))
    gl.store(FACTOR + offsets(strides, member, rows, columns), tile, inside(strides, rows, columns, n))


def shadow_rows_for(tiles: int) -> int:
    """For one matrix of this many tile rows."""
    return tiles * (tiles - 1) * TILE.value


@gluon.jit
def shadow_rows(member: gl.tensor, n: gl.tensor, i: gl.tensor, k: gl.tensor) -> gl.tuple:
    """The rows of SHADOW at which the high and the low part of tile (i, k) start."""
    tiles = gl.cdiv(n, TILE)
    high = member * (tiles * (tiles - 1)) + k * (2 * tiles - k - 1) + (i - k - 1)
    return high * TILE, (high + tiles - k - 1) * TILE


@gluon.jit
def shadow_pointers(
    SHADOW: gl.tensor, member: gl.tensor, n: gl.tensor, i: gl.tensor, k: gl.tensor, height: gl.constexpr
) -> gl.tuple:
    """Row numbers, and (high, low) pointers for moving block column k from tile i down, 16 bytes a lane."""
    WIDTH: gl.constexpr = TILE // 2 if SHADOW.dtype.element_ty == gl.float64 else TILE
    vector: gl.constexpr = 128 // SHADOW.dtype.element_ty.primitive_bitwidth
    lanes: gl.constexpr = WIDTH // vector
    layout: gl.constexpr = gl.BlockedLayout([1, vector], [32 // lanes, lanes], [gl.num_warps(), 1], [1, 0])
    rows, columns = indices(height, WIDTH, layout)
    starts = [SHADOW + row.to(gl.int64) * WIDTH for row in shadow_rows(member, n, i, k)]
    return rows, [start + (rows * WIDTH + columns) for start in starts]


@gluon.jit
def store_shadow(
    buffers: gl.tuple, SHADOW: gl.tensor, member: gl.tensor, n: gl.tensor, i: gl.tensor, k: gl.tensor
) -> None:
    _, pointers = shadow_pointers(SHADOW, member, n, i, k, TILE)
    for part in gl.static_range(2):
        gl.store(pointers[part], buffers[part].load(pointers[part].type.layout))


@gluon.jit
def request(
    buffers: gl.tuple, SHADOW: gl.tensor, member: gl.tensor, n: gl.tensor, i: gl.tensor, step: gl.tensor
) -> None:
    """Start copying from tile i down. A step is a block column for a pair of buffers, and one part for a single one."""
    height: gl.constexpr = buffers[0].shape[0]
    rows, pointers = shadow_pointers(SHADOW, member, n, i, step if len(buffers) == 2 else step // 2, height)
    if len(buffers) == 1:
        pointers = (gl.where(step % 2 == 0, pointers[0], pointers[1]),)
    mask = None if height == TILE else rows < n - i * TILE
    for part in gl.static_range(len(buffers)):
        async_load(buffers[part], pointers[part], mask, cache_modifier=".cg")


@gluon.jit
def stage_of(ring: gl.shared_memory_descriptor, step: gl.tensor, PARTS: gl.constexpr = 2) -> gl.tuple:
    """A step's buffers for each of the two operands, in a ring of 2 x PARTS buffers a stage."""
    first = step % (ring.shape[0] // (2 * PARTS)) * (2 * PARTS)
    if PARTS == 1:
        return (ring.index(first),), (ring.index(first + 1),)
    else:
        return (ring.index(first), ring.index(first + 1)), (ring.index(first + 2), ring.index(first + 3))
