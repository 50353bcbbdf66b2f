"""Choose the first tier that is legal and whose kernels work. Falling back happens here, never after a launch."""

import functools
import math
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import torch

from dispatch.call import Call, Capabilities, Plan, Results, Runner, Setup
from dispatch.planning.checks import check_limits
from dispatch.planning.folding import without_repeats
from dispatch.planning.plans import make_plan
from dispatch.records import Refusal
from dispatch.runtime import capabilities
from dispatch.runtime.attempts import Compiling, TierFailure, is_due
from dispatch.tiers import TierUnavailable

OLDEST_TRITON = (3, 6)
IF_COMPILED = "if compiled"  # in place of a pinned tier: the first that can run, but without waiting for the compiler
PLAN_CACHES: list[Any] = []
FAMILY_CACHES: list[Any] = []
ASSUMED: list[Setup] = []  # the last one takes the place of every device's own, in all threads. For tests

# A requirement returns nothing if it is met, and otherwise the reason and the remedy.
Unmet = tuple[str, str]
Requirement = Callable[[Call, Capabilities], Unmet | None]


def has_dtype(call: Call, device: Capabilities) -> Unmet | None:
    if call.matrix.is_complex() and not call.op.takes_complex:
        return f"it has no {call.matrix.dtype} kernels", "Convert the input to torch.float32 or torch.float64"
    return None


def importable(tier: str) -> Requirement:
    def kernels_import(call: Call, device: Capabilities) -> Unmet | None:
        remedy = "Install Triton {}.{} or newer".format(*OLDEST_TRITON)
        if device.triton and device.triton < OLDEST_TRITON:
            return "Triton {}.{} is too old".format(*device.triton), remedy
        if error := dict(device.import_errors).get(tier):
            return f"its kernels cannot be imported ({error})", remedy
        return None

    return kernels_import


def ampere_or_newer(call: Call, device: Capabilities) -> Unmet | None:
    if device.sm < 80:
        found = device.arch or device.backend
        return f"it needs an NVIDIA GPU of sm_80 or newer, not {found}", "Move A to such a GPU"
    return None


def not_interpreted(call: Call, device: Capabilities) -> Unmet | None:
    if device.interpreted:
        return "Triton's interpreter cannot run Gluon", "Unset TRITON_INTERPRET"
    return None


def gpu_or_interpreter(call: Call, device: Capabilities) -> Unmet | None:
    pinned_on_cpu = device.backend == "cpu" and device.interpreted and call.tier == "triton"
    if device.backend not in ("cuda", "hip") and not pinned_on_cpu:
        remedy = "Move A to a GPU; to step through the kernels on the CPU, start Python with TRITON_INTERPRET=1"
        return f"it needs a GPU, not {device.backend}", remedy
    return None


def interpreter_works(call: Call, device: Capabilities) -> Unmet | None:
    if device.interpreted and device.triton == (3, 6) and device.numpy >= (2, 4):
        return "Triton 3.6's interpreter fails under NumPy 2.4 and newer", "Install 'numpy<2.4' or a newer Triton"
    return None


def faster_than_torch(call: Call, device: Capabilities) -> Unmet | None:
    """The portable solve needs two launches for every 32 rows, which only many matrices of many columns repay."""
    if call.tier is not None or not call.op.substitutes or call.n <= 32:
        return None
    if math.prod(call.matrix.shape[:-2]) < 8 or (call.columns or 0) <= 8:
        return "it is slower than torch for so few matrices or columns", "Pin the tier to run it anyway"
    return None


def complex_is_faster(tier: str) -> Requirement:
    """As measured on an H100 and an H200."""

    def loses(call: Call) -> bool:
        if call.op.multiplies:
            return max(call.matrix.shape[-2:]) > 16
        matrices = without_repeats(call.matrix) if call.op.skips_repeats or call.op.joins_columns else call.matrix
        batch, n = max(1, math.prod(matrices.shape[:-2])), call.n
        columns = None if call.columns is None else call.columns * math.prod(call.batch()) // batch  # of each matrix
        if tier == "triton":
            return n > 32 or (n > 16 and (batch < 256 or (columns is not None and columns <= 2)))
        if call.matrix.dtype != torch.complex128:
            return False
        if call.op.factors:
            return batch == 1 and n > 32
        return call.op.substitutes and batch <= 8 and n > 1024 and 2 * (columns or 0) > n

    def faster(call: Call, device: Capabilities) -> Unmet | None:
        if call.tier is None and call.matrix.is_complex() and loses(call):
            return "it is slower than torch for complex matrices of this shape", "Pin the tier to run it anyway"
        return None

    return faster


# Fastest first.
ROUTES: dict[str, tuple[Requirement, ...]] = {
    "gluon": (ampere_or_newer, has_dtype, importable("gluon"), not_interpreted, complex_is_faster("gluon")),
    "triton": (
        gpu_or_interpreter, has_dtype, importable("triton"), interpreter_works, complex_is_faster("triton"),
        faster_than_torch,
    ),
    "torch": (),
}  # fmt: skip


def first_unmet(tier: str, call: Call, device: Capabilities) -> Unmet | None:
    return next(filter(None, (requirement(call, device) for requirement in ROUTES[tier])), None)


def setup_for(where: torch.device) -> Setup:
    return ASSUMED[-1] if ASSUMED else Setup(capabilities.of_device(where))


def select(call: Call, setup: Setup | None = None) -> Plan:
    """The plan of the first route that can run."""
    call.results()  # refuses bad arguments
    setup = setup or setup_for(call.matrix.device)
    if call.tier == IF_COMPILED:
        call, setup = call._replace(tier=None), setup._replace(waits=False)
    device = setup.device
    refusals: list[Refusal] = []
    jobs: tuple[Future[Any], ...] = ()
    retry_at, warned = math.inf, False
    for tier in ROUTES:
        if call.tier not in (None, tier):
            continue
        cause, warning = None, None
        if (unmet := first_unmet(tier, call, device)) is None and jobs and tier != "torch":
            unmet = "a faster tier's kernels are on their way", ""
        elif unmet is None:
            if tier != "torch":
                check_limits(call)
            try:
                record, run = make_plan(tier, call, setup)
                run = Provisional(run, retry_at, jobs) if jobs or retry_at < math.inf else run
                return Plan(replace(record, refusals=tuple(refusals)), run)
            except Compiling as compiling:
                unmet, jobs = (str(compiling), ""), compiling.jobs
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
        if warning is not None and (setup.waits or not warned):  # what stops the workers stops them for every tier
            warn_once(f"{warning} passed over for a slower one: {reason}. {remedy}.")
            warned = True
        refusals.append(Refusal(tier, reason))
    raise AssertionError("the torch route has no requirements")


@dataclass
class Provisional:
    """A slower tier's runner, which must not stay cached for good.

    A faster one failed for a cause that may pass, or its kernels are the `jobs` of `runtime.background`. It has its own
    time and jobs, since another thread may clear the caches before its plan is in one.
    """

    run: Runner
    retry_at: float
    jobs: tuple[Future[Any], ...] = ()

    def __call__(self, *tensors: Any) -> Results:
        retry_if_due(self)
        return self.run(*tensors)


def forget_plans() -> None:
    """Compiled kernels are kept elsewhere, and stay."""
    for cache in (*FAMILY_CACHES, *PLAN_CACHES):
        cache.cache_clear()


def is_deferred(run: object) -> bool:
    """Whether it stands in for kernels that were compiling."""
    return isinstance(run, Provisional) and bool(run.jobs)


def is_overtaken(run: object) -> bool:
    """Whether those are done."""
    return isinstance(run, Provisional) and bool(run.jobs) and all(job.done() for job in run.jobs)


def retry_time(run: Runner) -> float:
    return -math.inf if is_overtaken(run) else run.retry_at if isinstance(run, Provisional) else math.inf


def retry_if_due(run: Runner) -> None:
    """Has the next calls choose their tiers again. Their new plans compile only what failed before."""
    if is_overtaken(run):  # the families stay, so only the overtaken ones go through the planner again
        for cache in PLAN_CACHES:
            cache.cache_clear()
    elif isinstance(run, Provisional) and is_due(run.retry_at):
        forget_plans()


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(f"gluon-cholesky: {message}", RuntimeWarning, stacklevel=2)
