"""`cholesky`, `cholesky_ex` and `explain`."""

from typing import NamedTuple

import torch

from dispatch.checks import check_info, check_options, check_out, check_sizes, check_tensor, check_writable
from dispatch.execution import Options, explain_call, factor_into, factor_new
from dispatch.gradients import Cholesky, is_tracked
from dispatch.records import Record
from dispatch.runners import Place, Sizes
from dispatch.tiers import pinned_tier


class CholeskyResult(NamedTuple):
    L: torch.Tensor
    info: torch.Tensor


def cholesky(
    A: torch.Tensor,
    *,
    upper: bool = False,
    out: torch.Tensor | None = None,
    tier: str | None = None,
    precision: str = "full",
    sizes: torch.Tensor | None = None,
) -> torch.Tensor:
    """The factor L with A = L Lᴴ, or with `upper` the factor U with A = Uᴴ U, of each matrix in A of shape (..., n, n).

    Only the named triangle of A is used. `out` may be A itself. `tier` pins "gluon", "triton" or "torch".
    With `sizes`, of the batch's shape, each matrix is just its leading rows and columns, and the rest of its factor
    is the identity.

    Raises `torch.linalg.LinAlgError` if a matrix is not positive definite, and synchronises to find that out.
    """
    return _factor("cholesky", A, upper, True, out, None, tier, precision, sizes)[0]


def cholesky_ex(
    A: torch.Tensor,
    *,
    upper: bool = False,
    check_errors: bool = False,
    out: tuple[torch.Tensor, torch.Tensor] | None = None,
    tier: str | None = None,
    precision: str = "full",
    sizes: torch.Tensor | None = None,
) -> CholeskyResult:
    """Like `cholesky`, but returns `(L, info)` and does not synchronise unless `check_errors` is set.

    `info` is 0 for a matrix that was factored, and otherwise the order of its first leading minor that is not
    positive definite. That matrix's L is meaningless; the others are right. It is -1 for a size outside 0 to n.
    """
    if out is None:
        L = info = None
    elif isinstance(out, (tuple, list)) and len(out) == 2 and out[0] is not None and out[1] is not None:
        L, info = out
    else:
        raise TypeError(f"cholesky_ex: out must be two tensors, not this {type(out).__name__}. Pass out=(L, info).")
    return CholeskyResult._make(_factor("cholesky_ex", A, upper, check_errors, L, info, tier, precision, sizes))


def explain(
    A: torch.Tensor,
    *,
    upper: bool = False,
    out: torch.Tensor | None = None,
    tier: str | None = None,
    precision: str = "full",
    sizes: torch.Tensor | None = None,
) -> Record:
    """The record that `cholesky` would write. Compiles its kernels, but launches nothing and records nothing."""
    options = _checked("cholesky", A, upper, out, tier, precision, sizes)
    return explain_call(A, sizes, out, options)


def _checked(
    op: str, A: torch.Tensor, upper: bool, out: Place, tier: str | None, precision: str, sizes: Sizes
) -> Options:
    check_tensor(op, "A", A)
    check_options(op, upper, precision)
    if sizes is not None:
        check_sizes(op, sizes, A)
    if out is not None:
        if out is A:
            check_writable(op, "out", out)
        else:
            check_out(op, "out", out, A.shape, A.dtype, A.device)
        if is_tracked(A) or (out is not A and is_tracked(out)):
            raise RuntimeError(f"{op}: out= does not support automatic differentiation or vmap. Leave out `out`.")
    return op, upper, precision, pinned_tier(tier)


def _factor(
    op: str, A: torch.Tensor, upper: bool, check_errors: bool, out: torch.Tensor | None, out_info: torch.Tensor | None,
    tier: str | None, precision: str, sizes: Sizes,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    if torch.compiler.is_dynamo_compiling():  # raw launches cannot be traced: break the graph and run eagerly
        return torch.compiler.disable(_factor)(op, A, upper, check_errors, out, out_info, tier, precision, sizes)
    options = _checked(op, A, upper, out, tier, precision, sizes)
    if A.is_neg():  # a lazily negated view, whose memory holds the opposite values
        A = A.resolve_neg()
    if out is None:
        if is_tracked(A):  # the caller may refill `sizes` before the backward pass
            return Cholesky.apply(A, None if sizes is None else sizes.to(torch.int64, copy=True), options, check_errors)
        return factor_new(A, sizes, options, check_errors)
    info = factor_into(A, sizes, out, out_info, options)
    if check_errors:
        check_info(op, info)
    return out, info
