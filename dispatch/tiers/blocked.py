"""The panel-and-update loops of the factorization and of the triangular solve, written once for both GPU tiers."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from dispatch.runtime.program import Launch


class Triangle(NamedTuple):
    """The form of the T in  T X = B."""

    upper: bool
    unit: bool = False  # its diagonal is taken for ones
    upper_b: bool = False  # X is B, and is upper triangular like T


LOWER, UPPER = Triangle(upper=False), Triangle(upper=True)


def factor_blocked(
    source: Tensor,
    factor: Tensor,
    is_panel: Callable[[slice], bool],
    panel: Callable[[Tensor, slice], list[Launch]],
    update: Callable[[Tensor, slice, slice], Launch],
) -> Iterator[Launch]:
    """Halve the columns until they make a panel, which leaves most of the work in a few large updates.

        | A11     |        L11, L21 := the left half
        | A21 A22 |        A22 := A22 - L21 L21ᵀ
                           L22 := the right half

    The first launch to touch a column reads it from `source`. Every launch writes to `factor`.
    """

    def factor_columns(columns: slice) -> Iterator[Launch]:
        current = source if columns.start == 0 else factor
        if is_panel(columns):
            yield from panel(current, columns)
        else:
            left, right = halves(columns)
            yield from factor_columns(left)
            yield update(current, left, right)
            yield from factor_columns(right)

    return factor_columns(slice(0, source.shape[-1]))


def solve_blocked(
    T: Tensor,
    B: Tensor,
    X: Tensor,
    form: Triangle,
    is_panel: Callable[[Tensor], bool],
    panel: Callable[[Tensor, Tensor, Tensor, Triangle], Launch],
    update: Callable[[Tensor, Tensor, Tensor, Tensor, Triangle], Launch],
) -> Iterator[Launch]:
    """X := T⁻¹ B, by halving the rows in the same way. An upper triangle takes its second half first.

        | T11     | X1   B1        X1 := T11⁻¹ B1
        | T21 T22 | X2 = B2        X2 := B2 - T21 X1
                                   X2 := T22⁻¹ X2

    If B is upper triangular, the columns left of a half's first row stay zero.
    """
    if is_panel(X):
        yield panel(T, B, X, form)
        return
    top, bottom = halves(slice(0, T.shape[-1]))
    first, second = (bottom, top) if form.upper else (top, bottom)
    live = first.start if form.upper_b else 0
    yield from solve_blocked(T[:, first, first], B[:, first, live:], X[:, first, live:], form, is_panel, panel, update)
    yield update(B[:, second, live:], X[:, second, live:], T[:, second, first], X[:, first, live:], form)
    yield from solve_blocked(T[:, second, second], X[:, second], X[:, second], form, is_panel, panel, update)


def halves(columns: slice) -> tuple[slice, slice]:
    """Cut at a multiple of the largest tile that fits, so that only the matrix's own edge has partial tiles."""
    tile = next((size for size in (256, 128, 64) if 2 * size <= width(columns)), 32)
    cut = int(columns.start + (width(columns) + tile) // (2 * tile) * tile)  # a family of plans shares its cuts
    return slice(columns.start, cut), slice(cut, columns.stop)


def width(columns: slice) -> int:
    return columns.stop - columns.start
