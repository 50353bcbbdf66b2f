"""The benchmark's suite of Gaussian likelihoods with their gradients, beside torch and `jax.jit`."""

import os
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import dispatch
from tools import steps
from tools.matrices import spd
from tools.timing import Side, take_turns

SHAPES = [(4096, 32), (256, 128), (16, 512), (1, 4096)]
SMALL_SHAPES = [(5, 12), (1, 70)]
CALLS = 20  # in each turn, back to back
ALLOWED = 3  # times torch's distance from the gradient in float64


class Likelihood(NamedTuple):
    batch: int
    n: int
    with_jax: bool = False


def gradient(A: Tensor, x: Tensor) -> Tensor:
    """Like the other two, it does not check that A is definite."""
    A = A.detach().requires_grad_()
    return torch.autograd.grad(dispatch.gaussian_log_prob_ex(A, x).log_prob.sum(), A)[0]


def on_jax(A: Tensor, x: Tensor) -> Side:
    """`steps.likelihood` under `jax.jit`, on the same kind of device. It raises if JAX has none."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the GPU's memory
    import jax  # type: ignore[import-not-found, unused-ignore]

    jax.config.update("jax_default_matmul_precision", "highest")

    def loss(A: Any, y: Any) -> Any:
        L = jax.numpy.linalg.cholesky(A)
        halves = jax.numpy.log(L.diagonal(axis1=-2, axis2=-1))
        return (y * jax.scipy.linalg.cho_solve((L, True), y)).sum() + 2 * halves.sum()

    place = jax.devices(A.device.type)[A.device.index or 0]
    operands = [jax.device_put(each.cpu().numpy(), place) for each in (A, x[..., None])]
    compiled = jax.jit(jax.value_and_grad(loss))
    return Side(lambda: compiled(*operands)[1], wait=jax.block_until_ready)


def measure_likelihood(case: Likelihood, device: torch.device, tier: str | None) -> dict[str, Any]:
    """Wall times in float32, taken in turns. Each error is the largest distance from a gradient in float64, in eps."""
    A = spd("wishart", case.batch, case.n, device=device)
    x = torch.ones_like(A[..., 0])
    sides = [Side(lambda: steps.likelihood(steps.TORCH, A, x)), Side(lambda: gradient(A, x))]
    sides += [on_jax(A, x)] if case.with_jax else []
    with dispatch.use_tier(tier), dispatch.recording() as records:
        expected = dispatch.explain(A).tier
        (torch_us, theirs), (us, ours), *peers = take_turns(sides, device, CALLS)

    def error(result: Tensor) -> float:
        return steps.Step(steps.likelihood, case.batch, case.n).error(A, x, result)

    row: dict[str, Any] = {"step": "gaussian_log_prob_ex", "batch": case.batch, "n": case.n, "columns": 0}
    row |= {"us": us, "torch_us": torch_us, "speedup": torch_us / us, **steps.what_ran(records)}
    row |= {"error": error(-2 * ours), "torch_error": error(theirs)}  # the others' loss is -2 log p, less a constant
    for peer_us, result in peers:
        row |= {"peer": "jax.jit", "peer_us": peer_us, "peer_error": error(torch.tensor(np.array(result)).to(device))}

    bound = ALLOWED * row["torch_error"]
    kept = {
        f"the error is {row['error']:.1f} eps, above {bound:.1f}": row["error"] <= bound,
        f"a call did not run on the {expected} tier": records and all(record.tier == expected for record in records),
    }
    return row | {"faults": [fault for fault, holds in kept.items() if not holds]}
