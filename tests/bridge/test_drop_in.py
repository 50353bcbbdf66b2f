"""`install()`."""

import gc
import itertools
import warnings

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import dispatch
from dispatch import drop_in
from tests.runtime.test_compile_failures import DISK_FULL, machine  # noqa: F401
from tests.support import DEVICE, GPU, installed, lowered_precision, needs_gpu, normal, running, spd

pytestmark = [pytest.mark.filterwarnings("ignore::DeprecationWarning"), pytest.mark.xdist_group("drop-in")]
NAMES = ["linalg.cholesky", "linalg.cholesky_ex", "linalg.solve_triangular", "cholesky_solve", "cholesky_inverse"]
CHAIN = ["cholesky_ex", "cholesky_solve", "solve_triangular", "cholesky_ex", "cholesky_inverse"]  # what `chain` records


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
    with installed(), running("gluon"):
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
    assert [record.op for record in records] == ["cholesky_ex", *CHAIN]


@pytest.mark.parametrize("transform", [torch.vmap, lambda f: torch.func.jacrev(lambda A, B: f(A, B).sum())])
def test_transforms_are_inherited(transform):
    expected = transform(chain)(*system())
    with installed(), running("gluon"):
        torch.testing.assert_close(transform(chain)(*system()), expected)


@pytest.mark.parametrize("upper", [False, True])
def test_the_factors_gradient_is_one_plan_with_torchs_values_and_strides(upper):
    def gradient():
        A = system(12)[0].requires_grad_()
        return torch.autograd.grad(torch.linalg.cholesky(A, upper=upper), A, normal(2, 12, 12))[0]

    expected = gradient()
    with installed(), running("gluon") as records:
        found = gradient()
    torch.testing.assert_close(found, expected, check_stride=True)
    assert [record.op for record in records] == ["cholesky_ex", "cholesky_backward"]


@pytest.mark.parametrize("upper", [False, True])
def test_every_order_and_mode_of_the_factors_derivative(upper):
    def factor(X):
        return torch.linalg.cholesky(X @ X.mT, upper=upper)

    X = (normal(3, 3, dtype=torch.float64) + 3 * torch.eye(3, device=DEVICE)).requires_grad_()
    with installed(), torch.autograd.set_multithreading_enabled(False), running("gluon"):
        assert torch.autograd.gradcheck(factor, X, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(factor, X, check_fwd_over_rev=True, fast_mode=True)


def changed_in_place(L, A):
    (gradient,) = torch.autograd.grad(L.sum(), A)
    return gradient.add_(0.1 * A).detach_()


def counted_flops(L, A):
    with FlopCounterMode(display=False) as counter:
        torch.autograd.grad(L.sum(), A)
    return torch.tensor(counter.get_total_flops())


BACKWARD_PASSES = {
    "changed in place": changed_in_place,
    "under a mode": counted_flops,
    "batched": lambda L, A: torch.autograd.grad(L, A, normal(4, *L.shape), is_grads_batched=True)[0],
    "sparse": lambda L, A: torch.autograd.grad(L, A, normal(*L.shape).to_sparse())[0],
    "functionalized": lambda L, A: torch.func.functionalize(lambda G: torch.autograd.grad(L, A, G)[0])(normal(5, 5)),
}


@pytest.mark.parametrize("backward", BACKWARD_PASSES.values(), ids=BACKWARD_PASSES)
def test_unusual_backward_passes_are_as_in_torch(backward):
    def outcome():
        A = system()[0][0].requires_grad_()
        return backward(torch.linalg.cholesky(A), A)

    expected = outcome()
    with installed(), torch.autograd.set_multithreading_enabled(False), running("gluon"):
        torch.testing.assert_close(outcome(), expected, check_stride=True)


def test_a_factor_is_tracked_only_where_torchs_is():
    A = system()[0].requires_grad_()
    with installed(), running("gluon"):
        L, info = torch.linalg.cholesky_ex(A)
        with torch.no_grad():
            untracked = torch.linalg.cholesky(A)
        assert (L.requires_grad, info.requires_grad, untracked.requires_grad) == (True, False, False)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            L.mul_(2).sum().backward()


def test_compiled_gradients_reach_the_kernels():
    def gradient(function):
        A, B = system(12)
        return torch.autograd.grad(function(A.requires_grad_(), B).sum(), A)[0]

    torch.compiler.reset()
    expected = gradient(chain)
    with installed(), torch.autograd.set_multithreading_enabled(False), running("gluon"):
        torch.testing.assert_close(gradient(torch.compile(chain, fullgraph=True, backend="aot_eager")), expected)


def test_compiled_code_reaches_the_kernels():
    torch.compiler.reset()
    compiled, expected = torch.compile(chain, fullgraph=True), chain(*system(12))
    with installed(), running("gluon"):
        for _ in range(2):
            with dispatch.recording() as records:
                torch.testing.assert_close(compiled(*system(12)), expected)
            assert len(records) == 5


def test_the_torch_tier_still_is_torch():
    A, B = system()
    expected = chain(A, B)
    with installed(), running("torch") as records:
        assert torch.equal(chain(A, B), expected)
        dispatch.solve(A, B), dispatch.cholesky_inverse(A)
    assert [record.op for record in records] == [*CHAIN, "solve", "cholesky_inverse"]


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


def peak_bytes(call):
    """The most memory that the call holds at one time."""
    if GPU:
        gc.collect()  # or an earlier test's tensors might be freed during the call
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def info_for(A):
    return A.new_empty(A.shape[:-2], dtype=torch.int32)


# Each takes the module to call, a matrix, the input that the result may replace, and `out`.
INTO = {
    "cholesky": lambda module, T, A, out: module.cholesky(A, out=out),
    "cholesky_ex": lambda module, T, A, out: module.cholesky_ex(A, out=(out, info_for(A)))[0],
    "solve_triangular": lambda module, T, B, out: module.solve_triangular(T, B, upper=False, out=out),
    "cholesky_solve": lambda module, L, B, out: module.cholesky_solve(B, L, out=out),
    "cholesky_inverse": lambda module, T, L, out: module.cholesky_inverse(L, out=out),
}
PLACES = {
    "the input": lambda X: X,
    "another tensor": torch.zeros_like,
    "empty": lambda X: X.new_empty(0),
    "two batch strides": lambda X: X.new_zeros(4, 3, 12, 12)[:, :2],
}
ODD_PLACES = {
    "the input, turned": lambda X: X.mT,
    "the input, negated": torch._neg_view,
    "float64": lambda X: X.double(),
    "wrong size": lambda X: X.new_zeros(3),
}


def torch_module(name):
    return torch.linalg if hasattr(torch.linalg, name) else torch


def matrices():
    return (spd("wishart", 8, 12) + torch.eye(12, device=DEVICE)).view(4, 2, 12, 12)


@pytest.mark.slow
@pytest.mark.parametrize("name", INTO)
@pytest.mark.parametrize("place", PLACES)
def test_out_takes_no_more_memory_than_in_a_direct_call(name, place):
    T = matrices()

    def peak(module):
        X = T.clone()
        out = PLACES[place](X)
        return peak_bytes(lambda: INTO[name](module, T, X, out))

    with installed(), running("gluon"):
        peak(dispatch), peak(torch_module(name))  # a first call also makes its plan
        assert peak(torch_module(name)) <= peak(dispatch)


@pytest.mark.parametrize("name", INTO)
@pytest.mark.parametrize("place", PLACES | ODD_PLACES)
def test_out_is_filled_resized_cast_or_refused_as_in_torch(name, place):
    """torch gets an `out` that is apart from the input, since it does not promise to cope with any other."""

    def outcome(apart):
        T, X = matrices(), matrices()
        out = (PLACES | ODD_PLACES)[place](X.clone() if apart else X)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                assert INTO[name](torch_module(name), T, X, out) is out
            except RuntimeError as error:
                return str(error), None
        return (out.shape, layout(out), any("was resized" in str(each.message) for each in caught)), out

    expected, _ = outcome(apart=True)
    values = INTO[name](torch_module(name), matrices(), matrices(), torch.empty_like(matrices()))
    with installed(), running("gluon"):
        torch.linalg.cholesky(matrices())  # leaves a record, which a refused call does not
        found, out = outcome(apart=False)
    assert found == expected
    if out is not None:
        torch.testing.assert_close(out.float(), values)


@pytest.mark.parametrize("name", INTO)
def test_an_out_that_overlaps_itself_is_refused_and_left_alone(name):
    out = matrices()[:1].expand(4, -1, -1, -1)
    with installed(), dispatch.use_tier("triton"), pytest.raises(RuntimeError, match="single memory location"):
        INTO[name](torch_module(name), matrices(), matrices(), out)
    assert torch.equal(out[0], matrices()[0])


@pytest.mark.parametrize("name", INTO)
def test_autograd_counts_one_write_to_out(name):
    X = matrices()
    with installed(), running("gluon"):
        version = X._version
        INTO[name](torch_module(name), matrices(), X, X)
    assert X._version == version + 1


def test_a_solve_whose_out_needs_a_cast_still_runs_here():
    with installed(), running("gluon") as records:
        torch.cholesky_solve(matrices(), matrices(), out=matrices().double())
    assert [record.op for record in records] == ["cholesky_solve"]


@pytest.mark.parametrize(
    "place",
    [
        lambda A: A.view(torch.int32)[-1, -1, -1, :8].view(4, 2),
        lambda A: info_for(A.transpose(0, 1)).mT,
        lambda A: A.new_empty(9, dtype=torch.int32)[1:].view(4, 2),
        lambda A: A.new_empty(0, dtype=torch.int32),
    ],
    ids=["in the input", "turned", "unaligned", "empty"],
)
def test_info_may_lie_anywhere(place):
    A = matrices()
    A[1, 1, 4, 4] = -1
    expected, out = torch.linalg.cholesky_ex(A), (torch.empty_like(A), place(A))
    with installed(), running("gluon"):
        L, info = torch.linalg.cholesky_ex(A, out=out)
    assert info is out[1]
    assert torch.equal(info, expected.info)
    torch.testing.assert_close(L[info == 0], expected.L[info == 0])


def test_a_failure_in_place_leaves_the_other_members_factored_as_in_torch():
    A = matrices()
    A[3, 1, 4, 4] = -1
    expected = torch.linalg.cholesky(A[:3])
    with installed(), running("gluon"), pytest.raises(torch.linalg.LinAlgError, match="element 7.*order 5"):
        torch.linalg.cholesky(A, out=A)
    torch.testing.assert_close(A[:3], expected)


def test_a_call_that_fell_to_torch_for_a_passing_cause_comes_back(machine):  # noqa: F811
    machine.on_compile.side_effect, tiers = DISK_FULL, []
    drop_in._library = drop_in.replace_operators("CPU")  # that machine's tensors are on the CPU, GPU or not
    try:
        for _ in range(2):
            torch.linalg.cholesky_ex(torch.eye(8))
            tiers.append(dispatch.last_record().tier)
            machine.on_compile.side_effect = None
    finally:
        dispatch.uninstall()
    assert tiers == ["torch", "gluon"]


@needs_gpu
def test_the_cpu_is_left_alone():
    with installed(), dispatch.recording() as records:
        torch.linalg.cholesky(torch.eye(3))
    assert not records
