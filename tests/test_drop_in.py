"""`install()`."""

import pytest
import torch

import dispatch
from tests.support import DEVICE, GPU, installed, lowered_precision, needs_gpu, normal, running, spd

pytestmark = [pytest.mark.filterwarnings("ignore::DeprecationWarning"), pytest.mark.xdist_group("drop-in")]
NAMES = ["linalg.cholesky", "linalg.cholesky_ex", "linalg.solve_triangular", "cholesky_solve", "cholesky_inverse"]


def chain(A, B):
    L = torch.linalg.cholesky(A)
    X = torch.cholesky_solve(B, L) + torch.linalg.solve_triangular(L, B, upper=False)
    return X + torch.cholesky_inverse(torch.linalg.cholesky_ex(A, upper=True).L, True) @ B


def system(n=5):
    return spd("wishart", 2, n) + torch.eye(n, device=DEVICE), normal(2, n, 2)


def layout(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and tensor.numel()]


def opinfo(name):
    from torch.testing._internal.common_methods_invocations import op_db

    return next(op for op in op_db if op.name == name)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
def test_torchs_own_samples(name, dtype):
    """Values, strides and gradients, and the same through `out`. The interpreter gets every seventh of many."""
    torch.manual_seed(0)
    op = opinfo(name)
    samples = list(op.sample_inputs(DEVICE, dtype, requires_grad=True))
    samples = samples if GPU or len(samples) < 50 else samples[::7]

    def outcome(sample):
        results = op(sample.input, *sample.args, **sample.kwargs)
        first, *rest = results if isinstance(results, tuple) else (results,)
        inputs = [
            each for each in (sample.input, *sample.args) if isinstance(each, torch.Tensor) and each.requires_grad
        ]
        gradients = torch.autograd.grad(first, inputs, torch.ones_like(first))
        with torch.no_grad():
            outs = [each.new_empty(0) for each in (first, *rest)]
            op(sample.input, *sample.args, **sample.kwargs, out=outs if rest else outs[0])
        return (first, *rest, *outs), gradients

    expected = [outcome(sample) for sample in samples]
    with installed(), running("torch" if dtype.is_complex else "gluon"):
        found = [outcome(sample) for sample in samples]
    for ours, theirs in zip(found, expected, strict=True):
        assert list(map(layout, ours[0])) == list(map(layout, theirs[0]))
        for one, other in zip(ours[0] + ours[1], theirs[0] + theirs[1], strict=True):
            assert (one.shape, one.dtype) == (other.shape, other.dtype)
            assert (one - other).cdouble().norm() <= 1000 * torch.finfo(dtype).eps * other.cdouble().norm()


def test_unmodified_code_runs_here_until_it_is_uninstalled():
    expected, A = chain(*system()), system()[0]
    with running("gluon") as records:
        with installed(), lowered_precision():
            L = torch.linalg.cholesky(A)
        with installed():
            dispatch.install()
            torch.testing.assert_close(chain(*system()), expected)
        dispatch.uninstall()
        assert torch.equal(chain(*system()), expected)
    torch.testing.assert_close(L @ L.mT, A)
    names = ["cholesky_ex", "cholesky_ex", "cholesky_solve", "solve_triangular", "cholesky_ex", "cholesky_inverse"]
    assert [record.op for record in records] == names


@pytest.mark.parametrize("transform", [torch.vmap, lambda f: torch.func.jacrev(lambda A, B: f(A, B).sum())])
def test_transforms_are_inherited(transform):
    expected = transform(chain)(*system())
    with installed(), running("gluon"):
        torch.testing.assert_close(transform(chain)(*system()), expected)


def test_compiled_code_reaches_the_kernels():
    torch.compiler.reset()
    compiled, expected = torch.compile(chain, fullgraph=True), chain(*system(12))
    with installed(), running("gluon") as records:
        for _ in range(2):
            records.clear()
            torch.testing.assert_close(compiled(*system(12)), expected)
            assert len(records) == 5


def test_the_torch_tier_still_is_torch():
    A, B = system()
    expected = chain(A, B)
    with installed(), running("torch") as records:
        assert torch.equal(chain(A, B), expected)
        records.clear()
        dispatch.solve(A, B), dispatch.cholesky_inverse(A)
    assert [record.op for record in records] == ["solve", "cholesky_inverse"]


@pytest.mark.parametrize(
    "call",
    [
        lambda A, B: torch.linalg.cholesky(-A),
        lambda A, B: torch.linalg.cholesky_ex(-A, check_errors=True),
        lambda A, B: torch.linalg.cholesky(B),
        lambda A, B: torch.linalg.cholesky(A.half()),
        lambda A, B: torch.linalg.cholesky_ex(A, out=(A.clone(), A.new_empty(2))),
        lambda A, B: torch.linalg.solve_triangular(A, B.mT, upper=True),
        lambda A, B: torch.linalg.solve_triangular(A, B.repeat(2, 1, 1), upper=True),
        lambda A, B: torch.cholesky_solve(B.double(), A),
        lambda A, B: torch.cholesky_inverse(A[0, 0]),
    ],
)
def test_errors_are_torchs(call):
    with pytest.raises(RuntimeError) as theirs:
        call(*system())
    with installed(), dispatch.use_tier("triton"), pytest.raises(theirs.type) as ours:
        call(*system())
    assert str(ours.value) == str(theirs.value)


def test_out_may_be_the_input_and_a_negated_view_is_respected():
    A, B = system()
    L, X = torch.linalg.cholesky(A), torch.linalg.solve_triangular(A, -B, upper=True)
    with installed(), running("gluon"):
        torch.testing.assert_close(torch.linalg.solve_triangular(A, torch._neg_view(B), upper=True), X)
        torch.testing.assert_close(torch.cholesky_solve(torch._neg_view(B), L), -torch.linalg.solve(A, B))
        torch.testing.assert_close(torch.cholesky_inverse(torch._neg_view(L)), A.inverse())
        torch.testing.assert_close(torch.linalg.cholesky(torch._neg_view(-A)), L)
        assert torch.linalg.cholesky(A, out=A) is A
    torch.testing.assert_close(A, L)


@needs_gpu
def test_the_cpu_is_left_alone():
    with installed(), dispatch.recording() as records:
        torch.linalg.cholesky(torch.eye(3))
    assert not records
