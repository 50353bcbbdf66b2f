"""Describe the library's public surface as plain data.

`make.py` saves what these functions say about a release, and the tests ask them the same about today's code.
"""

import argparse
import contextlib
import dataclasses
import inspect
import io
import json
from pathlib import Path
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode

import dispatch
from dispatch.cli import command_line
from dispatch.runtime import capabilities
from dispatch.tiers.configs import Setup
from tests.support import assuming, python
from tools import accuracy, bench, family, first_calls, likelihood, new_shapes, orders, steps, tune, whole_jobs

RELEASED = Path(__file__).parent
RELEASES = sorted(
    (folder.name for folder in RELEASED.glob("*.*.*/")), key=lambda name: [int(part) for part in name.split(".")]
)

COMMANDS = {"python -m dispatch": command_line.main, "tools/bench.py": bench.main, "tools/tune.py": tune.main}

# The whole probe takes minutes, and one kernel has all the keys.
PROBE_OF_ONE_KERNEL = """
from dispatch.cli import command_line, probe
every = probe.one_of_each
probe.one_of_each = lambda *place: [next(each for each in every(*place) if each.call.op.name == "cholesky")]
raise SystemExit(command_line.main(["--arch", "sm_90", "--json"]))
"""


def saved(release, name):
    """One of a release's JSON files. It has none if it had nothing to add to those of earlier releases."""
    path = RELEASED / release / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def few_rows(results):
    """Of the square results, which would take most of the space, only the last row and every twelfth before it."""
    square = {name: each for name, each in results.items() if each.dim() > 1 and each.shape[-2] == each.shape[-1] > 12}
    return results | {name: each[..., (each.shape[-1] - 1) % 12 :: 12, :] for name, each in square.items()}


def parameters_of(function):
    """Each one's name, kind and default."""
    return [
        [each.name, each.kind.name, "required" if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def builtin_bases(name):
    """What an `except` or an `isinstance` may take a public class or constant for."""
    value = getattr(dispatch, name)
    bases = inspect.getmro(value if inspect.isclass(value) else type(value))
    return [base.__name__ for base in bases if base.__module__ == "builtins"]


def results():
    """Of each function that returns a named tuple."""
    A = torch.tensor([[4.0, 2.0], [2.0, 10.0]])
    return {
        "cholesky_ex": dispatch.cholesky_ex(A),
        "solve_ex": dispatch.solve_ex(A, A),
        "logdet_ex": dispatch.logdet_ex(A),
        "gaussian_log_prob_ex": dispatch.gaussian_log_prob_ex(A, A[0]),
        "pivoted_cholesky": dispatch.pivoted_cholesky(A),
        "cholesky_update_ex": dispatch.cholesky_update_ex(A, A),
    }


def fields():
    dispatch.cholesky_ex(torch.eye(1))
    record = dispatch.last_record()
    tuples = results() | {"kernel": record.kernels[0], "refusal": record.refusals[0]}
    named = {name: list(each._fields) for name, each in tuples.items()}
    return named | {"Record": [field.name for field in dataclasses.fields(record)]}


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


def suite_report(suite, module, **smaller):
    """With `smaller` in place of what gives the suite its sizes in that module, so that a GPU is quick too."""
    with mock.patch.multiple(module, **smaller), torch.random.fork_rng():
        return json.loads(bench.as_json(bench.report_for(["--suite", suite])))


def report_of_cases(suite, *cases):
    return suite_report(suite, bench, chosen_cases=lambda *_: cases)


def jobs_report():
    """The only job with a peer needs GPyTorch, so here another is its own peer."""
    jobs = {job.name: job for job in whole_jobs.whole_jobs(small=True)}
    job = jobs["cholesky_qr"]
    return report_of_cases("jobs", job._replace(peer=("itself", job.build)), jobs["changing_batch"])


REPORTS = {
    "probe": probe_report,
    "bench": bench_report,
    "bench of steps": steps_report,
    "bench of jobs": jobs_report,
    "bench of new-shapes": lambda: report_of_cases("new-shapes", new_shapes.changing_jobs(small=True)[0]),
    "bench of likelihood": lambda: report_of_cases("likelihood", likelihood.Likelihood(5, 12)),
    "bench of pivoted": lambda: report_of_cases("pivoted", family.Pivoted(2, 12, 12)),
    "bench of updates": lambda: report_of_cases("updates", family.Update(2, 12, 3)),
    "bench of orders": lambda: suite_report("orders", bench, ORDERS=[9], SMALL_ORDERS=[9]),
    "bench of replayed": lambda: suite_report("replayed", orders, REPLAYS={"float32": [(3, 8)]}),
    "bench of accuracy": lambda: suite_report("accuracy", accuracy, ACCURACY_SHAPES=accuracy.SMALL_ACCURACY_SHAPES),
    "bench of first-calls": lambda: suite_report("first-calls", first_calls, FIRST_CALLS=first_calls.SMALL_FIRST_CALLS),
}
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


@contextlib.contextmanager
def tracing_for(arch):
    device = capabilities.describe("cpu") if arch == "cpu" else capabilities.of_arch(arch)
    with assuming(Setup(device)), FakeTensorMode():
        yield


def orders_with_a_factor(arch):
    """For each kind of call, the `ORDERS` at which a tracer sees the factor as the operator's third result."""
    # The members of A, those of B, and B's columns. `refined_solve` looks at the columns that each matrix serves.
    systems = [(2, 2, 0), (2, 2, 1), (2, 2, 2), (1, 2, 1), (2, 2, 4), (2, 2, 5), (2, 2, 8), (2, 2, 9), (0, 0, 1)]
    calls = [("logdet", 2, 0, 0), ("solve", 2, 2, 1), *(("refined_solve", *system) for system in systems)]
    with tracing_for(arch):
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


def kept_shapes(arch):
    """What the other operators return after `info` for the backward pass, as a tracer sees it at a few orders."""
    with tracing_for(arch):
        found = {f"{dtype} {n}": kept_at(dtype, n) for dtype in (torch.float32, torch.float64) for n in (64, 65, 16384)}
    return {name: {case: kept[name] for case, kept in found.items()} for name in next(iter(found.values()))}


def kept_at(dtype, n):
    A, B = torch.empty(2, n, n, dtype=dtype), torch.empty(2, n, 1, dtype=dtype)
    x, sizes, operators = B[..., 0], torch.empty(2, dtype=torch.int64), torch.ops.gluon_cholesky

    def gaussian(A, sizes, inverts):
        return operators.gaussian_log_prob(A, x, sizes, "gaussian_log_prob", inverts, False, None)

    calls = {
        "logdet_ex": operators.logdet_ex(A, None),
        "ragged_logdet": operators.ragged_logdet(A, sizes, "logdet", None),
        "ragged_solve": operators.ragged_solve(A, B, sizes, "solve", "fast", None),
        "gaussian_log_prob": gaussian(A, None, False),
        "gaussian_log_prob that inverts": gaussian(A, None, True),
        "gaussian_log_prob that inverts, with sizes": gaussian(A, sizes, True),
        "gaussian_log_prob that inverts, of a shared A": gaussian(A[0], None, True),
    }
    return {name: [list(kept.shape) for kept in results[2:]] for name, results in calls.items()}
