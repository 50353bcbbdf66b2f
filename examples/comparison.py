"""Run an example on torch alone and with this library, and print both times and how far the results differ."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that a checkout needs no installing

import dispatch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

Program = Callable[[], torch.Tensor]
Setting = Callable[[], AbstractContextManager[None]]


@contextmanager
def installed() -> Iterator[None]:
    dispatch.install()
    try:
        yield
    finally:
        dispatch.uninstall()


def seconds(program: Program, setting: Setting) -> float:
    with setting():
        start = time.perf_counter()
        program().flatten()[0].item()  # waits for the GPU
        return time.perf_counter() - start


def compare(on_torch: Program, on_dispatch: Program, repeats: int, setting: Setting = nullcontext) -> None:
    """The second runs in `setting`. The first run of each compiles and is not timed. After that they take turns."""
    expected = on_torch()
    with setting(), dispatch.recording() as records:
        difference = (on_dispatch() - expected).norm() / expected.norm()
    rounds = [(seconds(on_torch, nullcontext), seconds(on_dispatch, setting)) for _ in range(repeats)]
    theirs, ours = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
    tiers = " and ".join(sorted({record.tier for record in records}))
    calls = f"{len(records)} calls on the {tiers} tier" if records else "no calls: install() changes only CUDA"
    print(f"   torch: {theirs:10.2f} ms on {DEVICE}")
    print(f"dispatch: {ours:10.2f} ms, {theirs / ours:.2f} times as fast, with {calls}")
    print(f"Relative difference of the results: {difference:.1e}")
