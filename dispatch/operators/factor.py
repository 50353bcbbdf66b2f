"""The factorization, with torch's convention that A and its gradient are Hermitian."""

from typing import Any

import torch

from dispatch.checks import check_matrices, check_sizes
from dispatch.execution import factor_new
from dispatch.operators.product import Shape, product, times
from dispatch.operators.registry import Operation, Shapes, Tensor, register
from dispatch.operators.triangular import backwards, forwards
from dispatch.program import Results, Sizes
from dispatch.ragged import within
from dispatch.redo import factor_or_redo
from dispatch.solve_execution import run_derivative
from dispatch.tensors import are_final


def without_padding(derivative: Tensor, sizes: Sizes) -> Tensor:
    """Applied before a formula, so that NaN in the padding stays out, and after it, for a member that failed."""
    return derivative if sizes is None else derivative.where(within(sizes, derivative.shape[-1]), 0)


class Factor(Operation):
    schema = "factor(Tensor A, Tensor? sizes, str op, bool upper, str precision, str? tier) -> (Tensor, Tensor)"
    operands = 2

    @staticmethod
    def compute(A: Tensor, sizes: Sizes, op: str, upper: bool, precision: str, tier: str | None) -> Results:
        if sizes is not None:
            check_sizes(op, sizes, A)
        return factor_new(A, sizes, (op, upper, precision, tier))

    @staticmethod
    def shapes(A: Tensor, sizes: Sizes, op: str, *_: object) -> Shapes:
        check_matrices(op, "A", A.shape, A.dtype)
        return [(A.shape, A.dtype), (A.shape[:-2], torch.int32)]

    @staticmethod
    def keep(A: Tensor, sizes: Sizes, L: Tensor, info: Tensor) -> list[Tensor | None]:
        return [L, sizes]

    @staticmethod
    def pull_back(
        L: Tensor, sizes: Sizes, op: str, upper: bool, precision: str, tier: str | None, G: Tensor, *_: Shape
    ) -> list[Tensor | None]:
        """L⁻ᴴ S L⁻¹, where S is the Hermitian matrix whose lower triangle is half that of Lᴴ G."""
        G = without_padding(G, sizes)
        if are_final(L, G) and (planned := run_derivative("cholesky_backward", upper, tier, L, G)):
            return [without_padding(planned[0], sizes), None]
        L, G = (L.mH, G.mH) if upper else (L, G)
        S = product(L.mH, G, 0.5, "mirrored", True, tier)
        return [without_padding(backwards(L, backwards(L, S.mH, tier).mH, tier), sizes), None]

    @staticmethod
    def push_forward(
        L: Tensor, sizes: Sizes, op: str, upper: bool, precision: str, tier: str | None, dA: Tensor, _: None
    ) -> Tensor:
        """L T, where T is the lower triangle of L⁻¹ dA L⁻ᴴ with its diagonal halved."""
        dA = without_padding(dA, sizes)
        L, dA = (L.mH, dA.mH) if upper else (L, dA)
        inner = forwards(L, forwards(L, dA.mH, tier).mH, tier)
        dL = without_padding(times(L, (inner.tril() + inner.tril(-1)) / 2, tier), sizes)
        return dL.mH if upper else dL

    @classmethod
    def vmap(cls, info: Any, in_dims: tuple[int | None, ...], *arguments: Any) -> tuple[Any, Any]:
        """`sizes` does not broadcast."""

        def batched(tensor: Tensor, dim: int | None) -> Tensor:
            return tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

        A, sizes, *options = arguments
        sizes = None if sizes is None else batched(sizes, in_dims[1])
        return cls.call(batched(A, in_dims[0]), sizes, *options), (0, 0)


factor = register(Factor)


class SureFactor(Factor):
    """At reduced precision, with the members that break down redone."""

    schema = f"sure_{Factor.schema}"
    synchronises = True

    @staticmethod
    def compute(A: Tensor, sizes: Sizes, op: str, upper: bool, precision: str, tier: str | None) -> Results:
        if sizes is not None:
            check_sizes(op, sizes, A)
        return factor_or_redo(A, sizes, None, (op, upper, precision, tier))


sure_factor = register(SureFactor)
