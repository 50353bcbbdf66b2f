"""Batches past the grid's 65,535, offsets past 2³¹, and the bound on scratch."""

import pytest
import torch

import dispatch
from dispatch import plans, runners
from dispatch.capabilities import Capabilities
from dispatch.problem import plain_problem
from dispatch.tuning import GluonConfig
from tests.support import DEVICE, KERNEL_ROUTES, assert_factor, large, needs_gpu, running, spd

pytestmark = large
TIERS = pytest.mark.parametrize("tier", ["gluon", "triton"])


def require_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes << 30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


def staircase(n, dtype=torch.float32):
    """min(i, j) + 1, whose factor is all ones."""
    orders = torch.arange(1, n + 1, dtype=dtype, device=DEVICE)
    return torch.minimum(orders[:, None], orders)


def assert_scaled_staircases(batch, n, dtype=torch.float32):
    """Neighbours get different powers of two, so every factor is exact and a misplaced one shows."""
    roots = (2.0 ** (torch.arange(batch) % 13)).to(DEVICE, dtype)[:, None, None]
    A = staircase(n, dtype) * roots**2
    L, info = dispatch.cholesky_ex(A)
    assert not info.any()
    assert not L.div_(roots).sub_(torch.ones_like(A[0]).tril()).any()


@needs_gpu
@TIERS
def test_one_matrix_expanded(tier):
    A = torch.eye(2, device=DEVICE).expand(524281, 2, 2)
    with running(tier):
        assert torch.equal(dispatch.cholesky(A), A)


@needs_gpu
@pytest.mark.parametrize("route", KERNEL_ROUTES, ids=str)
def test_batch_of_65536(route):
    require_memory(1 + 4 * 65536 * route.n**2 * route.dtype.itemsize // 2**30 * 3 // 4)
    with route.running():
        assert_scaled_staircases(65536, route.n, route.dtype)


@needs_gpu
@TIERS
@pytest.mark.parametrize(
    "batch, n", [(34_000_000, 8), (10_000_000, 10), (2_100_000, 32), (530_000, 64), (133_000, 128), (84_000, 160)]
)
def test_huge_batch(tier, batch, n):
    require_memory(30)
    with running(tier):
        assert_scaled_staircases(batch, n)


@needs_gpu
@TIERS
def test_one_matrix_past_two_billion_elements(tier):
    require_memory(30)
    with running(tier):
        assert_scaled_staircases(1, 46400)


@pytest.mark.parametrize("tier, n", [("gluon", 3), ("gluon", 12), ("gluon", 68), ("gluon", 132), ("triton", 36)])
def test_batch_offsets_past_two_billion(tier, n):
    """Runs without a GPU too: the pages between the members are never touched."""
    if DEVICE.type == "cuda":
        require_memory(10)
    A = spd("wishart", 3, n)
    far_apart = A.new_empty(2**31 + n * n).as_strided(A.shape, (2**30, n, 1)).copy_(A)
    with running(tier):
        assert_factor(A, dispatch.cholesky(far_apart, out=far_apart))


@pytest.mark.parametrize("n", [129, 130, 160, 161, 193, 257, 1025])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_scratch_is_within_its_bound(n, dtype):
    problem = plain_problem(10_000, n, dtype, torch.device("meta"))
    program = plans.program_for("gluon", problem, Capabilities("cuda", "sm_80"), GluonConfig())
    assert 0 < sum(runners.scratch_of(program).values()) <= 1.25 * program.operands[0].nbytes
