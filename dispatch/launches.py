"""Each GPU tier's launches for a batch. The kernel packages are imported on first use."""

from collections.abc import Iterator

import torch

from dispatch.blocked import Launch, factor_blocked
from dispatch.capabilities import Capabilities
from dispatch.tuning import GluonConfig, TritonConfig

LARGEST_WARP_LOCAL = 64
LARGEST_CTA_LOCAL = 128


def update_tile(factor: torch.Tensor, columns: range, sizes: list[int], fewest_tiles: int) -> int:
    """The largest of `sizes` that still gives enough tiles to fill the GPU."""
    batch, n, _ = factor.shape
    area = batch * len(columns) * (n - columns.start - len(columns) // 2)
    return max(
        (size for size in sizes if size < 2 * len(columns) and area > (fewest_tiles - 1) * size**2), default=sizes[0]
    )


def has_warpgroup_mma(device: Capabilities) -> bool:
    """Newer GPUs dropped it, and compiling it for one of them aborts the process."""
    return device.sm == 90


def gluon_launches(
    source: torch.Tensor, factor: torch.Tensor, info: torch.Tensor, device: Capabilities, config: GluonConfig
) -> Iterator[Launch]:
    from gluon_kernels.cta_local import launch_cta_local
    from gluon_kernels.hopper_update import launch_hopper_update
    from gluon_kernels.prepare import launch_prepare, scratch_for
    from gluon_kernels.ryuko_panel import launch_panel
    from gluon_kernels.split_update import launch_split_update
    from gluon_kernels.warp_local import launch_warp_local

    batch, n, _ = source.shape
    if n <= LARGEST_CTA_LOCAL:
        yield (launch_warp_local if n <= LARGEST_WARP_LOCAL else launch_cta_local)(source, factor, info)
        return

    scratch, chained = scratch_for(source), device.sm >= 90

    def is_panel(columns: range) -> bool:
        return len(columns) <= config.panel_width or batch * len(columns) * (n - columns.start) <= config.panel_area

    def panel(current: torch.Tensor, columns: range) -> list[Launch]:
        return [launch_panel(current, factor, info, scratch, columns, config.cohort, chained)]

    def update(current: torch.Tensor, finished: range, columns: range) -> Launch:
        size = update_tile(factor, columns, [64, 128], config.fewest_tiles)
        if size == 128 and has_warpgroup_mma(device):
            height = 256 if len(finished) >= config.tall_depth else 128
            return launch_hopper_update(current, factor, scratch, finished, columns, height)
        return launch_split_update(current, factor, scratch, finished, columns, size, chained)

    yield launch_prepare(source, info, scratch, chained)
    yield from factor_blocked(source, factor, is_panel, panel, update)


def dot_arithmetic(dtype: torch.dtype, device: Capabilities) -> str:
    """The fastest `tl.dot` precision that keeps the dtype's accuracy. Triton's default, TF32, does not."""
    if dtype == torch.float64 or device.interpreted:
        return "ieee"
    if device.sm >= 80:
        return "tf32x3"
    return "bf16x6" if device.arch in ("gfx90a", "gfx942", "gfx950") else "ieee"


def triton_launches(
    source: torch.Tensor, factor: torch.Tensor, info: torch.Tensor, device: Capabilities, config: TritonConfig
) -> Iterator[Launch]:
    from triton_kernels.cholesky.panel import WIDTH, launch_panel
    from triton_kernels.cholesky.update import launch_update

    sizes = [size for size in (32, 64, 128) if size <= config.largest_tile]

    def panel(current: torch.Tensor, columns: range) -> list[Launch]:
        return launch_panel(current, factor, info, columns)

    def update(current: torch.Tensor, finished: range, columns: range) -> Launch:
        size = update_tile(factor, columns, sizes, config.fewest_tiles)
        return launch_update(current, factor, finished, columns, size, dot_arithmetic(factor.dtype, device))

    return factor_blocked(source, factor, lambda columns: len(columns) <= WIDTH.value, panel, update)
