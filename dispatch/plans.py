"""Choose a problem's tier and make it ready to run. Falling back happens here, never after a launch."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from dispatch import capabilities, runners, tuning
from dispatch.capabilities import Capabilities, one_line
from dispatch.checks import check_problem
from dispatch.problem import Problem, stand_in
from dispatch.records import FrozenMapping, Kernel, Record, Refusal
from dispatch.routes import ROUTES, Route
from dispatch.runners import Runner
from dispatch.tiers import TierUnavailable
from dispatch.torch_tier import run_torch


class Plan(NamedTuple):
    record: Record
    run: Runner
    new_factor: Callable[[], torch.Tensor]
    new_info: Callable[[], torch.Tensor]


class CompileFailure(Exception):
    """A route is legal, but one of its kernels did not compile or load."""


@functools.lru_cache(maxsize=1024, typed=True)
def plan_for(*fields: Any) -> Plan:
    """Takes a `Problem`'s fields, so that a warm call builds no object and repeats no check."""
    problem = Problem(*fields)
    check_problem(problem)
    return select(problem, capabilities.of_device(problem.device))


def select(problem: Problem, device: Capabilities) -> Plan:
    """The plan of the first route that can run."""
    refusals: list[Refusal] = []
    for route in ROUTES:
        if problem.tier not in (None, route.tier):
            continue
        cause = None
        if (unmet := route.first_unmet(problem, device)) is None:
            try:
                return make_plan(route, problem, device, tuning.config_for(route.tier, problem, device), refusals)
            except CompileFailure as failure:
                cause, unmet = failure.__cause__, (str(failure), "Run `python -m dispatch` to see which kernels fail")
        reason, remedy = unmet
        if problem.tier is not None:
            message = f"the {route.tier} tier cannot run this call: {reason}. {remedy}, or do not pin the tier."
            raise TierUnavailable(message) from cause
        if cause is not None:
            warn_once(f"the {route.tier} tier is passed over for a slower one: {reason}. {remedy}.")
        refusals.append(Refusal(route.tier, reason))
    raise AssertionError("the torch route has no requirements")


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(f"gluon-cholesky: {message}", RuntimeWarning, stacklevel=2)


def make_plan(
    route: Route, problem: Problem, device: Capabilities, config: tuning.Config, refusals: list[Refusal]
) -> Plan:
    run: Runner
    if problem.shape.numel() == 0:
        names, run = [], zero_info
    elif route.launches is None:
        names, run = ["linalg.cholesky_ex"], functools.partial(run_torch, upper=problem.upper)
    else:
        names, run = kernel_runner(route, problem, device, config)
    kernels = tuple(Kernel(name, route.tier) for name in dict.fromkeys(names))
    numbers = FrozenMapping(**vars(config)) if len(kernels) > 1 else FrozenMapping()
    call = tuple(problem.shape), problem.dtype, problem.device, problem.precision
    new_factor = runners.allocator(problem.shape, problem.dtype, problem.device)
    new_info = runners.allocator(problem.shape[:-2], torch.int32, problem.device)
    return Plan(Record(problem.op, route.tier, kernels, *call, numbers, tuple(refusals)), run, new_factor, new_info)


def zero_info(source: torch.Tensor, factor: torch.Tensor, info: torch.Tensor) -> None:
    info.zero_()


def kernel_runner(
    route: Route, problem: Problem, device: Capabilities, config: tuning.Config
) -> tuple[list[str], Runner]:
    source, factor = stand_in(problem, problem.source), stand_in(problem, problem.out)
    assert route.launches is not None and factor is not None
    operands = (
        stand_in(problem, problem.out) if source is None else source,
        factor,
        torch.empty(problem.batch, dtype=torch.int32, device="meta"),
    )
    launches = list(route.launches(*operands, device, config))
    make_runner = runners.interpreted_runner if device.interpreted else runners.native_runner
    try:
        run = make_runner(launches, operands, problem.device, device)
    except Exception as error:  # Triton raises many types, from its parser to the C compiler
        raise CompileFailure(f"a kernel failed to compile ({one_line(error)})") from error

    def copy_and_run(source: torch.Tensor, factor: torch.Tensor, info: torch.Tensor) -> None:
        """For batch dimensions that no single stride steps through."""
        run(factor.copy_(source), factor, info)

    return [kernel.__name__ for kernel, _, _ in launches], copy_and_run if source is None else run
