"""The largest problems that the kernels can number. They count programs, members and rows of scratch in 32 bits."""

import math

from dispatch.call import Call
from dispatch.runtime.capabilities import Capabilities
from dispatch.runtime.program import Program

MOST_ENTRIES = 1 << 35  # of a factor or a result, so n is at most 185,363
MOST_VECTORS = 1 << 30  # matrices of a batch, or right-hand sides of a call
MOST_HIP_THREADS = (1 << 32) - 1  # of one launch. CUDA limits only its programs, which the limits above keep in range


def check_limits(call: Call) -> None:
    result, matrix = call.results()[0], call.matrix
    if result.numel() == 0 or (call.columns is None and matrix.numel() == 0):
        return
    vectors = math.prod(call.batch()) * (call.columns or 1)
    entries = max(result.numel(), math.prod(matrix.shape if call.op.factors else matrix.shape[-2:]))
    name, _ = call.op.labels(*call.options)
    counts = (entries, MOST_ENTRIES, "entries"), (vectors, MOST_VECTORS, "matrices or right-hand sides")
    for count, most, what in counts:
        if count > most:
            raise ValueError(
                f"{name}: this call has {count:,} {what}, and the kernels take at most {most:,}. "
                f"Split the batch or the columns over several calls. For n above {math.isqrt(MOST_ENTRIES):,}, pin the "
                "torch tier."
            )


def check_grids(op: str, program: Program, device: Capabilities) -> None:
    if device.backend != "hip":
        return
    for kernel, programs, arguments in program.launches:
        threads = programs * arguments.get("num_warps", 4) * device.warp_size  # 4 is Triton's default
        if threads > MOST_HIP_THREADS:
            raise ValueError(
                f"{op}: this call needs {threads:,} threads in one launch of {kernel.__name__}, and HIP starts at most "
                f"{MOST_HIP_THREADS:,}. Split the batch or the columns over several calls."
            )
