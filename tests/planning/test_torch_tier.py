"""The torch tier adds few operations to torch's own, and keeps this library's rules for pivots and layouts."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dispatch
from dispatch.call import OPS
from dispatch.ops.factor import FACTOR
from dispatch.planning import execution
from dispatch.tiers import torch_tier
from tests.support import DEVICE, GPU, normal, running

NAN, INF = float("nan"), float("inf")
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)


@pytest.fixture(params=["native"] if GPU else ["native", "as on a GPU"])
def each_way(request):
    """The tier takes other ways on a GPU, which CPU tensors that claim to be on one take too."""
    if request.param == "native":
        yield
    else:
        with as_on_a_gpu():
            yield


@contextmanager
def as_on_a_gpu():
    with mock.patch.multiple(torch.Tensor, is_cpu=False, is_cuda=True):
        yield


class Operations(TorchDispatchMode):
    """The names of those that compute or copy, and so launch a kernel on a GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        name = function.overloadpacket.__name__
        if not (function.is_view or torch.Tag.inplace_view in function.tags or "empty" in name):
            self.names.append(name)
        return function(*arguments, **(options or {}))


def definite(batch, n, dtype):
    X = normal(batch, n, n, dtype=dtype)
    return X @ X.mH / n + torch.eye(n, device=DEVICE)


def operations_of(op, matrix, B, *options):
    inputs = (matrix,) if B is None else (matrix, B)
    _, run = execution.plan(OPS[op], inputs, (*options, "torch"))
    with Operations() as operations:
        run(inputs)
    return operations.names


@pytest.mark.parametrize("upper", [False, True])
def test_a_small_factorization_adds_few_operations(each_way, upper):
    A = definite(10, 4, torch.float32)
    _, run = execution.plan(FACTOR, (A, None), ("cholesky_ex", upper, "full", "torch"))
    with Operations() as operations:
        run((A, None))
    assert len(operations.names) == (1 if A.is_cpu else 6 if upper else 7)
    assert "_local_scalar_dense" not in operations.names


def test_a_large_matrix_on_the_cpu_is_factored_in_a_plain_copy():
    A = torch.eye(200)
    watching = mock.patch.object(torch.linalg, "cholesky_ex", wraps=torch.linalg.cholesky_ex)
    with watching as cholesky_ex, Operations() as operations:
        torch_tier.cholesky(A, upper=False)
    assert operations.names[:2] == ["clone", "linalg_cholesky_ex"]
    assert cholesky_ex.call_args.args[0] is cholesky_ex.call_args.kwargs["out"][0]


def test_a_solve_on_the_cpu_copies_no_result():
    L, B = torch.eye(4).repeat(3, 1, 1), torch.ones(3, 4, 2)
    assert operations_of("solve_triangular", L, B, False, True, False) == ["linalg_solve_triangular"]
    assert not {"clone", "copy_"} & {*operations_of("cholesky_solve", L, B, False)}
    assert not {"clone", "copy_", "masked_fill"} & {*operations_of("cholesky_inverse", L, None, False)}


@pytest.mark.parametrize("device, name", [("cpu", "cholesky_inverse"), ("meta", "linalg.solve_triangular")])
def test_the_record_of_an_inverse_names_what_ran(device, name):
    """Every device but the CPU takes the way of a GPU."""
    L = torch.eye(4, device=device)
    record, run = execution.plan(OPS["cholesky_inverse"], (L,), (False, "torch"))
    with Operations() as operations:
        run((L,))
    assert [kernel.name for kernel in record.kernels] == [name]
    assert name.replace(".", "_") in operations.names


def test_the_inverse_on_a_gpu_avoids_the_operations_that_synchronise():
    with as_on_a_gpu():
        names = operations_of("cholesky_inverse", torch.eye(4, device=DEVICE), None, False)
    assert not {"cholesky_inverse", "cholesky_solve", "_local_scalar_dense"} & set(names)


@DTYPES
@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("batch, n, columns", [(1, 1, 1), (2, 5, 1), (2, 50, 3), (2, 130, 2)])
def test_results_are_torchs_in_new_row_major_tensors(each_way, dtype, upper, batch, n, columns):
    """A is made from its factor, and the solves are held against LU, so that no routine is compared with itself."""
    L = normal(batch, n, n, dtype=dtype, seed=1).tril(-1) / n + torch.linspace(1, 2, n, device=DEVICE).diag()
    A, B = L @ L.mH, normal(batch, n, columns, dtype=dtype)
    other = torch.full_like(A, NAN).tril(-1) if upper else torch.full_like(A, NAN).triu(1)
    factor, given = L.mH.resolve_conj() if upper else L.mT.contiguous().mT, B.clone()
    with running("torch"):
        pairs = [
            (dispatch.cholesky(A + other, upper=upper), factor),
            (dispatch.cholesky(A.mH, upper=upper), factor),
            (dispatch.cholesky_solve(B, factor + other, upper), torch.linalg.solve(A, B)),
            (dispatch.cholesky_solve(B.conj(), factor.mH, not upper), torch.linalg.solve(A, B.conj())),
            (dispatch.cholesky_inverse(factor + other, upper), A.inverse()),
            (dispatch.cholesky_inverse(factor.mH, not upper), A.inverse()),
            (dispatch.solve_triangular(factor.mH, B, upper=not upper), factor.mH.inverse() @ B),
            (dispatch.solve_triangular(factor, B.mH, upper=upper, left=False), B.mH @ factor.inverse()),
        ]
    assert torch.equal(B, given)
    for ours, theirs in pairs:
        torch.testing.assert_close(ours, theirs)
        assert (ours.stride(), ours.is_conj(), ours._base) == (torch.empty(ours.shape).stride(), False, None)


def test_a_zero_on_the_diagonal_spoils_one_inverse(each_way):
    L = torch.eye(3, device=DEVICE).repeat(2, 1, 1)
    L[0, 1, 1] = 0
    Z = dispatch.cholesky_inverse(L, tier="torch")
    assert not Z[0].isfinite().all()
    assert torch.equal(Z[1], L[1])


@DTYPES
@pytest.mark.parametrize(
    "roots, stopped_at, expected",
    [
        ([1, 1, 1], 0, 0),
        ([1, 1, 1], 1, 1),
        ([1, 1, 1], 3, 3),
        ([1, 1, -1], 2, 2),
        ([1, INF, -1], 3, 2),
        ([INF, NAN, 1], 0, 1),
        ([1, 1, NAN], 0, 3),
        ([1, INF, 1], 0, 2),
        ([1e-160, 1, 1], 0, 1),
        ([1, 1e-160, NAN], 3, 2),
    ],
)
@pytest.mark.parametrize("batch", [1, 100])
def test_info_is_the_first_failure_whatever_lapack_leaves_on_the_diagonal(dtype, batch, roots, stopped_at, expected):
    factor = torch.eye(3, dtype=dtype).repeat(batch, 1, 1)
    factor[-1] = torch.tensor(roots, dtype=dtype).diag()
    info = torch.tensor([0] * (batch - 1) + [stopped_at], dtype=torch.int32)
    info = torch_tier.first_bad_pivot(factor, info)
    assert (info.tolist(), info.dtype) == ([0] * (batch - 1) + [expected], torch.int32)


def test_a_gpu_keeps_a_failure_that_left_no_bad_root():
    with as_on_a_gpu():
        info = torch_tier.first_bad_pivot(torch.eye(3).repeat(2, 1, 1), torch.tensor([0, 2], dtype=torch.int32))
    assert info.tolist() == [0, 2]


@DTYPES
@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("n", [3, 17, 40, 130, 600])
def test_the_first_of_two_failures_is_found_in_torchs_factor(each_way, dtype, upper, batch, n):
    """The first has a positive diagonal entry, which a library that stopped without writing would leave there."""
    for k in sorted({1, n // 2, n - 2}):
        for entry in (1, 0.5):
            A = torch.eye(n, dtype=dtype, device=DEVICE).repeat(batch, 1, 1)
            A[-1, k, 0], A[-1, 0, k], A[-1, k, k], A[-1, -1, -1] = 1, 1, entry, -1
            assert torch_tier.cholesky(A, upper)[1].tolist() == [0] * (batch - 1) + [k + 1]
