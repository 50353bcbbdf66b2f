"""The timing methods: eager calls, back to back, allocation included, or the same calls from a CUDA graph."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from tools.matrices import spd

Function = Callable[[torch.Tensor], object]

ROUNDS, WARMING = 9, 2  # of taking turns. The first rounds compile the kernels, and are not counted
PIVOT_SECONDS = 40e-9  # the dependent instructions from one pivot to the next


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def input_count(batch: int, n: int, dtype: torch.dtype) -> int:
    """Up to 16 inputs, 256 MiB together, so that large ones do not stay in L2."""
    return max(1, min(16, (256 << 20) // (batch * n * n * dtype.itemsize)))


def timing_inputs(batch: int, n: int, dtype: torch.dtype, device: torch.device) -> list[torch.Tensor]:
    return [spd("wishart", batch, n, dtype, seed, device) for seed in range(input_count(batch, n, dtype))]


def microseconds(function: Function, inputs: list[torch.Tensor], repeats: int = 7, overwrites: bool = False) -> float:
    """The median time of a call, after two rounds of warming up. A function that `overwrites` its input gets copies."""
    one_round = gpu_round if inputs[0].is_cuda else cpu_round
    times = [one_round(function, [A.clone() for A in inputs] if overwrites else inputs) for _ in range(repeats + 2)]
    return statistics.median(times[2:]) / len(inputs)


def replayed_microseconds(function: Function, inputs: list[torch.Tensor]) -> float:
    """The same from a CUDA graph, which leaves out the host's time."""
    if not inputs[0].is_cuda:
        return microseconds(function, inputs)
    function(inputs[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _outputs = [function(A) for A in inputs]
    return microseconds(lambda _: graph.replay(), inputs[:1], 5) / len(inputs)


def gpu_round(function: Function, inputs: list[torch.Tensor]) -> float:
    """Outputs are kept alive. Flushing L2 also gives the host a head start, of about 90 µs on an H100."""
    flush = torch.empty(256 << 20, dtype=torch.int8, device=inputs[0].device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    flush.zero_()
    start.record()
    _outputs = [function(A) for A in inputs]
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end) * 1e3


def cpu_round(function: Function, inputs: list[torch.Tensor]) -> float:
    start = time.perf_counter()
    _outputs = [function(A) for A in inputs]
    return (time.perf_counter() - start) * 1e6


def torch_microseconds(inputs: list[torch.Tensor], upper: bool = False) -> float:
    """The baseline: torch's batched call or, for 2 to 8 matrices, a loop of single calls if that is faster."""
    factor = functools.partial(torch.linalg.cholesky_ex, upper=upper)
    times = [microseconds(factor, inputs, 3)]
    if 1 < len(inputs[0]) <= 8:
        times.append(microseconds(lambda A: [factor(member) for member in A], inputs, 3))
    return min(times)


def host_microseconds(function: Function, A: torch.Tensor, calls: int = 1000) -> float:
    """Wall time of a warm call, on a GPU input so small that the host is the limit."""
    function(A)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        function(A)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / calls


class Side(NamedTuple):
    """One way to do a job."""

    step: Callable[[], Any]
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext  # entered before the clock starts
    wait: Callable[[Any], object] | None = None  # for a result that torch does not compute


def take_turns(sides: Sequence[Side], device: torch.device, calls: int = 1) -> list[tuple[float, Any]]:
    """Each side's median wall time for a step in µs, and its last result. In turns, a busy host slows all alike."""
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None

    def turn(side: Side) -> tuple[float, Any]:
        torch.manual_seed(0)
        with side.setting():
            synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                result = side.step()
            if side.wait:
                side.wait(result)
            synchronize()
            return (time.perf_counter() - start) * 1e6 / calls, result

    rounds = []
    for _ in range(ROUNDS):
        times, results = zip(*map(turn, sides), strict=True)
        rounds.append(times)
    return list(zip(map(statistics.median, zip(*rounds[WARMING:], strict=True)), results, strict=True))


@functools.cache
def ceilings(dtype: torch.dtype) -> dict[str, float]:
    """This GPU's bytes a second in a copy, and FLOP/s at the dtype's accuracy: three fp16 products for float32."""
    memory = torch.randn(64 << 20, device="cuda")
    operand = torch.randn(8192, 8192, dtype=torch.float16 if dtype == torch.float32 else dtype, device="cuda")
    products = 3 if dtype == torch.float32 else 1
    return {
        "bytes_per_second": 2e6 * memory.nbytes / microseconds(torch.clone, [memory]),
        "flops": 2e6 * len(operand) ** 3 / microseconds(lambda A: A @ A.mT, [operand], 3) / products,
    }


def floor_microseconds(batch: int, n: int, dtype: torch.dtype) -> float:
    """The largest of three bounds: moving 1.5 n² elements a matrix, n³/3 FLOP a matrix, and the chain of n pivots.

    A complex product is four real ones.
    """
    rates, products = ceilings(dtype.to_real()), 4 if dtype.is_complex else 1
    moving = 1.5 * batch * n * n * dtype.itemsize / rates["bytes_per_second"]
    return 1e6 * max(moving, products * batch * n**3 / 3 / rates["flops"], n * PIVOT_SECONDS)
