"""Describe the library's public surface as plain data.

`make.py` saves what these functions say about a release, and the tests ask them the same about today's code.
"""

import argparse
import contextlib
import dataclasses
import inspect
import io
import json
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode

import dispatch
from dispatch.cli import command_line
from dispatch.runtime import capabilities
from dispatch.tiers.configs import Setup
from tests.support import assuming, python
from tools import bench, steps, tune

COMMANDS = {"python -m dispatch": command_line.main, "tools/bench.py": bench.main, "tools/tune.py": tune.main}

# The whole probe takes minutes, and one kernel has all the keys.
PROBE_OF_ONE_KERNEL = """
from dispatch.cli import command_line, probe
every = probe.one_of_each
probe.one_of_each = lambda *place: [next(each for each in every(*place) if each.call.op.name == "cholesky")]
raise SystemExit(command_line.main(["--arch", "sm_90", "--json"]))
"""


def parameters_of(function):
    """Each one's name, kind and default."""
    return [
        [each.name, each.kind.name, "required" if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def fields():
    factored = dispatch.cholesky_ex(torch.eye(1))
    record = dispatch.last_record()
    return {
        "cholesky_ex": list(factored._fields),
        "solve_ex": list(dispatch.solve_ex(torch.eye(1), torch.eye(1))._fields),
        "kernel": list(record.kernels[0]._fields),
        "refusal": list(record.refusals[0]._fields),
        "Record": [field.name for field in dataclasses.fields(record)],
    }


def schemas():
    return sorted(str(each) for each in torch._C._jit_get_all_schemas() if each.name.startswith("gluon_cholesky::"))


def flags_of(command):
    """Stops the command as soon as it has built its parser."""
    stop = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with stop as parse, contextlib.suppress(SystemExit):
        COMMANDS[command]([])
    return {
        flag: {
            "takes a value": action.nargs != 0,
            "repeats": isinstance(action, argparse._AppendAction),
            "required": action.required,
            "default": action.default,
            "choices": list(action.choices or ()),
        }
        for action in parse.call_args.args[0]._actions
        for flag in action.option_strings
    }


def probe_report():
    result = python("-c", PROBE_OF_ONE_KERNEL)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def bench_report():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert bench.main(["--shape", "3x28", "--json"]) == 0
    return json.loads(output.getvalue())


def steps_report():
    """The suites of steps are sized for a GPU, so this takes a small step of its own."""
    step = steps.Step(steps.single_solves(torch.float32)[0].function, 2, 12, 3)
    return json.loads(bench.as_json(bench.benchmark([step], "float32", None, "plain")))


REPORTS = {"probe": probe_report, "bench": bench_report, "bench of steps": steps_report}
JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


def keys_of(value, path=""):
    """Every path into a JSON value, such as ".rows[].us", with the type that it leads to, or None for null."""
    found = {path: JSON_TYPES.get(type(value))}
    if isinstance(value, dict):
        children = [(f"{path}.{key}", child) for key, child in value.items()]
    else:
        children = [(f"{path}[]", child) for child in value] if isinstance(value, list) else []
    for name, child in children:
        found |= {key: kind or found.get(key) for key, kind in keys_of(child, name).items()}
    return found


def fields_of(record):
    """A record's contents, as they would come back from JSON."""
    contents = {name: getattr(record, name) for name in ("op", "tier", "shape", "dtype", "device", "precision")}
    contents["kernels"] = [[kernel.name, kernel.tier] for kernel in record.kernels]
    contents["refusals"] = [[refusal.tier, refusal.reason] for refusal in record.refusals]
    contents |= {"config": dict(record.config), "details": dict(record.details)}
    return json.loads(json.dumps(contents, default=str))


# Both sides of each order at which a solve starts or stops returning its factor.
ORDERS = (1, 64, 65, 2047, 2048, 4095, 4096, 8191, 8192, 16383, 16384)
ARCHITECTURES = ("cpu", "sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942", "gfx1100")


def orders_with_a_factor(arch):
    """For each kind of call, the `ORDERS` at which a tracer sees the factor as the operator's third result."""
    device = capabilities.describe("cpu") if arch == "cpu" else capabilities.of_arch(arch)
    # The members of A, those of B, and B's columns. `refined_solve` looks at the columns that each matrix serves.
    systems = [(2, 2, 0), (2, 2, 1), (2, 2, 2), (1, 2, 1), (2, 2, 4), (2, 2, 5), (2, 2, 8), (2, 2, 9), (0, 0, 1)]
    calls = [("logdet", 2, 0, 0), ("solve", 2, 2, 1), *(("refined_solve", *system) for system in systems)]
    with assuming(Setup(device)), FakeTensorMode():
        return {
            f"{name} {dtype} {sizes}": [n for n in ORDERS if returns_factor(name, dtype, n, *sizes)]
            for name, *sizes in calls
            for dtype in (torch.float32, torch.float64, torch.complex64)
        }


def returns_factor(name, dtype, n, matrices, members, columns):
    A, B = torch.empty(matrices, n, n, dtype=dtype), torch.empty(members, n, columns, dtype=dtype)
    arguments = (A, None) if name == "logdet" else (A, B, "solve", None)
    _, info, L = getattr(torch.ops.gluon_cholesky, name)(*arguments)
    assert (info.shape, info.dtype, L.dtype) == ((matrices,), torch.int32, dtype)
    assert L.shape in (A.shape, (matrices, 0, 0))
    return L.shape == A.shape
