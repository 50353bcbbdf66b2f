"""Fit a Gaussian process with GPyTorch and predict, three ways: on torch, under `install()`, and with our likelihood.

`install()` needs no change to the model. The likelihood takes one class, in place of `ExactMarginalLogLikelihood`.
"""

import argparse
from functools import partial

import torchscript  # noqa: F401

# isort: split
import gpytorch
import torch
from comparison import DEVICE, compare, installed
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.mlls import ExactMarginalLogLikelihood

import dispatch


class FactoredLogLikelihood(ExactMarginalLogLikelihood):
    """The same value by `gaussian_log_prob`, at any number of points. BoTorch's `fit_gpytorch_mll` takes it too.

    It adds no jitter to an indefinite covariance, but raises `LinAlgError`. It does not mask missing targets.
    """

    def forward(self, prior: MultivariateNormal, y: torch.Tensor, *inputs: object, **options: object) -> torch.Tensor:
        marginal = self.likelihood(prior, *inputs, **options)
        residual = y - marginal.mean
        if isinstance(marginal, MultitaskMultivariateNormal):  # one vector, in the order of the covariance's rows
            residual = (residual if marginal._interleaved else residual.mT).flatten(-2)
        log_prob = dispatch.gaussian_log_prob(marginal.covariance_matrix, residual)
        return self._add_other_terms(log_prob, inputs) / residual.shape[-1]  # those are priors and added losses


class Model(gpytorch.models.ExactGP):
    def __init__(self, x: torch.Tensor, y: torch.Tensor) -> None:
        batch = y.shape[:-1]
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood(batch_shape=batch))
        self.mean = gpytorch.means.ConstantMean(batch_shape=batch)
        self.covariance = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(batch_shape=batch), batch_shape=batch)

    def forward(self, x: torch.Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean(x), self.covariance(x))


def fit_and_predict(outputs: int, points: int, steps: int, loss: type = ExactMarginalLogLikelihood) -> torch.Tensor:
    """The posterior means and standard deviations at new points."""
    torch.manual_seed(0)
    x = torch.rand(outputs, points, 2, device=DEVICE)
    y = (6 * x).sin().sum(-1) + 0.2 * torch.randn(outputs, points, device=DEVICE)
    model = Model(x, y).to(DEVICE)
    likelihood = loss(model.likelihood, model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    with gpytorch.settings.max_cholesky_size(points):  # by default it stops factoring at 800 points, and estimates
        for _ in range(steps):
            optimizer.zero_grad()
            (-likelihood(model(x), y).sum()).backward()
            optimizer.step()
        with torch.no_grad():
            posterior = model.likelihood.eval()(model.eval()(torch.rand(outputs, 100, 2, device=DEVICE)))
            return torch.stack([posterior.mean, posterior.stddev])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outputs", type=int, default=1, help="independent processes, fitted as one batch")
    parser.add_argument("--points", type=int, default=6000 if DEVICE.type == "cuda" else 900)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()

    program = partial(fit_and_predict, options.outputs, options.points, options.steps)
    compare(program, program, options.repeats, installed, likelihood=partial(program, FactoredLogLikelihood))
