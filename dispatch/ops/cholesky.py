"""`cholesky`, `cholesky_ex` and `explain`: their checks, and which way a call takes to `factor.Factor`."""

from typing import NamedTuple

import torch
from torch import Tensor

from dispatch.bridge.failures import raise_failures
from dispatch.bridge.sharded import is_sharded, local_shards, operands_of
from dispatch.bridge.tensors import any_tracked, are_plain, deliver
from dispatch.call import Place, Record, Results, Sizes
from dispatch.ops.factor import FACTOR, Factor, Options
from dispatch.ops.factor_into import SURE_FACTOR, factor_into, factor_or_redo, is_reduced, plan_into
from dispatch.planning import checks
from dispatch.planning.execution import plan_for, run
from dispatch.runtime.program import contiguous_strides
from dispatch.tiers import Tier, pinned_tier


class CholeskyResult(NamedTuple):
    L: Tensor
    info: Tensor


def cholesky(
    A: Tensor,
    *,
    upper: bool = False,
    out: Tensor | None = None,
    tier: str | None = None,
    precision: str = "full",
    sizes: Tensor | None = None,
) -> Tensor:
    """The factor L with A = L Lᴴ, or with `upper` the factor U with A = Uᴴ U, of each matrix in A of shape (..., n, n).

    Only the named triangle of A is used. `out` may be A itself. `tier` pins "gluon", "triton" or "torch".
    With `sizes`, of the batch's shape, each matrix is just its leading rows and columns, and the rest of its factor
    is the identity.

    For float32, `precision` may be "fast" (about three digits) or "coarse" (5%, for preconditioners). Matrices on which
    that breaks down are redone at full precision, and the record names them. A matrix that is indefinite by less than
    the precision's error can pass.

    Raises `torch.linalg.LinAlgError` if a matrix is not positive definite, and synchronises to find that out.
    """
    options = _checked("cholesky", A, upper, out, tier, precision, sizes)
    return _factor(A, sizes, out, None, options, check_errors=True)[0]


def cholesky_ex(
    A: Tensor,
    *,
    upper: bool = False,
    check_errors: bool = False,
    out: tuple[Tensor, Tensor] | None = None,
    tier: str | None = None,
    precision: str = "full",
    sizes: Tensor | None = None,
) -> CholeskyResult:
    """Like `cholesky`, but returns `(L, info)` and does not synchronise unless `check_errors` is set.

    `info` is 0 for a matrix that was factored, and otherwise the order of its first leading minor that is not
    positive definite. That matrix's L is meaningless; the others are right. It is -1 for a size outside 0 to n.
    At reduced precision it also reports a matrix that broke down, which only `check_errors` would redo.
    """
    checks.check_flag("cholesky_ex", "check_errors", check_errors)
    if out is None:
        L = info = None
    elif isinstance(out, (tuple, list)) and len(out) == 2 and out[0] is not None and out[1] is not None:
        L, info = out
    else:
        raise TypeError(f"cholesky_ex: out must be two tensors, not this {type(out).__name__}. Pass out=(L, info).")
    options = _checked("cholesky_ex", A, upper, L, tier, precision, sizes)
    return CholeskyResult._make(_factor(A, sizes, L, info, options, check_errors))


def explain(
    A: Tensor,
    *,
    upper: bool = False,
    out: Tensor | None = None,
    tier: str | None = None,
    precision: str = "full",
    sizes: Tensor | None = None,
) -> Record:
    """The record that `cholesky` would write. Compiles its kernels, but launches nothing and records nothing."""
    options = _checked("cholesky", A, upper, out, tier, precision, sizes)
    if is_sharded(A):
        A = local_shards("cholesky", operands_of(FACTOR, (A, None)))[0]
    if not are_plain(A):  # it has no address, so take an aligned one
        place = A.device, 0, False
        ragged = None if sizes is None else (A.shape[:-2], contiguous_strides(A.shape[:-2]), torch.int64, *place)
        return plan_for(FACTOR, options, None, (A.shape, A.stride(), A.dtype, *place), ragged).record
    if sizes is not None and not are_plain(sizes):
        sizes = A.new_empty(A.shape[:-2], dtype=torch.int64)
    return plan_into(A, sizes, out if out is not None and are_plain(out) else None, options).record


def _checked(op: str, A: Tensor, upper: bool, out: Place, tier: Tier, precision: str, sizes: Sizes) -> Options:
    checks.check_tensor(op, "A", A)
    checks.check_flag(op, "upper", upper)
    if precision != "full":
        checks.check_precision(op, precision, A.dtype)
    if sizes is not None:
        checks.check_tensor(op, "sizes", sizes)
        checks.check_sizes(op, sizes, A)
    if out is not None:
        if out is A:
            checks.check_writable(op, "out", out)
        else:
            checks.check_out(op, "out", out, A.shape, A.dtype, A.device)
        checks.check_untracked(op, A, out)
    return op, upper, precision, pinned_tier(tier)


def _factor(A: Tensor, sizes: Sizes, out: Place, out_info: Place, options: Options, check_errors: bool) -> Results:
    op, _, precision, _ = options
    plain = are_plain(A, sizes)
    may_redo = check_errors and precision != "full"
    writable = out is not None and plain and (out is A or are_plain(out))
    if out is None and plain and not any_tracked(A) and not may_redo:
        results = run(FACTOR, (A, sizes), options)  # the usual way
    elif out is not None and writable and not (may_redo and is_reduced(plan_into(A, sizes, out, options).record)):
        results = out, factor_into(A, sizes, out, out_info, options)
    else:
        if out is not None and out_info is not None:
            checks.check_out(op, "out's info", out_info, A.shape[:-2], torch.int32, A.device)
            if are_plain(out, out_info):
                checks.check_apart(op, out, out_info)
        operator = SURE_FACTOR if may_redo else FACTOR
        L, info = factor_or_redo(A, sizes, out, options) if writable else _by_operator(operator, A, sizes, options)
        results = deliver(L, out), deliver(info, out_info)
    if check_errors:
        raise_failures(op, results[1])
    return results


def _by_operator(operation: Factor, A: Tensor, sizes: Sizes, options: Options) -> Results:
    if is_sharded(A) or is_sharded(sizes):
        return operation.for_user((A, sizes), options)
    # The caller may refill `sizes` before the backward pass.
    return operation(A, None if sizes is None else sizes.to(torch.int64, copy=True), *options)
