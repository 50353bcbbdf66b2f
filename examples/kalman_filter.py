"""Track many targets at once with a Kalman filter. The gain is one `solve_ex`, which never synchronises."""

import argparse
from collections.abc import Callable

import torch
from comparison import DEVICE, compare

import dispatch

Solver = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def times(A: torch.Tensor, B: torch.Tensor) -> torch.Tensor:
    """For matrices this small it is faster than `matmul`."""
    return (A[..., None] * B[..., None, :, :]).sum(-2)


def track(solve: Solver, readings: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """The last estimates of position and velocity in three dimensions, from noisy readings of the position."""
    identity = torch.eye(6, device=DEVICE)
    motion = identity + torch.diag(torch.full([3], 0.1, device=DEVICE), 3)
    state, P = readings.new_zeros(len(noise), 6, 1), 10 * identity.expand(len(noise), 6, 6)
    for reading in readings:
        state, P = times(motion, state), times(times(motion, P), motion.mT) + 0.01 * identity
        gain = solve(P[:, :3, :3] + noise, P[:, :3]).mT  # P Hᵀ (H P Hᵀ + R)⁻¹, where H picks the position
        state, P = state + times(gain, reading - state[:, :3]), P - times(gain, P[:, :3])
    return state


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", type=int, default=262144 if DEVICE.type == "cuda" else 4096)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()

    torch.manual_seed(0)
    spread = 0.1 + torch.rand(options.targets, 3, 1, device=DEVICE)
    path = 0.1 * torch.arange(options.steps, device=DEVICE)[:, None, None, None] * torch.randn_like(spread)
    readings, noise = path + spread * torch.randn_like(path), torch.diag_embed(spread[..., 0] ** 2)
    compare(
        lambda: track(lambda S, B: torch.cholesky_solve(B, torch.linalg.cholesky_ex(S).L), readings, noise),
        lambda: track(lambda S, B: dispatch.solve_ex(S, B).result, readings, noise),
        options.repeats,
    )
