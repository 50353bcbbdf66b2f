"""`cholesky_inverse`. Only the factor's triangle is read, so the gradient is zero in the other one."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from dispatch.bridge.operator import Operator, Shape
from dispatch.call import Call, Primitives, Sample, Shapes
from dispatch.ops.product import minus_triangle, times
from dispatch.ops.solve_triangular import backwards, forwards
from dispatch.planning.checks import check_flag, check_matrices
from dispatch.planning.folding import repeats_work, without_repeats
from dispatch.planning.plans import Plan, direct_plan
from dispatch.records import Record
from dispatch.runtime.capabilities import Capabilities
from dispatch.runtime.program import Inputs, Launch, Place, Results, Runner
from dispatch.tiers import pinned_tier, torch_tier
from dispatch.tiers.blocked import Triangle
from dispatch.tiers.configs import Setup


def cholesky_inverse(L: Tensor, upper: bool = False, *, out: Tensor | None = None, tier: str | None = None) -> Tensor:
    """A⁻¹, given the factor L of A, or with `upper` its factor U. `out` may be L itself."""
    check_flag("cholesky_inverse", "upper", upper)
    return CHOLESKY_INVERSE.for_user((L,), (upper, pinned_tier(tier)), out)


class CholeskyInverse(Operator):
    name, operands = "cholesky_inverse", ("L",)
    schema = "cholesky_inverse(Tensor L, bool upper, str? tier) -> Tensor"

    def shapes(self, L: Tensor, *_: object) -> Shapes:
        check_matrices(self.name, "L", L.shape, L.dtype)
        return [(L.shape, L.dtype)]

    def torch_kernel(self, device: torch.device) -> str:
        return "cholesky_inverse" if device.type == "cpu" else "linalg.solve_triangular"

    def on_torch(self, L: torch.Tensor, upper: bool) -> torch.Tensor:
        """`torch.cholesky_inverse` synchronises, so it serves only the CPU, where it does a third of the work."""
        if not L.is_cpu:
            return torch_tier.cholesky_solve(
                L, torch.eye(L.shape[-1], dtype=L.dtype, device=L.device).expand(L.shape), upper
            )
        diagonal = L.diagonal(0, -2, -1)
        if not diagonal.all():  # a zero would raise for the whole batch, and NaN spoils just its member
            L = L.masked_fill((diagonal == 0).any(-1)[..., None, None], torch.nan)
        return torch_tier.torchs_own(torch.cholesky_inverse, L.mT, not upper).transpose_(-2, -1)

    def launches(self, tier: Primitives, L: Tensor, Z: Tensor, upper: bool) -> Iterator[Launch]:
        """Lᵀ V = I,  Z := V Vᵀ.  Solving  L W = I  instead would leave the residual A Z - I far larger."""
        from triton_kernels.cholesky.product import launch_identity

        yield launch_identity(V := Z.new_empty(Z.shape))
        yield from tier.triangular(L if upper else L.mT, V, V, Triangle(upper=True, upper_b=True))
        yield tier.product(V, V.mT, Z, 1.0, "mirrored", upper=True)

    def plan(self, record: Record, call: Call, setup: Setup) -> Plan:
        if not repeats_work(call, record.tier):
            return direct_plan(record, call, setup)
        record, inner = direct_plan(record, call._replace(inputs=(without_repeats(call.matrix),), out=None), setup)
        return Plan(record, partial(once_for_repeats, inner))

    def keep(self, L: Tensor, Z: Tensor) -> list[Tensor]:
        return [L, Z]

    def pull_back(
        self, factor: Tensor, Z: Tensor, upper: bool, tier: str | None, G: Tensor, for_L: Shape
    ) -> list[Tensor]:
        """gL = -Z (G + Gᴴ) L⁻ᴴ"""
        L = factor.mH if upper else factor
        gL = minus_triangle(Z, forwards(L, G + G.mH, tier), Z.shape, False, tier)
        return [gL.mH if upper else gL]

    def push_forward(self, factor: Tensor, Z: Tensor, upper: bool, tier: str | None, dL: Tensor) -> Tensor:
        """dZ = -(M + Mᴴ), where M = L⁻ᴴ dLᴴ Z"""
        L, dL = (each.mH if upper else each for each in (factor, dL))
        M = backwards(L, times(dL.tril().mH, Z, tier), tier)
        return -(M + M.mH)

    def samples(self, dtype: torch.dtype, where: torch.device, device: Capabilities) -> Iterator[Sample]:
        return (Sample("triton", self.plain(5, n, None, dtype, where, False)) for n in (3, 32))

    def everyday(self, n: int, dtype: torch.dtype, where: torch.device) -> Iterator[Call]:
        yield (call := self.plain(8, n, None, dtype, where, False))
        yield call.installed()


CHOLESKY_INVERSE = CholeskyInverse()


def once_for_repeats(inner: Runner, inputs: Inputs, out: Place = None) -> Results:
    (L,) = inputs
    (Z,) = inner((without_repeats(L),))
    return ((L.new_empty(L.shape) if out is None else out).copy_(Z),)
