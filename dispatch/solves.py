"""`solve_triangular`, `cholesky_solve`, `cholesky_inverse`, `solve`, `solve_ex` and `logdet`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from dispatch.checks import (
    MATRIX_NAMES,
    check_flag,
    check_out,
    check_precision,
    check_system,
    check_tensor,
    check_untracked,
)
from dispatch.operators import definite, triangular
from dispatch.operators.failures import raise_failures
from dispatch.outputs import deliver
from dispatch.sharded import is_sharded, shardwise
from dispatch.solve_execution import run_into
from dispatch.tensors import is_plain
from dispatch.tiers import pinned_tier

Tensor = torch.Tensor


class SolveResult(NamedTuple):
    result: Tensor
    info: Tensor


def solve_triangular(
    T: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False, out: Tensor | None = None,
    tier: str | None = None,
) -> Tensor:  # fmt: skip
    """X with T X = B, or if not `left` with X T = B. The batches of T and B broadcast.

    Only the named triangle of T is used, and with `unitriangular` not its diagonal. `out` may be B itself.
    A zero on the diagonal gives infinities or NaN, and no error.
    """
    op = "solve_triangular"
    check_flag(op, "upper", upper)
    check_flag(op, "left", left)
    check_flag(op, "unitriangular", unitriangular)
    options, tier = (upper, left, unitriangular), pinned_tier(tier)
    if out is not None and _fits_kernels(op, (T, B), out, left):
        return run_into(op, T, B, out, options, tier)
    X = _call(op, triangular.solve_triangular, (T, B), (*options, tier), left)
    return X if out is None else deliver(X, out)


def cholesky_solve(
    B: Tensor, L: Tensor, upper: bool = False, *, out: Tensor | None = None, tier: str | None = None
) -> Tensor:
    """X with A X = B, given the factor L of A, or with `upper` its factor U. `out` may be B itself."""
    op = "cholesky_solve"
    check_flag(op, "upper", upper)
    if out is not None and _fits_kernels(op, (L, B), out):
        return run_into(op, L, B, out, (upper,), pinned_tier(tier))
    X = _call(op, triangular.cholesky_solve, (L, B), (upper, pinned_tier(tier)))
    return X if out is None else deliver(X, out)


def cholesky_inverse(L: Tensor, upper: bool = False, *, out: Tensor | None = None, tier: str | None = None) -> Tensor:
    """A⁻¹, given the factor L of A, or with `upper` its factor U. `out` may be L itself."""
    op = "cholesky_inverse"
    check_flag(op, "upper", upper)
    if out is not None and _fits_kernels(op, (L,), out):
        return run_into(op, L, None, out, (upper,), pinned_tier(tier))
    Z = _call(op, triangular.cholesky_inverse, (L,), (upper, pinned_tier(tier)))
    return Z if out is None else deliver(Z, out)


def solve(A: Tensor, B: Tensor, *, tier: str | None = None, precision: str = "full") -> Tensor:
    """X with A X = B, for a positive-definite A, of which only the lower triangle is used.

    As in `torch.linalg.solve`, B is a batch of vectors if its shape is (n,) or A.shape[:-1], and otherwise of matrices.
    Raises `torch.linalg.LinAlgError` as `cholesky` does, and synchronises to find that out.

    `precision="fast"` is as accurate. It refines from a cheaper factor, where that takes less time.
    """
    return _solve("solve", A, B, precision, tier, check_errors=True).result


def solve_ex(A: Tensor, B: Tensor, *, check_errors: bool = False, tier: str | None = None) -> SolveResult:
    """Like `solve`, but returns `(result, info)` and does not synchronise unless `check_errors` is set.

    `info` is that of `cholesky_ex(A)`.
    """
    check_flag("solve_ex", "check_errors", check_errors)
    return _solve("solve_ex", A, B, "full", tier, check_errors)


def logdet(A: Tensor, *, tier: str | None = None) -> Tensor:
    """log det A, for a positive-definite A, of which only the lower triangle is used. Raises as `solve` does."""
    result, info, *_ = _call("logdet", definite.logdet, (A,), (pinned_tier(tier),))
    raise_failures("logdet", info)
    return result


def _solve(op: str, A: Tensor, B: Tensor, precision: str, tier: str | None, check_errors: bool) -> SolveResult:
    _check_tensors(op, (A, B))
    check_precision(op, precision, A.dtype)
    vectors = B.dim() == 1 or (B.dim() == A.dim() - 1 and B.shape == A.shape[:-1])
    operation = definite.solve if precision == "full" else definite.refined_solve
    X, info, *_ = _call(op, operation, (A, B.unsqueeze(-1) if vectors else B), (op, pinned_tier(tier)))
    if check_errors:
        raise_failures(op, info)
    return SolveResult(X.squeeze(-1) if vectors else X, info)


def _check_tensors(op: str, inputs: tuple[Tensor, ...]) -> None:
    check_tensor(op, MATRIX_NAMES[op], inputs[0])
    if len(inputs) > 1:
        check_tensor(op, "B", inputs[1])


def _call(
    op: str, operation: Callable[..., Any], inputs: tuple[Tensor, ...], options: tuple[Any, ...], left: bool = True
) -> Any:
    _check_tensors(op, inputs)
    if not (is_sharded(inputs[0]) or is_sharded(inputs[-1])):
        return operation(*inputs, *options)
    check_system(op, *inputs, left=left)
    named = dict(zip((MATRIX_NAMES[op], "B"), inputs, strict=False))
    return shardwise(op, lambda *shards: operation(*shards, *options), named)


def _fits_kernels(op: str, inputs: tuple[Tensor, ...], out: Tensor, left: bool = True) -> bool:
    """Checks a call with `out`, and says whether kernels may write to it."""
    _check_tensors(op, inputs)
    check_out(op, "out", out, check_system(op, *inputs, left=left), inputs[0].dtype, inputs[0].device)
    check_untracked(op, *inputs, out)
    return all(is_plain(tensor) for tensor in (*inputs, out))
