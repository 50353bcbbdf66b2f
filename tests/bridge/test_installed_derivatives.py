"""The solves' derivatives under `install()`: ours where they are faster or torch's are wrong."""

from contextlib import contextmanager

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import dispatch
from dispatch import drop_in
from dispatch.drop_in import derivatives
from tests.bridge import test_drop_in
from tests.bridge.test_drop_in import BACKWARD_PASSES, layout, opinfo
from tests.support import DEVICE, GPU, installed, lowered_precision, needs_gpu, normal, running, spd
from tools.steps import TORCH

pytestmark = [pytest.mark.filterwarnings("ignore::DeprecationWarning"), pytest.mark.xdist_group("drop-in")]

QUICK_TIER = "gluon" if GPU else "torch"  # for checks that make hundreds of calls
SOLVES = {
    "triangular": lambda on, L, B: on.solve_triangular(L, B, upper=False),
    "triangular upper unit": lambda on, L, B: on.solve_triangular(L.mH, B, upper=True, unitriangular=True),
    "triangular right": lambda on, L, B: on.solve_triangular(L, B.mH, upper=False, left=False),
    "solve": lambda on, L, B: on.cholesky_solve(B, L),
    "solve upper": lambda on, L, B: on.cholesky_solve(B, L.mH, True),
    "inverse": lambda on, L, B: on.cholesky_inverse(L),
    "inverse upper": lambda on, L, B: on.cholesky_inverse(L.mH, upper=True),
}
EACH_SOLVE = pytest.mark.parametrize("solve", SOLVES.values(), ids=SOLVES)
EACH_KIND = pytest.mark.parametrize("name", ["triangular", "solve", "inverse"])
WRONG_IN_TORCH = pytest.mark.parametrize("name", ["solve", "solve upper", "inverse", "inverse upper"])


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(derivatives, "LEAST_ENTRIES", 1)


@contextmanager
def installed_on(tier):
    """torch's formulas do not take a pinned tier to autograd's own threads."""
    with installed(), torch.autograd.set_multithreading_enabled(False), running(tier) as records:
        yield records


def system(batch=(2,), sides=(2,), n=5, columns=2, dtype=torch.float64):
    L = normal(*batch, n, n, dtype=dtype).tril(-1) / n + 2 * torch.eye(n, device=DEVICE)
    return L.requires_grad_(), normal(*sides, n, columns, dtype=dtype, seed=1).requires_grad_()


def is_ours(result):
    return result.grad_fn.name() == "InstalledSolveBackward"


def gradients(solve, L, B):
    X = solve(TORCH, L, B)
    return X, *torch.autograd.grad(X, (L, B), normal(*X.shape, dtype=X.dtype, seed=2), materialize_grads=True)


@EACH_SOLVE
@pytest.mark.parametrize(
    "shapes",
    [
        dict(),
        pytest.param(dict(n=12, columns=7), marks=pytest.mark.slow),
        pytest.param(dict(batch=(), sides=(3,)), marks=pytest.mark.slow),
        pytest.param(dict(batch=(2, 1), sides=(3,), n=12, columns=1), marks=pytest.mark.slow),
        pytest.param(dict(sides=(), n=40, dtype=torch.float32), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_our_gradients_have_torchs_values_strides_and_other_triangle(solve, shapes, at_any_size):
    expected = gradients(solve, *system(**shapes))
    with installed(), running("gluon") as records:  # ours do take the tier along
        found = gradients(solve, *system(**shapes))
    assert is_ours(found[0])
    assert {"product", "solve_triangular_backward"} & {record.op for record in records}
    torch.testing.assert_close(found, expected)
    assert list(map(layout, found)) == list(map(layout, expected))


@EACH_KIND
@pytest.mark.parametrize("columns", [pytest.param(1, marks=pytest.mark.slow), 4])
def test_our_gradients_do_not_read_the_other_triangle(name, columns, at_any_size):
    L, B = system(columns=columns)
    expected = gradients(SOLVES[name], L, B)
    with installed_on("gluon"):
        torch.testing.assert_close(gradients(SOLVES[name], L + torch.full_like(L, torch.nan).triu(1), B), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", test_drop_in.NAMES[2:])
def test_torchs_own_samples_with_our_gradients(name, at_any_size):
    test_drop_in.test_torchs_own_samples(name, torch.float32)


@EACH_SOLVE
def test_small_calls_and_constant_matrices_keep_torchs_formulas(solve, monkeypatch):
    monkeypatch.setattr(derivatives, "LEAST_ENTRIES", 3 * 5 * 5)
    with installed_on("gluon"):
        assert not is_ours(solve(TORCH, *system()))
        L, B = system((3,), (3,))
        assert is_ours(X := solve(TORCH, L, B))
        if X.shape != L.shape:
            assert is_ours(solve(TORCH, *system((), (3,))))
            assert not is_ours(solve(TORCH, L.detach(), B))


@EACH_KIND
def test_an_untracked_call_enters_python_once(name, monkeypatch):
    monkeypatch.setattr(drop_in, "plan_for", None)  # which the layer below autograd would call
    with installed_on("gluon"), torch.no_grad():
        found = SOLVES[name](TORCH, *system())
    assert not found.requires_grad
    torch.testing.assert_close(found, SOLVES[name](TORCH, *system()), check_stride=True)


@pytest.mark.slow
@EACH_KIND
@pytest.mark.parametrize("kind", [kind for kind in BACKWARD_PASSES if kind != "sparse"])
def test_unusual_backward_passes_are_as_in_torch(name, kind, at_any_size):
    def outcome():
        L, B = system((), (), columns=5, dtype=torch.float32)
        return BACKWARD_PASSES[kind](SOLVES[name](TORCH, L, B), L)

    expected = outcome()
    with installed_on("gluon"):
        torch.testing.assert_close(outcome(), expected, check_stride=True)


@EACH_KIND
def test_double_backward_is_as_in_torch_and_keeps_its_precision(name, at_any_size):
    def outcome():
        L, B = system(dtype=torch.float32)
        with lowered_precision(), torch.autocast(DEVICE.type, enabled=False):
            (first,) = torch.autograd.grad(SOLVES[name](TORCH, L, B).sin().sum(), L, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), L)

    expected = outcome()
    with installed_on("gluon"):
        torch.testing.assert_close(outcome(), expected)


def test_autograd_watches_the_same_tensors_as_in_torch(at_any_size):
    L, B = system()
    with installed_on("gluon"):
        X = torch.linalg.solve_triangular(L, copy := B.clone(), upper=False)
        copy.zero_()
        X.sum().backward(retain_graph=True)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            X.mul_(2).sum().backward()


@pytest.mark.parametrize(
    "call",
    [
        lambda L, B: torch.linalg.solve_triangular(L, B.mT, upper=True),
        lambda L, B: torch.cholesky_solve(B[0, 0], L),
        lambda L, B: torch.cholesky_solve(B.float(), L),
        lambda L, B: torch.cholesky_inverse(L[0, 0, 0]),
    ],
)
def test_errors_are_torchs(call, at_any_size):
    with pytest.raises(RuntimeError) as theirs:
        call(*system())
    with installed(), dispatch.use_tier("triton"), pytest.raises(theirs.type) as ours:
        call(*system())
    assert str(ours.value) == str(theirs.value)


def by_duals(function, primals, tangents):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(*map(forward_ad.make_dual, primals, tangents))))


def by_jacobians(function, primals, tangents):
    jacobians = torch.func.jacfwd(function, tuple(range(len(primals))))(*primals)
    return function(*primals), sum(torch.tensordot(J, t, t.dim()) for J, t in zip(jacobians, tangents, strict=True))


def compiled(backend):
    def by_graph(function, primals, tangents):
        torch.compiler.reset()
        return torch.compile(by_duals, fullgraph=True, backend=backend)(function, primals, tangents)

    return pytest.param(by_graph, id=backend, marks=pytest.mark.slow)


FORWARD_MODES = pytest.mark.parametrize(
    "mode", [by_duals, torch.func.jvp, by_jacobians, compiled("eager"), compiled("aot_eager")]
)


@FORWARD_MODES
def test_the_tangent_of_a_known_inverse(mode):
    """torch's own is [[-8, 0], [0, 2]]."""
    L, dL = torch.tensor([[[1.0, 0], [1, 1]], [[1, 0], [0, 0]]], device=DEVICE).unbind()
    with installed_on("gluon"):
        _, tangent = mode(lambda L: torch.cholesky_inverse(L), (L.clone(),), (dL.clone(),))
    assert tangent.tolist() == [[-4, 1], [1, 0]]


@FORWARD_MODES
@WRONG_IN_TORCH
def test_tangents_are_the_direct_calls(mode, name):
    """B's shape is L.shape[:-1], which torch's formula takes for a batch of vectors."""
    primals = tuple(each.detach() for each in system((3,), (), n=3, columns=3))
    tangents = tuple(normal(*each.shape, dtype=each.dtype, seed=3) for each in primals)
    expected = torch.func.jvp(lambda L, B: SOLVES[name](dispatch, L, B), primals, tangents)
    with installed_on(QUICK_TIER if mode is by_jacobians else "gluon"):
        found = mode(lambda L, B: SOLVES[name](TORCH, L, B), primals, tangents)
    torch.testing.assert_close(found, expected)
    assert layout(found[0]) == layout(SOLVES[name](TORCH, *primals))


@pytest.mark.slow
@WRONG_IN_TORCH
@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
def test_second_derivatives_in_any_order_of_modes(name, inner, outer):
    L, B = (each.detach() for each in system((), (), n=3))

    def second(on):
        return outer(inner(lambda L: SOLVES[name](on, L.tril(), B).sin()))(L)

    expected = second(dispatch)
    with installed_on(QUICK_TIER):
        torch.testing.assert_close(second(TORCH), expected)


@pytest.mark.slow
@WRONG_IN_TORCH
def test_a_dual_tensor_gets_torchs_gradient(name):
    expected = gradients(SOLVES[name], *system())[1:]
    with installed_on("gluon"), forward_ad.dual_level():
        found = gradients(SOLVES[name], *(forward_ad.make_dual(each, each.detach().cos()) for each in system()))[1:]
    torch.testing.assert_close(found, expected, check_stride=True)


@pytest.mark.slow
@EACH_SOLVE
@pytest.mark.parametrize("tier, dtype", [("gluon", torch.float64), ("torch", torch.complex128)], ids=str)
def test_against_finite_differences(solve, tier, dtype, at_any_size):
    """torch's batched check of forward mode fails on any conjugated view."""

    def function(X, B):
        return solve(TORCH, X.tril(-1) + X.diagonal(0, -2, -1).real.diag_embed(), B)

    inputs = system((2, 1), (2,), n=3, dtype=dtype)
    with installed_on(tier):
        checks = dict(check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=not dtype.is_complex)
        assert torch.autograd.gradcheck(function, inputs, fast_mode=True, **checks)
        assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cholesky_solve", "cholesky_inverse"])
@pytest.mark.parametrize("mode", [by_duals, torch.func.jvp])
def test_tangents_on_torchs_own_samples(name, mode):
    """They have empty and broadcast shapes."""
    for sample in opinfo(name).sample_inputs(DEVICE, torch.float64):
        primals = tuple(each.clone() for each in (sample.input, *sample.args))
        tangents = tuple(each.cos() for each in primals)

        def on(library, sample=sample):
            return lambda *inputs: getattr(library, name)(*inputs, **sample.kwargs)

        expected = torch.func.jvp(on(dispatch), primals, tangents)
        with installed(), dispatch.use_tier(QUICK_TIER):
            torch.testing.assert_close(mode(on(torch), primals, tangents), expected)


@pytest.mark.slow
@EACH_KIND
def test_a_traced_graph_is_as_without_install(name, at_any_size):
    """Looking for a tangent leaves an unused view."""

    def operators():
        graph = make_fx(lambda L, B: torch.autograd.grad(SOLVES[name](TORCH, L, B).sin().sum(), L))(*system()).graph
        return [node.target for node in graph.nodes if node.target != torch.ops.aten.alias.default]

    expected = operators()
    with installed_on("gluon"):
        assert operators() == expected


@needs_gpu
@pytest.mark.parametrize("call", [torch.linalg.inv, lambda A: torch.linalg.solve(A, A[..., :9])], ids=["inv", "solve"])
def test_torchs_lu_solves_reach_our_triangular_solve(call):
    A = spd("wishart", 4, 160, torch.float64) + normal(4, 160, 160) / 160 + torch.eye(160, device=DEVICE)
    expected = call(A)
    with installed_on("gluon") as records:
        torch.testing.assert_close(call(A), expected, check_stride=True)
    assert {record.op for record in records} == {"solve_triangular"}


@pytest.mark.slow
def test_a_backward_pass_hands_on_its_forward_calls_tier(at_any_size):
    L, B = system()
    with installed(), running("triton") as records:
        loss = sum(solve(TORCH, L, B).sum() for solve in SOLVES.values())
        records_before = len(records)
        with dispatch.use_tier("torch"):
            loss.backward()
    assert len(records) > records_before


def test_a_subclass_sees_only_the_operator_that_was_called():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, operator, types, arguments, keywords=None):
            seen.append(operator)
            return B

    L, B = (each.detach() for each in system())
    with installed():
        torch.cholesky_solve(B, torch.Tensor._make_wrapper_subclass(Watched, L.shape, dtype=L.dtype, device=L.device))
    assert seen == [torch.ops.aten.cholesky_solve.default]


def test_an_expanded_triangles_gradient_solves_one_system(at_any_size):
    L, B = system(batch=(2, 1), sides=(2, 3))
    with installed_on("gluon") as records:
        found = gradients(lambda on, L, B: on.solve_triangular(L.expand(2, 3, 5, 5), B, upper=False), L, B)
    assert [record.op for record in records] == ["solve_triangular", "solve_triangular", "product"]
    torch.testing.assert_close(found, gradients(SOLVES["triangular"], L, B), check_stride=False)
