"""What docs/assumptions.md lists, checked against whichever Triton and torch are installed. No GPU is needed.

Triton's own loader and launcher, their C included, run on a CUDA driver that only reports what it is asked to launch.
That is compared with the parameters that each kernel's PTX declares.
"""

import contextlib
import ctypes
import ctypes.util
import json
import operator
import os
import re
import struct
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
from triton.backends.nvidia import driver as nvidia
from triton.runtime.jit import mangle_type

from dispatch.cli import survey
from dispatch.runtime import capabilities, compiler, runners
from dispatch.runtime.capabilities import Capabilities
from dispatch.runtime.program import RESERVED, View, is_descriptor, memory_map
from tests.support import ROOT, python

pytestmark = [pytest.mark.part("compiler"), pytest.mark.xdist_group("toolchain")]  # one process makes `seen`

STREAM = 77
UNKNOWN = (9, 9)
# Between them: fp8, descriptors, named and plain tuples, None, constexprs, views, reserved memory, a float, a negative
# integer, a cooperative launch, and both languages.
KERNELS = {
    "hopper_panel": "coarse", "hopper_update": "coarse", "ryuko_panel": "coarse",
    "vector_solve": "full", "tile_solve": "full", "dot_update": "full", "factor_column": "full",
    "packed_update": "full", "pivoted_columns": "full", "complex_panel": "full", "complex_vector_solve": "full",
    "hopper_sheet_product": "full",
}  # fmt: skip
WAITING = ["hopper_panel", "ryuko_panel", "vector_solve", "tile_solve", "complex_panel", "complex_vector_solve"]

DRIVER = """
#include <cuda.h>
#include <string.h>

void (*report)(unsigned long long *config, void **parameters);
static int allowed[64], loaded;  /* each function's limit on shared memory */

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    allowed[loaded] = 48 << 10;
    *function = (CUfunction)&allowed[loaded++];
    return 0;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value) {
    if (name != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
    *(int *)function = value;
    return 0;
}
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute name, CUfunction function) {
    *value = name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return 0;
}
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device) {
    *value = name == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 227 << 10 : 0;
    return 0;
}
CUresult cuTensorMapEncodeTiled(
    CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *base, const cuuint64_t *shape,
    const cuuint64_t *strides, const cuuint32_t *box, const cuuint32_t *steps, CUtensorMapInterleave interleave,
    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill
) {
    memcpy(map, &base, sizeof base);
    return 0;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters, void **extra) {
    unsigned long long attributes = 0;
    for (unsigned i = 0; i < c->numAttrs; i++) attributes |= 1ull << c->attrs[i].id;
    unsigned long long config[] = {
        c->gridDimX, c->gridDimY * c->gridDimZ, c->blockDimX, (size_t)c->hStream, (size_t)function,
        attributes == 1ull << CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        attributes == 1ull << CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
        c->sharedMemBytes, *(int *)function,
    };
    report(config, parameters);
    return 0;
}
"""
CONFIG = "programs", "other_axes", "threads", "stream", "function", "chained", "cooperative", "shared", "allowed"
Report = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_void_p))


def install_driver(folder):
    """Build and load the stand-in for libcuda. Whatever `DRIVER` leaves out succeeds and does nothing."""
    include, library = Path(nvidia.include_dirs[0]), folder / "libcuda.so.1"
    names = set(re.findall(r"\bcu[A-Z]\w+", (include / "cuda.h").read_text()))
    (folder / "rest.c").write_text("".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in names))
    (folder / "driver.c").write_text(DRIVER)
    options = "-shared", "-fPIC", f"-I{include}", f"-Wl,-soname,{library.name}", "-o", library
    subprocess.run([os.environ.get("CC", "cc"), "driver.c", "rest.c", *options], cwd=folder, check=True)
    loaded = ctypes.CDLL(str(library))
    triton.knobs.nvidia.libcuda_path = str(folder)
    torch.cuda.device, torch.cuda.get_device_capability = contextlib.nullcontext, lambda device: (9, 0)
    torch.cuda.current_device = torch._C._cuda_getDevice = lambda: 0
    torch._C._cuda_getCurrentRawStream = lambda index: STREAM
    triton.runtime.driver.set_active(nvidia.CudaDriver())
    return loaded


def parameter_sizes(ptx):
    declared = re.findall(r"\.param ([^,\n]+)", ptx[ptx.index(".entry") :].partition(")")[0])
    return [8 if "[128]" in each else int(re.search(r"\.[busf](\d+)", each)[1]) // 8 for each in declared]


def planned_values(value, kind, address):
    """What the kernel must receive for one argument. Our driver's tensor map starts with its base address."""
    if isinstance(kind, tuple):
        return [each for pair in zip(value, kind, strict=True) for each in planned_values(*pair, address)]
    if is_descriptor(value):
        return [address(value.base), *value.shape, *value.strides]
    if kind in ("fp64", "i32"):
        return [int.from_bytes(struct.pack("<d" if kind == "fp64" else "<i", value), "little")]
    return [] if kind == "constexpr" else [address(value) if isinstance(value, View) else value]


def observe(program, device, library):
    """Run a program of one launch through `native_runner`, on CPU memory."""
    ((kernel, programs, arguments),) = program.launches
    (compiled,) = compiler.load(program.launches, torch.device("cpu", 0), device)
    sizes, seen, tensors = parameter_sizes(compiled.asm["ptx"]), {"hooked": False}, []
    inputs = tuple(torch.empty(view.shape, dtype=view.dtype) for view in program.inputs)

    @Report
    def report(config, parameters):
        seen.update(zip(CONFIG, config[: len(CONFIG)], strict=True))
        seen["values"] = [int.from_bytes(ctypes.string_at(parameters[i], n), "little") for i, n in enumerate(sizes)]

    def allocate(shape, strides, dtype):
        tensors.append(torch.empty_strided(shape, strides, dtype=dtype))
        return tensors[-1]

    def address(view):
        index, origin = memory_map(program)[0][view.memory]
        return (*tensors, *inputs)[index].data_ptr() + origin + view.data_ptr()

    ctypes.c_void_p.in_dll(library, "report").value = ctypes.cast(report, ctypes.c_void_p).value
    triton.knobs.runtime.launch_enter_hook = lambda metadata: seen.update(hooked=True)
    with mock.patch.object(runners, "gpu_allocator", lambda: allocate):
        run = runners.native_runner(program, torch.device("cpu", 0), device)
    run(inputs)

    kinds = compiler.variant_of(program.launches[0]).types
    values = planned_values(tuple(arguments[name] for name in kernel.arg_names), kinds, address)
    planned = dict(programs=programs, other_axes=1, threads=32 * compiled.metadata.num_warps, stream=STREAM)
    planned |= dict(function=compiled.function, chained=arguments.get("PDL", False))
    planned["cooperative"] = arguments.get("launch_cooperative_grid", False)
    planned["values"] = [*values, 0, 0]  # Triton adds two pointers to scratch of its own
    memory = dict(needed=compiled.metadata.shared, reserved=arguments.get(RESERVED, 0))
    return dict(launched=seen, planned=planned, ptx=compiled.asm["ptx"]) | memory


def observe_all(folder):
    """Patches torch and Triton for good, so it needs a process of its own."""
    library, device, found = install_driver(Path(folder)), capabilities.of_arch("sm_90"), {}
    for sample in survey.one_of_each(torch.device("meta"), device):  # whose kernels test_compilation compiles too
        program, (_, precision) = survey.program_of(sample, device), sample.call.op.labels(*sample.call.options)
        for launch in program.launches:
            name = launch[0].__name__
            if name not in found and KERNELS.get(name) == precision:
                if name == "vector_solve":  # no sample has a stride of 64 bits
                    launch[2]["b"] = (2**33 + 1, *launch[2]["b"][1:])
                if name == "complex_panel":  # nor a conjugated view
                    launch[2]["sign"] = -1
                if name == "pivoted_columns":  # nor a tolerance that float32 would round
                    launch[2]["tol"] = 0.1
                alone, unknown = program._replace(launches=[launch]), replace(device, triton=UNKNOWN)
                found[name] = {
                    "installed": observe(alone, device, library),
                    "unknown": observe(alone, unknown, library),
                }
    Path(folder, "seen.json").write_text(json.dumps(found))


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    if torch.cuda.is_available() or ctypes.util.find_library("cuda"):
        pytest.skip("a real CUDA driver would be loaded in place of the stand-in")
    folder = tmp_path_factory.mktemp("driver")
    result = python("-c", f"from tests.runtime.test_toolchain import observe_all; observe_all({str(folder)!r})")
    assert result.returncode == 0, result.stderr
    return json.loads((folder / "seen.json").read_text())


@pytest.mark.parametrize("release", ["installed", "unknown"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_the_driver_gets_what_was_planned(seen, kernel, release):
    launched, planned = seen[kernel][release]["launched"], seen[kernel][release]["planned"]
    assert {name: launched[name] for name in planned} == planned


def test_the_kernel_with_a_grid_barrier_is_launched_cooperatively(seen):
    assert all(each["launched"]["cooperative"] for each in seen["pivoted_columns"].values())


@pytest.mark.parametrize("kernel", KERNELS)
def test_only_a_known_release_is_launched_directly(seen, kernel):
    """Triton's hooks run in the ordinary launch alone."""
    known = capabilities.of_arch("sm_90").triton in compiler.LAUNCHER_KNOWN
    assert [seen[kernel][release]["launched"]["hooked"] for release in ("installed", "unknown")] == [not known, True]


@pytest.mark.parametrize("release", ["installed", "unknown"])
@pytest.mark.parametrize("kernel", ["hopper_panel", "ryuko_panel"])
def test_reserved_shared_memory_is_within_what_the_loader_allowed(seen, kernel, release):
    launched, needed, reserved = (seen[kernel][release][name] for name in ("launched", "needed", "reserved"))
    assert needed < reserved <= launched["allowed"]
    assert launched["shared"] == (needed if launched["hooked"] else reserved)


LAUNCHER = dict(launch=None, launch_cooperative_grid=0, launch_pdl=0, global_scratch_size=0, profile_scratch_size=0)


def start(launcher, packed_metadata):
    """Launch a kernel of a Triton that calls itself 3.6."""
    compiled = mock.MagicMock(run=launcher, packed_metadata=packed_metadata)
    function, header = compiler.starter(compiled, (None, 5, {}), Capabilities("cuda", "sm_90", triton=(3, 6)))
    function(*(STREAM if each is compiler.STREAM else each for each in header), "argument")
    return compiled


@pytest.mark.parametrize(
    "lacking, packed_metadata",
    [*((name, (4, 1, 0)) for name in LAUNCHER), (None, (4, 1, 0, 1, 1, 1)), (None, None)],
)
def test_a_known_release_that_differs_gets_the_ordinary_launch(lacking, packed_metadata):
    launcher = SimpleNamespace(**{name: value for name, value in LAUNCHER.items() if name != lacking})
    ordinary = start(launcher, packed_metadata).__getitem__
    assert ordinary.mock_calls == [mock.call((5, 1, 1)), mock.call()("argument", stream=STREAM)]


def test_the_launcher_of_3_7_is_not_bypassed_whatever_its_release_is_called():
    launcher = mock.Mock(**LAUNCHER, kernel_signature=b"")
    start(launcher, (4, 1, 0))
    launcher.assert_called_once()


@pytest.mark.parametrize("dtype, name", [(torch.float8_e4m3fn, "*fp8e4nv"), (torch.uint32, "*u32")], ids=str)
def test_triton_takes_a_view_for_a_pointer(dtype, name):
    assert mangle_type(View.empty([1], dtype, torch.device("meta"))) == name


def instructions(seen, kernel):
    """Each as the set of its name's parts, whose order differs between releases."""
    names = re.findall(r"^\s*(?:@\S+\s+)?([a-z][\w.:]*)[\s;]", seen[kernel]["installed"]["ptx"], re.MULTILINE)
    return [set(name.split(".")) for name in names]


@pytest.mark.parametrize(
    "kernel", [*WAITING, "hopper_update", "hopper_sheet_product", "factor_column", "packed_update"]
)
def test_a_chained_kernel_waits_before_it_touches_global_memory(seen, kernel):
    touching = (each for each in instructions(seen, kernel) if each & {"global", "griddepcontrol"})
    assert next(each for each in touching if "cvta" not in each) == {"griddepcontrol", "wait"}


@pytest.mark.parametrize("kernel", ["hopper_update", "hopper_sheet_product"])
def test_a_proxy_fence_stands_between_the_wait_and_the_first_tma_copy(seen, kernel):
    """The copy engine reads what the previous launch wrote with ordinary stores."""
    kinds = {
        "wait": {"griddepcontrol", "wait"},
        "fence": {"fence", "proxy", "async", "global"},
        "copy": {"cp", "tensor"},
    }
    order = [name for each in instructions(seen, kernel) for name, kind in kinds.items() if kind <= each]
    assert order[:3] == ["wait", "fence", "copy"]


@pytest.mark.parametrize("kernel", [*WAITING, "pivoted_columns"])
def test_programs_talk_through_strong_operations_of_the_whole_gpu(seen, kernel):
    accesses = [each for each in instructions(seen, kernel) if "global" in each]
    counters, mail = [{"atom", "release"}, {"ld", "acquire"}], [{"st", "relaxed"}, {"ld", "volatile"}]
    others = dict(ryuko_panel=counters + mail, vector_solve=mail, complex_vector_solve=mail)
    needed = (others | dict(pivoted_columns=[{"atom", "acq_rel"}, {"acquire"}])).get(kernel, counters)
    assert all(any(kind <= each for each in accesses) for kind in needed)
    assert all("gpu" in each for each in accesses if each & {"atom", "red", "acquire", "release", "relaxed"})
    assert not any("nc" in each for each in accesses)  # such loads are outside the memory model


@pytest.mark.parametrize("kernel", ["ryuko_panel", "tile_solve", "complex_panel", "pivoted_columns"])
def test_a_barrier_stands_between_all_lanes_stores_and_one_lanes_release(seen, kernel):
    releases = {"release", "acq_rel"}
    ordered = [each for each in instructions(seen, kernel) if each & {"bar", *releases} or {"st", "global"} <= each]
    before = [ordered[i - 1] for i, each in enumerate(ordered) if each & releases]
    assert before
    assert all("bar" in each for each in before)


@pytest.mark.parametrize("kernel", ["ryuko_panel", "vector_solve", "complex_vector_solve"])
def test_mail_is_read_in_words_of_the_size_written(seen, kernel):
    """The memory model promises nothing if accesses of different sizes race."""
    racing = [each for each in instructions(seen, kernel) if each & {"ld", "st"} and each & {"volatile", "relaxed"}]
    assert {part[1:] for each in racing for part in each if re.fullmatch(r"[bus]\d+", part)} == {"32"}


@pytest.mark.parametrize("kernel", ["hopper_panel", "hopper_update", "hopper_sheet_product"])
def test_the_compiler_puts_a_barrier_before_one_lane_arrives_for_all(seen, kernel):
    ordered = [each for each in instructions(seen, kernel) if each & {"bar", "barrier", "mbarrier", "wgmma"}]
    arrivals = [i for i, each in enumerate(ordered) if {"mbarrier", "arrive"} <= each and "expect_tx" not in each]
    assert arrivals
    assert all(ordered[i - 1] & {"bar", "barrier"} for i in arrivals)


def test_the_private_names_of_torch_exist():
    """Those for CUDA are missing from a CPU build, whose type stubs still declare them."""
    source = "".join(path.read_text() for path in (ROOT / "dispatch").rglob("*.py"))
    names = {*re.findall(r"\btorch\.(_C\.[\w.]*\w)", source)}
    names |= {f"autograd.{name}" for name in re.findall(r"\bforward_ad\._\w+", source)}
    names |= {"_C._is_alias_of", "_C._dynamo.guards._empty_strided_cuda", "Tensor._is_zerotensor"}
    names |= {"library.Library._destroy", "library.Library._register_effectful_op"}
    stubs = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
    for name in names:
        if name.startswith("_C._cuda_") and not torch.backends.cuda.is_built():
            assert f"def {name.removeprefix('_C.')}(" in stubs
        else:
            operator.attrgetter(name)(torch)


def test_a_storage_is_named_alike_by_all_its_views_and_no_others():
    one, other = (View.empty((4, 4), torch.float32, torch.device("meta")) for _ in range(2))
    assert one[1:].mT.memory == one.memory != other.memory
