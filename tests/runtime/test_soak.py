"""Many random calls at once: see `soak`."""

import fcntl
import json

import pytest
import torch

import dispatch
from tests.harness import soak
from tests.support import DEVICE, GPU, installed, large, needs_gpu, python, running


@large
def test_soak(trust):
    fcntl.flock(trust, fcntl.LOCK_EX)  # the sanitizer would have to share the GPU's time with the busy stream
    result = python("-m", "tests.harness.soak", 2500, timeout=None)
    assert result.returncode == 0, result.stderr
    print(result.stdout)
    report = json.loads(result.stdout)
    assert report["calls"] == 20_000
    assert report["growth"]["gpu_bytes"] <= 0
    assert report["growth"]["host_bytes"] <= 32 << 20  # the C allocator's free lists move by a few MiB
    assert report["growth"]["python_objects"] <= 2000  # which plans are cached depends on the threads' order


@needs_gpu
@pytest.mark.parametrize("tier", ["gluon", "triton"])
def test_ever_new_shapes_do_not_accumulate(tier):
    """The soak's second pass repeats its shapes, so it cannot see a cache without a bound. Ours hold 1,024 entries."""

    def objects_after(batches):
        for batch in batches:
            A = torch.eye(4, device=DEVICE).repeat(batch, 1, 1)
            dispatch.cholesky_solve(A, dispatch.cholesky(A, out=A.clone()))
            torch.cholesky_solve(A, torch.linalg.cholesky(A))
            assert {record.tier for record in records} == {tier}
            del records[:-1]
        return soak.python_objects()

    with running(tier) as records, installed():
        full = objects_after(range(1, 1100))
        assert objects_after(range(1100, 2200)) - full < 500


@pytest.mark.skipif(GPU, reason="checks the soak itself, on the torch tier")
class TestTheSoakItself:
    def test_passes(self):
        assert soak.soak(40)["calls"] == 320

    @pytest.mark.parametrize("from_call, text", [(0, "Case"), (7, "the bits differ")])
    def test_sees_a_wrong_result(self, from_call, text, monkeypatch):
        right, calls = dispatch.cholesky_solve, iter(range(1000))
        monkeypatch.setattr(
            dispatch, "cholesky_solve", lambda *given: right(*given) * (1.01 - 0.01 * (next(calls) < from_call))
        )
        monkeypatch.setattr(
            soak,
            "draw_case",
            lambda seed: soak.Case(seed, "cholesky_solve", "torch", torch.float32, 2, 9, 3, "rows", False, None, 0, 0),
        )
        with pytest.raises(AssertionError, match=text):
            soak.soak(1)
