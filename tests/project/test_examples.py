"""The examples, run small."""

import importlib
import re
import runpy
import sys
from functools import partial

import pytest
import torch

import dispatch
from tests.support import DEVICE, GPU, ROOT, SM, installed, python, running

THROUGH_LIBRARIES = [
    ("gp_regression", "--outputs 2 --points 40 --steps 3", 1e-4),
    ("bayesian_optimization", "--points 12 --rounds 2 --steps 3", 1e-8),
]
DIRECT = [
    ("kalman_filter", "--targets 50 --steps 5", 1e-5),
    ("kalman_filter", "--square-root --targets 4 --steps 3", 1e-5),
    ("gptq", "--features 100", 1e-5),
    ("preconditioned_cg", "--points 100 --rank 12", 1e-6),
]


@pytest.mark.slow
@pytest.mark.parametrize("name, arguments, tolerance", THROUGH_LIBRARIES + DIRECT)
def test_all_ways_agree(name, arguments, tolerance):
    result = python(f"examples/{name}.py", *arguments.split(), "--repeats", 1)
    assert result.returncode == 0, result.stderr
    theirs, *ours, differences = result.stdout.splitlines()
    assert re.match(r" +torch: +[\d.]+ ms", theirs)
    ways = ["dispatch", "likelihood"] if name == "gp_regression" else ["dispatch"]
    for way, line, difference in zip(ways, ours, differences.partition(":")[2].split("and"), strict=True):
        assert re.match(rf" *{way}: +[\d.]+ ms", line)
        assert ("on the gluon tier" in line) == (GPU and SM >= 80)
        assert float(difference) <= tolerance


@pytest.mark.skipif(GPU, reason="with a GPU, the scripts themselves run the kernels")
@pytest.mark.parametrize("name, arguments, tolerance", DIRECT)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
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


@pytest.fixture
def example(monkeypatch):
    """Imports one by name."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    with torch.random.fork_rng():
        yield importlib.import_module


def by_square_roots(kalman, readings, factor):
    with dispatch.recording() as records:
        found = kalman.track_square_root(
            kalman.by_update, partial(dispatch.solve_triangular, upper=False), readings, factor
        )
    assert {record.op for record in records} == {"cholesky_update_ex", "solve_triangular"}  # neither synchronises
    return found


@pytest.mark.parametrize("scale", [1, 1e-5], ids=["noisy", "precise"])
def test_the_square_root_filter_has_the_plain_ones_estimates(scale, example):
    """The plain one is in float64, and the noise is correlated."""
    kalman = example("kalman_filter")
    readings, factor = kalman.simulate(20, 30)
    factor = scale * (factor + 0.3 * torch.randn_like(factor).tril(-1))
    noise = factor.double() @ factor.double().mT
    expected = kalman.track(lambda S, B: torch.linalg.solve(S, B.double()), readings.double(), noise)
    assert (by_square_roots(kalman, readings, factor) - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_preconditioner_cuts_the_iterations(example):
    cg = example("preconditioned_cg")
    K, y = cg.simulate(400)
    ways = torch.clone, cg.on_dispatch(K, 30), cg.on_dispatch(K, 60), cg.on_torch(K, 60), cg.on_dispatch(K, 1000)
    solutions, (plain, lower, ours, theirs, whole) = zip(*(cg.conjugate_gradients(K, y, w) for w in ways), strict=True)
    assert all((K @ x + cg.NOISE * x - y).norm() <= 2e-8 * y.norm() for x in solutions)
    assert whole <= 2 and ours < lower < plain and 5 * ours <= plain
    assert ours <= 1.25 * theirs


@pytest.fixture
def gp_regression(example):
    return example("gp_regression")


def botorch_model(kind):
    """All have priors. `gp_regression` must have been imported, for the sake of torch 2.16."""
    import gpytorch
    from botorch import models

    torch.manual_seed(0)
    x = torch.rand(14, 2, dtype=torch.float64, device=DEVICE)
    y = (4 * x).sin() + 0.1 * torch.randn_like(x)
    if kind == "batch":
        return models.SingleTaskGP(x, y)
    if kind == "tasks":
        return models.KroneckerMultiTaskGP(x, y)
    if kind == "fixed noise":
        return models.SingleTaskGP(x, y[:, :1], torch.full_like(y[:, :1], 0.01))
    if kind == "added loss":
        noise = gpytorch.likelihoods.GaussianLikelihood(noise_prior=gpytorch.priors.GammaPrior(1.1, 0.5))
        kernel = gpytorch.kernels.InducingPointKernel(gpytorch.kernels.RBFKernel(), x[:4].clone(), noise)
        return models.SingleTaskGP(x, y[:, :1], likelihood=noise, covar_module=kernel)
    return models.SingleTaskGP(x, y[:, :1])


@pytest.mark.parametrize("kind", ["plain", "batch", "tasks", "fixed noise", "added loss"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_likelihood_class_has_gpytorchs_value_and_gradients(kind, gp_regression):
    def value_and_gradients(loss):
        model = botorch_model(kind).train()
        value = loss(model.likelihood, model)(model(*model.train_inputs), model.train_targets, *model.train_inputs)
        assert list(model.named_priors())
        assert bool(list(model.added_loss_terms())) == (kind == "added loss")
        return value, *torch.autograd.grad(value.sum(), list(model.parameters()))

    expected = value_and_gradients(gp_regression.ExactMarginalLogLikelihood)
    with running("gluon") as records:
        found = value_and_gradients(gp_regression.FactoredLogLikelihood)
    assert records[0].op == "gaussian_log_prob"
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "batch"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_botorch_fits_with_the_likelihood_class(kind, gp_regression):
    from botorch.fit import fit_gpytorch_mll

    def fitted(loss):
        model = botorch_model(kind)
        assert not fit_gpytorch_mll(loss(model.likelihood, model)).training
        return list(model.parameters())

    expected = fitted(gp_regression.ExactMarginalLogLikelihood)
    with running("gluon" if GPU else "torch") as records:
        found = fitted(gp_regression.FactoredLogLikelihood)
    assert records[0].op == "gaussian_log_prob"
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_likelihood_class_raises_what_botorch_recovers_from(gp_regression):
    from botorch.optim.utils.common import _handle_numerical_errors

    model = botorch_model("plain").train()
    model.likelihood.noise_covar.raw_noise.data.fill_(-1)
    with pytest.raises(torch.linalg.LinAlgError) as raised:
        gp_regression.FactoredLogLikelihood(model.likelihood, model)(model(*model.train_inputs), model.train_targets)
    loss, _ = _handle_numerical_errors(raised.value, torch.zeros(1).numpy())
    assert torch.tensor(loss).isnan()
