"""The examples, run small."""

import importlib
import re

import pytest

from tests.support import GPU, ROOT, SM, installed, python, running


@pytest.mark.parametrize(
    "name, arguments, tolerance",
    [
        ("gp_regression", "--outputs 2 --points 40 --steps 3", 1e-4),
        ("bayesian_optimization", "--points 12 --rounds 2 --steps 3", 1e-8),
        ("kalman_filter", "--targets 50 --steps 5", 1e-5),
        ("gptq", "--features 100", 1e-5),
    ],
)
def test_both_ways_agree(name, arguments, tolerance):
    result = python(f"examples/{name}.py", *arguments.split(), "--repeats", 1)
    assert result.returncode == 0, result.stderr
    theirs, ours, difference = result.stdout.splitlines()
    assert re.match(r" +torch: +[\d.]+ ms", theirs)
    assert re.match(r"dispatch: +[\d.]+ ms", ours)
    assert ("on the gluon tier" in ours) == (GPU and SM >= 80)
    assert float(difference.split()[-1]) <= tolerance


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
