"""Raising for a matrix that failed, as an operator with an effect: a compiler may not drop it, or put it in a graph."""

from typing import Any

import torch

from dispatch.operators.registry import LIBRARY, Tensor
from dispatch.ragged import BAD_SIZE
from dispatch.sharded import is_sharded, whole_if_any
from dispatch.tensors import is_plain


def check_info(op: str, info: torch.Tensor) -> None:
    """Synchronises. A bad size comes first, as a caller may catch a LinAlgError and try again.

    That error's text is torch's, word for word, because callers match it.
    """
    if info.is_meta or not info.any():
        return
    if len(bad := (info == BAD_SIZE).nonzero()):
        name = f"sizes[{', '.join(map(str, bad[0].tolist()))}]" if info.dim() else "sizes"
        raise ValueError(f"{op}: {name} is negative or larger than the order of A. Pass sizes from 0 to A.shape[-1].")
    member = int(info.flatten().nonzero()[0])
    where = f"(Batch element {member}): " if info.dim() else ""
    raise torch.linalg.LinAlgError(
        f"linalg.{op}: {where}The factorization could not be completed because the input is not positive-definite "
        f"(the leading minor of order {int(info.flatten()[member])} is not positive-definite)."
    )


def raise_failures(op: str, info: Tensor) -> None:
    """Synchronises."""
    if is_plain(info):
        check_info(op, info)
    elif not is_sharded(info):
        torch.ops.gluon_cholesky.raise_failures(op, info)
    elif (whole := whole_if_any(info)) is not None:
        raise_failures(op, whole)


def under_vmap(_: Any, in_dims: tuple[None, int], op: str, info: Tensor) -> tuple[None, None]:
    raise_failures(op, info.movedim(in_dims[1], 0))
    return None, None


LIBRARY.define(
    "raise_failures(str op, Tensor info) -> ()", tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)
)
LIBRARY.impl("raise_failures", check_info, "CompositeExplicitAutograd")
LIBRARY._register_effectful_op("gluon_cholesky::raise_failures", torch.library.EffectType.ORDERED)
torch.library.register_fake("gluon_cholesky::raise_failures", lambda op, info: None, lib=LIBRARY)
torch.library.register_vmap("gluon_cholesky::raise_failures", under_vmap, lib=LIBRARY)
