"""Derivatives of the factor, on torch operations, with torch's convention that A and its gradient are Hermitian."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from dispatch.execution import Options, factor_new
from dispatch.ragged import within
from dispatch.runners import Results, Sizes


def is_tracked(tensor: torch.Tensor) -> bool:
    """Whether backward mode, forward mode or a `torch.func` transform would notice a kernel's raw writes."""
    if torch._C._are_functorch_transforms_active() or (tensor.requires_grad and torch.is_grad_enabled()):
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def pull_back(L: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """L⁻ᴴ S L⁻¹, where S is the Hermitian matrix whose lower triangle is half that of Lᴴ gradient."""
    lower = (L.mH @ gradient).tril()
    inner = torch.linalg.solve_triangular(L.mH, (lower + lower.tril(-1).mH) / 2, upper=True)
    return torch.linalg.solve_triangular(L, inner, upper=False, left=False)


def push_forward(L: torch.Tensor, tangent: torch.Tensor) -> torch.Tensor:
    """L T, where T is the lower triangle of L⁻¹ tangent L⁻ᴴ with its diagonal halved."""
    inner = torch.linalg.solve_triangular(L, tangent, upper=False)
    inner = torch.linalg.solve_triangular(L.mH, inner, upper=True, left=False)
    return L @ ((inner.tril() + inner.tril(-1)) / 2)


def at_full_precision(
    formula: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], L: torch.Tensor, other: torch.Tensor
) -> torch.Tensor:
    """Autocast and TF32 would lower the products' precision. The TF32 switch is global, so widen instead."""
    backend = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(L.device.type)
    lowered = backend is not None and backend.matmul.fp32_precision not in ("none", "ieee")
    dtype = torch.promote_types(L.dtype, torch.float64) if lowered else L.dtype
    if not torch.amp.is_autocast_available(L.device.type):
        return formula(L, other)
    with torch.autocast(L.device.type, enabled=False):
        return formula(L.to(dtype), other.to(dtype)).to(L.dtype)


def without_padding(derivative: torch.Tensor, sizes: Sizes) -> torch.Tensor:
    """Applied before a formula, so that NaN in the padding stays out, and after it, for a member that failed."""
    return derivative if sizes is None else derivative.where(within(sizes, derivative.shape[-1]), 0)


class Cholesky(torch.autograd.Function):
    @staticmethod
    def forward(A: torch.Tensor, sizes: Sizes, options: Options, check_errors: bool) -> Results:
        return factor_new(A, sizes, options, check_errors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
        _, sizes, (_, ctx.upper, _, _), _ = inputs
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(output[0], sizes)
        ctx.save_for_forward(output[0], sizes)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        factor, sizes = ctx.saved_tensors
        gradient = without_padding(gradients[0], sizes)
        lower = (factor.mH, gradient.mH) if ctx.upper else (factor, gradient)
        return without_padding(at_full_precision(pull_back, *lower), sizes), None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor) -> tuple[torch.Tensor, None]:
        factor, sizes = ctx.saved_tensors
        with forward_ad._set_fwd_grad_enabled(True):  # torch turns it off here, which an outer jvp would not notice
            tangent = without_padding(tangents[0], sizes)
            lower = (factor.mH, tangent.mH) if ctx.upper else (factor, tangent)
            result = without_padding(at_full_precision(push_forward, *lower), sizes)
            return result.mH if ctx.upper else result, None

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Any, tuple[int, int]]:
        def batched(tensor: torch.Tensor, dim: int | None) -> torch.Tensor:
            return tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

        A, sizes, *rest = inputs
        sizes = None if sizes is None else batched(sizes, in_dims[1])
        return Cholesky.apply(batched(A, in_dims[0]), sizes, *rest), (0, 0)
