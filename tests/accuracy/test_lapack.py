"""LAPACK's nine types of test matrix for Cholesky, and public matrices, beside the LAPACK that torch has on the CPU."""

from pathlib import Path

import pytest
import scipy.io
import torch

import dispatch
from tests.support import DEVICE, KERNEL_ROUTES, assert_factor, each, running
from tools.matrices import error


def with_condition(n, condition, norm=1.0, rotated=True):
    """Eigenvalues fall geometrically from `norm`."""
    eigenvalues = torch.logspace(0, -1, n, condition, dtype=torch.float64)
    draws = torch.randn(n, n, dtype=torch.float64, generator=torch.Generator().manual_seed(n))
    Q = torch.linalg.qr(draws).Q if rotated else torch.eye(n, dtype=torch.float64)
    A = (Q * eigenvalues) @ Q.mT
    return (A + A.mT) * (norm / 2)


def zeroed(A, k):
    A[k] = A[:, k] = 0
    return A


def nine_types(n, dtype):
    """The scales are LAPACK's: a quarter of the smallest normal number over eps, and its reciprocal."""
    limits = torch.finfo(dtype)
    small, worst = 0.25 * limits.tiny / limits.eps, 0.1 / limits.eps
    types = [with_condition(n, 2, rotated=False), with_condition(n, 2)]
    types += [zeroed(with_condition(n, 2), k) for k in (0, n // 2, n - 1)]
    types += [with_condition(n, worst**0.5), with_condition(n, worst)]
    types += [with_condition(n, 2, small), with_condition(n, 2, 1 / small)]
    return torch.stack(types).to(DEVICE, dtype)


@pytest.mark.slow
@each(KERNEL_ROUTES)
def test_the_nine_types(route):
    A = nine_types(route.n, route.dtype)
    L, info = route.factor(A)
    assert (
        info.tolist()
        == torch.linalg.cholesky_ex(A.cpu()).info.tolist()
        == [0, 0, 1, route.n // 2 + 1, route.n] + [0] * 4
    )
    for member in (0, 1, 5, 6, 7, 8):
        assert_factor(A[member], L[member])


def is_at_the_edge(A):
    """Within rounding of a singular matrix, where LAPACK's builds disagree with one another too."""
    roots = A.diagonal().double().sqrt()
    return torch.linalg.eigvalsh((A / roots[:, None] / roots).cpu())[0].abs() < 4 * torch.finfo(A.dtype).eps


@pytest.fixture
def public_matrices(request):
    folder = request.config.getoption("--matrices")
    if folder is None:
        pytest.skip("needs --matrices=FOLDER, with symmetric matrices in .mtx files")
    paths = sorted(Path(folder).glob("*.mtx"))
    assert paths, f"{folder} has no .mtx file"
    return {path.stem: torch.tensor(scipy.io.mmread(path).toarray()) for path in paths}


@pytest.mark.parametrize("tier", ["gluon", "triton"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("permuted", [False, True])
def test_public_matrices(public_matrices, tier, dtype, permuted):
    for name, matrix in public_matrices.items():
        order = torch.randperm(len(matrix), generator=torch.Generator().manual_seed(0)) if permuted else slice(None)
        A = matrix[order][:, order].to(DEVICE, dtype)
        with running(tier):
            L, info = dispatch.cholesky_ex(A)
        theirs = torch.linalg.cholesky_ex(A.cpu())
        print(f"{name}: info {info} and E {error(A, L):.1f}; LAPACK {theirs.info} and {error(A.cpu(), theirs.L):.1f}")
        assert info == theirs.info or is_at_the_edge(A), name
        if not info:
            assert_factor(A, L)
