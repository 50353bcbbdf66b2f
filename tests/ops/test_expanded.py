"""A matrix that `expand` repeats is factored once, and the results are those of its copies."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch

import dispatch
from dispatch.ops import definite, factor
from dispatch.planning import plans
from dispatch.planning.plans import Plan, direct_plan
from tests.support import DEVICE, GPU, assert_solution, needs_gpu, normal, reduced_at_any_size, running, spd

F64 = torch.float64
TIERS = pytest.mark.parametrize("tier", ["gluon", "triton", "torch"])
# The batch before and after `expand`.
BATCHES = pytest.mark.parametrize("own, batch", [((), (3,)), ((2, 1), (2, 3)), ((2,), (3, 2))], ids=str)


def expanded(own, batch, n):
    A = spd("wishart", torch.Size(own).numel(), n, F64) + torch.eye(n, device=DEVICE)
    return A.view(*own, n, n).expand(*batch, n, n)


@contextmanager
def counting(module):
    """How many matrices the operation in this module hands to its tier, in each run. Use it inside `running`.

    `definite` hands over only those that it factors on the way, and leaves larger ones to `factor`.
    """
    counts = []

    def counted(run, inputs, *places):
        counts.append(inputs[0].shape[:-2].numel())
        return run(inputs, *places)

    def counting_plan(*arguments):
        record, run = direct_plan(*arguments)
        return Plan(record, partial(counted, run))

    with mock.patch.object(module, "direct_plan", counting_plan):
        yield counts


@pytest.mark.slow
@TIERS
@BATCHES
def test_each_distinct_matrix_is_factored_once(tier, own, batch):
    A, B = expanded(own, batch, 68), normal(*batch, 68, 1, dtype=F64)
    with running(tier) as records, counting(factor) as counts:
        (X, info), logarithm = dispatch.solve_ex(A, B), dispatch.logdet(A)
    assert counts == [torch.Size(own).numel()] * 2
    assert_solution(A, X, B, torch.linalg.solve(A, B))
    torch.testing.assert_close(logarithm, A.logdet())
    assert (info.shape, info.any().item()) == (batch, False)
    assert all(each.is_contiguous() for each in (X, info, logarithm))
    assert {record.shape for record in records} == {A.shape}


@TIERS
@pytest.mark.parametrize("sides", [(), (3,), (2, 2, 3)], ids=str)
def test_info_has_an_entry_for_each_repeat(tier, sides):
    A = torch.eye(3, device=DEVICE).repeat(2, 1, 1, 1)
    A[1, 0, 2, 2] = -1
    A, B = (4 * A).expand(2, 3, 3, 3), normal(*sides, 3, 2)
    with running(tier):
        X, info = dispatch.solve_ex(A, B)
        with pytest.raises(torch.linalg.LinAlgError, match="Batch element 3"):
            dispatch.logdet(A)
    assert info.tolist() == [[0] * 3, [3] * 3]
    torch.testing.assert_close(X[..., 0, :, :, :], (B / 4).expand(X.shape)[..., 0, :, :, :])


@pytest.mark.parametrize("tier", ["gluon", "triton"])
def test_a_small_logdet_is_shared_only_among_many_repeats(tier):
    A = expanded((), (), 20)
    with running(tier), counting(definite) as counts:
        for repeats in (3, 40_000):
            torch.testing.assert_close(dispatch.logdet(A.expand(repeats, 20, 20)), A.logdet().expand(repeats))
    assert counts == [3, 1]


@pytest.mark.parametrize("expand", [False, True])
def test_torch_is_not_left_to_copy_a_shared_triangle(expand):
    A, B = expanded((), (40,) if expand else (), 68), normal(40, 68, 1, dtype=F64)
    L, expected = torch.linalg.cholesky(A[0] if expand else A).expand(A.shape), torch.linalg.solve(A, B)
    with (
        running("torch"),
        mock.patch.object(torch.linalg, "solve_triangular", wraps=torch.linalg.solve_triangular) as s,
    ):
        torch.testing.assert_close([dispatch.solve(A, B), dispatch.cholesky_solve(B, L)], [expected] * 2)
    assert [tuple(each.shape for each in call.args) for call in s.call_args_list] == [((68, 68), (68, 40))] * 4


@TIERS
def test_an_expanded_factor_is_inverted_once(tier):
    A = expanded((), (3,), 68)
    L, out = torch.linalg.cholesky(A[0]).expand(A.shape), torch.empty(A.shape, dtype=F64, device=DEVICE).mT
    with running(tier), counting(plans) as counts:
        torch.testing.assert_close(dispatch.cholesky_inverse(L, out=out), A.inverse())
    assert counts == [1]


@pytest.mark.parametrize("refined", [False, True])
def test_a_fast_solve_factors_once(refined):
    A, B = expanded((), (2,), 141), normal(2, 141, 1, dtype=F64)
    with (
        reduced_at_any_size() if refined else torch.no_grad(),
        running("gluon") as records,
        counting(factor) as counts,
    ):
        X = dispatch.solve(A, B, precision="fast")
    assert set(counts) == {1}
    assert (records[0].shape, records[0].details["steps"] > 0) == (A.shape, refined)
    assert_solution(A, X, B, torch.linalg.solve(A, B))


def loss(A, B):
    weights = torch.arange(A.shape[:-2].numel(), device=DEVICE).view(A.shape[:-2])
    return dispatch.solve(A, B).square().sum() + (weights * dispatch.logdet(A)).sum()


def gradients(function, A, B):
    """For the expanded tensor itself, so that each repeat has its own."""
    inputs = A.detach().requires_grad_(), B.detach().requires_grad_()
    return torch.autograd.grad(function(*inputs), inputs)


@BATCHES
@pytest.mark.parametrize("tier, n", [("gluon", 5), ("gluon" if GPU else "torch", 68)])
def test_derivatives_are_those_of_the_copies(tier, n, own, batch):
    A, B, tangent = expanded(own, batch, n), normal(*batch, n, 1, dtype=F64), normal(*batch, n, n, dtype=F64)
    with running(tier), counting(factor) as counts:
        found = gradients(loss, A, B)
    assert set(counts) == {torch.Size(own).numel()}
    with running("torch"):
        torch.testing.assert_close(found, gradients(loss, A.contiguous(), B))
        slope = torch.func.jvp(lambda change: loss(A + change, B), (0 * tangent,), (tangent,))[1]
    torch.testing.assert_close(slope, (found[0] * tangent).sum())


@BATCHES
@pytest.mark.parametrize("name", ["solve", "refined_solve", "logdet"])
@pytest.mark.parametrize("mode", ["plain", "gradient", "inference"])
def test_an_operator_returns_a_contiguous_factor(mode, name, own, batch):
    """Code that was compiled under 0.1.0 asserts these strides, and Inductor's cache outlives an upgrade."""
    A, B = expanded(own, batch, 68).requires_grad_(mode == "gradient"), normal(*batch, 68, 1, dtype=F64)
    operator = getattr(torch.ops.gluon_cholesky, name).default
    arguments = (A, "torch") if name == "logdet" else (A, B, "solve", "torch")
    with torch._subclasses.FakeTensorMode() as faking:
        fakes = operator(*(faking.from_tensor(each) if torch.is_tensor(each) else each for each in arguments))
    with running("torch"), torch.inference_mode(mode == "inference"), counting(factor) as counts:
        results = operator(*arguments)
    assert counts == [torch.Size(own).numel()]
    assert [(each.shape, each.stride()) for each in results] == [(each.shape, each.stride()) for each in fakes]
    assert results[2].stride() == torch.empty(A.shape).stride()
    torch.testing.assert_close(results[2], torch.linalg.cholesky(A))


@BATCHES
def test_an_eager_call_keeps_only_the_distinct_factors(own, batch):
    A, B = expanded(own, batch, 68).requires_grad_(), normal(*batch, 68, 1, dtype=F64)
    with running("torch"):
        results = dispatch.solve(A, B), dispatch.solve(A, B, precision="fast"), dispatch.logdet(A)
    for result in results:
        assert result.grad_fn.saved_tensors[-1].untyped_storage().nbytes() == torch.Size(own).numel() * 68 * 68 * 8


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("backend, dynamic", [("inductor", False), ("aot_eager", True)])
def test_compiled_with_gradients(backend, dynamic):
    def expanding(A, B):
        return loss((2 * A).expand(2, 3, -1, -1), B) + loss(A[0].expand(3, -1, -1), B[0])

    torch.compiler.reset()
    A, B = expanded((2, 1), (2, 1), 68), normal(2, 3, 68, 1, dtype=F64)
    compiled = torch.compile(expanding, fullgraph=True, backend=backend, dynamic=dynamic)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        torch.testing.assert_close(gradients(compiled, A, B), gradients(expanding, A, B))


def test_a_graph_traced_on_repeats_is_right_for_distinct_matrices():
    A, B = expanded((3,), (3,), 68), normal(3, 68, 1, dtype=F64)
    graph = torch.fx.experimental.proxy_tensor.make_fx(lambda A, B: gradients(loss, A, B))(A[0].expand(A.shape), B)
    torch.testing.assert_close(graph(A, B), gradients(loss, A, B))


@needs_gpu
@pytest.mark.parametrize("tier", ["gluon", "torch"])
def test_memory_is_that_of_one_factor(tier):
    """A factor takes 4 MiB, and the solution 0.8."""
    A, B = spd("wishart", 1, 1024).expand(200, 1024, 1024), normal(200, 1024, 1)
    with running(tier):
        dispatch.solve(A, B)  # torch's libraries keep the workspaces that this makes
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        X = dispatch.solve(A, B)
    assert torch.cuda.max_memory_allocated() - before <= 24 << 20
    columns = B[..., 0].mT
    assert_solution(A[0], X[..., 0].mT, columns, torch.cholesky_solve(columns, torch.linalg.cholesky(A[0])))
