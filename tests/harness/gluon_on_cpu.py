"""A stand-in for the Gluon interpreter that Triton lacks: it runs unmodified kernels on CPU tensors with NumPy.

Layouts are ignored, and programs run one after another unless the launch is cooperative. So it checks arithmetic,
indices and masks, but not races. It is stricter than a GPU where it can be. An access outside a tensor's storage
raises, fresh shared memory and masked loads hold NaN, an asynchronous copy lands only when it is waited for, and a wait
that cannot end raises.
"""

# The lessons import this module, which like all tests has no annotations.
# mypy: ignore-errors

import ast
import functools
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonJITFunction
from triton.experimental.gluon.language.nvidia.hopper.mbarrier import MBarrierLayout
from triton.runtime.jit import ConstexprFunction

DTYPES = {gl.float16: "f2", gl.float32: "f4", gl.float64: "f8", gl.float8e4nv: "u1"}  # NumPy has no fp8
DTYPES |= {gl.int1: "?", gl.int32: "i4", gl.uint32: "u4", gl.int64: "i8", gl.uint64: "u8"}
GLUON_DTYPES = {np.dtype(code): dtype for dtype, code in DTYPES.items()}
FLOAT8 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
LONGEST_WAIT = 10_000


class Program(threading.local):
    """Which one this thread is running. Those of a cooperative launch have a thread each, and poll until a deadline."""

    id = count = warps = polls = 0
    deadline = None


program, atomics = Program(), threading.Lock()


class Partition(threading.local):
    """What the warps that run one function have to themselves."""

    def __init__(self):
        self.copies = [[]]


partition = Partition()


def numpy_dtype(dtype):
    return np.dtype(DTYPES[dtype] if isinstance(dtype, gl.dtype) else dtype)


class Value(np.ndarray):
    """Immutable, as in Gluon: `a += b` rebinds."""

    type = types.SimpleNamespace(layout=None)

    def to(self, dtype, bitcast=False):
        if bitcast:
            return self.view(numpy_dtype(dtype))
        if dtype == gl.float8e4nv:  # the instruction saturates
            return value(torch.tensor(self).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy())
        return (value(FLOAT8[self]) if self.dtype == "u1" else self).astype(numpy_dtype(dtype))

    def __mul__(self, other):
        """An integer takes the type of the floating-point number that it scales. NumPy would widen both."""
        scales = self.dtype.kind == "f" and isinstance(other, np.ndarray) and other.dtype.kind == "i"
        return super().__mul__(other.astype(self.dtype) if scales else other)

    def __array_wrap__(self, array, context=None, return_scalar=False):
        return np.asarray(array).view(Value)


for operator in ("add", "sub", "mul", "floordiv", "mod", "and", "or"):
    setattr(Value, f"__i{operator}__", getattr(np.ndarray, f"__{operator}__"))


def value(array, dtype=None):
    return np.asarray(array, dtype and numpy_dtype(dtype)).view(Value)


class Pointer:
    __array_ufunc__ = None
    type = Value.type
    shape = property(lambda self: self.offsets.shape)
    dtype = property(lambda self: types.SimpleNamespace(element_ty=GLUON_DTYPES[self.memory.dtype]))

    def __init__(self, memory, offsets):
        self.memory, self.offsets = memory, np.asarray(offsets, np.int64)

    def __add__(self, offsets):
        return Pointer(self.memory, self.offsets + np.asarray(offsets))

    def to(self, pointer_type, bitcast):
        wide = np.dtype(DTYPES[pointer_type.element_ty])
        ratio = wide.itemsize // self.memory.itemsize
        assert not (self.offsets % ratio).any()
        return Pointer(self.memory[: self.memory.size // ratio * ratio].view(wide), self.offsets // ratio)

    def active(self, mask, values):
        offsets, mask, values = np.broadcast_arrays(self.offsets, True if mask is None else mask, values)
        offsets = offsets[mask]
        if offsets.size and not 0 <= offsets.min() <= offsets.max() < self.memory.size:
            raise IndexError("unmasked access outside the tensor's storage")
        return offsets, mask, values


def load(pointer, mask=None, other=None, volatile=False, **_):
    program.polls += volatile
    if program.polls > LONGEST_WAIT if program.deadline is None else time.monotonic() > program.deadline:
        raise TimeoutError("a program waits for one with a later ticket")
    poison = np.nan if pointer.memory.dtype.kind == "f" else -1
    offsets, mask, result = pointer.active(mask, poison if other is None else other)
    result = np.array(result, pointer.memory.dtype)
    result[mask] = pointer.memory[offsets]
    return value(result)


def store(pointer, values, mask=None, **_):
    offsets, mask, values = pointer.active(mask, values)
    pointer.memory[offsets] = values[mask]


def atomic(combine):
    def operation(pointer, *operands, mask=None, sem=None):
        with atomics:
            old = load(pointer, mask, volatile=sem == "acquire")
            store(pointer, combine(old, *operands), mask)
        if program.deadline is not None and sem == "acquire":
            time.sleep(1e-4)  # lets the others run
        return old

    return operation


class Shared:
    layout = None

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, GLUON_DTYPES.get(array.dtype)

    def load(self, layout):
        return value(self.array.copy())

    def store(self, values):
        self.array[...] = values

    def spoil(self):
        self.array.view("u1")[...] = 255  # NaN in every floating-point type

    def index(self, index):
        return Shared(self.array[int(index)])

    def reinterpret(self, dtype, shape, layout):
        return Shared(self.array.view(numpy_dtype(dtype)).reshape(shape))

    def permute(self, order):
        return Shared(self.array.transpose(order))

    def slice(self, start, length, dim=0):
        return Shared(self.array[(slice(None),) * dim + (slice(start, start + length),)])


def allocate_shared_memory(dtype, shape, layout, values=None):
    if isinstance(layout, MBarrierLayout):
        return Shared(np.full(shape, None))
    buffer = Shared(np.empty(shape, numpy_dtype(dtype)))
    buffer.spoil() if values is None else buffer.store(values)
    return buffer


def async_load(*operands, **_):
    """`async_copy` and `tma` give their loads the same name."""
    if not isinstance(operands[0], Shared):
        return tma_load(*operands)
    buffer, pointer, mask = operands
    partition.copies[-1].append((buffer, load(pointer, mask, 0)))
    buffer.spoil()


def wait_group(outstanding=0):
    while len(partition.copies) > outstanding + 1:
        for buffer, values in partition.copies.pop(0):
            buffer.store(values)


class MBarrier:
    """The state of one mbarrier, kept in its shared-memory word: phases completed, arrivals and bytes awaited."""

    changed = threading.Condition()

    def __init__(self, count):
        self.count, self.missing, self.bytes, self.phase = count, count, 0, 0

    @staticmethod
    def signal(word, arrivals=1, size=0):
        with MBarrier.changed:
            self = word.array[0]
            self.missing, self.bytes = self.missing - arrivals, self.bytes + size
            if self.missing == self.bytes == 0:
                self.missing, self.phase = self.count, self.phase + 1
                MBarrier.changed.notify_all()

    @staticmethod
    def wait(word, parity):
        with MBarrier.changed:
            if not MBarrier.changed.wait_for(lambda: word.array[0].phase % 2 != parity, timeout=60):
                raise TimeoutError("an mbarrier's phase never ends")


def memory_of(tensor):
    return (tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor).numpy()


def tma_load(descriptor, corner, barrier, buffer):
    block = memory_of(descriptor.base)[corner[0] :, corner[1] :][: buffer.shape[0], : buffer.shape[1]]
    buffer.store(0)
    buffer.array[: block.shape[0], : block.shape[1]] = block
    MBarrier.signal(barrier, 0, -buffer.array.nbytes)


def float32_sums(a, b, total):
    """`tensor_cores` can put an H100's in their place."""
    return total + a.to(gl.float32) @ b.to(gl.float32)


def mma_v2(a, b, total, input_precision=None):
    """In float64 the total is rounded once a column. TF32 operands lose their last 13 bits."""
    if input_precision == "tf32":
        a, b = ((operand.view("i4") & -0x2000).view("f4") for operand in (a, b))
    if total.dtype != "f8":
        return value(float32_sums(a, b, total))
    for k in range(len(b)):
        total = total + a[:, k, None] * b[k]
    return total


def warpgroup_mma(a, b, total, use_acc=True, is_async=False):
    total = total if use_acc else np.zeros_like(total)
    return mma_v2(value(a.array), value(b.array), total, "tf32" if a.dtype == gl.float32 else None)


def warp_specialize(partitions, warps, registers):
    state = dict(vars(program))

    def work(function, arguments):
        vars(program).update(state)
        with np.errstate(all="ignore"):
            return function(*arguments)

    with ThreadPoolExecutor(len(partitions)) as threads:
        return [future.result() for future in [threads.submit(work, *each) for each in partitions]][0]


def rsqrt(x):
    """The instruction flushes subnormal input to zero."""
    return value(1 / np.sqrt(np.where(np.abs(x) < np.finfo(x.dtype).tiny, x * 0, x)))


def fma(a, b, c):
    """In a wider type, which for float64 leaves a cancelled result 11 bits."""
    wide = np.longdouble if a.dtype == "f8" else np.float64
    return value((a.astype(wide) * b + c).astype(a.dtype))


def dot_fma(a, b, total):
    for k in range(len(b)):
        total = fma(a[:, k, None], b[k], total)
    return total


def where(condition, a, b):
    if isinstance(a, Pointer):
        return Pointer(a.memory, np.where(condition, a.offsets, b.offsets))
    return value(np.where(condition, a, b))


def gluon_dtype(thing):
    """What `thing.dtype` is in a kernel. NumPy needs that attribute of its arrays for itself."""
    return GLUON_DTYPES[thing.dtype] if isinstance(thing, (np.ndarray, np.generic)) else thing.dtype


def lifted(function):
    return lambda *operands: value(function(*operands))


def nothing(*_, **__):
    return None


OPERATIONS = {
    "load": load,
    "store": store,
    "atomic_add": atomic(np.add),
    "atomic_min": atomic(np.minimum),
    "atomic_xchg": atomic(lambda old, new: new),
    "atomic_cas": atomic(lambda old, expected, new: np.where(old == expected, new, old)),
    "allocate_shared_memory": allocate_shared_memory,
    "async_load": async_load,
    "async_copy_global_to_shared": async_load,
    "commit_group": lambda: partition.copies.append([]),
    "wait_group": wait_group,
    "init": lambda word, count: word.store(MBarrier(count)),
    "expect": lambda word, size: MBarrier.signal(word, 1, size),
    "invalidate": lambda word: word.store(None),
    "arrive": MBarrier.signal,
    "wait": MBarrier.wait,
    "warp_specialize": warp_specialize,
    "warpgroup_mma": warpgroup_mma,
    "warpgroup_mma_wait": lambda outstanding, results: results[0],
    "fence_async_shared": nothing,
    "reinterpret": Shared.reinterpret,
    "_reinterpret": Shared.reinterpret,
    "to_tensor": lambda number: value(number, "i4"),
    "barrier": nothing,
    "thread_barrier": nothing,
    "mma_v2": mma_v2,
    "static_range": range,
    "program_id": lambda axis: value(program.id, "i4"),
    "num_programs": lambda axis: value(program.count, "i4"),
    "num_warps": lambda: program.warps,
    "arange": lambda start, end, layout: value(np.arange(start, end), "i4"),
    "full": lambda shape, fill, dtype, layout: value(np.full(shape, fill), dtype),
    "full_like": lambda x, fill, dtype=None: value(np.full(x.shape, fill), dtype or x.dtype),
    "zeros": lambda shape, dtype, layout: value(np.zeros(shape), dtype),
    "zeros_like": lambda x: value(np.zeros_like(x)),
    "convert_layout": lambda x, layout, assert_trivial=False: x,
    "SliceLayout": nothing,
    "DotOperandLayout": nothing,
    "broadcast": lambda a, b: tuple(map(value, np.broadcast_arrays(a, b))),
    "gather": lifted(np.take_along_axis),
    "join": lambda a, b: value(np.stack([a, b], -1)),
    "split": lambda x: (x[..., 0], x[..., 1]),
    "reshape": lambda x, shape: x.reshape(shape),
    "permute": lambda x, order: x.transpose(order),
    "where": where,
    "div_rn": lifted(np.divide),
    "fma": fma,
    "dot_fma": dot_fma,
    "log": lifted(np.log),
    "sum": lifted(np.sum),
    "sqrt": lifted(np.sqrt),
    "rsqrt": rsqrt,
    "minimum": lifted(np.minimum),
    "maximum": lifted(np.maximum),
    "min": lifted(np.min),
    "max": lifted(np.max),
    "cdiv": lambda a, b: (a + b - 1) // b,
}
# The kernels' own helpers that wrap inline PTX.
PTX_HELPERS = {
    "load_acquire": lambda pointer: load(pointer, volatile=True),
    "store_relaxed": store,
    "rough_rsqrt": lambda x: (rsqrt(x).view("u8") >> 32 << 32).view("f8"),
    "follow_previous_launch": nothing,
    "admit_next_launch": nothing,
    "fence_async_global": nothing,
    "mma_float64": mma_v2,
    "load_pairs": lambda pointer, mask: (load(pointer, mask, 0), load(pointer + 1, mask, 0)),
    "store_pairs": lambda pointer, real, imaginary, mask: (
        store(pointer, real, mask),
        store(pointer + 1, imaginary, mask),
    ),
}


class Namespace:
    """Stands in for one of Gluon's modules. Layout classes and dtypes stay real."""

    def __init__(self, module):
        vars(self).update(vars(module) | {name: OPERATIONS[name] for name in OPERATIONS if hasattr(module, name)})


class AsGluonReadsIt(ast.NodeTransformer):
    def visit_Attribute(self, node):
        node = self.generic_visit(node)
        call = ast.Call(ast.Name("gluon_dtype", ast.Load()), [node.value], [])
        return ast.copy_location(call, node) if node.attr == "dtype" else node

    def visit_ListComp(self, node):
        return ast.copy_location(ast.Call(ast.Name("tuple", ast.Load()), [self.generic_visit(node)], []), node)


def code_of(kernel):
    tree = ast.fix_missing_locations(AsGluonReadsIt().visit(kernel.parse()))
    module = compile(tree, f"<{kernel.fn.__module__}>", "exec")
    return next(constant for constant in module.co_consts if isinstance(constant, types.CodeType))


_translated = {}


def translate(thing):
    """A kernel's global for the stand-in. A jitted function becomes its Python source with translated globals."""
    if isinstance(thing, types.ModuleType) and thing.__name__.startswith("triton.experimental.gluon."):
        return Namespace(thing)
    if isinstance(thing, gl.constexpr):
        return thing.value
    if isinstance(thing, ConstexprFunction):  # `mma_layout` would start the compiler
        return nothing if thing.fn.__name__ == "mma_layout" else functools.cache(thing.fn)
    if isinstance(thing, types.FunctionType) and hasattr(thing, "__triton_builtin__"):
        return OPERATIONS.get(thing.__name__, thing)
    if not isinstance(thing, GluonJITFunction):
        return thing
    source = thing.fn
    if source.__name__ in PTX_HELPERS:
        return PTX_HELPERS[source.__name__]
    if source not in _translated:
        scope = {"gluon_dtype": gluon_dtype, "range": lambda *ends: [value(k, "i4") for k in range(*ends)]}
        _translated[source] = types.FunctionType(code_of(thing), scope, source.__name__, source.__defaults__)
        scope.update({name: translate(item) for name, item in source.__globals__.items()})
    return _translated[source]


def argument(given):
    if isinstance(given, torch.Tensor):
        return Pointer(memory_of(given.new_empty(0).set_(given.untyped_storage())), given.storage_offset())
    if isinstance(given, tuple):
        return getattr(given, "_make", tuple)(map(argument, given))
    if isinstance(given, gl.constexpr):
        return given.value
    return value(given, "i4" if given < 2**31 else "i8") if isinstance(given, int) else given


def run(kernel, *positional, grid, warmup, **given):
    """Takes the place of `GluonJITFunction.run`. Programs start in reverse, since a GPU promises no order."""
    function, given = translate(kernel), dict(zip(kernel.arg_names, positional, strict=False), **given)
    arguments = [(translate if each.is_constexpr else argument)(given[each.name]) for each in kernel.params]
    for name, strides in given.items():
        if hasattr(strides, "vector") and strides.vector.value > 1 and given[name.upper()].data_ptr() % 16:
            raise IndexError("vector access at an unaligned address")

    def start(index, deadline=None):
        vars(program).update(id=index, count=grid[0], warps=given["num_warps"], polls=0, deadline=deadline)
        partition.copies = [[]]
        with np.errstate(all="ignore"):
            function(*arguments)

    if given.get("launch_cooperative_grid"):
        with ThreadPoolExecutor(grid[0]) as threads:
            list(threads.map(start, range(grid[0]), [time.monotonic() + 120] * grid[0]))
    else:
        for index in reversed(range(grid[0])):
            start(index)
