"""Replay launches that were planned on meta tensors, with a call's real tensors in their place."""

import copy
from collections.abc import Callable, Sequence
from operator import call, itemgetter
from typing import Any, NamedTuple

import numpy
import torch

from dispatch.capabilities import Capabilities
from dispatch.internals import gpu_allocator, gpu_getters, is_copy_on_write, read_address
from dispatch.program import (
    Program,
    Results,
    Runner,
    is_descriptor,
    locator,
    memory_of,
    scratch_of,
    start_of,
    tensors_in,
)


def allocator(shape: Sequence[int], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """Makes contiguous tensors on the current GPU."""
    return gpu_allocator(tuple(shape), torch.empty(shape, device="meta").stride(), dtype)


def rebased(descriptor: Any, base: object) -> Any:
    descriptor = copy.copy(descriptor)
    descriptor.base = base
    return descriptor


class Address(NamedTuple):
    """All that a launch asks of a descriptor's tensor."""

    address: int

    def data_ptr(self) -> int:
        return self.address


def native_runner(program: Program, device: torch.device, capabilities: Capabilities) -> Runner:
    """Compiles every kernel now. A call then makes one allocation for all scratch, and starts the kernels."""
    from dispatch import compiler

    launches, operands, results = program
    locate, scratch_bytes = locator(program)
    new_scratch, count = allocator([scratch_bytes], torch.uint8), len(operands)
    allocators = [(slot, allocator(operands[slot].shape, operands[slot].dtype)) for slot in range(count)[results]]

    # A call lists the addresses of its operands and scratch, its stream, the addresses of views, and then all other
    # arguments. Each launch picks its own.
    bases = [(index, 0) for index in range(count + bool(scratch_bytes))]
    views = [place for place in dict.fromkeys(map(locate, tensors_in(program))) if place not in bases]
    slots = {place: slot for slot, place in enumerate([*bases, compiler.STREAM, *views])}
    others: list[Any] = []
    steps = []
    for launch, compiled in zip(launches, compiler.load(launches, device, capabilities), strict=True):
        kernel, _, arguments = launch
        start, header = compiler.starter(compiled, launch, capabilities)
        picks = []
        for value in (*header, *(arguments[name] for name in kernel.arg_names)):
            if isinstance(value, torch.Tensor):
                picks.append(slots[locate(value)])
            elif value is compiler.STREAM:
                picks.append(slots[value])
            else:
                picks.append(len(slots) + len(others))
                others.append(tuple(value) if isinstance(value, tuple) else value)  # named tuples unpack slowly
        steps.append((start, itemgetter(*picks)))
    descriptors = [
        (slot, slots[locate(value.base)]) for slot, value in enumerate(others, len(slots)) if is_descriptor(value)
    ]
    (current_device, current_stream), index = gpu_getters(), device.index
    inputs = [slot for slot in range(count) if slot not in range(count)[results]]
    getters = [read_address if slot in inputs else torch.Tensor.data_ptr for slot in range(len(bases))]

    def run(*given: Any) -> Results:
        if current_device() != index:
            with torch.cuda.device(index):
                return run(*given)
        tensors = [*given[:count]]
        for slot, new in allocators:
            if tensors[slot] is None:
                tensors[slot] = new()
            else:  # a lazy clone moves to memory of its own now, before the address of an input in it is read
                tensors[slot].data_ptr()
        if scratch_bytes:
            tensors.append(new_scratch())  # freed on return; torch's allocator reuses it only later in this stream
        values: list[Any] = [*map(call, getters, tensors), current_stream(index)]
        if views:
            values += [values[base] + distance for base, distance in views]
        values += others
        for slot, base_slot in descriptors:
            values[slot] = rebased(values[slot], Address(values[base_slot]))
        for start, pick in steps:
            start(*pick(values))
        return tuple(tensors[results])

    return run


def storage_to_interpret(tensor: torch.Tensor) -> torch.UntypedStorage:
    """An interpreter writes every argument back, which would part a lazy clone from its source. So it gets a copy."""
    return tensor.untyped_storage().clone() if is_copy_on_write(tensor) else tensor.untyped_storage()


def interpreted_runner(program: Program, device: torch.device, capabilities: Capabilities) -> Runner:
    """Ordinary launches, which is what an interpreter takes over."""
    launches, operands, results = program

    def run(*given: Any) -> Results:
        pairs = zip(operands, given, strict=False)
        tensors = [torch.empty_like(meta, device=device) if real is None else real for meta, real in pairs]
        for result in tensors[results]:
            result.data_ptr()  # a lazy clone moves to memory of its own
        memories = {
            memory_of(meta): (storage_to_interpret(real), start_of(real) - start_of(meta))
            for meta, real in zip(operands, tensors, strict=True)
        }
        for memory, size in scratch_of(program).items():  # bits that are NaN in every floating-point type
            memories[memory] = torch.full([size], 255, dtype=torch.uint8, device=device).untyped_storage(), 0

        def real_view(value: torch.Tensor) -> torch.Tensor:
            storage, origin = memories[memory_of(value)]
            start = (origin + start_of(value)) // value.element_size()
            return torch.empty(0, dtype=value.dtype, device=device).set_(storage, start, value.shape, value.stride())

        def bind(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return real_view(value)
            return rebased(value, real_view(value.base)) if is_descriptor(value) else value

        with numpy.errstate(all="ignore"):  # kernels compute NaN where nothing is kept
            for kernel, programs, arguments in launches:
                kernel[(programs,)](**{name: bind(value) for name, value in arguments.items()})
        return tuple(tensors[results])

    return run
