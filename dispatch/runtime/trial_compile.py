"""A script that compiles one small kernel:  python -P trial_compile.py BACKEND ARCH WARP_SIZE

`toolchain` runs it in a process of its own, because LLVM aborts when it does not know an architecture.
It imports neither torch nor the rest of this package, so that it starts quickly.
"""

import sys

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def sum_of_product(X: tl.tensor) -> None:
    """Needs shuffles, barriers and, where there are any, tensor cores."""
    tile = tl.load(X + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :])
    tl.store(X, tl.sum(tl.dot(tile, tile)))


if __name__ == "__main__":
    backend, arch, warp_size = sys.argv[1:]
    target = GPUTarget(backend, int(arch.removeprefix("sm_")) if backend == "cuda" else arch, int(warp_size))
    triton.compile(ASTSource(sum_of_product, {"X": "*fp16"}), target, {"enable_fp_fusion": True})
