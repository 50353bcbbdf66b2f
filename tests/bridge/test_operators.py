"""Calls that torch's dispatcher has to see: `torch.compile`, export, tracers and subclasses."""

import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import dispatch
from tests.support import DEVICE, GPU, normal, python, running, spd

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
OPERATORS = torch.ops.gluon_cholesky
BACKENDS = pytest.mark.parametrize("backend", ["aot_eager", "inductor"])


@pytest.fixture(autouse=True)
def fresh_compiler():
    """A graph cached on disk would still hold the derivatives of an older checkout."""
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def system(n=5, batch=2):
    return spd("wishart", batch, n) + torch.eye(n, device=DEVICE), normal(batch, n, 2)


def everything(A, B):
    L, U = dispatch.cholesky(A), dispatch.cholesky_ex(A, upper=True).L
    X = dispatch.cholesky_solve(B, L) + dispatch.solve_triangular(U, B, upper=True) + dispatch.solve(A, B)
    return X + dispatch.cholesky_inverse(U, True)[..., :2] + dispatch.logdet(A)[..., None, None]


def with_gradients(function, A, B):
    inputs = A.clone().requires_grad_(), B.clone().requires_grad_()
    result = function(*inputs)
    return result, torch.autograd.grad(result, inputs, torch.ones_like(result))


@pytest.mark.parametrize(
    "name, options",
    [
        ("factor", ("cholesky", True, "full")),
        ("solve_triangular", (False, True, False)),
        ("cholesky_solve", (False,)),
        ("cholesky_inverse", (True,)),
        ("sure_factor", ("cholesky", True, "fast")),
        ("solve", ("solve",)),
        ("refined_solve", ("solve",)),
        ("logdet", ()),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [("logdet_ex", ()), ("ragged_solve", ("solve", "full")), ("ragged_logdet", ("logdet",))]
        ),
        ("product", (-1.0, "whole", False)),
    ],
)
@pytest.mark.parametrize("n, tier", [(3, "gluon"), (66, "gluon" if GPU else "torch")])
def test_opcheck(name, options, n, tier):
    A, B = (each.requires_grad_() for each in system(n))
    operands = (A, None) if name.endswith("factor") else (A,) if "inverse" in name or "logdet" in name else (A, B)
    operands += (torch.tensor([n, 2], device=DEVICE),) * name.startswith("ragged")
    with running(tier):
        results = torch.library.opcheck(getattr(OPERATORS, name).default, (*operands, *options, tier))
    assert set(results.values()) == {"SUCCESS"}


@BACKENDS
def test_a_full_graph_gives_the_eager_results_and_records_each_run(backend):
    compiled = torch.compile(everything, fullgraph=True, backend=backend)
    with running("gluon"):
        expected = with_gradients(everything, *system())
        for _ in range(2):
            with dispatch.recording() as records:
                torch.testing.assert_close(with_gradients(compiled, *system()), expected)
            assert {"cholesky", "cholesky_inverse", "solve", "logdet", "product"} < {record.op for record in records}


def test_dynamic_shapes_compile_once_for_each_side_of_order_64():
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend=counting)
    for n, batch in ((5, 3), (12, 4), (66, 3), (70, 5)):
        torch.testing.assert_close(
            with_gradients(compiled, *system(n, batch)), with_gradients(everything, *system(n, batch))
        )
    assert len(graphs) == 2


@BACKENDS
@pytest.mark.parametrize("call", [dispatch.cholesky, dispatch.logdet, lambda A: dispatch.solve(A, A)])
@pytest.mark.parametrize("tier", ["gluon", "triton", "torch"])
def test_an_indefinite_matrix_raises_even_if_the_result_is_unused(backend, call, tier):
    def check_only(A):
        call(A)
        return A + 1

    compiled = torch.compile(check_only, fullgraph=True, backend=backend)
    with running(tier):
        assert compiled(torch.eye(2, device=DEVICE)).sum() == 6
        with pytest.raises(torch.linalg.LinAlgError, match="order 2 is not positive-definite"):
            compiled(torch.tensor([[1.0, 2], [2, 1]], device=DEVICE))


def test_compiled_code_follows_use_tier():
    compiled = torch.compile(everything, fullgraph=True, backend="aot_eager")
    A, B = system(3)
    for tier in ("triton", "torch", "triton"):
        with running(tier):
            loss = compiled(A.requires_grad_(), B).sum()
        with dispatch.recording() as records:
            loss.backward()
        assert {record.tier for record in records} == {tier}


def test_out_and_sizes_in_a_full_graph():
    def in_place(A, info, sizes):
        dispatch.cholesky_ex(A, out=(A, info), sizes=sizes)
        return dispatch.cholesky_inverse(A, out=A)

    given = [system()[0], torch.ones(2, dtype=torch.int32, device=DEVICE), torch.tensor([2, 9], device=DEVICE)]
    expected = [each.clone() for each in given]
    in_place(*expected)
    assert torch.compile(in_place, fullgraph=True, backend="aot_eager")(*given) is given[0]
    torch.testing.assert_close(given, expected)


def test_function_transforms_in_a_full_graph():
    function = torch.vmap(torch.func.grad(lambda A, B: dispatch.solve_ex(A, B).result.sin().sum()))
    torch.testing.assert_close(
        torch.compile(function, fullgraph=True, backend="aot_eager")(*system()), function(*system())
    )


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_forward_mode_in_a_full_graph(backend):
    def by_duals(A, B):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(everything(forward_ad.make_dual(A, A * A), B) + B * A.sum()).tangent

    def by_transform(A, B):
        return torch.func.jvp(lambda A: dispatch.solve_ex(A, B).result, (A,), (A * A,))[1]

    for function in (by_duals, by_transform):
        expected = function(*system())
        torch.testing.assert_close(torch.compile(function, fullgraph=True, backend=backend)(*system()), expected)


def test_complex_input_under_a_dispatch_mode():
    X, B = normal(2, 4, 4, dtype=torch.complex128), normal(2, 4, 2, dtype=torch.complex128)
    A = X @ X.mH + torch.eye(4, device=DEVICE)
    expected = with_gradients(everything, A, B)
    with FlopCounterMode(display=False):
        found = with_gradients(everything, A, B)
    torch.testing.assert_close(found, expected)


class Everything(torch.nn.Module):
    def forward(self, A, B):
        return everything(A, B)


def traced_by_jit(*inputs):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no jit.trace")
    with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
        return torch.jit.trace(everything, inputs)


@pytest.mark.parametrize(
    "trace",
    [
        lambda *inputs: make_fx(everything)(*inputs),
        lambda *inputs: make_fx(everything, tracing_mode="symbolic")(*inputs),
        lambda *inputs: make_fx(everything, pre_dispatch=True)(*inputs),
        lambda *inputs: torch.export.export(Everything(), inputs).module(),
        traced_by_jit,
    ],
)
def test_a_tracer_never_misses_a_launch(trace):
    A, B = system(3)
    with running("gluon"):
        torch.testing.assert_close(trace(A, B)(4 * A, -B), everything(4 * A, -B))


def test_subclass_with_its_own_dispatch():
    A, B = system(3)
    with running("gluon"):
        pair = everything(TwoTensor(A, 4 * A), TwoTensor(B, -B))
        torch.testing.assert_close((pair.a, pair.b), (everything(A, B), everything(4 * A, -B)))
        assert dispatch.explain(TwoTensor(A, A)) == dispatch.explain(A)


def test_a_plain_subclass_is_kept():
    class Tagged(torch.Tensor):
        pass

    assert type(dispatch.cholesky(system()[0].as_subclass(Tagged))) is Tagged


def test_plain_calls_pass_the_dispatcher_by():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        with_gradients(everything, *system())
    names = {event.name for event in profile.events()}
    assert "FactorBackward" in names
    assert not any(name.startswith("gluon_cholesky::") for name in names)


WITHOUT_PRIVATE_NAMES = """
import pytest, torch
from torch.autograd import forward_ad

with pytest.MonkeyPatch.context() as patch:  # only for the import, as torch itself still needs them
    patch.delattr(torch._C, "_AutoDispatchBelowAutograd")
    patch.delattr(forward_ad, "_set_fwd_grad_enabled")
    patch.delattr(torch.library.Library, "_register_effectful_op")
    import dispatch
from torch._functorch import config
from tests.bridge import test_derivatives, test_operators

config.enable_autograd_cache = False
solve = test_derivatives.FUNCTIONS["solve"]
test_derivatives.test_second_derivatives_agree_in_any_order_of_modes(solve, torch.func.jacfwd)
test_operators.test_complex_input_under_a_dispatch_mode()
test_operators.test_an_indefinite_matrix_raises_even_if_the_result_is_unused("inductor", dispatch.logdet, "torch")
"""


@pytest.mark.slow
def test_operators_work_without_torchs_private_names():
    done = python("-c", WITHOUT_PRIVATE_NAMES)
    assert done.returncode == 0, done.stderr[-4000:]


def test_a_batch_of_unknown_size_broadcasts_inside_a_transform():
    T, B = spd("wishart", 1, 3)[0] + torch.eye(3, device=DEVICE), normal(4, 3, 1)
    gradient = torch.func.grad(lambda B: dispatch.solve_triangular(T, B, upper=False).sum())
    expected = gradient(B)
    torch.compiler.reset()
    torch._dynamo.decorators.mark_unbacked(B, 0)
    torch.testing.assert_close(torch.compile(gradient, fullgraph=True, backend="aot_eager")(B), expected)
