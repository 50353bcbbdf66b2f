"""Compile a launch for any GPU, present or not.

Compiling apart from launching lets a failure choose another tier before anything has run, and lets a warm call
skip Triton's search for the right variant, which takes longer than the smallest kernels do.

Whatever Triton's own calls raise becomes a `TierFailure`. An error anywhere else is our bug, and reaches the caller.
"""

import ast
import contextlib
import logging
import math
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, SupportsIndex

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.jit import JITCallable, mangle_type

from dispatch.runtime import toolchain
from dispatch.runtime.attempts import Once, TierFailure, failure_from, in_thread
from dispatch.runtime.capabilities import Capabilities
from dispatch.runtime.program import ALIGNMENT, RESERVED, Launch, View, is_descriptor

LAUNCHER_KNOWN = ((3, 6), (3, 7), (3, 8), (3, 9))  # releases whose `CompiledKernel.run` takes what we pass it
STREAM = object()  # stands for the current stream among a launch's arguments
PATIENCE = 2.0  # seconds of compiling after which the user is told why the call is slow
SEE_THE_PROBE = "Run `python -m dispatch` to see which kernels fail"

# How a tensor-core instruction starts in PTX, or in AMD's assembly.
MATRIX_INSTRUCTIONS = {
    "mma.sync": "mma.sync.", "wgmma": "wgmma.mma_async.", "tcgen05": "tcgen05.mma.",
    "mfma": "v_mfma_", "wmma": "v_wmma_",
}  # fmt: skip

Path = tuple[int, ...]  # a parameter's position, then positions inside tuples
Starter = tuple[Callable[..., None], tuple[Any, ...]]


class Variant(NamedTuple):
    """All that the compiler is told. Launches with equal variants share their machine code."""

    kernel: Any
    types: tuple[Any, ...]
    constants: tuple[tuple[Path, Any], ...]
    aligned: tuple[Path, ...]
    options: tuple[tuple[str, Any], ...]


Key = tuple[Variant, torch.device]  # a kernel that has been loaded belongs to one GPU


@contextlib.contextmanager
def asking_triton() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Triton raises many types, from its parser to ptxas
        raise failure_from(error, "a kernel failed to compile", SEE_THE_PROBE) from error


def hash_callees_first(function: JITCallable) -> None:
    """Before Triton 3.8 a function's key in the disk cache depends on which of its callees already have theirs.

    Without this, a process that met the kernels in another order than `--warm` did would compile them again.
    """
    if function.hash is None:
        names = (node.id for node in ast.walk(function.parse()) if isinstance(node, ast.Name))
        for callee in map(function.__globals__.get, names):
            if isinstance(callee, JITCallable) and callee is not function:
                hash_callees_first(callee)
    hash(function)


def constant(value: Any) -> Any:
    """A traced size that is compiled into a kernel holds for its whole family."""
    return int(value) if isinstance(value, SupportsIndex) and not isinstance(value, int) else value


def variant_of(launch: Launch) -> Variant:
    """Specialise as Triton does, on 1 and on multiples of 16, but make fewer variants of tuples, which hold strides.

    `do_not_specialize` reaches into a tuple, and its members count as multiples only if all but the 1s are.
    """
    kernel, _, arguments = launch
    with asking_triton():
        hash_callees_first(kernel)
    constants: list[tuple[Path, Any]] = []
    aligned: list[Path] = []

    def type_of(value: Any, path: Path, specialise: bool, may_align: bool = True) -> Any:
        if isinstance(value, tuple):
            together = specialise and all(item == 1 or item % ALIGNMENT == 0 for item in value)
            types = [type_of(item, (*path, index), specialise, together) for index, item in enumerate(value)]
            return getattr(value, "_make", tuple)(types)
        if isinstance(value, View) or is_descriptor(value):
            if isinstance(value, View) and specialise and value.data_ptr() % ALIGNMENT == 0:
                aligned.append(path)
            with asking_triton():
                return mangle_type(value)
        if isinstance(value, float):  # the kernel must say `tl.float64`, or an ordinary launch would round it
            return "fp64"
        if value is None or isinstance(value, tl.constexpr) or (specialise and value == 1):
            constants.append((path, constant(getattr(value, "value", value))))
            return "constexpr"
        if specialise and may_align and value % ALIGNMENT == 0:
            aligned.append(path)
        return "i32" if value < 2**31 else "i64"

    def parameter_type(parameter: Any) -> Any:
        value = tl.constexpr(arguments[parameter.name]) if parameter.is_constexpr else arguments[parameter.name]
        return type_of(value, (parameter.num,), not parameter.do_not_specialize)

    types = tuple(map(parameter_type, kernel.params))
    options = {name: constant(value) for name, value in arguments.items() if name not in (*kernel.arg_names, RESERVED)}
    return Variant(kernel, types, tuple(constants), tuple(aligned), tuple(options.items()))


def source_of(variant: Variant) -> ASTSource:
    signature = dict(zip(variant.kernel.arg_names, variant.types, strict=True))
    attributes = {path: [["tt.divisibility", ALIGNMENT]] for path in variant.aligned}
    with asking_triton():
        source_type = ASTSource
        if variant.kernel.is_gluon():
            from triton.experimental.gluon._runtime import GluonASTSource

            source_type = GluonASTSource
        return source_type(variant.kernel, signature, dict(variant.constants), attributes)


def compile_variant(variant: Variant, device: Capabilities, source: ASTSource | None = None) -> CompiledKernel:
    # Fusion is part of the kernels' accuracy, and Triton has announced that it will default to off.
    options, source = dict(variant.options, enable_fp_fusion=True), source or source_of(variant)
    with asking_triton():
        return triton.compile(source, GPUTarget(device.backend, device.sm or device.arch, device.warp_size), options)


class NotOnDisk(Exception):
    pass


def from_disk(variant: Variant, device: Capabilities) -> CompiledKernel | None:
    """Triton cannot be asked only to look in its cache. But if it finds nothing, its next step is `make_ir`."""

    def stop(*_: Any, **__: Any) -> None:
        raise NotOnDisk

    source = source_of(variant)
    source.make_ir = stop
    try:
        return compile_variant(variant, device, source)
    except TierFailure as failure:
        if isinstance(failure.__cause__, NotOnDisk):
            return None
        raise


_compiled: Once[CompiledKernel] = Once()  # both by `Key`
_loaded: Once[CompiledKernel] = Once()
# Triton 3.6 builds a launcher in C for each kernel. With no compiler for that, compiling more kernels wastes time.
_no_c_compiler: TierFailure | None = None


def is_loaded(key: Key) -> bool:
    return key in _loaded.results


def adopt(key: Key, kernel: CompiledKernel) -> None:
    """For `load` to use, in place of compiling."""
    _compiled.get(key, lambda: kernel)


def check_c_compiler() -> None:
    if _no_c_compiler is not None:
        raise replace(_no_c_compiler)
    toolchain.check_driver()


def load(launches: Sequence[Launch], device: torch.device, capabilities: Capabilities) -> list[CompiledKernel]:
    """Each launch's kernel, ready to run on a GPU of this machine. Those that are new compile in parallel."""
    keys = [(variant_of(launch), device) for launch in launches]
    new = [key for key in dict.fromkeys(keys) if not is_loaded(key)]
    if jobs := {key: partial(compile_variant, key[0], capabilities) for key in new if key not in _compiled.results}:
        check_c_compiler()
        toolchain.check_architecture(capabilities)
        futures = [in_thread(partial(_compiled.get, key, job)) for key, job in jobs.items()]
        if wait(futures, PATIENCE).not_done:
            logging.getLogger("dispatch").warning(
                "gluon-cholesky: compiling kernels, which Triton then keeps on disk. "
                "`python -m dispatch --warm` does this ahead of time."
            )
        for future in futures:
            future.result()
    for key in new:
        _loaded.get(key, partial(load_code, _compiled.results[key], device))
    return [_loaded.results[key] for key in keys]


def load_code(kernel: CompiledKernel, device: torch.device) -> CompiledKernel:
    with torch.cuda.device(device), loading():
        kernel[1, 1, 1]  # builds the launcher, loads the code and checks it against the GPU's limits
    return kernel


def build_launcher(kernel: CompiledKernel) -> None:
    """Leaves it in Triton's disk cache, where `load_code` will find it. Does not touch the GPU."""
    with loading():
        triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)


@contextlib.contextmanager
def loading() -> Iterator[None]:
    global _no_c_compiler
    try:
        yield
    except Exception as error:  # Triton raises many types, from the C compiler to the driver
        if "out of memory" in str(error):  # no tier could run without the GPU's memory
            raise torch.OutOfMemoryError(f"cannot load a kernel: {error}. Free some GPU memory.") from error
        if (failure := toolchain.c_compiler_failure(error)) and failure.retry_at == math.inf:
            _no_c_compiler = replace(failure)
        raise failure or failure_from(error, "a kernel failed to load", SEE_THE_PROBE) from error


def starter(compiled: CompiledKernel, launch: Launch, capabilities: Capabilities) -> Starter:
    """A function that starts the kernel, and what it takes before the kernel's arguments. Tensors are addresses."""
    if capabilities.triton in LAUNCHER_KNOWN:
        with contextlib.suppress(AttributeError, TypeError, ValueError):  # a fork, or a build from between releases
            return direct_starter(compiled, launch, capabilities)
    return lambda programs, stream, *rest: compiled[programs, 1, 1](*rest, stream=stream), (launch[1], STREAM)


def direct_starter(compiled: CompiledKernel, launch: Launch, capabilities: Capabilities) -> Starter:
    """Skips Triton's launch hooks, and can reserve shared memory. Raises if the launcher is not as we know it."""
    _, programs, given = launch
    run, where = compiled.run, (programs, 1, 1, STREAM, compiled.function)
    warps, ctas, shared = compiled.packed_metadata
    no_hooks = ((warps, ctas, max(shared, given.get(RESERVED, 0))), None, None, None)
    if capabilities.triton == (3, 6) and capabilities.sm and adds_nothing(run):
        # Finding that no scratch is needed takes `run` a tenth of a call, so go straight to its C function.
        return run.launch, (*where, run.launch_cooperative_grid, run.launch_pdl, None, None, *no_hooks)
    return run, (*where, *no_hooks)


def adds_nothing(run: Any) -> bool:
    """Whether `run.launch` can do without `run`. That of 3.7 cannot, and a build on the way there may say 3.6."""
    return not (run.global_scratch_size or run.profile_scratch_size or hasattr(run, "kernel_signature"))


def tensor_cores_of(compiled: CompiledKernel) -> dict[str, Any]:
    """Which of their instructions a kernel has, or None if Triton kept no assembly, and its tensor memory's columns."""
    text = compiled.asm.get("ptx") or compiled.asm.get("amdgcn")
    found = text and [name for name, start in MATRIX_INSTRUCTIONS.items() if re.search(rf"\s{re.escape(start)}", text)]
    return dict(instructions=found, tensor_memory_columns=getattr(compiled.metadata, "tmem_size", None) or 0)


def resources_of(compiled: CompiledKernel) -> dict[str, int | None]:
    """Read from the machine code, so it needs no GPU. None for what cannot be read."""
    unread = dict(registers=None, spilled_bytes=None, shared_bytes=compiled.metadata.shared)
    if "cubin" in compiled.asm:
        try:
            cuobjdump = triton.knobs.nvidia.cuobjdump.path
        except (RuntimeError, OSError):  # Triton for Windows has none
            return unread
        with tempfile.TemporaryDirectory() as folder:  # on Windows a temporary file cannot be opened a second time
            with open(os.path.join(folder, "kernel.cubin"), "wb") as cubin:
                cubin.write(compiled.asm["cubin"])
            report = subprocess.check_output([cuobjdump, "-res-usage", cubin.name], text=True)
        fields = dict(registers=r"REG:(\d+)", spilled_bytes=r"STACK:(\d+)")
    elif "amdgcn" in compiled.asm:
        report = compiled.asm["amdgcn"]
        fields = dict(registers=r"\.vgpr_count:\s+(\d+)", spilled_bytes=r"\.private_segment_fixed_size:\s+(\d+)")
    else:  # TRITON_STORE_BINARY_ONLY keeps no assembly
        return unread
    return unread | {name: int(re.findall(field, report)[0]) for name, field in fields.items()}
