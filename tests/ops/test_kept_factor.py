"""The shape of the factor that an operator keeps is part of saved graphs, so no tuning number moves it."""

import sys
from contextlib import nullcontext

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from dispatch.ops.definite import is_kept_by_refined_solve
from dispatch.runtime.capabilities import Capabilities
from dispatch.tiers.configs import Setup, Thresholds
from tests.support import GPU, assert_factor, assert_solution, assuming, normal, reduced_at_any_size, running, spd

OPERATORS = torch.ops.gluon_cholesky
F32, F64 = torch.float32, torch.float64


def assert_kept(A, L, kept):
    if kept:
        assert_factor(A, L)
    else:
        assert L.shape == (*A.shape[:-2], 0, 0)


@pytest.mark.parametrize("largest_fused, n", [(16, 20), (128, 66)])
@pytest.mark.parametrize("name", ["solve", "refined_solve", "logdet"])
def test_the_largest_fused_order_does_not_move_it(monkeypatch, name, largest_fused, n):
    if GPU and largest_fused > 64:
        pytest.skip("the fused kernel is not made for this order, so only the interpreter runs it")
    for module in [module for key, module in sys.modules.items() if key.startswith("dispatch.")]:
        if hasattr(module, "LARGEST_FUSED"):
            monkeypatch.setattr(module, "LARGEST_FUSED", largest_fused)
    A = spd("wishart", 1, n)
    arguments = (A, "triton") if name == "logdet" else (A, normal(1, n, 1), "solve", "triton")
    with running("triton") as records:
        L = getattr(OPERATORS, name)(*arguments)[2]
    assert (records[0].kernels[0].name == "eliminate") == (n <= largest_fused)
    assert_kept(A, L, n > 64)


@pytest.mark.parametrize("n", [44, 66])
def test_refining_smaller_systems_does_not_move_it(n):
    A, B = spd("wishart", 1, n, F64), normal(1, n, 1, dtype=F64)
    with reduced_at_any_size(), running("triton"):
        X, _, L = OPERATORS.refined_solve(A, B, "solve", "triton")
        with FakeTensorMode() as mode:
            fake = OPERATORS.refined_solve(mode.from_tensor(A), mode.from_tensor(B), "solve", "triton")[2]
    assert_solution(A, X, B, torch.linalg.solve(A, B))
    assert_kept(A, L, n > 64)
    assert fake.shape == L.shape


def test_refining_no_system_does_not_move_it():
    never = Setup(Capabilities("cpu"), (Thresholds(refined_slow_float64=1 << 30),))
    A, B = 4 * torch.eye(2048, dtype=F64), torch.ones(2048, 1, dtype=F64)
    with assuming(never):
        X, _, L = OPERATORS.refined_solve(A, B, "solve", "torch")
    assert torch.equal(X, B / 4)
    assert_kept(A, L, False)


@pytest.mark.parametrize("retuned", [False, True])
@pytest.mark.parametrize(
    "arch, dtype, order",
    [
        *((arch, F32, 16384) for arch in ("sm_90", "sm_89")),
        *((arch, F64, 8192) for arch in ("sm_80", "sm_90", "sm_100", "gfx90a", "gfx942", "gfx950")),
        *((arch, F64, 2048) for arch in ("sm_89", "sm_103", "gfx1100")),
        ("sm_90", torch.complex64, 8192),
    ],
)
def test_where_a_refined_solve_keeps_none(retuned, arch, dtype, order):
    setup = Setup(Capabilities("cuda" if "sm" in arch else "hip", arch))
    most = order // 2048
    cases = [(64, 1, False), (order - 1, 1, True), (order, most, False), (order, most + 1, True), (order, 0, True)]
    with assuming(setup), reduced_at_any_size() if retuned else nullcontext():
        for n, columns, kept in cases:
            assert is_kept_by_refined_solve(torch.empty(n, n, dtype=dtype, device="meta"), (n, columns)) == kept
