"""The factorization with `out=`: straight into it where kernels can write there, and otherwise in pieces."""

from dataclasses import replace

import torch
from torch import Tensor

from dispatch import records
from dispatch.bridge.outputs import deliver, overlap
from dispatch.ops.factor import FACTOR, Options
from dispatch.ops.ragged import Sizes
from dispatch.planning.checks import check_apart, check_out_info
from dispatch.planning.execution import plan, plan_for
from dispatch.planning.families import describe
from dispatch.planning.plans import Plan
from dispatch.records import Record, combined
from dispatch.runtime.internals import increment_version, shares_storage
from dispatch.runtime.program import Inputs, Place, Results
from dispatch.runtime.view import has_one_batch_stride

PIECES = 8


def plan_into(A: Tensor, sizes: Sizes, out: Tensor, options: Options) -> Plan | None:
    """None unless kernels can write straight to `out`. They can replace A, but not another view of its memory."""
    if not has_one_batch_stride(out) or (out is not A and overlap(A, out)):
        return None
    source = describe(A)
    return plan_for(FACTOR, options, source if out is A else describe(out), source, describe(sizes))


def factor_into(A: Tensor, sizes: Sizes, out: Tensor, out_info: Place, options: Options) -> Tensor:
    """Returns `info`."""
    if sizes is not None and any(isinstance(each, Tensor) and shares_storage(sizes, each) for each in (out, out_info)):
        sizes = sizes.clone()
    whole = plan_into(A, sizes, out, options) if out is A or out.shape == A.shape else None
    record = explain_call(A, sizes, out, options) if whole is None else whole.record  # any error precedes any write
    direct = out_info is not None and check_out_info(record.op, out_info, record.shape[:-2], record.device)
    if out_info is not None:
        check_apart(record.op, out, out_info)
    if whole is None and out.shape != A.shape:
        return factor_into(A, sizes, out.resize_(A.shape), out_info, options)
    if whole is not None:
        direct = direct and (out is A or not shares_storage(out_info, A))
        _, info = whole.run((A, sizes), out, out_info if direct else None)
        increment_version((out, info))  # autograd cannot see a kernel's writes
    else:
        _, info = factor_in_pieces(options, (A, sizes), out)
    records.write(record)
    if out_info is None or out_info is info:
        return info
    return deliver(info, out_info)


def factor_in_pieces(options: Options, inputs: Inputs, out: Tensor, out_info: Place = None) -> Results:
    """Stands in for a plan's runner where kernels cannot write to `out`."""
    A, sizes = inputs
    info = out.new_empty(out.shape[:-2], dtype=torch.int32) if out_info is None else out_info
    for cut, piece in pieces(A, sizes, out):
        factor, info[cut] = plan(FACTOR, piece, options).run(piece)
        out[cut] = factor
        del factor  # before the next one is made
    return out, info


def explain_call(A: Tensor, sizes: Sizes, out: Place, options: Options) -> Record:
    """Makes every plan that the call needs, so that none can fail after the first launch."""
    if out is None or out.shape != A.shape:
        return plan(FACTOR, (A, sizes), options).record
    if whole := plan_into(A, sizes, out, options):
        return whole.record
    parts = [plan(FACTOR, piece, options).record for _, piece in pieces(A, sizes, out)]
    return combined(replace(parts[0], shape=tuple(A.shape)), parts)


def pieces(A: Tensor, sizes: Sizes, out: Tensor) -> list[tuple[tuple[slice, ...], Inputs]]:
    """Parts of the batch, so that a temporary factor is small: their indices and inputs. An overlap is done whole."""
    if A.shape[:-2].numel() <= 1 or overlap(A, out):
        return [((), (A, sizes))]
    axis = max(range(A.dim() - 2), key=A.size)
    step = -(-A.size(axis) // PIECES)
    cuts = [(*[slice(None)] * axis, slice(start, start + step)) for start in range(0, A.size(axis), step)]
    return [(cut, (A[cut], None if sizes is None else sizes[cut])) for cut in cuts]
