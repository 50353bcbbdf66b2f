"""Our derivatives in torch's autograd layer, where they are faster or torch's are wrong. All other calls keep torch's.

    the factorization's backward pass                       in eager code, on plain tensors
    the solves' backward passes                             the same, from LEAST_ENTRIES on
    forward mode of `cholesky_solve`, `cholesky_inverse`    always

A call that nothing tracks is answered from here too, which saves it a second entry into Python.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from dispatch import records
from dispatch.bridge.failures import check_info
from dispatch.bridge.operator import Operator
from dispatch.bridge.tensors import ORDINARY, are_final, are_plain, has_tangent, in_dual_level
from dispatch.call import Inputs, Results, Runner
from dispatch.drop_in.gradients import GRADIENTS, torch_fills_the_triangle
from dispatch.drop_in.plans import installed_tier, plan_for
from dispatch.ops.factor import FACTOR
from dispatch.ops.solve_triangular import SOLVE_TRIANGULAR
from dispatch.planning.execution import describe
from dispatch.runtime.internals import dispatch_modes, transforms_active
from dispatch.tiers.torch_tier import torchs_own

# batch x n², after broadcasting. Below this a backward pass waits for the host, and torch's C++ is quicker.
LEAST_ENTRIES = 1 << 22


def replace_derivatives(library: torch.library.Library, dispatch_key: str, readers: dict[str, Any]) -> None:
    """`readers` has, for each operator of torch, the function that turns its arguments into ours."""
    torch_fills_the_triangle()  # now, as a backward pass may run under a transform or in a CUDA graph
    for name, read in readers.items():
        original = torch.library.get_kernel(f"aten::{name}", key := f"Autograd{dispatch_key}")
        kernel = with_our_derivative(original) if name == "linalg_cholesky_ex" else with_our_solve(original, read)
        library.impl(name, kernel, key, with_keyset=True)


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
    """Stands in torch's autograd layer. Takes only a plain A that has no tangent and gets our kernels.

    A complex one keeps torch's formula for its gradient, whose solves run here all the same.
    """
    apply = super(torch.autograd.Function, InstalledFactor).apply  # type: ignore[misc]

    def kernel(keyset: torch.DispatchKeySet, A: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
        options, plan = ("cholesky_ex", upper, "full", installed_tier()), None
        if not torchs_own.active and are_plain(A) and not has_tangent(A) and not (A.requires_grad and A.is_complex()):
            plan = plan_for(FACTOR, options, None, describe(A), None)
        if plan is None or plan.record.tier == "torch":
            return original.call_boxed(keyset, A, upper=upper, check_errors=check_errors)
        results = apply(A, plan.run, options) if A.requires_grad else plan.run((A, None))
        records.write(plan.record)
        if check_errors:
            check_info("cholesky_ex", results[1])
        return results

    return kernel


class InstalledSolve(torch.autograd.Function):
    """Any of the three solves. `compute` gives the result for the `inputs`, of which the first is the matrix."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Tensor], op: Operator, options: Any, *inputs: Tensor) -> Tensor:
        ctx.op, result = op, compute()
        op.remember(ctx, (), options, op.keep(*inputs, result), 1)
        return result

    @staticmethod
    def backward(ctx: Any, G: Tensor | None) -> tuple[Tensor | None, ...]:
        if G is None:
            return (None,) * len(ctx.needs_input_grad)
        kept, (options, _, _) = ctx.saved_tensors, ctx.state
        final = are_final(*kept, G) and kept[0].dtype == G.dtype and not G.is_complex()
        gradients = GRADIENTS[ctx.op](*kept, *options, G, kept[0].shape, final)
        return None, None, None, *(map(Tensor.detach, gradients) if final else gradients)  # torch's are no views

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        return ctx.op.jvp(ctx, *tangents[3:])


def is_large(op: Operator, inputs: Inputs, options: Any) -> bool:
    """Whether our gradient for the matrix is needed, and worth its host time. Torch has not checked the shapes yet."""
    matrix, B = inputs[0], inputs[-1]
    if not matrix.requires_grad or matrix.is_complex() or not are_plain(matrix, B) or matrix.dim() < 2 or B.dim() < 2:
        return False
    columns = B.shape[op.columns_along(*options[:-1]) or -1]
    return columns > 0 and max(matrix.numel(), B.numel() // columns * matrix.shape[-1]) >= LEAST_ENTRIES


def is_dual(tensor: Tensor) -> bool:
    """Asking makes a view, which a caller's subclass need not support. So one is asked only in forward mode, or by a
    tracer, which enters that mode unannounced.
    """
    is_asked = type(tensor) in ORDINARY or in_dual_level() or transforms_active() or dispatch_modes()
    return bool(is_asked) and has_tangent(tensor)


def with_our_solve(original: Any, read: Callable[..., Any]) -> Callable[..., Tensor]:
    apply = super(torch.autograd.Function, InstalledSolve).apply  # type: ignore[misc]

    def kernel(keyset: torch.DispatchKeySet, *arguments: Any, **keywords: Any) -> Tensor:
        if torchs_own.active or not (request := read(*arguments, **keywords)):
            return original.call_boxed(keyset, *arguments, **keywords)
        op, inputs, options = request
        matrix, B = inputs[0], inputs[-1]
        tracked = (matrix.requires_grad or B.requires_grad) and torch.is_grad_enabled()
        ours = is_large(op, inputs, options) if tracked else are_plain(matrix, B)
        if (ours or op is not SOLVE_TRIANGULAR) and (is_dual(matrix) or (B is not matrix and is_dual(B))):
            on_torch = partial(original.call_boxed, keyset, **keywords)
            if op is SOLVE_TRIANGULAR:  # torch's tangent is right
                return on_torch(*arguments)
            if transforms_active():
                return with_tangent(on_torch, arguments, inputs, upper=options[0])
            return apply(partial(on_torch, *arguments), op, options, *inputs)
        plan = plan_for(op, options, None, *map(describe, inputs)) if ours else None
        if plan is None or plan.record.tier == "torch":
            return original.call_boxed(keyset, *arguments, **keywords)
        result = apply(lambda: plan.run(inputs)[0], op, options, *inputs) if tracked else plan.run(inputs)[0]
        records.write(plan.record)
        return result

    return kernel


def with_tangent(on_torch: Callable[..., Tensor], arguments: Any, inputs: Inputs, upper: bool) -> Tensor:
    """`cholesky_solve` or `cholesky_inverse` with the tangent of two triangular solves. This runs between the layers of
    `torch.func`, where neither a Function nor our operators can.
    """
    primals = [forward_ad.unpack_dual(each, level=0).primal if isinstance(each, Tensor) else each for each in arguments]
    result, L = on_torch(*primals), inputs[0].mH if upper else inputs[0]
    B = inputs[1] if len(inputs) > 1 else torch.eye(L.shape[-1], dtype=L.dtype, device=L.device)
    dual = torch.linalg.solve_triangular(L.mH, torch.linalg.solve_triangular(L, B, upper=False), upper=True)
    return forward_ad.make_dual(result, forward_ad.unpack_dual(dual, level=0).tangent, level=0)
