"""The examples, run small."""

import re

import pytest

from tests.support import GPU, SM, python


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
