"""Whole jobs, written as users write them for plain torch. `whole_jobs` gives their sizes, and times them.

Each function makes a job's data on torch's default device, and returns its step.
"""

import importlib
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

Program = Callable[[], Tensor]

GPTQ_BLOCK, GPTQ_LEVELS = 128, 16  # as in the paper's code, at 4 bits


def import_gpytorch() -> Any:
    """Its `linear_operator` decorates two plain functions with `torch.jit.script`, which torch 2.16 no longer has."""
    if hasattr(torch.jit, "script"):
        return importlib.import_module("gpytorch")
    with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
        return importlib.import_module("gpytorch")


def covariance(*batch: int, n: int, dtype: torch.dtype) -> Tensor:
    X = torch.randn(*batch, n, 2 * n, dtype=dtype)
    A = X @ X.mH / n + 1e-2 * torch.eye(n)
    return (A + A.mH) / 2


def gradients(loss: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, parameters)])


def observations(n: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    x = torch.rand(n, 8, dtype=dtype)
    y = (3 * x).sin().sum(-1) + 0.1 * torch.randn(n, dtype=dtype)
    return x, (y - y.mean()) / y.std()


def exact_gp(
    dtype: torch.dtype, n: int, log_prob: Callable[[Tensor, Tensor], Tensor] | None = None, estimates: bool = False
) -> Program:
    """A GPyTorch training step. Above 800 points its default does not factor, but `estimates` by iteration."""
    gpytorch = import_gpytorch()

    class Model(gpytorch.models.ExactGP):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.mean = gpytorch.means.ConstantMean()
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

        def forward(self, x: Tensor) -> Any:
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    x, y = observations(n, dtype)
    model = Model().to(dtype)
    model.likelihood.noise = 0.02
    marginal, parameters = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model), list(model.parameters())

    def step() -> Tensor:
        if log_prob is not None:
            prior = model.likelihood(model(x))
            return gradients(-log_prob(prior.covariance_matrix, y - prior.mean) / n, parameters)
        with gpytorch.settings.max_cholesky_size(0 if estimates else n), gpytorch.settings.fast_computations():
            return gradients(-marginal(model(x), y), parameters)

    return step


def variational_gp(dtype: torch.dtype, n: int, columns: int) -> Program:
    """A training step with n inducing points, on a minibatch of `columns` points."""
    gpytorch = import_gpytorch()

    class Model(gpytorch.models.ApproximateGP):  # type: ignore[name-defined]
        def __init__(self) -> None:
            distribution = gpytorch.variational.CholeskyVariationalDistribution(n)
            super().__init__(gpytorch.variational.VariationalStrategy(self, torch.rand(n, 8), distribution))
            self.mean, self.kernel = gpytorch.means.ConstantMean(), gpytorch.kernels.MaternKernel(ard_num_dims=8)

        def forward(self, x: Tensor) -> Any:
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    (x, y), model = observations(columns, dtype), Model()
    bound = gpytorch.mlls.VariationalELBO(gpytorch.likelihoods.GaussianLikelihood(), model, 10**6).to(dtype)
    return lambda: gradients(-bound(model(x), y), list(bound.parameters()))


def gaussian_head(dtype: torch.dtype, batch: int, n: int) -> Program:
    """The loss of a network that predicts a mean and a covariance."""
    A = covariance(batch, n=n, dtype=dtype).requires_grad_()
    mean, y = torch.randn(batch, n, dtype=dtype, requires_grad=True), torch.randn(batch, n, dtype=dtype)
    return lambda: gradients(-torch.distributions.MultivariateNormal(mean, A).log_prob(y).sum(), [A, mean])


def vecchia(dtype: torch.dtype, batch: int, n: int) -> Program:
    """Each point's likelihood, given its neighbours."""
    points, y = torch.rand(batch, n, 2, dtype=dtype), torch.randn(batch, n, 1, dtype=dtype)
    distance, eye = (points[:, :, None] - points[:, None]).norm(dim=-1), torch.eye(n)
    theta = torch.tensor([1.0, 0.5, 0.1], dtype=dtype, requires_grad=True)

    def step() -> Tensor:
        L = torch.linalg.cholesky(theta[0] * torch.exp(-distance / theta[1]) + theta[2] * eye)
        z = torch.linalg.solve_triangular(L, y, upper=False)
        return gradients((z[:, -1, 0] ** 2 / 2 + L[:, -1, -1].log()).sum(), [theta])

    return step


def kfac(dtype: torch.dtype, n: int) -> Program:
    """The inverses of the Kronecker factors of two transformer layers of width n. A bias adds a row."""
    orders = (n + 1, 3 * n, n + 1, n, n + 1, 4 * n, 4 * n + 1, n) * 2
    factors = [covariance(n=order, dtype=dtype) for order in orders]
    return lambda: [torch.cholesky_inverse(torch.linalg.cholesky_ex(A).L) for A in factors][-1]


def cholesky_qr(dtype: torch.dtype, batch: int, n: int) -> Program:
    """Orthogonalise the n columns of 8 n rows, twice over."""

    def orthogonalised(Q: Tensor) -> Tensor:
        R = torch.linalg.cholesky_ex(Q.mT @ Q, upper=True).L
        return torch.linalg.solve_triangular(R, Q, upper=True, left=False)

    tall = torch.randn(batch, 8 * n, n, dtype=dtype)
    return lambda: orthogonalised(orthogonalised(tall))


def equaliser(dtype: torch.dtype, batch: int, n: int, columns: int) -> Program:
    """A radio receiver's least-squares estimate of `columns` streams from n antennas, after whitening its noise."""
    channel, received = (torch.randn(batch, n, k, dtype=dtype) for k in (columns, 1))
    noise, eye = covariance(batch, n=n, dtype=dtype), torch.eye(columns)

    def step() -> Tensor:
        L = torch.linalg.cholesky_ex(noise).L
        H, y = (torch.linalg.solve_triangular(L, each, upper=False) for each in (channel, received))
        inner = torch.linalg.cholesky_ex(H.mH @ H + eye).L
        halfway = torch.linalg.solve_triangular(inner, H.mH @ y, upper=False)
        return torch.linalg.solve_triangular(inner.mH, halfway, upper=True)

    return step


def gptq_chain(dtype: torch.dtype, n: int) -> Program:
    """The upper factor of the inverse of a layer's Hessian."""
    H = covariance(n=n, dtype=dtype)
    return lambda: torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(H)), upper=True)


def gptq_layer(dtype: torch.dtype, n: int) -> Program:
    """The chain, and then the rounding of n × n weights, in which each column's error moves to the later columns.

    The result is the loss that GPTQ minimises. The weights themselves are no measure: one that rounds the other way
    changes the rest of its row.
    """
    chain, weights = gptq_chain(dtype, n), torch.randn(n, n, dtype=dtype)
    lowest = weights.amin(1)
    spacing = (weights.amax(1) - lowest) / (GPTQ_LEVELS - 1)

    def step() -> Tensor:
        U, W, errors = chain(), weights.clone(), torch.empty_like(weights)
        for start in range(0, n, GPTQ_BLOCK):
            end = min(start + GPTQ_BLOCK, n)
            for j in range(start, end):
                column = W[:, j]
                rounded = ((column - lowest) / spacing).round().clamp(0, GPTQ_LEVELS - 1) * spacing + lowest
                errors[:, j] = error = (column - rounded) / U[j, j]
                W[:, j:end] -= error[:, None] * U[j, j:end]
            W[:, end:] -= errors[:, start:end] @ U[start:end, end:]
        return errors.square().sum()

    return step
