"""The probe, the benchmark and the demonstration, as their users call them."""

import json
import re

import pytest
import torch

import dispatch
from dispatch.cli import command_line, probe
from dispatch.cli.survey import distinct_jobs
from dispatch.ops.factor import FACTOR
from dispatch.runtime.capabilities import Capabilities
from tests.support import DEVICE, GPU, SM, python
from tools import bench, demo, family, measure, orders, steps

BEST_TIER = "torch" if not GPU else "gluon" if SM >= 80 else "triton"


def factorizations(where, device):
    return list(FACTOR.samples(torch.float32, where, device))


def test_probe_of_this_machine():
    result = python("-m", "dispatch", "--json", "--require", "gluon")
    report = json.loads(result.stdout)
    tiers = report["targets"][0]["tiers"]
    assert next(tier["tier"] for tier in tiers if tier["available"]) == BEST_TIER
    assert all(kernel["ran"] and not kernel["error"] for tier in tiers for kernel in tier["kernels"])
    assert report["software"]["torch"].startswith(torch.__version__.split("+")[0])
    assert result.returncode == (BEST_TIER != "gluon")
    assert ("The gluon tier is unavailable" in result.stderr) == (BEST_TIER != "gluon")


def test_reports_give_the_version_of_the_code_that_runs(monkeypatch):
    monkeypatch.setattr(probe.metadata, "distributions", lambda name: [])
    assert probe.versions()["gluon-cholesky"] == dispatch.__version__


def test_probe_reports_a_kernel_that_does_not_fit(monkeypatch, capsys):
    device = Capabilities("cuda", "sm_120", triton=(3, 6))
    jobs = distinct_jobs(factorizations(torch.device("meta"), device)[:1], device)
    monkeypatch.setattr(command_line.capabilities, "of_arch", lambda arch: device)
    monkeypatch.setattr(probe, "distinct_jobs", lambda *_: jobs)
    monkeypatch.setattr(probe, "compile_jobs", lambda _: [{"registers": 211, "shared_bytes": 100 << 10}])
    assert command_line.main(["--arch", "sm_120", "--require", "gluon"]) == 1
    out, err = capsys.readouterr()
    assert "211" in out
    assert "one_a_lane failed" in err


def test_probe_names_instructions_and_reports_too_much_tensor_memory(monkeypatch, capsys):
    device = Capabilities("cuda", "sm_100", triton=(3, 6))
    jobs = distinct_jobs(factorizations(torch.device("meta"), device)[:2], device)
    results = [{"instructions": ["tcgen05"], "tensor_memory_columns": columns} for columns in (512, 640)]
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(command_line.capabilities, "of_arch", lambda arch: device)
    monkeypatch.setattr(probe, "distinct_jobs", lambda *_: jobs)
    monkeypatch.setattr(probe, "compile_jobs", lambda _: results)
    assert command_line.main(["--arch", "sm_100", "--require", "gluon"]) == 1
    out, _ = capsys.readouterr()
    assert (out.count("tcgen05"), out.count("512 columns of tensor memory")) == (2, 1)


def test_warming_reports_failures(monkeypatch, capsys):
    device = Capabilities("cuda", "sm_100", triton=(3, 6))
    monkeypatch.setattr(command_line.capabilities, "of_arch", lambda arch: device)
    monkeypatch.setattr(command_line, "everyday", lambda *place: factorizations(*place)[1:3])
    monkeypatch.setattr(command_line, "compile_jobs", lambda _: [{}, {"error": "no ptxas"}])
    assert command_line.main(["--arch", "sm_100", "--warm"]) == 1
    assert capsys.readouterr().out == "four_q4 failed for sm_100: no ptxas\n1 of 2 kernels are in Triton's cache.\n"


def test_warming_compiles_the_checks_that_a_first_call_would(monkeypatch):
    compiled = []
    monkeypatch.setattr(command_line, "everyday", lambda *place: factorizations(*place)[4:5])
    monkeypatch.setattr(command_line, "compile_jobs", lambda jobs: compiled.append(jobs) or [{}] * len(jobs))
    for arch in ("sm_90", "sm_100"):
        assert command_line.warm([(Capabilities("cuda", arch, triton=(3, 6)), None)]) == 0
    names = [[job.launch()[0].__name__ for job in jobs] for jobs in compiled]
    assert names == [["one_q4_128"], ["one_q4_128", "known_minus_product"]]


def test_probe_without_cuobjdump_reports_no_registers():
    code = """
import torch, triton
from dispatch.cli import command_line, probe, survey
from dispatch.ops.factor import FACTOR
def missing(knobs):
    raise RuntimeError("Cannot find cuobjdump.exe")
type(triton.knobs.nvidia).cuobjdump = property(missing)
probe.one_of_each = lambda *place: [next(FACTOR.samples(torch.float32, *place))]
probe.compile_jobs = lambda jobs: map(survey.compile_job, jobs)
raise SystemExit(command_line.main(["--arch", "sm_90", "--json", "--require", "gluon"]))
"""
    result = python("-c", code)
    assert result.returncode == 0, result.stderr
    (kernel,) = json.loads(result.stdout)["targets"][0]["tiers"][0]["kernels"]
    assert (kernel["error"], kernel["registers"], kernel["spilled_bytes"]) == (None, None, None)
    assert kernel["shared_bytes"] >= 0


def test_probe_refuses_a_malformed_table(own_tables, fresh_caches, capsys):
    own_tables.mkdir()
    (own_tables / "sm-100.json").write_text('{"version": 1, "entries": [3]}')
    with pytest.raises(SystemExit, match="2"):
        command_line.main(["--arch", "sm_100"])
    assert "sm-100.json is malformed at entry 0" in capsys.readouterr().err


@pytest.mark.parametrize(
    "main, arguments, text",
    [
        (command_line.main, ["--arch", "h100"], "like sm_90"),
        (bench.main, ["--suite", "steps", "--layout", "upper"], "are for the factorization"),
        (bench.main, ["--shape", "2x8", "--precision", "fast", "--dtype", "float64"], "is for float32"),
        (bench.main, ["--suite", "jobs", "--precision", "fast"], "are for the factorization"),
        (bench.main, ["--suite", "jobs", "--dtype", "float64"], "its own dtypes"),
        (bench.main, ["--suite", "jobs", "--job", "kfak"], "invalid choice"),
        (bench.main, ["--suite", "orders", "--dtype", "float64"], "its own dtypes"),
        (bench.main, ["--suite", "orders", "--layout", "upper"], "plain input"),
        (bench.main, ["--job", "kfac"], "Pass --suite jobs"),
        (bench.main, ["--suite", "jobs", "--jax"], "Pass --suite likelihood"),
        (bench.main, ["--shape", "64"], "like 64x256"),
        (bench.main, ["--shape", "0x8"], "like 64x256"),
        (bench.main, ["--shape", "2x8", "--plot", "no/such/folder.png"], "folder that exists"),
    ],
)
def test_bad_command_lines(main, arguments, text, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert text in capsys.readouterr().err


def test_benchmark_of_a_tier_that_cannot_run(monkeypatch, capsys):
    monkeypatch.setattr(bench, "default_device", lambda: torch.device("cpu"))
    with pytest.raises(SystemExit, match="2"):
        bench.main(["--shape", "2x8", "--tier", "gluon"])
    assert "gluon tier cannot run" in capsys.readouterr().err


@pytest.mark.parametrize("layout", measure.LAYOUTS)
def test_benchmark_report(layout, tmp_path, capsys):
    shapes = "--shape", "3x28", "--shape", "40x7"
    assert bench.main([*shapes, "--layout", layout, "--json", "--plot", str(tmp_path / "plot.png")]) == 0
    report = json.loads(capsys.readouterr().out)
    rows = report["rows"]
    assert report["version"] == 1
    assert [(row["batch"], row["n"]) for row in rows] == [(3, 28), (40, 7)]
    assert [(row["tier"], row["faults"]) for row in rows] == [(BEST_TIER, [])] * 2
    first, second = (row["torch_us"] / row["us"] for row in rows)
    assert report["geometric_mean"] == pytest.approx((first * second) ** 0.5, rel=1e-12)
    assert all(0 < row["error"] <= 16 for row in rows)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("factor, faults", [(1, 0), (1.1, 2)])
def test_benchmark_of_reduced_precision(factor, faults, monkeypatch):
    right = dispatch.cholesky_ex

    def scaled(*arguments, **options):
        result = right(*arguments, **options)
        return result._replace(L=result.L * factor)

    monkeypatch.setattr(dispatch, "cholesky_ex", scaled)
    report = bench.benchmark([(3, 28)], "float32", None, "plain", "coarse")
    bench.show(report)
    (row,) = report["rows"]
    assert (report["precision"], row["arithmetic"], len(row["faults"])) == ("coarse", "full", faults)
    assert row["distance"] == pytest.approx(factor**2 - 1, abs=1e-5)


@pytest.mark.parametrize("factor, output", [(1.0001, []), (float("nan"), ["--json"])])
def test_an_inaccurate_row_fails_the_benchmark(factor, output, monkeypatch, capsys):
    right = dispatch.cholesky_ex

    def wrong(*arguments, **options):
        result = right(*arguments, **options)
        return result._replace(L=result.L * factor)

    monkeypatch.setattr(dispatch, "cholesky_ex", wrong)
    assert bench.main(["--shape", "3x28", *output]) == 1
    assert "3x28: E is" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_copy_suite_has_16_mib_of_each_tiny_order(dtype):
    shapes = measure.copy_bound(dtype)
    assert [n for _, n in shapes] == list(range(2, 17))
    assert all(16 << 20 <= batch * n * n * dtype.itemsize < 17 << 20 for batch, n in shapes)


def test_the_orders_suite(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(bench, "ORDERS", orders.SMALL_ORDERS)
    assert bench.main(["--suite", "orders", "--json", "--plot", str(tmp_path / "orders.png")]) == 0
    report = json.loads(capsys.readouterr().out)
    expected = [(dtype, n, BEST_TIER) for dtype in ("float32", "float64") for n in orders.SMALL_ORDERS]
    assert [(row["dtype"], row["n"], row["tier"]) for row in report["rows"]] == expected
    assert all(row["copies"] == row["us"] / row["copy_us"] for row in report["rows"])
    assert (tmp_path / "orders.png").read_bytes().startswith(b"\x89PNG")
    assert orders.steepest_step([dict(n=n, copies=copies) for n, copies in enumerate([4, 1, 3, 6])]) == (3, 2)


def test_an_inaccurate_order_fails_the_benchmark(monkeypatch, capsys):
    right = dispatch.cholesky_ex
    monkeypatch.setattr(bench, "ORDERS", orders.SMALL_ORDERS)
    monkeypatch.setattr(dispatch, "cholesky_ex", lambda A: right(A * 1.0001))
    assert bench.main(["--suite", "orders"]) == 1
    out, err = capsys.readouterr()
    assert "steepest steps" in out
    assert "x33: E is" in err


SMALL_STEPS = [
    steps.Step(function, 2, 12, 3)
    for function in {step.function: 0 for step in steps.whole_steps(torch.float32) + steps.single_solves(torch.float32)}
]


def test_benchmark_of_steps(capsys):
    report = bench.benchmark(SMALL_STEPS, "float32", None, "plain")
    assert [(row["tier"], row["faults"]) for row in report["rows"]] == [(BEST_TIER, [])] * 6
    bench.show(report)
    assert "likelihood" in capsys.readouterr().out


@pytest.mark.parametrize("step", SMALL_STEPS, ids=lambda step: step.function.__name__)
def test_an_inaccurate_step_is_a_fault(step):
    def wrong(library, *inputs):
        return step.function(library, *inputs) * (1.01 if library is dispatch else 1)

    wrong.__name__ = step.function.__name__
    (fault,) = steps.measure_step(step._replace(function=wrong), torch.float32, DEVICE, None)["faults"]
    assert "the error is" in fault


FAMILY = [family.Pivoted(2, 20, 4), family.Pivoted(2, 6, 6), family.Update(2, 6, 3)]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_benchmark_of_pivoting_and_updates(capsys):
    report = bench.benchmark(FAMILY, "float32", None, "plain")
    assert [(row["tier"], row["faults"]) for row in report["rows"]] == [(BEST_TIER, [])] * 3
    bench.show(report)
    assert re.findall(r"those of (\w+)", capsys.readouterr().out) == ["linear_operator", "cholesky_ex", "qr"]


@pytest.mark.parametrize("case, name", [(FAMILY[1], "pivoted_cholesky"), (FAMILY[2], "cholesky_update_ex")])
def test_an_inaccurate_pivoting_or_update_is_a_fault(case, name, monkeypatch):
    right = getattr(dispatch, name)
    monkeypatch.setattr(dispatch, name, lambda A, *rest, **options: right(A * 1.0001, *rest, **options))
    (fault,) = bench.benchmark([case], "float32", None, "plain")["rows"][0]["faults"]
    assert "E is" in fault


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_benchmark_of_complex_matrices(dtype):
    cases = [(3, 12), *(step for step in SMALL_STEPS if not step.is_long)]
    report = bench.benchmark(cases, dtype, None, "plain")
    assert [(row["tier"], row["faults"]) for row in report["rows"]] == [(BEST_TIER, [])] * 5


def test_a_real_suite_refuses_complex_matrices(capsys):
    with pytest.raises(SystemExit, match="2"):
        bench.main(["--suite", "updates", "--dtype", "complex64"])
    assert "is for real matrices" in capsys.readouterr().err


def test_demonstration(capsys):
    demo.main()
    record, ours, theirs, *_ = capsys.readouterr().out.splitlines()
    assert f"{BEST_TIER} tier" in record
    assert ours.startswith("dispatch: error")
    assert theirs.startswith("   torch: error")


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_resources_are_reported_from_a_cache_that_keeps_only_binaries(tmp_path, arch):
    code = f"""
import torch
from dispatch.runtime import capabilities, compiler
from dispatch.tiers import known_answers
variant = compiler.variant_of(known_answers.Kind("dot", torch.float32, "fp16", (2, 1)).program().launches[0])
print(compiler.resources_of(compiler.compile_variant(variant, capabilities.of_arch("{arch}")))["shared_bytes"])
"""
    result = python("-c", code, TRITON_CACHE_DIR=str(tmp_path), TRITON_STORE_BINARY_ONLY="1")
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 0
