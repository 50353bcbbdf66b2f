"""The tiers' names, and pinning one."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

TIERS = ("gluon", "triton", "torch")

_default: ContextVar[str | None] = ContextVar("tier", default=None)


class TierUnavailable(RuntimeError):
    """A pinned tier cannot run this call. The message gives the reason and the remedy."""


def check_tier(tier: str | None) -> str | None:
    if tier is not None and tier not in TIERS:
        raise ValueError(f"unknown tier {tier!r}. Pass one of {TIERS}, or None for the first that can run.")
    return tier


def pinned_tier(tier: str | None) -> str | None:
    """A call's own `tier`, or else the one from `use_tier`."""
    return _default.get() if tier is None else check_tier(tier)


@contextmanager
def use_tier(tier: str | None) -> Iterator[None]:
    """Make `tier` the default for calls inside the block, in this thread or task only."""
    token = _default.set(check_tier(tier))
    try:
        yield
    finally:
        _default.reset(token)
