"""Run one route of one tier, on the GPU if there is one, and check that it was the one that ran."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch

import dispatch
from dispatch import drop_in
from dispatch.planning import selection
from dispatch.runtime import capabilities
from dispatch.runtime.capabilities import Capabilities
from dispatch.tiers import tuning
from dispatch.tiers.configs import (
    AT_ANY_SIZE,
    EVERY_VARIANT,
    IN_SHARED_WARPS,
    IN_WARPS,
    Batches,
    GluonConfig,
    SolveConfig,
    TritonConfig,
)
from tools import matrices

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")
SM = capabilities.of_device(DEVICE).sm if GPU else 90
H100 = Capabilities("cuda", "sm_90", triton=(3, 6))
META = torch.device("meta")
REAL, COMPLEX = (torch.float32, torch.float64), (torch.complex64, torch.complex128)
ROOT = Path(__file__).parents[1]
# Once `torch.compile` has run, Triton is pointed at torch's own ptxas, which may lack the oldest architectures.
NOT_INHERITED = {"TRITON_INTERPRET", *{"TRITON_PTXAS_PATH"} - set(os.environ)}

needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
large = pytest.mark.xdist_group("large")  # one at a time, since each may take tens of gigabytes


def require_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes << 30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


def clear_caches():
    selection.forget_plans()
    selection.warn_once.cache_clear()
    tuning.entries_for.cache_clear()


def spd(family, batch, n, dtype=torch.float32, seed=0):
    return matrices.spd(family, batch, n, dtype, seed, DEVICE)


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


@contextmanager
def assuming(setup):
    """Plan every call inside the block for this device and these configs."""
    selection.ASSUMED.append(setup)
    selection.forget_plans()
    try:
        yield
    finally:
        selection.ASSUMED.pop()
        selection.forget_plans()


def with_configs(*configs):
    """Plan with these in place of the tuned or default ones, and otherwise as before."""
    setup = selection.setup_for(DEVICE)
    return assuming(setup._replace(configs=(*configs, *setup.configs)))


@contextmanager
def running(tier, config=None):
    """Pin a tier, and optionally its numbers. With no GPU, Gluon runs on the stand-in as if on an H100."""
    if tier == "gluon" and SM < 80:
        pytest.skip("the Gluon tier needs an NVIDIA GPU of sm_80 or newer")
    with ExitStack() as stack:
        if tier == "gluon" and not GPU:
            from tests.harness import gluon_on_cpu

            stack.enter_context(assuming(selection.setup_for(DEVICE)._replace(device=H100, emulated=True)))
            stack.enter_context(mock.patch.object(gluon_on_cpu.GluonJITFunction, "run", gluon_on_cpu.run))
        if config is not None:
            stack.enter_context(with_configs(config))
        clear_caches()
        stack.callback(clear_caches)
        records = stack.enter_context(dispatch.recording())
        with dispatch.use_tier(tier):
            yield records
        assert records
        assert {record.tier for record in records} == {tier}


def reduced_at_any_size():
    """Cheaper arithmetic wherever the kernels have it, and not just where it pays."""
    return with_configs(AT_ANY_SIZE)


@contextmanager
def installed(**options):
    """With no GPU, the same replacements go behind torch's CPU operators."""
    with mock.patch.object(drop_in, "DISPATCH_KEY", DEVICE.type.upper()), dispatch.install(**options):
        yield


@contextmanager
def lowered_precision():
    """Everything that tells torch that it may cut corners: TF32 and autocast."""
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(DEVICE.type):
            yield
    finally:
        torch.set_float32_matmul_precision(previous)


FOR_FEW_MATRICES = "one_q4_128", "ryuko_panel"  # up to n = 144, a large batch would leave them


@dataclass(frozen=True)
class Route:
    """An order, with partial tiles, at which a tier reaches `kernel`."""

    tier: str
    kernel: str
    n: int
    dtype: torch.dtype = torch.float32
    config: object = None
    label: str = ""

    def __str__(self):
        return "-".join(filter(None, (self.kernel, self.label, str(self.dtype).removeprefix("torch."))))

    @contextmanager
    def running(self):
        if self.kernel.startswith("hopper") and SM != 90:
            pytest.skip(f"{self.kernel} is for sm_90")
        at_any_batch = [Batches(a_cta_each=1 << 40, a_warp_each=1 << 40)] * (self.kernel in FOR_FEW_MATRICES)
        with running(self.tier, self.config) as records, with_configs(EVERY_VARIANT, *at_any_batch):
            yield records
        self.assert_ran(records)

    def assert_ran(self, records):
        home = "triton" if self.kernel == "packed_update" else self.tier  # which the Gluon tier borrows
        assert all((self.kernel, home) in record.kernels for record in records)

    def factor(self, A, **options):
        with self.running():
            return dispatch.cholesky_ex(A, **options)

    def spd(self, family="wishart", batch=2, seed=0):
        return spd(family, batch, self.n, self.dtype, seed)


def narrow(**numbers):
    """Panels as narrow as they may be, so that a small matrix needs updates."""
    return GluonConfig(panel_width=256, panel_area=0, cohort_rows=520, **numbers)


def in_blocks(**numbers):
    return GluonConfig(block_order=1, block_area=0, block_bytes=0, cohort_rows=620, **numbers)


KERNEL_ROUTES = [
    Route("gluon", "one_a_lane", 7),
    Route("gluon", "eight_q4", 14),
    Route("gluon", "four_q4", 28),
    Route("gluon", "four_q4", 35, config=IN_SHARED_WARPS, label="40"),
    Route("gluon", "two_q4_64", 60, config=IN_SHARED_WARPS),
    Route("gluon", "one_a_warp", 68, config=IN_WARPS),
    Route("gluon", "one_q4_128", 50, label="64"),
    Route("gluon", "one_q4_128", 100),
    Route("gluon", "ryuko_panel", 132),
    Route("gluon", "hopper_panel", 292, config=in_blocks()),
    Route("gluon", "hopper_panel", 300, config=in_blocks(block_width=256, alone_rows=0), label="halved"),
    Route("gluon", "split_update", 260, config=narrow(hopper_depth=1000)),
    Route("gluon", "hopper_update", 260, config=narrow(), label="128"),
    Route("gluon", "hopper_update", 260, config=narrow(tall_depth=1), label="256"),
    Route("gluon", "packed_update", 260, config=narrow(portable_depth=1), label="sm_100"),
    Route("gluon", "eight_q4", 7, torch.float64, label="8"),
    Route("gluon", "eight_q4", 11, torch.float64),
    Route("gluon", "four_q4", 28, torch.float64),
    Route("gluon", "one_a_warp", 38, torch.float64, config=IN_WARPS),
    Route("gluon", "one_q4_128", 50, torch.float64, label="64"),
    Route("gluon", "one_q4_128", 100, torch.float64),
    Route("gluon", "ryuko_panel", 132, torch.float64),
    Route("gluon", "split_update", 260, torch.float64, config=narrow()),
    Route("gluon", "split_update", 292, torch.float64, config=narrow(tall_depth=1), label="tall"),
    Route("triton", "factor_block", 12),
    Route("triton", "factor_block", 12, torch.float64),
    Route("triton", "packed_update", 132, config=TritonConfig()),
    Route("triton", "dot_update", 68, torch.float64, config=TritonConfig()),
]
ROUTES = [*KERNEL_ROUTES, Route("torch", "linalg.cholesky_ex", 12)]


@dataclass(frozen=True)
class ReducedRoute(Route):
    """The same in reduced arithmetic, which is its label. A call has to ask for that precision."""

    @contextmanager
    def running(self):
        if self.label.startswith("coarse") and SM not in capabilities.NATIVE_FP8:
            pytest.skip("this GPU has no fp8")
        with reduced_at_any_size(), super().running() as records:
            yield records
        assert records[0].details["arithmetic"] == self.precision

    @property
    def precision(self):
        return self.label.partition("-")[0]

    def factor(self, A, **options):
        return super().factor(A, precision=self.precision, **options)


def in_both_precisions(kernel, n, config, label=""):
    return [ReducedRoute("gluon", kernel, n, config=config, label=name + label) for name in ("fast", "coarse")]


REDUCED_ROUTES = [
    *in_both_precisions("hopper_panel", 420, in_blocks(alone_rows=0)),
    *in_both_precisions("hopper_update", 420, in_blocks(block_width=256, tall_depth=1), "-256"),
    *in_both_precisions("hopper_update", 292, narrow(), "-128"),
    *in_both_precisions("split_update", 292, narrow(hopper_depth=1000)),
    ReducedRoute("triton", "packed_update", 132, config=TritonConfig(), label="fast"),
]


@dataclass(frozen=True)
class SolveRoute(Route):
    """The same for a solve of this many columns. Not every operation at that shape reaches the kernel."""

    columns: int = 1

    def assert_ran(self, records):
        assert self.kernel in {kernel.name for record in records for kernel in record.kernels}

    def system(self, family="wishart", batch=2, seed=0):
        """A, its factor, and a B whose rows are in the units of A's."""
        A = self.spd(family, batch, seed)
        units = A.diagonal(dim1=-2, dim2=-1).real.sqrt()[..., None]
        return A, torch.linalg.cholesky(A).contiguous(), units * normal(batch, self.n, self.columns, dtype=self.dtype)


def in_both_dtypes(tier, kernel, n, columns, config=None, label=""):
    return [SolveRoute(tier, kernel, n, dtype, config, label, columns) for dtype in (torch.float32, torch.float64)]


def halved(rows, **numbers):
    return SolveConfig(panel_rows=rows, panel_entries=0, vector_entries=0, cohort_chains=3, **numbers)


IN_TILES = dict(large_entries=0, large_depth=0)
TRIANGULAR_ROUTES = [
    *in_both_dtypes("gluon", "vector_solve", 28, 9, SolveConfig(vector_columns=9), label="tile"),
    *in_both_dtypes("gluon", "vector_solve", 100, 3, SolveConfig(vector_columns=3)),
    *in_both_dtypes("gluon", "tile_solve", 28, 36, label="tile"),
    *in_both_dtypes("gluon", "tile_solve", 100, 36, halved(128)),
    SolveRoute("gluon", "dot_update", 68, config=halved(64), label="halved", columns=36),
    SolveRoute("gluon", "hopper_product", 260, config=halved(160, **IN_TILES), columns=132),
    *in_both_dtypes("gluon", "tile_product", 260, 132, halved(160, product_depth=1000, **IN_TILES)),
    *in_both_dtypes("triton", "tiny_solve", 7, 5),
    *in_both_dtypes("triton", "substitute", 13, 3),
    *in_both_dtypes("triton", "dot_update", 36, 5, label="solve"),
    SolveRoute("torch", "linalg.solve_triangular", 12, columns=3),
]
# Those that can factor on the way.
FUSED_ROUTES = [
    *in_both_dtypes("gluon", "solve_q4", 11, 1, label="11"),
    *in_both_dtypes("gluon", "solve_q4", 28, 6, label="28"),
    *in_both_dtypes("gluon", "solve_q4", 35, 1, label="35"),
    *in_both_dtypes("gluon", "solve_q4", 60, 2, label="60"),
    *in_both_dtypes("gluon", "tiny_solve", 7, 5, label="fused"),
    *in_both_dtypes("triton", "eliminate", 13, 1, label="13"),
    *in_both_dtypes("triton", "eliminate", 40, 9, label="40"),
]


def each(routes, always=False):
    """Tests of one route share a process, so that it compiles its kernels once.

    On a CPU a route of many tiles takes seconds, so it waits for --slow unless the test is `always` to run it.
    """

    def marks(route):
        costly = route.n > (128 if route.tier == "gluon" else 32)
        return [pytest.mark.xdist_group(str(route)), *[pytest.mark.slow] * (costly and not always)]

    return pytest.mark.parametrize(
        "route", [pytest.param(route, id=str(route), marks=marks(route)) for route in routes]
    )


def architectures(*names):
    """Only sm_100 is compiled for without --slow."""
    marked = [pytest.param(name, marks=[pytest.mark.slow] * (name != "sm_100")) for name in names]
    return pytest.mark.parametrize("arch", marked)


def assert_factor(A, L, info=None):
    """L is lower triangular, has a positive diagonal, and keeps the accuracy promise."""
    assert (L.shape, L.dtype, L.device) == (A.shape, A.dtype, A.device)
    assert not L.triu(1).any()
    assert ((diagonal := L.diagonal(dim1=-2, dim2=-1)).real > 0).all()
    assert torch.equal(diagonal, diagonal.conj())
    assert matrices.error(A, L) <= matrices.promised_error(A, matrices.error(A, torch.linalg.cholesky_ex(A).L))
    if info is not None:
        assert (info.shape, info.dtype) == (A.shape[:-2], torch.int32)
        assert not info.any()


def assert_reduced(A, L, arithmetic):
    """The same for the promise of a reduced precision."""
    assert (L.shape, L.dtype, L.device) == (A.shape, A.dtype, A.device)
    assert not L.triu(1).any()
    assert (L.diagonal(dim1=-2, dim2=-1) > 0).all()
    assert matrices.distance(A, L) <= matrices.COARSE_DISTANCE
    assert arithmetic == "coarse" or matrices.error(A, L) <= matrices.FAST_ERROR


def pairs_among_small_entries(n, least):
    """Two matrices whose entries are down to `least` of their row's norm, but for pairs of strongly tied variables.

    There a small entry of L is multiplied by a large one, so the digits that it loses in split fp16 show in R.
    """
    A = (1.5 + normal(2, n, n).abs() / 16).tril(-1) * least
    late = torch.arange(n - n // 2, n, 3, device=DEVICE)
    A[0, late, late - n // 2], A[1, late, late - n // 2] = -0.98, -0.6
    return A + A.mT + torch.eye(n, device=DEVICE)


def assert_solution(M, X, B, theirs):
    """M X = B, within the promise that torch's solution sets."""
    assert (X.shape, X.dtype, X.device) == (theirs.shape, theirs.dtype, theirs.device)
    assert matrices.residual(M, X, B) <= matrices.promised_residual(matrices.residual(M, theirs, B))


def python(*arguments, timeout=1800, **environment):
    """Run Python in the checkout, outside the interpreter, which cannot share a process with the compiler."""
    inherited = {name: value for name, value in os.environ.items() if name not in NOT_INHERITED}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=ROOT, env=inherited | environment, capture_output=True, text=True, timeout=timeout
    )
