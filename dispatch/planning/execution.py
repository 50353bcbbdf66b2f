"""The one way of every call on plain tensors: find its plan, run it, and write its record.

`options` are the operation's, and then the pinned tier or None.
"""

from typing import Any

import torch

from dispatch import records
from dispatch.call import Op
from dispatch.planning.families import cached, describe
from dispatch.planning.plans import Plan
from dispatch.planning.selection import retry_if_due, select
from dispatch.runtime.program import Inputs, Results

plan_for = cached(select)  # `select` runs only for the first call of a family of shapes


def run(op: Op, inputs: Inputs, options: tuple[Any, ...]) -> Results:
    record, replay = plan_for(op, options, None, *map(describe, inputs))
    results = replay(inputs)
    records.write(record)
    return results


def plan(op: Op, inputs: Inputs, options: tuple[Any, ...], out: torch.Tensor | None = None) -> Plan:
    """For a caller that has more to do between those steps. Kernels must be able to write to `out`."""
    return plan_for(op, options, describe(out), *map(describe, inputs))


def run_on_kernels(op: Op, inputs: Inputs, options: tuple[Any, ...]) -> Results:
    """For a derivative's steps as one plan, which saves host time. Returns nothing if no kernel of ours would run."""
    record, replay = plan(op, inputs, options)
    if record.tier == "torch" or not record.kernels:
        retry_if_due(replay)  # as running it would have
        return ()
    results = replay(inputs)
    records.write(record)
    return results
