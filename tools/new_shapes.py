"""The benchmark's jobs in which every call has a batch or an order that no earlier call had."""

import contextlib
import random
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import dispatch
from dispatch.planning.selection import forget_plans
from tools.matrices import spd
from tools.steps import TORCH, ran_as_expected, what_ran
from tools.timing import ROUNDS, WARMING

AGREEMENT = (
    100  # a result may be this many eps from torch's in float64, in norm, which suits the well-conditioned inputs
)

Shape = tuple[int, int]


def factor(library: Any, A: Tensor, B: Tensor) -> Tensor:
    return library.cholesky_ex(A).L


def solve(library: Any, A: Tensor, B: Tensor) -> Tensor:
    """Takes the lower triangle of A for a factor."""
    return library.cholesky_solve(B, A)


def backward(library: Any, A: Tensor, B: Tensor) -> Tensor:
    A = A.detach().requires_grad_()
    return torch.autograd.grad(library.cholesky_ex(A).L.sum(), A)[0]


def changing_batch(library: Any, A: Tensor, B: Tensor) -> Tensor:
    """A filter whose number of tracks varies. It checks each factorization, and so synchronises."""
    return library.cholesky_solve(B, library.cholesky(A))


def growing_gp(library: Any, A: Tensor, B: Tensor) -> Tensor:
    """A Gaussian process that is fitted again after each new point."""
    A = A.detach().requires_grad_()
    return torch.autograd.grad(changing_batch(library, A, B).square().sum(), A)[0]


class Job(NamedTuple):
    function: Callable[[Any, Tensor, Tensor], Tensor]
    shapes: list[Shape]  # each round takes an equal share
    installed: bool
    name: str


def batches(n: int, calls: int, most: int = 0) -> list[Shape]:
    choices = range(2, most or 2 + calls * ROUNDS)
    return [(batch, n) for batch in random.Random(0).sample(choices, calls * ROUNDS)]


def orders(first: int, calls: int) -> list[Shape]:
    return [(1, n) for n in range(first, first + calls * ROUNDS)]


def changing_jobs(small: bool = False) -> list[Job]:
    """The two that are also in the suite of whole jobs."""
    return [
        Job(changing_batch, batches(8, 1) if small else batches(8, 100, 20_000), True, "changing_batch"),
        Job(growing_gp, orders(4, 1) if small else orders(200, 40), True, "growing_gp"),
    ]


def new_shape_jobs(dtype: torch.dtype) -> list[Job]:
    jobs = changing_jobs()
    series = [("batch", batches(n, 4 if n > 200 else 20)) for n in (8, 32, 200, 1000)]
    series += [("n", orders(n, 20)) for n in (200, 1000)]
    for what, shapes in series:
        for installed, way in (False, "direct"), (True, "installed"):
            names = {each: f"{each.__name__}, new {what}, {way}" for each in (factor, solve, backward)}
            jobs += [Job(each, shapes, installed, name) for each, name in names.items()]
    return jobs


def one_round(job: Job, library: Any, inputs: list[tuple[Tensor, Tensor]]) -> tuple[float, Tensor]:
    """The mean wall time of a call in µs, and the last result."""
    wait = torch.cuda.synchronize if inputs[0][0].is_cuda else lambda: None
    wait()
    start = time.perf_counter()
    for A, B in inputs:
        result = job.function(library, A, B)
    wait()
    return (time.perf_counter() - start) * 1e6 / len(inputs), result


def measure_job(job: Job, dtype: torch.dtype, device: torch.device, tier: str | None) -> dict[str, Any]:
    """torch and this library take turns. Both errors are distances from torch's result in float64, in eps."""
    batch, n = (max(sizes) for sizes in zip(*job.shapes, strict=True))
    whole = spd("wishart", batch, n, dtype, device=device) + torch.eye(n, device=device)
    calls, times = len(job.shapes) // ROUNDS, []
    with dispatch.use_tier(tier):
        expected = dispatch.explain(whole).tier
    forget_plans()  # those of earlier jobs
    for start in range(0, len(job.shapes), calls):
        corners = (whole[:batch, :n, :n].contiguous() for batch, n in job.shapes[start : start + calls])
        inputs = [(A, torch.ones_like(A[..., :1])) for A in corners]
        torch_us, theirs = one_round(job, TORCH, inputs)
        with contextlib.ExitStack() as stack:
            stack.enter_context(dispatch.use_tier(tier))
            records = stack.enter_context(dispatch.recording())
            if job.installed:
                dispatch.install()
                stack.callback(dispatch.uninstall)
            us, ours = one_round(job, TORCH if job.installed else dispatch, inputs)
        times.append((us, torch_us))

    us, torch_us = map(statistics.median, zip(*times[WARMING:], strict=True))
    exact = job.function(TORCH, *(each.double() for each in inputs[-1]))
    error, torch_error = (((X - exact).norm() / exact.norm()).item() / torch.finfo(dtype).eps for X in (ours, theirs))
    reached = records or expected == "torch"  # `install()` records nothing on a CPU
    kept = {
        f"the error is {error:.1f} eps, above {AGREEMENT}": error <= AGREEMENT,
        f"a call did not run on the {expected} tier": reached and all(ran_as_expected(r, expected) for r in records),
    }
    return {
        "step": job.name, "batch": batch, "n": n, "columns": 1,
        "us": us, "torch_us": torch_us, "speedup": torch_us / us, "error": error, "torch_error": torch_error,
        "difference": ((ours - theirs).norm() / theirs.norm()).item(), "calls": calls, **what_ran(records),
        "faults": [fault for fault, holds in kept.items() if not holds],
    }  # fmt: skip
