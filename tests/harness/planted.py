"""A kernel with a fault for each of compute-sanitizer's tools, and one with none that an older racecheck reports."""

import sys

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

LANES = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
RACE = gl.constexpr("{ .shared .b32 word; st.volatile.shared.b32 [word], $1; ld.volatile.shared.b32 $0, [word]; }")


@gluon.jit
def faulty(WORDS, TOOL: gl.constexpr):
    lanes = gl.arange(0, 128, LANES)
    if TOOL == "memcheck":
        gl.store(WORDS + lanes + 1, lanes)
    elif TOOL == "initcheck":
        gl.store(WORDS + lanes, gl.load(WORDS + lanes) + 1)
    elif TOOL == "racecheck":
        gl.store(WORDS + lanes, gl.inline_asm_elementwise(RACE, "=r,r", [lanes], gl.int32, False, 1))
    else:  # most lanes are missing from their own mask
        gl.inline_asm_elementwise("bar.warp.sync $1; // $0", "=r,r", [(lanes >> 5) + 1], gl.int32, False, 1)


@gluon.jit
def meet(WORD, rounds, arrivals):
    for _ in range(rounds):
        gl.atomic_add(WORD, 1, sem="relaxed")
    mbarrier.arrive(arrivals)
    mbarrier.wait(arrivals, 0)


@gluon.jit
def specialised(WORDS):
    """Its only shared memory is an mbarrier. The compiler adds the words that start the partitions."""
    arrivals = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(arrivals, 3)
    task = (WORDS, gl.program_id(0) % 7, arrivals)
    gl.warp_specialize([(meet, task), (meet, task), (meet, task)], [4, 4], [40, 40])


if __name__ == "__main__":
    words = torch.empty(128, dtype=torch.int32, device="cuda")
    if sys.argv[1] == "nothing":
        specialised[(1024,)](words, num_warps=4)
    else:
        faulty[(1,)](words, sys.argv[1], num_warps=4)
    torch.cuda.synchronize()
