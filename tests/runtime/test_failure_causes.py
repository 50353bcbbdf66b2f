"""The real Triton and ptxas fail as `test_compile_failures` pretends, and the cause is found in their words."""

import errno
import json
import subprocess

import pytest

from dispatch.runtime import toolchain
from dispatch.runtime.attempts import Once, may_pass, one_line
from dispatch.runtime.capabilities import Capabilities
from tests.runtime.test_compile_failures import DISK_FULL, H100, ptxas_error
from tests.support import python


@pytest.mark.slow
@pytest.mark.parametrize("compiler_name", [None, "/no/such/cc", "false"])
def test_triton_reports_a_missing_c_compiler_as_we_expect(compiler_name, tmp_path):
    code = f"""
import os, shutil, triton
from triton.backends.nvidia.driver import CudaDriver
from dispatch.runtime import attempts, toolchain
CudaDriver.is_active, shutil.which = staticmethod(lambda: True), lambda name: None
os.environ.pop("CC", None)
os.environ.update({{"CC": {compiler_name!r}}} if {compiler_name!r} else {{}})
try:
    toolchain.check_driver()
except attempts.TierFailure as failure:
    print(failure)
"""
    result = python("-c", code, TRITON_CACHE_DIR=str(tmp_path), TRITON_LIBCUDA_PATH=str(tmp_path))
    assert result.stdout.startswith("Triton needs a working C compiler"), result.stdout + result.stderr


def test_a_gpu_newer_than_triton_falls_back_with_the_cause():
    """With the real compiler, which aborts the process if it is given a kernel for this GPU."""
    code = """
import json, torch, dispatch
from dispatch.runtime import capabilities, toolchain
from dispatch.cli import command_line, survey
from dispatch.tiers.configs import Setup
from tests.support import assuming
toolchain.check_driver = lambda: None
with assuming(Setup(capabilities.of_arch("sm_129"))):
    roots = [dispatch.cholesky(4 * torch.eye(n))[0, 0].item() for n in (20, 200)]
print(json.dumps([roots, dispatch.last_record().tier, dispatch.last_record().refusals]))
command_line.everyday = survey.one_of_each
print(command_line.main(["--arch", "sm_129", "--warm"]))
print(command_line.main(["--arch", "sm_129", "--json", "--require", "triton"]))
"""
    result = python("-c", code)
    assert result.returncode == 0, result.stderr
    call, warming, warmed, *report, probed = result.stdout.splitlines()
    roots, tier, refusals = json.loads(call)
    tiers = json.loads("".join(report))["targets"][0]["tiers"]
    assert (roots, tier, warmed, probed) == ([2, 2], "torch", "1", "1")
    for reason in (*dict(refusals).values(), warming, tiers[0]["reason"], tiers[1]["reason"]):
        assert "cannot compile for sm_129" in reason
        assert "'sm_129a' is not a recognized processor" in reason
    assert result.stderr.count("RuntimeWarning") == 1


def test_a_gpu_that_triton_knows_passes_its_trial(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(toolchain, "_checked", Once())
    monkeypatch.setattr(toolchain, "KNOWN_ARCHITECTURES", ())
    for device in (H100, Capabilities("hip", "gfx1100", triton=(3, 6))):
        toolchain.check_architecture(device)
    assert set(toolchain._checked.results) == {"sm_90", "gfx1100"}


@pytest.mark.slow
def test_the_architectures_that_get_no_trial_would_pass_it():
    code = """
from dispatch.runtime import capabilities, compiler, toolchain, trial_compile
from dispatch.runtime.program import View
import torch
X = View.empty([1], torch.float16, torch.device("meta"))
variant = compiler.variant_of((trial_compile.sum_of_product, 1, {"X": X}))
for arch in toolchain.KNOWN_ARCHITECTURES:
    compiler.compile_variant(variant, capabilities.of_arch(arch))
"""
    result = python("-c", code)
    assert result.returncode == 0, result.stderr


def test_the_real_ptxas_is_quoted_by_its_cause():
    code = """
import torch
from dispatch.runtime import capabilities, compiler
from dispatch.cli import survey
device = capabilities.of_arch("sm_80")
real = compiler.variant_of
compiler.variant_of = lambda launch: real(launch)._replace(options=(("ptx_options", "--no-such-option"),))
print(survey.compile_job(survey.Job(device, survey.Kind("dot", torch.float32, "fp16")))["error"])
"""
    result = python("-c", code)
    assert result.stdout == "PTXASError: ptxas fatal : Unknown option '-no-such-option'\n", result.stderr


@pytest.mark.parametrize(
    "error, line, passes",
    [
        (
            ptxas_error("Internal", "ptxas /tmp/tmp1.ptx, line 9; error   : Feature 'x'\nptxas fatal   : aborted\n"),
            "PTXASError: error : Feature 'x'",
            False,
        ),
        (ptxas_error("`ptxas` raised SIGSEGV", ""), "PTXASError: PTXAS error: `ptxas` raised SIGSEGV", False),
        (subprocess.CalledProcessError(1, ["/bin/gcc", "/tmp/tmp1/main.c"]), "gcc ended with status 1", False),
        (subprocess.CalledProcessError(-9, ["/bin/gcc", "/tmp/tmp1/main.c"]), "gcc ended with status -9", True),
        (RuntimeError("at 1:2:\n# out of memory\n^\nno such name"), "RuntimeError: no such name", False),
        (PermissionError(errno.EACCES, "Denied", "/cache"), "PermissionError: [Errno 13] Denied: '/cache'", False),
        (
            RuntimeError("PassManager::run failed"),
            "a pass of Triton's compiler failed, and printed why on stderr",
            False,
        ),
        (DISK_FULL, "OSError: No space left on device", True),
    ],
)
def test_the_cause_of_an_error(error, line, passes):
    outer = RuntimeError("at 3:4:")
    outer.__cause__ = error
    assert (one_line(outer), may_pass(outer)) == (line, passes)
