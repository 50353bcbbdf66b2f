"""Choose a problem's tier and make it ready to run. Falling back happens here, never after a launch."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from dispatch import capabilities, runners, tuning
from dispatch.blocked import Launch
from dispatch.capabilities import Capabilities, one_line
from dispatch.checks import check_problem
from dispatch.problem import Problem, stand_in
from dispatch.records import FrozenMapping, Kernel, Record, Refusal
from dispatch.routes import OLDEST_TRITON, ROUTES
from dispatch.runners import Place, Results, Runner, Sizes
from dispatch.tiers import TierUnavailable
from dispatch.torch_tier import factor_nothing, torch_factor
from dispatch.tuning import Config


class Plan(NamedTuple):
    record: Record
    run: Runner


class CompileFailure(Exception):
    """A route is legal, but one of its kernels did not compile or load."""


@functools.lru_cache(maxsize=1024)
def plan_for(*fields: Any) -> Plan:
    """Takes a `Problem`'s fields, so that a warm call builds no object and repeats no check."""
    problem = Problem(*fields)
    check_problem(problem)
    return select(problem, capabilities.of_device(problem.device))


def select(problem: Problem, device: Capabilities) -> Plan:
    """The plan of the first route that can run."""
    refusals: list[Refusal] = []
    for tier, route in ROUTES.items():
        if problem.tier not in (None, tier):
            continue
        cause = None
        if (unmet := route.first_unmet(problem, device)) is None:
            config = None if route.launches is None else tuning.config_for(tier, problem, device)
            try:
                return make_plan(tier, problem, device, config, refusals)
            except CompileFailure as failure:
                cause, unmet = failure.__cause__, (str(failure), "Run `python -m dispatch` to see which kernels fail")
        reason, remedy = unmet
        if problem.tier is not None:
            message = f"the {tier} tier cannot run this call: {reason}. {remedy}, or do not pin the tier."
            raise TierUnavailable(message) from cause
        if cause is not None or (
            tier == "triton" and device.backend in ("cuda", "hip") and device.triton < OLDEST_TRITON
        ):
            warn_once(f"the {tier} tier is passed over for a slower one: {reason}. {remedy}.")
        refusals.append(Refusal(tier, reason))
    raise AssertionError("the torch route has no requirements")


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(f"gluon-cholesky: {message}", RuntimeWarning, stacklevel=2)


def make_plan(
    tier: str, problem: Problem, device: Capabilities, config: Config | None, refusals: Sequence[Refusal] = ()
) -> Plan:
    shape, dtype, precision = tuple(problem.shape), problem.dtype, problem.precision
    record = Record(problem.op, tier, (), shape, dtype, problem.device, precision, FrozenMapping(), tuple(refusals))
    if problem.shape.numel() == 0:
        return plan_around(record, factor_nothing)
    if config is None:
        record = replace(record, kernels=(Kernel("linalg.cholesky_ex", tier),))
        return plan_around(record, functools.partial(torch_factor, upper=problem.upper))

    launches, operands = list_launches(tier, problem, device, config)
    make_runner = runners.interpreted_runner if device.interpreted else runners.native_runner
    try:
        run = make_runner(launches, operands, problem, device)
    except Exception as error:  # Triton raises many types, from its parser to the C compiler
        if "out of memory" in str(error):  # will pass, so it must not cost this shape its tier
            raise torch.OutOfMemoryError(f"cannot load a kernel: {error}. Free some GPU memory.") from error
        raise CompileFailure(f"a kernel failed to compile ({one_line(error)})") from error
    kernels = tuple(dict.fromkeys(Kernel(kernel.__name__, tier) for kernel, _, _ in launches))
    numbers = vars(config) if len(launches) > 1 else {}  # a single launch has nothing to tune
    record = replace(record, kernels=kernels, config=FrozenMapping(**numbers))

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


def list_launches(
    tier: str, problem: Problem, device: Capabilities, config: Config
) -> tuple[list[Launch], list[torch.Tensor]]:
    """The launches, and the meta tensors that stand in them for the source, the factor, `info` and any `sizes`."""
    launches = ROUTES[tier].launches
    assert launches is not None
    source = stand_in(problem, problem.out if problem.source_needs_copy else problem.source)
    info = torch.empty(problem.batch, dtype=torch.int32, device="meta")
    operands = [source, stand_in(problem, problem.out), info]
    sizes = info.long() if problem.ragged else None
    return list(launches(*operands, sizes, device, config)), operands if sizes is None else [*operands, sizes]
