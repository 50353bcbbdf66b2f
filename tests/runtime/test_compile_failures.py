"""What a call does when Triton or the machine fails it. Triton's compiler and driver are replaced, and nothing runs."""

import contextlib
import errno
import gc
import subprocess
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
from triton.runtime.errors import PTXASError

import dispatch
from dispatch.planning import selection
from dispatch.runtime import attempts, compiler, runners, toolchain
from dispatch.runtime.attempts import Once, one_line
from dispatch.runtime.capabilities import Capabilities
from dispatch.tiers.configs import Setup
from tests.support import GPU, assuming, installed

H100 = Capabilities("cuda", "sm_90", triton=(3, 6))
LONG_ENOUGH = 120  # seconds after which a thread is taken to be stuck


def ptxas_error(summary, log):
    """As Triton words it."""
    return PTXASError(f"{summary}\n`ptxas` stderr:\n{log}\nRepro command: /bin/ptxas -v /tmp/tmp1.ptx -o /tmp/tmp1.o\n")


NO_C_COMPILER = RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")
DISK_FULL = OSError(errno.ENOSPC, "No space left on device", "/cache/tmp.pid_1")
PASSING = [
    DISK_FULL,
    MemoryError(),
    OSError(errno.EMFILE, "Too many open files"),
    ptxas_error("`ptxas` failed with error code -9", ""),
    ptxas_error("Internal Triton PTX codegen error", "ptxas fatal   : Memory allocation failure\n"),
]


@pytest.fixture
def machine(monkeypatch, fresh_caches):
    """CPU tensors are planned as if on an H100. A test sets what happens when a kernel compiles or loads."""
    machine = SimpleNamespace(compiled=[], now=0.0, on_compile=mock.Mock(), on_load=mock.Mock(), on_start=mock.Mock())

    def compile_source(source, target, options):
        machine.compiled.append(source.fn.__name__)
        machine.on_compile(source.fn.__name__)
        return mock.MagicMock(__getitem__=lambda *_: machine.on_load())

    def zeros(results, *_):
        return tuple(torch.zeros(view.shape, dtype=view.dtype) for view in results)

    def runner(program, where, device):
        compiler.load(program.launches, where, device)
        return partial(zeros, program.results)

    class Driver:
        active = property(lambda self: machine.on_start())

    monkeypatch.setattr(triton, "compile", compile_source)
    monkeypatch.setattr(triton.runtime, "driver", Driver())
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(runners, "native_runner", runner)
    monkeypatch.setattr(attempts, "monotonic", lambda: machine.now)
    monkeypatch.setattr(compiler, "_no_c_compiler", None)
    for module, name in ((compiler, "_compiled"), (compiler, "_loaded"), (toolchain, "_checked")):
        monkeypatch.setattr(module, name, Once())
    if triton.knobs.runtime.interpret:  # then a portable kernel is not a thing that can be compiled
        monkeypatch.setattr(compiler, "variant_of", as_if_compilable(compiler.variant_of))
    with assuming(Setup(H100)), warnings.catch_warnings(record=True) as machine.warnings:
        warnings.simplefilter("always")
        yield machine


def as_if_compilable(variant_of):
    jitted = {}

    def variant(launch):
        kernel, *rest = launch
        if not isinstance(kernel, triton.JITFunction):
            kernel = jitted.setdefault(kernel, triton.JITFunction(kernel.fn))
            kernel.hash = kernel.__name__
        return variant_of((kernel, *rest))

    return variant


def factor(n=8, batch=2, **options):
    dispatch.cholesky_ex(torch.eye(n).repeat(batch, 1, 1), **options)
    return dispatch.last_record()


def solve():
    dispatch.solve_ex(torch.eye(20), torch.ones(20, 1))
    return dispatch.last_record()


@pytest.mark.parametrize("stage", ["on_start", "on_compile", "on_load"])
@pytest.mark.parametrize("call", [factor, solve])
@pytest.mark.parametrize("error", PASSING, ids=one_line)
def test_a_failure_that_passes_costs_one_call_its_tier(machine, error, call, stage):
    failures = [error]

    def fail_once(*_):
        if failures:
            raise failures.pop()
        return mock.Mock()

    setattr(machine, stage, fail_once)
    first, second = call(), call()
    assert (first.tier, second.tier) == ("triton", "gluon")
    assert one_line(error) in first.refusals[0].reason
    assert ["tried again" in str(warning.message) for warning in machine.warnings] == [True]


def test_a_disk_that_stays_full_is_tried_ever_more_rarely(machine):
    machine.on_compile.side_effect, times = DISK_FULL, []
    for machine.now in range(100):
        machine.compiled.clear()
        assert factor().tier == "torch"
        times += [machine.now] * machine.compiled.count("one_a_lane")
    assert times == [0, 1, 12, 33, 74]
    assert len(machine.warnings) == 2  # one for each tier
    machine.on_compile.side_effect, machine.now = None, 1000
    assert [factor().tier for _ in range(2)] == ["torch", "gluon"]


@pytest.mark.skipif(GPU, reason="with a GPU, only its tensors reach the replaced operators")
def test_a_replaced_operator_regains_its_tier(machine):
    tiers = []
    with installed():
        for machine.on_compile.side_effect in (DISK_FULL, None):
            torch.linalg.cholesky_ex(torch.eye(8))
            tiers.append(dispatch.last_record().tier)
    assert tiers == ["torch", "gluon"]


def replaced(call):
    def run():
        with installed():
            call(torch.eye(8))
        return dispatch.last_record()

    return pytest.param(run, marks=pytest.mark.skipif(GPU, reason="only a GPU's tensors reach the replaced operators"))


@pytest.mark.parametrize(
    "call",
    [
        factor,
        solve,
        replaced(torch.linalg.cholesky_ex),
        replaced(torch.linalg.cholesky),
        replaced(lambda A: torch.linalg.cholesky_ex(A, out=(A, torch.empty((), dtype=torch.int32)))),
        replaced(lambda A: torch.linalg.cholesky_ex(A, out=(A.mT, torch.empty((), dtype=torch.int32)))),
        replaced(lambda A: torch.cholesky_inverse(A, out=torch.empty(8, 8))),
        replaced(lambda A: torch.cholesky_inverse(A.expand(2, 3, 8, 8), out=torch.empty(3, 2, 8, 8).transpose(0, 1))),
    ],
)
def test_a_plan_that_is_cached_after_another_threads_retry_is_not_kept_for_good(machine, call):
    make_plan = selection.make_plan

    def overtaken(*arguments):
        """Another thread runs a plan that is due, before this one's plan reaches its cache."""
        slower = make_plan(*arguments)
        selection.Provisional(lambda: (), machine.now)()
        return slower

    machine.on_compile.side_effect = DISK_FULL
    with mock.patch.object(selection, "make_plan", overtaken):
        assert {call().tier for _ in range(3)} == {"torch"}
    machine.on_compile.side_effect, machine.now = None, 1000
    assert [call().tier for _ in range(2)][-1] == "gluon"


def test_a_backward_pass_in_one_plan_is_tried_again_too(machine):
    def backward():
        X = dispatch.cholesky_solve(torch.ones(8, 40, 1), torch.eye(40).repeat(8, 1, 1).requires_grad_())
        X.backward(torch.ones_like(X))
        return dispatch.last_record().op

    def fail(name):
        if name == "solve_gradient":
            raise DISK_FULL

    machine.on_compile.side_effect = fail
    assert backward() == "product"
    machine.on_compile.side_effect, machine.now = None, 1000
    assert [backward() for _ in range(2)][-1] == "cholesky_solve_backward"


def test_a_pinned_tier_is_tried_again_too(machine):
    machine.on_compile.side_effect = [MemoryError, None]
    with pytest.raises(dispatch.TierUnavailable, match="MemoryError"):
        factor(tier="gluon")
    assert factor(tier="gluon").tier == "gluon"


def test_a_lasting_failure_costs_one_compile(machine):
    machine.on_compile.side_effect = [ptxas_error("Internal error", "ptxas fatal   : Unresolved extern\n"), None]
    for machine.now in (0, 1, 1e9):
        assert factor().tier == factor(batch=3).tier == "triton"
        with pytest.raises(dispatch.TierUnavailable, match="Unresolved extern"):
            factor(tier="gluon")
    assert machine.compiled.count("one_a_lane") == len(machine.warnings) == 1


def test_a_remembered_failure_keeps_no_tensor_alive(machine):
    machine.on_load = lambda: 1 / 0
    A = torch.eye(8)
    dispatch.cholesky_ex(A)
    assert dispatch.last_record().tier == "torch"
    reference = weakref.ref(A)
    del A
    gc.collect()
    assert reference() is None


def test_a_full_gpu_raises_and_costs_no_tier(machine):
    machine.on_load.side_effect = [RuntimeError("Triton Error [CUDA]: out of memory"), None]
    with pytest.raises(torch.OutOfMemoryError):
        factor()
    assert factor().tier == "gluon"
    assert machine.compiled == ["one_a_lane"]


@pytest.mark.parametrize("module, name", [(runners, "native_runner"), (compiler, "Variant"), (compiler, "wait")])
def test_a_bug_of_ours_is_raised(machine, module, name):
    with mock.patch.object(module, name, side_effect=KeyError("our bug")), pytest.raises(KeyError, match="our bug"):
        factor()
    assert factor().tier == "gluon"
    assert not machine.warnings


def test_only_a_thread_that_needs_a_kernel_waits_for_it(machine):
    compiling, finish = threading.Event(), threading.Event()

    def hold_up(name):
        if name == "one_a_lane":
            compiling.set()
            finish.wait()

    factor(28)
    machine.on_compile = hold_up
    with ThreadPoolExecutor(4) as threads:
        try:
            first = threads.submit(factor, 8)
            assert compiling.wait(LONG_ENOUGH)
            same_kernel = threads.submit(factor, 8, batch=3)
            assert threads.submit(factor, 28, batch=3).result(LONG_ENOUGH).tier == "gluon"  # already compiled
            assert threads.submit(factor, 12).result(LONG_ENOUGH).tier == "gluon"  # compiles another
            assert not first.done()
            assert not same_kernel.done()
        finally:
            finish.set()
    assert first.result().tier == same_kernel.result().tier == "gluon"
    assert machine.compiled.count("one_a_lane") == 1


def test_a_process_that_may_start_no_thread_still_compiles(machine, monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", mock.Mock(side_effect=RuntimeError("can't start new thread")))
    assert factor().tier == "gluon"


@pytest.mark.parametrize("stage, compiles", [("on_start", 0), ("on_load", 1)])
@pytest.mark.parametrize("error", [NO_C_COMPILER, FileNotFoundError(errno.ENOENT, "No such file", "/no/such/cc")])
def test_no_c_compiler_gives_one_warning_and_then_no_wait(machine, monkeypatch, error, stage, compiles):
    """Triton may have its driver's module on disk. Then 3.6 misses the compiler only when it builds a launcher."""
    monkeypatch.setenv("CC", "/no/such/cc")
    getattr(machine, stage).side_effect = error
    records = [factor(n) for n in (8, 28, 200)] + [solve()]
    getattr(machine, stage).side_effect, machine.now = None, 1e9
    records += [factor(), factor()]
    assert {record.tier for record in records} == {"torch"}
    assert all("C compiler" in refusal.reason for record in records for refusal in record.refusals)
    assert ["Install gcc or clang" in str(warning.message) for warning in machine.warnings] == [True]
    assert len(machine.compiled) == compiles


@pytest.mark.parametrize("stage", ["on_start", "on_load"])
def test_a_c_compiler_that_ran_and_failed_is_tried_again(machine, stage):
    """gcc also ends with status 1 when the disk is full, or when cc1 is killed to free memory."""
    build, times = getattr(machine, stage), []
    build.side_effect = subprocess.CalledProcessError(1, ["/bin/gcc", "main.c", "-shared"])
    for machine.now in range(100):
        build.reset_mock()
        assert factor().tier == "torch"
        times += [machine.now] * build.called
    assert times == {"on_start": [0, 11, 32, 73], "on_load": [0, 1, 12, 33, 74]}[stage]
    (message,) = [str(warning.message) for warning in machine.warnings]
    assert "tried again" in message
    assert "Python's headers" in message
    build.side_effect, machine.now = None, 1000
    assert [factor().tier for _ in range(2)] == ["torch", "gluon"]
