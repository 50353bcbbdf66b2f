"""Choose the first tier that is legal and whose kernels work. Falling back happens here, never after a launch."""

import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from dispatch import runners
from dispatch.attempts import TierFailure, is_due
from dispatch.capabilities import Capabilities
from dispatch.known_answers import check_products
from dispatch.limits import check_grids, check_limits
from dispatch.problem import Problem
from dispatch.program import Program, Results, Runner
from dispatch.records import FrozenMapping, Kernel, Record, Refusal
from dispatch.routes import OLDEST_TRITON, ROUTES
from dispatch.system import System
from dispatch.tiers import TierUnavailable

Task = TypeVar("Task", Problem, System)


class Plan(NamedTuple):
    record: Record
    run: Runner


def select(problem: Task, device: Capabilities, make: Callable[[str, Task, Capabilities], Plan]) -> Plan:
    """The plan of the first route that can run."""
    refusals: list[Refusal] = []
    retry_at = math.inf
    for tier, route in ROUTES.items():
        if problem.tier not in (None, tier):
            continue
        cause, warning = None, None
        if (unmet := route.first_unmet(problem, device)) is None:
            if tier != "torch":
                check_limits(problem)
            try:
                record, run = make(tier, problem, device)
                return Plan(replace(record, refusals=tuple(refusals)), provisional(run, retry_at))
            except TierFailure as failure:
                cause, unmet = failure.__cause__, (failure.reason, failure.remedy)
                warning = "the GPU tiers are" if failure.every_tier else f"the {tier} tier is"
                retry_at = min(retry_at, failure.retry_at)
        elif tier == "triton" and device.backend in ("cuda", "hip") and device.triton < OLDEST_TRITON:
            warning = "the triton tier is"
        reason, remedy = unmet
        if problem.tier is not None:
            message = f"the {tier} tier cannot run this call: {reason}. {remedy}, or do not pin the tier."
            raise TierUnavailable(message) from cause
        if warning is not None:
            warn_once(f"{warning} passed over for a slower one: {reason}. {remedy}.")
        refusals.append(Refusal(tier, reason))
    raise AssertionError("the torch route has no requirements")


@dataclass
class Provisional:
    """A slower tier's runner. It has its own time, as another thread may clear the caches before its plan is in one."""

    run: Runner
    retry_at: float

    def __call__(self, *tensors: Any) -> Results:
        retry_if_due(self)
        return self.run(*tensors)


def provisional(run: Runner, retry_at: float) -> Runner:
    """If a faster tier failed for a cause that may pass, the slower one's plan must not stay cached for good."""
    return run if retry_at == math.inf else Provisional(run, retry_at)


def retry_time(run: Runner) -> float:
    return run.retry_at if isinstance(run, Provisional) else math.inf


def retry_if_due(run: Runner) -> None:
    """Has the next calls choose their tiers again. Their new plans compile only what failed before."""
    if is_due(retry_time(run)):
        from dispatch import drop_in, plans, solve_plans  # which import this module

        for module in (plans, solve_plans, drop_in):
            module.plan_for.cache_clear()


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(f"gluon-cholesky: {message}", RuntimeWarning, stacklevel=2)


def compiled_plan(record: Record, program: Program, device: Capabilities, config: object) -> Plan:
    """Completes the record with the program's kernels."""
    check_grids(record.op, program, device)
    check_products(program.launches, record.device, device)
    make_runner = runners.interpreted_runner if device.interpreted else runners.native_runner
    run = make_runner(program, record.device, device)
    functions = dict.fromkeys(kernel.fn for kernel, _, _ in program.launches)
    kernels = tuple(Kernel(each.__name__, each.__module__.partition("_kernels")[0]) for each in functions)
    numbers = vars(config) if len(program.launches) > 1 else {}  # a single launch has nothing to tune
    return Plan(replace(record, kernels=kernels, config=FrozenMapping(**numbers)), run)
