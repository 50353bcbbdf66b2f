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


def calls_in(records: list[dispatch.Record]) -> str:
    tiers = " and ".join(sorted({record.tier for record in records}))
    return f"{len(records)} calls on the {tiers} tier" if records else "no calls: install() changes only CUDA"


def compare(
    on_torch: Program, on_dispatch: Program, repeats: int, setting: Setting = nullcontext, **others: Program
) -> None:
    """All but the first run in `setting`. The first run of each compiles and is not timed. Then they take turns."""
    ways, expected, differences, calls = {"dispatch": on_dispatch, **others}, on_torch(), [], []
    for program in ways.values():
        with setting(), dispatch.recording() as records:
            differences.append(f"{(program() - expected).norm() / expected.norm():.1e}")
        calls.append(calls_in(records))
    turns: list[tuple[Program, Setting]] = [(on_torch, nullcontext), *((program, setting) for program in ways.values())]
    rounds = [[seconds(*turn) for turn in turns] for _ in range(repeats)]
    theirs, *times = (1e3 * statistics.median(each) for each in zip(*rounds, strict=True))
    print(f"{'torch':>10}: {theirs:10.2f} ms on {DEVICE}")
    for name, ours, made in zip(ways, times, calls, strict=True):
        print(f"{name:>10}: {ours:10.2f} ms, {theirs / ours:.2f} times as fast, with {made}")
    print(f"Relative difference of the results: {' and '.join(differences)}")
