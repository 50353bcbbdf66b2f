"""Which tier and kernels each described device gets. Nothing here compiles or runs a kernel."""

import warnings
from dataclasses import replace

import pytest
import torch

import dispatch
from dispatch.call import OPS, Call
from dispatch.ops.factor import FACTOR, plain_factor
from dispatch.planning import execution, selection
from dispatch.planning.plans import program_for
from dispatch.runtime import compiler, runners
from dispatch.runtime.capabilities import Capabilities
from dispatch.runtime.program import View
from dispatch.tiers.configs import Setup
from dispatch.tiers.portable import Portable
from tests.support import python

pytestmark = pytest.mark.usefixtures("fresh_caches")
META = torch.device("meta")
F32, F64, C64 = torch.float32, torch.float64, torch.complex64
CPU = Capabilities("cpu", triton=(3, 6))
AMD = Capabilities("hip", "gfx942", triton=(3, 6))


def nvidia(sm, **fields):
    return replace(Capabilities("cuda", f"sm_{sm}", triton=(3, 6)), **fields)


NO_GLUON = nvidia(90, import_errors=(("gluon", "No module named 'triton.experimental'"),))
NO_TRITON = nvidia(90, triton=(), import_errors=(("gluon", "No module"), ("triton", "No module")))


@pytest.fixture
def broken_kernels(monkeypatch):
    """Replaces the compiler with one that fails on the kernels named in this set."""
    names = set()

    def pretend_to_compile(program, *_):
        for kernel, _, _ in program.launches:
            if kernel.__name__ in names:
                with compiler.asking_triton():
                    raise RuntimeError(f"at 3:4:\nptxas refused {kernel.__name__}")
        return lambda *tensors: None

    monkeypatch.setattr(runners, "native_runner", pretend_to_compile)
    return names


def select(device, n=200, dtype=F32, batch=4, tier=None, compiles=False):
    call = plain_factor(batch, n, dtype, META)._replace(tier=tier)
    return selection.select(call, Setup(device, emulated=not compiles)).record


@pytest.mark.parametrize(
    "device, dtype, tier, reasons",
    [
        (CPU, F32, "torch", ["not cpu", "needs a GPU"]),
        (replace(CPU, interpreted=True), F32, "torch", ["not cpu", "needs a GPU"]),
        (Capabilities("mps"), F32, "torch", ["not mps", "not mps"]),
        (nvidia(75), F32, "triton", ["not sm_75"]),
        (nvidia(80), F32, "gluon", []),
        (nvidia(90), F32, "gluon", []),
        (nvidia(100), F32, "gluon", []),
        (nvidia(120), F32, "gluon", []),
        (nvidia(75), F64, "triton", ["not sm_75"]),
        (nvidia(90), F64, "gluon", []),
        (nvidia(90), C64, "gluon", []),
        (nvidia(75), C64, "torch", ["not sm_75", "slower than torch"]),
        (nvidia(90, interpreted=True), F32, "triton", ["interpreter"]),
        (nvidia(90, triton=(3, 5)), F32, "torch", ["3.5 is too old", "3.5 is too old"]),
        (AMD, F32, "triton", ["not gfx942"]),
        (NO_GLUON, F32, "triton", ["triton.experimental"]),
        (NO_TRITON, F32, "torch", ["cannot be imported", "cannot be imported"]),
    ],
)
@pytest.mark.filterwarnings("ignore:gluon-cholesky")
def test_first_tier_that_can_run(device, dtype, tier, reasons):
    record = select(device, dtype=dtype)
    assert record.tier == tier
    assert [refusal.tier for refusal in record.refusals] == ["gluon", "triton"][: len(reasons)]
    for refusal, reason in zip(record.refusals, reasons, strict=True):
        assert reason in refusal.reason


@pytest.mark.parametrize("sm", [80, 90, 100])
@pytest.mark.parametrize("dtype", [F32, F64])
def test_only_float32_on_hopper_gets_the_hopper_kernels(sm, dtype):
    names = {kernel.name for kernel in select(nvidia(sm), n=20000, batch=1, dtype=dtype).kernels}
    hopper = sm == 90 and dtype == F32
    assert names == {"prepare"} | ({"hopper_panel", "hopper_update"} if hopper else {"ryuko_panel", "split_update"})


def test_only_deep_float64_updates_take_tall_tiles():
    launches = program_for("gluon", plain_factor(1, 16384, F64, META), Setup(nvidia(90))).launches
    updates = [given for kernel, _, given in launches if kernel.__name__ == "split_update"]
    assert {(32 * (each["first"] - each["start"]) >= 4096, each["HEIGHT"]) for each in updates} == {(0, 64), (1, 128)}


@pytest.mark.parametrize(
    "n, line, offset, dtype, stages",
    [(64, 64, 0, F32, None), (65, 80, 0, F32, 1), (64, 65, 0, F32, 1), (64, 64, 1, F32, 1), (65, 65, 0, F64, None)],
)
def test_an_unaligned_tf32_product_is_not_pipelined(n, line, offset, dtype, stages):
    A, B = View.empty((1, n, n), dtype, META), View((1, n, n), (n * line, line, 1), dtype, META, offset)
    _, _, given = Portable(Setup(nvidia(90)), 1, A).product(A, B, A, 1.0, "whole", False)
    assert given.get("num_stages") == stages


@pytest.mark.parametrize(
    "device, dtype, arithmetic",
    [(nvidia(75), F32, "ieee"), (nvidia(80), F32, "tf32x3"), (AMD, F32, "bf16x6"), (nvidia(90), F64, "ieee")],
)
def test_portable_products_are_never_plain_tf32(device, dtype, arithmetic):
    assert Portable(Setup(device), 1, View.empty((1, 64, 64), dtype, META)).dot_arithmetic == arithmetic


@pytest.mark.parametrize(
    "device, tier, text",
    [
        (CPU, "gluon", "not cpu. Move A"),
        (CPU, "triton", "TRITON_INTERPRET=1"),
        (replace(CPU, interpreted=True, numpy=(2, 4)), "triton", "numpy<2.4"),
        (AMD, "gluon", "not gfx942"),
        (NO_GLUON, "gluon", "Install Triton 3.6"),
    ],
)
def test_a_pinned_tier_never_falls_back(device, tier, text):
    with pytest.raises(dispatch.TierUnavailable, match=text):
        select(device, tier=tier)


def test_compile_failure_falls_back_and_warns_once(broken_kernels):
    broken_kernels.add("ryuko_panel")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        records = [select(nvidia(90), n, compiles=True) for n in (200, 201, 32)]
    assert [record.tier for record in records] == ["triton", "triton", "gluon"]
    assert "ptxas refused ryuko_panel" in records[0].refusals[0].reason
    assert "\n" not in str(records[0])
    assert ["ptxas refused" in str(warning.message) for warning in caught] == [True]


def test_compile_failure_of_a_pinned_tier_keeps_its_cause(broken_kernels):
    broken_kernels.add("one_a_lane")
    with pytest.raises(dispatch.TierUnavailable, match="failed to compile") as raised:
        select(nvidia(90), 8, tier="gluon", compiles=True)
    assert "at 3:4" in str(raised.value.__cause__)


def test_missing_triton_on_a_gpu_is_warned_about():
    with pytest.warns(RuntimeWarning, match="Install Triton"):
        assert select(NO_TRITON).tier == "torch"


def test_every_field_of_a_call_changes_its_key(monkeypatch):
    """The cache is the real one, and its plan for a call is the call that the planner saw."""
    monkeypatch.setattr(execution, "plan_for", execution.cached(lambda call: call))
    plain, other, unaligned = torch.zeros(2, 8, 8), torch.zeros(2, 8, 8), torch.zeros(129)[1:].view(2, 8, 8)

    def key(A=plain, out=other, op=FACTOR, name="cholesky", upper=False, precision="full", tier=None, sizes=None):
        call = execution.plan(op, (A, sizes), (name, upper, precision, tier), out)
        fields = {field: getattr(call, field) for field in Call._fields if field not in ("inputs", "options")}
        fields |= {field: value for field, value in vars(call.matrix).items() if field != "memory"}
        return fields | dict(zip(("name", "upper", "precision"), call.options, strict=True), sizes=call.inputs[1])

    changes = [
        ("op", key(op=OPS["solve"])), ("name", key(name="cholesky_ex")), ("shape", key(plain[:1])),
        ("dtype", key(plain.double())), ("device", key(plain.to("meta"))), ("strides", key(plain.mT)),
        ("offset", key(unaligned)), ("out", key(out=None)), ("out", key(out=other.mT)), ("out", key(out=unaligned)),
        ("upper", key(upper=True)), ("precision", key(precision="other")), ("tier", key(tier="gluon")),
        ("sizes", key(sizes=torch.tensor([1, 2]))),
    ]  # fmt: skip
    assert {name for name, _ in changes} == set(key()) - {"conjugated"}
    assert key(plain.cfloat().conj()) == key(plain.cfloat()) | {"conjugated": True} != key(plain.cfloat())
    assert key(plain.clone()) == key()
    for name, changed in changes:
        assert [field for field, value in key().items() if changed[field] != value] == [name]


@pytest.mark.slow
@pytest.mark.parametrize("when", ["earlier on the path", "later on the path", "imported first", "added afterwards"])
def test_another_triton_kernels_neither_hides_ours_nor_is_hidden(when, tmp_path):
    (tmp_path / "triton_kernels").mkdir()
    (tmp_path / "triton_kernels/__init__.py").write_text("OWNER = 'other'")
    (tmp_path / "triton_kernels/matmul.py").write_text("")
    code = f"""
import sys
when, other = {when!r}, {str(tmp_path)!r}
if when != "added afterwards":
    sys.path.insert(len(sys.path) if when == "later on the path" else 0, other)
if when == "imported first":
    import triton_kernels
import torch
from dispatch.runtime import capabilities
from dispatch.call import OPS, Sample
from dispatch.cli import survey
device = capabilities.of_arch("sm_90")
inverse = OPS["cholesky_inverse"].plain(2, 3, None, torch.float32, torch.device("meta"), False)
jobs = survey.distinct_jobs([Sample("gluon", inverse)], device)
print(device.import_errors, [job.launch()[0].__name__ for job in jobs])
if when == "earlier on the path":  # a worker imports the kernels for itself
    (result,) = survey.compile_jobs(jobs[:1])
    assert "error" not in result and result == survey.compile_job(jobs[0]), result
assert ("triton_kernels" in sys.modules) == (when == "imported first")
sys.path.append(other)
import triton_kernels.matmul
print(triton_kernels.OWNER, hasattr(triton_kernels, "cholesky"))
"""
    result = python("-c", code)
    assert result.stdout == "() ['identity', 'tiny_solve', 'tiny_product']\nother False\n", result.stderr


def test_import_loads_neither_triton_nor_cuda():
    code = (
        "import sys, torch, dispatch; print(torch.cuda.is_initialized(), {'triton', 'gluon_kernels'} & {*sys.modules})"
    )
    assert python("-c", code).stdout == "False set()\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "missing, tiers",
    [
        ("triton", ["gluon", "triton"]),
        ("triton.experimental.gluon", ["gluon"]),
        ("triton_kernels.cholesky", ["gluon", "triton"]),
        ("dispatch.runtime.compiler", ["gluon", "triton"]),
    ],
)
def test_a_missing_module_is_a_refusal(missing, tiers):
    code = f"""
import sys; sys.modules[{missing!r}] = None
import torch, dispatch
from dispatch.runtime import capabilities
print([tier for tier, _ in capabilities.of_arch("sm_90").import_errors], dispatch.cholesky(4 * torch.eye(1)))
"""
    result = python("-c", code)
    assert result.stdout == f"{tiers} tensor([[2.]])\n", result.stderr


@pytest.mark.parametrize(
    "device, shape, pinned, tier",
    [
        (AMD, (1, 4096, 4096), None, "torch"),
        (AMD, (256, 128, 1), None, "torch"),
        (AMD, (256, 128, 1), "triton", "triton"),
        (AMD, (256, 128, 128), None, "triton"),
        (AMD, (1, 32, 1), None, "triton"),
        (nvidia(90), (1, 4096, 1), None, "gluon"),
    ],
)
def test_the_portable_tier_leaves_the_solves_that_it_would_lose_to_torch(device, shape, pinned, tier):
    def record_of(op, *options):
        call = OPS[op].plain(*shape, F32, META, *options)._replace(tier=pinned)
        return selection.select(call, Setup(device, emulated=True)).record

    record, whole = record_of("cholesky_solve", False), record_of("solve", "solve")
    assert record.tier == tier
    assert ("slower than torch" in str(record)) == (tier == "torch")
    assert whole.tier != "torch"
    assert (("linalg.solve_triangular", "torch") in whole.kernels) == (tier == "torch")


@pytest.mark.parametrize(
    "device, dtype, op, shape, tier",
    [
        (nvidia(90), torch.complex64, "cholesky", (1, 512, None), "gluon"),
        (nvidia(90), torch.complex128, "cholesky", (1, 512, None), "torch"),
        (nvidia(90), torch.complex128, "cholesky", (1, 32, None), "gluon"),
        (nvidia(90), torch.complex128, "cholesky", (2, 512, None), "gluon"),
        (nvidia(90), torch.complex128, "cholesky_solve", (1, 4096, 4096), "torch"),
        (nvidia(90), torch.complex128, "cholesky_solve", (1, 4096, 4), "gluon"),
        (nvidia(90), torch.complex64, "product", (64, 16, 16), "gluon"),
        (nvidia(90), torch.complex64, "product", (64, 17, 16), "torch"),
        (AMD, torch.complex64, "cholesky", (1, 16, None), "triton"),
        (AMD, torch.complex64, "cholesky", (1, 32, None), "torch"),
        (AMD, torch.complex64, "cholesky", (4096, 32, None), "triton"),
        (AMD, torch.complex64, "cholesky", (4096, 33, None), "torch"),
        (AMD, torch.complex64, "cholesky_solve", (4096, 32, 1), "torch"),
    ],
)
def test_complex_calls_that_would_lose_go_to_torch(device, dtype, op, shape, tier):
    options = {"cholesky": (op, False, "full"), "cholesky_solve": (False,), "product": (1.0, "whole", False)}[op]
    call, setup = OPS[op].plain(*shape, dtype, META, *options), Setup(device, emulated=True)
    record = selection.select(call, setup).record
    assert record.tier == tier
    assert ("slower than torch for complex" in str(record)) == (tier == "torch")
    assert selection.select(call._replace(tier="triton"), setup).record.tier == "triton"


def test_complex_members_that_share_a_matrix_count_as_one():
    solve, setup = (
        OPS["cholesky_solve"].plain(64, 2048, 32, torch.complex128, META, False),
        Setup(nvidia(90), emulated=True),
    )
    shared = solve._replace(inputs=(solve.matrix[0], solve.inputs[1]))
    assert [selection.select(call, setup).record.tier for call in (solve, shared)] == ["gluon", "torch"]
