"""DTensors, in two gloo processes on loopback. Run as a script, this file is one of them."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

import dispatch
from dispatch.bridge.sharded import SECOND_DERIVATIVES
from tools.matrices import spd


def test_two_processes(tmp_path):
    from tests.support import python

    def rank(number):
        return python(
            "-m",
            "tests.bridge.test_sharded",
            number,
            tmp_path / "store",
            GLOO_SOCKET_IFNAME="lo",
            CUDA_VISIBLE_DEVICES="",
        )

    for result in ThreadPoolExecutor(2).map(rank, (0, 1)):
        assert result.stdout.split() == [check.__name__ for check in CHECKS], result.stderr


def system(*batch):
    A = spd("wishart", torch.Size(batch).numel(), 4, torch.float64).view(*batch, 4, 4)
    return A, torch.randn(*batch, 4, 2, dtype=A.dtype, generator=torch.Generator().manual_seed(0))


def everything(A, B):
    (L, info), solved = dispatch.cholesky_ex(A), dispatch.solve_ex(A, B)
    triangular = dispatch.solve_triangular(L, B, upper=False)
    density = dispatch.gaussian_log_prob_ex(A, B[..., 0])
    family = *dispatch.pivoted_cholesky(A, max_rank=3), *dispatch.cholesky_update_ex(L, B)
    return L, info, *solved, *density, *family, triangular, dispatch.cholesky_solve(B, L), dispatch.cholesky_inverse(L)


def each_rank_works_on_its_own_members(mesh):
    """The shards are uneven, and in the last case one is empty."""
    for batch, dim, local in (((5,), 0, [(3,), (2,)]), ((2, 3), 1, [(2, 2), (2, 1)]), ((1,), 0, [(1,), (0,)])):
        whole = system(*batch)
        sharded = [distribute_tensor(each, mesh, [Shard(dim)]) for each in whole]
        with CommDebugMode() as traffic, dispatch.recording() as records:
            results = everything(*sharded)
        assert traffic.get_total_counts() == 0
        assert {record.shape[:-2] for record in records} == {local[mesh.get_rank()]}
        assert {each.placements for each in results} == {(Shard(dim),)}
        assert dispatch.explain(sharded[0]).shape == records[0].shape
        torch.testing.assert_close([each.full_tensor() for each in results], everything(*whole))


def gradients_and_replicated_operands(mesh):
    A, B = system(5)
    cases = [(A, B, Shard(0), Shard(0)), (A[0], B, Replicate(), Shard(0)), (A, B, Shard(0), Replicate())]
    for *whole, for_A, for_B in [*cases, (A, B[..., 0], Shard(0), Shard(0)), (A, B[:1], Shard(0), Replicate())]:
        sharded = [distribute_tensor(each, mesh, [placed]) for each, placed in zip(whole, (for_A, for_B), strict=True)]
        outcomes = []
        for inputs, gathered in ((whole, torch.clone), (sharded, DTensor.full_tensor)):
            inputs = [each.detach().requires_grad_() for each in inputs]
            loss = gathered(dispatch.solve(*inputs)).sin().sum() + gathered(dispatch.logdet(inputs[0])).sum()
            outcomes.append([loss, *map(gathered, torch.autograd.grad(loss, inputs))])
        torch.testing.assert_close(*outcomes)


def updates_of_a_replicated_factor(mesh):
    """Unlike a solve's, their `info` has the broadcast batch."""
    whole = torch.eye(4, dtype=torch.float64), system(5)[1]
    L, V = (distribute_tensor(each, mesh, [at]) for each, at in zip(whole, (Replicate(), Shard(0)), strict=True))
    results = dispatch.cholesky_update_ex(L, V)
    assert {each.placements for each in results} == {(Shard(0),)}
    torch.testing.assert_close([each.full_tensor() for each in results], list(dispatch.cholesky_update_ex(*whole)))


def points_that_share_a_replicated_covariance(mesh):
    for n in (4, 66):  # the larger keeps its factor
        whole = spd("wishart", 1, n, torch.float64)[0], torch.linspace(-1, 1, 3 * n, dtype=torch.float64).view(3, n)
        sharded = [distribute_tensor(each, mesh, [at]) for each, at in zip(whole, (Replicate(), Shard(0)), strict=True)]
        outcomes = []
        for inputs, gathered in ((whole, torch.clone), (sharded, DTensor.full_tensor)):
            inputs = [each.detach().requires_grad_() for each in inputs]
            p = gathered(dispatch.gaussian_log_prob(*inputs))
            outcomes.append([p, *map(gathered, torch.autograd.grad(p.sin().sum(), inputs))])
        torch.testing.assert_close(*outcomes)


def second_derivatives_are_right_or_refused(mesh):
    def second(A, gathered):
        (gradient,) = torch.autograd.grad(gathered(dispatch.logdet(A.requires_grad_())).sum(), A, create_graph=True)
        return gathered(torch.autograd.grad(gathered(gradient).square().sum(), A)[0])

    A = system(4)[0]
    sharded = distribute_tensor(A.clone(), mesh, [Shard(0)])
    if SECOND_DERIVATIVES:
        torch.testing.assert_close(second(sharded, DTensor.full_tensor), second(A, torch.clone))
    else:
        with pytest.raises(NotImplementedError, match="before torch 2.13"):
            second(sharded, DTensor.full_tensor)


def out_and_sizes(mesh):
    whole, sizes = system(3)[0], torch.tensor([1, 4, 2])
    A, own = (distribute_tensor(each.clone(), mesh, [Shard(0)]) for each in (whole, sizes))
    assert dispatch.cholesky_inverse(dispatch.cholesky(A, out=A, sizes=own), out=A) is A
    torch.testing.assert_close(A.full_tensor(), dispatch.cholesky_inverse(dispatch.cholesky(whole, sizes=sizes)))


def ragged_solves(mesh):
    def outcome(A, B, sizes, gathered):
        inputs = A.detach().requires_grad_(), B.detach().requires_grad_()
        results = *dispatch.solve_ex(*inputs, sizes=sizes), *dispatch.logdet_ex(inputs[0], sizes=sizes)
        X, _, logarithm, _ = results = list(map(gathered, results))
        return *results, *map(gathered, torch.autograd.grad(X.sin().sum() + logarithm.sum(), inputs))

    whole = *system(3), torch.tensor([1, 5, 3])
    A, B, sizes = (distribute_tensor(each, mesh, [Shard(0)]) for each in whole)
    torch.testing.assert_close(outcome(A, B, sizes, DTensor.full_tensor), outcome(*whole, torch.clone))
    with pytest.raises(ValueError, match=r"sizes\[1\] is negative or larger"):
        dispatch.logdet(A, sizes=sizes)
    with pytest.raises(RuntimeError, match="but sizes is not"):
        dispatch.solve(A, B, sizes=whole[2])


def every_rank_raises_for_one_ranks_failure(mesh):
    A, _ = system(4)
    with CommDebugMode() as traffic:
        dispatch.cholesky(distribute_tensor(A, mesh, [Shard(0)], src_data_rank=None))
    assert [str(name) for name in traffic.get_comm_counts()] == ["c10d_functional.all_reduce"]
    A[3, 1, 1] = -1
    with pytest.raises(torch.linalg.LinAlgError, match="Batch element 3"):
        dispatch.cholesky(distribute_tensor(A, mesh, [Shard(0)]))


def a_full_graph(mesh):
    whole = system(4)
    compiled = torch.compile(lambda A, B: dispatch.solve(A, B), fullgraph=True, backend="aot_eager")
    result = compiled(*(distribute_tensor(each, mesh, [Shard(0)]) for each in whole))
    torch.testing.assert_close(result.full_tensor(), dispatch.solve(*whole))


def refusals(mesh):
    A, B = system(2, 2)

    def placed(tensor, dim):
        return distribute_tensor(tensor, mesh, [Shard(dim)])

    for call, error, text in [
        (lambda: dispatch.cholesky(placed(A, 2)), NotImplementedError, "no rank has a whole matrix"),
        (lambda: dispatch.logdet(placed(A[0, 0], 0)), NotImplementedError, "Shard over a batch dimension"),
        (lambda: dispatch.solve(placed(A, 0), placed(B, 3)), NotImplementedError, "B of shape"),
        (lambda: dispatch.cholesky(DTensor.from_local(A, mesh, [Partial()])), NotImplementedError, "Partial"),
        (lambda: dispatch.solve(placed(A, 0), placed(B, 1)), RuntimeError, "on different ranks"),
        (lambda: dispatch.solve(placed(A[:1], 0), placed(B, 0)), RuntimeError, "on different ranks"),
        (lambda: dispatch.solve(placed(A, 0), B), RuntimeError, "but B is not"),
    ]:
        with pytest.raises(error, match=text):
            call()


CHECKS = [
    each_rank_works_on_its_own_members,
    gradients_and_replicated_operands,
    updates_of_a_replicated_factor,
    points_that_share_a_replicated_covariance,
    second_derivatives_are_right_or_refused,
    out_and_sizes,
    ragged_solves,
    every_rank_raises_for_one_ranks_failure,
    a_full_graph,
    refusals,
]

if __name__ == "__main__":
    dist.init_process_group("gloo", f"file://{sys.argv[2]}", world_size=2, rank=int(sys.argv[1]))
    device_mesh = init_device_mesh("cpu", (2,))
    for check in CHECKS:
        check(device_mesh)
        print(check.__name__)
    dist.destroy_process_group()
