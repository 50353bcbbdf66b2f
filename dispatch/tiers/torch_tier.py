"""The primitives of the "torch" tier: `torch.linalg`, held to this library's rules for pivots and layouts."""

import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dispatch.runtime.program import Results

# The root of a pivot that is finite, positive and normal lies between these.
ROOT_RANGES = {real: (torch.finfo(real).tiny ** 0.5, torch.finfo(real).max) for real in (torch.float32, torch.float64)}
LEAST_IN_PLACE = 128  # from this order on, a CPU copies all of A faster than torch copies its triangle
FEW_PIVOTS = 128  # up to here Python compares them faster than torch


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


def cholesky(A: Tensor, upper: bool) -> Results:
    """torch's factors are column-major. So the other factor of Aᵀ, transposed, is the one wanted, in row-major order.

    That holds for complex A too: Aᵀ = Uᴴ U gives A = Uᵀ (Uᵀ)ᴴ.
    """
    if A.is_cpu and not upper and A.shape[-1] >= LEAST_IN_PLACE:
        factor = A.clone(memory_format=torch.contiguous_format)
        stopped_at = A.new_empty(A.shape[:-2], dtype=torch.int32)
        U = factor.mT  # torch skips its own copy only if it is given the same object twice
        torchs_own(torch.linalg.cholesky_ex, U, upper=True, out=(U, stopped_at))
    elif upper or not A.is_cuda:
        factor, stopped_at = torchs_own(torch.linalg.cholesky_ex, A.mT, upper=not upper)
        factor.transpose_(-2, -1)  # in place, as autograd would not let the caller write to a view
    else:  # cuSOLVER loses more time on the upper triangle than the caller's copy takes
        factor, stopped_at = torchs_own(torch.linalg.cholesky_ex, A)
    return factor, first_bad_pivot(factor, stopped_at)


def first_bad_pivot(factor: Tensor, stopped_at: Tensor) -> Tensor:
    """Turns torch's `info` into ours, in place. LAPACK lets infinite and subnormal pivots pass, and some builds NaN.

    Written in few operations, because each takes about as long as a small factorization.
    """
    roots = factor.diagonal(0, -2, -1)
    roots = roots.real if roots.is_complex() else roots
    if roots.is_cpu and all_passed(roots, stopped_at):
        return stopped_at
    failed, first = roots.clamp(*ROOT_RANGES[roots.dtype]).ne(roots).max(-1)  # `first` is 0 if none failed
    if not roots.is_cuda:  # cuSOLVER leaves a bad root where it stops, so there no later one can come first
        failed &= (stopped_at == 0) | (first < stopped_at)
        first *= failed
    return stopped_at.masked_fill_(failed, 1).add_(first)


def all_passed(roots: Tensor, stopped_at: Tensor) -> bool:
    """Reads the values, which on a GPU would synchronise."""
    least, _ = ROOT_RANGES[roots.dtype]
    if roots.numel() > FEW_PIVOTS:
        roots, stopped_at = torch.stack(roots.contiguous().aminmax()), stopped_at.count_nonzero()
    values = listed(roots)
    # Roots are too small for their sum to overflow, so it is finite unless one of them is infinite or NaN.
    return math.isfinite(sum(values)) and min(values) >= least and not any(listed(stopped_at))


def listed(tensor: Tensor) -> list[Any]:
    """`tensor.flatten().tolist()`, with one call of torch fewer."""
    values: list[Any] = [tensor.tolist()]
    for _ in range(tensor.dim()):
        values = values[0] if len(values) == 1 else [value for row in values for value in row]
    return values


def solve_triangular(T: Tensor, B: Tensor, upper: bool, left: bool = True, unit: bool = False) -> Tensor:
    """On a CPU, LAPACK is as fast on a row-major result, and transposing one would take longer than the solve."""
    out = B.new_empty(B.shape) if B.is_cpu and T.shape[:-2] in ((), B.shape[:-2]) else None
    return torchs_own(torch.linalg.solve_triangular, T, B, upper=upper, left=left, unitriangular=unit, out=out)


def cholesky_solve(factor: Tensor, B: Tensor, upper: bool) -> Tensor:
    """`torch.cholesky_solve` would synchronise. A solve with the adjoint conjugates its columns, not the factor."""
    L, U = (factor.mT, factor) if upper else (factor, factor.mT)
    is_complex = factor.is_complex()
    Y = solve_triangular(L, B.conj_physical() if is_complex and upper else B, upper=False)
    X = torchs_own(torch.linalg.solve_triangular, U, Y.conj_physical_() if is_complex else Y, upper=True, out=Y)
    return X.conj_physical_() if is_complex and not upper else X
