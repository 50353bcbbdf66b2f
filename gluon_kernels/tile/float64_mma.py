"""total + a @ b  on the float64 tensor cores, with the fastest instruction that the GPU has.

Triton releases differ in the shape that they give this product. Up to 3.7 it has 16 rows, and on sm_90 becomes one
m16n8k16 instruction. From 3.8 it has 8, and becomes m8n8k4, which an H100 runs at half the rate. `mma_v2` compiles
with a layout of either shape on any release, and with the wrong one computes garbage. So we ask Triton which it uses,
and where that is the slow one we write the fast instruction ourselves.
"""

import functools
import re
from typing import Any

import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2


@triton.jit
def float64_square(MATRIX: tl.tensor) -> None:
    """Never launched. Plain Triton chooses its own layouts, so the compiled form shows which it wants."""
    pointers = MATRIX + 16 * tl.arange(0, 16)[:, None] + tl.arange(0, 16)[None, :]
    tl.store(pointers, tl.dot(tl.load(pointers), tl.load(pointers), out_dtype=tl.float64))


@functools.cache
def instruction_rows() -> int:
    """Called only while a float64 kernel compiles. Runs the first stages itself, as the cache may not keep them."""
    target, source = GPUTarget("cuda", 80, 32), ASTSource(float64_square, {"MATRIX": "*fp64"})
    backend, context = make_backend(target), ir.context()
    options = backend.parse_options({"num_warps": 1, "enable_fp_fusion": True})
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    ir.load_dialects(context)
    backend.load_dialects(context)
    functions, modules = backend.get_codegen_implementation(options), backend.get_module_map()
    module = stages["ttgir"](stages["ttir"](source.make_ir(target, options, functions, modules, context), {}), {})
    found = set(re.findall(r"instrShape = \[(\d+), 8\]", str(module)))
    if len(found) != 1:
        raise RuntimeError(f"Triton {triton.__version__} multiplies float64 in a way that these kernels do not know")
    return int(found.pop())


vars(instruction_rows)["__triton_builtin__"] = True  # otherwise Triton refuses a kernel that mentions it


@tl.core.builtin
def compiling_for_hopper(_semantic: Any = None) -> gl.constexpr:
    """`gl.target_info` would describe this machine's GPU, which need not be the target."""
    return gl.constexpr(_semantic.builder.options.arch == "sm90")


@gluon.jit
def in_four(tile: gl.tensor) -> gl.tuple:
    """Take apart a last axis of 4 that lies in registers."""
    even, odd = gl.split(gl.reshape(tile, [tile.shape[0], tile.shape[1], tile.shape[2], 2, 2]))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    return first, second, third, fourth


@gluon.jit
def wide_mma(a: gl.tensor, b: gl.tensor, total: gl.tensor) -> gl.tensor:
    """m16n8k16 on layouts of 8 rows. Everything but the instruction only renames registers.

    The instruction's 16 rows are 8 from the upper half of `total` and 8 from the lower. Each operand register becomes
    a tensor [row tile, lane // 4, column tile, lane % 4], so broadcasting pairs every row tile with every column tile.
    """
    M: gl.constexpr = total.shape[0]
    N: gl.constexpr = total.shape[1]
    even, odd = gl.split(gl.permute(gl.reshape(total, [2, M // 16, 8, N // 8, 4, 2]), [1, 2, 3, 4, 0, 5]))
    c0, c2 = gl.split(even)
    c1, c3 = gl.split(odd)
    LANES: gl.constexpr = c0.type.layout

    halves = gl.split(gl.permute(gl.reshape(a, [2, M // 16, 8, 4, 4]), [1, 2, 4, 3, 0]))
    upper, lower = in_four(halves[0]), in_four(halves[1])
    of_a = (upper[0], lower[0], upper[1], lower[1], upper[2], lower[2], upper[3], lower[3])
    of_b = in_four(gl.permute(gl.reshape(b, [4, 4, N // 8, 8]), [3, 2, 1, 0]))
    left = [gl.convert_layout(part, gl.SliceLayout(2, LANES), assert_trivial=True)[:, :, None, :] for part in of_a]
    right = [gl.convert_layout(part, gl.SliceLayout(0, LANES), assert_trivial=True)[None, :, :, :] for part in of_b]

    d0, d1, d2, d3 = gl.inline_asm_elementwise(
        "mma.sync.aligned.m16n8k16.row.col.f64.f64.f64.f64 "
        "{$0,$1,$2,$3}, {$4,$5,$6,$7,$8,$9,$10,$11}, {$12,$13,$14,$15}, {$16,$17,$18,$19};",
        "=d,=d,=d,=d,d,d,d,d,d,d,d,d,d,d,d,d,d,d,d,d",
        left + right + [c0, c1, c2, c3], (gl.float64, gl.float64, gl.float64, gl.float64), False, 1,
    )  # fmt: skip
    joined = gl.permute(gl.join(gl.join(d0, d2), gl.join(d1, d3)), [4, 0, 1, 2, 3, 5])
    return gl.convert_layout(gl.reshape(joined, [M, N]), total.type.layout, assert_trivial=True)


@gluon.constexpr_function
def has_eight_rows(layout: gl.NVMMADistributedLayout) -> bool:
    return layout.instr_shape[0] == 8


@gluon.jit
def mma_float64(a: gl.tensor, b: gl.tensor, total: gl.tensor) -> gl.tensor:
    """For operands in registers, with K = 16."""
    if compiling_for_hopper() and has_eight_rows(total.type.layout):
        return wide_mma(a, b, total)
    else:
        return mma_v2(a, b, total)
