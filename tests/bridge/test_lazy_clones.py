"""A lazy clone shares memory with its source. Reading must not copy it, and writing must not change the source."""

from contextlib import nullcontext

import pytest
import torch

import dispatch
from dispatch.ops.factor import plain_factor
from dispatch.planning import plans
from dispatch.runtime import internals, runners
from dispatch.tiers.configs import Setup
from tests.runtime.test_launching import driver  # noqa: F401
from tests.support import DEVICE, H100, installed, narrow, normal, running, spd

pytestmark = [pytest.mark.filterwarnings("ignore::DeprecationWarning"), pytest.mark.xdist_group("drop-in")]
TIERS = pytest.mark.parametrize("tier", ["gluon", "triton", "torch"])


def is_shared(clone, source):
    return torch._C._data_address(clone) == torch._C._data_address(source)


def system(n=5):
    return spd("wishart", 2, n) + torch.eye(n, device=DEVICE), normal(2, n, 2)


DIRECT = {
    "cholesky": lambda A, B: dispatch.cholesky(A),
    "cholesky_ex": lambda A, B: dispatch.cholesky_ex(A, upper=True).L,
    "solve_triangular": lambda T, B: dispatch.solve_triangular(T, B, upper=False),
    "cholesky_solve": lambda L, B: dispatch.cholesky_solve(B, L),
    "cholesky_inverse": lambda L, B: dispatch.cholesky_inverse(L),
    "solve": dispatch.solve,
    "solve_ex": lambda A, B: dispatch.solve_ex(A, B).result,
    "logdet": lambda A, B: dispatch.logdet(A),
    "a view": lambda A, B: dispatch.solve(A[1], B[1]),
}
INSTALLED = {
    "torch.linalg.cholesky": lambda A, B: torch.linalg.cholesky(A),
    "torch.linalg.cholesky_ex": lambda A, B: torch.linalg.cholesky_ex(A).L,
    "torch.linalg.solve_triangular": lambda T, B: torch.linalg.solve_triangular(T, B, upper=False),
    "torch.cholesky_solve": lambda L, B: torch.cholesky_solve(B, L),
    "torch.cholesky_inverse": lambda L, B: torch.cholesky_inverse(L),
}


@pytest.mark.parametrize("tier", ["gluon", "torch"])
@pytest.mark.parametrize("name", DIRECT | INSTALLED)
def test_inputs_and_gradients_stay_shared(name, tier):
    def outcome(prepare):
        sources = system()
        inputs = [prepare(source).requires_grad_() for source in sources]
        result = (DIRECT | INSTALLED)[name](*inputs)
        source = normal(*result.shape)
        gradient = prepare(source)
        with torch.autograd.set_multithreading_enabled(False):  # another thread would not have the pinned tier
            gradients = torch.autograd.grad(result, inputs, gradient, materialize_grads=True)
        return (result, gradients), list(map(is_shared, (*inputs, gradient), (*sources, source)))

    with installed() if name in INSTALLED else nullcontext(), running(tier):
        (expected, _), (found, shared) = outcome(torch.clone), outcome(torch._lazy_clone)
    assert shared == [True] * 3
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@TIERS
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
def test_sizes_stay_shared(tier, dtype):
    sources = system()[0], torch.tensor([2, 5], dtype=dtype, device=DEVICE)
    A, sizes = map(torch._lazy_clone, sources)
    with running(tier):
        dispatch.explain(A, sizes=sizes)
        found = dispatch.cholesky(A, sizes=sizes), dispatch.cholesky(A, sizes=sizes, out=torch.empty_like(A))
        assert all(map(is_shared, (A, sizes), sources))
        expected = dispatch.cholesky(sources[0], sizes=sources[1])
    assert all(torch.equal(each, expected) for each in found)


# Each takes the module to call, a matrix, the input that the result may replace, and `out`.
INTO = {
    "cholesky": lambda module, T, A, out: module.cholesky(A, out=out),
    "solve_triangular": lambda module, T, B, out: module.solve_triangular(T, B, upper=False, out=out),
    "cholesky_solve": lambda module, L, B, out: module.cholesky_solve(B, L, out=out),
    "cholesky_inverse": lambda module, T, L, out: module.cholesky_inverse(L, out=out),
}


@pytest.mark.parametrize("name", INTO)
@pytest.mark.parametrize("direct", [True, False], ids=["direct", "installed"])
@pytest.mark.parametrize("place", ["the input", "a clone of the input", "beside the input"])
def test_out_gets_memory_of_its_own(name, direct, place):
    module = dispatch if direct else torch.linalg if hasattr(torch.linalg, name) else torch
    A = system(12)[0]
    source = torch.stack([A, A])
    T, clone = torch._lazy_clone(source), torch._lazy_clone(source)
    X = clone[0]
    out = X if place == "the input" else clone[1] if place == "beside the input" else torch._lazy_clone(source)[0]
    with nullcontext() if direct else installed(), running("gluon"):
        expected = INTO[name](module, A, A, torch.empty_like(A))
        INTO[name](module, T[0], X, out)
    assert is_shared(T, source)
    assert is_shared(clone, source) == (place == "a clone of the input")
    assert torch.equal(source, torch.stack([A, A]))
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("module", [dispatch, torch.linalg], ids=["direct", "installed"])
def test_info_gets_memory_of_its_own(module):
    A, source = -system(12)[0], torch.full([2], 7, dtype=torch.int32, device=DEVICE)
    with nullcontext() if module is dispatch else installed(), running("gluon"):
        _, info = module.cholesky_ex(A, out=(A, torch._lazy_clone(source)))
    assert (info.tolist(), source.tolist()) == ([1, 1], [7, 7])


def test_kernels_are_launched_with_the_shared_address_only_for_reading(driver):  # noqa: F811
    call = plain_factor(2, 300, torch.float32, torch.device("cpu", 0))
    run = runners.native_runner(plans.program_for("gluon", call, Setup(H100, (narrow(),))), call.matrix.device, H100)
    source = torch.empty(call.matrix.shape)
    shared = source.data_ptr()

    def addresses(A, out):
        driver.launches.clear()
        run((A, None), out)
        return {value for launch in driver.launches for value in launch if isinstance(value, int)}

    A = torch._lazy_clone(source)
    assert shared in addresses(A, None)
    assert is_shared(A, source)
    in_place = addresses(A, A)
    assert shared not in in_place
    assert A.data_ptr() in in_place


@pytest.mark.parametrize("address", [internals.read_address, internals.address_by_storage])
def test_the_address_of_a_view(address):
    source = torch.empty(9, dtype=torch.float64, device=DEVICE)
    expected = source[3:].data_ptr()
    assert address(source[3:]) == expected
    clone = torch._lazy_clone(source)
    assert address(clone[3:]) == expected
    assert is_shared(clone, source)
