"""Sample problems that between them launch every kernel, and compiling them in parallel without a GPU."""

import itertools
import multiprocessing
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from dispatch import tuning
from dispatch.blocked import Launch
from dispatch.capabilities import Capabilities, one_line
from dispatch.plans import program_for
from dispatch.problem import Problem, plain_problem
from dispatch.routes import ROUTES
from dispatch.tuning import Config, GluonConfig, TritonConfig


class Sample(NamedTuple):
    tier: str
    problem: Problem
    config: Config

    def launches(self, device: Capabilities) -> list[Launch]:
        return program_for(self.tier, self.problem, device, self.config).launches


class Job(NamedTuple):
    """One launch of a sample. Kernels cannot be pickled, so another process lists the launches again."""

    device: Capabilities
    sample: Sample
    position: int

    def launch(self) -> Launch:
        return self.sample.launches(self.device)[self.position]


def one_of_each(where: torch.device, device: Capabilities) -> Iterator[Sample]:
    """Small problems, with numbers that force each kernel and tile size, in each dtype and with `sizes`."""
    narrow = GluonConfig(panel_width=256, panel_area=0)
    for dtype, ragged in itertools.product((torch.float32, torch.float64), (False, True)):
        small = (2, 20, 128) if ragged else (7, 12, 32, 64, 128)
        samples: list[tuple[str, int, Config]] = [("gluon", n, GluonConfig()) for n in small]
        for numbers in ({"hopper_depth": 1000}, {}, {"tall_depth": 1}, {"block_area": 0}):
            samples.append(("gluon", 512, replace(narrow, **numbers)))
        tuned = tuning.config_for("triton", plain_problem(1, 16384, dtype, where), device)
        assert isinstance(tuned, TritonConfig)
        samples += [("triton", 3, TritonConfig()), ("triton", 256, replace(tuned, fewest_tiles=1))]
        for tier, n, config in samples:
            yield Sample(tier, plain_problem(5, n, dtype, where)._replace(ragged=ragged), config)


def everyday(where: torch.device, device: Capabilities) -> Iterator[Sample]:
    """What unpinned calls on contiguous input launch: each size class, aligned and not, lower and upper."""
    sizes = [*range(1, 66), *(size + extra for size in (96, 128, 512, 1024, 2048, 16384) for extra in (0, 1, 2, 4))]
    for dtype in (torch.float32, torch.float64):
        for n, batch, upper in (
            (n, batch, upper) for n in sizes for batch in (1, 8, 64, 512) for upper in (False, True)
        ):
            problem = plain_problem(batch, n, dtype, where, upper)
            tier = next(tier for tier, route in ROUTES.items() if route.first_unmet(problem, device) is None)
            if tier != "torch":
                yield Sample(tier, problem, tuning.config_for(tier, problem, device))


def distinct_jobs(samples: Iterable[Sample], device: Capabilities) -> list[Job]:
    """A job for each variant that the samples launch."""
    jobs: dict[object, Job] = {}
    for sample in samples:
        from dispatch.compiler import variant_of  # needs Triton, which is certain only once there is a sample

        for position, launch in enumerate(sample.launches(device)):
            jobs.setdefault(variant_of(launch), Job(device, sample, position))
    return list(jobs.values())


def compile_job(job: Job) -> dict[str, Any]:
    from dispatch.compiler import compile_variant, resources_of, variant_of

    try:
        return resources_of(compile_variant(variant_of(job.launch()), job.device))._asdict()
    except Exception as error:  # reported as the kernel's result
        return {"error": one_line(error)}


def compile_jobs(jobs: list[Job]) -> Iterator[dict[str, Any]]:
    """Each job's resources or its "error". In other processes, since LLVM aborts on what an architecture lacks."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    with ProcessPoolExecutor(min(cores, 16), multiprocessing.get_context("spawn")) as processes:
        for future in [processes.submit(compile_job, job) for job in jobs]:
            try:
                yield future.result()
            except BrokenProcessPool:
                yield {"error": "the compiler's process died on this kernel or one beside it"}
