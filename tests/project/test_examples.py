"""The examples, run small."""

import importlib
import re
import runpy
import sys

import pytest
import torch

from tests.support import GPU, ROOT, SM, installed, python, running

THROUGH_LIBRARIES = [
    ("gp_regression", "--outputs 2 --points 40 --steps 3", 1e-4),
    ("bayesian_optimization", "--points 12 --rounds 2 --steps 3", 1e-8),
]
DIRECT = [("kalman_filter", "--targets 50 --steps 5", 1e-5), ("gptq", "--features 100", 1e-5)]


@pytest.mark.slow
@pytest.mark.parametrize("name, arguments, tolerance", THROUGH_LIBRARIES + DIRECT)
def test_both_ways_agree(name, arguments, tolerance):
    result = python(f"examples/{name}.py", *arguments.split(), "--repeats", 1)
    assert result.returncode == 0, result.stderr
    theirs, ours, difference = result.stdout.splitlines()
    assert re.match(r" +torch: +[\d.]+ ms", theirs)
    assert re.match(r"dispatch: +[\d.]+ ms", ours)
    assert ("on the gluon tier" in ours) == (GPU and SM >= 80)
    assert float(difference.split()[-1]) <= tolerance


@pytest.mark.skipif(GPU, reason="with a GPU, the scripts themselves run the kernels")
@pytest.mark.parametrize("name, arguments, tolerance", DIRECT)
def test_direct_calls_get_the_same_results_from_the_kernels(name, arguments, tolerance, monkeypatch, capsys):
    """As a script with no GPU, such an example runs the torch tier."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name, *arguments.split(), "--repeats", "1"])
    with running("gluon"), torch.random.fork_rng():
        runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
    assert 0 < float(capsys.readouterr().out.split()[-1]) <= tolerance


@pytest.mark.parametrize(
    "name, function, sizes, tolerance",
    [("gp_regression", "fit_and_predict", (2, 40, 2), 1e-4), ("bayesian_optimization", "optimise", (18, 1, 2), 1e-8)],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_unmodified_libraries_get_the_same_results_from_the_kernels(name, function, sizes, tolerance, monkeypatch):
    """As a script with no GPU, such an example only compares torch with itself."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    program = getattr(importlib.import_module(name), function)
    expected = program(*sizes)
    with installed(), running("gluon"):
        assert (program(*sizes) - expected).norm() <= tolerance * expected.norm()
