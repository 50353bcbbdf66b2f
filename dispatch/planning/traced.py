"""Integers that remember how they were computed, so that one run of the planner serves a family of shapes.

The planner is ordinary Python. Given `Traced` sizes, it leaves a trace of its arithmetic and of each comparison that
decided something. That is written out as a function, which for one of the small kernels amounts to:

    def family(batch, n, ...):
        if not n <= 8: return NotImplemented        # the planner would have gone another way
        programs = (batch + 127) // 128
        return Plan(record, partial(replay, ..., (programs, batch, n, ...)))

So a plan holds its sizes in tuples, dataclasses or the arguments of a `partial`, where `Trace.function` finds them,
and never in a closure. `int(size)`, `range(size)` and `str(size)` are safe, but narrow the family to that one value.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dispatch.records import FrozenMapping


def traced_operator(symbol: str, function: Callable[[int, int], Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Traced", other: Any) -> Any:
        if isinstance(other, float):
            raise TypeError(f"a traced size cannot take part in `{symbol} {other}`. Plan with integers.")
        if not isinstance(other, (int, Traced)):
            return NotImplemented
        return self.trace.apply(symbol, function, *((other, self) if reflected else (self, other)))

    return method


def both_ways(symbol: str, function: Callable[[int, int], int]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return traced_operator(symbol, function), traced_operator(symbol, function, reflected=True)


class Traced:
    """Not a subclass of `int`, whose value C code could read without leaving a trace. For that reason too, no hash."""

    def __init__(self, trace: "Trace", name: str, example: int) -> None:
        self.trace, self.name, self.example = trace, name, example

    __add__, __radd__ = both_ways("+", operator.add)
    __sub__, __rsub__ = both_ways("-", operator.sub)
    __mul__, __rmul__ = both_ways("*", operator.mul)
    __floordiv__, __rfloordiv__ = both_ways("//", operator.floordiv)
    __mod__, __rmod__ = both_ways("%", operator.mod)
    __pow__, __or__ = traced_operator("**", operator.pow), traced_operator("|", operator.or_)
    __rshift__ = traced_operator(">>", operator.rshift)
    __eq__, __ne__ = traced_operator("==", operator.eq), traced_operator("!=", operator.ne)
    __lt__, __le__ = traced_operator("<", operator.lt), traced_operator("<=", operator.le)
    __gt__, __ge__ = traced_operator(">", operator.gt), traced_operator(">=", operator.ge)

    def __neg__(self) -> Any:
        return 0 - self

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.trace.apply("==", operator.eq, self, self.example)
        return self.example

    def __format__(self, specification: str) -> str:
        return format(int(self), specification)

    def __repr__(self) -> str:
        return f"{self}"


def copy_with(original: Any, **fields: Any) -> Any:
    """`dataclasses.replace` in a fifth of the time, since it skips `__init__`."""
    copy = object.__new__(type(original))
    copy.__dict__.update(original.__dict__, **fields)
    return copy


class Trace:
    def __init__(self, examples: Sequence[int]) -> None:
        self.inputs: list[Any] = [Traced(self, f"x{index}", example) for index, example in enumerate(examples)]
        self.steps: dict[str, Traced | bool] = {}  # each expression and its result, in the order of their first use
        self.finished = False

    def apply(self, symbol: str, function: Callable[[int, int], Any], left: Any, right: Any) -> Any:
        if self.finished:
            raise RuntimeError("a plan kept a size where `Trace.function` does not look, such as in a closure")
        first, second = (each.name if isinstance(each, Traced) else str(int(each)) for each in (left, right))
        if (symbol, second) in (("+", "0"), ("-", "0"), ("*", "1"), ("//", "1")) or (first, symbol) == ("0", "*"):
            return left
        if first == second and symbol in ("==", "!=", "<", ">") or (symbol, second) == ("%", "1"):
            return function(1, 1)  # which holds for any size
        if (first, symbol) in (("0", "+"), ("1", "*")) or (symbol, second) == ("*", "0"):
            return right
        if (expression := f"{first} {symbol} {second}") not in self.steps:
            result = function(getattr(left, "example", left), getattr(right, "example", right))
            self.steps[expression] = result if isinstance(result, bool) else Traced(self, f"t{len(self.steps)}", result)
        return self.steps[expression]

    def function(self, result: object) -> Callable[..., Any]:
        """From other inputs to the `result` that they would have given, or `NotImplemented` if it cannot tell."""
        lines = [
            f"{step.name} = {expression}"
            if isinstance(step, Traced)
            else f"if {'not ' * step}{expression}: return NotImplemented"
            for expression, step in self.steps.items()
        ]
        constants: dict[str, Any] = dict(partial=partial, copy_with=copy_with)
        names: dict[int, str | None] = {}  # by `id`, so that an object which the result shares stays shared

        def name_of(value: Any) -> str:
            if (name := rebuilt(value)) is None:
                constants[name := f"c{id(value)}"] = value
            return name

        def rebuilt(value: Any) -> str | None:
            """Adds the line that makes it again. None if it holds nothing traced."""
            if id(value) not in names:
                names[id(value)] = None
                if (source := source_of(value)) is not None:
                    names[id(value)] = f"r{len(lines)}"
                    lines.append(f"r{len(lines)} = {source}")
            return value.name if isinstance(value, Traced) else names[id(value)]

        def source_of(value: Any) -> str | None:
            if isinstance(value, partial) and (rebuilt(value.args) or rebuilt(value.keywords)):
                arguments = f"*{name_of(value.args)}" + f", **{name_of(value.keywords)}" * bool(value.keywords)
                return f"partial({name_of(value.func)}, {arguments})"
            if isinstance(value, slice) and (rebuilt(value.start) or rebuilt(value.stop)):
                return f"slice({name_of(value.start)}, {name_of(value.stop)}, {name_of(value.step)})"
            if isinstance(value, (tuple, list)) and any(map(rebuilt, value)):
                items = "".join(f"{name_of(item)}, " for item in value)
                return f"{name_of(type(value))}({items})" if hasattr(value, "_fields") else f"({items})"
            if isinstance(value, dict) and any(map(rebuilt, value.values())):
                return "{" + ", ".join(f"{key!r}: {name_of(item)}" for key, item in value.items()) + "}"
            if dataclasses.is_dataclass(type(value)) or isinstance(value, FrozenMapping):
                changed = [f"{field}={name}" for field, item in vars(value).items() if (name := rebuilt(item))]
                constants[f"c{id(value)}"] = value
                return f"copy_with(c{id(value)}, {', '.join(changed)})" if changed else None
            return None

        lines.append(f"return {name_of(result)}")
        exec("\n ".join([f"def family({', '.join(each.name for each in self.inputs)}):", *lines]), constants)
        self.steps, self.finished = {}, True
        return constants.pop("family")
