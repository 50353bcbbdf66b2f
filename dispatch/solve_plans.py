"""Make a `System` ready to run. A runner takes the matrix, B if there is one, and the result's place.

It returns the result. `solve`, `solve_ex` and `logdet` take no place, and also return `info` and, if it was
stored, the factor. That has one member for all those that `expand` made of one matrix.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from dispatch import capabilities, configs, plans, torch_tier, tuning
from dispatch.capabilities import Capabilities
from dispatch.checks import check_system
from dispatch.configs import SolveConfig, TritonConfig
from dispatch.folding import Folding, distinct_shape, folding_for, without_repeats
from dispatch.problem import Problem, as_batch, member_stride, plain_problem, stand_in
from dispatch.program import Program, Results
from dispatch.records import FrozenMapping, Kernel, Record
from dispatch.routes import ROUTES
from dispatch.selection import Plan, compiled_plan, select
from dispatch.solvers import LARGEST_FUSED
from dispatch.system import System, View

TORCH_FUNCTIONS: dict[str, tuple[str, Any]] = {
    "solve_triangular": ("linalg.solve_triangular", torch_tier.solve_triangular),
    "cholesky_solve": ("linalg.solve_triangular", torch_tier.cholesky_solve),
    "cholesky_inverse": ("cholesky_inverse", torch_tier.cholesky_inverse),
    "product": ("matmul", torch_tier.product),
}
LEAST_WORTH_SHARING = 1 << 28  # batch x n³. Less work than this takes no longer than the launches that copy results


@functools.lru_cache(maxsize=1024)
def plan_for(op: str, matrix: tuple[Any, ...], B: tuple[Any, ...] | None, *rest: Any) -> Plan:
    """Takes a `System`'s fields, so that a warm call builds no object and repeats no check."""
    system = System(op, View(*matrix), None if B is None else View(*B), *rest)
    shape_of(system)
    return select(system, capabilities.of_device(system.device), make_plan)


def shape_of(system: System) -> torch.Size:
    return check_system(system.op, system.matrix, system.B, left=system.left)


def make_plan(tier: str, system: System, device: Capabilities) -> Plan:
    matrix, B = system.matrix, system.B
    details = FrozenMapping() if B is None else FrozenMapping(columns=system.columns)
    where = tuple(matrix.shape), matrix.dtype, matrix.device
    record = Record(system.op, tier, (), *where, "full", FrozenMapping(), (), details)
    if repeats_work(system, tier):
        return once_for_repeats(record, system, device)
    launches_nothing = tier == "torch" or shape_of(system).numel() == 0
    if not system.factors:
        return on_torch(record, system) if launches_nothing else on_kernels(record, system, device)
    if launches_nothing or not 0 < system.n <= LARGEST_FUSED:
        return factor_first(record, system, device)
    record, run = on_kernels(record, system, device)
    return Plan(record, lambda *inputs: run(*inputs, None, None))


def repeats_work(system: System, tier: str) -> bool:
    """Whether an expanded matrix would be factored or inverted for each of its repeats, at a cost worth avoiding."""
    A = system.matrix
    if not (system.factors or system.op == "cholesky_inverse") or distinct_shape(A) == A.shape:
        return False
    if tier == "torch" or system.n > LARGEST_FUSED or member_stride(A.shape, A.strides) is None:
        return True
    # A fused solve is the same launch for an expanded matrix as for a broadcast one.
    return system.B is None and A.shape.numel() * system.n > LEAST_WORTH_SHARING


def once_for_repeats(record: Record, system: System, device: Capabilities) -> Plan:
    """Plans for the distinct matrices, and copies what they give to each repeat."""
    shape, batch = shape_of(system), system.matrix.shape[:-2]
    matrix = system.matrix._replace(shape=distinct_shape(system.matrix))
    B = None if system.B is None else system.B.like(system.B.stand_in().expand(shape))
    planned, inner = make_plan(record.tier, system._replace(matrix=matrix, B=B, out=None), device)

    def invert(L: torch.Tensor, out: torch.Tensor | None) -> Results:
        (Z,) = inner(without_repeats(L), None)
        return ((L.new_empty(shape) if out is None else out).copy_(Z),)

    def factor(A: torch.Tensor, *B: torch.Tensor) -> Results:
        result, info, *L = inner(without_repeats(A), *(each.expand(shape) for each in B))
        return result if B else result.expand(batch).contiguous(), info.expand(batch).contiguous(), *L

    return Plan(replace(planned, shape=record.shape), factor if system.factors else invert)


def on_torch(record: Record, system: System) -> Plan:
    """Also for any tier, when the result has no elements."""
    if system.op not in TORCH_FUNCTIONS:  # a derivative, which is then left to its formula
        return Plan(record, lambda *_: ())
    (name, function), shape = TORCH_FUNCTIONS[system.op], shape_of(system)
    if system.op == "cholesky_inverse" and system.device.type != "cpu":  # there it is a solve with the identity
        name, _ = TORCH_FUNCTIONS["cholesky_solve"]
    if shape.numel() == 0:
        return Plan(record, lambda first, *rest: (first.new_empty(shape) if rest[-1] is None else rest[-1],))
    if folding := folding_for(system, shape, "torch"):
        return folded(system, folding, functools.partial(on_torch, record))
    options, strides = system.options, stand_in(shape, system.dtype).stride()

    def run(*tensors: Any) -> Results:
        result, out = function(*tensors[:-1], *options), tensors[-1]
        if out is not None:
            return (out.copy_(result),)
        # `contiguous` leaves the stride of a dimension of size 1 as it finds it.
        return (result if result.stride() == strides else result.contiguous().as_strided_(shape, strides),)

    return Plan(replace(record, kernels=(Kernel(name, "torch"),)), run)


def factor_first(record: Record, system: System, device: Capabilities) -> Plan:
    A, tier = system.matrix, record.tier
    problem = Problem(system.op, A.shape, A.dtype, A.device, (A.strides, A.misalignment), None, False, "full", tier)
    factoring, factor = plans.make_plan(tier, problem, device)
    if system.B is None:

        def log_determinant(A: torch.Tensor) -> Results:
            L, info = factor(A, None, None, None)
            half = L.diagonal(0, -2, -1).real.log().sum(-1)
            return half.add_(half), info, L  # `mul_(2)` would first make a tensor of the 2

        return Plan(replace(record, kernels=factoring.kernels, config=factoring.config), log_determinant)

    L = A.like(stand_in(A.shape, A.dtype))
    rest = system._replace(op="cholesky_solve", matrix=L, options=(False,))
    solving, solve = make_plan(tier if ROUTES[tier].first_unmet(rest, device) is None else "torch", rest, device)

    def run(A: torch.Tensor, B: torch.Tensor) -> Results:
        L, info = factor(A, None, None, None)
        return *solve(L, B, None), info, L

    config = FrozenMapping(**factoring.config, **solving.config)
    return Plan(replace(record, kernels=(*factoring.kernels, *solving.kernels), config=config), run)


def on_kernels(record: Record, system: System, device: Capabilities) -> Plan:
    """Kernels take one batch stride for each tensor. Inputs that have none are rearranged first."""
    shape = shape_of(system)
    if folding := folding_for(system, shape, record.tier):
        return folded(system, folding, lambda joined: on_kernels(record, joined, device))
    batch, views = batch_of(system), [view for view in (system.matrix, system.B) if view is not None]
    whole = [view.stand_in().expand(*batch, -1, -1) for view in views]
    copied = [member_stride(meta.shape, meta.stride()) is None for meta in whole]
    if not any(copied):
        config = configs.solve_config()
        return compiled_plan(record, program_for(record.tier, system, device, config), device, config)

    matrix, *B = (v.like(meta.contiguous()) if c else v for v, meta, c in zip(views, whole, copied, strict=True))
    record, inner = on_kernels(record, system._replace(matrix=matrix, B=B[0] if B else None), device)

    def run(*tensors: Any) -> Results:
        pairs = zip(tensors, copied, strict=False)
        inputs = [tensor.expand(*batch, -1, -1).contiguous() if copy else tensor for tensor, copy in pairs]
        return inner(*inputs, *tensors[len(inputs) :])

    return Plan(record, run)


def folded(system: System, folding: Folding, make: Callable[[System], Plan]) -> Plan:
    assert system.B is not None
    matrix = system.matrix.like(folding.distinct(system.matrix.stand_in()))
    B = system.B.like(folding.fold(system.B.stand_in()))
    record, inner = make(system._replace(matrix=matrix, B=B, out=None))

    def run(matrix: torch.Tensor, B: torch.Tensor, out: torch.Tensor | None, *no_info: None) -> Results:
        X, *info = inner(folding.distinct(matrix), folding.fold(B), None, *no_info)
        return folding.unfold(X, out), *(each.view(matrix.shape[:-2]).clone() for each in info)

    return Plan(record, run)


def batch_of(system: System) -> torch.Size:
    return system.matrix.shape[:-2] if system.B is None else shape_of(system)[:-2]


def program_for(tier: str, system: System, device: Capabilities, config: SolveConfig) -> Program:
    kind, batch = ROUTES[tier].solver, batch_of(system)
    square = plain_problem(batch.numel(), system.n, system.dtype, system.device)
    tiles = tuning.config_for("triton", square, device)
    assert kind is not None and isinstance(tiles, TritonConfig)
    solver = kind(device, config, tiles)
    inputs = [view.stand_in() for view in (system.matrix, system.B) if view is not None]
    results = [stand_in(shape_of(system), system.dtype, system.out)]
    matrices = [as_batch(tensor.expand(*batch, -1, -1)) for tensor in inputs]
    if system.factors:
        results.append(stand_in(system.matrix.shape[:-2], torch.int32))
        info = results[1].view(-1).expand(batch.numel())  # members that share one A all write the same value
        B, X = (None, results[0].view(-1)) if system.B is None else (matrices[1], as_batch(results[0]))
        launches = solver.fused(matrices[0], B, X, info)
    else:
        if system.op in ("cholesky_solve_backward", "residual"):
            inputs.append(stand_in(shape_of(system), system.dtype))  # X, which is contiguous
            matrices.append(as_batch(inputs[-1]))
            results.append(stand_in(shape_of(system) if system.op == "residual" else system.matrix.shape, system.dtype))
        launches = getattr(solver, system.op)(*matrices, *map(as_batch, results), *system.options)
    return Program([*solver.prologue(), *launches], inputs + results, slice(len(inputs), len(inputs + results)))
