"""`tile_gradient`: the factorization's whole backward pass for n <= 32. With U = Lᵀ and G the gradient of L:

    S := half the lower triangle of U G, mirrored
    gA := U⁻¹ S U⁻ᵀ

One warp owns a matrix, and waits for no other. It loads the product's operands straight into the tensor cores' layout.
Each solve is then that of `tile_solve`, with one column a lane, and a transpose lies between the two.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from gluon_kernels.launch import Launch
from gluon_kernels.solve.tile_solve import in_solving_order, load_diagonal
from gluon_kernels.sync.dependent_launch import follow_previous_launch, pdl_options
from gluon_kernels.tile.pivots import solve_rows
from gluon_kernels.tile.products import TILE, mma_layout, product_of_registers
from gluon_kernels.tile.registers import BY_ROW, relayout
from gluon_kernels.tile.strided import Strides, entries, indices, offsets, strides_of

DEPTH = gl.constexpr(16)  # of one step of the product. All 32 at once would spill in float64


@gluon.jit
def lower_product(U: gl.tensor, u: Strides, G: gl.tensor, g: gl.tuple, member: gl.tensor, n: gl.tensor) -> gl.tensor:
    """U G, on and below the diagonal. That needs only the triangle of each."""
    layout: gl.constexpr = mma_layout(U.dtype.element_ty, 1, 1)
    total = gl.zeros([TILE, TILE], U.dtype.element_ty, layout)
    for first in gl.static_range(0, TILE, DEPTH):
        i, k = indices(TILE, DEPTH, gl.DotOperandLayout(0, layout, 1))
        u_ik = gl.load(U + offsets(u, member, i, first + k), (i <= first + k) & (first + k < n), other=0.0)
        k, j = indices(DEPTH, TILE, gl.DotOperandLayout(1, layout, 1))
        g_kj = gl.load(entries(G, g, member, first + k, j), (j <= first + k) & (first + k < n), other=0.0)
        if total.dtype == gl.float64:
            total = product_of_registers(u_ik, g_kj, total)
        else:  # see `split_product`
            total += product_of_registers(u_ik, g_kj, gl.zeros_like(total))
    return total


@gluon.jit(do_not_specialize=["U", "u", "G", "g", "GA", "n"])
def tile_gradient(
    U: gl.tensor, u: Strides, G: gl.tensor, g: gl.tuple, GA: gl.tensor, n: gl.tensor, PDL: gl.constexpr
) -> None:
    """gA is contiguous."""
    follow_previous_launch(PDL)
    member = gl.program_id(0)
    triangle = load_diagonal(U, u, member, gl.to_tensor(0), n, gl.to_tensor(0), UPPER=True)
    product = 0.5 * lower_product(U, u, G, g, member, n)
    lane, across = indices(TILE, TILE, BY_ROW)
    below, above = relayout(product, BY_ROW, False), relayout(gl.permute(product, [1, 0]), BY_ROW, True)
    tile = gl.where(across <= lane, below, above)
    for _ in range(2):  # not unrolled, which halves the time to compile
        solved = in_solving_order(solve_rows(in_solving_order(tile, True), triangle), True)
        tile = relayout(gl.permute(solved, [1, 0]), BY_ROW, True)
    gl.store(GA + member.to(gl.int64) * n * n + across * n + lane, tile, (lane < n) & (across < n))


def launch_tile_gradient(U: torch.Tensor, G: torch.Tensor, gA: torch.Tensor, pdl: bool) -> Launch:
    batch, n, _ = U.shape
    matrices = dict(U=U, u=strides_of(U, vectors=False), G=G, g=G.stride(), GA=gA)
    return tile_gradient, batch, matrices | dict(n=n, num_warps=1) | pdl_options(pdl)
