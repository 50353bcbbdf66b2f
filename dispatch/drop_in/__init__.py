"""`install` and `uninstall`: put this library behind torch's own CUDA operators.

The replacements sit below autograd, `vmap` and autocast, so torch's own rules for those still hold, and compiled
code reaches them too. `derivatives` has what is added in autograd's own layer, and `plans` finds the plans.
"""

import os
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor

from dispatch import records
from dispatch.bridge.failures import check_info
from dispatch.call import Inputs, Op
from dispatch.drop_in import plans
from dispatch.drop_in.derivatives import replace_derivatives
from dispatch.drop_in.plans import installed_tier, plan_for, plan_for_outs
from dispatch.ops.cholesky_inverse import CHOLESKY_INVERSE
from dispatch.ops.cholesky_solve import CHOLESKY_SOLVE
from dispatch.ops.factor import FACTOR
from dispatch.ops.solve_triangular import SOLVE_TRIANGULAR
from dispatch.planning.checks import check_flag
from dispatch.planning.execution import describe
from dispatch.planning.selection import retry_if_due
from dispatch.runtime.internals import unregister
from dispatch.tiers.torch_tier import torchs_own

Request = tuple[Op, Inputs, tuple[Any, ...]] | None  # as `execution.run` takes them; None to leave the call to torch

DISPATCH_KEY = "CUDA" if torch.backends.cuda.is_built() else None

_library: torch.library.Library | None = None
_lock = threading.Lock()


def install(*, wait: bool = True) -> AbstractContextManager[object]:
    """Route `torch.linalg.cholesky`, `cholesky_ex` and `solve_triangular`, `torch.cholesky_solve` and
    `torch.cholesky_inverse` on CUDA tensors to this library, in the whole process. A second call only sets `wait`.

    With `wait=False`, a call whose kernels are not compiled yet goes to torch's own, while other processes compile
    them. The last bits of results may then differ from run to run. `torch.use_deterministic_algorithms` makes it wait.

    The result can be used in a `with` statement, whose end puts back the state before this call.
    """
    check_flag("install", "wait", wait)
    if not wait and os.name != "posix":
        raise NotImplementedError("install: wait=False needs POSIX processes. Run `python -m dispatch --warm` instead.")
    undo = ExitStack()
    undo.callback(switch, *switch(True, wait))
    return undo


def uninstall() -> None:
    """Give torch its own kernels back. Does nothing if they were not replaced."""
    switch(False, True)


def switch(installed: bool, wait: bool) -> tuple[bool, bool]:
    """Returns the state before."""
    global _library
    with _lock:
        before = _library is not None, plans.waits
        plans.waits = wait
        if installed and _library is None and DISPATCH_KEY is not None:
            _library = replace_operators(DISPATCH_KEY)
        elif not installed and _library is not None:
            unregister(_library)
            _library = None
    return before


def cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> Request:
    return FACTOR, (A, None), ("cholesky_ex", upper, "full", installed_tier())


def solve_triangular(T: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Request:
    if T.is_neg() or B.is_neg():  # this operator alone is handed lazily negated views
        return None
    return SOLVE_TRIANGULAR, (T, B), (upper, left, unitriangular, installed_tier())


def cholesky_solve(B: Tensor, L: Tensor, upper: bool = False) -> Request:
    return CHOLESKY_SOLVE, (L, B), (upper, installed_tier())


def cholesky_inverse(L: Tensor, upper: bool = False) -> Request:
    return CHOLESKY_INVERSE, (L,), (upper, installed_tier())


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
        replace_derivatives(library, dispatch_key, {operator: read for operator, read, _ in OPERATORS})
    return library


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
