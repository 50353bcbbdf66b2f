"""Our derivatives in torch's autograd layer, for eager calls on plain tensors. All others keep torch's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dispatch import records
from dispatch.bridge.failures import check_info
from dispatch.bridge.tensors import are_final, has_tangent, is_plain
from dispatch.call import Results, Runner
from dispatch.drop_in.plans import installed_tier, plan_for
from dispatch.ops.factor import FACTOR
from dispatch.planning.execution import describe
from dispatch.tiers.torch_tier import torchs_own


def replace_derivatives(library: torch.library.Library, dispatch_key: str) -> None:
    original = torch.library.get_kernel("aten::linalg_cholesky_ex", key := f"Autograd{dispatch_key}")
    library.impl("linalg_cholesky_ex", with_our_derivative(original), key, with_keyset=True)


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
        options, plan = ("cholesky_ex", upper, "full", installed_tier()), None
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
