"""Records, `explain`, `use_tier`, and the inputs that go to the torch tier."""

import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dispatch
from dispatch.tiers.configs import GluonConfig
from tests.support import ROUTES, each, running, spd


def in_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


@each(ROUTES)
def test_explain_gives_the_calls_record_and_writes_nothing(route):
    A = route.spd(batch=1)
    before = A.clone()
    with route.running() as records:
        expected = dispatch.explain(A, out=A)
        assert not records
        assert torch.equal(A, before)
        dispatch.cholesky(A, out=A)
    assert records == [expected] == [dispatch.last_record()]


def test_record_is_complete_immutable_and_one_line():
    A = spd("wishart", 1, 132)
    with running("gluon") as records:
        dispatch.cholesky_ex(A)
    (record,) = records
    assert (record.op, record.shape, record.dtype, record.device) == ("cholesky_ex", (1, 132, 132), A.dtype, A.device)
    assert (record.precision, record.refusals, record.details) == ("full", (), {})
    assert record.kernels == (("prepare", "gluon"), ("ryuko_panel", "gluon"))
    assert (
        str(record) == f"cholesky_ex 1x132x132 float32 on {A.device}, full precision: gluon tier [prepare, ryuko_panel]"
    )
    assert {pickle.loads(pickle.dumps(record))} == {record}
    assert record.config["panel_width"] >= 256
    with pytest.raises(dataclasses.FrozenInstanceError):
        record.tier = "torch"
    with pytest.raises(TypeError):
        record.config["cohort_rows"] = 1


def test_last_record_is_per_thread_and_recording_is_not():
    with dispatch.recording() as outer:
        dispatch.cholesky(torch.eye(1))
        with dispatch.recording() as inner:
            in_thread(dispatch.cholesky, torch.eye(2))
        assert dispatch.last_record().shape == (1, 1)
        assert in_thread(dispatch.last_record) is None
        dispatch.cholesky(torch.eye(3))
    dispatch.cholesky(torch.eye(4))
    assert [record.shape[0] for record in outer] == [1, 2, 3]
    assert [record.shape[0] for record in inner] == [2]


def test_use_tier_is_a_default_for_this_context_only():
    A = torch.eye(2)
    with dispatch.use_tier("gluon"):
        with pytest.raises(dispatch.TierUnavailable):
            dispatch.cholesky(A)
        assert dispatch.explain(A, tier="torch").refusals == ()
        assert in_thread(dispatch.explain, A).tier == "torch"
        with dispatch.use_tier(None):
            assert dispatch.explain(A).tier == "torch"
    assert len(dispatch.explain(A).refusals) == 2


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@pytest.mark.parametrize("upper", [False, True])
def test_complex_input(dtype, upper):
    skew = spd("wishart", 2, 5, seed=1).tril(-1) / 8
    A = ((spd("ar1", 2, 5) + 2 * torch.eye(5, device=skew.device)) + 1j * (skew - skew.mT)).to(dtype).conj()
    factor = dispatch.cholesky(A, upper=upper)
    assert dispatch.last_record().tier == dispatch.explain(A.real.contiguous()).tier
    assert factor.is_contiguous()
    torch.testing.assert_close(factor.mH @ factor if upper else factor @ factor.mH, A)


def test_meta_input():
    L = dispatch.cholesky(torch.empty(2, 5, 5, device="meta"))
    assert (L.shape, L.is_meta, dispatch.last_record().tier) == ((2, 5, 5), True, "torch")


def test_a_call_in_pieces_records_the_kernels_of_the_pieces():
    A = spd("wishart", 4, 260).view(2, 2, 260, 260)
    out = A.new_empty(2, 3, 260, 260)[:, :2]
    with running("gluon", GluonConfig(panel_width=256, panel_area=2 * 260 * 260)) as records:
        assert len(dispatch.explain(A).kernels) == 3
        dispatch.cholesky(A, out=out)
        assert records == [dispatch.explain(A, out=out)]
    assert (records[0].shape, [kernel.name for kernel in records[0].kernels]) == (A.shape, ["prepare", "ryuko_panel"])
