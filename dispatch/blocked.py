"""The panel-and-update loop, written once for both GPU tiers."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

Launch = tuple[Any, int, dict[str, Any]]  # kernel, programs, arguments
RESERVED = "reserved_shared"  # among the arguments, but for neither the kernel nor its compiler


def is_descriptor(argument: object) -> bool:
    """A TMA descriptor, whose tensor is its `base`."""
    return hasattr(argument, "block_shape")


def reserving(launch: Launch, shared_bytes: int) -> Launch:
    """The same machine code, started with at least this much shared memory, so that fewer CTAs share an SM.

    More than 48 KiB is legal only for a kernel that needs more than 48 KiB itself. An unknown Triton ignores this.
    """
    kernel, programs, arguments = launch
    return kernel, programs, arguments | {RESERVED: shared_bytes}


def factor_blocked(
    source: torch.Tensor,
    factor: torch.Tensor,
    is_panel: Callable[[range], bool],
    panel: Callable[[torch.Tensor, range], list[Launch]],
    update: Callable[[torch.Tensor, range, range], Launch],
) -> Iterator[Launch]:
    """Halve the columns until they make a panel, which leaves most of the work in a few deep updates.

        | A11     |        L11, L21 := the left half
        | A21 A22 |        A22 := A22 - L21 L21ᵀ
                           L22 := the right half

    The first launch to touch a column reads it from `source`. Every launch writes to `factor`.
    """

    def factor_columns(columns: range) -> Iterator[Launch]:
        current = source if columns.start == 0 else factor
        if is_panel(columns):
            yield from panel(current, columns)
        else:
            left, right = halves(columns)
            yield from factor_columns(left)
            yield update(current, left, right)
            yield from factor_columns(right)

    return factor_columns(range(source.shape[-1]))


def halves(columns: range) -> tuple[range, range]:
    """Cut at a multiple of the largest tile that fits, so that only the matrix's own edge has partial tiles."""
    tile = next((size for size in (256, 128, 64) if 2 * size <= len(columns)), 32)
    cut = (len(columns) + tile) // (2 * tile) * tile
    return columns[:cut], columns[cut:]
