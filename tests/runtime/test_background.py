"""`install(wait=False)` with real workers and the real compiler. With no GPU, the driver is a stand-in.

Each script has no `__main__` guard, and starts from an empty cache.
"""

import ctypes.util
import os
import signal
import time
from pathlib import Path

import pytest

from tests.support import GPU, SM, needs_gpu, python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.part("compiler"),
    pytest.mark.skipif(SM < 80, reason="needs the Gluon tier"),
    pytest.mark.skipif(not GPU and bool(ctypes.util.find_library("cuda")), reason="a real driver hides the stand-in"),
]

OPENING = """
import ctypes, os, subprocess, sys, threading, time, warnings
from pathlib import Path
sys.path.insert(0, "")
import torch, triton.compiler.code_generator, dispatch
from dispatch.runtime import background
from dispatch.tiers import known_answers
from tests.support import DEVICE, GPU, normal, spd

if not GPU:
    from dispatch.planning import selection
    from dispatch.runtime import capabilities, runners
    from dispatch.tiers.configs import Setup
    from tests.runtime import test_toolchain as stand_in

    driver, launched = stand_in.install_driver(Path(os.environ["FOLDER"])), stand_in.Report(lambda *_: None)
    ctypes.c_void_p.in_dll(driver, "report").value = ctypes.cast(launched, ctypes.c_void_p).value
    torch._C._cuda_getDevice = lambda: None
    runners.gpu_allocator = lambda: lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype)
    selection.ASSUMED.append(Setup(device := capabilities.of_arch("sm_90")))
    known_answers.TRUSTED.add((device.arch, device.triton))  # the stand-in runs nothing, so no answer is right
    dispatch.drop_in.DISPATCH_KEY = "CPU"

def no_compiling(*_, **__):
    raise SystemExit("a kernel was compiled in the caller's process")

def in_other_threads(event, arguments):
    if event == "subprocess.Popen" and "-shared" in arguments[1]:
        assert threading.current_thread().name == background.THREAD_NAME, "a caller waited for the C compiler"

triton.compiler.code_generator.ast_to_ttir = no_compiling
sys.addaudithook(in_other_threads)
warnings.filterwarnings("always", "gluon-cholesky")
pool = background.pool_of(os.getpid())

def tiers_of(step):
    with dispatch.recording() as records:
        step()
    return {record.tier for record in records}

def until(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline, dispatch.last_record()
        time.sleep(0.05)

def likelihood(n, dtype=torch.float64):
    def gradient(A, y):
        L = torch.linalg.cholesky_ex(A.requires_grad_()).L
        loss = torch.cholesky_solve(y, L).mul(y).sum() + L.diagonal(0, -2, -1).log().sum()
        return torch.autograd.grad(loss, A)[0]

    A, y = spd("wishart", 2, n, dtype) + torch.eye(n, device=DEVICE), normal(2, n, 1, dtype=dtype)
    ours = gradient(A.clone(), y)
    if GPU:
        torch.testing.assert_close(ours.cpu(), gradient(A.cpu(), y.cpu()), rtol=1e-4, atol=1e-4)

def factor(n=3):
    torch.linalg.cholesky_ex(torch.eye(n, device=DEVICE))
"""


@pytest.fixture
def run(tmp_path):
    def run(code, as_file=True, status=0, **environment):
        (script := tmp_path / "script.py").write_text(OPENING + code)
        environment |= dict(TRITON_CACHE_DIR=str(tmp_path / "cache"), FOLDER=str(tmp_path))
        result = python(*[script] if as_file else ["-c", script.read_text()], **environment)
        assert result.returncode == status, result.stderr
        return result

    return run


def test_a_script_moves_to_our_kernels_and_the_next_finds_them_on_disk(run):
    code = """
dispatch.install(wait=False)
assert tiers_of(lambda: likelihood(12)) == {"torch"}
until(lambda: tiers_of(lambda: likelihood(12)) == {"gluon"})
"""
    factoring = """
dispatch.install(wait=False)
until(lambda: tiers_of(factor) == {"gluon"})
print(bool(pool.workers))
"""
    first = run(code + factoring)
    assert (first.stdout, "gluon-cholesky" in first.stderr) == ("True\n", False)
    assert run(factoring).stdout == "False\n"
    assert run("dispatch.install()\nprint(tiers_of(lambda: likelihood(12)))").stdout == "{'gluon'}\n"


def test_every_kernel_has_the_same_key_in_a_worker(run):
    """In the opposite order, as before Triton 3.8 that could matter. Nothing is compiled."""
    code = """
import io
from dispatch.cli import survey
from dispatch.runtime import capabilities, compiler, toolchain
device = capabilities.of_arch("sm_90")
jobs = survey.distinct_jobs(survey.one_of_each(torch.device("meta"), device), device)
variants = [compiler.variant_of(job.launch()) for job in jobs]
background.KernelsByName(sent := io.BytesIO()).dump(variants[::-1])
theirs = '''
import pickle, sys
from dispatch.runtime import compiler
for variant in pickle.load(sys.stdin.buffer):
    compiler.hash_callees_first(variant.kernel)
    print(compiler.source_of(variant).hash())
'''
keys = subprocess.check_output([sys.executable, "-c", theirs], input=sent.getvalue()).decode().split()
assert keys[::-1] == [compiler.source_of(variant).hash() for variant in variants]
print(len(keys))
"""
    assert int(run(code).stdout) > 50


def test_code_with_no_file_works_after_the_cache_has_moved(run):
    """As in a notebook, in which `torch.compile` has run meanwhile."""
    code = """
dispatch.install(wait=False)
until(lambda: tiers_of(factor) == {"gluon"})
os.environ["TRITON_CACHE_DIR"] = os.environ["FOLDER"] + "/moved"
until(lambda: tiers_of(lambda: factor(7)) == {"gluon"})
print(len(list(Path(os.environ["TRITON_CACHE_DIR"]).rglob("one_a_lane.cubin"))))
"""
    assert run(code, as_file=False).stdout == "1\n"


def test_a_compile_that_fails_in_a_worker_costs_one_warning(run):
    code = """
dispatch.install(wait=False)
until(lambda: factor() or all("failed to compile" in refusal.reason for refusal in dispatch.last_record().refusals))
print(dispatch.last_record().tier)
"""
    result = run(code, PTXAS_OPTIONS="--no-such-option")
    assert (result.stdout, result.stderr.count("RuntimeWarning: gluon-cholesky")) == ("torch\n", 1)


def test_kernels_that_changed_on_disk_are_not_loaded(run):
    code = """
from gluon_kernels.factor.lane_local import one_a_lane
one_a_lane.hash = "of an older source"
dispatch.install(wait=False)
until(lambda: factor() or "changed on disk" in str(dispatch.last_record()))
"""
    assert "changed on disk since they were imported. Restart Python" in run(code).stderr


def members_of(group):
    """Those that run. Nothing may be there to reap an orphan."""
    states = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, their_group = stat.read_text().rpartition(")")[2].split()[:3]
        except (FileNotFoundError, ProcessLookupError):  # it has just ended
            continue
        states += [state] * (int(their_group) == group and state != "Z")
    return states


# The worker is kept busy for good, by a ptxas that never ends.
STUCK = """
ptxas = Path(os.environ["FOLDER"], "ptxas")
real = triton.knobs.nvidia.ptxas.path
ptxas.write_text(f'#!/bin/sh\\n[ "$1" = --version ] && exec {real} --version\\ntouch {ptxas}.ran\\nexec sleep 3000\\n')
ptxas.chmod(0o755)
os.environ["TRITON_PTXAS_PATH"] = os.environ["TRITON_PTXAS_BLACKWELL_PATH"] = str(ptxas)
dispatch.install(wait=False)
factor()
until(ptxas.with_suffix(".ran").exists)
(worker,) = pool.workers
print(worker.process.pid, flush=True)
"""
FORK_THAT_EXITS = """
if (child := os.fork()) == 0:
    import atexit
    atexit._run_exitfuncs()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
time.sleep(0.5)
assert worker.process.poll() is None
"""
FORK_THAT_STAYS = """
if os.fork() == 0:
    os.closerange(0, 3)
    until(Path(os.environ["FOLDER"], "over").exists)
    os._exit(0)
"""
KILL = "os.kill(os.getpid(), 9)"


@pytest.mark.parametrize(
    "ending, status", [(FORK_THAT_EXITS, 0), (FORK_THAT_STAYS + KILL, -signal.SIGKILL)], ids=["exit", "killed"]
)
def test_no_process_is_left_behind(run, tmp_path, ending, status):
    try:
        group = int(run(STUCK + ending, status=status).stdout)
        for _ in range(1200):
            if not (left := members_of(group)):
                break
            time.sleep(0.05)
        if left:
            os.killpg(group, signal.SIGKILL)
        assert not left
    finally:
        (tmp_path / "over").touch()


@needs_gpu
def test_large_and_untried_kernels_give_right_gradients_throughout(run):
    code = """
known_answers.TRUSTED.clear()
dispatch.install(wait=False)
until(lambda: tiers_of(lambda: (likelihood(70), likelihood(300, torch.float32))) == {"gluon"})
print(len(known_answers._checked.results) > 0)
"""
    assert run(code).stdout == "True\n"


@needs_gpu
def test_kernels_may_become_ready_while_a_graph_is_captured(run):
    code = """
A = spd("wishart", 8, 20)
expected = torch.linalg.cholesky_ex(A).L
dispatch.install(wait=False)
torch.linalg.cholesky_ex(A)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    until(lambda: all(job.done() for job in pool.jobs.values()))
    L = torch.linalg.cholesky_ex(A[:7]).L
graph.replay()
torch.testing.assert_close(L, expected[:7])
print(dispatch.last_record().tier)
"""
    assert run(code).stdout == "gluon\n"
