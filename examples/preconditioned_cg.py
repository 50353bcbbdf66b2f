"""Solve a Gaussian process's (K + σ² I) x = y by conjugate gradients, preconditioned by a low-rank factor of K.

The factor is `pivoted_cholesky`'s: this library's, or on torch that of `linear_operator`, which GPyTorch uses.
"""

import argparse
from collections.abc import Callable

import torchscript  # noqa: F401

# isort: split
import linear_operator
import torch
from comparison import DEVICE, compare

import dispatch

Preconditioner = Callable[[torch.Tensor], torch.Tensor]

NOISE = 0.01  # σ²


def conjugate_gradients(
    K: torch.Tensor, y: torch.Tensor, precondition: Preconditioner, tolerance: float = 1e-8
) -> tuple[torch.Tensor, int]:
    """x with (K + σ² I) x = y, and the number of iterations that it took."""
    x, residual, direction, goal = torch.zeros_like(y), y, precondition(y), tolerance * y.norm()
    size = residual @ direction
    for iteration in range(1, 10 * len(y)):
        image = K @ direction + NOISE * direction
        step = size / (direction @ image)
        x, residual = x + step * direction, residual - step * image
        if residual.norm() <= goal:
            return x, iteration
        preconditioned = precondition(residual)
        size, previous = residual @ preconditioned, size
        direction = preconditioned + size / previous * direction
    raise RuntimeError("Conjugate gradients did not converge. Pass a larger tolerance.")


def woodbury(L: torch.Tensor, solve: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> Preconditioner:
    """(L Lᵀ + σ² I)⁻¹ = (I - L W) / σ²,  where  (Lᵀ L + σ² I) W = Lᵀ"""
    W = solve(L.mT @ L + NOISE * torch.eye(L.shape[1], dtype=L.dtype, device=L.device), L.mT)
    return lambda residual: (residual - L @ (W @ residual)) / NOISE


def on_torch(K: torch.Tensor, rank: int) -> Preconditioner:
    L = linear_operator.pivoted_cholesky(K, rank, error_tol=1e-8)  # by default it may stop well short of the rank
    return woodbury(L, lambda A, B: torch.cholesky_solve(B, torch.linalg.cholesky(A)))


def on_dispatch(K: torch.Tensor, rank: int) -> Preconditioner:
    """If K has a lower rank, L ends in columns of zeros, which change nothing."""
    return woodbury(dispatch.pivoted_cholesky(K, max_rank=min(rank, len(K))).L, dispatch.solve)


def simulate(points: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The squared-exponential kernel's matrix for points in a square, and noisy values there."""
    torch.manual_seed(0)
    x = torch.rand(points, 2, dtype=torch.float64, device=DEVICE)
    K = torch.exp(-0.5 * (torch.cdist(x, x) / 0.2) ** 2)
    return K, (6 * x).sin().sum(-1) + NOISE**0.5 * torch.randn_like(x[:, 0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=8192 if DEVICE.type == "cuda" else 2048)
    parser.add_argument("--rank", type=int, default=100, help="of the preconditioner")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()

    K, y = simulate(options.points)
    compare(
        lambda: conjugate_gradients(K, y, on_torch(K, options.rank))[0],
        lambda: conjugate_gradients(K, y, on_dispatch(K, options.rank))[0],
        options.repeats,
    )
