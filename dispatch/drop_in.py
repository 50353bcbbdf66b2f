"""`install` and `uninstall`: put this library behind torch's own CUDA operators.

The replacements sit below autograd, `vmap` and autocast, so torch's own rules for those still hold, and compiled
code reaches them too. Compiled code also relies on torch's column-major results, so those are the places that the
kernels get. Callers like BoTorch make many small calls, so all that can be is decided once, with the plan.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dispatch import plans, records, solve_plans
from dispatch.checks import DTYPES
from dispatch.operators.failures import check_info
from dispatch.problem import Placement
from dispatch.selection import Plan
from dispatch.system import System, View, view_of
from dispatch.tiers import pinned_tier
from dispatch.torch_tier import torchs_own

Tensor = torch.Tensor
Fields = tuple[Any, ...]  # of a `View`
Planned = Plan | None  # None for a call that only torch can answer, or refuse
Call = tuple[Planned, tuple[Tensor, ...]]  # and the plan's inputs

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


def is_system(matrix: View, B: View, left: bool) -> bool:
    """Whether kernels could take these. The matrix stands for B where there is none."""
    if len(matrix.shape) < 2 or len(B.shape) < 2 or 0 in (*matrix.shape, *B.shape):
        return False
    batches = zip(matrix.shape[-3::-1], B.shape[-3::-1], strict=False)
    return (
        matrix.shape[-2] == matrix.shape[-1] == B.shape[-2 if left else -1]
        and B.dtype == matrix.dtype in DTYPES
        and B.device == matrix.device
        and all(one == other or 1 in (one, other) for one, other in batches)
    )


def by_columns(shape: Sequence[int]) -> Placement:
    return torch.empty((*shape[:-2], shape[-1], shape[-2]), device="meta").mT.stride(), 0


@functools.lru_cache(maxsize=1024)
def plan_for(op: str, first: Fields, second: Fields | None, options: tuple[bool, ...], tier: str | None) -> Planned:
    """Its runner takes the inputs alone."""
    matrix, B = View(*first), None if second is None else View(*second)
    system = System(op, matrix, B, None, options, tier)
    if not is_system(matrix, B or matrix, system.left):
        return None
    shape = matrix.shape if B is None else solve_plans.shape_of(system)
    out, rest = by_columns(shape), (None, None) if op == "cholesky_ex" else ()
    if op == "cholesky_ex":
        record, run = plans.plan_for(op, *matrix[:3], matrix[3:], out, *options, "full", tier)
    else:
        record, run = solve_plans.plan_for(op, first, second, out, options, tier)
    return Plan(record, lambda *inputs: run(*inputs, inputs[0].new_empty_strided(shape, out[0]), *rest))


def cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> Call:
    return plan_for("cholesky_ex", view_of(A), None, (upper,), pinned_tier(None)), (A,)


def solve_triangular(T: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Call:
    if T.is_neg() or B.is_neg():  # this operator alone is handed lazily negated views
        return None, ()
    return plan_for("solve_triangular", view_of(T), view_of(B), (upper, left, unitriangular), pinned_tier(None)), (T, B)


def cholesky_solve(B: Tensor, L: Tensor, upper: bool) -> Call:
    return plan_for("cholesky_solve", view_of(L), view_of(B), (upper,), pinned_tier(None)), (L, B)


def cholesky_inverse(L: Tensor, upper: bool = False) -> Call:
    return plan_for("cholesky_inverse", view_of(L), None, (upper,), pinned_tier(None)), (L,)


# Each overload, its planner, and the names of its `out` arguments.
OVERLOADS: list[tuple[str, Callable[..., Call], tuple[str, ...]]] = [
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


def replacement(original: Any, planner: Callable[..., Call], out_names: tuple[str, ...]) -> Callable[..., Any]:
    def kernel(keyset: torch.DispatchKeySet, *arguments: Any, **options: Any) -> Any:
        outs = {name: options.pop(name) for name in out_names} if out_names else {}
        plan, inputs = (None, ()) if torchs_own.active else planner(*arguments, **options)
        if plan is None or plan.record.tier == "torch":
            if plan is not None:
                records.write(plan.record)
            return torchs_own(original.call_boxed, keyset, *arguments, **options, **outs)

        results = plan.run(*inputs)
        if outs:
            if not all(map(fits, outs.values(), results)):  # torch casts, resizes with a warning, or refuses
                return torchs_own(original.call_boxed, keyset, *arguments, **options, **outs)
            for out, result in zip(outs.values(), results, strict=True):
                if out.shape != result.shape:
                    out.resize_(result.shape).as_strided_(result.shape, result.stride())
                out.copy_(result)
            results = tuple(outs.values())
        records.write(plan.record)
        if options.get("check_errors"):
            check_info("cholesky_ex", results[1])
        return results if len(results) > 1 else results[0]

    return kernel
