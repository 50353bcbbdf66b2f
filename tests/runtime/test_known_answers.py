"""A product that mixes up its rows is found: by the check before its first use, and by the probe."""

import ast
import json
import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch

import dispatch
from dispatch.call import Sample
from dispatch.cli import probe, survey
from dispatch.ops.factor import FACTOR, plain_factor
from dispatch.runtime import capabilities, runners
from dispatch.runtime.attempts import Once, TierFailure
from dispatch.runtime.capabilities import Capabilities
from dispatch.tiers import known_answers
from dispatch.tiers.configs import Setup
from dispatch.tiers.known_answers import KINDS, Kind, kinds_to_check
from tests.harness import gluon_on_cpu
from tests.support import DEVICE, GPU, SM, architectures, assert_factor, assuming, needs_gpu, python, spd
from tools import matrices

CPU, META = torch.device("cpu"), torch.device("meta")
UNTRIED = Capabilities("cuda", "sm_90", triton=(9, 9))
needs_interpreter = pytest.mark.skipif(GPU, reason="the portable kernels run on the CPU only under the interpreter")


def samples_for(device, where=META):
    samples = survey.one_of_each(where, device)
    return [sample for sample in samples if sample.tier == "triton" or device.sm >= 80]


def launches_of(samples, device):
    return [launch for sample in samples for launch in survey.program_of(sample, device).launches]


def kinds_for(device):
    return kinds_to_check(launches_of(samples_for(device), device), device)


ALL_KINDS = kinds_for(UNTRIED)
GLUON_KINDS = [kind for kind in ALL_KINDS if kind.function != "dot"]


def name_of(kind):
    return f"{kind}, {kind.warps}"


def with_rows_swapped(product):
    """As a wrong layout does: in each 16 rows of the left operand, the upper and lower 8 change places."""

    def wrong(a, *rest, **options):
        return product(a[[row ^ 8 for row in range(len(a))]], *rest, **options)

    return wrong


def on_rounded_operands(product):
    """As a product that has lost its low parts does."""

    def wrong(a, b, *rest, **options):
        return product(a.round().view(type(a)), b.round().view(type(b)), *rest, **options)

    return wrong


@contextmanager
def on_the_stand_in(fault=None):
    """Gluon kernels run on the CPU, with or without a GPU. A `fault` gets into every tensor-core instruction."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(runners, "native_runner", runners.interpreted_runner))
        stack.enter_context(mock.patch.object(gluon_on_cpu.GluonJITFunction, "run", gluon_on_cpu.run))
        stack.enter_context(mock.patch.object(known_answers, "_checked", Once()))
        if fault is not None:
            right, wrong = gluon_on_cpu.mma_v2, fault(gluon_on_cpu.mma_v2)
            stack.enter_context(mock.patch.object(gluon_on_cpu, "mma_v2", wrong))
            for table in (gluon_on_cpu.OPERATIONS, gluon_on_cpu.PTX_HELPERS):
                stack.enter_context(mock.patch.dict(table, {name: wrong for name in table if table[name] is right}))
            stack.enter_context(mock.patch.dict(gluon_on_cpu._translated, clear=True))
        yield


@pytest.mark.parametrize("kind", GLUON_KINDS, ids=name_of)
def test_a_right_product_passes_and_swapped_rows_do_not(kind):
    with on_the_stand_in():
        known_answers.check(kind, CPU, UNTRIED)
    with on_the_stand_in(with_rows_swapped), pytest.raises(TierFailure, match="wrong answer.*sm_90 with Triton 9.9"):
        known_answers.check(kind, CPU, UNTRIED)


@pytest.mark.parametrize("kind", [kind for kind in GLUON_KINDS if kind.form in ("full", "tf32")], ids=name_of)
def test_a_product_that_loses_its_low_parts_is_wrong(kind):
    with on_the_stand_in(on_rounded_operands), pytest.raises(TierFailure):
        known_answers.check(kind, CPU, UNTRIED)


@needs_interpreter
@pytest.mark.parametrize("kind", [kind for kind in ALL_KINDS if kind.function == "dot"], ids=name_of)
def test_a_right_dot_passes_and_a_transposed_one_does_not(kind):
    with on_the_stand_in():
        known_answers.check(kind, CPU, UNTRIED)
        with operands_exchanged(), pytest.raises(TierFailure):
            known_answers.check(kind, CPU, UNTRIED)


@contextmanager
def operands_exchanged(*functions):
    """The check's kernel computes the transposed product. Only for kinds whose result is square."""
    right = Kind.program

    def program(kind):
        listed = right(kind)
        if not functions or kind.function in functions:
            ((_, _, given),) = listed.launches
            given["LEFT"], given["RIGHT"] = given["RIGHT"], given["LEFT"]
        return listed

    with mock.patch.object(Kind, "program", program):
        yield


def multiplies(function, seen):
    """Whether a jitted function names a tensor-core instruction, or calls one that does."""
    seen.add(function)
    for node in ast.walk(ast.parse(function.src)):
        name = getattr(node, "id", None) or getattr(node, "attr", None)
        callee = function.__globals__.get(name)
        if name in ("dot", "mma_v2", "warpgroup_mma"):
            return True
        if hasattr(callee, "src") and callee not in seen and multiplies(callee, seen):
            return True
    return False


def survey_kinds(*architectures):
    """Needs the compiler, and so a process of its own."""
    kernels = {launch[0] for launch in launches_of(samples_for(UNTRIED), UNTRIED)}
    report = {"multiplying": sorted(kernel.__name__ for kernel in kernels if multiplies(kernel, set()))}
    for arch in architectures:
        device = replace(capabilities.of_arch(arch), triton=UNTRIED.triton)
        report[arch] = {name_of(kind): survey.compile_job(survey.Job(device, kind)) for kind in kinds_for(device)}
    print(json.dumps(report))


def surveyed(*architectures):
    result = python("-c", f"from tests.runtime.test_known_answers import survey_kinds; survey_kinds(*{architectures})")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_every_kernel_that_multiplies_has_its_kinds_listed():
    assert surveyed()["multiplying"] == sorted(KINDS)


@architectures("sm_75", "sm_80", "sm_90", "sm_100", "sm_120", "gfx942")
def test_every_check_compiles_within_the_shared_memory_limit(arch):
    results = surveyed(arch)[arch]
    assert results
    assert {name: result["error"] for name, result in results.items() if "error" in result} == {}
    assert max(result["shared_bytes"] for result in results.values()) <= probe.SHARED_MEMORY[arch] << 10


@pytest.fixture
def checks(monkeypatch, fresh_caches):
    """Every check that runs. No GPU and no Triton is trusted."""
    ran, check = [], known_answers.check
    monkeypatch.setattr(known_answers, "TRUSTED", set())
    monkeypatch.setattr(known_answers, "_checked", Once())
    monkeypatch.setattr(known_answers, "check", lambda kind, *rest: ran.append(kind) or check(kind, *rest))
    return ran


@pytest.fixture
def cpu_as_gpu():
    with assuming(Setup(UNTRIED)):
        yield


def test_a_call_checks_its_own_kinds_once_and_leaves_no_trace(checks, cpu_as_gpu):
    A, state = matrices.spd("wishart", 2, 70), torch.get_rng_state()
    with on_the_stand_in(), dispatch.recording() as records, torch.device("meta"), torch.autocast("cpu"):
        dispatch.cholesky_ex(A[:, :20, :20])
        assert not checks
        for batch in (1, 2):
            dispatch.cholesky_ex(A[:batch])
    assert checks == [Kind("minus_product", torch.float32, "full", (4, 1))]
    assert [record.tier for record in records] == ["gluon"] * 3
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("triton", [(3, 6), (3, 7), (3, 8), (3, 9), (3, 10)])
@pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
def test_only_what_has_run_the_tests_is_trusted(arch, triton):
    trusted = arch == "sm_90" and triton in ((3, 6), (3, 9))
    device = Capabilities("cuda", arch, triton=triton)
    launches = launches_of([Sample("gluon", plain_factor(5, 128, torch.float32, META))], device)
    assert (kinds_to_check(launches, device) == []) == trusted


def assert_costs_the_gluon_tier(A, checks):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for batch in (1, 2):
            assert_factor(A[:batch], dispatch.cholesky(A[:batch]))
            record = dispatch.last_record()
            assert (record.tier, "wrong answer" in record.refusals[0].reason) == ("triton", True)
    assert sum("wrong answer" in str(warning.message) for warning in caught) == 1
    with pytest.raises(dispatch.TierUnavailable, match="minus_product in float32 .* wrong answer"):
        dispatch.cholesky(A, tier="gluon")
    assert [*dict.fromkeys(kind.function for kind in checks)] == ["minus_product", "dot"]
    assert len({*checks}) == len(checks)  # none is checked twice


@needs_interpreter
def test_a_wrong_product_costs_its_tier(checks, cpu_as_gpu):
    with on_the_stand_in(with_rows_swapped):
        assert_costs_the_gluon_tier(spd("wishart", 2, 68), checks)


@needs_gpu
def test_every_kind_is_right_on_this_gpu(checks):
    device = capabilities.of_device(DEVICE)
    known_answers.check_products(launches_of(samples_for(device), device), DEVICE, device)
    assert checks == kinds_for(device) != []


@needs_gpu
@pytest.mark.skipif(SM < 80, reason="needs the Gluon tier")
def test_a_wrong_product_costs_its_tier_on_this_gpu(checks):
    with operands_exchanged("minus_product"):
        assert_costs_the_gluon_tier(spd("wishart", 2, 132), checks)


@needs_gpu
@pytest.mark.parametrize("where", ["graph", "sync debug mode"])
def test_a_first_call_can_check_without_disturbing_its_caller(where):
    """In a new process, so that the check has to load its kernel and get memory from the driver."""
    code = f"""
import torch, dispatch
from dispatch.tiers import known_answers
known_answers.TRUSTED = set()
A, graph, state = 4 * torch.eye(132, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.get_rng_state()
if {where!r} == "graph":
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(priority=-1)):
        for _ in range(31):  # so that the next of torch's 32 such streams is the one being captured
            torch.cuda.Stream(priority=-1)
        L, info = dispatch.cholesky_ex(A)
    graph.replay()
else:
    torch.cuda.set_sync_debug_mode("error")
    L, info = dispatch.cholesky_ex(A)
    torch.cuda.set_sync_debug_mode("default")
unchanged = torch.equal(state, torch.cuda.get_rng_state())
checked = bool(known_answers._checked.results)
print(torch.allclose(L, A / 2), info.item(), dispatch.last_record().tier, unchanged, checked)
"""
    result = python("-c", code)
    assert result.stdout == f"True 0 {'gluon' if SM >= 80 else 'triton'} True True\n", result.stderr


def small(sample):
    """One member, which is all that the stand-in has time for."""
    return sample._replace(call=sample.call._replace(inputs=tuple(view and view[:1] for view in sample.call.inputs)))


def one_for_each_kind():
    """The probe's first sample to use each set of kinds."""
    chosen = {}
    for sample in samples_for(UNTRIED, CPU):
        kinds = tuple(kinds_to_check(launches := launches_of([sample], UNTRIED), UNTRIED))
        if any(kind in GLUON_KINDS for kind in kinds):
            marks = [needs_interpreter] * any("triton_kernels" in kernel.fn.__module__ for kernel, _, _ in launches)
            chosen.setdefault(kinds, pytest.param(small(sample), id=" + ".join(map(name_of, kinds)), marks=marks))
    return list(chosen.values())


@pytest.mark.slow
@pytest.mark.parametrize("sample", one_for_each_kind())
def test_the_probe_calls_swapped_rows_a_fault(sample):
    with on_the_stand_in():
        assert probe.fault_in(sample, UNTRIED) is None
    with on_the_stand_in(with_rows_swapped):
        assert probe.fault_in(sample, UNTRIED) == "a wrong result for a known matrix"


PORTABLE_SOLVES = [
    pytest.param(each, id=f"{each.call.op.name}-{each.call.n}", marks=[pytest.mark.slow] * (each.call.n > 256))
    for each in samples_for(UNTRIED, CPU)
    if each.tier == "triton" and each.call.op is not FACTOR and each.call.matrix.dtype == torch.float32
]


@needs_interpreter
@pytest.mark.parametrize("sample", PORTABLE_SOLVES)
def test_the_probe_knows_the_answer_of_each_solve(sample):
    with on_the_stand_in():
        assert probe.fault_in(small(sample), UNTRIED) is None
