"""Factorizations that may take more than one plan.

With `out=`, kernels write straight into it where they can, and otherwise the batch goes in pieces. At reduced
precision, for a caller who synchronises anyway, members that break down are redone at full precision.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dispatch.bridge.tensors import deliver, overlap
from dispatch.call import Inputs, Place, Plan, Results, Sizes
from dispatch.ops.factor import FACTOR, Factor, Options
from dispatch.planning.checks import check_apart, check_out_info
from dispatch.planning.execution import describe, plan, plan_for
from dispatch.planning.selection import Provisional, retry_time
from dispatch.records import Record, combined, write
from dispatch.runtime.internals import increment_version, shares_storage
from dispatch.runtime.program import has_one_batch_stride

PIECES = 8


def plan_into(A: Tensor, sizes: Sizes, out: Place, options: Options) -> Plan:
    """Kernels can replace A, but not another view of its memory. An `out` of another shape counts as a new tensor."""
    if out is not A and (out is None or out.shape != A.shape):
        return plan(FACTOR, (A, sizes), options)
    if has_one_batch_stride(out) and (out is A or not overlap(A, out)):
        source = describe(A)
        return plan_for(FACTOR, options, source if out is A else describe(out), source, describe(sizes))
    # Every piece is planned now, so that none can fail after the first launch.
    ran, runners = zip(*(plan(FACTOR, piece, options) for _, piece in pieces(A, sizes, out)), strict=True)
    run = Provisional(partial(factor_in_pieces, options), min(map(retry_time, runners)))
    return Plan(combined(replace(ran[0], shape=tuple(A.shape)), ran), run)


def factor_into(A: Tensor, sizes: Sizes, out: Tensor, out_info: Place, options: Options) -> Tensor:
    """Returns `info`."""
    if sizes is not None and any(isinstance(each, Tensor) and shares_storage(sizes, each) for each in (out, out_info)):
        sizes = sizes.clone()
    record, run = plan_into(A, sizes, out, options)  # any error precedes any write
    direct = out_info is not None and check_out_info(record.op, out_info, record.shape[:-2], record.device)
    if out_info is not None:
        check_apart(record.op, out, out_info)
    if out is not A and out.shape != record.shape:
        return factor_into(A, sizes, out.resize_(A.shape), out_info, options)
    direct = direct and (out is A or not shares_storage(out_info, A))
    _, info = run((A, sizes), out, out_info if direct else None)
    increment_version((out, info))  # autograd cannot see a kernel's writes
    write(record)
    return deliver(info, out_info)


def factor_in_pieces(options: Options, inputs: Inputs, out: Tensor, out_info: Place = None) -> Results:
    A, sizes = inputs
    info = out.new_empty(out.shape[:-2], dtype=torch.int32) if out_info is None else out_info
    for cut, piece in pieces(A, sizes, out):
        factor, info[cut] = plan(FACTOR, piece, options).run(piece)
        out[cut] = factor
        del factor  # before the next one is made
    return out, info


def pieces(A: Tensor, sizes: Sizes, out: Tensor) -> list[tuple[tuple[slice, ...], Inputs]]:
    """Parts of the batch, so that a temporary factor is small: their indices and inputs. An overlap is done whole."""
    if A.shape[:-2].numel() <= 1 or overlap(A, out):
        return [((), (A, sizes))]
    axis = max(range(A.dim() - 2), key=A.size)
    step = -(-A.size(axis) // PIECES)
    cuts = [(*[slice(None)] * axis, slice(start, start + step)) for start in range(0, A.size(axis), step)]
    return [(cut, (A[cut], None if sizes is None else sizes[cut])) for cut in cuts]


class SureFactor(Factor):
    schema = f"sure_{Factor.schema}"
    synchronises = True

    def compute(self, inputs: Inputs, options: Any, tracked: bool = True) -> Results:
        return factor_or_redo(inputs[0], inputs[1], None, options)


SURE_FACTOR = SureFactor()


def factor_or_redo(A: Tensor, sizes: Sizes, out: Place, options: Options) -> Results:
    """The factor is `out` only if that leaves A whole for a second try. Otherwise the caller has to copy it."""
    if sizes is not None and out is not None:
        sizes = sizes.clone()  # `out` may share its memory
    apart = out is not None and out.shape == A.shape and not overlap(A, out, may_coincide=False)
    place = out if out is not None and apart and has_one_batch_stride(out) else None
    record, run = plan(FACTOR, (A, sizes), options, place)
    L, info = run((A, sizes), place)
    increment_version((L,))  # autograd cannot see a kernel's writes
    if is_reduced(record) and (failed := (info.flatten() > 0).nonzero().flatten().tolist()):
        op, upper, _, tier = options
        record = combined(record, redo(A, sizes, L, info, failed, (op, upper, "full", tier)), redone=tuple(failed))
    write(record)
    return L, info


def is_reduced(record: Record) -> bool:
    return record.details.get("arithmetic", "full") != "full"


def redo(A: Tensor, sizes: Sizes, L: Tensor, info: Tensor, failed: list[int], full: Options) -> list[Record]:
    """`failed` counts members as if the batch were flat. Half a batch at a time is copied out, to bound the scratch."""
    if len(failed) == info.numel():
        record, run = plan(FACTOR, (A, sizes), full, L)
        run((A, sizes), L, info)
        return [record]
    ran = []
    for members in torch.tensor(failed, device=A.device).split(max(1, info.numel() // 2)):
        index = torch.unravel_index(members, info.shape)
        part, own = A[index].contiguous(), None if sizes is None else sizes.long()[index]
        record, run = plan(FACTOR, (part, own), full, part)
        L[index], info[index] = run((part, own), part)
        ran.append(record)
        del part  # before the next one is made
    return ran
