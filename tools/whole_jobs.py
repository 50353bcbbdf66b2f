"""The benchmark's suite of whole jobs: their sizes, and one row of their report."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import complex64, float32, float64

import dispatch
from tools import jobs, new_shapes
from tools.jobs import Program
from tools.matrices import spd
from tools.steps import ran_as_expected, what_ran
from tools.timing import Side, take_turns

Builder = Callable[..., Program]


class WholeJob(NamedTuple):
    name: str
    build: Builder
    dtype: torch.dtype
    sizes: dict[str, int]  # any of batch, n and columns
    tolerance: float  # for the relative difference between the two results; it grows with the condition number
    ours: Builder | None = None  # None runs the same code under `install()`
    peer: tuple[str, Builder] | None = None  # a third way to do the job, and its name
    extra: bool = False  # a variant of a job, which the geometric mean leaves out


class ChangingJob(NamedTuple):
    """A job of `new_shapes`, in a dtype of its own."""

    job: new_shapes.Job
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return self.job.name


def whole_jobs(small: bool = False) -> list[WholeJob | ChangingJob]:
    """The `small` sizes take a CPU seconds. They show that the suite works, and say nothing about speed."""

    def sizes(**pairs: tuple[int, int]) -> dict[str, int]:
        return {name: pair[small] for name, pair in pairs.items()}

    exact_gp = WholeJob("exact_gp", jobs.exact_gp, float32, sizes(n=(7372, 40)), 1e-2)
    changing_batch, growing_gp = new_shapes.changing_jobs(small)
    return [
        exact_gp,
        WholeJob("exact_gp_float64", jobs.exact_gp, float64, sizes(n=(4000, 40)), 1e-9),
        WholeJob("variational_gp", jobs.variational_gp, float32, sizes(n=(1024, 12), columns=(4096, 20)), 1e-2),
        WholeJob("gaussian_head", jobs.gaussian_head, float32, sizes(batch=(4096, 5), n=(32, 6)), 1e-4),
        WholeJob("vecchia", jobs.vecchia, float64, sizes(batch=(50_000, 5), n=(31, 7)), 1e-9),
        WholeJob("kfac", jobs.kfac, float32, sizes(n=(768, 3)), 1e-4),
        WholeJob("cholesky_qr", jobs.cholesky_qr, float32, sizes(batch=(16, 2), n=(512, 8)), 1e-4),
        WholeJob("equaliser", jobs.equaliser, complex64, sizes(batch=(65_536, 5), n=(16, 6), columns=(4, 2)), 1e-4),
        ChangingJob(changing_batch, float32),
        ChangingJob(growing_gp, float64),
        exact_gp._replace(
            name="exact_gp_log_prob",
            ours=functools.partial(jobs.exact_gp, log_prob=dispatch.gaussian_log_prob),
            peer=("GPyTorch's estimate", functools.partial(jobs.exact_gp, estimates=True)),
            extra=True,
        ),
        WholeJob("gptq_chain", jobs.gptq_chain, float32, sizes(n=(4096, 20)), 1e-4, extra=True),
        WholeJob("gptq_layer", jobs.gptq_layer, float32, sizes(n=(4096, 20)), 1e-2, extra=True),
    ]


def needs_gpytorch(job: WholeJob | ChangingJob) -> bool:
    return isinstance(job, WholeJob) and job.build in (jobs.exact_gp, jobs.variational_gp)


def measure_whole_job(job: WholeJob | ChangingJob, device: torch.device, tier: str | None) -> dict[str, Any]:
    """Time torch and this library in turns. Each builds the job for itself, from the same random numbers."""
    if isinstance(job, ChangingJob):
        return new_shapes.measure_job(job.job, job.dtype, device, tier) | {"extra": False}

    def built(build: Builder) -> Program:
        torch.manual_seed(0)
        with device:
            return build(job.dtype, **job.sizes)

    records: list[dispatch.Record] = []

    @contextlib.contextmanager
    def with_this_library() -> Iterator[None]:
        with dispatch.use_tier(tier), dispatch.recording() as recorded, contextlib.ExitStack() as stack:
            if job.ours is None:
                dispatch.install()
                stack.callback(dispatch.uninstall)
            yield
        records.extend(recorded)

    sides = [Side(built(job.build)), Side(built(job.ours or job.build), with_this_library)]
    sides += [Side(built(job.peer[1]))] if job.peer else []
    # A pinned tier holds for one thread, so the backward passes must then stay on it.
    with torch.autograd.set_multithreading_enabled(tier is None):
        (torch_us, theirs), (us, ours), *peers = take_turns(sides, device)

    def difference(result: torch.Tensor) -> float:
        return ((result - theirs).norm() / theirs.norm()).item()

    row: dict[str, Any] = {"step": job.name, "batch": 1, "n": 0, "columns": 0, **job.sizes, "extra": job.extra}
    row |= {"us": us, "torch_us": torch_us, "speedup": torch_us / us, **what_ran(records)}
    row |= {"difference": difference(ours), "error": None, "torch_error": None}
    if job.peer:
        row |= {"peer": job.peer[0], "peer_us": peers[0][0], "peer_difference": difference(peers[0][1])}

    with dispatch.use_tier(tier):
        expected = dispatch.explain(spd("wishart", 1, row["n"], device=device).to(job.dtype)).tier
    reached = records or expected == "torch"  # `install()` records nothing on a CPU
    kept = {
        f"the results differ by {row['difference']:.1e}, above {job.tolerance:.0e}": row["difference"] <= job.tolerance,
        f"a call did not run on the {expected} tier": reached and all(ran_as_expected(r, expected) for r in records),
    }
    return row | {"faults": [fault for fault, holds in kept.items() if not holds]}
