"""Test matrices, the error measure, and the accuracy promise."""

import math
from collections.abc import Iterator

import torch

FAMILIES = ("wishart", "rbf", "ar1", "lowrank", "graded")
FAST_ERROR = 16384  # the largest E at precision="fast"
COARSE_DISTANCE = 0.05


def spd(
    family: str,
    batch: int,
    n: int,
    dtype: torch.dtype = torch.float32,
    seed: int = 0,
    device: str | torch.device = "cpu",
) -> torch.Tensor:
    """A batch of Hermitian positive-definite matrices. A complex one is `turned`, unless it is Wishart's."""
    generator = torch.Generator(device).manual_seed(seed)

    def uniform(*shape: int) -> torch.Tensor:
        return torch.rand(shape, dtype=torch.float64, device=device, generator=generator)

    match family:
        case "wishart":  # a sample covariance; built in `dtype` to fit at n = 32768
            A = torch.randn(batch, n, n, dtype=dtype, device=device, generator=generator)
            A, shift = (A @ A.mH).div_(n), 1e-2
        case "rbf":  # a Gaussian-process kernel with noise
            points = uniform(batch, n, 4)
            A, shift = torch.cdist(points, points).square_().mul_(-2.0).exp_(), 1e-2
        case "ar1":  # a strongly correlated time series
            times = torch.arange(n, dtype=torch.float64, device=device)
            A, shift = (0.99 ** (times[:, None] - times).abs()).repeat(batch, 1, 1), 0.0
        case "lowrank":  # a damped Fisher matrix
            rank = max(1, min(n // 8, 64))
            gradients = torch.randn(batch, n, rank, dtype=torch.float64, device=device, generator=generator)
            A, shift = gradients @ gradients.mT / rank, 1e-3
        case "graded":  # variables in units from 1e-12 to 1e12
            units = 10 ** (uniform(batch, n) * 24 - 12)
            A, shift = spd("wishart", batch, n, torch.float64, seed, device) * units[:, :, None] * units[:, None], 0.0
        case _:
            raise ValueError(f"unknown family {family!r}. Pass one of {FAMILIES}.")
    A.diagonal(dim1=-2, dim2=-1).add_(shift)
    A = turned(A, generator) if dtype.is_complex and not A.is_complex() else A
    return (A + A.mH).mul_(0.5).to(dtype)


def turned(A: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Each variable of a real A times a random phase, which keeps its eigenvalues and its pivots."""
    angles = 2 * math.pi * torch.rand(A.shape[:-1], dtype=torch.float64, device=A.device, generator=generator)
    return A * torch.exp(1j * (angles[..., :, None] - angles[..., None, :]))


def widened(matrices: torch.Tensor) -> torch.Tensor:
    """In float64, or in complex128."""
    return matrices.to(torch.promote_types(matrices.dtype, torch.float64))


def minus_product(B: torch.Tensor, M: torch.Tensor, X: torch.Tensor) -> torch.Tensor:
    """B - M X in float64. A plain product of float64 operands would round as much as the solve that it measures.

    So each is split, and the leading parts are so short that their product is exact in any order of summation.
    """
    if X.dtype.to_real() != torch.float64:
        return B - widened(M) @ widened(X)
    if X.is_complex():
        B, M, parts = B.to(X.dtype), torch.cat([M.real, M.imag], -1), (X.real, -X.imag, X.imag, X.real)
        real, imaginary = torch.cat(parts[:2], -2), torch.cat(parts[2:], -2)
        return torch.complex(minus_product(B.real, M, real), minus_product(B.imag, M, imaginary))

    def leading(operand: torch.Tensor, depth: int) -> torch.Tensor:
        bits = (52 - operand.shape[depth].bit_length()) // 2
        exponent = operand.abs().amax(depth, keepdim=True).frexp().exponent.clamp(min=-900) - bits
        unit = torch.exp2(exponent.double())
        return (operand / unit).round_().mul_(unit)

    M_high, X_high = leading(M, -1), leading(X, -2)
    return (B - M_high @ X_high).sub_(M_high @ (X - X_high)).sub_((M - M_high) @ X)


def residual_rows(A: torch.Tensor, L: torch.Tensor, rows: int = 2048) -> Iterator[tuple[int, int, torch.Tensor]]:
    """The lower triangle of L Lᵀ - A in float64, a few rows at a time, each lot with its first row and its end."""
    n, L = A.shape[-1], widened(L)
    for start in range(0, n, rows):
        end = min(n, start + rows)
        yield start, end, (L[..., start:end, :] @ L[..., :end, :].mH - A[..., start:end, :end]).tril_(start)


def errors(A: torch.Tensor, L: torch.Tensor, rows: int = 2048) -> torch.Tensor:
    """E of each member: its largest |L Lᵀ - A|ᵢⱼ / sqrt(aᵢᵢ aⱼⱼ), in eps, evaluated in float64. NaN stays NaN."""
    unit = A.diagonal(dim1=-2, dim2=-1).real.double().rsqrt()
    worst = [
        (residual * unit[..., start:end, None] * unit[..., None, :end]).abs().amax((-2, -1))
        for start, end, residual in residual_rows(A, L, rows)
    ]
    return torch.stack(worst).amax(0) / torch.finfo(A.dtype).eps


def error(A: torch.Tensor, L: torch.Tensor, rows: int = 2048) -> float:
    """The largest E of the batch."""
    return errors(A, L, rows).max().item()


def distance(A: torch.Tensor, L: torch.Tensor) -> float:
    """The largest ‖L Lᵀ - A‖ / ‖A‖ of the batch, in the Frobenius norm."""

    def squared_norm(lower: torch.Tensor, start: int) -> torch.Tensor:
        return 2 * lower.square().sum((-2, -1)) - lower.diagonal(start, -2, -1).square().sum(-1)

    missed = given = torch.zeros((), dtype=torch.float64, device=A.device)
    for start, end, residual in residual_rows(A, L):
        missed = missed + squared_norm(residual, start)
        given = given + squared_norm(A[..., start:end, :end].double().tril(start), start)
    return (missed / given).sqrt().max().item()


def promised_error(A: torch.Tensor, torch_error: float) -> float:
    """The largest E that full precision allows, given torch's E on the same input."""
    root = math.sqrt(A.shape[-1])
    floor = max(16, root / 2) if A.dtype.to_real() == torch.float32 else max(64, root)
    return max(floor, 2 * torch_error) if math.isfinite(torch_error) else floor


def residuals(M: torch.Tensor, X: torch.Tensor, B: torch.Tensor) -> torch.Tensor:
    """R of each member: the largest |M X - B| / (|M| |X| + |B|) of any entry, in eps, evaluated in float64.

    It is the least relative change to the entries of M and B that makes X exact, so no choice of units can hide in it.
    """
    scale = (widened(M).abs() @ widened(X).abs()).add_(B.abs()).clamp_(min=torch.finfo(torch.float64).tiny)
    return minus_product(B, M, X).abs().div_(scale).amax((-2, -1)) / torch.finfo(X.dtype).eps


def residual(M: torch.Tensor, X: torch.Tensor, B: torch.Tensor) -> float:
    """The largest R of the batch. NaN stays NaN."""
    return residuals(M, X, B).max().item()


def normwise_residuals(A: torch.Tensor, X: torch.Tensor, B: torch.Tensor) -> torch.Tensor:
    """N of each member: the largest ‖A x - b‖ / (‖A‖ ‖x‖ + ‖b‖) of any column, in eps, evaluated in float64.

    The norm is the maximum norm, in units in which the diagonal of the positive-definite A is 1.
    """
    unit = A.diagonal(dim1=-2, dim2=-1).real.double().sqrt()[..., None]
    missed, norm = (minus_product(B, A, X) / unit).abs().amax(-2), (A / unit / unit.mT).abs().sum(-1).amax(-1)
    scale = norm[..., None] * (X * unit).abs().amax(-2) + (B / unit).abs().amax(-2)
    return (missed / scale.clamp_(min=torch.finfo(torch.float64).tiny)).amax(-1) / torch.finfo(X.dtype).eps


def promised_residual(torch_residual: float) -> float:
    """The largest R, or N, given torch's."""
    return max(16, 2 * torch_residual) if math.isfinite(torch_residual) else 16
