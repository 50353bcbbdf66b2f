"""`install` and `uninstall`: put this library behind torch's own CUDA operators.

The replacements sit below autograd, `vmap` and autocast, so torch's own rules for those still hold, and compiled
code reaches them too. Compiled code also relies on torch's column-major results. A new result here is row-major, so
each replacement solves the transposed problem and transposes the answer.
"""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from dispatch import records
from dispatch.checks import DTYPES, check_info
from dispatch.execution import plan_new
from dispatch.records import Record
from dispatch.runners import Results
from dispatch.solve_plans import plan_for
from dispatch.system import view_of
from dispatch.tiers import pinned_tier
from dispatch.torch_tier import torchs_own

Tensor = torch.Tensor
Planned = tuple[Record, Callable[[], Results]] | None  # None for a call that only torch can answer, or refuse

_library: torch.library.Library | None = None
_lock = threading.Lock()


def install() -> None:
    """Route `torch.linalg.cholesky`, `cholesky_ex` and `solve_triangular`, `torch.cholesky_solve` and
    `torch.cholesky_inverse` on CUDA tensors to this library, in the whole process. A second call does nothing.
    """
    global _library
    with _lock:
        if _library is None and torch.backends.cuda.is_built():
            _library = replace_operators("CUDA")


def uninstall() -> None:
    """Give torch its own kernels back. Does nothing if they were not replaced."""
    global _library
    with _lock:
        if _library is not None:
            _library._destroy()
            _library = None


def is_system(matrix: Tensor, B: Tensor, left: bool = True) -> bool:
    """Whether kernels could take these. The matrix stands for B where there is none."""
    if matrix.dim() < 2 or B.dim() < 2 or matrix.is_neg() or B.is_neg() or 0 in (*matrix.shape, *B.shape):
        return False
    batches = zip(matrix.shape[-3::-1], B.shape[-3::-1], strict=False)
    return (
        matrix.shape[-2] == matrix.shape[-1] == B.shape[-2 if left else -1]
        and B.dtype == matrix.dtype in DTYPES
        and B.device == matrix.device
        and all(one == other or 1 in (one, other) for one, other in batches)
    )


def cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> Planned:
    if not is_system(A, A):
        return None
    record, run = plan_new(A := A.mT, None, ("cholesky_ex", not upper, "full", pinned_tier(None)))

    def factor() -> Results:
        L, info = run(A, None, None, None)
        return L.mT, info

    return record, factor


def transposed(op: str, matrix: Tensor, B: Tensor | None, options: tuple[bool, ...]) -> Planned:
    record, run = plan_for(op, view_of(matrix), None if B is None else view_of(B), None, options, pinned_tier(None))
    return record, lambda: ((run(matrix, None) if B is None else run(matrix, B, None))[0].mT,)


def solve_triangular(T: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Planned:
    options = not upper, not left, unitriangular
    return transposed("solve_triangular", T.mT, B.mT, options) if is_system(T, B, left) else None


def cholesky_solve(B: Tensor, L: Tensor, upper: bool) -> Planned:
    return transposed("cholesky_solve", L, B.mT, (upper, False)) if is_system(L, B) else None


def cholesky_inverse(L: Tensor, upper: bool = False) -> Planned:
    return transposed("cholesky_inverse", L, None, (upper,)) if is_system(L, L) else None


# Each overload, its planner, and the names of its `out` arguments.
OVERLOADS: list[tuple[str, Callable[..., Planned], tuple[str, ...]]] = [
    ("linalg_cholesky_ex", cholesky_ex, ()),
    ("linalg_cholesky_ex.L", cholesky_ex, ("L", "info")),
    ("linalg_solve_triangular", solve_triangular, ()),
    ("linalg_solve_triangular.out", solve_triangular, ("out",)),
    ("_cholesky_solve_helper", cholesky_solve, ()),  # all of `cholesky_solve`'s overloads end here
    ("cholesky_inverse", cholesky_inverse, ()),
    ("cholesky_inverse.out", cholesky_inverse, ("out",)),
]


def replace_operators(dispatch_key: str) -> torch.library.Library:
    """They stay replaced as long as the library lives."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")  # which is the purpose
        for name, planner, out_names in OVERLOADS:
            original = torch.library.get_kernel(f"aten::{name}", dispatch_key)
            library.impl(name, replacement(original, planner, out_names), dispatch_key, with_keyset=True)
    return library


def fits(out: Tensor, result: Tensor) -> bool:
    return (out.dtype, out.device) == (result.dtype, result.device) and (out.shape == result.shape or out.numel() == 0)


def replacement(original: Any, planner: Callable[..., Planned], out_names: tuple[str, ...]) -> Callable[..., Any]:
    def kernel(keyset: torch.DispatchKeySet, *arguments: Any, **options: Any) -> Any:
        outs = {name: options.pop(name) for name in out_names}
        planned = None if torchs_own.active else planner(*arguments, **options)
        if planned is None or planned[0].tier == "torch":
            if planned is not None:
                records.write(planned[0])
            return torchs_own(original.call_boxed, keyset, *arguments, **options, **outs)

        record, run = planned
        results = run()
        if outs:
            if not all(map(fits, outs.values(), results)):  # torch casts, resizes with a warning, or refuses
                return torchs_own(original.call_boxed, keyset, *arguments, **options, **outs)
            for out, result in zip(outs.values(), results, strict=True):
                if out.shape != result.shape:
                    out.resize_(result.shape).as_strided_(result.shape, result.stride())
                out.copy_(result)
            results = tuple(outs.values())
        records.write(record)
        if options.get("check_errors"):
            check_info("cholesky_ex", results[1])
        return results if len(results) > 1 else results[0]

    return kernel
