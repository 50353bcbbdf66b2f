"""What a device and the installed Triton can do, as plain data, so that selection can be asked about any GPU."""

import functools
import importlib
import re
from dataclasses import dataclass

import numpy
import torch

from dispatch.runtime.causes import one_line
from dispatch.runtime.portable_package import register_portable_package

register_portable_package()


@dataclass(frozen=True)
class Capabilities:
    backend: str  # "cuda", "hip", or torch's name for any other device type
    arch: str = ""  # "sm_90", "gfx942"
    name: str = ""
    triton: tuple[int, ...] = ()  # major and minor; empty if Triton cannot be imported
    numpy: tuple[int, ...] = ()
    interpreted: bool = False  # TRITON_INTERPRET=1
    import_errors: tuple[tuple[str, str], ...] = ()  # tier, and why its kernels cannot be imported

    @property
    def sm(self) -> int:
        """90 for sm_90, and 0 for a device that is not an NVIDIA GPU."""
        return int(self.arch.removeprefix("sm_")) if self.backend == "cuda" else 0

    @property
    def warp_size(self) -> int:
        return 64 if self.arch.startswith("gfx9") else 32

    @property
    def lacks_tensor_cores(self) -> bool:
        """Whether it is a GPU on which Triton multiplies fp16 with ordinary instructions, as it does on a T4."""
        if self.backend == "hip":
            return not self.arch.startswith(AMD_MATRIX_UNITS)
        return self.backend == "cuda" and self.sm < 80

    @property
    def has_dependent_launch(self) -> bool:
        """Whether a kernel may start before the one ahead of it has ended: PDL."""
        return self.sm >= 90

    def has_warpgroup_mma(self, dtype: torch.dtype) -> bool:
        """Newer GPUs dropped it, and compiling it for one of them aborts the process. It has no float64."""
        return self.sm == 90 and dtype == torch.float32


CDNA = ("gfx90a", "gfx942", "gfx950")  # AMD's GPUs with matrix units for bf16 and float64
AMD_MATRIX_UNITS = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")  # for fp16, by how the names start
FAST_FLOAT64 = (80, 90, 100)  # on the others float64 runs at 1/32 of float32's rate or less
NATIVE_FP8 = (89, 90, 120, 121)  # on sm_100, `mma_v2` widens fp8 to fp16 first
KERNEL_MODULES = {
    "gluon": ("dispatch.tiers.gluon", "dispatch.runtime.compiler"),  # which launches portable kernels too
    "triton": ("dispatch.tiers.portable", "dispatch.runtime.compiler"),
}


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def describe(backend: str, arch: str = "", name: str = "") -> Capabilities:
    """The installed software, on a device that need not be present."""
    errors = {}
    for tier, modules in KERNEL_MODULES.items():
        try:
            for module in modules:
                importlib.import_module(module)
        except Exception as error:  # a missing or incompatible Triton can raise anything; it becomes a refusal
            if isinstance(error, MemoryError):
                raise  # a refusal would last as long as the process
            errors[tier] = one_line(error)
    version: tuple[int, ...] = ()
    interpreted = False
    if "triton" not in errors:
        import triton

        version, interpreted = _release(triton.__version__), triton.knobs.runtime.interpret
    return Capabilities(backend, arch, name, version, _release(numpy.__version__), interpreted, tuple(errors.items()))


def of_arch(arch: str) -> Capabilities:
    if not re.fullmatch(r"sm_\d{2,3}|gfx[0-9a-f]{3,4}", arch):
        raise ValueError(f"unknown architecture {arch!r}. Name one like sm_90, sm_100 or gfx942.")
    return describe("cuda" if arch.startswith("sm_") else "hip", arch)


@functools.cache
def of_device(device: torch.device) -> Capabilities:
    if device.type != "cuda":
        return describe(device.type)
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return describe("hip", properties.gcnArchName.split(":")[0], properties.name)
    return describe("cuda", f"sm_{properties.major}{properties.minor}", properties.name)
