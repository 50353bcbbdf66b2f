"""Replay launches that were planned on meta tensors, with a call's real tensors in their place."""

import copy
import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy
import torch

from dispatch.blocked import Launch, is_descriptor
from dispatch.capabilities import Capabilities
from dispatch.problem import Problem

SCRATCH_ALIGNMENT = 256

Results = tuple[torch.Tensor, torch.Tensor]  # the factor and `info`
Place = torch.Tensor | None  # where a result goes; None for a new tensor
Sizes = torch.Tensor | None  # contiguous, aligned int64
Runner = Callable[[torch.Tensor, Place, Place, Sizes], Results]


def allocator(shape: Sequence[int], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """Makes contiguous tensors on the current GPU, if possible by the shortcut that torch's compiled code takes."""
    shape, strides = tuple(shape), torch.empty(shape, device="meta").stride()
    if shortcut := getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None):
        return functools.partial(shortcut, shape, strides, dtype)
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device="cuda")


def scratch_of(launches: Sequence[Launch], operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The launches' other tensors, each once."""
    values = (value for _, _, arguments in launches for value in arguments.values())
    tensors = {id(value): value for value in values if isinstance(value, torch.Tensor)}
    return [tensor for tensor in tensors.values() if not any(tensor is operand for operand in operands)]


def rebased(descriptor: Any, base: object) -> Any:
    descriptor = copy.copy(descriptor)
    descriptor.base = base
    return descriptor


class Address(NamedTuple):
    """All that a launch asks of a descriptor's tensor."""

    address: int

    def data_ptr(self) -> int:
        return self.address


def native_runner(
    launches: Sequence[Launch], operands: Sequence[torch.Tensor], problem: Problem, capabilities: Capabilities
) -> Runner:
    """Compiles every kernel now. A call then makes one allocation for all scratch, and starts the kernels."""
    from dispatch import compiler

    device, scratch = problem.device, scratch_of(launches, operands)
    offsets, scratch_bytes = [], 0
    for tensor in scratch:
        offsets.append(scratch_bytes)
        scratch_bytes += -(-tensor.nbytes // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
    new_scratch = allocator([scratch_bytes], torch.uint8)
    new_factor, new_info = allocator(problem.shape, problem.dtype), allocator(problem.shape[:-2], torch.int32)

    # A call lists its stream, the tensors' addresses and then all other arguments. Each launch picks its own.
    slots = {id(value): slot for slot, value in enumerate([compiler.STREAM, *operands, *scratch])}
    others: list[Any] = []
    steps = []
    for launch, compiled in zip(launches, compiler.load(launches, device, capabilities), strict=True):
        kernel, _, arguments = launch
        start, header = compiler.starter(compiled, launch, capabilities)
        picks = []
        for value in (*header, *(arguments[name] for name in kernel.arg_names)):
            if id(value) in slots:
                picks.append(slots[id(value)])
            else:
                picks.append(len(slots) + len(others))
                others.append(tuple(value) if isinstance(value, tuple) else value)  # named tuples unpack slowly
        steps.append((start, itemgetter(*picks)))
    descriptors = [
        (slot, slots[id(value.base)]) for slot, value in enumerate(others, len(slots)) if is_descriptor(value)
    ]
    current_device, current_stream, index = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream, device.index

    def run(source: torch.Tensor, out: Place, out_info: Place, sizes: Sizes) -> Results:
        if current_device() != index:
            with torch.cuda.device(index):
                return run(source, out, out_info, sizes)
        factor, info = new_factor() if out is None else out, new_info() if out_info is None else out_info
        values: list[Any] = [current_stream(index), source.data_ptr(), factor.data_ptr(), info.data_ptr()]
        if sizes is not None:
            values.append(sizes.data_ptr())
        if scratch_bytes:
            memory = new_scratch()  # freed on return; torch's allocator reuses it only later in this stream
            base = memory.data_ptr()
            values += [base + offset for offset in offsets]
        values += others
        for slot, base_slot in descriptors:
            values[slot] = rebased(values[slot], Address(values[base_slot]))
        for start, pick in steps:
            start(*pick(values))
        return factor, info

    return run


def interpreted_runner(
    launches: Sequence[Launch], operands: Sequence[torch.Tensor], problem: Problem, capabilities: Capabilities
) -> Runner:
    """Ordinary launches, which is what an interpreter takes over."""
    scratch = scratch_of(launches, operands)

    def run(source: torch.Tensor, out: Place, out_info: Place, sizes: Sizes) -> Results:
        factor = source.new_empty(source.shape) if out is None else out
        info = source.new_empty(source.shape[:-2], dtype=torch.int32) if out_info is None else out_info
        tensors = (source, factor, info) if sizes is None else (source, factor, info, sizes)
        real = {id(meta): tensor.detach() for meta, tensor in zip(operands, tensors, strict=True)}
        real |= {id(meta): torch.empty_like(meta, device=problem.device) for meta in scratch}

        def bind(value: Any) -> Any:
            return rebased(value, real[id(value.base)]) if is_descriptor(value) else real.get(id(value), value)

        with numpy.errstate(all="ignore"):  # kernels compute NaN where nothing is kept
            for kernel, programs, arguments in launches:
                kernel[(programs,)](**{name: bind(value) for name, value in arguments.items()})
        return factor, info

    return run
