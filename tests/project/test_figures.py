"""Measuring the manual's figures, and writing them into its pages."""

import json
from unittest import mock

import pytest
import torch

import dispatch
from tests.support import GPU, SM, running, spd
from tools import accuracy, bench, figures, first_calls, manual, orders, tables

BEST_TIER = "torch" if not GPU else "gluon" if SM >= 80 else "triton"
SMALL = {"grid": "--tier torch --shape 3x28 --shape 2x7", "orders": "--tier torch --suite orders"}
PAGE = "It is <!-- mean grid -->stale<!-- / --> times.\n\n<!-- calls grid 'batch × n' --><!-- / -->\n\nThe end.\n"


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(figures, "REPORTS", dict(SMALL))
    monkeypatch.setattr(bench, "ORDERS", orders.SMALL_ORDERS)


@pytest.fixture
def root(small, tmp_path):
    """A project with two reports and one page."""
    assert figures.main(["--output", str(tmp_path / "docs/figures")]) == 0
    (tmp_path / "README.md").write_text(PAGE)
    return tmp_path


@pytest.mark.parametrize("name", figures.REPORTS)
def test_each_report_has_a_legal_command_line(name):
    bench.checked_options(bench.make_parser(), figures.REPORTS[name].split())


def test_a_report_knows_where_it_came_from(root):
    grid, every_order = manual.load_reports(root).values()
    assert (grid["version"], grid["command"]) == (1, f"python tools/bench.py {SMALL['grid']}")
    assert grid["device"] == (torch.cuda.get_device_name() if GPU else "CPU")
    assert grid["software"]["gluon-cholesky"] == dispatch.__version__
    assert grid["run"] == every_order["run"]


def test_measuring_goes_on_after_a_failure(small, tmp_path, capsys):
    figures.REPORTS["broken"] = "--shape 0x0"
    assert figures.main(["broken", "grid", "--output", str(tmp_path)]) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["grid.json"]
    assert capsys.readouterr().out.endswith(" s\nFailed: broken\n")


@mock.patch.object(torch.cuda, "is_available", lambda: False)  # `monkeypatch` would outlast `shared_gpu`
def test_measuring_refuses_an_unknown_name_and_a_cpu(capsys):
    for arguments, text in (["gird"], "no report named 'gird'"), ([], "need a GPU"):
        with pytest.raises(SystemExit, match="2"):
            figures.main(arguments)
        assert text in capsys.readouterr().err


def test_pages_and_plots_follow_the_reports(root):
    reports = manual.load_reports(root)
    assert (len(manual.stale_pages(root, reports)), len(manual.stale_plots(root, reports))) == (1, 2)
    assert manual.main([], root) == 0
    assert (manual.stale_pages(root, reports), manual.stale_plots(root, reports)) == ({}, [])

    text, grid = (root / "README.md").read_text(), reports["grid"]
    assert text.startswith(f"It is <!-- mean grid -->{tables.mean(reports, 'grid')}<!-- / --> times.")
    assert float(tables.mean(reports, "grid")) == pytest.approx(grid["geometric_mean"], abs=0.051)
    assert all(part in text for part in ("\n| 3 × 28 | ", grid["device"], grid["command"], "\n\nThe end.\n"))

    grid["rows"][0]["us"], grid["run"] = 1e9, "another"
    assert list(manual.stale_pages(root, reports)) == [root / "README.md"]
    assert manual.stale_plots(root, reports) == [root / "docs/speed.png"]


@pytest.mark.parametrize(
    "change, text", [({"tier": "triton"}, "the triton tier"), ({"faults": ["E is 99"]}, "E is 99")]
)
def test_a_report_with_a_fault_is_not_published(change, text, root, capsys):
    report = manual.load_reports(root)["grid"]
    report["rows"][1] |= change
    (root / "docs/figures/grid.json").write_text(figures.compact(report))
    assert manual.main([], root) == 1
    assert text in capsys.readouterr().err
    assert (root / "README.md").read_text() == PAGE


@pytest.mark.parametrize("marker", ["mean gird", "maen grid", "value grid us 9x9"])
def test_a_marker_that_cannot_be_filled_is_named(marker, root):
    with pytest.raises(LookupError, match=marker):
        manual.filled(f"x <!-- {marker} --><!-- / -->", manual.load_reports(root))


def test_a_table_tells_runs_and_cards_apart(root):
    one, other = manual.load_reports(root).values()
    assert "in one run" in tables.source([one, other], commands=False)
    assert "in 2 runs" in tables.source([one, other | {"run": "another"}], commands=False)
    mixed = tables.source([one, other | {"device": "Another card"}], commands=False)
    assert mixed.index(one["command"]) < mixed.index("Another card") < mixed.index(other["command"])


def test_the_score_against_a_peer():
    def report(*times):
        return {"rows": [{"batch": 2, "n": n, "us": us} for n, us in enumerate(times, 1)]}

    said = tables.score({"ours": report(5, 9, 10.4, 30), "peer": report(10, 10, 10, 10)}, "ours", "peer")
    assert said == "Faster at 2 of 4 shapes, within 5% at 1, and slower at 1, by up to 3.0 times at 2 × 4"


@pytest.mark.parametrize("suite", ["replayed", "accuracy", pytest.param("first-calls", marks=pytest.mark.slow)])
def test_a_suite_without_torchs_times(suite, monkeypatch, capsys):
    monkeypatch.setattr(orders, "REPLAYS", {"float32": [(3, 8)], "complex64": [(3, 4)]})
    monkeypatch.setattr(accuracy, "ACCURACY_SHAPES", accuracy.SMALL_ACCURACY_SHAPES)
    monkeypatch.setattr(first_calls, "FIRST_CALLS", first_calls.SMALL_FIRST_CALLS)
    assert bench.main(["--suite", suite, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert {row["tier"] for row in report["rows"]} == {BEST_TIER}
    assert bench.table_of_rows(report).row_count == len(report["rows"])


def test_the_bias_and_the_log_determinant_of_a_factor_that_is_too_large(monkeypatch):
    right, eps = dispatch.cholesky_ex, torch.finfo(torch.float32).eps
    monkeypatch.setattr(dispatch, "cholesky_ex", lambda A, **options: right(A * 1.001, **options))
    row = accuracy.errors_of("wishart", spd("wishart", 2, 20), None, "full")
    assert (row["bias"] * eps, row["logdet_error"]) == pytest.approx((0.001, 20 * 0.001), rel=1e-2)
    assert "E is" in row["faults"][0]


@pytest.mark.parametrize("precision, faults", [("full", 1), ("fast", 0)])
def test_only_reduced_precision_may_break_down(precision, faults):
    A = spd("wishart", 2, 256)
    A[1, 9, 9] = -1
    with running("gluon"):
        row = accuracy.errors_of("wishart", A, None, precision)
    assert (row["failed"], len(row["faults"])) == (1, faults)
