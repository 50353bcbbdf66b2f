"""Make a `Problem` ready to run. A runner takes A, places for the factor and `info`, and `sizes`."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from dispatch import capabilities, tuning
from dispatch.capabilities import Capabilities
from dispatch.checks import check_matrices, check_precision
from dispatch.configs import Config
from dispatch.precision import arithmetic_for
from dispatch.problem import Problem, as_batch, stand_in
from dispatch.program import Place, Program, Results, Sizes
from dispatch.records import FrozenMapping, Kernel, Record
from dispatch.routes import ROUTES
from dispatch.selection import Plan, compiled_plan, select
from dispatch.torch_tier import factor_nothing, torch_factor


@functools.lru_cache(maxsize=1024)
def plan_for(*fields: Any) -> Plan:
    """Takes a `Problem`'s fields, so that a warm call builds no object and repeats no check."""
    problem = Problem(*fields)
    check_matrices(problem.op, "A", problem.shape, problem.dtype)
    check_precision(problem.op, problem.precision, problem.dtype)
    return select(problem, capabilities.of_device(problem.device), make_plan)


def make_plan(tier: str, problem: Problem, device: Capabilities, config: Config | None = None) -> Plan:
    """With the tuning table's numbers, unless the tuner gives its own."""
    arithmetic = arithmetic_for(tier, problem, device)
    details = FrozenMapping() if problem.precision == "full" else FrozenMapping(arithmetic=arithmetic)
    where = tuple(problem.shape), problem.dtype, problem.device
    record = Record(problem.op, tier, (), *where, problem.precision, FrozenMapping(), (), details)
    if problem.shape.numel() == 0:
        return plan_around(record, factor_nothing)
    if tier == "torch":
        record = replace(record, kernels=(Kernel("linalg.cholesky_ex", tier),))
        return plan_around(record, functools.partial(torch_factor, upper=problem.upper))

    config = config or tuning.config_for(tier, problem, device)
    program = program_for(tier, problem._replace(precision=arithmetic), device, config)
    record, run = compiled_plan(record, program, device, config)

    def copy_and_run(A: torch.Tensor, out: Place, out_info: Place, sizes: Sizes) -> Results:
        copy = (A.new_empty(A.shape) if out is None else out).copy_(A)
        return run(copy, copy, out_info, sizes)

    return Plan(record, copy_and_run if problem.source_needs_copy else run)


def plan_around(record: Record, factor: Callable[[torch.Tensor, Sizes], Results]) -> Plan:
    """From a function that always makes new results."""

    def run(A: torch.Tensor, out: Place, out_info: Place, sizes: Sizes) -> Results:
        result, info = factor(A, sizes)
        return result if out is None else out.copy_(result), info if out_info is None else out_info.copy_(info)

    return Plan(record, run)


def program_for(tier: str, problem: Problem, device: Capabilities, config: Config) -> Program:
    """In the very precision that `problem` names."""
    launches = ROUTES[tier].launches
    assert launches is not None
    source = stand_in(problem.shape, problem.dtype, problem.out if problem.source_needs_copy else problem.source)
    factor, info = stand_in(problem.shape, problem.dtype, problem.out), stand_in(problem.shape[:-2], torch.int32)
    sizes = stand_in([problem.batch], torch.int64) if problem.ragged else None

    def lower(tensor: torch.Tensor) -> torch.Tensor:
        """A batch whose lower triangle is the one meant."""
        matrices = as_batch(tensor)
        if problem.n == 1:  # any strides will do, and these share the compiled kernels of n = 2
            matrices = matrices.as_strided(matrices.shape, (matrices.stride(0), 2, 1))
        return matrices.mT if problem.upper else matrices

    listed = list(launches(lower(source), lower(factor), info.view(-1), sizes, problem.precision, device, config))
    return Program(listed, [source, factor, info] + ([] if sizes is None else [sizes]), slice(1, 3))
