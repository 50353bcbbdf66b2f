"""Run as a program: for each private name of torch that is given, use the library as if that name had gone.

torch is imported once, and each name gets a fork. It prints the names that passed.
"""

import importlib
import multiprocessing
import operator
import sys
from contextlib import contextmanager

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx


@contextmanager
def hidden(name):
    """Only while the library is imported, because torch's own Python code still needs most of these."""
    path, _, last = name.removeprefix("torch.").rpartition(".")
    owner = operator.attrgetter(path)(torch) if path else torch
    with pytest.MonkeyPatch.context() as patch:
        if owner is torch.Tensor:  # inherited from a class that cannot be changed
            patch.setattr(owner, last, Gone(), raising=False)
        else:
            patch.delattr(owner, last, raising=False)
        assert not hasattr(owner, last)
        yield


class Gone:
    def __get__(self, instance, owner):
        raise AttributeError


def use_the_library(name):
    with hidden(name):
        import dispatch
    from tests.support import installed, running

    A, B = torch.eye(12) + torch.ones(2, 12, 12), torch.ones(2, 12, 1)
    L, close = torch.linalg.cholesky(A), torch.testing.assert_close

    with running("gluon") as records:  # whose kernels read and write raw memory
        close(dispatch.cholesky(A), L)
        close(dispatch.cholesky(torch._neg_view(-A)), L)
        close(dispatch.cholesky(torch._lazy_clone(A)[1]), L[1])
        close(dispatch.cholesky_solve(torch._efficientzerotensor(B.shape), L), 0 * B)
        close(torch.vmap(dispatch.cholesky)(A), L)
        close(make_fx(lambda A: dispatch.cholesky(A))(A)(4 * A), 2 * L)
        close(make_fx(lambda A: dispatch.cholesky(A), pre_dispatch=True)(A)(4 * A), 2 * L)
        if hasattr(torch.jit, "trace"):
            close(torch.jit.trace(lambda A: dispatch.cholesky(A), A)(4 * A), 2 * L)

        work = torch._lazy_clone(A)
        assert dispatch.cholesky(work, out=work) is work
        assert work._version > 0
        close((work, A), (L, L @ L.mT))
        close(dispatch.cholesky_ex(work := A.clone(), out=(A.clone(), work.view(torch.int32)[0, 0, :2])).L, L)
        with pytest.raises(torch.linalg.LinAlgError):
            dispatch.cholesky(-A)
        with pytest.raises(RuntimeError, match="automatic differentiation or vmap"):
            torch.vmap(lambda A: dispatch.cholesky(A, out=A))(A)

        leaf, x = A.clone().requires_grad_(), B[..., 0]
        turns = [torch.autograd.grad(dispatch.gaussian_log_prob(leaf, x).sum(), leaf) for _ in range(6)]
        close(turns[-1], turns[0])

        earlier = len(records)
        with installed():
            close(torch.linalg.cholesky(A), L)
        torch.linalg.cholesky(A)
        assert len(records) == earlier + 1

    def derivatives(factor):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(factor(forward_ad.make_dual(A, A))).tangent
        leaf = A.clone().requires_grad_()
        batched = torch.autograd.grad(factor(leaf), leaf, torch.stack([A, L]), is_grads_batched=True)
        return tangent, batched, torch.func.grad(lambda X: (factor(X) + X * factor(A)).sum())(A)

    close(derivatives(dispatch.cholesky), derivatives(torch.linalg.cholesky))
    in_place = torch.compile(lambda A: dispatch.cholesky(A, out=A), fullgraph=True, backend="eager")
    close(in_place(A.clone()), L)
    print(name)


if __name__ == "__main__":
    # These load most of what the forks need.
    importlib.import_module("tests.harness.gluon_on_cpu")
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    torch.testing.assert_close(make_fx(lambda x: x + 1)(torch.ones(1))(torch.zeros(1)), torch.ones(1))
    for name in sys.argv[1:]:
        process = multiprocessing.get_context("fork").Process(target=use_the_library, args=[name], name=name)
        process.start()
        process.join()
