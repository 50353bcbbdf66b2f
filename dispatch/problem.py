"""Everything about a call that can change its launches. A `Problem` is the exact key of the plan cache."""

import functools
from typing import NamedTuple

import torch

ALIGNMENT = 16  # bytes: the widest memory access of any kernel
PROXY = torch._C._TorchDispatchModeKey.PROXY
is_tracing, dispatch_modes = torch._C._is_tracing, torch._C._len_torch_dispatch_stack

# Strides, and the distance in bytes from an aligned address.
Placement = tuple[tuple[int, ...], int]


class Problem(NamedTuple):
    op: str
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    source: Placement | None  # None if kernels must not use its memory; see `placement_of`
    out: Placement | None  # None for a new, contiguous result
    upper: bool
    precision: str
    tier: str | None
    ragged: bool = False  # whether the call has `sizes`

    @property
    def n(self) -> int:
        return self.shape[-1]

    @property
    def batch(self) -> int:
        return self.shape[:-2].numel()

    @property
    def source_needs_copy(self) -> bool:
        """Kernels take one batch stride. Any other source is copied to the factor's place and factored there."""
        return self.source is not None and member_stride(self.shape, self.source[0]) is None


def placement_of(tensor: torch.Tensor) -> Placement | None:
    """None for a subclass that may have no memory of its own, and under a tracer, which would miss a raw launch."""
    if type(tensor) is not torch.Tensor and type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    if is_tracing() or (dispatch_modes() and torch._C._get_dispatch_mode(PROXY)):
        return None
    return tensor.stride(), tensor.data_ptr() % ALIGNMENT


@functools.lru_cache(maxsize=1024)
def member_stride(shape: torch.Size, strides: tuple[int, ...]) -> int | None:
    """The one stride that steps through all batch dimensions, if there is one."""
    steps = [(size, stride) for size, stride in zip(shape[:-2], strides, strict=False) if size > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in zip(steps, steps[1:], strict=False)):
        return None
    return steps[-1][1] if steps else 0


def stand_in(problem: Problem, placement: Placement | None) -> torch.Tensor:
    """A meta tensor of shape (batch, n, n), placed like the real one, whose lower triangle is the one meant."""
    matrices = torch.empty(problem.batch, problem.n, problem.n, dtype=problem.dtype, device="meta")
    if placement is not None:
        strides, misalignment = placement
        member = member_stride(problem.shape, strides)
        assert member is not None
        matrices = matrices.as_strided(matrices.shape, (member, *strides[-2:]), misalignment // problem.dtype.itemsize)
    if problem.n == 1:  # any strides will do, and these share the compiled kernels of n = 2
        matrices = matrices.as_strided(matrices.shape, (matrices.stride(0), 2, 1))
    return matrices.mT if problem.upper else matrices


def plain_problem(batch: int, n: int, dtype: torch.dtype, device: torch.device, upper: bool = False) -> Problem:
    """A contiguous batch, for tools that plan without a tensor."""
    return Problem("cholesky", torch.Size((batch, n, n)), dtype, device, ((n * n, n, 1), 0), None, upper, "full", None)
