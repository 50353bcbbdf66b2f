"""Run a solve, an inverse or a product on plain tensors: find its plan, run it, and write the record."""

from typing import Any

import torch

from dispatch import records
from dispatch.outputs import deliver, increment_version, takes_solution
from dispatch.problem import placement_of
from dispatch.program import Results
from dispatch.solve_plans import plan_for
from dispatch.system import view_of

SolveOptions = tuple[Any, ...]  # see `System`


def run_new(
    op: str, matrix: torch.Tensor, B: torch.Tensor | None, options: SolveOptions, tier: str | None
) -> torch.Tensor:
    record, run = plan_for(op, view_of(matrix), None if B is None else view_of(B), None, options, tier)
    (result,) = run(matrix, None) if B is None else run(matrix, B, None)
    records.write(record)
    return result


def run_into(
    op: str, matrix: torch.Tensor, B: torch.Tensor | None, out: torch.Tensor, options: SolveOptions, tier: str | None
) -> torch.Tensor:
    """Goes through a temporary result if kernels cannot write to `out`."""
    if out.numel() == 0 or not takes_solution(matrix, B, out):
        return deliver(run_new(op, matrix, B, options, tier), out)
    record, run = plan_for(op, view_of(matrix), None if B is None else view_of(B), placement_of(out), options, tier)
    run(matrix, out) if B is None else run(matrix, B, out)
    increment_version((out,))  # autograd cannot see a kernel's writes
    records.write(record)
    return out


def run_definite(A: torch.Tensor, B: torch.Tensor | None, op: str, tier: str | None) -> Results:
    """X or the log-determinant, `info`, and the factor if it was stored."""
    record, run = plan_for(op, view_of(A), None if B is None else view_of(B), None, (), tier)
    results = run(A) if B is None else run(A, B)
    records.write(record)
    return results


def run_derivative(
    op: str, upper: bool, tier: str | None, L: torch.Tensor, G: torch.Tensor, *X: torch.Tensor
) -> Results:
    """A formula's steps as one plan, which saves most of their host time. Returns nothing if no kernels would run."""
    record, run = plan_for(op, view_of(L), view_of(G), None, (upper,), tier)
    if results := run(L, G, *X, None, None):
        records.write(record)
    return results
