"""`residual`:  r := b - A x  from the lower triangle of a symmetric A, and how large that is beside |A| |x| + |b|.

A program owns 32 entries of one column of r. It reads their rows of A up to the diagonal, and then goes on down
their columns. Sums are in float64. The diagonal term is often the largest, so it is taken from b on its own.
"""

import torch
import triton
import triton.language as tl

from triton_kernels.cholesky import Launch
from triton_kernels.cholesky.strided import pointers

ROWS = tl.constexpr(32)
DEPTH = tl.constexpr(64)


@triton.jit
def off_diagonal_sums(
    A: tl.tensor, a: tl.tuple, X: tl.tensor, x: tl.tuple, member: tl.tensor, top: tl.tensor, column: tl.tensor,
    n: tl.tensor, LEFT: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Σ A[i,k] x[k] and Σ |A[i,k] x[k]|, over k < i if LEFT, and otherwise over k > i."""
    rows = top + tl.arange(0, ROWS)[:, None]
    total, size = tl.zeros([ROWS, DEPTH], tl.float64), tl.zeros([ROWS, DEPTH], A.dtype.element_ty)
    for start in range(0 if LEFT else top, top + ROWS if LEFT else n, DEPTH):
        k = start + tl.arange(0, DEPTH)[None, :]
        where = pointers(A, a, member, rows, k) if LEFT else pointers(A, a, member, k, rows)
        entries = tl.where(k < rows if LEFT else k > rows, tl.load(where, (rows < n) & (k < n), other=0.0), 0.0)
        x_k = tl.load(pointers(X, x, member, k, column), k < n, other=0.0)
        total += entries.to(tl.float64) * x_k.to(tl.float64)
        size += tl.abs(entries) * tl.abs(x_k)
    return tl.sum(total, 1), tl.sum(size, 1)


@triton.jit(do_not_specialize=["b", "x", "columns"])
def residual(
    A: tl.tensor, a: tl.tuple, B: tl.tensor, b: tl.tuple, X: tl.tensor, R: tl.tensor, RATIOS: tl.tensor, x: tl.tuple,
    n: tl.tensor, columns: tl.tensor,
) -> None:  # fmt: skip
    """R and RATIOS lie like X. Neighbouring programs take the columns of the same rows, and so share A in L2."""
    task, column = tl.program_id(0) // columns, tl.program_id(0) % columns
    member, top = task // tl.cdiv(n, ROWS), task % tl.cdiv(n, ROWS) * ROWS
    left, left_size = off_diagonal_sums(A, a, X, x, member, top, column, n, LEFT=True)
    right, right_size = off_diagonal_sums(A, a, X, x, member, top, column, n, LEFT=False)
    rows = top + tl.arange(0, ROWS)
    a_ii = tl.load(pointers(A, a, member, rows, rows), rows < n).to(tl.float64)
    b_i = tl.load(pointers(B, b, member, rows, column), rows < n).to(tl.float64)
    x_i = tl.load(pointers(X, x, member, rows, column), rows < n).to(tl.float64)
    r_i = b_i - a_ii * x_i - (left + right)
    size = tl.abs(b_i) + tl.abs(a_ii * x_i) + left_size + right_size
    tl.store(pointers(R, x, member, rows, column), r_i, rows < n)
    ratios = tl.where(size < float("inf"), tl.abs(r_i) / size, float("nan"))  # an overflow must not pass for success
    tl.store(pointers(RATIOS, x, member, rows, column), tl.where(r_i == 0, 0.0, ratios), rows < n)


def launch_residual(A: torch.Tensor, B: torch.Tensor, X: torch.Tensor, R: torch.Tensor, ratios: torch.Tensor) -> Launch:
    batch, n, columns = X.shape
    matrices = dict(A=A, a=A.stride(), B=B, b=B.stride(), X=X, R=R, RATIOS=ratios, x=X.stride())
    return residual, batch * triton.cdiv(n, ROWS.value) * columns, matrices | dict(n=n, columns=columns, num_warps=4)
