"""The Gaussian log-density p and its gradient. With L Lᵀ = A, L z = x, α = A⁻¹ x, and g the gradient of p:

    p = -(zᵀ z + log det A + n log 2π) / 2          gA = g (α αᵀ - A⁻¹) / 2          gx = -g α

`gaussian_tile` does all of either direction up to n = 64. For a larger A the factorization and the solves come first,
and the other kernels here finish. A member that failed has p = NaN. Where g is zero so is the gradient,
so that a caller can leave such a member out.
"""

import math

import torch
import triton
import triton.language as tl

from triton_kernels.cholesky import Launch
from triton_kernels.cholesky.elimination import failure_among, load_symmetric, next_column, pick
from triton_kernels.cholesky.panel import SPAN
from triton_kernels.cholesky.ragged import BAD_SIZE, size_of
from triton_kernels.cholesky.rounding import over_root
from triton_kernels.cholesky.strided import pointers

LOG_TWO_PI = tl.constexpr(math.log(2 * math.pi))
NAN = tl.constexpr(0x7FC00000)  # its bits, since Triton compares a constant with itself to see whether it has changed


@triton.jit
def density_from(total: tl.tensor, size: tl.tensor, info: tl.tensor) -> tl.tensor:
    """p, given zᵀ z + log det A."""
    p = -0.5 * (total + size.to(total.dtype) * tl.full([], LOG_TWO_PI, total.dtype))
    return tl.where(info == 0, p, tl.full([], NAN, tl.int32).to(tl.float32, bitcast=True).to(total.dtype))


@triton.jit
def times(g: tl.tensor, values: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.where(wanted, tl.where(g == 0, 0.0, g * values), 0.0)


@triton.jit(do_not_specialize=["A", "a", "X", "x", "SIZES", "G", "g_stride", "n"])
def gaussian_tile(
    A: tl.tensor, a: tl.tuple, X: tl.tensor, x: tl.tuple, SIZES: tl.tensor, G: tl.tensor, g_stride: tl.tensor,
    FIRST: tl.tensor, SECOND: tl.tensor, n: tl.tensor, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """The contiguous results are p and `info`, or given G they are gA and gx.

    It is `eliminate` with the identity's rows below A's. They become V = L⁻ᵀ, one column v in each step, and then
    A⁻¹ = Σ v vᵀ  and  α = Σ v z[k].
    """
    member, index = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)
    rows, across, size = index[:, None], index[None, :], size_of(SIZES, member, n)
    tile = load_symmetric(A, a, member, size, SIZE)
    values = tl.load(X + member * x[0] + index.to(tl.int64) * x[1], index < size, other=0.0)
    pivots, squares, alpha = tl.full([SIZE], 1.0, tile.dtype), tl.zeros_like(values), tl.zeros_like(values)
    V, inverse = (rows == across).to(tile.dtype), tl.zeros_like(tile)
    for first in range(0, size, SPAN):
        group, taken = tl.zeros_like(tile), tl.zeros_like(values)
        for k in range(first, tl.minimum(first + SPAN, size)):
            column, pivots, root = next_column(tile - group, pivots, k)
            z_k = over_root(pick(values - taken, index == k, 0), root)
            group += column[:, None] * column[None, :]
            taken += column * z_k
            squares = tl.where(index == k, z_k * z_k, squares)
            if G is not None:
                v = pick(V, across == k, 1) * root[1]
                V -= v[:, None] * column[None, :]
                inverse += v[:, None] * v[None, :]
                alpha += v * z_k
        tile, values = tile - group, values - taken

    if G is None:
        info = tl.where(size == BAD_SIZE, BAD_SIZE, failure_among(pivots))
        tl.store(FIRST + member, density_from(tl.sum(squares + tl.log(pivots)), size, info))
        tl.store(SECOND + member, info)
    else:
        g = tl.load(G + member * g_stride)
        gA = times(0.5 * g, alpha[:, None] * alpha[None, :] - inverse, (rows < size) & (across < size))
        tl.store(FIRST + (member * n + rows) * n + across, gA, (rows < n) & (across < n))
        tl.store(SECOND + member * n + index, times(-g, alpha, index < size), index < n)


@triton.jit(do_not_specialize=["SIZES", "n", "columns"])
def log_density(
    L: tl.tensor, Z: tl.tensor, SIZES: tl.tensor, INFO: tl.tensor, P: tl.tensor, n: tl.tensor, columns: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """p for WIDTH columns z of one member, summed in float64. All is contiguous.

    No row of z depends on a later one. So what came of x's padding has stayed there, and is now set to zero.
    """
    member = (tl.program_id(0) // tl.cdiv(columns, WIDTH)).to(tl.int64)
    own, size = tl.program_id(0) % tl.cdiv(columns, WIDTH) * WIDTH + tl.arange(0, WIDTH), size_of(SIZES, member, n)
    squares, logarithms = tl.zeros([HEIGHT, WIDTH], tl.float64), tl.zeros([HEIGHT], tl.float64)
    for top in range(0, n, HEIGHT):
        rows = top + tl.arange(0, HEIGHT)
        logarithms += tl.log(tl.load(L + (member * n + rows) * n + rows, rows < size, other=1.0)).to(tl.float64)
        where, live = Z + (member * n + rows[:, None]) * columns + own[None, :], own[None, :] < columns
        z = tl.load(where, live & (rows[:, None] < size), other=0.0).to(tl.float64)
        squares += z * z
        if SIZES is not None:
            tl.store(where, 0.0, live & (rows[:, None] >= size) & (rows[:, None] < n))
    p = density_from(tl.sum(squares, 0) + 2 * tl.sum(logarithms), size, tl.load(INFO + member))
    tl.store(P + member * columns + own, p, own < columns)


@triton.jit(do_not_specialize=["Z", "z"])
def triangle_times_vector(
    V: tl.tensor, v: tl.tuple, Z: tl.tensor, z: tl.tuple, ALPHA: tl.tensor, n: tl.tensor, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """HEIGHT entries of the contiguous α = V z. V is upper triangular. Its zeros are read only near the diagonal."""
    member, top = tl.program_id(0) // tl.cdiv(n, HEIGHT), tl.program_id(0) % tl.cdiv(n, HEIGHT) * HEIGHT
    rows, products = top + tl.arange(0, HEIGHT), tl.zeros([HEIGHT, WIDTH], V.dtype.element_ty)
    for left in range(top, n, WIDTH):
        columns = left + tl.arange(0, WIDTH)[None, :]
        tile = tl.load(pointers(V, v, member, rows[:, None], columns), (rows[:, None] < n) & (columns < n), other=0.0)
        products += tile * tl.load(pointers(Z, z, member, columns, 0 * columns), columns < n, other=0.0)
    tl.store(ALPHA + member.to(tl.int64) * n + rows, tl.sum(products, 1), rows < n)


@triton.jit(do_not_specialize=["ALPHA", "alpha", "SIZES", "G", "g_stride"])
def density_gradient(
    INVERSE: tl.tensor, inverse: tl.tuple, ALPHA: tl.tensor, alpha: tl.tuple, SIZES: tl.tensor, G: tl.tensor,
    g_stride: tl.tensor, GA: tl.tensor, GX: tl.tensor, n: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of gA a program. gA and gx are contiguous."""
    down, across = tl.cdiv(n, HEIGHT), tl.cdiv(n, WIDTH)
    member, task = (tl.program_id(0) // (down * across)).to(tl.int64), tl.program_id(0) % (down * across)
    rows = task // across * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    columns = task % across * WIDTH + tl.arange(0, WIDTH)[None, :]
    size, g, inside = size_of(SIZES, member, n), tl.load(G + member * g_stride), (rows < n) & (columns < n)
    alpha_i = tl.load(ALPHA + member * alpha[0] + rows.to(tl.int64) * alpha[1], rows < n)
    alpha_j = tl.load(ALPHA + member * alpha[0] + columns.to(tl.int64) * alpha[1], columns < n)
    change = alpha_i * alpha_j - tl.load(pointers(INVERSE, inverse, member, rows, columns), inside)
    tl.store(GA + (member * n + rows) * n + columns, times(0.5 * g, change, (rows < size) & (columns < size)), inside)
    if task < across:
        tl.store(GX + member * n + columns, times(-g, alpha_j, columns < size), columns < n)


def launch_gaussian_tile(
    A: torch.Tensor, x: torch.Tensor, sizes: torch.Tensor | None, g: torch.Tensor | None, *results: torch.Tensor
) -> Launch:
    (batch, n, _), (first, second) = A.shape, results
    size = 16 if n <= 16 else 32 if n <= 32 else 64
    given = dict(A=A, a=A.stride(), X=x, x=x.stride(), SIZES=sizes, G=g, g_stride=0 if g is None else g.stride(0))
    warps = 1 if size <= 32 else 2 if g is None else 8
    return gaussian_tile, batch, given | dict(FIRST=first, SECOND=second, n=n, SIZE=size, num_warps=warps)


def launch_log_density(
    L: torch.Tensor, Z: torch.Tensor, sizes: torch.Tensor | None, info: torch.Tensor, p: torch.Tensor
) -> Launch:
    batch, n, columns = Z.shape
    height, width = (1024, 1) if columns == 1 else (16, 64)
    tensors = dict(L=L, Z=Z, SIZES=sizes, INFO=info, P=p)
    numbers = dict(n=n, columns=columns, HEIGHT=height, WIDTH=width, num_warps=4)
    return log_density, batch * triton.cdiv(columns, width), tensors | numbers


def launch_triangle_times_vector(V: torch.Tensor, z: torch.Tensor, alpha: torch.Tensor) -> Launch:
    (batch, n, _), height = V.shape, 16
    width, warps = (128, 4) if n <= 512 else (512, 8)
    tensors = dict(V=V, v=V.stride(), Z=z, z=z.stride(), ALPHA=alpha)
    return (
        triangle_times_vector,
        batch * triton.cdiv(n, height),
        tensors | dict(n=n, HEIGHT=height, WIDTH=width, num_warps=warps),
    )


def launch_density_gradient(
    inverse: torch.Tensor, alpha: torch.Tensor, g: torch.Tensor, sizes: torch.Tensor | None, gA: torch.Tensor,
    gx: torch.Tensor,
) -> Launch:  # fmt: skip
    (batch, n, _), height, width = gA.shape, 16, 128
    given = dict(
        INVERSE=inverse, inverse=inverse.stride(), ALPHA=alpha, alpha=alpha.stride(), G=g, g_stride=g.stride(0)
    )
    rest = dict(SIZES=sizes, GA=gA, GX=gx, n=n, HEIGHT=height, WIDTH=width, num_warps=4)
    return density_gradient, batch * triton.cdiv(n, height) * triton.cdiv(n, width), given | rest
