"""Compile a launch for any GPU, present or not. This is the only file that uses Triton's compiler interface.

Compiling apart from launching lets a failure choose another tier before anything has run, and lets a warm call
skip Triton's search for the right variant, which takes longer than the smallest kernels do.
"""

import ast
import contextlib
import logging
import re
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.jit import JITCallable, mangle_type

from dispatch.capabilities import Capabilities
from dispatch.problem import ALIGNMENT
from dispatch.program import RESERVED, Launch, is_descriptor

POINTER_TYPES = {
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.uint32: "*u32",
    torch.uint64: "*u64",
}
LAUNCHER_KNOWN = ((3, 6), (3, 7), (3, 8), (3, 9))  # releases whose `CompiledKernel.run` takes what we pass it
STREAM = object()  # stands for the current stream among a launch's arguments
PATIENCE = 2.0  # seconds of compiling after which the user is told why the call is slow

Path = tuple[int, ...]  # a parameter's position, then positions inside tuples
Starter = tuple[Callable[..., None], tuple[Any, ...]]


class Variant(NamedTuple):
    """All that the compiler is told. Launches with equal variants share their machine code."""

    kernel: Any
    types: tuple[Any, ...]
    constants: tuple[tuple[Path, Any], ...]
    aligned: tuple[Path, ...]
    options: tuple[tuple[str, Any], ...]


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


def variant_of(launch: Launch) -> Variant:
    """Specialise as Triton does, on 1 and on multiples of 16, but make fewer variants of tuples, which hold strides.

    `do_not_specialize` reaches into a tuple, and its members count as multiples only if all but the 1s are.
    """
    kernel, _, arguments = launch
    hash_callees_first(kernel)
    constants: list[tuple[Path, Any]] = []
    aligned: list[Path] = []

    def type_of(value: Any, path: Path, specialise: bool, may_align: bool = True) -> Any:
        if isinstance(value, tuple):
            together = specialise and all(item == 1 or item % ALIGNMENT == 0 for item in value)
            types = [type_of(item, (*path, index), specialise, together) for index, item in enumerate(value)]
            return getattr(value, "_make", tuple)(types)
        if isinstance(value, torch.Tensor):
            if specialise and value.storage_offset() * value.element_size() % ALIGNMENT == 0:
                aligned.append(path)
            return POINTER_TYPES[value.dtype]
        if is_descriptor(value):
            return mangle_type(value)
        if value is None or isinstance(value, tl.constexpr) or (specialise and value == 1):
            constants.append((path, getattr(value, "value", value)))
            return "constexpr"
        if specialise and may_align and value % ALIGNMENT == 0:
            aligned.append(path)
        return "i32" if value < 2**31 else "i64"

    def parameter_types() -> Iterator[Any]:
        for parameter in kernel.params:
            value = arguments[parameter.name]
            value = tl.constexpr(value) if parameter.is_constexpr else value
            yield type_of(value, (parameter.num,), not parameter.do_not_specialize)

    types = tuple(parameter_types())
    options = {name: value for name, value in arguments.items() if name not in (*kernel.arg_names, RESERVED)}
    return Variant(kernel, types, tuple(constants), tuple(aligned), tuple(options.items()))


def compile_variant(variant: Variant, device: Capabilities) -> CompiledKernel:
    source_type = ASTSource
    if variant.kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource

        source_type = GluonASTSource
    signature = dict(zip(variant.kernel.arg_names, variant.types, strict=True))
    attributes = {path: [["tt.divisibility", ALIGNMENT]] for path in variant.aligned}
    if device.backend == "hip":
        target = GPUTarget("hip", device.arch, 64 if device.arch.startswith("gfx9") else 32)
    else:
        target = GPUTarget("cuda", device.sm, 32)
    source = source_type(variant.kernel, signature, dict(variant.constants), attributes)
    # Fusion is part of the kernels' accuracy, and Triton has announced that it will default to off.
    return triton.compile(source, target, dict(variant.options, enable_fp_fusion=True))


_compiled: dict[tuple[Variant, torch.device], Future[CompiledKernel]] = {}
_lock = threading.Lock()


def compile_in_parallel(variants: list[Variant], device: Capabilities) -> list[Future[CompiledKernel]]:
    """Each future gets a kernel or the compiler's error."""
    futures: list[Future[CompiledKernel]] = [Future() for _ in variants]

    def work(variant: Variant, future: Future[CompiledKernel]) -> None:
        try:
            future.set_result(compile_variant(variant, device))
        except Exception as error:  # raised again by `result`
            future.set_exception(error)

    for job in zip(variants, futures, strict=True):
        if threading.main_thread().is_alive():
            threading.Thread(target=work, args=job).start()
        else:  # Python may refuse new threads by now
            work(*job)
    if wait(futures, PATIENCE).not_done:
        logging.getLogger("dispatch").warning(
            "gluon-cholesky: compiling kernels, which Triton then keeps on disk. "
            "`python -m dispatch --warm` does this ahead of time."
        )
    return futures


def load(launches: Sequence[Launch], device: torch.device, capabilities: Capabilities) -> list[CompiledKernel]:
    """Each launch's kernel, ready to run on a GPU of this machine. A variant compiles, or fails to, only once."""
    keys = [(variant_of(launch), device) for launch in launches]
    with _lock:
        new = [key for key in dict.fromkeys(keys) if key not in _compiled]
        _compiled.update(zip(new, compile_in_parallel([variant for variant, _ in new], capabilities), strict=True))
        kernels = [_compiled[key].result() for key in keys]
        with torch.cuda.device(device):
            for kernel in set(kernels):
                kernel[1, 1, 1]  # loads the code and checks it against the GPU's limits; launches nothing
    return kernels


def starter(compiled: CompiledKernel, launch: Launch, capabilities: Capabilities) -> Starter:
    """A function that starts the kernel, and what it takes before the kernel's arguments. Tensors are addresses."""
    if capabilities.triton in LAUNCHER_KNOWN:
        with contextlib.suppress(AttributeError, TypeError, ValueError):  # a fork, or a build from between releases
            return direct_starter(compiled, launch, capabilities)
    ordinary = compiled[launch[1], 1, 1]
    return lambda stream, *arguments: ordinary(*arguments, stream=stream), (STREAM,)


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


class Resources(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int


def resources_of(compiled: CompiledKernel) -> Resources:
    """Read from the machine code, so it needs no GPU."""
    if "cubin" in compiled.asm:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(compiled.asm["cubin"])
            cubin.flush()
            report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        fields = r"REG:(\d+)", r"STACK:(\d+)"
    else:
        report = compiled.asm["amdgcn"]
        fields = r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)"
    registers, spilled = (int(re.findall(field, report)[0]) for field in fields)
    return Resources(registers, spilled, compiled.metadata.shared)
