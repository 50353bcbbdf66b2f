"""The numbers that change speed."""

from dataclasses import dataclass

from dispatch.capabilities import Capabilities
from dispatch.problem import Problem


@dataclass(frozen=True)
class Config:
    panel_width: int = 256
    panel_area: int = 1 << 22
    cohort: int = 128
    fewest_tiles: int = 100
    fewest_tall_tiles: int = 400


def config_for(tier: str, problem: Problem, device: Capabilities) -> Config:
    return Config()
