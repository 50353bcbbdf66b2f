"""Run a checked call on plain tensors: find its plan, give the results a place, and write the record."""

import functools
from collections.abc import Iterable
from dataclasses import replace

import torch

from dispatch import records
from dispatch.checks import check_info, check_out_info
from dispatch.plans import Plan, plan_for
from dispatch.problem import Placement, member_stride, placement_of
from dispatch.records import Record
from dispatch.runners import Place, Results

Options = tuple[str, bool, str, str | None]  # op, upper, precision, tier

PIECES = 8
increment_version = torch._C._increment_version
shares_storage = vars(torch._C)["_is_alias_of"]  # comparing storages would first make a Python object of each


def plan_new(A: torch.Tensor, options: Options) -> Plan:
    op, upper, precision, tier = options
    return plan_for(op, A.shape, A.dtype, A.device, placement_of(A), None, upper, precision, tier)


def plan_into(A: torch.Tensor, out: torch.Tensor, options: Options) -> Plan | None:
    """None unless kernels can write straight to `out`. They can replace A, but not a shifted or turned view of it."""
    op, upper, precision, tier = options
    shape, source = A.shape, placement_of(A)
    target = source if out is A else placement_of(out)
    if target is None or (len(shape) > 3 and member_stride(shape, target[0]) is None):
        return None
    if out is not A and (out.is_neg() or overlap(A, source, out, target)):
        return None
    return plan_for(op, shape, A.dtype, A.device, source, target, upper, precision, tier)


def factor_new(A: torch.Tensor, options: Options, check_errors: bool) -> Results:
    record, run = plan_new(A, options)
    results = run(A, None, None)
    records.write(record)
    if check_errors:
        check_info(record.op, results[1])
    return results


def factor_into(A: torch.Tensor, out: torch.Tensor, out_info: Place, options: Options) -> torch.Tensor:
    """Returns `info`."""
    plan = plan_into(A, out, options) if out is A or out.shape == A.shape else None
    record = explain_call(A, out, options) if plan is None else plan.record  # raises, if at all, before any write
    direct = out_info is not None and check_out_info(record.op, out_info, record.shape[:-2], record.device)
    if plan is None and out.shape != A.shape:
        return factor_into(A, out.resize_(A.shape), out_info, options)
    if plan is not None:
        direct = direct and not (shares_storage(out_info, A) or (out is not A and shares_storage(out_info, out)))
        _, info = plan.run(A, out, out_info if direct else None)
        increment_version((out, info))  # autograd cannot see a kernel's writes
    else:
        info = A.new_empty(A.shape[:-2], dtype=torch.int32)
        for source, target, target_info in pieces(A, out, info):
            factor, piece_info = plan_new(source, options).run(source, None, None)
            target.copy_(factor)
            target_info.copy_(piece_info)
            del factor  # before the next one is made
    records.write(record)
    if out_info is None or out_info is info:
        return info
    return (out_info if out_info.shape == info.shape else out_info.resize_(info.shape)).copy_(info)


def explain_call(A: torch.Tensor, out: Place, options: Options) -> Record:
    """Makes every plan that the call needs, so that none can fail after the first launch."""
    if out is None or out.shape != A.shape:
        return plan_new(A, options).record
    if plan := plan_into(A, out, options):
        return plan.record
    parts = [plan_new(source, options).record for source, _ in pieces(A, out)]
    kernels = tuple(dict.fromkeys(kernel for part in parts for kernel in part.kernels))
    return replace(parts[0], shape=tuple(A.shape), kernels=kernels)


def pieces(A: torch.Tensor, out: torch.Tensor, *others: torch.Tensor) -> Iterable[tuple[torch.Tensor, ...]]:
    """Parts of the batch, so that a temporary factor is small. Tensors that overlap must be done whole."""
    if A.shape[:-2].numel() <= 1 or overlap(A, placement_of(A), out, placement_of(out)):
        return [(A, out, *others)]
    axis = max(range(A.dim() - 2), key=A.size)
    return zip(*(tensor.chunk(PIECES, axis) for tensor in (A, out, *others)), strict=True)


def overlap(A: torch.Tensor, source: Placement | None, out: torch.Tensor, target: Placement | None) -> bool:
    """Whether two tensors of one shape and dtype may share memory without being the same view of it."""
    if source is None or target is None:
        return True
    distance = out.data_ptr() - A.data_ptr()
    if distance == 0 and source == target:
        return False
    earlier_strides, _ = source if distance >= 0 else target
    return abs(distance) < extent(A.shape, earlier_strides) * A.element_size()


@functools.lru_cache(maxsize=1024)
def extent(shape: torch.Size, strides: tuple[int, ...]) -> int:
    """In elements, from the first to one past the last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
