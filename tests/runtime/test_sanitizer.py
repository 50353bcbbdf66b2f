"""compute-sanitizer on every kernel. Each tool is also shown a planted fault, which it has to find."""

import ast
import contextlib
import inspect
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dispatch
from dispatch.cli import probe
from dispatch.planning import selection
from dispatch.runtime import capabilities, runners
from tests.harness import planted, sanitized
from tests.support import DEVICE, GPU, ROOT, SM, running

TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
OPTIONS = (
    "--print-limit=0",
    "--show-backtrace=no",
    "--target-processes=application-only",  # 2025.3 can crash when it follows the compiler's processes
    "--launch-timeout=600",  # importing torch can take longer than the default of 10 s
    "--max-connections=64",  # each run needs a port, and more than the default of 10 can be under way
)
ACCESS = re.compile(r"access at (\w+)\+0x\w+ in (\w+\.py):(\d+)")


def run_under(tool, *arguments):
    """All that Python and the tool print. Into a file, since a tool that crashes leaves Python holding a pipe open.

    Without torch's caching allocator, the tool sees each tensor's own bounds.
    """
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = [*tool, sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0)
        try:
            process.wait(timeout=3600)
        finally:
            with contextlib.suppress(ProcessLookupError):  # nothing was left running
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return log.read()


def sanitize(tool, *arguments):
    """The tool's reports, and the whole output."""
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
    assert program, "compute-sanitizer is not on the PATH. It comes with the CUDA toolkit."
    workers = ["--racecheck-num-workers=2"] if tool == "racecheck" else []  # or else each run takes every core
    output = run_under([program, f"--tool={tool}", *OPTIONS, *workers], "-m", *arguments)
    assert " SUMMARY: " in output, f"compute-sanitizer ended early. Try a newer release of it.\n{output}"
    text = "\n".join(line[9:].strip() for line in output.splitlines() if line.startswith("=" * 9))
    *reports, _ = text.removeprefix("COMPUTE-SANITIZER").split("\n\n")
    return reports, output


def lines_of_a_specialised(kernel, name):
    """Empty unless the kernel calls `warp_specialize`. Ours leave shared memory to the functions that they call."""
    for path in (*ROOT.glob(f"gluon_kernels/*/{name}"), *ROOT.glob(f"tests/harness/{name}")):
        for node in ast.parse(path.read_text()).body:
            if getattr(node, "name", None) == kernel and "gl.warp_specialize(" in ast.unparse(node):
                return range(node.lineno, node.end_lineno + 1)
    return range(0)


def is_the_compilers(report):
    """To start a partition, `warp_specialize` passes words through shared memory between two barriers of the whole CTA.

    In a kernel with an mbarrier, racecheck 2025.3 overlooks those barriers. 2026.1 sees them.
    """
    accesses = [(int(line), lines_of_a_specialised(kernel, name)) for kernel, name, line in ACCESS.findall(report)]
    # Only code that the compiler made up is attributed to the line of the `def`.
    return all(line in body for line, body in accesses) and any(line == body.start for line, body in accesses)


def racecheck_overlooks_barriers():
    """Whether the installed one makes such reports about a kernel that cannot have a race."""
    reports = sanitize("racecheck", "tests.harness.planted", "nothing")[0] if SM == 90 else []
    return bool(reports) and all(map(is_the_compilers, reports))


@pytest.mark.usefixtures("trust")
@pytest.mark.parametrize("tool", TOOLS)
def test_every_kernel_is_clean(tool):
    parts = min(8, os.cpu_count()) if tool == "racecheck" else 1  # which takes minutes of the host's time
    with ThreadPoolExecutor(parts) as threads:
        runs = list(
            threads.map(lambda part: sanitize(tool, "tests.harness.sanitized", tool, part, parts), range(parts))
        )
    reports, ran = [report for own, _ in runs for report in own], set()
    for own, output in runs:
        assert (kernels := re.search(r"^ran (.+)$", output, re.MULTILINE)), output
        assert own or re.search(r"SUMMARY: 0 (errors|hazards)", output), output
        ran.update(kernels[1].split())
    device = capabilities.of_device(DEVICE)
    assert ran >= sanitized.kernels_of(sanitized.samples(DEVICE, device)[0], device)
    if tool == "racecheck" and reports and racecheck_overlooks_barriers():
        reports = [report for report in reports if not is_the_compilers(report)]
    assert reports == []


@pytest.mark.usefixtures("trust")
@pytest.mark.parametrize("tool", TOOLS)
def test_a_planted_fault_is_found(tool):
    reports, _ = sanitize(tool, "tests.harness.planted", tool)
    assert any("faulty" in report and not is_the_compilers(report) for report in reports)


def test_a_tool_that_crashes_is_a_failure_and_not_a_wait(tmp_path, monkeypatch):
    crashing = tmp_path / "compute-sanitizer"
    crashing.write_text("#!/bin/sh\necho started\nsleep 3000 &\nkill -KILL $$\n")
    crashing.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(AssertionError, match=r"ended early.*\s+started"):
        sanitize("memcheck", "tests.harness.planted", "memcheck")


def test_a_race_in_a_device_function_is_not_excused():
    def report(*functions):
        lines = (ROOT / "gluon_kernels/hopper/hopper_panel.py").read_text().splitlines()
        starts = [next(k for k, line in enumerate(lines, 1) if line.startswith(f"def {name}(")) for name in functions]
        return "\n".join(f"Read access at hopper_panel+0x10 in hopper_panel.py:{start}" for start in starts)

    assert is_the_compilers(report("hopper_panel", "hopper_panel"))
    assert not is_the_compilers(report("hopper_panel", "as_block"))
    assert not is_the_compilers("Read access at dot_update+0x10 in update.py:1")
    line = inspect.getsourcelines(planted.faulty.fn)[1] + 1
    assert not is_the_compilers(f"Read access at faulty+0x10 in planted.py:{line}\n" * 2)
    line = inspect.getsourcelines(planted.specialised.fn)[1] + 1
    assert is_the_compilers(f"Read access at specialised+0x10 in planted.py:{line}\n" * 2)


def test_the_odd_sizes_reach_every_kernel():
    device = capabilities.Capabilities("cuda", "sm_90", triton=(3, 6))
    usual, odd = sanitized.samples(torch.device("meta"), device)
    assert all(sample.call.n % 2 for sample in odd)
    assert sanitized.kernels_of(odd, device) == sanitized.kernels_of(usual, device)


@pytest.fixture
def device(monkeypatch):
    """What runs the samples: this GPU, or else the stand-in."""
    if not GPU:
        monkeypatch.setattr(runners, "native_runner", runners.interpreted_runner)
    with running("gluon"):
        dispatch.cholesky(torch.eye(1, device=DEVICE))
        yield selection.setup_for(DEVICE).device


@pytest.mark.slow
def test_the_other_ways_have_known_answers(device):
    assert {probe.fault_in(sample, device) for sample in sanitized.other_ways(DEVICE)} == {None}


@pytest.mark.slow
def test_noise_suits_every_operation(device):
    """Each one's smallest sample, and the smallest with `sizes`."""
    _, odd = sanitized.samples(DEVICE, device)
    by_size = sorted(odd, key=lambda sample: -sample.call.n)
    smallest = {(sample.call.op, None in sample.call.inputs): sample for sample in by_size}
    assert {sanitized.fault_on_noise(sample, device) for sample in smallest.values()} == {None}
