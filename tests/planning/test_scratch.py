"""The bounds on scratch memory, read from the plans."""

import pytest
import torch

from dispatch.call import OPS
from dispatch.ops.factor import plain_factor
from dispatch.planning import plans
from dispatch.runtime.capabilities import Capabilities
from dispatch.runtime.program import scratch_of
from dispatch.tiers.configs import AT_ANY_SIZE, GluonConfig, Setup, SolveConfig, TritonConfig

META = torch.device("meta")


def scratch_share(tier, call, arch):
    """In units of the call's matrices."""
    setup = Setup(Capabilities("cuda", arch), (GluonConfig(), TritonConfig(), AT_ANY_SIZE))
    scratch = scratch_of(plans.program_for(tier, call, setup))
    return sum(memory.size for memory in scratch) / (call.matrix.numel() * call.matrix.element_size())


@pytest.mark.parametrize("n", [129, 130, 160, 161, 193, 257, 1025])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_scratch_is_within_its_bound(n, dtype):
    assert 0 < scratch_share("gluon", plain_factor(10_000, n, dtype, META), "sm_80") <= 1.25


@pytest.mark.parametrize("n", [33, 64, 65, 97, 129, 1025])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_portable_tiers_scratch_is_too(n, dtype):
    assert scratch_share("triton", plain_factor(10_000, n, dtype, META), "sm_80") <= 1.25


@pytest.mark.parametrize("n", [129, 161, 257, 1000, 4097])
@pytest.mark.parametrize("tier, name", [("gluon", "fast"), ("gluon", "coarse"), ("triton", "fast")])
def test_scratch_leaves_room_for_a_temporary_factor(tier, name, n):
    assert scratch_share(tier, plain_factor(64, n, torch.float32, META, precision=name), "sm_90") <= 1.5


@pytest.mark.parametrize("n", [17, 33, 65, 129, 1025])
@pytest.mark.parametrize("columns", [None, 1, 2, 36])
def test_a_solves_scratch_is_within_its_bound(n, columns):
    op = OPS["cholesky_inverse" if columns is None else "cholesky_solve"]
    call = op.plain(10_000, n, columns, torch.float32, META, False)
    inverse = 2.5 if n >= SolveConfig.scaled_order else 1.1  # a large one also keeps its operands in fp16
    assert scratch_share("gluon", call, "sm_80") <= (inverse if columns is None else 0.2)


@pytest.mark.parametrize("n", [65, 129, 161, 257, 1024, 1025, 1153])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("tier", ["gluon", "triton"])
def test_a_likelihoods_scratch_is_within_its_bound(tier, n, dtype):
    call = OPS["gaussian_log_prob"].plain(1000, n, None, dtype, META, "gaussian_log_prob_ex", True, False)
    assert 1 < scratch_share(tier, call, "sm_80") <= 3
