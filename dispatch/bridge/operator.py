"""Make an `Op` known to torch, and give each call the shortest way that is still right.

    plain tensors, nothing tracked      `compute`
    plain tensors, with gradients       an `autograd.Function`
    anything else                       torch.ops.gluon_cholesky, which tracers record and subclasses intercept

Each step down adds more host time than a small call takes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from dispatch import records
from dispatch.bridge.sharded import is_sharded, operands_of, shardwise
from dispatch.bridge.tensors import any_tracked, are_final, are_plain, deliver, has_tangent, takes_result
from dispatch.call import Inputs, Op
from dispatch.planning.checks import check_out, check_sizes, check_tensor, check_untracked
from dispatch.planning.execution import plan, run
from dispatch.runtime.internals import below_autograd, forward_mode, increment_version

LIBRARY = torch.library.Library("gluon_cholesky", "DEF")

Shape = Sequence[int] | None  # of an operand, if it needs a gradient
Tangent = Tensor | None  # of an operand, if it has one


class Operator(Op):
    """An `Op` with derivatives, of its first result alone. Its schema lists the operands, the options and the tier.

    `pull_back` gets that result's gradient, and `push_forward` the operands' tangents, after what `keep` returned,
    the options and the tier. They return the operands' gradients and the result's tangent.

    A last operand of rank 0 is the sizes of a ragged batch. It is None, or has exactly the first operand's batch shape.
    """

    schema: str  # saved graphs name it, so it never changes
    synchronises = False  # if so, a compiler has to keep it out of CUDA graphs
    results_share_batch = False  # if not, those after the first have only the first operand's batch
    keep: Callable[..., Sequence[Tensor | None]]  # from the operands and the results
    pull_back: Callable[..., Sequence[Tensor | None]]
    push_forward: Callable[..., Tensor]

    def __init__(self) -> None:
        super().__init__()
        tags = [torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout]
        name = LIBRARY.define(self.schema, tags=tags + [torch.Tag.cudagraph_unsafe] * self.synchronises)
        self.operator, self.count = getattr(torch.ops.gluon_cholesky, name).default, len(self.operands)
        self.takes_sizes = self.ranks[self.count - 1] == 0
        self.function = self.as_function(forward=self.forward, setup_context=self.setup_context, vmap=self.vmap)
        # Plain tensors need nothing that is there for `torch.func`. `Function.apply` alone takes as long as a launch.
        at_once = self.as_function(forward=self.forward_at_once)
        self.apply_at_once = super(torch.autograd.Function, at_once).apply  # type: ignore[misc]

        LIBRARY.impl(name, self.kernel, "CompositeExplicitAutograd")
        LIBRARY.impl(name, self.with_autograd, "Autograd")
        # `torch.func` handles a Function only from outside its own layers, which begin at this key.
        LIBRARY.impl(name, self.under_transform, "FuncTorchDynamicLayerFrontMode")
        torch.library.register_fake(self.operator, self.fake, lib=LIBRARY)

    def as_function(self, **hooks: Callable[..., Any]) -> Any:
        hooks |= dict(backward=self.backward, jvp=self.jvp)
        return type(
            type(self).__name__, (torch.autograd.Function,), {name: staticmethod(hooks[name]) for name in hooks}
        )

    def for_user(self, inputs: Inputs, options: tuple[Any, ...], out: Tensor | None = None) -> Any:
        """The body of a public function. Handles what only a user brings: a wrong type, a DTensor, `out`."""
        if self.takes_sizes:
            return self.for_user_with_sizes(inputs, options)
        name = self.name
        for operand, tensor in zip(self.operands, inputs):  # noqa: B905, as a keyword would slow every call
            check_tensor(name, operand, tensor)
        if out is None and type(inputs[0]) is type(inputs[-1]) is Tensor:
            return self.shortest_way(inputs, options)
        if out is not None:
            check_out(name, "out", out, *self.shapes(*inputs, *options)[0], inputs[0].device)
            check_untracked(name, *inputs, out)
            if are_plain(*inputs, out) and out.numel() and takes_result(inputs, out):
                record, replay = plan(self, inputs, options, out)
                replay(inputs, out)
                increment_version((out,))  # autograd cannot see a kernel's writes
                records.write(record)
                return out
            return deliver(self.for_user(inputs, options), out)
        if is_sharded(inputs[0]) or is_sharded(inputs[-1]):
            return self.on_shards(inputs, options)
        return self.shortest_way(inputs, options)

    def for_user_with_sizes(self, inputs: Inputs, options: tuple[Any, ...]) -> Any:
        """`for_user` of an operator that `takes_sizes`, and no `out`. The sizes go on as int64."""
        (name, _), (*tensors, sizes) = self.labels(*options), inputs
        for operand, tensor in zip(self.operands, tensors):  # noqa: B905
            check_tensor(name, operand, tensor)
        if sizes is None and type(tensors[0]) is type(tensors[-1]) is Tensor:
            return self.shortest_way(inputs, options)
        if sizes is not None:
            check_tensor(name, self.operands[-1], sizes)
            check_sizes(name, sizes, tensors[0])
            # The caller may refill them before the backward pass.
            inputs = *tensors, sizes.to(torch.int64, copy=not are_final(*inputs))
        return self.on_shards(inputs, options) if any(map(is_sharded, inputs)) else self.shortest_way(inputs, options)

    def on_shards(self, inputs: Inputs, options: tuple[Any, ...]) -> Any:
        self.shapes(*inputs, *options)
        (name, _), absent = self.labels(*options), [None] * (inputs[-1] is None)
        operands = operands_of(self, inputs)
        return shardwise(name, lambda *shards: self(*shards, *absent, *options), operands, self.results_share_batch)

    def __call__(self, *arguments: Any) -> Any:
        return self.shortest_way(arguments[: self.count], arguments[self.count :])

    def shortest_way(self, inputs: Inputs, options: tuple[Any, ...]) -> Any:
        if not are_plain(*inputs):
            return self.operator(*inputs, *options)
        if not any_tracked(*inputs):
            return self.compute(inputs, options, False)
        later: list[Tensor] = []
        first = self.apply_at_once(*inputs, options, later)
        return (first, *later) if later else first

    def compute(self, inputs: Inputs, options: tuple[Any, ...], tracked: bool = True) -> Any:
        """On plain tensors. Unless they are `tracked`, it may leave out results that only derivatives need."""
        results = run(self, inputs, options)
        return results if len(results) > 1 else results[0]

    def as_declared(self, results: Any) -> Any:
        """Compiled code asserts the strides of `fake`, and Inductor's disk cache keeps it across our releases."""
        return (*results[:-1], results[-1].contiguous()) if isinstance(results, tuple) else results

    def fake(self, *arguments: Any) -> Any:
        results = tuple(arguments[0].new_empty(shape, dtype=dtype) for shape, dtype in self.shapes(*arguments))
        return results if len(results) > 1 else results[0]

    def kernel(self, *arguments: Any) -> Any:
        return self.as_declared(self.compute(arguments[: self.count], arguments[self.count :]))

    def with_autograd(self, *arguments: Any) -> Any:
        inputs = arguments[: self.count]
        tracked = any_tracked(*inputs) or any(each is not None and has_tangent(each) for each in inputs)
        return self.as_declared(self.function.apply(*arguments) if tracked else self.forward(*arguments))

    def under_transform(self, *arguments: Any) -> Any:
        self.shapes(*arguments)  # below `vmap` a batch of vectors would pass for a matrix
        return self.as_declared(self.function.apply(*arguments))

    def forward(self, *arguments: Any) -> Any:
        if are_plain(*(inputs := arguments[: self.count])):
            return self.compute(inputs, arguments[self.count :])
        with below_autograd():
            return self.operator(*arguments)

    def forward_at_once(self, ctx: Any, *arguments: Any) -> Tensor:
        """After the operands come all the options, and a list. That gets the results that autograd need not wrap."""
        operands, options, later = arguments[:-2], arguments[-2], arguments[-1]
        if isinstance(first := self.compute(operands, options), tuple):
            first, *later[:] = first
        self.remember(ctx, operands, options, self.keep(*operands, first, *later), 1)
        return first

    def setup_context(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        operands, results = inputs[: self.count], output if isinstance(output, tuple) else (output,)
        ctx.mark_non_differentiable(*results[1:])
        self.remember(ctx, operands, inputs[self.count :], self.keep(*operands, *results), len(results))

    @staticmethod
    def remember(ctx: Any, operands: Inputs, options: Any, kept: Sequence[Tensor | None], outputs: int) -> None:
        """For `backward` and `jvp`. `pull_back` is told the shape of each operand that needs a gradient."""
        pairs = zip(operands, ctx.needs_input_grad)  # noqa: B905
        ctx.state = options, [operand.shape if needed else None for operand, needed in pairs], outputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*kept)
        ctx.save_for_forward(*kept)

    def backward(self, ctx: Any, gradient: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        (options, wanted, _outputs), nothing = ctx.state, (None,) * len(ctx.needs_input_grad)
        if gradient is None:
            return nothing
        return *self.pull_back(*ctx.saved_tensors, *options, gradient, *wanted), *nothing[self.count :]

    def jvp(self, ctx: Any, *tangents: Tensor | None) -> Any:
        options, _, outputs = ctx.state
        with forward_mode(True):  # torch turns it off here, which an outer jvp would not notice
            saved = ctx.saved_tensors
            kept = [None if each is None else forward_ad.unpack_dual(each, level=0).primal for each in saved]
            tangent = self.push_forward(*kept, *options, *tangents[: self.count])
        return tangent if outputs == 1 else (tangent, *[None] * (outputs - 1))

    def vmap(self, info: Any, in_dims: tuple[int | None, ...], *arguments: Any) -> tuple[Any, Any]:
        """The mapped dimension becomes the first of the batch."""
        inputs, dims = list(arguments[: self.count]), list(in_dims[: self.count])
        if self.takes_sizes and inputs[-1] is not None and (dims[0] is None) != (dims[-1] is None):
            unmapped = 0 if dims[0] is None else -1  # sizes do not broadcast
            inputs[unmapped], dims[unmapped] = inputs[unmapped].expand(info.batch_size, *inputs[unmapped].shape), 0
        depths = [  # how many batch dimensions each has, besides the mapped one
            0 if tensor is None else tensor.dim() - rank - (dim is not None)
            for tensor, rank, dim in zip(inputs, self.ranks, dims, strict=False)
        ]
        paddings = [max(depths) - depth for depth in depths]
        operands = [
            tensor if dim is None else tensor.movedim(dim, 0)[(slice(None), *[None] * padding)]
            for tensor, dim, padding in zip(inputs, dims, paddings, strict=True)
        ]
        results = self.operator(*operands, *arguments[self.count :])
        if not isinstance(results, tuple):
            return results, 0
        if self.results_share_batch:
            return results, (0,) * len(results)
        if dims[0] is None:
            return results, (0, *[None] * (len(results) - 1))
        return (results[0], *(each.flatten(0, paddings[0]) for each in results[1:])), (0,) * len(results)
