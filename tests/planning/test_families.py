"""A plan that comes from a family is the one that the planner would have made, and costs no planning."""

import gc
import itertools
import math
import operator
import random
import sys
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton

import dispatch
from dispatch.call import OPS, Call
from dispatch.ops.factor import FACTOR
from dispatch.planning import execution, selection
from dispatch.planning.traced import Trace
from dispatch.runtime import compiler, runners
from dispatch.runtime.program import View, is_descriptor
from dispatch.tiers.configs import Setup
from tests.support import DEVICE, H100, assert_factor, assert_solution, assuming, normal, running, spd

META = torch.device("meta")


@cache
def compilable(kernel):
    """Triton's interpreter does not say which parameters are specialised."""
    return kernel if isinstance(kernel, triton.JITFunction) else triton.JITFunction(kernel.fn, **kernel.kwargs)


@pytest.fixture
def started(monkeypatch):
    """What reaches the launcher on an H100: each kernel's variant and arguments. Meta tensors begin at address 0."""
    seen = []

    def load(launches, *_):
        def run(*arguments):
            seen.append([(each.base, each.shape) if is_descriptor(each) else each for each in arguments])

        vars(run).update(global_scratch_size=1)
        variants = (compiler.variant_of((compilable(kernel), *rest)) for kernel, *rest in launches)
        return [SimpleNamespace(run=run, function=each, packed_metadata=(1, 1, 0)) for each in variants]

    def allocate(shape, strides, dtype):
        seen.append((shape, strides, dtype))
        return torch.empty_strided(shape, strides, dtype=dtype, device=META)

    monkeypatch.setattr(compiler, "load", load)
    monkeypatch.setattr(compiler, "hash_callees_first", lambda kernel: None)
    monkeypatch.setattr(runners, "gpu_getters", lambda: (lambda: None, lambda index: "stream"))
    monkeypatch.setattr(runners, "gpu_allocator", lambda: allocate)
    with assuming(Setup(H100)):
        yield seen


@pytest.fixture
def planner_runs(monkeypatch):
    monkeypatch.setattr(execution, "Trace", counted := mock.Mock(wraps=Trace))
    return counted


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=META)


LAYOUTS = [
    lambda *shape, dtype: empty(*shape, dtype=dtype),
    lambda *shape, dtype: empty(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT,
    lambda *shape, dtype: empty(*shape[:-1], shape[-1] + 4, dtype=dtype)[..., 4:],
    lambda *shape, dtype: empty(*shape[-2:], dtype=dtype).expand(shape),
    lambda *shape, dtype: empty(shape[1], shape[0], *shape[2:], dtype=dtype).transpose(0, 1),
]
# Besides those of each operation's own samples and everyday calls.
MORE_OPTIONS = {"product": [(1.0, "whole", False)], "solve_triangular": [(True, False, False)]}


def options_of(op):
    calls = [*(sample.call for sample in op.samples(torch.float32, META, H100)), *op.everyday(40, torch.float32, META)]
    return list(dict.fromkeys([*(call.options for call in calls), *MORE_OPTIONS.get(op.name, [])]))


def sizes_near(draw, most):
    """Most decisions change at or beside a round number."""
    size = 2 ** draw.uniform(0, math.log2(most))
    return max(1, round(size / (grain := draw.choice([1, 4, 16, 128]))) * grain + draw.choice([-1, 0, 0, 1]))


def draw_inputs(draw, op, options, dtype, layout, size):
    batch, n, columns = size
    matrix = layout(*batch, n, n, dtype=dtype)
    columns = {"cholesky_backward": n, "cholesky_solve_backward": columns % 8 + 1}.get(op.name, columns)
    shapes = [(), (n,), (columns, n) if op.columns_along(*options) == -2 else (n, columns)]  # by rank

    def operand(name, rank):
        if name == "sizes":
            return draw.choice([None, empty(*batch, dtype=torch.int64), empty(*batch, dtype=torch.int32)])
        return empty(*batch, *shapes[rank], dtype=dtype)

    return matrix, *map(operand, op.operands[1:], op.ranks[1:])


def launched(plan, inputs, started):
    started.clear()
    results = plan.run(inputs)
    return plan.record, list(started), [(result.shape, result.stride()) for result in results]


@pytest.mark.parametrize("tier, largest", [("gluon", 20000), ("triton", 200)])
@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_a_family_launches_what_the_planner_would(op, tier, largest, started, planner_runs):
    """Short walks in steps of one, which cross the edges of families, from random places."""
    draw, calls = random.Random(op.name), 0
    for _ in range(12):
        options, layout = draw.choice(options_of(op)), draw.choice(LAYOUTS)
        dtypes = [torch.float32, torch.float64, *[torch.complex64] * op.takes_complex]
        dtype = torch.float32 if op.labels(*options)[1] != "full" else draw.choice(dtypes)
        n = sizes_near(draw, largest) + 36 * (op.name == "pivoted_cholesky" and options[0] is not None)  # its max_rank
        size = [draw.choice([1, 2]), sizes_near(draw, max(2, min(10**5, 2**27 // n**2))), n, sizes_near(draw, 3000)]
        for _ in range(10):
            axis = draw.randrange(1, 4)
            size[axis] = max(1, size[axis] + draw.choice([-2, -1, 1, 2, 16]))
            inputs = draw_inputs(draw, op, options, dtype, layout, (size[:2], *size[2:]))
            views = (None if t is None else View(tuple(t.shape), t.stride(), t.dtype, META) for t in inputs)
            afresh = selection.select(Call(op, tuple(views), options, tier))
            cached = execution.plan(op, inputs, (*options, tier))
            assert cached.record.tier == tier
            assert launched(cached, inputs, started) == launched(afresh, inputs, started)
            calls += 1
    assert planner_runs.call_count < calls, "no plan came from an earlier call's family"


@pytest.mark.parametrize("name, most", [("cholesky", 8), ("cholesky_solve", 12), ("cholesky_backward", 24)])
@pytest.mark.parametrize("growing", ["batch", "n"])
def test_a_job_that_grows_is_planned_a_few_times(name, most, growing, started, planner_runs):
    op, options = OPS[name], (*options_of(OPS[name])[0], None)
    for size in range(200, 680):
        batch, n = (size * 7, 8) if growing == "batch" else (1, size)
        A = empty(batch, n, n, dtype=torch.float64)
        inputs = {"cholesky": None, "cholesky_solve": A.new_empty(batch, n, 1), "cholesky_backward": A}
        assert execution.plan(op, (A, inputs[name]), options).record.shape == A.shape
    assert 0 < planner_runs.call_count <= most


def test_memory_stays_flat_over_many_shapes(started):
    def plan(batches):
        for batch in batches:
            A = (batch, 8, 8), (64, 8, 1), torch.float32, META, 0, False
            execution.plan_for(FACTOR, ("cholesky", False, "full", None), None, A, None)
        gc.collect()
        return sys.getallocatedblocks()

    full = plan(range(100_000, 105_000))
    assert plan(range(105_000, 155_000)) - full < 500


def test_the_families_of_one_kind_are_bounded(monkeypatch, planner_runs):
    """`int` gives each batch a family of its own."""
    monkeypatch.setattr(execution, "MOST_FAMILIES", 3)
    monkeypatch.setattr(execution, "MOST_PLANS", 0)
    batch_of = execution.cached(lambda call: int(call.matrix.shape[0]))
    batches = [1, 2, 3, 1, 4, 1, 2]
    assert [batch_of(FACTOR, (None,), None, execution.describe(empty(each, 2, 2))) for each in batches] == batches
    assert planner_runs.call_count == 5


@pytest.mark.parametrize("tier", ["gluon", "triton", "torch"])
def test_results_and_records_are_right_across_a_family(tier, planner_runs):
    with running(tier) as records:
        for batch, n in (2, 9), (3, 10), (5, 11):
            A, B = spd("wishart", batch, n), normal(batch, n, 3)
            assert_factor(A, L := dispatch.cholesky(A))
            assert_solution(A, dispatch.cholesky_solve(B, L), B, torch.linalg.solve(A, B))
            assert [record.shape for record in records[-2:]] == [A.shape] * 2
            assert (records[-1].details, records[-1].device) == ({"columns": 3}, DEVICE)
    assert planner_runs.call_count < len(records)


def test_bad_arguments_are_refused_after_good_ones_of_their_kind():
    dispatch.cholesky_solve(torch.ones(2, 3, 1), torch.eye(3).repeat(2, 1, 1))
    with pytest.raises(RuntimeError, match=r"L of shape \(2, 3, 3\) and B of shape \(2, 4, 1\). B must have 3 rows"):
        dispatch.cholesky_solve(torch.ones(2, 4, 1), torch.eye(3).repeat(2, 1, 1))
    with pytest.raises(RuntimeError, match="do not broadcast"):
        dispatch.cholesky_solve(torch.ones(3, 3, 1), torch.eye(3).repeat(2, 1, 1))


ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max]


@pytest.mark.parametrize("function", ARITHMETIC)
def test_traced_arithmetic_is_that_of_integers(function):
    def results(x, y):
        return [function(left, right) for left in (x, 0, 1, 5) for right in (y, 1, 5)] + [x * 0, x - 0, -x, x**2]

    for first in itertools.product(range(1, 7), repeat=2):
        trace = Trace(first)
        family = trace.function(results(*trace.inputs))
        assert list(family(*first)) == results(*first)
        for other in itertools.product(range(1, 7), repeat=2):
            assert (found := family(*other)) is NotImplemented or list(found) == results(*other)


def test_a_size_that_python_reads_narrows_the_family():
    trace = Trace([3, 4])
    count, other = trace.inputs
    family = trace.function(partial(operator.add, sum(range(count)), other))
    assert (family(3, 9)(), family(2, 9)) == (12, NotImplemented)


def test_sizes_are_found_in_keywords_and_slices_and_guarded_in_text():
    trace = Trace([3, 4])
    first, second = trace.inputs
    family = trace.function((partial(dict, [("a", first)], b=True), partial(dict, c=slice(1, first)), f"{second}"))
    positional, keyword, text = family(7, 4)
    assert (positional(), keyword(), text) == ({"a": 7, "b": True}, {"c": slice(1, 7)}, "4")
    assert family(7, 5) is NotImplemented


def test_a_size_is_never_compared_with_a_float():
    with pytest.raises(TypeError, match="integers"):
        Trace([3]).inputs[0] == 3.0  # noqa: B015


def test_a_size_hidden_in_a_closure_is_an_error():
    trace = Trace([3])
    family = trace.function(lambda: trace.inputs[0] + 1)
    with pytest.raises(RuntimeError, match="closure"):
        family(4)()
