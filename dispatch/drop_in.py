"""`install` and `uninstall`: put this library behind torch's own CUDA operators.

The replacements sit below autograd, `vmap` and autocast, so torch's own rules for those still hold, and compiled
code reaches them too. Only the eager factorization also gets our derivative.

Compiled code also relies on torch's column-major results, so those are the places that the kernels get, unless the
caller gives an `out`. Callers like BoTorch make many small calls, so all that can be is decided once, with the plan.
"""

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dispatch import records
from dispatch.bridge.failures import check_info
from dispatch.bridge.tensors import are_final, deliver, has_tangent, is_plain, may_overlap_itself, overlap, takes_result
from dispatch.call import Call, Inputs, Op, Plan, Results, Runner
from dispatch.ops.cholesky_inverse import CHOLESKY_INVERSE
from dispatch.ops.cholesky_solve import CHOLESKY_SOLVE
from dispatch.ops.factor import FACTOR
from dispatch.ops.factor_into import plan_into
from dispatch.ops.solve_triangular import SOLVE_TRIANGULAR
from dispatch.planning import execution
from dispatch.planning.execution import cached, describe
from dispatch.planning.selection import retry_if_due, select
from dispatch.runtime.internals import unregister
from dispatch.runtime.program import ALIGNMENT, View
from dispatch.runtime.runners import only_launches
from dispatch.tiers import pinned_tier
from dispatch.tiers.torch_tier import torchs_own

Tensor = torch.Tensor
# None for a call that only torch can answer, or refuse. Torch's own kernel serves a plan of the torch tier too, so that
# plan's runner is never run. It is left as `select` made it, since it knows when a faster tier is due another try.
Planned = Plan | None
Request = tuple[Op, Inputs, tuple[Any, ...]] | None  # as `execution.run` takes them; None to leave the call to torch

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


def new_result(call: Call) -> View | None:
    """Laid out as torch would. None for a call that kernels cannot take."""
    try:
        return None if any(0 in view.shape for view in call.inputs if view) else call.by_columns().out
    except RuntimeError:  # the operation refuses its arguments, so torch gives its own answer or error
        return None


result_for = cached(new_result)


@cached
def plan_for(call: Call) -> Planned:
    """For new results."""
    if (out := new_result(call)) is None:
        return None
    plan = select(call._replace(out=out))
    return plan if plan.record.tier == "torch" or only_launches(plan.run) else plan.wrapped_in(run_into_new, out)


def run_into_new(out: View, run: Runner, inputs: Inputs) -> Results:
    return run(inputs, inputs[0].new_empty_strided(out.shape, out.strides))


def fits(out: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> bool:
    """If not, torch casts, resizes with a warning, or refuses."""
    return out.dtype == dtype and out.device == device and (out.shape == shape or out.numel() == 0)


def plan_for_outs(op: Op, inputs: Inputs, options: Any, wraps: bool, out: Tensor, *info: Tensor) -> Planned:
    """Its runner takes these outs, and needs a temporary result only where a direct call does.

    It leaves their version counters alone, since torch's layer above this one counts the write.
    """
    key = op, options, None, *map(describe, inputs)
    if (new := result_for(*key)) is None or not fits(out, new.shape, new.dtype, new.device):
        return None
    if info and not fits(info[0], new.shape[:-2], torch.int32, new.device):
        return None
    if out.shape != new.shape:
        if wraps:  # torch's wrapper lays out an empty `out`, and not by columns
            return None
        if (plan := plan_for(*key)) is None or plan.record.tier == "torch":
            return plan
        out.resize_(new.shape).as_strided_(new.shape, new.strides)
    if not out.is_neg() and (out.is_contiguous() or not may_overlap_itself(out)):
        if info:
            return plan_to_factor(inputs[0], out, options)
        if takes_result(inputs, out):
            return execution.plan_for(op, options, describe(out), *key[3:])
    if (plan := plan_for(*key)) is None or plan.record.tier == "torch":
        return plan
    return Plan(plan.record, lambda inputs, *outs: tuple(map(deliver, plan.run(inputs), outs)))


def plan_to_factor(A: Tensor, L: Tensor, options: Any) -> Plan:
    """Like torch, and unlike a direct call, it takes an `info` that lies anywhere."""
    record, factor = plan = plan_into(A, None, L, options)
    if record.tier == "torch":
        return plan

    def run(inputs: Inputs, L: Tensor, info: Tensor) -> Results:
        if info.shape != (batch := A.shape[:-2]):
            info.resize_(batch)
        shared = overlap(L, info, may_coincide=False) or (A is not L and overlap(A, info, may_coincide=False))
        if shared or not info.is_contiguous() or info.data_ptr() % ALIGNMENT:
            return L, info.copy_(factor(inputs, L)[1])
        return factor(inputs, L, info)

    return Plan(record, run)


def cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> Request:
    return FACTOR, (A, None), ("cholesky_ex", upper, "full", pinned_tier(None))


def solve_triangular(T: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Request:
    if T.is_neg() or B.is_neg():  # this operator alone is handed lazily negated views
        return None
    return SOLVE_TRIANGULAR, (T, B), (upper, left, unitriangular, pinned_tier(None))


def cholesky_solve(B: Tensor, L: Tensor, upper: bool = False) -> Request:
    return CHOLESKY_SOLVE, (L, B), (upper, pinned_tier(None))


def cholesky_inverse(L: Tensor, upper: bool = False) -> Request:
    return CHOLESKY_INVERSE, (L,), (upper, pinned_tier(None))


# Each operator, the function that reads its arguments, and its `out` arguments, whose first names their overload.
OPERATORS: list[tuple[str, Callable[..., Request], tuple[str, ...]]] = [
    ("linalg_cholesky_ex", cholesky_ex, ("L", "info")),  # `linalg_cholesky` ends here, with an empty `info` for `out`
    ("linalg_solve_triangular", solve_triangular, ("out",)),
    ("cholesky_solve", cholesky_solve, ("out",)),
    ("cholesky_inverse", cholesky_inverse, ("out",)),
]


def replace_operators(dispatch_key: str) -> torch.library.Library:
    """They stay replaced as long as the library lives."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")  # which is the purpose
        for operator, read, outs in OPERATORS:
            for name, out_names in (operator, ()), (f"{operator}.{outs[0]}", outs):
                kernel = replacement(torch.library.get_kernel(f"aten::{name}", dispatch_key), read, out_names, name)
                library.impl(name, kernel, dispatch_key, with_keyset=True)
        original = torch.library.get_kernel("aten::linalg_cholesky_ex", key := f"Autograd{dispatch_key}")
        library.impl("linalg_cholesky_ex", with_our_derivative(original), key, with_keyset=True)
    return library


class InstalledFactor(torch.autograd.Function):
    """torch's formula would enter Python for each of its solves, which costs a small backward pass a third more."""

    @staticmethod
    def forward(ctx: Any, A: Tensor, run: Runner, options: Any) -> Results:
        L, info = run((A, None))
        ctx.options = options
        ctx.save_for_backward(L)
        ctx.mark_non_differentiable(info)
        ctx.set_materialize_grads(False)
        return L, info

    @staticmethod
    def backward(ctx: Any, G: Tensor | None, for_info: None) -> tuple[Tensor | None, None, None]:
        (L,), (op, upper, precision, tier) = ctx.saved_tensors, ctx.options
        if G is None:
            return None, None, None
        if are_final(L, G) and L.dtype == G.dtype:
            gA, _ = FACTOR.pull_back(L, None, op, upper, precision, tier, G)
            assert gA is not None
            return gA.transpose_(-2, -1), None, None  # it is symmetric, and torch's is column-major and no view
        # Transforms, modes and sparse gradients get torch's own operations, as they would without this class.
        L, G = (L.mT, G.mT) if upper else (L, G)
        P = (L.mT @ G).tril()
        X = torch.linalg.solve_triangular(L.mT, (P + P.tril(-1).mT) / 2, upper=True)
        return torch.linalg.solve_triangular(L, X, upper=False, left=False), None, None


def with_our_derivative(original: Any) -> Callable[..., Any]:
    """Stands in torch's autograd layer. Takes only a plain A that has no tangent and gets our kernels."""
    apply = super(torch.autograd.Function, InstalledFactor).apply  # type: ignore[misc]

    def kernel(keyset: torch.DispatchKeySet, A: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
        options, plan = ("cholesky_ex", upper, "full", pinned_tier(None)), None
        if not torchs_own.active and is_plain(A) and not has_tangent(A):
            plan = plan_for(FACTOR, options, None, describe(A), None)
        if plan is None or plan.record.tier == "torch":
            return original.call_boxed(keyset, A, upper=upper, check_errors=check_errors)
        results = apply(A, plan.run, options) if A.requires_grad else plan.run((A, None))
        records.write(plan.record)
        if check_errors:
            check_info("cholesky_ex", results[1])
        return results

    return kernel


def replacement(original: Any, read: Callable[..., Request], out_names: tuple[str, ...], name: str) -> Any:
    wraps = name == "cholesky_solve.out"  # torch's own calls `cholesky_solve`, and copies the result

    def kernel(keyset: torch.DispatchKeySet, *arguments: Any, **options: Any) -> Any:
        outs = {each: options.pop(each) for each in out_names} if out_names else {}
        plan = None
        if request := None if torchs_own.active else read(*arguments, **options):
            op, inputs, ours = request
            if outs:
                plan = plan_for_outs(op, inputs, ours, wraps, *outs.values())
            else:
                plan = plan_for(op, ours, None, *map(describe, inputs))
        if plan is None and wraps:  # torch deals with `out`, and the solve itself still runs here
            return original.call_boxed(keyset, *arguments, **options, **outs)
        if plan is None or plan.record.tier == "torch":
            if plan is not None:
                records.write(plan.record)
                retry_if_due(plan.run)  # as the plan's runner would have
            return torchs_own(original.call_boxed, keyset, *arguments, **options, **outs)

        results = plan.run(inputs, *outs.values())
        records.write(plan.record)
        if options.get("check_errors"):
            check_info("cholesky_ex", results[1])
        return results if len(results) > 1 else results[0]

    return kernel
