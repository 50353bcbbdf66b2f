"""A DTensor that is sharded over its batch: each rank works on its own members, and no matrix travels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import distributed as dist  # its `tensor` is slow to import, and is there once a DTensor is

from dispatch.bridge.tensors import ORDINARY
from dispatch.call import Inputs, Op

SECOND_DERIVATIVES = torch.torch_version.TorchVersion(torch.__version__) >= "2.13"


class Operand(NamedTuple):
    name: str  # as the caller knows it
    tensor: Any  # a DTensor, unless the caller has made a mistake
    batch: torch.Size


Operands = list[Operand]


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor, without importing its module."""
    return type(tensor) not in ORDINARY and hasattr(tensor, "device_mesh")


def operands_of(op: Op, inputs: Inputs) -> Operands:
    """Those that are not None."""
    return [
        Operand(name, tensor, tensor.shape[: tensor.dim() - rank])
        for name, tensor, rank in zip(op.operands, inputs, op.ranks, strict=False)
        if tensor is not None
    ]


def split_dims(op: str, operands: Operands) -> list[int | None]:
    """For each dimension of the mesh, the batch dimension that it splits, counted from the batch's end."""
    mesh = next(tensor.device_mesh for _, tensor, _ in operands if is_sharded(tensor))
    splits: list[int | None] = [None] * mesh.ndim
    for name, tensor, batch in operands:
        if not is_sharded(tensor) or tensor.device_mesh != mesh:
            names = " and ".join(each.name for each in operands)
            raise RuntimeError(
                f"{op}: {names} must be DTensors on one device mesh, but {name} is not. "
                "Wrap it with distribute_tensor or DTensor.from_local."
            )
        rank = len(batch)
        for axis, placement in enumerate(tensor.placements):
            if placement.is_replicate():
                continue
            if type(placement) is not dist.tensor.Shard or placement.dim >= rank:
                raise NotImplementedError(
                    f"{op}: {name} of shape {tuple(tensor.shape)} is placed as {placement!r}, so no rank has a whole "
                    "matrix. Redistribute it to Shard over a batch dimension, or to Replicate."
                )
            if splits[axis] not in (None, placement.dim - rank):
                raise mismatch(op, operands)
            splits[axis] = placement.dim - rank
    return splits


def mismatch(op: str, operands: Operands) -> RuntimeError:
    found = " and ".join(f"{name} of {tuple(each.shape)} as {each.placements}" for name, each, _ in operands)
    return RuntimeError(f"{op}: members that belong together are on different ranks: {found}. Redistribute one.")


def placements_for(batch: torch.Size, whole: torch.Size, splits: list[int | None], otherwise: Any) -> list[Any]:
    """Of a tensor with this batch, which is broadcast to `whole`. Where that repeats it, `otherwise`."""

    def placement(dim: int) -> Any:
        return dist.tensor.Shard(len(batch) + dim) if len(batch) >= -dim and batch[dim] == whole[dim] else otherwise

    return [dist.tensor.Replicate() if dim is None else placement(dim) for dim in splits]


def local_shards(op: str, operands: Operands) -> list[torch.Tensor]:
    """A replicated operand is cut like the others, or used whole if it is broadcast. Neither needs communication."""
    splits = split_dims(op, operands)
    whole = torch.broadcast_shapes(*[each.batch for each in operands])
    shards = []
    for _, tensor, batch in operands:
        wanted = placements_for(batch, whole, splits, dist.tensor.Replicate())
        pairs = zip(tensor.placements, wanted, strict=True)
        if any(now != then and (now.is_shard() or then in tensor.placements) for now, then in pairs):
            raise mismatch(op, operands)
        tensor = tensor if list(tensor.placements) == wanted else tensor.redistribute(placements=wanted)
        shards.append(tensor.to_local(grad_placements=placements_for(batch, whole, splits, dist.tensor.Partial())))
        if shards[-1].requires_grad and not SECOND_DERIVATIVES and not torch.compiler.is_compiling():
            shards[-1].register_hook(refuse_second_derivative)
    return shards


def refuse_second_derivative(gradient: torch.Tensor) -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "second derivatives through a DTensor's shards are wrong before torch 2.13. "
            "Upgrade torch, leave out create_graph, or call this library on to_local() tensors."
        )


def shardwise(op: str, function: Callable[..., Any], operands: Operands, share_batch: bool) -> Any:
    """The function's first result has the broadcast batch. Others have the first operand's, or `share_batch`."""
    results, splits = function(*local_shards(op, operands)), split_dims(op, operands)
    batches = [each.batch for each in operands]
    whole, mesh = torch.broadcast_shapes(*batches), operands[0].tensor.device_mesh
    wrapped = []
    for index, local in enumerate(results if isinstance(results, tuple) else (results,)):
        batch = batches[0] if index and not share_batch else whole
        shape = torch.Size((*batch, *local.shape[len(batch) :]))  # shards may be uneven
        placements = placements_for(batch, whole, splits, dist.tensor.Replicate())
        stride = torch.empty(shape, device="meta").stride()
        wrapped.append(dist.tensor.DTensor.from_local(local, mesh, placements, shape=shape, stride=stride))
    return tuple(wrapped) if isinstance(results, tuple) else wrapped[0]


def whole_if_any(info: Any) -> torch.Tensor | None:
    """All of a sharded `info`, if it has a failure. One flag is reduced, so that every rank raises or none does."""
    if torch.compiler.is_compiling():  # a graph cannot branch on the flag
        return info.full_tensor()
    mesh, here = info.device_mesh, info.to_local().any().int()
    failed = dist.tensor.DTensor.from_local(here, mesh, [dist.tensor.Partial("max")] * mesh.ndim).full_tensor()
    return info.full_tensor() if failed else None
