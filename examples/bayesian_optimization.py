"""Maximise the Hartmann function with BoTorch. The loop knows nothing of this library: `install()` is enough."""

import argparse

import torchscript  # noqa: F401

# isort: split
import torch
from botorch.acquisition import qLogExpectedImprovement
from botorch.fit import fit_gpytorch_mll_torch
from botorch.generation import gen_candidates_torch
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.test_functions import Hartmann
from comparison import DEVICE, compare, installed
from gpytorch.mlls import ExactMarginalLogLikelihood


def optimise(points: int, rounds: int, steps: int) -> torch.Tensor:
    """The points that were proposed. Both optimisers take a fixed number of steps, so that the runs do equal work."""
    torch.manual_seed(0)
    function = Hartmann(negate=True).to(DEVICE, torch.float64)
    x = torch.rand(points, 6, dtype=torch.float64, device=DEVICE)
    for _ in range(rounds):
        model = SingleTaskGP(x, function(x)[:, None])
        fit_gpytorch_mll_torch(ExactMarginalLogLikelihood(model.likelihood, model), step_limit=steps)
        acquisition = qLogExpectedImprovement(model.eval(), function(x).max())
        candidates, _ = optimize_acqf(
            acquisition, function.bounds, q=4, num_restarts=10, raw_samples=512, gen_candidates=gen_candidates_torch,
            options={"stopping_criterion_options": {"maxiter": steps, "rel_tol": -1.0}},
        )  # fmt: skip
        x = torch.cat([x, candidates.detach()])
    return x[points:]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=200, help="evaluated before the first round")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()

    def program() -> torch.Tensor:
        return optimise(options.points, options.rounds, options.steps)

    compare(program, program, options.repeats, installed)
