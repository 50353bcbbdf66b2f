"""Which GPUs get the portable `packed_update`, and the route of sm_100, run on whichever GPU there is."""

import json
from dataclasses import replace

import pytest
import torch

import dispatch
from dispatch.ops.factor import plain_factor
from dispatch.planning import plans
from dispatch.runtime import capabilities, runners
from dispatch.runtime.capabilities import Capabilities
from dispatch.tiers import tuning
from dispatch.tiers.configs import NEVER, GluonConfig, Setup
from tests.support import DEVICE, GPU, SM, assert_factor, large, spd
from tools import tune
from tools.hard_matrices import HARD_FAMILIES, hard_batch
from tools.matrices import FAMILIES

pytestmark = pytest.mark.usefixtures("fresh_caches")
META = torch.device("meta")
B200 = Capabilities("cuda", "sm_100", "NVIDIA B200", triton=(3, 9))


def launches_for(device, tier="gluon", configs=(), n=16384, dtype=torch.float32, **options):
    return plans.program_for(tier, plain_factor(1, n, dtype, META, **options), Setup(device, configs)).launches


def kernels_for(*arguments, **options):
    return {kernel.__name__ for kernel, _, _ in launches_for(*arguments, **options)}


def test_sm_100_keeps_its_panel_and_takes_the_portable_update():
    assert kernels_for(B200) == kernels_for(B200, ragged=True) == {"prepare", "ryuko_panel", "packed_update"}


@pytest.mark.parametrize(
    "device, options",
    [
        (B200, dict(dtype=torch.float64)),
        (B200, dict(precision="fast")),
        (B200, dict(n=2048)),
        (replace(B200, triton=(3, 6)), {}),
        (replace(B200, triton=(3, 8)), dict(configs=(GluonConfig(portable_depth=1),))),
        *[(Capabilities("cuda", arch, triton=(3, 9)), {}) for arch in ("sm_80", "sm_90", "sm_120")],
    ],
)
def test_other_work_stays_on_gluon(device, options):
    assert "packed_update" not in kernels_for(device, **options)


def test_the_tuner_can_turn_it_off(own_tables):
    default = tuning.config_for("gluon", 1, 16384, torch.float32, Setup(B200))
    best = tune.descend(default, lambda config: 1 + (config.portable_depth != NEVER))
    entry = {"tier": "gluon", "dtype": "float32", "batch": [1, None], "n": [1, None], "config": vars(best)}
    own_tables.mkdir()
    tuning.own_table(B200).write_text(json.dumps({"version": 1, "entries": [entry]}))
    tuning.entries_for.cache_clear()
    assert kernels_for(B200) == {"prepare", "ryuko_panel", "split_update"}


@pytest.mark.parametrize("triton, from_zero", [((3, 6), True), ((3, 8), True), ((3, 9), False)])
def test_an_older_triton_gets_products_that_start_from_zero(triton, from_zero):
    launches = launches_for(replace(B200, triton=triton), "triton", n=512)
    assert {given["FROM_ZERO"] for _, _, given in launches if "FROM_ZERO" in given} == {from_zero}


def test_products_that_start_from_zero_are_right(monkeypatch):
    monkeypatch.setattr(Capabilities, "wastes_tensor_memory", True)
    A = spd("graded", 1, 132)
    assert_factor(A, *dispatch.cholesky_ex(A, tier="triton"))


def test_without_tensor_cores_there_is_no_packed_copy(monkeypatch):
    monkeypatch.setattr(Capabilities, "lacks_tensor_cores", True)
    A = spd("graded", 1, 100)
    L, info = dispatch.cholesky_ex(A, tier="triton")
    assert {kernel.name for kernel in dispatch.last_record().kernels} == {"factor_column", "dot_update"}
    assert_factor(A, L, info)


@large
@pytest.mark.skipif(not GPU or SM < 90, reason="the plan of sm_100 needs a GPU with dependent launches")
@pytest.mark.parametrize("n, tier, triton", [(4999, "gluon", (3, 9)), (8192, "gluon", (3, 9)), (999, "triton", (3, 6))])
def test_the_plan_of_sm_100_is_right_on_this_gpu(n, tier, triton):
    """The very launches that a B200 would get, compiled for the GPU that is here."""
    here = capabilities.of_device(DEVICE)
    if here.wastes_tensor_memory and tier == "gluon":
        pytest.skip("with this Triton the route is off")
    program = plans.program_for(tier, plain_factor(1, n, torch.float32, DEVICE), Setup(replace(B200, triton=triton)))
    assert "packed_update" in {kernel.__name__ for kernel, _, _ in program.launches}
    run = runners.native_runner(program, DEVICE, here)
    for family in (*FAMILIES, *HARD_FAMILIES):
        A = spd(family, 1, n) if family in FAMILIES else hard_batch(family, 1, n, torch.float32, DEVICE)[0]
        L, info = run((A, None))
        assert_factor(A, L, info)
        assert torch.equal(run((A, None))[0], L)
