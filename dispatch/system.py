"""Everything about a solve, an inverse or a product that can change its launches. A `System` is the key of its plan."""

from typing import Any, NamedTuple

import torch

from dispatch.internals import read_address
from dispatch.problem import ALIGNMENT, Placement, stand_in


class View(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...]
    misalignment: int

    def stand_in(self) -> torch.Tensor:
        return stand_in(self.shape, self.dtype, (self.strides, self.misalignment))

    def like(self, meta: torch.Tensor) -> "View":
        """Describe a tensor that was made from this one's stand-in."""
        misalignment = int(meta.storage_offset()) * meta.element_size() % ALIGNMENT
        return View(meta.shape, meta.dtype, self.device, meta.stride(), misalignment)


def view_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """A `View`'s fields, since a warm call needs no object."""
    return tensor.shape, tensor.dtype, tensor.device, tensor.stride(), read_address(tensor) % ALIGNMENT


class System(NamedTuple):
    """The options of each operation:

    solve_triangular              upper, left, unitriangular
    cholesky_solve                upper
    cholesky_inverse              upper
    cholesky_backward             upper
    cholesky_solve_backward       upper
    product                       scale, part, and whether the matrix is upper triangular
    residual                      none
    solve, solve_ex, logdet       none
    """

    op: str
    matrix: View
    B: View | None
    out: Placement | None  # None for a new, contiguous result
    options: tuple[Any, ...]
    tier: str | None

    @property
    def dtype(self) -> torch.dtype:
        return self.matrix.dtype

    @property
    def device(self) -> torch.device:
        return self.matrix.device

    @property
    def n(self) -> int:
        return self.matrix.shape[-1]

    @property
    def left(self) -> bool:
        if self.op != "solve_triangular":
            return True
        _, left, _ = self.options
        return left

    @property
    def columns(self) -> int:
        """How many right-hand sides each member has."""
        return 0 if self.B is None else self.B.shape[-1 if self.left else -2]

    @property
    def factors(self) -> bool:
        """Whether the matrix has yet to be factored."""
        return self.op in ("solve", "solve_ex", "logdet")


def plain_system(
    op: str, batch: int, n: int, columns: int | None, dtype: torch.dtype, device: torch.device, *options: Any
) -> System:
    """Contiguous operands, for tools that plan without a tensor."""

    def view(width: int) -> View:
        return View(torch.Size((batch, n, width)), dtype, device, (n * width, width, 1), 0)

    return System(op, view(n), None if columns is None else view(columns), None, options, None)
