"""`add_diagonal_tiles`: the terms of an inverse  Z = V Vᵀ  that are left out of the product of its sheets.

A diagonal tile of the upper triangle V takes its scale from the diagonal. If the variables are nearly independent, its
other entries are far smaller, and the sheet drops their last digits (see `sheets`). Most of their products are smaller
still, so that does no harm. But in

    Z[i,j]  =  V[i,j] V[j,j]  +  Σ V[i,k] V[j,k]        for i < j < k

the first term is nearly all of Z[i,j]. Adding the dropped digits afterwards is not enough: tensor cores align a sum as
if a subnormal fp16 operand were normal, and cut off the other terms. So each diagonal tile is multiplied by its own
transpose here, in parts that have float32's range. A program takes one block of one such tile.
"""

import torch
import triton
import triton.language as tl

from triton_kernels.cholesky import Launch
from triton_kernels.cholesky.product import store_part
from triton_kernels.cholesky.sheets import TILE
from triton_kernels.cholesky.strided import pointers
from triton_kernels.cholesky.update import minus_product

BLOCK = tl.constexpr(32)
ACROSS = tl.constexpr(TILE.value // BLOCK.value)  # blocks in a tile's row


@triton.jit(do_not_specialize=["Z", "z", "V", "v", "n"])
def add_diagonal_tiles(
    Z: tl.tensor, z: tl.tuple, V: tl.tensor, v: tl.tuple, n: tl.tensor, ARITHMETIC: tl.constexpr
) -> None:
    line, down = tl.program_id(0) // ACROSS, tl.cdiv(n, BLOCK)
    member, top = line // down, line % down * BLOCK
    corner = top // TILE * TILE
    left = corner + tl.program_id(0) % ACROSS * BLOCK
    if left <= top:
        rows, columns = top + tl.arange(0, BLOCK)[:, None], left + tl.arange(0, BLOCK)[None, :]
        inside, end, transposed = (rows < n) & (columns <= rows), tl.minimum(corner + TILE, n), (v[0], v[2], v[1])
        negated = -tl.load(pointers(Z, z, member, rows, columns), inside, other=0.0)
        negated = minus_product(negated, V, v, V, transposed, member, rows, columns, n, n, top, end, ARITHMETIC)
        store_part(Z, z, member, rows, columns, -negated, inside, "mirrored", left == top)


def launch_add_diagonal_tiles(Z: torch.Tensor, V: torch.Tensor, arithmetic: str) -> Launch:
    """V needs its zeros within BLOCK rows of the diagonal. `arithmetic` is `tl.dot`'s precision."""
    batch, n, _ = Z.shape
    arguments = dict(Z=Z, z=Z.stride(), V=V, v=V.stride(), n=n, ARITHMETIC=arithmetic, num_warps=4, num_stages=1)
    return add_diagonal_tiles, batch * triton.cdiv(n, BLOCK.value) * ACROSS.value, arguments
