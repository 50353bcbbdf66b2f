"""Each GPU tier's launches for a batch. The kernel packages are imported on first use."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from dispatch.blocked import factor_blocked
from dispatch.capabilities import CDNA, Capabilities
from dispatch.configs import GluonConfig, TritonConfig
from dispatch.program import Launch, reserving

if TYPE_CHECKING:
    from gluon_kernels.tile.strided import Operands

LARGEST_LANE_LOCAL = 8
LARGEST_WARP_LOCAL = {torch.float32: 64, torch.float64: 32}
LARGEST_CTA_LOCAL = 128
OPERAND_BYTES = {"full": 4, "fast": 2, "coarse": 1}  # that a float32 update reads for an entry of L
# Shared memory that a CTA reserves to keep others off an SM of 228 KiB. Neighbours slow the chain of pivots.
ONE_A_SM = 120 << 10
FOUR_A_SM = 48 << 10  # a warp for each scheduler


def gluon_launches(
    source: torch.Tensor, factor: torch.Tensor, info: torch.Tensor, sizes: torch.Tensor | None, precision: str,
    device: Capabilities, config: GluonConfig,
) -> Iterator[Launch]:  # fmt: skip
    """A small matrix stays in one lane, warp or CTA. A larger one is cut into panels."""
    from gluon_kernels.factor.cta_local import launch_cta_local
    from gluon_kernels.factor.lane_local import launch_lane_local
    from gluon_kernels.factor.warp_local import launch_warp_local
    from gluon_kernels.tile.strided import Operands

    n, operands, chained = source.shape[-1], Operands(source, factor, info, sizes), device.chains_launches
    if n <= LARGEST_LANE_LOCAL:
        yield launch_lane_local(operands, chained)
    elif n <= LARGEST_WARP_LOCAL[source.dtype]:
        yield launch_warp_local(operands, chained)
    elif n <= LARGEST_CTA_LOCAL:
        yield launch_cta_local(operands, chained)
    else:
        yield from gluon_panels(operands, chained, precision, device, config)


def gluon_panels(
    operands: "Operands", chained: bool, precision: str, device: Capabilities, config: GluonConfig
) -> Iterator[Launch]:
    from gluon_kernels.factor.prepare import launch_prepare, scratch_for
    from gluon_kernels.factor.ryuko_panel import launch_panel
    from gluon_kernels.factor.split_update import launch_split_update
    from gluon_kernels.hopper.hopper_panel import launch_hopper_panel
    from gluon_kernels.hopper.hopper_update import launch_hopper_update

    source, factor, _, sizes = operands
    batch, n, _ = source.shape
    scratch = scratch_for(source, precision)
    cohort = max(1, config.cohort_rows // (n if sizes is None else n // 2))  # ragged members count as half
    hopper = device.has_warpgroup_mma(source.dtype)
    size = OPERAND_BYTES[precision]
    in_blocks = hopper and n >= config.block_order and batch * n * n * size >= config.block_area * OPERAND_BYTES["full"]

    def is_panel(columns: range) -> bool:
        entries = len(columns) * (n - columns.start)
        if in_blocks:
            return len(columns) <= config.block_width or entries * size <= config.block_bytes
        return len(columns) <= config.panel_width or batch * entries <= config.panel_area

    def panel(current: torch.Tensor, columns: range) -> list[Launch]:
        if in_blocks:
            alone = batch * (n - columns.start) <= config.alone_rows
            group = 1 if alone else config.block_group
            launch = launch_hopper_panel(operands._replace(source=current), scratch, columns, cohort, group)
            return [reserving(launch, ONE_A_SM) if alone else launch]
        launch = launch_panel(operands._replace(source=current), scratch, columns, cohort, chained)
        spaced = device.sm // 10 in (9, 10) and batch * n <= config.spaced_rows
        return [reserving(launch, FOUR_A_SM) if spaced else launch]

    def update(current: torch.Tensor, finished: range, columns: range) -> Launch:
        if hopper and len(finished) >= config.hopper_depth:
            height = 256 if len(finished) >= config.tall_depth else 128
            return launch_hopper_update(operands._replace(source=current), scratch, finished, columns, height)
        return launch_split_update(operands._replace(source=current), scratch, finished, columns, chained)

    yield launch_prepare(operands, scratch, chained, mailed=not in_blocks)
    yield from factor_blocked(source, factor, is_panel, panel, update)


def dot_arithmetic(dtype: torch.dtype, device: Capabilities) -> str:
    """The fastest `tl.dot` precision that keeps the dtype's accuracy. Triton's default, TF32, does not."""
    if dtype == torch.float64 or device.interpreted:
        return "ieee"
    if device.sm >= 80:
        return "tf32x3"
    return "bf16x6" if device.arch in CDNA else "ieee"


def update_tile(area: int, least_side: int, config: TritonConfig) -> int:
    """The largest tile that still gives enough programs to fill the GPU, for this many entries of the whole batch."""
    legal = (size for size in (128, 64) if size <= config.largest_tile and size < 2 * least_side)
    return next((size for size in legal if area > (config.fewest_tiles - 1) * size**2), 32)


def triton_launches(
    source: torch.Tensor, factor: torch.Tensor, info: torch.Tensor, sizes: torch.Tensor | None, precision: str,
    device: Capabilities, config: TritonConfig,
) -> Iterator[Launch]:  # fmt: skip
    from triton_kernels.cholesky.panel import WIDTH, launch_panel
    from triton_kernels.cholesky.shadow import launch_choose_units, shadow_for
    from triton_kernels.cholesky.update import launch_update

    shadow = None if precision == "full" else shadow_for(source)
    operand, units = shadow or (factor, None)

    def panel(current: torch.Tensor, columns: range) -> list[Launch]:
        return launch_panel(current, factor, info, sizes, columns, shadow)

    def update(current: torch.Tensor, finished: range, columns: range) -> Launch:
        (batch, n, _), first, last = factor.shape, columns.start, columns.stop
        size = update_tile(batch * len(columns) * (n - first - len(columns) // 2), len(columns), config)
        l21, arithmetic = operand[:, first:, finished.start : first], dot_arithmetic(factor.dtype, device)
        matrices = current[:, first:, first:last], factor[:, first:, first:last], l21, l21[:, : len(columns)].mT
        return launch_update(*matrices, size, arithmetic, "above C", sizes, first, units)

    if shadow is not None:
        yield launch_choose_units(source, shadow)
    yield from factor_blocked(source, factor, lambda columns: len(columns) <= WIDTH.value, panel, update)
