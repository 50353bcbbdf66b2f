"""`Op`, which is what the planner knows of an operation, `Call`, one use of it without the data, and its `Plan`.

The other types that an `Op`'s methods take and return can be imported from here too.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from dispatch.records import Record
from dispatch.runtime.capabilities import Capabilities
from dispatch.runtime.program import Inputs, Launch, Place, Results, Runner, View  # noqa: F401
from dispatch.tiers import Tier
from dispatch.tiers.configs import Setup

if TYPE_CHECKING:
    from dispatch.tiers.portable import Portable as Primitives
else:
    Primitives = Any  # its module imports Triton

Shapes = Sequence[tuple[Sequence[int], torch.dtype]]
Sizes = torch.Tensor | None  # `sizes=`: member b is its leading `sizes[b]` rows and columns

OPS: dict[str, "Op"] = {}  # by `name`. The probe, `--warm` and the tests go through these


class Op:
    """Each subclass has one instance. Its arguments are `operands`, the last of which may be None, and then options."""

    name: str  # in records and errors
    operands: tuple[str, ...]  # "A" is positive definite, "L" and "T" are triangular
    ranks: Sequence[int] = (2,) * 8  # how many dimensions of each operand, and then result, are not the batch's

    shapes: Callable[..., Shapes]  # of the results, from the arguments, which it checks
    on_torch: Callable[..., Any]  # the results, from the arguments. It is the torch tier, and the probe's reference
    # From a tier's primitives, the operands and the results, each with one batch dimension, and the options.
    launches: Callable[..., Iterable[Launch]]
    plan: Callable[[Record, "Call", Setup], "Plan"]  # optional: in place of `plans.direct_plan`

    torch_kernel = "linalg.solve_triangular"  # what a record calls `on_torch`
    cpu_kernel = ""  # and on a CPU, if that differs
    takes_complex = False  # whether its `launches` serve complex operands too
    factors = False  # whether it factors its first operand
    substitutes = False  # whether its work is triangular solves, which the portable tier may leave to torch
    multiplies = False  # whether it is one matrix product
    joins_columns = False  # whether members that share a matrix may be run as one, with all their right-hand sides
    skips_repeats = False  # whether a matrix that `expand` repeats is worth working on only once

    def __init__(self) -> None:
        OPS.setdefault(self.name, self)  # a subclass that keeps the name has the same plans

    def __reduce__(self) -> tuple[Any, ...]:
        """For the processes that compile. Unpickling the class imports its module, which makes the instance."""
        return instance_of, (type(self),)

    def labels(self, *options: Any) -> tuple[str, str]:
        """The record's `op` and `precision`."""
        return self.name, "full"

    def columns_along(self, *options: Any) -> int | None:
        """The dimension of the second operand that counts right-hand sides, if there are any."""
        return -1 if len(self.operands) > 1 and self.ranks[1] == 2 else None

    def samples(self, dtype: torch.dtype, where: torch.device, device: Capabilities) -> Iterable["Sample"]:
        """Small calls that force each of its kernels, for the probe and the sanitizer."""
        return ()

    def known(self, inputs: Inputs) -> Inputs:
        """What the probe runs a sample on, given its usual inputs in float64."""
        return inputs

    def everyday(self, n: int, dtype: torch.dtype, where: torch.device) -> Iterable["Call"]:
        """The calls of this order for which `--warm` compiles."""
        return ()

    def plain(
        self, batch: int, n: int, columns: int | None, dtype: torch.dtype, where: torch.device, *options: Any,
        ragged: bool = False,
    ) -> "Call":  # fmt: skip
        """A call on contiguous operands, for whatever plans without a tensor."""

        def operand(name: str, rank: int) -> View | None:
            if name == "sizes":
                return View.empty([batch], torch.int64, where) if ragged else None
            width = n if name == self.operands[0] else columns or 0
            return View.empty((batch, n, width)[: 1 + rank], dtype, where)

        return Call(self, tuple(map(operand, self.operands, self.ranks)), options)


def instance_of(kind: type[Op]) -> Op:
    return OPS[kind.name]


class Call(NamedTuple):
    op: Op
    inputs: tuple[Any, ...]  # a `View` for each operand, or None
    options: tuple[Any, ...]
    tier: Tier = None
    out: View | None = None  # where the first result goes; None for a new, contiguous tensor

    @property
    def matrix(self) -> View:
        return self.inputs[0]

    @property
    def n(self) -> int:
        return self.matrix.shape[-1]

    @property
    def columns(self) -> int | None:
        """How many right-hand sides each member has."""
        axis = self.op.columns_along(*self.options)
        return None if axis is None else self.inputs[1].shape[axis]

    def results(self) -> list[View]:
        """Raises if the arguments do not fit together."""
        new = [View.empty(*each, self.matrix.device) for each in self.op.shapes(*self.inputs, *self.options)]
        return new if self.out is None else [self.out, *new[1:]]

    def batch(self) -> tuple[int, ...]:
        """The first result's, to which all the others broadcast."""
        shape = self.results()[0].shape
        return shape[: len(shape) - self.op.ranks[len(self.inputs)]]

    def by_columns(self) -> "Call":
        """With a new result that is column-major, as torch's are."""
        transposed = self.results()[0].mT
        return self._replace(out=transposed.new_empty(transposed.shape).mT)

    def installed(self) -> "Call":
        """As it comes under `install()`, after a factorization there."""
        return self._replace(inputs=(self.matrix.mT, *self.inputs[1:])).by_columns()


class Sample(NamedTuple):
    tier: str
    call: Call
    configs: tuple[Any, ...] = ()  # see `Setup`


class Plan(NamedTuple):
    record: Record
    run: Runner

    def wrapped_in(self, step: Runner, *arguments: Any) -> "Plan":
        """`step` takes the arguments, this plan's runner, and then what a runner takes."""
        return Plan(self.record, partial(step, *arguments, self.run))
