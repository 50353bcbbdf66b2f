"""Streams, graphs and threads, which need a real GPU."""

import pytest
import torch

import dispatch
from dispatch import capabilities
from tests.support import (
    DEVICE,
    FUSED_ROUTES,
    KERNEL_ROUTES,
    TRIANGULAR_ROUTES,
    assert_factor,
    each,
    needs_gpu,
    python,
    running,
    spd,
)

pytestmark = needs_gpu


@each(KERNEL_ROUTES)
def test_graph_replay_with_new_data(route):
    A = route.spd(batch=3)
    graph = torch.cuda.CUDAGraph()
    with route.running() as records:
        dispatch.cholesky_ex(A)
        with torch.cuda.graph(graph):
            L, info = dispatch.cholesky_ex(A)
        for seed, bad in ((1, 0), (2, 2)):
            A.copy_(route.spd(batch=3, seed=seed))[bad, 4, 4] = -1
            graph.replay()
            assert info.tolist() == [5 * (member == bad) for member in range(3)]
            assert_factor(A[info == 0], L[info == 0])
    assert len(records) == 2


@each(KERNEL_ROUTES)
def test_work_goes_to_the_current_stream_without_synchronising(route):
    A, stream = route.spd(), torch.cuda.Stream()
    late = torch.zeros_like(A)
    with route.running(), torch.cuda.stream(stream):
        dispatch.cholesky_ex(late)
        torch.cuda.synchronize()
        torch.cuda._sleep(20_000_000)
        late.copy_(A)
        torch.cuda.set_sync_debug_mode("error")
        try:
            result = dispatch.cholesky_ex(late)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    assert_factor(A, *result)


@each([route for route in TRIANGULAR_ROUTES + FUSED_ROUTES if route.tier != "torch"])
def test_solves_do_not_synchronise_and_replay_with_new_data(route):
    def solves(A, L, B):
        triangular = dispatch.solve_triangular(L, B, upper=False)
        return triangular, dispatch.cholesky_solve(B, L), dispatch.cholesky_inverse(L), *dispatch.solve_ex(A, B)

    inputs, graph = route.system(), torch.cuda.CUDAGraph()
    with route.running():
        torch.cuda.set_sync_debug_mode("error")
        try:
            solves(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        with torch.cuda.graph(graph):
            results = solves(*inputs)
        for seed in (1, 2):
            for old, new in zip(inputs, route.system(seed=seed), strict=True):
                old.copy_(new)
            graph.replay()
            assert all(map(torch.equal, results, solves(*inputs)))


@pytest.mark.parametrize("tier", ["gluon", "triton"])
def test_an_unknown_triton_gets_the_ordinary_launch(tier, monkeypatch):
    from dispatch import compiler

    monkeypatch.setattr(compiler, "LAUNCHER_KNOWN", ())
    A = spd("wishart", 2, 160)
    with running(tier):
        assert_factor(A, dispatch.cholesky(A))


def test_first_call_from_four_threads():
    code = """
from concurrent.futures import ThreadPoolExecutor
import torch, dispatch
def work(root):
    L = dispatch.cholesky(root**2 * torch.eye(160, device="cuda"))
    return torch.equal(L.cpu(), root * torch.eye(160)), dispatch.last_record().tier
print(set(ThreadPoolExecutor(4).map(work, (1, 2, 4, 8))))
"""
    result = python("-c", code)
    assert result.stdout == f"{ {(True, 'gluon' if capabilities.of_device(DEVICE).sm >= 80 else 'triton')} }\n", (
        result.stderr
    )


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_input_on_another_gpu():
    A = spd("wishart", 2, 128).to("cuda:1")
    assert_factor(A, *dispatch.cholesky_ex(A))
    assert (dispatch.last_record().device, torch.cuda.current_device()) == (A.device, 0)
