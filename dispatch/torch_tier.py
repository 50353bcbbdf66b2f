"""The "torch" tier: `torch.linalg`, held to this library's rules for pivots and for the result's layout."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from dispatch.program import Results, Sizes
from dispatch.ragged import BAD_SIZE, is_bad, within


class Bypass(threading.local):
    """Tells the operators that `install` replaced that a call comes from this tier, and is meant for torch."""

    active = False

    def __call__(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        before, self.active = self.active, True
        try:
            return function(*arguments, **options)
        finally:
            self.active = before


torchs_own = Bypass()


def factor_nothing(A: torch.Tensor, sizes: Sizes) -> Results:
    """For any tier, when A has no elements."""
    info = A.new_zeros(A.shape[:-2], dtype=torch.int32)
    return A.new_empty(A.shape), info if sizes is None else info.masked_fill(is_bad(sizes, A.shape[-1]), BAD_SIZE)


def torch_factor(A: torch.Tensor, sizes: Sizes, upper: bool) -> Results:
    if sizes is None:
        factor, info = factor_whole(A, upper)
        return factor.contiguous(), info
    n = A.shape[-1]
    padded = A.where(within(sizes, n), torch.eye(n, dtype=A.dtype, device=A.device)).contiguous()
    factor, info = factor_whole(padded, upper)
    return padded.copy_(factor), info.masked_fill(is_bad(sizes, n), BAD_SIZE)


def factor_whole(A: torch.Tensor, upper: bool) -> Results:
    factor, stopped_at = torchs_own(torch.linalg.cholesky_ex, A, upper=upper)
    if A.numel() == 0:
        return factor, torch.zeros_like(stopped_at)

    # LAPACK lets infinite and subnormal pivots pass, and some builds let NaN pass too.
    roots = factor.diagonal(dim1=-2, dim2=-1).real
    orders = torch.ones_like(roots, dtype=torch.int32).cumsum(-1)
    fails = ~(roots.isfinite() & (roots >= torch.finfo(roots.dtype).tiny ** 0.5)) | (orders == stopped_at[..., None])
    return factor, torch.where(fails.any(-1), fails.int().argmax(-1) + 1, 0).int()


def adjoint(matrices: torch.Tensor) -> torch.Tensor:
    """`mH` is lazy, and below a dispatch mode nothing would carry it out."""
    return matrices.mT.conj_physical()


def solve_triangular(
    T: torch.Tensor, B: torch.Tensor, upper: bool, left: bool = True, unit: bool = False
) -> torch.Tensor:
    return torchs_own(torch.linalg.solve_triangular, T, B, upper=upper, left=left, unitriangular=unit)


def cholesky_solve(factor: torch.Tensor, B: torch.Tensor, upper: bool) -> torch.Tensor:
    """`torch.cholesky_solve` would synchronise."""
    L, U = (adjoint(factor), factor) if upper else (factor, adjoint(factor))
    return solve_triangular(U, solve_triangular(L, B, upper=False), upper=True)


def cholesky_inverse(L: torch.Tensor, upper: bool) -> torch.Tensor:
    """On the CPU a zero on one member's diagonal would raise for the whole batch. NaN spoils just that member."""
    singular = (L.diagonal(dim1=-2, dim2=-1) == 0).any(-1)[..., None, None]
    return torchs_own(torch.cholesky_inverse, L.masked_fill(singular, torch.nan), upper)


def product(A: torch.Tensor, B: torch.Tensor, scale: float, part: str, upper: bool) -> torch.Tensor:
    """Autocast and TF32 would lower the precision. The TF32 switch is global, so widen instead."""
    backend = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(A.device.type)
    lowered = backend is not None and backend.matmul.fp32_precision not in ("none", "ieee")
    dtype = torch.promote_types(A.dtype, torch.float64) if lowered else A.dtype
    with torch._C._DisableAutocast():
        whole = (A.to(dtype) @ B.to(dtype)).to(A.dtype) * scale
    return whole if part == "whole" else whole.tril() if part == "lower" else whole.tril() + adjoint(whole.tril(-1))
