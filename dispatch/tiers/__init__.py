"""The tiers' names, and pinning one."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch.compiler import is_dynamo_compiling

TIERS = ("gluon", "triton", "torch")
Tier = str | None  # the name of a pinned one

_default: ContextVar[str | None] = ContextVar("tier", default=None)
_this_module = sys.modules[__name__]


class TierUnavailable(RuntimeError):
    """A pinned tier cannot run this call. The message gives the reason and the remedy."""


def check_tier(tier: Tier) -> Tier:
    if tier is not None and tier not in TIERS:
        raise ValueError(f"unknown tier {tier!r}. Pass one of {TIERS}, or None for the first that can run.")
    return tier


def __getattr__(name: str) -> str | None:
    """`torch.compile` cannot read a context variable, but it guards on a module's attribute."""
    if name != "default":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _default.get()


def pinned_tier(tier: Tier) -> Tier:
    """A call's own `tier`, or else the one from `use_tier`."""
    if tier is not None:
        return check_tier(tier)
    return _this_module.default if is_dynamo_compiling() else _default.get()


@contextmanager
def use_tier(tier: str | None) -> Iterator[None]:
    """Make `tier` the default for calls inside the block, in this thread or task only."""
    token = _default.set(check_tier(tier))
    try:
        yield
    finally:
        _default.reset(token)
