"""Sample problems that between them launch every kernel, and compiling them in parallel without a GPU."""

import contextlib
import itertools
import multiprocessing
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from dispatch import plans, solve_plans, tuning
from dispatch.capabilities import NATIVE_FP8, Capabilities
from dispatch.causes import one_line
from dispatch.configs import Config, GluonConfig, SolveConfig, TritonConfig
from dispatch.drop_in import by_columns
from dispatch.known_answers import Kind, kinds_to_check
from dispatch.problem import Problem, plain_problem
from dispatch.program import Launch, Program
from dispatch.routes import ROUTES
from dispatch.solvers import LARGEST_FUSED, LARGEST_TINY
from dispatch.system import System, plain_system

DTYPES = (torch.float32, torch.float64)


class Sample(NamedTuple):
    tier: str
    problem: Problem | System
    config: Any  # the kind that the problem takes

    def program(self, device: Capabilities) -> Program:
        if isinstance(self.problem, System):
            return solve_plans.program_for(self.tier, self.problem, device, self.config)
        return plans.program_for(self.tier, self.problem, device, self.config)

    def launches(self, device: Capabilities) -> list[Launch]:
        return self.program(device).launches


class Job(NamedTuple):
    """One launch of a sample. Kernels cannot be pickled, so another process lists the launches again."""

    device: Capabilities
    sample: Sample
    position: int

    def launch(self) -> Launch:
        return self.sample.launches(self.device)[self.position]


class CheckJob(NamedTuple):
    """The kernel that checks one kind of product before its first use."""

    device: Capabilities
    kind: Kind

    def launch(self) -> Launch:
        return self.kind.launch()


def one_of_each(where: torch.device, device: Capabilities) -> Iterator[Sample]:
    return itertools.chain(factorizations(where, device), solves(where))


def factorizations(where: torch.device, device: Capabilities) -> Iterator[Sample]:
    """Small problems, with numbers that force each kernel and tile size, in each dtype, with `sizes`, and reduced."""
    narrow = GluonConfig(panel_width=256, panel_area=0)
    forcing: tuple[dict[str, int], ...] = ({"hopper_depth": 1000}, {}, {"tall_depth": 1}, {"block_area": 0})
    for dtype, ragged in itertools.product(DTYPES, (False, True)):
        small = (2, 20, 128) if ragged else (7, 12, 32, 64, 128)
        samples: list[tuple[str, int, Config]] = [("gluon", n, GluonConfig()) for n in small]
        for numbers in forcing:
            samples.append(("gluon", 512, replace(narrow, **numbers)))
        tuned = tuning.config_for("triton", plain_problem(1, 16384, dtype, where), device)
        assert isinstance(tuned, TritonConfig)
        samples += [("triton", 3, TritonConfig()), ("triton", 256, replace(tuned, fewest_tiles=1))]
        for tier, n, config in samples:
            yield Sample(tier, plain_problem(5, n, dtype, where)._replace(ragged=ragged), config)
    for precision in ("fast", "coarse"):
        problem = plain_problem(5, 512, torch.float32, where)._replace(precision=precision)
        if precision == "fast" or device.sm in NATIVE_FP8:
            for numbers in forcing:
                yield Sample("gluon", problem, replace(narrow, **numbers))
        if precision == "fast":
            yield Sample("triton", problem, TritonConfig(fewest_tiles=1))


def solves(where: torch.device) -> Iterator[Sample]:
    """The same for the kernels of the solves. The Gluon tier's samples launch no portable kernel."""
    halved = SolveConfig(panel_rows=128, panel_entries=0, large_entries=0, large_depth=0)
    lower, default = (False, True, False), SolveConfig()
    samples = [
        ("gluon", "solve", 40, 1, (), default),
        ("gluon", "solve_triangular", 96, 1, lower, default),
        ("gluon", "solve_triangular", 256, 128, lower, halved),
        ("gluon", "solve_triangular", 256, 128, lower, replace(halved, product_depth=1000)),
        ("triton", "solve", 40, 1, (), default),
        ("triton", "cholesky_inverse", 3, None, (False,), default),
        ("triton", "cholesky_inverse", 32, None, (False,), default),
        ("triton", "cholesky_solve_backward", 160, 1, (False,), default),
        ("triton", "residual", 160, 1, (), default),
    ]
    for dtype, (tier, op, n, columns, options, config) in itertools.product(DTYPES, samples):
        yield Sample(tier, plain_system(op, 5, n, columns, dtype, where, *options), config)


def everyday(where: torch.device, device: Capabilities) -> Iterator[Sample]:
    """What unpinned calls on contiguous input launch: each size class, aligned and not, lower and upper."""
    sizes = [*range(1, 66), *(size + extra for size in (96, 128, 512, 1024, 2048, 16384) for extra in (0, 1, 2, 4))]
    for dtype, n in itertools.product(DTYPES, sizes):
        problems: list[Problem | System] = [
            plain_problem(batch, n, dtype, where, upper) for batch in (1, 8, 64, 512) for upper in (False, True)
        ]
        problems += [
            plain_problem(batch, n, dtype, where)._replace(out=by_columns((batch, n, n))) for batch in (1, 512)
        ]
        for problem in problems + list(everyday_systems(n, dtype, where)):
            tier = next(tier for tier, route in ROUTES.items() if route.first_unmet(problem, device) is None)
            if tier != "torch":
                config = tuning.config_for(tier, problem, device) if isinstance(problem, Problem) else SolveConfig()
                yield Sample(tier, problem, config)


def everyday_systems(n: int, dtype: torch.dtype, where: torch.device) -> Iterator[System]:
    """What follows a lower factor: row-major as it is here, and column-major as under `install()`."""

    def system(op: str, columns: int | None, *options: bool) -> System:
        return plain_system(op, 8, n, columns, dtype, where, *options)

    def installed(plain: System) -> System:
        L = plain.matrix.like(plain.matrix.stand_in().mT)
        return plain._replace(matrix=L, out=by_columns(solve_plans.shape_of(plain)))

    for columns in (1, 4, max(n, 36)):
        solves = [system("solve_triangular", columns, False, True, False), system("cholesky_solve", columns, False)]
        yield from (*solves, *map(installed, solves))
        with_transpose = system("solve_triangular", columns, True, True, False)
        yield with_transpose._replace(out=by_columns((8, n, columns)))
        if n <= LARGEST_FUSED:
            yield system("solve", columns)
    inverse = system("cholesky_inverse", None, False)
    yield from (inverse, installed(inverse), system("cholesky_backward", n, False))
    if n > LARGEST_TINY:
        yield system("cholesky_solve_backward", 1, False)
    if n <= LARGEST_FUSED:
        yield system("logdet", None)


def distinct_jobs(samples: Iterable[Sample], device: Capabilities) -> list[Job]:
    """A job for each variant that the samples launch."""
    jobs: dict[object, Job] = {}
    for sample in samples:
        from dispatch.compiler import variant_of  # needs Triton, which is certain only once there is a sample

        for position, launch in enumerate(sample.launches(device)):
            jobs.setdefault(variant_of(launch), Job(device, sample, position))
    return list(jobs.values())


def check_jobs(jobs: list[Job], device: Capabilities) -> list[CheckJob]:
    return [CheckJob(device, kind) for kind in kinds_to_check((job.launch() for job in jobs), device)]


def compile_job(job: Job | CheckJob) -> dict[str, Any]:
    from dispatch.compiler import compile_variant, resources_of, variant_of

    try:
        with contextlib.redirect_stdout(sys.stderr):  # where ptxas fails Triton prints, and would spoil `--json`
            return resources_of(compile_variant(variant_of(job.launch()), job.device))._asdict()
    except Exception as error:  # reported as the kernel's result
        return {"error": one_line(error)}


def compile_jobs(jobs: Sequence[Job | CheckJob]) -> Iterator[dict[str, Any]]:
    """Each job's resources or its "error". In other processes, since LLVM aborts on what an architecture lacks."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    with ProcessPoolExecutor(min(cores, 16), multiprocessing.get_context("spawn")) as processes:
        for future in [processes.submit(compile_job, job) for job in jobs]:
            try:
                yield future.result()
            except BrokenProcessPool:
                yield {"error": "the compiler's process died on this kernel or one beside it"}
