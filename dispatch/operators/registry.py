"""Make an `Operation` known to torch, and give each call the shortest way that is still right.

    plain tensors, nothing tracked      `compute`, or `compute_untracked` if there is one
    plain tensors, with gradients       `apply`, as for any `autograd.Function`
    anything else                       torch.ops.gluon_cholesky, which tracers record and subclasses intercept

Each step down adds more host time than a small call takes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch.autograd import forward_ad

from dispatch.internals import lookup
from dispatch.tensors import has_tangent, is_plain, is_tracked

LIBRARY = torch.library.Library("gluon_cholesky", "DEF")

Tensor = torch.Tensor
Shapes = Sequence[tuple[Sequence[int], torch.dtype]]


def without_autograd_keys() -> Any:
    keys, only = torch.DispatchKey, torch.DispatchKeySet  # type: ignore[attr-defined]
    return torch.ExcludeDispatchKeyGuard(  # type: ignore[attr-defined]
        only(keys.AutogradFunctionality) | only(keys.AutogradOther) | only(keys.AutogradNestedTensor)
    )


@contextmanager
def outside_inference_mode(forward: bool) -> Iterator[None]:
    """Inference mode is the one public switch for forward mode. It switches backward mode too, so that is put back."""
    backward = torch.is_grad_enabled()
    with torch.inference_mode(not forward), torch.set_grad_enabled(backward):
        yield


below_autograd = lookup("torch._C._AutoDispatchBelowAutograd", without_autograd_keys)
forward_mode = lookup("torch.autograd.forward_ad._set_fwd_grad_enabled", outside_inference_mode)


class Operation(torch.autograd.Function):
    """Its arguments are `operands` tensors, which may be None, and then options. Only the first result has derivatives.

    `pull_back` gets that result's gradient, and `push_forward` the operands' tangents, after what `keep` returned
    and the options. They return the operands' gradients and the result's tangent.
    """

    schema: ClassVar[str]
    operands: ClassVar[int]
    synchronises: ClassVar[bool] = False  # if so, a compiler has to keep it out of CUDA graphs
    operator: ClassVar[Any]
    call: ClassVar[Callable[..., Any]]  # what `register` returned
    compute: ClassVar[Callable[..., Any]]  # on plain tensors
    compute_untracked: ClassVar[Callable[..., Any]]  # the same, less the results that only derivatives need
    shapes: ClassVar[Callable[..., Shapes]]  # of the results; checks the operands
    keep: ClassVar[Callable[..., Sequence[Tensor | None]]]  # from the operands and the results
    pull_back: ClassVar[Callable[..., Sequence[Tensor | None]]]
    push_forward: ClassVar[Callable[..., Tensor]]

    @classmethod
    def fake(cls, *arguments: Any) -> Any:
        results = tuple(arguments[0].new_empty(shape, dtype=dtype) for shape, dtype in cls.shapes(*arguments))
        return results if len(results) > 1 else results[0]

    @staticmethod
    def as_declared(results: Any) -> Any:
        """`compute`'s results with the strides of `fake`, which only callers of the operator itself rely on."""
        return results

    @classmethod
    def setup_context(cls, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        operands, results = inputs[: cls.operands], output if isinstance(output, tuple) else (output,)
        ctx.options, ctx.result_count = inputs[cls.operands :], len(results)
        ctx.shapes = [None if operand is None else operand.shape for operand in operands]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*results[1:])
        kept = cls.keep(*operands, *results)
        ctx.save_for_backward(*kept)
        ctx.save_for_forward(*kept)

    @classmethod
    def backward(cls, ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        """`pull_back` is told the shape of each operand that needs a gradient."""
        if gradients[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        wanted = [shape if needed else None for shape, needed in zip(ctx.shapes, ctx.needs_input_grad, strict=False)]
        return *cls.pull_back(*ctx.saved_tensors, *ctx.options, gradients[0], *wanted), *[None] * len(ctx.options)

    @classmethod
    def jvp(cls, ctx: Any, *tangents: Tensor | None) -> Any:
        with forward_mode(True):  # torch turns it off here, which an outer jvp would not notice
            kept = [
                None if each is None else forward_ad.unpack_dual(each, level=0).primal for each in ctx.saved_tensors
            ]
            tangent = cls.push_forward(*kept, *ctx.options, *tangents[: cls.operands])
        return tangent if ctx.result_count == 1 else (tangent, *[None] * (ctx.result_count - 1))

    @classmethod
    def vmap(cls, info: Any, in_dims: tuple[int | None, ...], *arguments: Any) -> tuple[Any, Any]:
        """The mapped dimension becomes the first of the batch. Later results have the first operand's batch."""
        pairs = list(zip(arguments[: cls.operands], in_dims, strict=False))
        rank = max(tensor.dim() - (dim is not None) for tensor, dim in pairs if tensor is not None)
        operands = [
            tensor if dim is None else tensor.movedim(dim, 0)[(slice(None), *[None] * (rank + 1 - tensor.dim()))]
            for tensor, dim in pairs
        ]
        results = cls.operator(*operands, *arguments[cls.operands :])
        if not isinstance(results, tuple):
            return results, 0
        if in_dims[0] is None:
            return results, (0, *[None] * (len(results) - 1))
        padding = rank + 1 - arguments[0].dim()
        later = [each.flatten(0, padding) for each in results[1:]]
        return (results[0], *later), (0,) * len(results)


def register(operation: type[Operation]) -> Callable[..., Any]:
    """Returns the function to call."""
    tags = [torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout]
    name = LIBRARY.define(operation.schema, tags=tags + [torch.Tag.cudagraph_unsafe] * operation.synchronises)
    operator = operation.operator = getattr(torch.ops.gluon_cholesky, name).default
    compute, as_declared, count = operation.compute, operation.as_declared, operation.operands
    compute_untracked = getattr(operation, "compute_untracked", compute)

    # What `Function.apply` adds is for `torch.func`, and takes as long as a launch.
    apply_at_once = super(torch.autograd.Function, operation).apply  # type: ignore[misc]

    def call(*arguments: Any) -> Any:
        tracked = False
        for tensor in arguments[:count]:
            if tensor is not None:
                if not is_plain(tensor):
                    return operator(*arguments)
                tracked = tracked or is_tracked(tensor)
        return apply_at_once(*arguments) if tracked else compute_untracked(*arguments)

    def forward(*arguments: Any) -> Any:
        if all(tensor is None or is_plain(tensor) for tensor in arguments[:count]):
            return compute(*arguments)
        with below_autograd():
            return operator(*arguments)

    def with_autograd(*arguments: Any) -> Any:
        tracked = any(each is not None and (is_tracked(each) or has_tangent(each)) for each in arguments[:count])
        return as_declared(operation.apply(*arguments) if tracked else forward(*arguments))

    def under_transform(*arguments: Any) -> Any:
        operation.shapes(*arguments)  # below `vmap` a batch of vectors would pass for a matrix
        return operation.apply(*arguments)

    operation.forward = staticmethod(forward)  # type: ignore[method-assign]
    operation.call = staticmethod(call)
    LIBRARY.impl(name, lambda *arguments: as_declared(compute(*arguments)), "CompositeExplicitAutograd")
    LIBRARY.impl(name, with_autograd, "Autograd")
    # `torch.func` handles a Function only from outside its own layers, which begin at this key.
    LIBRARY.impl(name, under_transform, "FuncTorchDynamicLayerFrontMode")
    torch.library.register_fake(operator, operation.fake, lib=LIBRARY)
    return call
