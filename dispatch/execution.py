"""Run a checked factorization on plain tensors: find its plan, give the results a place, and write the record."""

from dataclasses import replace

import torch

from dispatch import records
from dispatch.checks import check_apart, check_out_info
from dispatch.outputs import deliver, increment_version, overlap, shares_storage
from dispatch.plans import plan_for
from dispatch.problem import member_stride, placement_of
from dispatch.program import Place, Results, Sizes
from dispatch.ragged import as_kernels_take
from dispatch.records import Record, combined
from dispatch.selection import Plan

Options = tuple[str, bool, str, str | None]  # op, upper, precision, tier

PIECES = 8


def plan_new(A: torch.Tensor, sizes: Sizes, options: Options) -> Plan:
    op, upper, precision, tier = options
    return plan_for(op, A.shape, A.dtype, A.device, placement_of(A), None, upper, precision, tier, sizes is not None)


def plan_into(A: torch.Tensor, sizes: Sizes, out: torch.Tensor, options: Options) -> Plan | None:
    """None unless kernels can write straight to `out`. They can replace A, but not a shifted or turned view of it."""
    op, upper, precision, tier = options
    shape, source = A.shape, placement_of(A)
    target = source if out is A else placement_of(out)
    if (len(shape) > 3 and member_stride(shape, target[0]) is None) or (out is not A and overlap(A, out)):
        return None
    return plan_for(op, shape, A.dtype, A.device, source, target, upper, precision, tier, sizes is not None)


def factor_new(A: torch.Tensor, sizes: Sizes, options: Options) -> Results:
    record, run = plan_new(A, sizes, options)
    results = run(A, None, None, None if sizes is None else as_kernels_take(sizes))
    records.write(record)
    return results


def factor_into(A: torch.Tensor, sizes: Sizes, out: torch.Tensor, out_info: Place, options: Options) -> torch.Tensor:
    """Returns `info`."""
    plan = plan_into(A, sizes, out, options) if out is A or out.shape == A.shape else None
    record = explain_call(A, sizes, out, options) if plan is None else plan.record  # any error precedes any write
    direct = out_info is not None and check_out_info(record.op, out_info, record.shape[:-2], record.device)
    if out_info is not None:
        check_apart(record.op, out, out_info)
    if plan is None and out.shape != A.shape:
        return factor_into(A, sizes, out.resize_(A.shape), out_info, options)
    if sizes is not None:
        overwritten = any(place is not None and shares_storage(sizes, place) for place in (out, out_info))
        sizes = as_kernels_take(sizes.clone() if overwritten else sizes)
    if plan is not None:
        direct = direct and (out is A or not shares_storage(out_info, A))
        _, info = plan.run(A, out, out_info if direct else None, sizes)
        increment_version((out, info))  # autograd cannot see a kernel's writes
    else:
        _, info = factor_in_pieces(A, out, None, sizes, options)
    records.write(record)
    if out_info is None or out_info is info:
        return info
    return deliver(info, out_info)


def factor_in_pieces(A: torch.Tensor, out: torch.Tensor, out_info: Place, sizes: Sizes, options: Options) -> Results:
    """Stands in for a plan's runner where kernels cannot write to `out`."""
    info = A.new_empty(A.shape[:-2], dtype=torch.int32) if out_info is None else out_info
    for cut in pieces(A, out):
        own = None if sizes is None else as_kernels_take(sizes[cut])
        factor, info[cut] = plan_new(A[cut], own, options).run(A[cut], None, None, own)
        out[cut] = factor
        del factor  # before the next one is made
    return out, info


def explain_call(A: torch.Tensor, sizes: Sizes, out: Place, options: Options) -> Record:
    """Makes every plan that the call needs, so that none can fail after the first launch."""
    if out is None or out.shape != A.shape:
        return plan_new(A, sizes, options).record
    if plan := plan_into(A, sizes, out, options):
        return plan.record
    parts = [plan_new(A[cut], sizes, options).record for cut in pieces(A, out)]
    return combined(replace(parts[0], shape=tuple(A.shape)), parts)


def pieces(A: torch.Tensor, out: torch.Tensor) -> list[tuple[slice, ...]]:
    """Indices of parts of the batch, so that a temporary factor is small. Tensors that overlap must be done whole."""
    if A.shape[:-2].numel() <= 1 or overlap(A, out):
        return [()]
    axis = max(range(A.dim() - 2), key=A.size)
    step = -(-A.size(axis) // PIECES)
    return [(*[slice(None)] * axis, slice(start, start + step)) for start in range(0, A.size(axis), step)]
