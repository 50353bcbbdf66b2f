"""Run a checked call on plain tensors: find its plan, give the results a place, and write the record."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from dispatch import records
from dispatch.checks import check_info
from dispatch.plans import Plan, plan_for
from dispatch.problem import member_stride, placement_of
from dispatch.records import Record

Options = tuple[str, bool, str, str | None]  # op, upper, precision, tier

PIECES = 8


def plan_call(A: torch.Tensor, out: torch.Tensor | None, options: Options) -> Plan:
    op, upper, precision, tier = options
    placement = None if out is None else placement_of(out)
    return plan_for(op, A.shape, A.dtype, A.device, placement_of(A), placement, upper, precision, tier)


def factor_new(A: torch.Tensor, options: Options, check_errors: bool) -> tuple[torch.Tensor, torch.Tensor]:
    record, run = plan_call(A, None, options)
    results = run(A, None)
    records.write(record)
    if check_errors:
        check_info(record.op, results[1])
    return results


def factor_into(A: torch.Tensor, out: torch.Tensor, options: Options) -> torch.Tensor:
    """Returns `info`."""
    if out.shape != A.shape:
        plan_call(A, None, options)  # raises, if it is going to, while `out` is untouched
        out.resize_(A.shape)
    if is_writable(out, A):
        record, run = plan_call(A, out, options)
        _, info = run(A, out)
        torch.autograd.graph.increment_version(out)  # autograd cannot see a kernel's writes
    else:
        record, info = explain_call(A, out, options), A.new_empty(A.shape[:-2], dtype=torch.int32)
        for source, target, target_info in pieces(A, out, info):
            factor, piece_info = plan_call(source, None, options).run(source, None)
            target.copy_(factor)
            target_info.copy_(piece_info)
            del factor  # before the next one is made
    records.write(record)
    return info


def explain_call(A: torch.Tensor, out: torch.Tensor | None, options: Options) -> Record:
    """Makes every plan that the call needs, so that none can fail after the first launch."""
    if out is None or out.shape != A.shape:
        return plan_call(A, None, options).record
    if is_writable(out, A):
        return plan_call(A, out, options).record
    parts = [plan_call(source, None, options).record for source, _ in pieces(A, out)]
    kernels = tuple(dict.fromkeys(kernel for part in parts for kernel in part.kernels))
    return replace(parts[0], shape=tuple(A.shape), kernels=kernels)


def pieces(A: torch.Tensor, out: torch.Tensor, *others: torch.Tensor) -> Iterable[tuple[torch.Tensor, ...]]:
    """Parts of the batch, so that a temporary factor is small. Tensors that overlap must be done whole."""
    if A.shape[:-2].numel() <= 1 or overlap(A, out):
        return [(A, out, *others)]
    axis = max(range(A.dim() - 2), key=A.size)
    return zip(*(tensor.chunk(PIECES, axis) for tensor in (A, out, *others)), strict=True)


def is_writable(out: torch.Tensor, A: torch.Tensor) -> bool:
    """Whether kernels can write straight to `out`. They can replace A, but not a shifted or turned view of it."""
    if out.is_neg() or placement_of(out) is None:
        return False
    return member_stride(out.shape, out.stride()) is not None and not overlap(A, out)


def overlap(A: torch.Tensor, out: torch.Tensor) -> bool:
    """Whether two tensors may share memory without being the same view of it."""
    if placement_of(A) is None or placement_of(out) is None:
        return True
    if A.data_ptr() == out.data_ptr() and A.stride() == out.stride():
        return False
    return A.data_ptr() < end_of(out) and out.data_ptr() < end_of(A)


def end_of(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()
