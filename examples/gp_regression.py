"""Fit Gaussian processes with GPyTorch and predict. The model knows nothing of this library: `install()` is enough."""

import argparse

import torchscript  # noqa: F401

# isort: split
import gpytorch
import torch
from comparison import DEVICE, compare, installed


class Model(gpytorch.models.ExactGP):
    def __init__(self, x: torch.Tensor, y: torch.Tensor) -> None:
        batch = y.shape[:-1]
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood(batch_shape=batch))
        self.mean = gpytorch.means.ConstantMean(batch_shape=batch)
        self.covariance = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(batch_shape=batch), batch_shape=batch)

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.covariance(x))


def fit_and_predict(outputs: int, points: int, steps: int) -> torch.Tensor:
    """The posterior means and standard deviations at new points."""
    torch.manual_seed(0)
    x = torch.rand(outputs, points, 2, device=DEVICE)
    y = (6 * x).sin().sum(-1) + 0.2 * torch.randn(outputs, points, device=DEVICE)
    model = Model(x, y).to(DEVICE)
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        (-likelihood(model(x), y).sum()).backward()
        optimizer.step()
    with torch.no_grad():
        posterior = model.likelihood.eval()(model.eval()(torch.rand(outputs, 100, 2, device=DEVICE)))
    return torch.stack([posterior.mean, posterior.stddev])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outputs", type=int, default=8, help="independent processes, fitted as one batch")
    parser.add_argument("--points", type=int, default=800, help="beyond 800, GPyTorch does not factor")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()

    def program() -> torch.Tensor:
        return fit_and_predict(options.outputs, options.points, options.steps)

    compare(program, program, options.repeats, installed)
