"""The table of routes, and which of them may take a call. A pure function of the call and the capabilities."""

import math
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from dispatch.call import Call
from dispatch.runtime.capabilities import Capabilities

OLDEST_TRITON = (3, 6)

# A requirement returns nothing if it is met, and otherwise the reason and the remedy.
Unmet = tuple[str, str]
Requirement = Callable[[Call, Capabilities], Unmet | None]


def real_dtype(call: Call, device: Capabilities) -> Unmet | None:
    if call.matrix.dtype not in (torch.float32, torch.float64):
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


class Route(NamedTuple):
    requirements: tuple[Requirement, ...]
    primitives: str = ""  # the name of their class, whose module imports Triton

    def first_unmet(self, call: Call, device: Capabilities) -> Unmet | None:
        return next(filter(None, (requirement(call, device) for requirement in self.requirements)), None)


# Fastest first.
ROUTES = {
    "gluon": Route((ampere_or_newer, real_dtype, importable("gluon"), not_interpreted), "dispatch.tiers.gluon:Gluon"),
    "triton": Route(
        (gpu_or_interpreter, real_dtype, importable("triton"), interpreter_works, faster_than_torch),
        "dispatch.tiers.portable:Portable",
    ),
    "torch": Route(()),
}


def primitives_of(tier: str) -> Any:
    return pkgutil.resolve_name(ROUTES[tier].primitives)
