"""Reduced precision for a caller who synchronises anyway: members that break down are redone at full precision."""

import torch

from dispatch import records
from dispatch.execution import Options, plan_into, plan_new
from dispatch.outputs import increment_version, overlap
from dispatch.program import Place, Results, Sizes
from dispatch.ragged import as_kernels_take
from dispatch.records import Record, combined
from dispatch.selection import Plan


def factor_or_redo(A: torch.Tensor, sizes: Sizes, out: Place, options: Options) -> Results:
    """The factor is `out` only if that leaves A whole for a second try. Otherwise the caller has to copy it."""
    if sizes is not None:
        sizes = as_kernels_take(sizes if out is None else sizes.clone())  # `out` may share its memory
    direct: Plan | None = None
    if out is not None and out.shape == A.shape and not overlap(A, out, may_coincide=False):
        direct = plan_into(A, sizes, out, options)
    record, run = direct or plan_new(A, sizes, options)
    L, info = run(A, None if direct is None else out, None, sizes)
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
        whole.run(A, L, info, sizes)
        return [whole.record]
    ran = []
    for members in torch.tensor(failed, device=A.device).split(max(1, info.numel() // 2)):
        index = torch.unravel_index(members, info.shape)
        part, own = A[index].contiguous(), None if sizes is None else sizes[index]
        plan = plan_into(part, own, part, full)
        assert plan is not None
        L[index], info[index] = plan.run(part, part, None, own)
        ran.append(plan.record)
        del part  # before the next one is made
    return ran
