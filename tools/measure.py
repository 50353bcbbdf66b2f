"""The benchmark's shapes, and one row of its report."""

import math
import random
from collections.abc import Callable
from typing import Any

import torch

import dispatch
from dispatch.ops.factor import within
from tools.matrices import COARSE_DISTANCE, FAST_ERROR, distance, error, promised_error
from tools.timing import Function, floor_microseconds, microseconds, timing_inputs, torch_microseconds

Shape = tuple[int, int]  # batch, n

# The shapes of the GPU MODE Cholesky benchmark.
GRID = [
    (4096, 32), (1024, 64), (256, 128), (64, 256), (16, 512), (640, 512), (4, 1024), (60, 1024),
    (2, 2048), (8, 2048), (1, 4096), (2, 4096), (1, 8192), (1, 16384), (1, 32768),
]  # fmt: skip
USERS = [
    (8192, 24), (2048, 50), (512, 100), (128, 200), (32, 384), (16, 1000),
    (1, 64), (1, 256), (1, 1000), (1, 3000), (1, 11008),
]  # fmt: skip
TINY = [(1048576, 3), (262144, 6), (65536, 16), (512, 4), (10, 4), (1, 1)]
COMPLEX = [(65536, 4), (16384, 8), (4096, 16), (4096, 32), (1024, 64), (256, 128), (16, 512), (1, 4096)]
EDGES = [(batch, n + 1) for batch, n in GRID]  # one past a power of two: a partial tile, and unaligned rows
LAYOUTS = ("plain", "upper", "column-major", "in-place", "ragged")


def copy_bound(dtype: torch.dtype, size: int = 16 << 20) -> list[Shape]:
    """Each n from 2 to 16, in a batch of at least `size` bytes."""
    return [(-(-size // (n * n * dtype.itemsize)), n) for n in range(2, 17)]


def sweep(seed: int, count: int = 30) -> list[Shape]:
    """Random shapes: n log-uniform in 17 to 6000, the batch log-uniform from 1 up to 512 MiB of float32."""
    draw = random.Random(seed).random
    sizes = [round(17 * (6000 / 17) ** draw()) for _ in range(count)]
    return [(round(((1 << 27) // n**2) ** draw()), n) for n in sizes]


def memory_use(function: Function, A: torch.Tensor) -> dict[str, int]:
    """The most that a call requests beyond its results, and what is still held once those are dropped."""

    def requested(statistic: str) -> int:
        return torch.cuda.memory_stats()[f"requested_bytes.all.{statistic}"]

    before = requested("current")
    torch.cuda.reset_peak_memory_stats()
    results = function(A)
    scratch = requested("peak") - requested("current")
    del results
    return {"scratch_bytes": scratch, "held_bytes": requested("current") - before}


def measure(
    shape: Shape, dtype: torch.dtype, device: torch.device, tier: str | None, layout: str, precision: str = "full"
) -> dict[str, Any]:
    """Time and check one shape beside torch. The row's "faults" are the promises that it broke."""
    inputs = timing_inputs(*shape, dtype, device)
    if layout == "column-major":
        inputs = [A.mT for A in inputs]
    A, upper, in_place = inputs[0], layout == "upper", layout == "in-place"
    info = torch.empty(shape[0], dtype=torch.int32, device=device)

    sizes, meant = None, A
    if layout == "ragged":
        sizes = torch.randint(1, shape[1] + 1, shape[:1], generator=torch.Generator().manual_seed(0)).to(device)
        meant = A.where(within(sizes, shape[1]), torch.eye(shape[1], dtype=dtype, device=device))

    options: dict[str, Any] = dict(upper=upper, tier=tier, precision=precision, sizes=sizes)

    def ours(A: torch.Tensor) -> Any:
        return dispatch.cholesky_ex(A, out=(A, info) if in_place else None, **options)

    def error_of(result: Any, norm: Callable[..., float] = error) -> float:
        return float("inf") if result.info.any() else norm(meant, result.L.mT if upper else result.L)

    expected = dispatch.explain(A, out=A if in_place else None, **options)
    with dispatch.recording() as records:
        row: dict[str, Any] = {"batch": shape[0], "n": shape[1], "us": microseconds(ours, inputs, overwrites=in_place)}
        row["error"] = error_of(ours(A.clone() if in_place else A))
        row["distance"] = None if precision == "full" else error_of(ours(A.clone() if in_place else A), distance)
    row["arithmetic"] = arithmetic = records[-1].details.get("arithmetic", "full")
    row["torch_us"] = torch_microseconds(inputs, upper)
    row["torch_error"] = error_of(torch.linalg.cholesky_ex(meant, upper=upper))
    row["clone_us"] = microseconds(torch.clone, inputs)
    row["speedup"] = row["torch_us"] / row["us"]
    row |= {"tier": records[-1].tier, "kernels": [kernel.name for kernel in records[-1].kernels]}
    row |= dict.fromkeys(("floor_us", "scratch_bytes", "held_bytes")) | {"input_bytes": A.nbytes}

    bound = {"full": promised_error(A, row["torch_error"]), "fast": FAST_ERROR, "coarse": math.inf}[str(arithmetic)]
    kept = {
        f"L Lᵀ is further than {COARSE_DISTANCE} from A": precision == "full" or row["distance"] <= COARSE_DISTANCE,
        f"E is {row['error']:.1f}, above the promised {bound:.1f}": row["error"] <= bound,
        f"a call did not run on the {expected.tier} tier": all(record.tier == expected.tier for record in records),
    }
    if device.type == "cuda":
        row |= {"floor_us": floor_microseconds(*shape, dtype)} | memory_use(ours, A)
        share = 1.25 if precision == "full" else 2.5
        kept[f"scratch exceeds 16 MiB + {share} times the input"] = (
            row["scratch_bytes"] <= (16 << 20) + share * A.nbytes or row["tier"] == "torch"
        )
        kept["memory is held after the call"] = row["held_bytes"] == 0
    return row | {"faults": [fault for fault, holds in kept.items() if not holds]}
