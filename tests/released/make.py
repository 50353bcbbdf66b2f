"""Save what a release's users may have kept, for tests/project/test_release.py. The saved files are never made again.

Run it from a checkout of the release, with no GPU, on the oldest torch that the project supports:

    TRITON_INTERPRET=1 PYTHONPATH=. python THIS_FILE FOLDER

It and `surface.py` import internal modules. For the layout of 0.1.0, take both files from commit 6c7b613.
"""

import inspect
import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy
import surface
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import dispatch
from dispatch.tiers import configs, tuning
from tests.support import reduced_at_any_size, running
from tools.tune import write_table


def inputs(n):
    """Two well-conditioned matrices with two right-hand sides each, and sizes for a ragged call."""
    generator = torch.Generator().manual_seed(n)
    X, B = (torch.randint(-4, 5, (2, n, columns), generator=generator).float() for columns in (n, 2))
    return X @ X.mT / 512 + torch.eye(n), B, torch.tensor([n // 3, n])


class Calls(torch.nn.Module):
    def forward(self, A, B, sizes):
        L = dispatch.cholesky(A)
        U, info = dispatch.cholesky_ex(A, upper=True, sizes=sizes)
        return {
            "cholesky": L,
            "cholesky_ex": U,
            "info": info,
            "reduced": dispatch.cholesky(A[0], precision="fast"),
            "solve_triangular": dispatch.solve_triangular(U, B, upper=True),
            "from_the_right": dispatch.solve_triangular(L, B.mT, upper=False, left=False, unitriangular=True),
            "cholesky_solve": dispatch.cholesky_solve(B, L),
            "cholesky_inverse": dispatch.cholesky_inverse(U[1], True),
            "solve": dispatch.solve(A, B),
            "refined": dispatch.solve(A, B, precision="fast"),
            "logdet": dispatch.logdet(A),
        }


def gradients(A, B, sizes):
    """Only a derivative calls `product`, or reads the factor that `solve` and `logdet` return for it."""
    with torch.enable_grad():
        A, B = A.detach().requires_grad_(), B.detach().requires_grad_()
        loss = (dispatch.solve(A, B) * dispatch.solve(A, B, precision="fast")).sum() + dispatch.logdet(A).sum()
        return dict(zip(("for_A", "for_B"), torch.autograd.grad(loss, (A, B)), strict=True))


def save_graph(module, given, path, **options):
    program = torch.export.export(module, given, **options)
    program.example_inputs = None
    for node in program.graph.nodes:  # these name the maker's files, and take most of the space
        for key in ("stack_trace", "from_node"):
            node.meta.pop(key, None)
    torch.export.save(program, path)


def save_graphs(folder):
    for n, orders in ((64, dict(min=3, max=64)), (65, dict(min=65, max=1024))):
        given = inputs(n)
        with torch.no_grad():
            derivative = make_fx(gradients)(*given)
            save_graph(derivative, given, folder / f"gradients-{n}.pt2")
        save_graph(Calls(), given, folder / f"calls-{n}.pt2")
        order = torch.export.Dim("n", **orders)
        shapes = {1: order, 2: order}, {1: order}, None
        save_graph(Calls(), inputs(40 if n == 64 else 80), folder / f"dynamic-{n}.pt2", dynamic_shapes=shapes)
        arrays = dict(zip(("A", "B", "sizes"), given, strict=True)) | Calls()(*given) | gradients(*given)
        numpy.savez_compressed(folder / f"values-{n}.npz", **{name: each.numpy() for name, each in arrays.items()})


def save_records(folder):
    A, B, _ = inputs(132)
    with dispatch.recording() as records:
        dispatch.solve(A, B, precision="fast")
        A[1, -1, -1] = -1
        with reduced_at_any_size(), running("gluon"):
            dispatch.cholesky_ex(A, precision="fast")
            torch.ops.gluon_cholesky.sure_factor(A, None, "cholesky", False, "fast", "gluon")
    (folder / "records.pickle").write_bytes(pickle.dumps(records))
    return {record.op: surface.fields_of(record) for record in records}


def save_tables(folder):
    """The shipped table, and one as the tuner writes it, with every number at the last value that it tries."""
    shutil.copyfile(tuning.SHIPPED_TABLES / "sm_90.json", folder / "shipped-table.json")
    entries = []
    for tier, config in configs.CONFIGS.items():
        numbers = {name: field.metadata["tried"][-1] for name, field in config.__dataclass_fields__.items()}
        entries.append(tuning.Entry(tier, "float32", (5, None), (384, 767), config(**numbers)))
    origin = {"gpu": "NVIDIA B200", "arch": "sm_100", "torch": "2.11.0", "triton": "3.6.0"}
    write_table(folder / "written-table.json", origin, entries)


def save_json(path, sections):
    """One line for each entry of a section, so that the file can be read and searched."""

    def lines(entries):
        return ",\n".join(f"    {json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())

    body = ",\n".join(f"  {json.dumps(name)}: {{\n{lines(entries)}\n  }}" for name, entries in sections.items())
    path.write_text(f"{{\n{body}\n}}\n")


def main(folder):
    folder.mkdir(parents=True)
    save_graphs(folder)
    save_tables(folder)
    public = {name: getattr(dispatch, name) for name in dispatch.__all__}
    described = {
        "signatures": {name: surface.parameters_of(each) for name, each in public.items() if not inspect.isclass(each)},
        "fields": surface.fields(),
        "schemas": {schema.partition("(")[0]: schema for schema in surface.schemas()},
        "records": save_records(folder),
    }
    save_json(folder / "library.json", described)
    save_json(folder / "flags.json", {command: surface.flags_of(command) for command in surface.COMMANDS})
    save_json(folder / "reports.json", {name: surface.keys_of(report()) for name, report in surface.REPORTS.items()})
    save_json(folder / "factors.json", {arch: surface.orders_with_a_factor(arch) for arch in surface.ARCHITECTURES})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
