"""A call's launches as plain data. They are listed on views, which are placed like the real tensors."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from dispatch.runtime.view import Memory, View

SCRATCH_ALIGNMENT = 256
RESERVED = "reserved_shared"  # among the arguments, but for neither the kernel nor its compiler

Launch = tuple[Any, int, dict[str, Any]]  # kernel, programs, arguments
Results = tuple[torch.Tensor, ...]
Place = torch.Tensor | None  # where a result goes; None for a new tensor
Inputs = tuple[Any, ...]  # a tensor for each operand, or None for a last one that is absent
Runner = Callable[..., Results]  # takes the inputs, and then places


class Program(NamedTuple):
    """Launches take views of the inputs and the results. Any other view in them is scratch."""

    launches: list[Launch]
    inputs: list[View]
    results: list[View]
    config: Mapping[str, object] = {}  # the numbers that shaped it


def is_descriptor(argument: object) -> bool:
    """A TMA descriptor, whose tensor is its `base`."""
    return hasattr(argument, "block_shape")


def reserving(launch: Launch, shared_bytes: int) -> Launch:
    """The same machine code, started with at least this much shared memory, so that fewer CTAs share an SM.

    More than 48 KiB is legal only for a kernel that needs more than 48 KiB itself. An unknown Triton ignores this.
    """
    kernel, programs, arguments = launch
    return kernel, programs, arguments | {RESERVED: shared_bytes}


def views_in(program: Program) -> list[View]:
    values = (value for _, _, arguments in program.launches for value in arguments.values())
    tensors = (value.base if is_descriptor(value) else value for value in values)
    return [tensor for tensor in tensors if isinstance(tensor, View)]


def scratch_of(program: Program) -> list[Memory]:
    given = {view.memory for view in (*program.inputs, *program.results)}
    return [memory for memory in dict.fromkeys(view.memory for view in views_in(program)) if memory not in given]


def locator(program: Program) -> tuple[Callable[[View], tuple[int, int]], int]:
    """Finds a view as an index among results, scratch and inputs, and a distance in bytes. Also sizes the scratch."""
    scratch, count = scratch_of(program), len(program.results)
    origins = {view.memory: (index, -view.data_ptr()) for index, view in enumerate(program.results)}
    for index, view in enumerate(program.inputs, count + bool(scratch)):
        origins[view.memory] = index, -view.data_ptr()
    scratch_bytes = 0
    for memory in scratch:
        origins[memory] = count, scratch_bytes
        scratch_bytes += (memory.size + (SCRATCH_ALIGNMENT - 1)) // SCRATCH_ALIGNMENT * SCRATCH_ALIGNMENT

    def locate(view: View) -> tuple[int, int]:
        index, origin = origins[view.memory]
        return index, origin + view.data_ptr()

    return locate, scratch_bytes
