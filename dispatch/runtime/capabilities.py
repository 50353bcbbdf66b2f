"""What a device and the installed Triton can do, as plain data, so that selection can be asked about any GPU."""

import functools
import importlib.machinery
import importlib.util
import pkgutil
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy
import torch

from dispatch.runtime.attempts import one_line

# Our `triton_kernels` is a namespace package, so the regular one of the Triton project or of vLLM hides it from
# anywhere on the path. Python does not look at a package's parent once the package is in `sys.modules`. So ours goes
# there from its own folder, which imports no kernel, and the name `triton_kernels` stays free for the other.
PORTABLE, PARENT = "triton_kernels.cholesky", Path(__file__).parents[2] / "triton_kernels"
_spec = None if PORTABLE in sys.modules else importlib.machinery.PathFinder.find_spec(PORTABLE, [str(PARENT)])
if _spec is not None and _spec.loader is not None:
    sys.modules[PORTABLE] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[PORTABLE])


@dataclass(frozen=True)
class Capabilities:
    backend: str  # "cuda", "hip", or torch's name for any other device type
    arch: str = ""  # "sm_90", "gfx942"
    name: str = ""
    triton: tuple[int, ...] = ()  # major and minor; empty if Triton cannot be imported
    numpy: tuple[int, ...] = ()
    interpreted: bool = False  # TRITON_INTERPRET=1
    import_errors: tuple[tuple[str, str], ...] = ()  # tier, and why its kernels cannot be imported
    multiprocessors: int = 132  # SMs. A device that is not there is taken to have an H100's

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

    @property
    def wastes_tensor_memory(self) -> bool:
        """Whether Triton gives each of a chain of `tl.dot`s an accumulator of its own for tcgen05, and copies between
        them through registers. Tiles of 128 then spill. If the chain starts from the loop's last result, the
        loop also loses its prefetching, and may need more tensor memory than there is.
        """
        return self.sm // 10 in (10, 11) and self.triton < (3, 9)

    def has_warpgroup_mma(self, dtype: torch.dtype) -> bool:
        """Newer GPUs dropped it, and compiling it for one of them aborts the process. It has no float64."""
        return self.sm == 90 and dtype == torch.float32


CDNA = ("gfx90a", "gfx942", "gfx950")  # AMD's GPUs with matrix units for bf16 and float64
AMD_MATRIX_UNITS = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")  # for fp16, by how the names start
FAST_FLOAT64 = (80, 90, 100)  # on the others float64 runs at 1/32 of float32's rate or less
NATIVE_FP8 = (89, 90, 120, 121)  # on sm_100, `mma_v2` widens fp8 to fp16 first
# The most shared memory that one program may have, in KiB. Triton checks it only when it loads a kernel on a GPU.
SHARED_MEMORY = {
    "sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_87": 163, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_103": 227,
    "sm_120": 99, "sm_121": 99, "gfx90a": 64, "gfx942": 64, "gfx950": 160,
}  # fmt: skip
# The class of each tier's primitives, whose module imports Triton. The Gluon tier launches portable kernels too.
PRIMITIVES = {"gluon": "dispatch.tiers.gluon:Gluon", "triton": "dispatch.tiers.portable:Portable"}
COMPLEX_PRIMITIVES = {"gluon": "dispatch.tiers.gluon_complex:GluonComplex", "triton": "dispatch.tiers.complex:Complex"}


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def describe(backend: str, arch: str = "", name: str = "") -> Capabilities:
    """The installed software, on a device that need not be present."""
    errors = {}
    for tier, primitives in PRIMITIVES.items():
        try:
            pkgutil.resolve_name(primitives)
            pkgutil.resolve_name(COMPLEX_PRIMITIVES[tier])
            importlib.import_module("dispatch.runtime.compiler")
        except Exception as error:  # a missing or incompatible Triton can raise anything; it becomes a refusal
            if isinstance(error, MemoryError):
                raise  # a refusal would last as long as the process
            errors[tier] = one_line(error)
    device = Capabilities(backend, arch, name, numpy=_release(numpy.__version__), import_errors=tuple(errors.items()))
    if "triton" in errors:
        return device
    import triton

    return replace(device, triton=_release(triton.__version__), interpreted=triton.knobs.runtime.interpret)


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
    found = describe("cuda", f"sm_{properties.major}{properties.minor}", properties.name)
    return replace(found, multiprocessors=properties.multi_processor_count)
