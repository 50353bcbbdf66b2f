"""The direct launch path, with the compiler and the driver replaced, so that it is checked without a GPU too."""

import contextlib
import threading
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from dispatch.ops.factor import plain_factor
from dispatch.planning import plans
from dispatch.runtime import compiler, runners, toolchain
from dispatch.runtime.attempts import Once
from dispatch.runtime.capabilities import Capabilities
from dispatch.runtime.program import Program, View, is_descriptor, scratch_of
from dispatch.tiers.configs import Setup
from tests.support import narrow, python

H100 = Capabilities("cuda", "sm_90", triton=(3, 6))
WHERE = torch.device("cpu", 0)
PROBLEM = plain_factor(2, 300, torch.float32, WHERE)
STREAM = 77


@pytest.fixture
def driver(monkeypatch):
    """Collects what would reach Triton's launcher, and what was allocated."""
    seen = SimpleNamespace(launches=[], tensors=[], triton_scratch=0)

    def allocate(shape, strides, dtype):
        seen.tensors.append(torch.empty_strided(shape, strides, dtype=dtype))
        return seen.tensors[-1]

    def compile_variant(variant, device):
        def run(*arguments):
            seen.launches.append(arguments)

        vars(run).update(launch=run, launch_cooperative_grid="cooperative", launch_pdl="pdl")
        vars(run).update(global_scratch_size=seen.triton_scratch, profile_scratch_size=0)
        return mock.MagicMock(function=variant.kernel, run=run, packed_metadata=("warps", "ctas", 100))

    monkeypatch.setattr(compiler, "_compiled", Once())
    monkeypatch.setattr(compiler, "_loaded", Once())
    monkeypatch.setattr(toolchain, "check_driver", lambda: None)
    monkeypatch.setattr(compiler, "compile_variant", compile_variant)
    monkeypatch.setattr(runners, "gpu_allocator", lambda: allocate)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: STREAM, raising=False)
    return seen


@pytest.mark.parametrize(
    "triton, triton_scratch, header",
    [((3, 6), 0, ("cooperative", "pdl", None, None)), ((3, 6), 128, ()), ((3, 7), 0, ())],
)
def test_each_call_launches_with_its_own_addresses(driver, triton, triton_scratch, header):
    device, driver.triton_scratch = replace(H100, triton=triton), triton_scratch
    program = plans.program_for("gluon", PROBLEM, Setup(device, (narrow(),)))
    launches, operands = program.launches, program.inputs + program.results
    run = runners.native_runner(program, WHERE, device)
    given = torch.empty(PROBLEM.matrix.shape), torch.empty(PROBLEM.batch(), dtype=torch.int32)
    for A, out in zip(torch.empty(2, *PROBLEM.matrix.shape), [(), given], strict=True):
        driver.launches.clear()
        results = run((A, None), *out)
        assert all(place is result for place, result in zip(out, results, strict=False))
        addresses = {view.memory: real.data_ptr() for view, real in zip(operands, (A, *results), strict=True)}
        for (kernel, programs, planned), passed in zip(launches, driver.launches, strict=True):
            metadata = "warps", "ctas", 48 << 10 if kernel.__name__ == "ryuko_panel" else 100
            assert passed[: 9 + len(header)] == (programs, 1, 1, STREAM, kernel, *header, metadata, None, None, None)
            for name, value in zip(kernel.arg_names, passed[9 + len(header) :], strict=True):
                if is_descriptor(value):
                    assert value.base.data_ptr() == addresses[planned[name].base.memory]
                elif isinstance(planned[name], View):
                    assert addresses.setdefault(planned[name].memory, value) == value
                else:
                    assert value == planned[name]

        end, scratch = driver.tensors[-1].data_ptr(), driver.tensors[-1]
        for memory in scratch_of(program):
            assert addresses[memory] >= end
            assert addresses[memory] % 16 == 0
            end = addresses[memory] + memory.size
        assert end <= scratch.data_ptr() + scratch.nbytes


def test_a_view_is_launched_with_its_own_address(driver):
    from gluon_kernels.solve.vector_solve import launch_vector_solve

    T = View.empty((1, 9, 9), torch.float32, WHERE)[:, 1:, 1:]
    B, scratch = T.new_empty(1, 8, 5), T.new_empty(1, 8, 5)
    launch = launch_vector_solve(T[:, 4:, 4:], B[:, 4:], scratch[:, 4:], flags=None, pdl=False, upper=False, unit=False)
    real = torch.empty(1, 9, 9)[:, 1:, 1:], torch.empty(1, 8, 5)
    runners.native_runner(Program([launch], [T], [B]), WHERE, H100)(real[:1], real[1])
    expected = real[0][:, 4:, 4:].data_ptr(), real[1][:, 4:].data_ptr(), driver.tensors[-1].data_ptr() + 4 * 5 * 4
    assert driver.launches[0][13:19:2] == expected


def test_slow_compiling_gives_one_line_once(driver, monkeypatch, caplog):
    told = threading.Event()
    monkeypatch.setattr(compiler, "PATIENCE", 0)
    monkeypatch.setattr(compiler, "compile_variant", lambda *_: told.wait(60) and mock.MagicMock())
    monkeypatch.setattr(caplog.handler, "filter", lambda record: told.set() or True)
    launches = plans.program_for("gluon", PROBLEM, Setup(H100, (narrow(),))).launches
    for _ in range(2):
        compiler.load(launches, WHERE, H100)
    (notice,) = caplog.messages
    assert "--warm" in notice
    assert "\n" not in notice


def test_a_thread_that_outlives_the_main_one_can_compile():
    code = """
import threading
from dispatch.runtime.attempts import in_thread
def work():
    threading.main_thread().join()
    print([in_thread(lambda: number).result() for number in (1, 2)])
threading.Thread(target=work).start()
"""
    result = python("-c", code)
    assert result.stdout == "[1, 2]\n", result.stderr
