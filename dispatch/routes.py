"""The table of routes, and which of them may take a problem. A pure function of the problem and the capabilities."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from dispatch.capabilities import Capabilities
from dispatch.launches import gluon_launches, triton_launches
from dispatch.problem import Problem
from dispatch.program import Launch
from dispatch.solvers import GluonSolver, PortableSolver
from dispatch.system import System

OLDEST_TRITON = (3, 6)

# A requirement returns nothing if it is met, and otherwise the reason and the remedy.
Unmet = tuple[str, str]
Requirement = Callable[[Problem | System, Capabilities], Unmet | None]


def dtype_in(*dtypes: torch.dtype) -> Requirement:
    def supported_dtype(problem: Problem | System, device: Capabilities) -> Unmet | None:
        if problem.dtype not in dtypes:
            return f"it has no {problem.dtype} kernels", f"Convert the input to {' or '.join(map(str, dtypes))}"
        return None

    return supported_dtype


def importable(tier: str) -> Requirement:
    def kernels_import(problem: Problem | System, device: Capabilities) -> Unmet | None:
        remedy = "Install Triton {}.{} or newer".format(*OLDEST_TRITON)
        if device.triton and device.triton < OLDEST_TRITON:
            return "Triton {}.{} is too old".format(*device.triton), remedy
        if error := dict(device.import_errors).get(tier):
            return f"its kernels cannot be imported ({error})", remedy
        return None

    return kernels_import


def ampere_or_newer(problem: Problem | System, device: Capabilities) -> Unmet | None:
    if device.sm < 80:
        found = device.arch or device.backend
        return f"it needs an NVIDIA GPU of sm_80 or newer, not {found}", "Move A to such a GPU"
    return None


def not_interpreted(problem: Problem | System, device: Capabilities) -> Unmet | None:
    if device.interpreted:
        return "Triton's interpreter cannot run Gluon", "Unset TRITON_INTERPRET"
    return None


def gpu_or_interpreter(problem: Problem | System, device: Capabilities) -> Unmet | None:
    pinned_on_cpu = device.backend == "cpu" and device.interpreted and problem.tier == "triton"
    if device.backend not in ("cuda", "hip") and not pinned_on_cpu:
        remedy = "Move A to a GPU; to step through the kernels on the CPU, start Python with TRITON_INTERPRET=1"
        return f"it needs a GPU, not {device.backend}", remedy
    return None


def interpreter_works(problem: Problem | System, device: Capabilities) -> Unmet | None:
    if device.interpreted and device.triton == (3, 6) and device.numpy >= (2, 4):
        return "Triton 3.6's interpreter fails under NumPy 2.4 and newer", "Install 'numpy<2.4' or a newer Triton"
    return None


def faster_than_torch(problem: Problem | System, device: Capabilities) -> Unmet | None:
    """The portable solve needs two launches for every 32 rows, which only many matrices of many columns repay."""
    if problem.tier is not None or isinstance(problem, Problem):
        return None
    substitutes = problem.B is not None and not problem.factors and problem.op not in ("product", "residual")
    if substitutes and problem.n > 32 and (problem.matrix.shape[:-2].numel() < 8 or problem.columns <= 8):
        return "it is slower than torch for so few matrices or columns", "Pin the tier to run it anyway"
    return None


@dataclass(frozen=True)
class Route:
    requirements: tuple[Requirement, ...]
    launches: Callable[..., Iterator[Launch]] | None  # of a factorization
    solver: type[PortableSolver] | None

    def first_unmet(self, problem: Problem | System, device: Capabilities) -> Unmet | None:
        return next(filter(None, (requirement(problem, device) for requirement in self.requirements)), None)


BOTH_REAL = dtype_in(torch.float32, torch.float64)

# Fastest first.
ROUTES = {
    "gluon": Route((ampere_or_newer, BOTH_REAL, importable("gluon"), not_interpreted), gluon_launches, GluonSolver),
    "triton": Route(
        (gpu_or_interpreter, BOTH_REAL, importable("triton"), interpreter_works, faster_than_torch),
        triton_launches,
        PortableSolver,
    ),
    "torch": Route((), None, None),
}
