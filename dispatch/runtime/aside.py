"""Run a little work on a GPU and wait for it, unseen by the caller's stream, CUDA graph and sync debug mode."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from dispatch.runtime.internals import EXTENSION_FILE
from dispatch.runtime.program import Runner

RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED, and the same in HIP


def run_aside(make: Callable[[], Runner], operands: list[torch.Tensor], where: torch.device) -> list[torch.Tensor]:
    """Make a runner and run it. Takes contiguous CPU tensors, the last for the result, and returns that as such."""
    if where.type != "cuda":  # an interpreter
        return list(make()(operands[:-1], operands[-1]))
    with relaxed_capture(), torch.cuda.device(where), free_stream():
        return round_trip(make, operands, where)


def round_trip(make: Callable[[], Runner], operands: list[torch.Tensor], where: torch.device) -> list[torch.Tensor]:
    """The sync debug mode objects to blocking copies and to waiting for a stream, but not to waiting for an event."""
    given = [operand.to(where, non_blocking=True) for operand in operands]  # also gives a new thread its context
    results = make()(given[:-1], given[-1])
    copies = [torch.empty_like(result, device="cpu").copy_(result, non_blocking=True) for result in results]
    torch.cuda.current_stream().record_event().synchronize()
    return copies


@contextmanager
def free_stream() -> Iterator[None]:
    """torch hands out its streams in turn, so the next one may be one that a graph is capturing."""
    while True:
        with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
            if not torch.cuda.is_current_stream_capturing():
                yield
                return


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """While a graph is captured, no thread may allocate or wait unless it has told the driver this. torch cannot."""
    if torch.version.hip:  # torch may bring its own HIP, which is then found among the libraries that it links
        exchange = ctypes.CDLL(EXTENSION_FILE).hipThreadExchangeStreamCaptureMode
    else:
        exchange = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1").cuThreadExchangeStreamCaptureMode
    mode = ctypes.c_int(RELAXED)
    if status := exchange(ctypes.byref(mode)):
        raise RuntimeError(f"the GPU's driver refused to change this thread's capture mode, with error {status}")
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))  # which now holds the mode from before
