"""The benchmark's suites of whole jobs and of likelihoods, at their small sizes."""

import importlib.util
import json
import statistics

import pytest
import torch

import dispatch
from dispatch import drop_in
from tests.support import DEVICE, GPU, SM, running
from tools import bench, jobs, likelihood, timing, whole_jobs

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

BEST_TIER = "torch" if not GPU else "gluon" if SM >= 80 else "triton"
JOBS = {job.name: job for job in whole_jobs.whole_jobs(small=True)}


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    """Small sizes on a GPU too, and as few turns as give a time."""
    monkeypatch.setattr(bench, "whole_jobs", lambda small=True: list(JOBS.values()))
    monkeypatch.setattr(bench, "SHAPES", likelihood.SMALL_SHAPES)
    monkeypatch.setattr(timing, "ROUNDS", 2)
    monkeypatch.setattr(timing, "WARMING", 1)
    monkeypatch.setattr(likelihood, "CALLS", 2)
    with torch.random.fork_rng():
        yield


def report_of(arguments, capsys):
    assert bench.main([*arguments.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_suite_of_jobs(capsys):
    report = report_of("--suite jobs", capsys)
    rows = {row["step"]: row for row in report["rows"]}
    assert (report["version"], list(rows)) == (1, list(JOBS))
    assert {row["tier"] for name, row in rows.items() if name != "equaliser"} == {BEST_TIER}
    counted = [row["torch_us"] / row["us"] for row in rows.values() if not row["extra"]]
    assert len(counted) == 10
    assert report["geometric_mean"] == pytest.approx(statistics.geometric_mean(counted), rel=1e-12)
    assert rows["exact_gp_log_prob"]["peer_difference"] > 100 * rows["exact_gp_log_prob"]["difference"]
    bench.show(report)
    shown = capsys.readouterr().out
    assert all(text in shown for text in (*JOBS, "GPyTorch's estimate takes", "not in the geometric mean"))


def test_jobs_are_chosen_by_name(capsys):
    report = report_of("--suite jobs --job gptq_layer --job vecchia", capsys)
    assert [row["step"] for row in report["rows"]] == ["vecchia", "gptq_layer"]


@pytest.mark.parametrize(
    "name",
    [
        name if name == "gptq_chain" else pytest.param(name, marks=pytest.mark.slow)
        for name in JOBS
        if name != "equaliser"
    ],
)
def test_each_job_reaches_the_kernels(name, monkeypatch):
    if not GPU:
        monkeypatch.setattr(dispatch, "install", lambda: setattr(drop_in, "_library", drop_in.replace_operators("CPU")))
    with running("gluon"):
        row = whole_jobs.measure_whole_job(JOBS[name], DEVICE, "gluon")
    assert (row["tier"], row["faults"]) == ("gluon", [])


def test_a_job_that_never_reaches_the_kernels_is_a_fault(monkeypatch):
    monkeypatch.setattr(dispatch, "install", lambda: None)
    row = whole_jobs.measure_whole_job(JOBS["vecchia"], DEVICE, "triton")
    assert (row["tier"], row["faults"]) == ("torch", ["a call did not run on the triton tier"])


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_a_job_whose_results_differ_is_a_fault(factor):
    def wrong(dtype, n):
        H = jobs.covariance(n=n, dtype=dtype)
        return lambda: factor * dispatch.cholesky(dispatch.cholesky_inverse(dispatch.cholesky(H)), upper=True)

    (fault,) = whole_jobs.measure_whole_job(JOBS["gptq_chain"]._replace(ours=wrong), DEVICE, None)["faults"]
    assert fault.startswith(f"the results differ by {factor - 1:.1e}")


def test_gptq_in_blocks_is_gptq_column_by_column(monkeypatch):
    def loss(block):
        monkeypatch.setattr(jobs, "GPTQ_BLOCK", block)
        torch.manual_seed(0)
        return jobs.gptq_layer(torch.float64, 20)()

    torch.testing.assert_close([loss(8), loss(1)], [loss(20)] * 2)


def test_the_suite_of_likelihoods(capsys):
    rows = report_of("--suite likelihood", capsys)["rows"]
    assert [(row["batch"], row["n"], row["tier"]) for row in rows] == [(5, 12, BEST_TIER), (1, 70, BEST_TIER)]
    assert all(0 < row["error"] <= 3 * row["torch_error"] < 1000 for row in rows)


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("jax") is None, reason="needs JAX")
def test_jax_computes_the_same_gradient(capsys):
    report = report_of("--suite likelihood --jax", capsys)
    assert all(0 < row["peer_error"] <= 10 * row["torch_error"] for row in report["rows"])
    bench.show(report)
    assert "jax.jit takes" in capsys.readouterr().out


def test_an_inaccurate_gradient_fails_the_benchmark(monkeypatch, capsys):
    right = dispatch.gaussian_log_prob_ex
    monkeypatch.setattr(dispatch, "gaussian_log_prob_ex", lambda A, x: right(A, 1.001 * x))
    assert bench.main(["--suite", "likelihood"]) == 1
    assert "gaussian_log_prob_ex 5x12: the error is" in capsys.readouterr().err


@pytest.mark.parametrize("arguments, text", [("--suite jobs", "need GPyTorch"), ("--suite likelihood --jax", "JAX")])
def test_a_missing_package_is_named(arguments, text, monkeypatch, capsys):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(SystemExit, match="2"):
        bench.main(arguments.split())
    assert text in capsys.readouterr().err
