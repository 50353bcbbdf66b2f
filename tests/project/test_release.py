"""What was written against release 0.1.0, or saved by it, keeps working. `released/make.py` saved these files."""

import dataclasses
import json
import pickle
import shutil

import numpy
import pytest
import torch
from torch.export.passes import move_to_device_pass

import dispatch
from dispatch.runtime.capabilities import Capabilities
from dispatch.tiers import tuning
from dispatch.tiers.configs import Setup
from tests.released import surface
from tests.support import DEVICE, GPU, ROOT, running

RELEASE = ROOT / "tests/released/0.1.0"
LIBRARY, FLAGS, REPORTS, FACTORS = (
    json.loads((RELEASE / f"{name}.json").read_text()) for name in ("library", "flags", "reports", "factors")
)
ORDERS = pytest.mark.parametrize(
    "n", [pytest.param(n, marks=pytest.mark.xdist_group(f"release-{n}")) for n in (64, 65)]
)


def load_graph(kind, n):
    return torch.export.load(RELEASE / f"{kind}-{n}.pt2")


def load_values(n, device):
    """The graphs' inputs, and the release's results by name."""
    with numpy.load(RELEASE / f"values-{n}.npz") as arrays:
        values = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
    return [values.pop(name) for name in ("A", "B", "sizes")], values


def is_ours(node):
    return getattr(node.target, "namespace", None) == "gluon_cholesky"


class CheckingLayouts(torch.fx.Interpreter):
    """A compiler builds on the shapes, strides and dtypes that a graph has saved, even for results that it ignores."""

    def run_node(self, node):
        results = super().run_node(node)
        if is_ours(node) and results is not None:
            saved = node.meta["val"]
            pairs = zip(results, saved, strict=True) if isinstance(results, tuple) else [(results, saved)]
            for found, promised in pairs:
                assert (found.shape, found.dtype) == (promised.shape, promised.dtype), node.name
                assert found.is_contiguous() == promised.is_contiguous(), node.name
        return results


def assert_same_results(kind, n, device):
    """To rounding: the promised 16 eps times the matrices' condition number, which is about 4."""
    program = load_graph(kind, n)
    if device.type != "cpu":
        program = move_to_device_pass(program, device)
    inputs, expected = load_values(n, device)
    results = program.module()(*inputs)
    assert results
    for name, found in results.items():
        tolerance = 64 * torch.finfo(torch.float32).eps * expected[name].abs().max().item()
        torch.testing.assert_close({name: found}, {name: expected[name]}, rtol=0, atol=tolerance)
    if kind != "dynamic":
        CheckingLayouts(program.graph_module).run(*inputs)


@ORDERS
@pytest.mark.parametrize("kind", ["calls", "dynamic", "gradients"])
def test_a_saved_graph_gives_the_same_results_on_the_cpu(kind, n):
    assert_same_results(kind, n, torch.device("cpu"))


@ORDERS
@pytest.mark.parametrize("kind", ["calls", "gradients"])
def test_a_saved_graph_gives_the_same_results_on_the_kernels(kind, n):
    with running("gluon"):
        assert_same_results(kind, n, DEVICE)


@ORDERS
def test_a_saved_graph_still_raises(n):
    (A, B, sizes), _ = load_values(n, "cpu")
    A[1, 4, 4] = -1
    with pytest.raises(torch.linalg.LinAlgError, match=r"Batch element 1.*order 5"):
        load_graph("calls", n).module()(A, B, sizes)


@ORDERS
def test_the_saved_graphs_call_every_operator(n):
    nodes = [node for kind in ("calls", "gradients") for node in load_graph(kind, n).graph.nodes]
    assert {node.target.name() for node in nodes if is_ours(node)} == set(LIBRARY["schemas"])


@pytest.mark.parametrize("arch", FACTORS)
def test_the_solves_return_their_factor_at_the_same_orders(arch):
    assert surface.orders_with_a_factor(arch) == FACTORS[arch]


@pytest.mark.parametrize("name", LIBRARY["schemas"])
def test_an_operator_takes_the_same_arguments(name):
    schema = getattr(torch.ops.gluon_cholesky, name.partition("::")[2]).default._schema
    assert schema.is_backward_compatible_with(torch._C.parse_schema(LIBRARY["schemas"][name]))


@pytest.mark.parametrize("name", LIBRARY["signatures"])
def test_a_function_gains_only_optional_keywords(name):
    assert name in dispatch.__all__
    released, today = LIBRARY["signatures"][name], surface.parameters_of(getattr(dispatch, name))
    assert [parameter for parameter in today if parameter in released] == released
    added = [parameter for parameter in today if parameter not in released]
    assert all(kind == "KEYWORD_ONLY" and default != "required" for _, kind, default in added), added


def test_results_and_records_keep_their_fields():
    """Callers unpack the tuples, so only `Record` may gain fields."""
    released, today = LIBRARY["fields"], surface.fields()
    assert today | {"Record": today["Record"][: len(released["Record"])]} == released


def test_pickled_records_load():
    records = pickle.loads((RELEASE / "records.pickle").read_bytes())
    assert [surface.fields_of(record) for record in records] == list(LIBRARY["records"].values())
    for record in records:
        assert type(record) is dispatch.Record
        assert {dataclasses.replace(record), pickle.loads(pickle.dumps(record))} == {record}
        assert f"{record.tier} tier" in str(record)


@pytest.mark.parametrize(
    "module, name, call",
    [
        ("dispatch.factorization", "CholeskyResult", dispatch.cholesky_ex),
        ("dispatch.solves", "SolveResult", lambda A: dispatch.solve_ex(A, A)),
    ],
)
def test_pickled_results_load(module, name, call):
    """They name the modules that held their classes in the release."""
    result = call(4 * torch.eye(2))
    today, released = (f"c{each}\n{name}\n".encode() for each in (type(result).__module__, module))
    pickled = pickle.dumps(result, protocol=2).replace(today, released)
    assert released in pickled
    loaded = pickle.loads(pickled)
    assert type(loaded) is type(result)
    torch.testing.assert_close(loaded, result, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["shipped-table.json", "written-table.json"])
def test_a_tuning_table_chooses_the_same_numbers(name, own_tables, fresh_caches):
    own_tables.mkdir()
    shutil.copyfile(RELEASE / name, own_tables / "nvidia-b200.json")
    device = Capabilities("cuda", "sm_100", "NVIDIA B200", triton=(3, 6))
    for entry in json.loads((RELEASE / name).read_text())["entries"]:
        for end in (0, 1):
            batch, n = (entry[key][end] or 2 * entry[key][0] for key in ("batch", "n"))
            config = tuning.config_for(entry["tier"], batch, n, getattr(torch, entry["dtype"]), Setup(device))
            chosen = dataclasses.asdict(config)
            assert chosen.items() >= entry["config"].items()


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_line_gains_only_optional_flags_and_choices(command):
    today = surface.flags_of(command)
    for flag, released in FLAGS[command].items():
        found = today.pop(flag)
        assert found | {"choices": None} == released | {"choices": None}, flag
        assert not found["choices"] or set() < set(released["choices"]) <= set(found["choices"]), flag
    assert not any(added["required"] for added in today.values())


@pytest.mark.parametrize("name", REPORTS)
def test_a_json_report_keeps_its_keys(name):
    """Where a value is null depends on the machine, so null matches any type."""
    released, report = REPORTS[name], surface.REPORTS[name]()
    if GPU and name != "probe":  # the saved reports were made without one
        only_there = (".ceilings.bytes_per_second", ".ceilings.flops", ".host.us", ".host.torch_us")
        released = released | dict.fromkeys(only_there, "number")
    today = surface.keys_of(report)
    assert report["version"] == 1
    assert released.keys() <= today.keys()
    assert not [key for key, kind in released.items() if kind and today[key] not in (kind, None)]
