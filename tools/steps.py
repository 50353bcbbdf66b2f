"""The benchmark's whole steps and single solves, and one row of their report."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

import dispatch
from tools.matrices import error, promised_error, promised_residual, residual, widened
from tools.timing import microseconds, timing_inputs

Tensor = torch.Tensor

# torch under this library's names. Its own `solve` would not use the symmetry.
TORCH = SimpleNamespace(
    cholesky=torch.linalg.cholesky,
    cholesky_ex=torch.linalg.cholesky_ex,
    cholesky_solve=torch.cholesky_solve,
    cholesky_inverse=torch.cholesky_inverse,
    solve_triangular=torch.linalg.solve_triangular,
    solve_ex=lambda A, B: (torch.cholesky_solve(B, torch.linalg.cholesky_ex(A).L),),
    solve=lambda A, B, precision: torch.cholesky_solve(B, torch.linalg.cholesky(A)),
)


def likelihood(library: Any, A: Tensor, B: Tensor) -> Tensor:
    """The gradient of a Gaussian's negative log-likelihood, for its covariance."""
    A = A.detach().requires_grad_()
    L, y = library.cholesky_ex(A).L, torch.ones_like(A[..., :1])
    loss = (y * library.cholesky_solve(y, L)).sum() + 2 * L.diagonal(dim1=-2, dim2=-1).log().sum()
    return torch.autograd.grad(loss, A)[0]


def gptq(library: Any, A: Tensor, B: Tensor) -> Tensor:
    """The upper factor of the inverse."""
    return library.cholesky_ex(library.cholesky_inverse(library.cholesky_ex(A).L), upper=True).L


def solve(library: Any, A: Tensor, B: Tensor) -> Tensor:
    return library.solve_ex(A, B)[0]


def refined_solve(library: Any, A: Tensor, B: Tensor) -> Tensor:
    return library.solve(A, B, precision="fast")


def solve_triangular(library: Any, L: Tensor, B: Tensor) -> Tensor:
    return library.solve_triangular(L, B, upper=False)


def cholesky_solve(library: Any, L: Tensor, B: Tensor) -> Tensor:
    return library.cholesky_solve(B, L)


def cholesky_inverse(library: Any, L: Tensor, B: Tensor) -> Tensor:
    return library.cholesky_inverse(L)


class Step(NamedTuple):
    function: Callable[[Any, Tensor, Tensor], Tensor]
    batch: int
    n: int
    columns: int = 0

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def takes_factor(self) -> bool:
        return self.name in ("solve_triangular", "cholesky_solve", "cholesky_inverse")

    @property
    def is_long(self) -> bool:
        return self.name in ("likelihood", "gptq")

    def error(self, given: Tensor, B: Tensor, result: Tensor) -> float:
        """In eps: the residual R of a solve, and for a longer step its distance from the same step in float64."""
        if self.is_long:
            exact = self.function(TORCH, given.double(), B.double())
            distance = torch.linalg.matrix_norm(result - exact) / torch.linalg.matrix_norm(exact)
            return distance.max().item() / torch.finfo(given.dtype).eps
        if self.name in ("solve", "refined_solve", "solve_triangular"):
            return residual(given, result, B)
        wanted = B if self.name == "cholesky_solve" else torch.eye(self.n, device=B.device)
        return residual(widened(given) @ widened(given).mH, result, wanted)


def whole_steps(dtype: torch.dtype) -> list[Step]:
    """A longer step has no exact result to be held against in float64, so that has only the solves."""
    solves = [Step(solve, *shape) for shape in ((262144, 3, 6), (65536, 6, 12), (16384, 64, 1))]
    if dtype == torch.float64:
        return [*solves, Step(solve, 1, 16384, 1)]
    steps = [Step(likelihood, *shape) for shape in ((4096, 32), (256, 128), (16, 512), (1, 4096))]
    return steps + [Step(gptq, *shape) for shape in ((8, 2048), (1, 4096), (1, 11008))] + solves


def single_solves(dtype: torch.dtype) -> list[Step]:
    shapes = [(262144, 3), (4096, 32), (256, 128), (16, 512), (1, 256), (1, 1024), (1, 4096), (1, 11008)]
    solves = [
        Step(each, batch, n, k) for each in (solve_triangular, cholesky_solve) for batch, n in shapes for k in (1, n)
    ]
    return solves + [Step(cholesky_inverse, *shape) for shape in shapes]


def refined_solves(dtype: torch.dtype) -> list[Step]:
    """Each beside the same solve at full precision."""
    shapes = [(8192, 1), (16384, 1), (16384, 8)] if dtype == torch.float64 else [(16384, 1), (32768, 1), (32768, 8)]
    return [Step(each, 1, *shape) for shape in shapes for each in (solve, refined_solve)]


def ran_as_expected(record: dispatch.Record, tier: str) -> bool:
    """On the factorization's tier, unless that left it to torch for speed."""
    return record.tier == tier or "slower than torch" in dict(record.refusals).get(tier, "")


def what_ran(records: list[dispatch.Record]) -> dict[str, Any]:
    """That part of a row. With no record, torch did it all."""
    return {
        "tier": "+".join(sorted({record.tier for record in records})) or "torch",
        "steps": None,
        "kernels": list(dict.fromkeys(kernel.name for record in records for kernel in record.kernels)),
    }


def measure_step(step: Step, dtype: torch.dtype, device: torch.device, tier: str | None) -> dict[str, Any]:
    """Time and check one step beside torch. The row's "faults" are the promises that it broke."""
    function, batch, n, columns = step
    inputs = timing_inputs(batch, n, dtype, device)
    if step.takes_factor:
        inputs = [torch.linalg.cholesky_ex(A).L.contiguous() for A in inputs]
    B = torch.randn(batch, n, columns, dtype=dtype, device=device, generator=torch.Generator(device).manual_seed(0))

    row: dict[str, Any] = {"step": step.name, "batch": batch, "n": n, "columns": columns}
    with dispatch.use_tier(tier):
        expected = dispatch.explain(inputs[0][:1, :1, :1] if dtype.is_complex else inputs[0]).tier
        with dispatch.recording() as records:
            row["us"] = microseconds(lambda given: function(dispatch, given, B), inputs)
            row["error"] = step.error(inputs[0], B, function(dispatch, inputs[0], B))
    row["torch_us"] = microseconds(lambda given: function(TORCH, given, B), inputs, 3)
    row["torch_error"] = step.error(inputs[0], B, function(TORCH, inputs[0], B))
    row["speedup"] = row["torch_us"] / row["us"]
    row |= what_ran(records) | {"steps": records[-1].details.get("steps")}

    bound = promised_residual(row["torch_error"])
    if step.is_long:  # may exceed torch's as far as the factor's own error may
        torch_factor_error = error(inputs[0], torch.linalg.cholesky_ex(inputs[0]).L)
        bound = row["torch_error"] * promised_error(inputs[0], torch_factor_error) / torch_factor_error
    kept = {
        f"the error is {row['error']:.1f} eps, above {bound:.1f}": row["error"] <= bound,
        f"a call did not run on the {expected} tier": all(ran_as_expected(record, expected) for record in records),
    }
    return row | {"faults": [fault for fault, holds in kept.items() if not holds]}
