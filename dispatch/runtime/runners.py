"""Replay launches that were planned on views, with a call's real tensors in their place."""

import copy
from collections.abc import Sequence
from functools import partial
from itertools import starmap, zip_longest
from operator import itemgetter
from typing import Any, NamedTuple

import numpy
import torch

from dispatch.runtime.capabilities import Capabilities
from dispatch.runtime.internals import gpu_allocator, gpu_getters, is_copy_on_write, read_address
from dispatch.runtime.program import (
    Inputs,
    Place,
    Program,
    Results,
    Runner,
    is_descriptor,
    locator,
    scratch_of,
    views_in,
)
from dispatch.runtime.view import View

address_of = torch.Tensor.data_ptr  # of a tensor that will be written


def rebased(descriptor: Any, base: object) -> Any:
    descriptor = copy.copy(descriptor)
    descriptor.base = base
    return descriptor


class Address(NamedTuple):
    """All that a launch asks of a descriptor's tensor."""

    address: int

    def data_ptr(self) -> int:
        return self.address


def only_launches(run: Runner) -> bool:
    """Then it lays out a new result as its program's view is, which may be column-major."""
    return isinstance(run, partial) and run.func.__module__ == __name__


def native_runner(program: Program, device: torch.device, capabilities: Capabilities) -> Runner:
    """Compiles every kernel now. A call then makes one allocation for all scratch, and starts the kernels."""
    from dispatch.runtime import compiler

    locate, scratch_bytes = locator(program)
    layouts = [(view.shape, view.strides, view.dtype) for view in program.results]
    layouts += [((scratch_bytes,), (1,), torch.uint8)] * bool(scratch_of(program))
    input_count, result_count = len(program.inputs), len(program.results)

    def key_of(place: tuple[int, int]) -> tuple[int, object]:
        return place[0], getattr(place[1], "name", place[1])  # a traced distance goes by its name

    # A call lists the addresses of its results, scratch and inputs, its stream, the addresses of views, and then all
    # other arguments. Each launch picks its own.
    bases = [(index, 0) for index in range(len(layouts) + input_count)]
    views = {key: place for place in map(locate, views_in(program)) if (key := key_of(place)) not in bases}
    slots = {key: slot for slot, key in enumerate([*bases, compiler.STREAM, *views])}
    others: list[Any] = []
    descriptors, steps = [], []
    for launch, compiled in zip(program.launches, compiler.load(program.launches, device, capabilities), strict=True):
        kernel, _, arguments = launch
        start, header = compiler.starter(compiled, launch, capabilities)
        picks = []
        for value in (*header, *(arguments[name] for name in kernel.arg_names)):
            if isinstance(value, View) or value is compiler.STREAM:
                picks.append(slots[key_of(locate(value)) if isinstance(value, View) else value])
                continue
            picks.append(len(slots) + len(others))
            if is_descriptor(value):
                descriptors.append((picks[-1], slots[key_of(locate(value.base))]))
                value = rebased(value, None)
            others.append(tuple(value) if isinstance(value, tuple) else value)  # named tuples unpack slowly
        steps.append((start, itemgetter(*picks)))
    (current_device, current_stream), new, index = gpu_getters(), gpu_allocator(), device.index

    def replay(layouts: Any, views: Any, others: Sequence[Any], inputs: Inputs, *places: Place) -> Results:
        if current_device() != index:
            with torch.cuda.device(index):
                return replay(layouts, views, others, inputs, *places)
        # Scratch is freed on return; torch's allocator reuses it only later in this stream.
        if places:
            tensors = (*[new(*layout) if place is None else place for layout, place in zip_longest(layouts, places)],)
        else:
            tensors = (*starmap(new, layouts),)
        # A result that is a lazy clone moves to memory of its own here, before the address of an input in it is read.
        values: list[Any] = [*map(address_of, tensors), *map(read_address, inputs[:input_count]), current_stream(index)]
        if views:
            values += [values[base] + distance for base, distance in views]
        values += others
        for slot, base_slot in descriptors:
            values[slot] = rebased(values[slot], Address(values[base_slot]))
        for start, pick in steps:
            start(*pick(values))
        return tensors[:result_count]

    return partial(replay, layouts, list(views.values()), others)


def storage_to_interpret(tensor: torch.Tensor) -> torch.UntypedStorage:
    """An interpreter writes every argument back, which would part a lazy clone from its source. So it gets a copy."""
    return tensor.untyped_storage().clone() if is_copy_on_write(tensor) else tensor.untyped_storage()


def interpreted_runner(program: Program, device: torch.device, capabilities: Capabilities) -> Runner:
    """Ordinary launches, which is what an interpreter takes over."""
    return partial(interpret, program, device)


def interpret(program: Program, device: torch.device, inputs: Inputs, *places: Place) -> Results:
    results = tuple(
        torch.empty_strided(view.shape, view.strides, dtype=view.dtype, device=device) if place is None else place
        for view, place in zip_longest(program.results, places)
    )
    for result in results:
        address_of(result)  # a lazy clone moves to memory of its own
    memories = {
        view.memory: (storage_to_interpret(real), real.storage_offset() - view.offset)
        for view, real in zip((*program.results, *program.inputs), (*results, *inputs), strict=False)
    }
    for memory in scratch_of(program):  # bits that are NaN in every floating-point type
        memories[memory] = torch.full([memory.size], 255, dtype=torch.uint8, device=device).untyped_storage(), 0

    def bind(value: Any) -> Any:  # if it called itself, that cycle would keep the tensors alive
        if not isinstance(view := value.base if is_descriptor(value) else value, View):
            return value
        storage, origin = memories[view.memory]
        tensor = torch.empty(0, dtype=view.dtype, device=device)
        tensor.set_(storage, origin + view.offset, view.shape, view.strides)
        return tensor if view is value else rebased(value, tensor)

    with numpy.errstate(all="ignore"):  # kernels compute NaN where nothing is kept
        for kernel, programs, arguments in program.launches:
            kernel[(programs,)](**{name: bind(value) for name, value in arguments.items()})
    return results
