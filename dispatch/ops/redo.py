"""Reduced precision for a caller who synchronises anyway: members that break down are redone at full precision."""

from typing import Any

import torch

from dispatch import records
from dispatch.bridge.outputs import overlap
from dispatch.ops.factor import FACTOR, Factor, Options
from dispatch.ops.factor_into import plan_into
from dispatch.ops.ragged import Sizes
from dispatch.planning.checks import check_sizes
from dispatch.planning.execution import plan
from dispatch.records import Record, combined
from dispatch.runtime.internals import increment_version
from dispatch.runtime.program import Inputs, Place, Results


class SureFactor(Factor):
    schema = f"sure_{Factor.schema}"
    synchronises = True

    def compute(self, inputs: Inputs, options: Any, tracked: bool = True) -> Results:
        A, sizes = inputs
        if sizes is not None:
            check_sizes(options[0], sizes, A)
        return factor_or_redo(A, sizes, None, options)


SURE_FACTOR = SureFactor()


def factor_or_redo(A: torch.Tensor, sizes: Sizes, out: Place, options: Options) -> Results:
    """The factor is `out` only if that leaves A whole for a second try. Otherwise the caller has to copy it."""
    if sizes is not None:
        sizes = sizes.to(torch.int64, copy=out is not None)  # `out` may share its memory
    direct = None
    if out is not None and out.shape == A.shape and not overlap(A, out, may_coincide=False):
        direct = plan_into(A, sizes, out, options)
    record, run = direct or plan(FACTOR, (A, sizes), options)
    L, info = run((A, sizes), None if direct is None else out)
    increment_version((L,))  # autograd cannot see a kernel's writes
    if is_reduced(record) and (failed := (info.flatten() > 0).nonzero().flatten().tolist()):
        op, upper, _, tier = options
        record = combined(record, redo(A, sizes, L, info, failed, (op, upper, "full", tier)), redone=tuple(failed))
    records.write(record)
    return L, info


def is_reduced(record: Record) -> bool:
    return record.details.get("arithmetic", "full") != "full"


def redo(
    A: torch.Tensor, sizes: Sizes, L: torch.Tensor, info: torch.Tensor, failed: list[int], full: Options
) -> list[Record]:
    """`failed` counts members as if the batch were flat. Half a batch at a time is copied out, to bound the scratch."""
    if len(failed) == info.numel() and (whole := plan_into(A, sizes, L, full)):
        whole.run((A, sizes), L, info)
        return [whole.record]
    ran = []
    for members in torch.tensor(failed, device=A.device).split(max(1, info.numel() // 2)):
        index = torch.unravel_index(members, info.shape)
        part, own = A[index].contiguous(), None if sizes is None else sizes[index]
        record, run = plan(FACTOR, (part, own), full, part)
        L[index], info[index] = run((part, own), part)
        ran.append(record)
        del part  # before the next one is made
    return ran
