"""Track many targets at once with a Kalman filter, which never synchronises.

In the plain form the gain is one `solve_ex`. The square-root form carries a factor of the covariance through
`cholesky_update_ex`, so that rounding cannot make the covariance indefinite.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from comparison import DEVICE, compare
from torch.nn.functional import pad

import dispatch

Operation = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

IDENTITY = torch.eye(6, device=DEVICE)
MOTION = IDENTITY + torch.diag(torch.full([3], 0.1, device=DEVICE), 3)  # F
PRIOR_VARIANCE, PROCESS_VARIANCE = 10, 0.01


def times(A: torch.Tensor, B: torch.Tensor) -> torch.Tensor:
    """For matrices this small it is faster than `matmul`."""
    return (A[..., None] * B[..., None, :, :]).sum(-2)


def track(solve: Operation, readings: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """The last estimates of position and velocity in three dimensions, from noisy readings of the position."""
    state, P = readings.new_zeros(len(noise), 6, 1), PRIOR_VARIANCE * IDENTITY.expand(len(noise), 6, 6)
    for reading in readings:
        state, P = times(MOTION, state), times(times(MOTION, P), MOTION.mT) + PROCESS_VARIANCE * IDENTITY
        gain = solve(P[:, :3, :3] + noise, P[:, :3]).mT  # P Hᵀ (H P Hᵀ + R)⁻¹, where H picks the position
        state, P = state + times(gain, reading - state[:, :3]), P - times(gain, P[:, :3])
    return state


def track_square_root(
    update: Operation, solve_lower: Operation, readings: torch.Tensor, noise_factor: torch.Tensor
) -> torch.Tensor:
    """The same from S, where P = S Sᵀ. `update(L, V)` is a lower triangular factor of L Lᵀ + V Vᵀ.

    A reading is one update of the noise's factor √R. The gain is G E⁻¹, and S' is the next S:

        ⎡ √R ⎤  updated by  ⎡ H S ⎤  is  ⎡ E  0  ⎤,  the factor of  ⎡ H P Hᵀ + R   H P ⎤
        ⎣ 0  ⎦              ⎣  S  ⎦      ⎣ G  S' ⎦                  ⎣ P Hᵀ         P   ⎦
    """
    identity = IDENTITY.expand(len(noise_factor), 6, 6)
    process, sensor = PROCESS_VARIANCE**0.5 * identity, pad(noise_factor, (0, 0, 0, 6))
    state, S = readings.new_zeros(len(noise_factor), 6, 1), PRIOR_VARIANCE**0.5 * identity
    for reading in readings:
        state, S = times(MOTION, state), update(process, times(MOTION, S))
        joint = update(sensor, torch.cat([S[:, :3], S], 1))
        E, G, S = joint[:, :3, :3], joint[:, 3:, :3], joint[:, 3:, 3:]
        state = state + times(G, solve_lower(E, reading - state[:, :3]))
    return state


def by_qr(L: torch.Tensor, V: torch.Tensor) -> torch.Tensor:
    return torch.linalg.qr(torch.cat([L, V], -1).mT, mode="r").R.mT


def by_update(L: torch.Tensor, V: torch.Tensor) -> torch.Tensor:
    """Columns of zeros make L square. An update does not mind that it is then singular."""
    return dispatch.cholesky_update_ex(pad(L, (0, L.shape[-2] - L.shape[-1])), V).L


def simulate(targets: int, steps: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Readings of targets that keep their velocity, and the factor of each one's noise."""
    torch.manual_seed(0)
    spread = 0.1 + torch.rand(targets, 3, 1, device=DEVICE)
    path = 0.1 * torch.arange(steps, device=DEVICE)[:, None, None, None] * torch.randn_like(spread)
    return path + spread * torch.randn_like(path), torch.diag_embed(spread[..., 0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--square-root", action="store_true", help="that form, beside one on torch.linalg.qr")
    parser.add_argument("--targets", type=int, help="by default 4096, or 262144 for the plain form on a GPU")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()

    targets = options.targets or (262144 if DEVICE.type == "cuda" and not options.square_root else 4096)
    readings, factor = simulate(targets, options.steps)
    if options.square_root:
        compare(
            lambda: track_square_root(by_qr, partial(torch.linalg.solve_triangular, upper=False), readings, factor),
            lambda: track_square_root(by_update, partial(dispatch.solve_triangular, upper=False), readings, factor),
            options.repeats,
        )
    else:
        noise = times(factor, factor.mT)
        compare(
            lambda: track(lambda S, B: torch.cholesky_solve(B, torch.linalg.cholesky_ex(S).L), readings, noise),
            lambda: track(lambda S, B: dispatch.solve_ex(S, B).result, readings, noise),
            options.repeats,
        )
