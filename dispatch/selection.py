"""Choose the first tier that is legal and whose kernels compile. Falling back happens here, never after a launch."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch

from dispatch import runners
from dispatch.capabilities import Capabilities, one_line
from dispatch.limits import check_limits
from dispatch.problem import Problem
from dispatch.program import Program, Runner
from dispatch.records import FrozenMapping, Kernel, Record, Refusal
from dispatch.routes import OLDEST_TRITON, ROUTES
from dispatch.system import System
from dispatch.tiers import TierUnavailable

Task = TypeVar("Task", Problem, System)


class Plan(NamedTuple):
    record: Record
    run: Runner


class CompileFailure(Exception):
    """A route is legal, but one of its kernels did not compile or load."""


def select(problem: Task, device: Capabilities, make: Callable[[str, Task, Capabilities], Plan]) -> Plan:
    """The plan of the first route that can run."""
    refusals: list[Refusal] = []
    for tier, route in ROUTES.items():
        if problem.tier not in (None, tier):
            continue
        cause = None
        if (unmet := route.first_unmet(problem, device)) is None:
            if tier != "torch":
                check_limits(problem)
            try:
                record, run = make(tier, problem, device)
                return Plan(replace(record, refusals=tuple(refusals)), run)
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


def compiled_plan(record: Record, program: Program, device: Capabilities, config: object) -> Plan:
    """Completes the record with the program's kernels."""
    make_runner = runners.interpreted_runner if device.interpreted else runners.native_runner
    try:
        run = make_runner(program, record.device, device)
    except Exception as error:  # Triton raises many types, from its parser to the C compiler
        if "out of memory" in str(error):  # will pass, so it must not cost this shape its tier
            raise torch.OutOfMemoryError(f"cannot load a kernel: {error}. Free some GPU memory.") from error
        raise CompileFailure(f"a kernel failed to compile ({one_line(error)})") from error
    functions = dict.fromkeys(kernel.fn for kernel, _, _ in program.launches)
    kernels = tuple(Kernel(each.__name__, each.__module__.partition("_kernels")[0]) for each in functions)
    numbers = vars(config) if len(program.launches) > 1 else {}  # a single launch has nothing to tune
    return Plan(replace(record, kernels=kernels, config=FrozenMapping(**numbers)), run)
