"""The shadow: finished tiles of L as two fp16 parts, so that fp16 tensor cores give float32 accuracy.

|L[i,j]| <= sqrt(A[i,i]). Multiplying row i by a power of two near 2¹⁴ / sqrt(A[i,i]) is exact and puts the row
in fp16's range, whatever the input's units. The kernels work on the scaled matrix S A S, whose factor is S L:

    S L  =  high + low            high = fp16(S L),  low = fp16(S L - high)

A row overflows only if its own pivot fails anyway. SHADOW is one array, 32 wide. It holds each matrix's block
columns in turn: first the high parts of the tiles below the diagonal, then their low parts.

    high   .               low    .
           0  .                   3  .
           1  6  .                4  8  .
           2  7 10  .             5  9 11  .
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from gluon_kernels.compat import async_load
from gluon_kernels.strided import Strides, indices, inside, offsets

TILE = gl.constexpr(32)
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(64, 16))


@gluon.jit
def scale_for(diagonal: gl.tensor) -> gl.tensor:
    """The power of two that takes sqrt(diagonal) into [2¹³, 2¹⁴). Finite for any bits."""
    exponent = (diagonal.to(gl.int32, bitcast=True) >> 23) & 0xFF
    return ((127 + 14 - ((exponent - 125) >> 1)) << 23).to(gl.float32, bitcast=True)


@gluon.jit
def reciprocal(scale: gl.tensor) -> gl.tensor:
    """Exact, for a power of two."""
    return ((254 << 23) - scale.to(gl.int32, bitcast=True)).to(gl.float32, bitcast=True)


@gluon.jit
def load_scales(SCALES: gl.tensor, member: gl.tensor, n: gl.tensor, rows: gl.tensor) -> gl.tensor:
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


@gluon.jit
def split_into(buffers: gl.tuple, tile: gl.tensor) -> None:
    """Write a tile to a (high, low) pair of buffers in shared memory."""
    high = tile.to(gl.float16)
    buffers[0].store(high)
    buffers[1].store((tile - high.to(gl.float32)).to(gl.float16))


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
    rows, columns = indices(height, TILE, gl.BlockedLayout([1, 8], [8, 4], [gl.num_warps(), 1], [1, 0]))
    starts = [SHADOW + row.to(gl.int64) * TILE for row in shadow_rows(member, n, i, k)]
    return rows, [start + (rows * TILE + columns) for start in starts]


@gluon.jit
def store_shadow(
    buffers: gl.tuple, SHADOW: gl.tensor, member: gl.tensor, n: gl.tensor, i: gl.tensor, k: gl.tensor
) -> None:
    _, pointers = shadow_pointers(SHADOW, member, n, i, k, TILE)
    for part in gl.static_range(2):
        gl.store(pointers[part], buffers[part].load(pointers[part].type.layout))


@gluon.jit
def request(buffers: gl.tuple, SHADOW: gl.tensor, member: gl.tensor, n: gl.tensor, i: gl.tensor, k: gl.tensor) -> None:
    """Start copying block column k, from tile i down, into a (high, low) pair of buffers."""
    height: gl.constexpr = buffers[0].shape[0]
    rows, pointers = shadow_pointers(SHADOW, member, n, i, k, height)
    mask = None if height == TILE else rows < n - i * TILE
    for part in gl.static_range(2):
        async_load(buffers[part], pointers[part], mask, cache_modifier=".cg")


@gluon.jit
def stage_of(ring: gl.shared_memory_descriptor, k: gl.tensor) -> gl.tuple:
    """The buffers for block column k, in a ring of shape [4 * stages, height, 32]: (high, low) of each operand."""
    first = k % (ring.shape[0] // 4) * 4
    return (ring.index(first), ring.index(first + 1)), (ring.index(first + 2), ring.index(first + 3))


@gluon.jit
def split_product(left: gl.tuple, right: gl.tuple, layout: gl.constexpr) -> gl.tensor:
    """left @ rightᵀ from (high, low) pairs in shared memory, without low @ lowᵀ, which is under float32's rounding.

    Tensor cores round their sums toward zero, and over a long sum that bias grows to hundreds of eps.
    So a product starts from zero, takes its small terms first, and is added to the total in ordinary float32.
    """
    left_high, left_low = [part.load(gl.DotOperandLayout(0, layout, 2)) for part in left]
    right_high, right_low = [part.permute([1, 0]).load(gl.DotOperandLayout(1, layout, 2)) for part in right]
    product = gl.full([left_high.shape[0], right_high.shape[1]], 0, gl.float32, layout)
    product = mma_v2(left_low, right_high, product)
    product = mma_v2(left_high, right_low, product)
    return mma_v2(left_high, right_high, product)
