"""What was written against any release, or saved by it, keeps working. `released/make.py` saved these files.

A release's JSON files hold only what it added or changed, so the code answers to all the releases together.
"""

import dataclasses
import gzip
import io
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
from tests.released.surface import RELEASED, RELEASES, saved
from tests.support import DEVICE, GPU, running

FIRST = RELEASES[0]  # its graphs are real and not compressed, its results are whole, and it pickled only records
REPORTS = list(dict.fromkeys(name for release in RELEASES for name in saved(release, "reports")))


def each_entry(file, section=None):
    """A test for each entry that a release saved in this JSON file, or in this section of it."""
    cases = [
        pytest.param(name, released, id=f"{release}-{name}")
        for release in RELEASES
        for name, released in (saved(release, file).get(section, {}) if section else saved(release, file)).items()
    ]
    assert cases
    return pytest.mark.parametrize("name, released", cases)


def each_graph(*kinds):
    """A test for each such graph that a release saved. Those of one order share a process, and so their kernels."""
    cases = [
        pytest.param(release, kind, n, marks=pytest.mark.xdist_group(f"release-{n}"))
        for release in RELEASES
        for kind in kinds
        for n in (64, 65)
        if (release, kind) != (FIRST, "complex")
    ]
    return pytest.mark.parametrize("release, kind, n", cases)


def load_graph(release, kind, n):
    path = RELEASED / release / f"{kind}-{n}.pt2"
    if release == FIRST:
        return torch.export.load(path)
    return torch.export.load(io.BytesIO(gzip.decompress(path.with_suffix(".pt2.gz").read_bytes())))


def load_values(release, n, device):
    """The graphs' inputs, and the release's results by name."""
    with numpy.load(RELEASED / release / f"values-{n}.npz") as arrays:
        values = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
    return [values.pop(name) for name in ("A", "B", "sizes")], values


def is_ours(node):
    return getattr(node.target, "namespace", None) == "gluon_cholesky"


class CheckingLayouts(torch.fx.Interpreter):
    """A compiler builds on the shapes, strides and dtypes that a graph has saved, even for results that it ignores."""

    def run_node(self, node):
        results = super().run_node(node)
        if is_ours(node) and results is not None:
            traced = node.meta["val"]
            pairs = zip(results, traced, strict=True) if isinstance(results, tuple) else [(results, traced)]
            for found, promised in pairs:
                assert (found.shape, found.dtype) == (promised.shape, promised.dtype), node.name
                assert found.is_contiguous() == promised.is_contiguous(), node.name
        return results


def assert_same_results(release, kind, n, device):
    """To rounding: the promised 16 eps times the matrices' condition number, which is about 4."""
    program = load_graph(release, kind, n)
    if device.type != "cpu":
        program = move_to_device_pass(program, device)
    inputs, expected = load_values(release, n, device)
    results = program.module()(*inputs)
    assert results
    for name, found in (results if release == FIRST else surface.few_rows(results)).items():
        tolerance = 64 * torch.finfo(torch.float32).eps * expected[name].abs().max().item()
        torch.testing.assert_close({name: found}, {name: expected[name]}, rtol=0, atol=tolerance)
    if kind != "dynamic":
        CheckingLayouts(program.graph_module).run(*inputs)


@each_graph("calls", "dynamic", "gradients", "complex")
def test_a_saved_graph_gives_the_same_results_on_the_cpu(release, kind, n):
    assert_same_results(release, kind, n, torch.device("cpu"))


@each_graph("calls", "gradients")
def test_a_saved_graph_gives_the_same_results_on_the_kernels(release, kind, n):
    with running("gluon"):
        assert_same_results(release, kind, n, DEVICE)


@pytest.mark.slow
@each_graph("complex")
def test_a_saved_complex_graph_gives_the_same_results_on_the_kernels(release, kind, n):
    """A graph keeps the tier that it was saved with, here none. So its large product is left to torch, for speed."""
    with running("gluon") as records:
        assert_same_results(release, kind, n, DEVICE)
        records[:] = [record for record in records if record.op != "product"]


@each_graph("calls", "gradients")
def test_a_saved_graph_still_raises(release, kind, n):
    (A, B, sizes), _ = load_values(release, n, "cpu")
    A[1, 4, 4] = -1
    with pytest.raises(torch.linalg.LinAlgError, match=r"Batch element 1.*order 5"):
        load_graph(release, kind, n).module()(A, B, sizes)


@pytest.mark.parametrize("n", [64, 65])
@pytest.mark.parametrize("release", RELEASES)
def test_the_saved_graphs_call_every_operator(release, n):
    nodes = [node for kind in ("calls", "gradients") for node in load_graph(release, kind, n).graph.nodes]
    so_far = RELEASES[: RELEASES.index(release) + 1]
    operators = {name for each in so_far for name in saved(each, "library").get("schemas", ())}
    assert {node.target.name() for node in nodes if is_ours(node)} == operators


@each_entry("factors")
def test_the_solves_return_their_factor_at_the_same_orders(name, released):
    assert surface.orders_with_a_factor(name) == released


@pytest.mark.parametrize("arch", surface.ARCHITECTURES)
def test_the_other_operators_keep_the_same_shapes_for_the_backward_pass(arch):
    released = [entry for release in RELEASES for entry in saved(release, "kept").items()]
    today = surface.kept_shapes(arch)
    assert released
    assert [(name, today[name]) for name, _ in released] == released


@each_entry("library", "schemas")
def test_an_operator_takes_the_same_arguments(name, released):
    schema = getattr(torch.ops.gluon_cholesky, name.partition("::")[2]).default._schema
    assert schema.is_backward_compatible_with(torch._C.parse_schema(released))


@each_entry("library", "signatures")
def test_a_function_gains_only_optional_keywords(name, released):
    assert name in dispatch.__all__
    today = surface.parameters_of(getattr(dispatch, name))
    assert [parameter for parameter in today if parameter in released] == released
    added = [parameter for parameter in today if parameter not in released]
    assert all(kind == "KEYWORD_ONLY" and default != "required" for _, kind, default in added), added


@each_entry("library", "bases")
def test_a_class_or_constant_keeps_its_bases(name, released):
    assert set(surface.builtin_bases(name)) >= set(released)


@each_entry("library", "fields")
def test_results_and_records_keep_their_fields(name, released):
    """Callers unpack the tuples, so only `Record` may gain fields."""
    today = surface.fields()[name]
    assert (today[: len(released)] if name == "Record" else today) == released


@pytest.mark.parametrize("release", RELEASES)
def test_pickled_records_load(release):
    records = pickle.loads((RELEASED / release / "records.pickle").read_bytes())
    assert [surface.fields_of(record) for record in records] == list(saved(release, "library")["records"].values())
    for record in records:
        assert type(record) is dispatch.Record
        assert {dataclasses.replace(record), pickle.loads(pickle.dumps(record))} == {record}
        assert f"{record.tier} tier" in str(record)


@pytest.mark.parametrize("release", RELEASES[1:])
def test_pickled_results_load(release):
    """They name the modules that held their classes in the release."""
    loaded, today = pickle.loads((RELEASED / release / "results.pickle").read_bytes()), surface.results()
    assert loaded
    for name, result in loaded.items():
        assert type(result) is type(today[name])
        torch.testing.assert_close(result, today[name])


@pytest.mark.parametrize(
    "module, name, call",
    [
        ("dispatch.factorization", "CholeskyResult", dispatch.cholesky_ex),
        ("dispatch.solves", "SolveResult", lambda A: dispatch.solve_ex(A, A)),
    ],
)
def test_pickled_results_of_the_first_release_load(module, name, call):
    """Its folder has none, so this writes its modules into a new pickle."""
    result = call(4 * torch.eye(2))
    today, released = (f"c{each}\n{name}\n".encode() for each in (type(result).__module__, module))
    pickled = pickle.dumps(result, protocol=2).replace(today, released)
    assert released in pickled
    loaded = pickle.loads(pickled)
    assert type(loaded) is type(result)
    torch.testing.assert_close(loaded, result, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["shipped-table.json", "written-table.json"])
@pytest.mark.parametrize("release", RELEASES)
def test_a_tuning_table_chooses_the_same_numbers(release, name, own_tables, fresh_caches):
    own_tables.mkdir()
    shutil.copyfile(RELEASED / release / name, own_tables / "nvidia-b200.json")
    device = Capabilities("cuda", "sm_100", "NVIDIA B200", triton=(3, 6))
    for entry in json.loads((RELEASED / release / name).read_text())["entries"]:
        for end in (0, 1):
            batch, n = (entry[key][end] or 2 * entry[key][0] for key in ("batch", "n"))
            config = tuning.config_for(entry["tier"], batch, n, getattr(torch, entry["dtype"]), Setup(device))
            chosen = dataclasses.asdict(config)
            assert chosen.items() >= entry["config"].items()


@each_entry("flags")
def test_a_command_line_gains_only_optional_flags_and_choices(name, released):
    today = surface.flags_of(name)
    for flag, promised in released.items():
        assert flag in today
        found = today.pop(flag)
        assert found | {"choices": None} == promised | {"choices": None}, flag
        assert not found["choices"] or set() < set(promised["choices"]) <= set(found["choices"]), flag
    assert not any(added["required"] for added in today.values())


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "bench of first-calls")) for name in REPORTS]
)
def test_a_json_report_keeps_its_keys(name):
    """Where a value is null depends on the machine, so null matches any type. One report serves all releases."""
    released = [entry for release in RELEASES for entry in saved(release, "reports").get(name, {}).items()]
    if GPU and (".ceilings", None) in released:  # the saved reports were made without one
        only_there = (".ceilings.bytes_per_second", ".ceilings.flops", ".host.us", ".host.torch_us")
        released += [(key, "number") for key in only_there]
    report = surface.REPORTS[name]()
    today = surface.keys_of(report)
    assert report["version"] == 1
    assert not [key for key, _ in released if key not in today]
    assert not [key for key, kind in released if kind and today[key] not in (kind, None)]
