"""`install` and `uninstall`: put this library behind torch's own CUDA operators.

The replacements sit below autograd, `vmap` and autocast, so torch's own rules for those still hold, and compiled
code reaches them too. Compiled code also relies on torch's column-major results, so those are the places that the
kernels get, unless the caller gives an `out`. Callers like BoTorch make many small calls, so all that can be is decided
once, with the plan.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dispatch import plans, records, solve_plans
from dispatch.checks import DTYPES
from dispatch.execution import Options, explain_call, factor_in_pieces, pieces, plan_into, plan_new
from dispatch.internals import unregister
from dispatch.operators.failures import check_info
from dispatch.outputs import deliver, may_overlap_itself, overlap, takes_solution
from dispatch.problem import ALIGNMENT, Placement, placement_of
from dispatch.program import Results
from dispatch.selection import Plan, retry_if_due, retry_time
from dispatch.system import System, View, view_of
from dispatch.tiers import pinned_tier
from dispatch.torch_tier import torchs_own

Tensor = torch.Tensor
Fields = tuple[Any, ...]  # of a `View`
# None for a call that only torch can answer, or refuse. Torch's own kernel serves a plan of the torch tier too, so that
# plan's runner is never run. It is left as `select` made it, since it knows when a faster tier is due another try.
Planned = Plan | None
Key = tuple[str, Fields, Fields | None, tuple[bool, ...]]  # the operation, its matrix, B and its options
Call = tuple[Key | None, tuple[Tensor, ...]]  # and a runner's inputs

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
            unregister(_library)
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
def shape_for(op: str, first: Fields, second: Fields | None, options: tuple[bool, ...]) -> torch.Size | None:
    """Of the result. None for a call that only torch can answer, or refuse."""
    matrix, B = View(*first), None if second is None else View(*second)
    system = System(op, matrix, B, None, options, None)
    if not is_system(matrix, B or matrix, system.left):
        return None
    return matrix.shape if B is None else solve_plans.shape_of(system)


@functools.lru_cache(maxsize=1024)
def plan_for(op: str, first: Fields, second: Fields | None, options: tuple[bool, ...], tier: str | None) -> Planned:
    """For new results. Its runner takes the inputs alone."""
    if (shape := shape_for(op, first, second, options)) is None:
        return None
    out, rest = by_columns(shape), (None, None) if op == "cholesky_ex" else ()
    if op == "cholesky_ex":
        record, run = plans.plan_for(op, *first[:3], first[3:], out, *options, "full", tier)
    else:
        record, run = solve_plans.plan_for(op, first, second, out, options, tier)
    if record.tier == "torch":
        return Plan(record, run)
    return Plan(record, lambda *inputs: run(*inputs, inputs[0].new_empty_strided(shape, out[0]), *rest))


def fits(out: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> bool:
    """If not, torch casts, resizes with a warning, or refuses."""
    return out.dtype == dtype and out.device == device and (out.shape == shape or out.numel() == 0)


def plan_for_outs(key: Key, inputs: tuple[Tensor, ...], out: Tensor, *info: Tensor) -> Planned:
    """Its runner takes the inputs and then these outs, and needs a temporary result only where a direct call does.

    It leaves their version counters alone, since torch's layer above this one counts the write.
    """
    (op, _, _, options), shape, matrix, tier = key, shape_for(*key), inputs[0], pinned_tier(None)
    if shape is None or not fits(out, shape, matrix.dtype, matrix.device):
        return None
    if info and not fits(info[0], shape[:-2], torch.int32, matrix.device):
        return None
    if out.shape != shape:
        if op == "cholesky_solve":  # torch's wrapper lays out an empty `out`, and not by columns
            return None
        if (plan := plan_for(*key, tier)) is None or plan.record.tier == "torch":
            return plan
        out.resize_(shape).as_strided_(shape, by_columns(shape)[0])
    if not out.is_neg() and (out.is_contiguous() or not may_overlap_itself(out)):
        if op == "cholesky_ex":
            return plan_to_factor(matrix, out, (op, options[0], "full", tier))
        if takes_solution(matrix, inputs[1] if len(inputs) > 1 else None, out):
            return solve_plans.plan_for(op, key[1], key[2], placement_of(out), options, tier)
    plan = plan_for(*key, tier)
    assert plan is not None
    if plan.record.tier == "torch":
        return plan
    return Plan(plan.record, lambda *_: tuple(map(deliver, plan.run(*inputs), (out, *info))))


def plan_to_factor(A: Tensor, L: Tensor, options: Options) -> Plan:
    """Like torch, and unlike a direct call, it takes an `info` that lies anywhere."""
    in_pieces = functools.partial(factor_in_pieces, options=options)
    record, factor = plan_into(A, None, L, options) or (explain_call(A, None, L, options), in_pieces)
    if record.tier == "torch":
        if factor is in_pieces:
            factor = min((plan_new(A[cut], None, options).run for cut in pieces(A, L)), key=retry_time)
        return Plan(record, factor)

    def run(A: Tensor, L: Tensor, info: Tensor) -> Results:
        if info.shape != (batch := A.shape[:-2]):
            info.resize_(batch)
        shared = overlap(L, info, may_coincide=False) or (A is not L and overlap(A, info, may_coincide=False))
        if shared or not info.is_contiguous() or info.data_ptr() % ALIGNMENT:
            return L, info.copy_(factor(A, L, None, None)[1])
        return factor(A, L, info, None)

    return Plan(record, run)


def cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> Call:
    return ("cholesky_ex", view_of(A), None, (upper,)), (A,)


def solve_triangular(T: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Call:
    if T.is_neg() or B.is_neg():  # this operator alone is handed lazily negated views
        return None, ()
    return ("solve_triangular", view_of(T), view_of(B), (upper, left, unitriangular)), (T, B)


def cholesky_solve(B: Tensor, L: Tensor, upper: bool = False) -> Call:
    return ("cholesky_solve", view_of(L), view_of(B), (upper,)), (L, B)


def cholesky_inverse(L: Tensor, upper: bool = False) -> Call:
    return ("cholesky_inverse", view_of(L), None, (upper,)), (L,)


# Each overload, the function that reads its arguments, and the names of its `out` arguments.
OVERLOADS: list[tuple[str, Callable[..., Call], tuple[str, ...]]] = [
    ("linalg_cholesky_ex", cholesky_ex, ()),  # `linalg_cholesky` ends here
    ("linalg_cholesky_ex.L", cholesky_ex, ("L", "info")),  # and `linalg_cholesky.out` here, with an empty `info`
    ("linalg_solve_triangular", solve_triangular, ()),
    ("linalg_solve_triangular.out", solve_triangular, ("out",)),
    ("cholesky_solve", cholesky_solve, ()),
    ("cholesky_solve.out", cholesky_solve, ("out",)),
    ("cholesky_inverse", cholesky_inverse, ()),
    ("cholesky_inverse.out", cholesky_inverse, ("out",)),
]
WRAPPER = "cholesky_solve.out"  # torch's own calls `cholesky_solve`, and copies the result


def replace_operators(dispatch_key: str) -> torch.library.Library:
    """They stay replaced as long as the library lives."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")  # which is the purpose
        for name, read, out_names in OVERLOADS:
            original = torch.library.get_kernel(f"aten::{name}", dispatch_key)
            library.impl(name, replacement(original, read, out_names, name == WRAPPER), dispatch_key, with_keyset=True)
    return library


def replacement(
    original: Any, read: Callable[..., Call], out_names: tuple[str, ...], wraps: bool
) -> Callable[..., Any]:
    def kernel(keyset: torch.DispatchKeySet, *arguments: Any, **options: Any) -> Any:
        outs = {name: options.pop(name) for name in out_names} if out_names else {}
        key, inputs = (None, ()) if torchs_own.active else read(*arguments, **options)
        plan = None
        if key is not None:
            plan = plan_for_outs(key, inputs, *outs.values()) if outs else plan_for(*key, pinned_tier(None))
        if plan is None and wraps:  # torch deals with `out`, and the solve itself still runs here
            return original.call_boxed(keyset, *arguments, **options, **outs)
        if plan is None or plan.record.tier == "torch":
            if plan is not None:
                records.write(plan.record)
                retry_if_due(plan.run)  # as the plan's runner would have
            return torchs_own(original.call_boxed, keyset, *arguments, **options, **outs)

        results = plan.run(*inputs, *outs.values()) if outs else plan.run(*inputs)
        records.write(plan.record)
        if options.get("check_errors"):
            check_info("cholesky_ex", results[1])
        return results if len(results) > 1 else results[0]

    return kernel
