"""The bounds on scratch memory, read from the plans."""

import pytest
import torch

from dispatch import plans, solve_plans
from dispatch.capabilities import Capabilities
from dispatch.configs import GluonConfig, SolveConfig, TritonConfig
from dispatch.problem import plain_problem
from dispatch.program import scratch_of
from dispatch.system import plain_system


@pytest.mark.parametrize("n", [129, 130, 160, 161, 193, 257, 1025])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_scratch_is_within_its_bound(n, dtype):
    problem = plain_problem(10_000, n, dtype, torch.device("meta"))
    program = plans.program_for("gluon", problem, Capabilities("cuda", "sm_80"), GluonConfig())
    assert 0 < sum(scratch_of(program).values()) <= 1.25 * program.operands[0].nbytes


@pytest.mark.parametrize("n", [129, 161, 257, 1000, 4097])
@pytest.mark.parametrize("tier, name", [("gluon", "fast"), ("gluon", "coarse"), ("triton", "fast")])
def test_scratch_leaves_room_for_a_temporary_factor(tier, name, n):
    problem = plain_problem(64, n, torch.float32, torch.device("meta"))._replace(precision=name)
    config = GluonConfig() if tier == "gluon" else TritonConfig()
    program = plans.program_for(tier, problem, Capabilities("cuda", "sm_90"), config)
    assert sum(scratch_of(program).values()) <= 1.5 * 4 * problem.shape.numel()


@pytest.mark.parametrize("n", [17, 33, 65, 129, 1025])
@pytest.mark.parametrize("columns", [None, 1, 2, 36])
def test_a_solves_scratch_is_within_its_bound(n, columns):
    op, *options = ("cholesky_inverse", False) if columns is None else ("cholesky_solve", False)
    system = plain_system(op, 10_000, n, columns, torch.float32, torch.device("meta"), *options)
    program = solve_plans.program_for("gluon", system, Capabilities("cuda", "sm_80"), SolveConfig())
    assert sum(scratch_of(program).values()) <= (1.1 if columns is None else 0.2) * program.operands[0].nbytes
