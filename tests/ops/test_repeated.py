"""A loop that repeats a likelihood takes a shorter way, which no change between two turns may fool."""

from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import dispatch
from dispatch.ops.gaussian_steps import FUSED_GRADIENT
from dispatch.planning import execution
from dispatch.planning.latest import Latest
from dispatch.planning.selection import forget_plans
from tests.ops.test_gaussian import assert_near, in_torch, with_gradients
from tests.support import normal, running, spd

TURNS = 5  # two to find the forward pass, and two more for the backward pass


@pytest.fixture(params=[11, 70])
def loop(request):
    """A, x and the first turn's results, after enough turns."""
    A, x = spd("wishart", 2, request.param), normal(2, request.param, seed=1)
    forget_plans()
    with running("gluon"):
        turns = [with_gradients(dispatch.gaussian_log_prob, A, x) for _ in range(TURNS - 1)]
        yield A, x, turns[0]


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def test_a_repeat_looks_no_plan_up_and_gives_the_same_bits(loop):
    A, x, first = loop
    with mock.patch.object(execution, "plan_for", side_effect=AssertionError), dispatch.recording() as records:
        again = with_gradients(dispatch.gaussian_log_prob, A, x)
        other = with_gradients(dispatch.gaussian_log_prob, 2 * A, -x)
    assert all(map(torch.equal, first, again))
    assert_near(other, 2 * A, -x)
    assert [record.op for record in records[::2]] == ["gaussian_log_prob"] * 2 and len(records) == 4


CHANGES = {
    "strides": lambda A, x, g: (A.mT.contiguous().mT, x, g),
    "batch": lambda A, x, g: (A[:1], x[:1], g[:1]),
    "dtype": lambda A, x, g: (A.double(), x.double(), g.double()),
    "negative": lambda A, x, g: (torch._neg_view(-A), x, g),
    "negative g": lambda A, x, g: (A, x, torch._neg_view(-g)),
    "expanded g": lambda A, x, g: (A, x, g[:1].expand(2)),
    "address": lambda A, x, g: (misaligned(A), misaligned(x), misaligned(g)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_tensors_get_their_own_plan(loop, change):
    A, x, g = CHANGES[change](*loop[:2], normal(2, seed=2))
    with mock.patch.object(execution, "plan_for", wraps=execution.plan_for) as looked_up:
        found = with_gradients(dispatch.gaussian_log_prob, A, x, g)
    assert_near(found, A, x, g)
    assert looked_up.called or change == "negative g"  # whose formula needs no plan above n = 64


def test_one_x_for_every_member_gets_the_sum_of_their_gradients(loop):
    A, x = loop[0], loop[1][0]
    turns = [with_gradients(dispatch.gaussian_log_prob, A, x) for _ in range(TURNS)]
    assert_near(turns[-1], A, x)


def test_a_failure_is_still_reported(loop):
    A, x = loop[0].clone(), loop[1].requires_grad_()
    A[1, 3, 3] = -1
    with pytest.raises(torch.linalg.LinAlgError, match="Batch element 1.*order 4"):
        dispatch.gaussian_log_prob(A.requires_grad_(), x)
    for _ in range(TURNS):
        p, info = dispatch.gaussian_log_prob_ex(A, x)
        (gA,) = torch.autograd.grad(p[0], A)
    assert info.tolist() == [0, 4] and gA[0].isfinite().all() and not gA[1].any()


def test_the_threads_settings_still_count(loop):
    A, x = (each.requires_grad_() for each in loop[:2])
    with torch.no_grad():
        assert dispatch.gaussian_log_prob(A, x).grad_fn is None
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(A, A.detach())
        tangents = [forward_ad.unpack_dual(f(dual, x)).tangent for f in (dispatch.gaussian_log_prob, in_torch)]
    torch.testing.assert_close(*tangents, rtol=1e-3, atol=1e-3)
    assert "gluon_cholesky.gaussian_log_prob" in make_fx(lambda A, x: dispatch.gaussian_log_prob(A, x))(A, x).code
    with mock.patch.object(execution, "plan_for", side_effect=LookupError), pytest.raises(LookupError):
        dispatch.gaussian_log_prob(A, x, tier="torch")
    forget_plans()
    with mock.patch.object(execution, "plan_for", side_effect=LookupError), pytest.raises(LookupError):
        dispatch.gaussian_log_prob(A, x)


def test_a_repeat_has_a_second_derivative(loop):
    A, x = (each.requires_grad_() for each in loop[:2])

    def second(function):
        (gA,) = torch.autograd.grad(function(A, x), A, normal(2, seed=2), create_graph=True)
        return torch.autograd.grad(gA.square().sum(), x)[0]

    ours, theirs = second(dispatch.gaussian_log_prob), second(in_torch)
    assert (ours - theirs).norm() <= 1e-3 * theirs.norm()


def test_another_calls_record_does_not_vouch_for_a_plan():
    """A backward pass that falls back on the formula writes none, so its thread still has an earlier one."""
    latest, (A, x), g = Latest(FUSED_GRADIENT), (spd("wishart", 2, 11), normal(2, 11)), normal(2)
    with running("gluon"):
        execution.run(FUSED_GRADIENT, (A, x, g, None), ("gluon",))
        for tier in ("torch", "torch", "gluon"):
            latest.note((tier,), A, x, g)
            assert (latest.find((tier,), A, x, g) is None) == (tier == "torch")
