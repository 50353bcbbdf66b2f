"""`add_remainders`: put back into an inverse  Z = V Vᵀ  the digits that V's small entries lost in their sheet.

A diagonal tile of the upper triangle V takes its scale from the diagonal. If the variables are nearly independent, its
other entries are far smaller, and the sheet drops their last digits (see `sheets`). Most of their products are smaller
still, so that does no harm. But in

    Z[i,j]  =  V[i,j] V[j,j]  +  Σ V[i,k] V[j,k]        for i < j < k

the first term is nearly all of Z[i,j]. So each entry of a diagonal tile gains V[j,j] times what the sheet dropped of
V[i,j]. A program takes one step of one such tile: 128 rows and 32 columns.
"""

import torch
import triton
import triton.language as tl

from triton_kernels.cholesky import Launch
from triton_kernels.cholesky.sheets import STEP, TILE, Sheets, part_offsets
from triton_kernels.cholesky.strided import pointers


@triton.jit(do_not_specialize=["Z", "z", "V", "v", "n"])
def add_remainders(
    Z: tl.tensor, z: tl.tuple, V: tl.tensor, v: tl.tuple, PARTS: tl.tensor, UNSCALES: tl.tensor,
    RECIPROCALS: tl.tensor, n: tl.tensor,
) -> None:  # fmt: skip
    tiles, steps = tl.cdiv(n, TILE), tl.cdiv(n, STEP)
    member, step = tl.program_id(0) // steps, tl.program_id(0) % steps
    tile, across = step * STEP // TILE, tl.arange(0, STEP)[None, :]
    rows, columns = tile * TILE + tl.arange(0, TILE)[:, None], step * STEP + across
    above = (rows < columns) & (columns < n)

    high = PARTS + part_offsets(member, tiles, step, rows) + across
    kept = tl.load(high).to(tl.float32) + tl.load(high + tiles * (TILE * STEP)).to(tl.float32)
    kept *= tl.load(UNSCALES + (member * tiles + tile) * tiles + tile)
    kept *= tl.load(RECIPROCALS + member.to(tl.int64) * tiles * TILE + rows)
    dropped = tl.load(pointers(V, v, member, rows, columns), above) - kept
    diagonal = tl.load(pointers(V, v, member, columns, columns), columns < n)

    entries = tl.load(pointers(Z, z, member, rows, columns), above) + dropped * diagonal
    tl.store(pointers(Z, z, member, rows, columns), entries, above)
    tl.store(pointers(Z, z, member, columns, rows), entries, above)


def launch_add_remainders(Z: torch.Tensor, V: torch.Tensor, sheets: Sheets) -> Launch:
    """Each member's first sheet holds its V, with the rows times `sheets.sizes`."""
    batch, n, _ = Z.shape
    arguments = dict(Z=Z, z=Z.stride(), V=V, v=V.stride(), RECIPROCALS=sheets.reciprocals, n=n, num_warps=8)
    return add_remainders, batch * triton.cdiv(n, STEP.value), arguments | sheets.arguments()
