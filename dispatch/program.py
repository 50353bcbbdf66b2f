"""A call's launches as plain data. They are listed once, on meta tensors that are placed like the real ones."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

SCRATCH_ALIGNMENT = 256
RESERVED = "reserved_shared"  # among the arguments, but for neither the kernel nor its compiler

Launch = tuple[Any, int, dict[str, Any]]  # kernel, programs, arguments
Results = tuple[torch.Tensor, ...]
Place = torch.Tensor | None  # where a result goes; None for a new tensor
Sizes = torch.Tensor | None  # a runner takes them as `ragged.as_kernels_take` leaves them
Runner = Callable[..., Results]  # takes a tensor for each operand, or None for a new result


class Program(NamedTuple):
    """Launches take views of the operands. Any other tensor in them is scratch."""

    launches: list[Launch]
    operands: list[torch.Tensor]  # meta tensors, placed like the real ones
    results: slice  # of the operands


def is_descriptor(argument: object) -> bool:
    """A TMA descriptor, whose tensor is its `base`."""
    return hasattr(argument, "block_shape")


def reserving(launch: Launch, shared_bytes: int) -> Launch:
    """The same machine code, started with at least this much shared memory, so that fewer CTAs share an SM.

    More than 48 KiB is legal only for a kernel that needs more than 48 KiB itself. An unknown Triton ignores this.
    """
    kernel, programs, arguments = launch
    return kernel, programs, arguments | {RESERVED: shared_bytes}


def memory_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    """The same object for all views of one tensor."""
    return tensor.untyped_storage()


def tensors_in(program: Program) -> list[torch.Tensor]:
    values = (value for _, _, arguments in program.launches for value in arguments.values())
    tensors = (value.base if is_descriptor(value) else value for value in values)
    return [tensor for tensor in tensors if isinstance(tensor, torch.Tensor)]


def scratch_of(program: Program) -> dict[torch.UntypedStorage, int]:
    """The bytes of each memory that is no operand's."""
    operands = set(map(memory_of, program.operands))
    sizes = {memory_of(tensor): tensor.untyped_storage().nbytes() for tensor in tensors_in(program)}
    return {memory: size for memory, size in sizes.items() if memory not in operands}


def locator(program: Program) -> tuple[Callable[[torch.Tensor], tuple[int, int]], int]:
    """Finds a view as an operand's index and a distance in bytes. Scratch, whose size comes too, follows the last."""
    origins = {memory_of(meta): (index, -start_of(meta)) for index, meta in enumerate(program.operands)}
    scratch_bytes = 0
    for memory, size in scratch_of(program).items():
        origins[memory] = len(program.operands), scratch_bytes
        scratch_bytes += -(-size // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT

    def locate(view: torch.Tensor) -> tuple[int, int]:
        index, origin = origins[memory_of(view)]
        return index, origin + start_of(view)

    return locate, scratch_bytes


def start_of(view: torch.Tensor) -> int:
    return int(view.storage_offset()) * view.element_size()
