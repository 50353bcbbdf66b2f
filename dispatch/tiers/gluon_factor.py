"""Which Gluon kernels factor a batch. The tables at the end choose, so another architecture is one more row."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import torch

from dispatch.runtime.capabilities import Capabilities
from dispatch.runtime.program import Launch, reserving
from dispatch.tiers.blocked import factor_blocked, width
from dispatch.tiers.configs import GluonConfig
from gluon_kernels.factor.cta_local import launch_cta_local
from gluon_kernels.factor.lane_local import launch_lane_local
from gluon_kernels.factor.prepare import Scratch, launch_prepare, scratch_for
from gluon_kernels.factor.ryuko_panel import launch_panel
from gluon_kernels.factor.split_update import launch_split_update
from gluon_kernels.factor.warp_local import launch_warp_local
from gluon_kernels.hopper.hopper_panel import launch_hopper_panel
from gluon_kernels.hopper.hopper_update import launch_hopper_update
from gluon_kernels.tile.strided import Operands

LARGEST_WARP_LOCAL = {torch.float32: 64, torch.float64: 32}
OPERAND_BYTES = {"full": 4, "fast": 2, "coarse": 1}  # that a float32 update reads for an entry of L
# Shared memory that a CTA reserves to keep others off an SM of 228 KiB. Neighbours slow the pivots, on which all wait.
ONE_A_SM = 120 << 10
FOUR_A_SM = 48 << 10  # a warp for each scheduler

Table = list[tuple[Callable[..., bool], Callable[..., Any]]]  # each row is a requirement and a launcher


def first_fit(table: Table, *arguments: Any) -> Callable[..., Any]:
    return next(launcher for requirement, launcher in table if requirement(*arguments))


def otherwise(*_: Any) -> bool:
    return True


class Factorization:
    def __init__(self, operands: Operands, precision: str, device: Capabilities, config: GluonConfig) -> None:
        self.operands, self.precision, self.device, self.config = operands, precision, device, config
        (self.batch, self.n, _), self.dtype = operands.source.shape, operands.source.dtype
        self.pdl = device.has_dependent_launch

    def launches(self) -> Iterable[Launch]:
        return first_fit(METHODS, self)(self)

    @cached_property
    def scratch(self) -> Scratch:
        return scratch_for(self.operands.source, self.precision)

    @property
    def interleaved(self) -> int:
        """How many matrices a panel works on together. Ragged members count as half."""
        return max(1, self.config.cohort_rows // (self.n if self.operands.sizes is None else self.n // 2))

    def reading(self, source: torch.Tensor) -> Operands:
        return self.operands._replace(source=source)

    def blocked(self, is_panel: Callable[..., bool], panel: Callable[..., Launch], mailed: bool) -> Iterator[Launch]:
        def update(source: torch.Tensor, finished: slice, columns: slice) -> Launch:
            return first_fit(UPDATES, self, width(finished))(self.reading(source), self.scratch, finished, columns)

        yield launch_prepare(self.operands, self.scratch, self.pdl, mailed=mailed)
        source, factor, *_ = self.operands
        yield from factor_blocked(
            source, factor, is_panel, lambda A, columns: [panel(self.reading(A), columns)], update
        )

    def in_ryuko_panels(self) -> Iterator[Launch]:
        config, batch, n = self.config, self.batch, self.n

        def is_panel(columns: slice) -> bool:
            return (
                width(columns) <= config.panel_width
                or batch * width(columns) * (n - columns.start) <= config.panel_area
            )

        def panel(operands: Operands, columns: slice) -> Launch:
            launch = launch_panel(operands, self.scratch, columns, self.interleaved, self.pdl)
            spaced = self.device.sm // 10 in (9, 10) and batch * n <= config.spaced_rows
            return reserving(launch, FOUR_A_SM) if spaced else launch

        return self.blocked(is_panel, panel, mailed=True)

    def suits_hopper_panel(self) -> bool:
        area = self.batch * self.n**2 * OPERAND_BYTES[self.precision] // OPERAND_BYTES["full"]
        return (
            self.device.has_warpgroup_mma(self.dtype)
            and self.n >= self.config.block_order
            and area >= self.config.block_area
        )

    def in_hopper_panels(self) -> Iterator[Launch]:
        config, n, size = self.config, self.n, OPERAND_BYTES[self.precision]

        def is_panel(columns: slice) -> bool:
            return (
                width(columns) <= config.block_width
                or width(columns) * (n - columns.start) * size <= config.block_bytes
            )

        def panel(operands: Operands, columns: slice) -> Launch:
            alone = self.batch * (n - columns.start) <= config.alone_rows
            square = 1 if alone else config.block_group
            launch = launch_hopper_panel(operands, self.scratch, columns, self.interleaved, square)
            return reserving(launch, ONE_A_SM) if alone else launch

        return self.blocked(is_panel, panel, mailed=False)

    def suits_hopper_update(self, depth: int) -> bool:
        return self.device.has_warpgroup_mma(self.dtype) and depth >= self.config.hopper_depth

    def suits_tall_update(self, depth: int) -> bool:
        return self.suits_hopper_update(depth) and depth >= self.config.tall_depth


# A small matrix stays in one lane, warp or CTA. A larger one is cut into panels.
METHODS: Table = [
    (lambda job: job.n <= 8, lambda job: [launch_lane_local(job.operands, job.pdl)]),
    (lambda job: job.n <= LARGEST_WARP_LOCAL[job.dtype], lambda job: [launch_warp_local(job.operands, job.pdl)]),
    (lambda job: job.n <= 128, lambda job: [launch_cta_local(job.operands, job.pdl)]),
    (Factorization.suits_hopper_panel, Factorization.in_hopper_panels),
    (otherwise, Factorization.in_ryuko_panels),
]
# Between the panels, by the number of columns that are subtracted.
UPDATES: Table = [
    (Factorization.suits_tall_update, partial(launch_hopper_update, height=256)),
    (Factorization.suits_hopper_update, partial(launch_hopper_update, height=128)),
    (lambda job, depth: job.pdl, partial(launch_split_update, pdl=True)),
    (otherwise, partial(launch_split_update, pdl=False)),
]
