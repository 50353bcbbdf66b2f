"""Choose the first tier that is legal and whose kernels work. Falling back happens here, never after a launch."""

import functools
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from dispatch.call import Call
from dispatch.planning.families import forget_plans
from dispatch.planning.limits import check_limits
from dispatch.planning.plans import Plan, make_plan
from dispatch.planning.routes import OLDEST_TRITON, ROUTES
from dispatch.records import Refusal
from dispatch.runtime import capabilities
from dispatch.runtime.attempts import TierFailure, is_due
from dispatch.runtime.program import Results, Runner
from dispatch.tiers import TierUnavailable
from dispatch.tiers.configs import Setup

_assumed: list[Setup] = []  # for the whole process, since autograd has threads of its own


def setup_for(where: torch.device) -> Setup:
    return _assumed[-1] if _assumed else Setup(capabilities.of_device(where))


@contextmanager
def assuming(setup: Setup) -> Iterator[None]:
    """Plans every call inside the block for this device and these configs. For tests and experiments."""
    _assumed.append(setup)
    forget_plans()
    try:
        yield
    finally:
        _assumed.pop()
        forget_plans()


def select(call: Call, setup: Setup | None = None) -> Plan:
    """The plan of the first route that can run."""
    call.results()  # refuses bad arguments
    setup = setup or setup_for(call.matrix.device)
    device = setup.device
    refusals: list[Refusal] = []
    retry_at = math.inf
    for tier, route in ROUTES.items():
        if call.tier not in (None, tier):
            continue
        cause, warning = None, None
        if (unmet := route.first_unmet(call, device)) is None:
            if tier != "torch":
                check_limits(call)
            try:
                record, run = make_plan(tier, call, setup)
                run = run if retry_at == math.inf else Provisional(run, retry_at)
                return Plan(replace(record, refusals=tuple(refusals)), run)
            except TierFailure as failure:
                cause, unmet = failure.__cause__, (failure.reason, failure.remedy)
                warning = "the GPU tiers are" if failure.every_tier else f"the {tier} tier is"
                retry_at = min(retry_at, failure.retry_at)
        elif tier == "triton" and device.backend in ("cuda", "hip") and device.triton < OLDEST_TRITON:
            warning = "the triton tier is"
        reason, remedy = unmet
        if call.tier is not None:
            message = f"the {tier} tier cannot run this call: {reason}. {remedy}, or do not pin the tier."
            raise TierUnavailable(message) from cause
        if warning is not None:
            warn_once(f"{warning} passed over for a slower one: {reason}. {remedy}.")
        refusals.append(Refusal(tier, reason))
    raise AssertionError("the torch route has no requirements")


@dataclass
class Provisional:
    """A slower tier's runner, which must not stay cached for good, as a faster one failed for a cause that may pass.

    It has its own time, since another thread may clear the caches before its plan is in one.
    """

    run: Runner
    retry_at: float

    def __call__(self, *tensors: Any) -> Results:
        retry_if_due(self)
        return self.run(*tensors)


def retry_time(run: Runner) -> float:
    return run.retry_at if isinstance(run, Provisional) else math.inf


def retry_if_due(run: Runner) -> None:
    """Has the next calls choose their tiers again. Their new plans compile only what failed before."""
    if is_due(retry_time(run)):
        forget_plans()


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(f"gluon-cholesky: {message}", RuntimeWarning, stacklevel=2)
