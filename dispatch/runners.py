"""Replay launches that were planned on meta tensors, with a call's real tensors in their place."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch

from dispatch.blocked import Launch
from dispatch.capabilities import Capabilities

SCRATCH_ALIGNMENT = 256

Runner = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]  # source, factor, info


def scratch_of(launches: Sequence[Launch], operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The launches' other tensors, each once."""
    values = (value for _, _, arguments in launches for value in arguments.values())
    tensors = {id(value): value for value in values if isinstance(value, torch.Tensor)}
    return [tensor for tensor in tensors.values() if not any(tensor is operand for operand in operands)]


def native_runner(
    launches: Sequence[Launch], operands: Sequence[torch.Tensor], device: torch.device, capabilities: Capabilities
) -> Runner:
    """Compiles every kernel now. A call then makes one allocation for all scratch, and starts the kernels."""
    from dispatch import compiler

    scratch = scratch_of(launches, operands)
    offsets, scratch_bytes = [], 0
    for tensor in scratch:
        offsets.append(scratch_bytes)
        scratch_bytes += -(-tensor.nbytes // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT

    # A call puts the tensors' addresses ahead of all other arguments, and each launch picks its own from that list.
    slots = {id(tensor): slot for slot, tensor in enumerate([*operands, *scratch])}
    constants: list[Any] = []
    steps = []
    for launch in launches:
        kernel, programs, arguments = launch
        picks = []
        for name in kernel.arg_names:
            value = arguments[name]
            picks.append(slots.get(id(value), len(slots) + len(constants)))
            constants.append(None if isinstance(value, torch.Tensor) else value)
        compiled = compiler.load(launch, device, capabilities)
        steps.append((compiler.starter(compiled, programs, capabilities), itemgetter(*picks)))
    index = device.index

    def run(source: torch.Tensor, factor: torch.Tensor, info: torch.Tensor) -> None:
        if torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return run(source, factor, info)
        values = [source.data_ptr(), factor.data_ptr(), info.data_ptr()]
        if scratch_bytes:
            memory = torch.empty(scratch_bytes, dtype=torch.uint8, device=device)
            base = memory.data_ptr()
            values += [base + offset for offset in offsets]
        values += constants
        stream = torch._C._cuda_getCurrentRawStream(index)
        for start, pick in steps:
            start(stream, pick(values))

    return run


def interpreted_runner(
    launches: Sequence[Launch], operands: Sequence[torch.Tensor], device: torch.device, capabilities: Capabilities
) -> Runner:
    """Ordinary launches, which is what an interpreter takes over."""
    scratch = scratch_of(launches, operands)

    def run(*tensors: torch.Tensor) -> None:
        real = {id(meta): tensor.detach() for meta, tensor in zip(operands, tensors, strict=True)}
        real |= {id(meta): torch.empty_like(meta, device=device) for meta in scratch}
        for kernel, programs, arguments in launches:
            kernel[(programs,)](**{name: real.get(id(value), value) for name, value in arguments.items()})

    return run
