"""The solves' gradients as torch gives them: column-major for B, and row-major for the matrix. Those of
`cholesky_solve` and `cholesky_inverse` fill the triangle that is not read, where a direct call's are zero. Newer
releases of torch no longer fill it for `cholesky_solve`.

Each function takes what its operator's `pull_back` does, but of the shapes only the matrix's. autograd sums the
gradient of a broadcast B. Where the result is `final`, and real, our products leave out torch's passes over whole
matrices. Transforms, modes and higher derivatives get torch's own formulas, as they would without `install()`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dispatch.bridge.tensors import are_final
from dispatch.call import Op, Results
from dispatch.ops.cholesky_inverse import CHOLESKY_INVERSE
from dispatch.ops.cholesky_solve import CHOLESKY_SOLVE
from dispatch.ops.product import PRODUCT, is_one_run, minus_triangle, summed_product, times
from dispatch.ops.solve_triangular import SOLVE_BACKWARD, SOLVE_TRIANGULAR, forwards, triangle
from dispatch.planning.execution import run_on_kernels
from dispatch.planning.folding import without_repeats
from dispatch.tiers import Tier
from dispatch.tiers.torch_tier import torchs_own

Gradients = Sequence[Tensor]


def of_solve_triangular(
    T: Tensor, X: Tensor, upper: bool, left: bool, unit: bool, tier: Tier, G: Tensor, for_T: torch.Size, final: bool
) -> Gradients:
    """gB = T⁻ᴴ G,  gT = -gB Xᴴ"""
    if not final:
        gB = torch.linalg.solve_triangular(T.mH, G, upper=not upper, left=left, unitriangular=unit)
        return triangle(-(matmul(gB, X.mH) if left else matmul(X.mH, gB)), upper, strict=unit), gB
    planned: Results = ()
    if without_repeats(T).shape[:-2] == G.shape[:-2] and is_one_run(G.shape[-1 if left else -2], for_T):
        planned = run_on_kernels(SOLVE_BACKWARD, (T, X, G), (upper, left, unit, tier))
    if planned:
        gB, gT = planned[0].transpose_(-2, -1), planned[1].mT.contiguous() if upper else planned[1]
    else:
        gB = SOLVE_TRIANGULAR(T, G.mT, upper, not left, unit, tier).transpose_(-2, -1)
        P, Q = (gB, X) if left else (X.mT, gB.mT)
        gT = minus_triangle(P, Q, for_T, upper, tier).contiguous()
    if unit:
        gT.diagonal(0, -2, -1).zero_()
    return gT, gB


@functools.cache
def torch_fills_the_triangle() -> bool:
    """Asks its formula for `cholesky_solve`. Calling the node itself leaves autograd's threads unstarted."""
    with torch.inference_mode(False), torch.enable_grad():
        L, B = torch.eye(2, dtype=torch.float32, device="cpu"), torch.ones(2, 1, dtype=torch.float32, device="cpu")
        node = torchs_own(torch.cholesky_solve, B, L.requires_grad_()).grad_fn
        return bool(torchs_own(node, B)[1][0, 1])


def of_cholesky_solve(factor: Tensor, B: Tensor, X: Tensor, upper: bool, *rest: Any) -> Gradients:
    if torch_fills_the_triangle():
        return filled_of_cholesky_solve(factor, B, X, upper, *rest)
    # Such a torch also leaves the other triangle out of higher derivatives.
    gL, gB = filled_of_cholesky_solve(factor if are_final(factor) else triangle(factor, upper), B, X, upper, *rest)
    return triangle(gL, upper), gB


def filled_of_cholesky_solve(
    factor: Tensor, B: Tensor, X: Tensor, upper: bool, tier: Tier, G: Tensor, for_L: torch.Size, final: bool
) -> Gradients:
    """gB = A⁻¹ G,  gL = -(gB Xᴴ + X gBᴴ) L.  With Y = L⁻¹ B and H = L⁻¹ G that is -(gB Yᴴ + X Hᴴ), which for a few
    columns costs n², not n³.
    """
    if not final:
        gB = torch.cholesky_solve(G, factor, upper)
        return minus_times_factor((half := matmul(gB, X.mH)) + half.mH, factor, upper), gB
    L = factor.mT if upper else factor
    H = forwards(L, G, tier)
    gB = SOLVE_TRIANGULAR(L, H.mT, False, False, False, tier).transpose_(-2, -1)
    P = torch.cat([gB, X], -1)
    if 2 * X.numel() <= L.numel():
        return minus_outer(P, torch.cat([forwards(L, B, tier), H], -1), for_L, upper, tier), gB
    S = summed_product(P, torch.cat([X, gB], -1), for_L, -1.0, "mirrored", tier)
    return times(factor.triu(), S, tier) if upper else times(S, factor.tril(), tier), gB


def of_cholesky_inverse(
    factor: Tensor, Z: Tensor, upper: bool, tier: Tier, G: Tensor, for_L: torch.Size, final: bool
) -> Gradients:
    """gL = -Z (G + Gᴴ) Z L,  where Z L = L⁻ᴴ saves half the work"""
    if not final:
        return [minus_times_factor(matmul(Z, matmul(G + G.mH, Z)), factor, upper)]
    return [minus_outer(Z, forwards(factor.mT if upper else factor, G + G.mT, tier), for_L, upper, tier)]


GRADIENTS: dict[Op, Callable[..., Gradients]] = {
    SOLVE_TRIANGULAR: of_solve_triangular,
    CHOLESKY_SOLVE: of_cholesky_solve,
    CHOLESKY_INVERSE: of_cholesky_inverse,
}


def matmul(A: Tensor, B: Tensor) -> Tensor:
    """torch's own, which its formulas too keep from TF32."""
    return PRODUCT.on_torch(A, B, 1.0, "whole", False)


def minus_times_factor(S: Tensor, factor: Tensor, upper: bool) -> Tensor:
    return -(matmul(factor, S) if upper else matmul(S, factor))


def minus_outer(P: Tensor, Q: Tensor, shape: torch.Size, transposed: bool, tier: Tier) -> Tensor:
    """-P Qᵀ, or its transpose."""
    return summed_product(*((Q, P) if transposed else (P, Q)), shape, -1.0, "whole", tier)
