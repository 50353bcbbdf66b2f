"""Check each kind of tensor-core product before its first use, on a GPU or a Triton that has never run our kernels.

A product's layouts must match the instruction that Triton chooses. If they do not, the kernel still compiles and
runs, and returns garbage with `info` 0.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dispatch.runtime import runners
from dispatch.runtime.attempts import Once, TierFailure, in_thread
from dispatch.runtime.capabilities import Capabilities
from dispatch.runtime.internals import EXTENSION_FILE
from dispatch.runtime.program import Launch, Program, View

TRUSTED = {("sm_90", (3, 6)), ("sm_90", (3, 9))}  # each kind of product has given right results on these
RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED, and the same in HIP


class Kind(NamedTuple):
    """One way to multiply, which one of the `known_products` kernels can run."""

    function: str
    dtype: torch.dtype
    form: str  # of the operands, or `tl.dot`'s precision
    warps: tuple[int, int] = (4, 1)  # down and across

    def __str__(self) -> str:
        return f"{self.function} in {str(self.dtype).removeprefix('torch.')} ({self.form})"

    def program(self) -> Program:
        from triton_kernels.cholesky.known_products import launch_dot

        like = View.empty((), self.dtype, torch.device("meta"))
        launch = launch_dot(like, self.form, 16 * self.warps[0]) if self.function == "dot" else self.in_gluon(like)
        return Program([launch], [launch[2]["LEFT"], launch[2]["RIGHT"]], [launch[2]["TOTAL"]])

    def in_gluon(self, like: View) -> Launch:
        from gluon_kernels.known_products import launch_minus_product, launch_unscaled_product, launch_warpgroup_product

        if self.function == "warpgroup_product":
            return launch_warpgroup_product(like, self.form)
        if self.function == "unscaled_product":
            return launch_unscaled_product(like, *self.warps)
        return launch_minus_product(like, self.form, *self.warps)


Arguments = dict[str, Any]


def of_packed(given: Arguments, warps: tuple[int, int]) -> Kind:
    """A panel multiplies the packed copy of L, and at reduced precision only its high part."""
    form = "full" if given.get("PRECISION", "full") == "full" else "high"
    return Kind("minus_product", given["FACTOR"].dtype, form, warps)


def of_warpgroup(form: str) -> Kind:
    return Kind("warpgroup_product", torch.float32, form)


def of_dot(given: Arguments, result: str, form: str | None = None) -> Kind:
    """Triton chooses the instruction by the tile and its warps. More than four warps get the same one as four."""
    return Kind("dot", given[result].dtype, form or given["ARITHMETIC"], (min(given["num_warps"], 4), 1))


def warps_for(width: int, given: Arguments) -> tuple[int, int]:
    """In a large tile each warp has 32 columns."""
    return given["num_warps"] * 32 // width, width // 32


def of_held_factor(given: Arguments) -> list[Kind]:
    return [IN_ONE_WARP] if given["GROUP"] == 32 else []


def of_split_update(given: Arguments) -> list[Kind]:
    return [Kind("minus_product", given["FACTOR"].dtype, given["PRECISION"], warps_for(given["WIDTH"], given))]


IN_ONE_WARP = Kind("unscaled_product", torch.float64, "full", (1, 1))
# Every kernel that multiplies on tensor cores, and the kinds that a launch of it uses.
KINDS: dict[str, Callable[[Arguments], list[Kind]]] = {
    "one_q4_128": lambda given: [of_packed(given, (given["num_warps"], 1))],
    "one_a_warp": lambda given: [IN_ONE_WARP] if given["FACTOR"].dtype == torch.float64 else [],
    "ryuko_panel": lambda given: [of_packed(given, (1, 1))],
    "complex_panel": lambda given: [Kind("unscaled_product", given["FACTOR"].dtype, "full", (1, 1))],
    "split_update": of_split_update,
    "hopper_panel": lambda given: [of_packed(given, (4, 1)), of_warpgroup(given["PRECISION"])],
    "hopper_update": lambda given: [of_warpgroup(given["PRECISION"])],
    "hopper_product": lambda given: [of_warpgroup("tf32")],
    "hopper_sheet_product": lambda given: [of_warpgroup("full")],
    "sheet_product": lambda given: [Kind("dot", torch.float32, "fp16")],
    "add_diagonal_tiles": lambda given: [of_dot(given, "Z")],
    **dict.fromkeys(("solve_q4", "gaussian_q4", "gaussian_gradient_q4"), of_held_factor),
    "tile_solve": lambda given: [Kind("unscaled_product", given["X"].dtype, "full", (1, 1))],
    "complex_tile_solve": lambda given: [Kind("unscaled_product", given["X"].dtype, "full", (1, 1))],
    "tile_gradient": lambda given: [Kind("unscaled_product", given["GA"].dtype, "full", (1, 1))],
    "tile_product": lambda given: [Kind("unscaled_product", given["C"].dtype, "full", warps_for(given["SIZE"], given))],
    "factor_column": lambda given: [] if given["PACKED"] is None else [of_dot(given, "FACTOR", "split fp16")],
    "packed_update": lambda given: [of_dot(given, "FACTOR", "split fp16" if given["PRECISION"] == "full" else "fp16")],
    "dot_update": lambda given: [of_dot(given, "C")],
    "dot_product": lambda given: [of_dot(given, "C")],
    "complex_product": lambda given: [of_dot(given, "C")],
    "solve_gradient": lambda given: [of_dot(given, "GL")],
}

_checked: Once[None] = Once()


def kinds_to_check(launches: Iterable[Launch], device: Capabilities) -> list[Kind]:
    if device.interpreted or (device.arch, device.triton) in TRUSTED:
        return []
    found = (KINDS[kernel.__name__](given) for kernel, _, given in launches if kernel.__name__ in KINDS)
    return list(dict.fromkeys(kind for kinds in found for kind in kinds))


def check_products(launches: Iterable[Launch], where: torch.device, device: Capabilities) -> None:
    """Raises `TierFailure` if a product that these launches use is wrong. Each kind runs once on each GPU."""
    if where.type == "meta":  # a plan that is only looked at
        return
    for kind in kinds_to_check(launches, device):
        if (kind, where) not in _checked.results:
            # A new thread has none of the caller's modes, such as autocast, a default device or a memory pool.
            work = functools.partial(check, kind, where, device)
            in_thread(functools.partial(_checked.get, (kind, where), work)).result()


def check(kind: Kind, where: torch.device, device: Capabilities) -> None:
    program = kind.program()
    operands, expected, tolerance = known_answer(kind, program)
    result = run_aside(program, operands, where, device)
    if not torch.allclose(result.double(), expected, rtol=0, atol=tolerance):
        software = "Triton {}.{}".format(*device.triton)
        reason = f"{kind} gave a wrong answer for known matrices, on {device.arch} with {software}"
        raise TierFailure(reason, "Install another release of Triton, and report this")


def known_answer(kind: Kind, program: Program) -> tuple[list[Tensor], Tensor, float]:
    """The operands, their result in float64, and a tolerance.

    Entries are -1, 0 or 1, which every format holds exactly, so a row or column out of place is off by 1 or more.
    Where the product claims its dtype's accuracy, each entry also gets a small second term that the next narrower
    format would lose. The tolerance is half of one such term, which is far above rounding.
    """
    generator = torch.Generator().manual_seed(0)
    small = 2.0**-30 if kind.dtype == torch.float64 else 2.0**-12

    def entries(like: View) -> Tensor:
        first, second = torch.randint(-1, 2, (2, *like.shape), generator=generator, dtype=torch.float64)
        return first if kind.form in ("high", "fast", "coarse", "fp16") else first + small * second

    operands = *program.inputs, *program.results
    left, right, total = exact = [entries(operand) for operand in operands]
    expected = total.addmm(left, right.mT, alpha=1 if kind.function == "unscaled_product" else -1)
    return [each.to(view.dtype) for each, view in zip(exact, operands, strict=True)], expected, small / 2


def run_aside(program: Program, operands: list[Tensor], where: torch.device, device: Capabilities) -> Tensor:
    """Unseen by the caller's stream, CUDA graph and sync debug mode. From CPU tensors to the last one's new value."""
    if where.type != "cuda":  # an interpreter
        return runners.native_runner(program, where, device)(operands[:-1], operands[-1])[0]
    with relaxed_capture(), torch.cuda.device(where), torch.cuda.stream(free_stream()):
        # The sync debug mode objects to blocking copies and to waiting for a stream, but not to waiting for an event.
        *inputs, total = [each.to(where, non_blocking=True) for each in operands]  # also gives a new thread its context
        runners.native_runner(program, where, device)(inputs, total)
        result = torch.empty_like(total, device="cpu").copy_(total, non_blocking=True)
        torch.cuda.current_stream().record_event().synchronize()
        del inputs, total  # while the mode is still relaxed
    return result


def free_stream() -> torch.cuda.Stream:
    """torch hands out its streams in turn, so the next one may be one that a graph is capturing."""
    while True:
        with torch.cuda.stream(stream := torch.cuda.Stream(priority=-1)):
            if not torch.cuda.is_current_stream_capturing():
                return stream


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """While a graph is captured, no thread may allocate or wait unless it has told the driver this. torch cannot."""
    if torch.version.hip:  # torch may bring its own HIP, which is then found among the libraries that it links
        exchange = ctypes.CDLL(EXTENSION_FILE).hipThreadExchangeStreamCaptureMode
    else:
        exchange = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1").cuThreadExchangeStreamCaptureMode
    mode = ctypes.c_int(RELAXED)
    if status := exchange(ctypes.byref(mode)):
        raise RuntimeError(f"the GPU's driver refused to change this thread's capture mode, with error {status}")
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))  # which now holds the mode from before
