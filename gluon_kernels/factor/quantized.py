"""The quantized copy: what the updates multiply at reduced precision. It is S L below its diagonal blocks of 128.

For "fast" it is in fp16, and for "coarse" in fp8 (e4m3). QUANTIZED is one array with rows of 128 bytes, which TMA
moves a tenth faster than shorter ones. It holds each matrix's block columns of that width in turn.

Rounding finished entries to fp8's four bits could cost 12% of A. So they are rounded inside the substitution, before
anything else uses them, and the rounded entries are the result. Each then spoils just its own entry of A, by at most
|L[i,j]| L[j,j] / 17, and over the whole matrix that is less than 4.4% in the Frobenius norm, whatever the input.

That noise would take A's small eigenvalues to zero or below. So each diagonal entry is shifted up by 1/64 of what was
subtracted from it. The noise has no diagonal, so the two together stay under 4.7%.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from gluon_kernels.tile.products import TILE
from gluon_kernels.tile.strided import indices

BLOCK = gl.constexpr(4)  # tiles
SHIFT = gl.constexpr(1 / 64)


def quantized_for(source: torch.Tensor, tiles: int, precision: str) -> torch.Tensor:
    dtype, blocks = torch.float16 if precision == "fast" else torch.float8_e4m3fn, (tiles - 1) // BLOCK.value
    heights = sum(tiles - BLOCK.value * (block + 1) for block in range(blocks))
    return source.new_empty(source.shape[0] * heights * dtype.itemsize * TILE.value, 128 // dtype.itemsize, dtype=dtype)


@gluon.constexpr_function
def quantized_dtype(precision: str) -> gl.dtype:
    return gl.float8e4nv if precision == "coarse" else gl.float16


@gluon.constexpr_function
def tiles_a_row(precision: str) -> int:
    return 4 if precision == "coarse" else 2


@gluon.jit
def heights_before(block: gl.tensor, tiles: gl.tensor) -> gl.tensor:
    """The number of tile rows below a diagonal block, summed over the blocks before `block`."""
    return block * (tiles - BLOCK // 2 * (block + 1))


@gluon.jit
def quantized_row(member: gl.tensor, n: gl.tensor, i: gl.tensor, k: gl.tensor, PRECISION: gl.constexpr) -> gl.tensor:
    """The row of QUANTIZED at which tile (i, k) starts."""
    TILES: gl.constexpr = tiles_a_row(PRECISION)
    tiles, block = gl.cdiv(n, TILE), k // BLOCK
    before = member * heights_before((tiles - 1) // BLOCK, tiles) + heights_before(block, tiles)
    top = BLOCK * (block + 1)
    return (before * (BLOCK // TILES) + k % BLOCK // TILES * (tiles - top) + i - top) * TILE


@gluon.jit
def store_quantized(
    high: gl.shared_memory_descriptor, QUANTIZED: gl.tensor, member: gl.tensor, n: gl.tensor, i: gl.tensor,
    k: gl.tensor, PRECISION: gl.constexpr,
) -> None:  # fmt: skip
    """Store tile column k, from tile i down. Each lane moves 16 bytes at a time."""
    TILES: gl.constexpr = tiles_a_row(PRECISION)
    layout: gl.constexpr = gl.BlockedLayout([1, 4 * TILES], [4 * TILES, 8 // TILES], [gl.num_warps(), 1], [1, 0])
    rows, columns = indices(high.shape[0], TILE, layout)
    start = QUANTIZED + (quantized_row(member, n, i, k, PRECISION).to(gl.int64) * TILES + k % TILES) * TILE
    entries = high.load(layout).to(quantized_dtype(PRECISION))
    gl.store(start + (rows * (TILES * TILE) + columns), entries, rows < n - i * TILE)


@gluon.jit
def with_diagonal_shift(block: gl.tensor, original: gl.tensor, on_diagonal: gl.tensor) -> gl.tensor:
    """Add back SHIFT of what was subtracted from the diagonal. `original` is each row's diagonal entry in S A S."""
    return gl.where(on_diagonal, block + SHIFT * (original[:, None] - block), block)
