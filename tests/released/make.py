"""Save what a release's users may have kept, for tests/project/test_release.py. The saved files are never made again.

Run it from a checkout of the release, with no GPU, on the oldest torch that the project supports:

    TRITON_INTERPRET=1 PYTHONPATH=. python tests/released/make.py

That makes the folder of `dispatch.__version__`. The JSON files leave out what an earlier release's already hold.

It and `surface.py` import internal modules. For the layout of 0.1.0, take both files from commit 6c7b613.
"""

import gzip
import inspect
import io
import json
import pickle
import shutil

import numpy
import surface
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import dispatch
from dispatch.tiers import configs, tuning
from tests.support import running
from tools.tune import write_table


def inputs(n):
    """Two well-conditioned matrices with two right-hand sides each, and sizes for a ragged call."""
    generator = torch.Generator().manual_seed(n)
    X, B = (torch.randint(-4, 5, (2, n, columns), generator=generator).float() for columns in (n, 2))
    return X @ X.mT / 512 + torch.eye(n), B, torch.tensor([n // 3, n])


def as_complex(A, B):
    """A Hermitian matrix that is about as well conditioned, and its right-hand sides."""
    return torch.complex(A, (A.tril() - A.triu()) / 4), torch.complex(B, B.flip(-1))


def calls_for_any_dtype(A, B, sizes):
    L = dispatch.cholesky(A)
    U, info = dispatch.cholesky_ex(A, upper=True, sizes=sizes)
    return {
        "cholesky": L,
        "cholesky_ex": U,
        "info": info,
        "solve_triangular": dispatch.solve_triangular(U.mH, B, upper=False),
        "cholesky_solve": dispatch.cholesky_solve(B, L),
        "cholesky_inverse": dispatch.cholesky_inverse(U[1], True),
        "solve": dispatch.solve(A[0], B[0]),
        "refined": dispatch.solve(A[1], B[1], precision="fast"),
        "ragged_solve": dispatch.solve(A, B, sizes=sizes),
        "logdet": dispatch.logdet(A[0]),
        "logdet_ex": dispatch.logdet_ex(A[1]).result,
        "ragged_logdet": dispatch.logdet(A, sizes=sizes),
    }


class Calls(torch.nn.Module):
    def forward(self, A, B, sizes):
        results, x = calls_for_any_dtype(A, B, sizes), B[..., 0]
        L = dispatch.cholesky(A[0], precision="fast")
        downdated = dispatch.cholesky_update_ex(L.mT, B / 32, downdate=True, upper=True)
        results |= {
            "reduced": L,
            "gaussian_log_prob": dispatch.gaussian_log_prob(A, x),
            "ragged_log_prob": dispatch.gaussian_log_prob_ex(A, x, sizes=sizes).log_prob,
            "shared_log_prob": dispatch.gaussian_log_prob(A[0], x),
            "updated": dispatch.cholesky_update(L, B[0] / 8),
            "downdated": downdated.L,
            "downdated_info": downdated.info,
        }
        for name, options in ("max_rank", dict(max_rank=3)), ("tol", dict(tol=2.0)):
            L, pivots, rank = dispatch.pivoted_cholesky(A, **options)
            results |= {f"L_by_{name}": L, f"pivots_by_{name}": pivots, f"rank_by_{name}": rank}
        return results


def gradients(A, B, sizes):
    """Only a derivative calls `product`, or reads what an operator returns after `info`.

    `make_fx` also takes `raise_failures` apart, into `first_failure` and `raise_failure`.
    """
    losses = {
        "log_prob": lambda A, B: dispatch.gaussian_log_prob(A, B[..., 0]),
        "shared_log_prob": lambda A, B: dispatch.gaussian_log_prob_ex(A[0], B[0].mT).log_prob,
        "ragged": lambda A, B: dispatch.solve(A, B, sizes=sizes) + dispatch.logdet(A, sizes=sizes)[:, None, None],
        "pivoted": lambda A, B: dispatch.pivoted_cholesky(A, max_rank=2).L * B + dispatch.logdet_ex(A[0]).result,
        "updated": lambda A, B: dispatch.cholesky_update(A[0], B[0] / 8),
    }
    return {key: value for name, loss in losses.items() for key, value in gradients_of(name, loss, A, B).items()}


def gradients_of(name, loss, A, B):
    with torch.enable_grad():
        A, B = A.detach().requires_grad_(), B.detach().requires_grad_()
        for_A, for_B = torch.autograd.grad(loss(A, B).sum().real, (A, B))
    return {f"{name}_for_A": for_A, f"{name}_for_B": for_B}


def complex_calls(A, B, sizes):
    A, B = as_complex(A, B)
    results = calls_for_any_dtype(A, B, sizes) | gradients_of("solve", dispatch.solve, A[0], B[0])
    return {f"complex_{name}": result for name, result in results.items()}


def save_graph(module, given, path, **options):
    program = torch.export.export(module, given, **options)
    program.example_inputs = None
    for node in program.graph.nodes:  # these name the maker's files, and take most of the space
        for key in ("stack_trace", "from_node"):
            node.meta.pop(key, None)
    torch.export.save(program, contents := io.BytesIO())
    path.write_bytes(gzip.compress(contents.getvalue(), mtime=0))


def save_graphs(folder):
    for n, orders in ((64, dict(min=3, max=64)), (65, dict(min=65, max=1024))):
        given = inputs(n)
        with torch.no_grad():
            for kind, function in ("gradients", gradients), ("complex", complex_calls):
                save_graph(make_fx(function)(*given), given, folder / f"{kind}-{n}.pt2.gz")
        save_graph(Calls(), given, folder / f"calls-{n}.pt2.gz")
        order = torch.export.Dim("n", **orders)
        shapes = {1: order, 2: order}, {1: order}, None
        save_graph(Calls(), inputs(40 if n == 64 else 80), folder / f"dynamic-{n}.pt2.gz", dynamic_shapes=shapes)
        results = Calls()(*given) | gradients(*given) | complex_calls(*given)
        arrays = dict(zip(("A", "B", "sizes"), given, strict=True)) | surface.few_rows(results)
        numpy.savez_compressed(folder / f"values-{n}.npz", **{name: each.numpy() for name, each in arrays.items()})


def save_records(folder):
    """One for each function."""
    A, B, sizes = inputs(40)
    with dispatch.recording() as records:
        dispatch.solve(A, B, precision="fast", sizes=sizes)
        with running("gluon"):
            dispatch.cholesky_ex(as_complex(A, B)[0])
            dispatch.logdet_ex(A)
            dispatch.gaussian_log_prob(A, B[..., 0])
            dispatch.pivoted_cholesky(A, max_rank=3)
            dispatch.cholesky_update(A, B)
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
    if not sections:
        return

    def lines(entries):
        return ",\n".join(f"    {json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())

    body = ",\n".join(f"  {json.dumps(name)}: {{\n{lines(entries)}\n  }}" for name, entries in sections.items())
    path.write_text(f"{{\n{body}\n}}\n")


def added(entries, earlier):
    """The entries that are in none of the earlier mappings with the same value."""
    return {name: value for name, value in entries.items() if all((name, value) not in old.items() for old in earlier)}


def main():
    def earlier(name):
        return [surface.saved(release, name) for release in surface.RELEASES]

    def save_new_sections(name, sections):
        save_json(folder / f"{name}.json", added(sections, earlier(name)))

    def save_new_entries(name, sections):
        new = {key: added(sections[key], [old.get(key, {}) for old in earlier(name)]) for key in sections}
        save_json(folder / f"{name}.json", {key: entries for key, entries in new.items() if entries})

    folder = surface.RELEASED / dispatch.__version__
    folder.mkdir()
    save_graphs(folder)
    save_tables(folder)
    (folder / "results.pickle").write_bytes(pickle.dumps(surface.results()))
    public = {name: getattr(dispatch, name) for name in (*dispatch.__all__, "__version__")}
    functions = {name: each for name, each in public.items() if inspect.isfunction(each)}
    described = {
        "signatures": {name: surface.parameters_of(each) for name, each in functions.items()},
        "bases": {name: surface.builtin_bases(name) for name in public if name not in functions},
        "fields": surface.fields(),
        "schemas": {schema.partition("(")[0]: schema for schema in surface.schemas()},
        "records": save_records(folder),
    }
    save_new_entries("library", described)
    save_new_entries("reports", {name: surface.keys_of(report()) for name, report in surface.REPORTS.items()})
    save_new_sections("flags", {command: surface.flags_of(command) for command in surface.COMMANDS})
    save_new_sections("factors", {arch: surface.orders_with_a_factor(arch) for arch in surface.ARCHITECTURES})
    save_new_sections("kept", surface.kept_shapes("cpu"))


if __name__ == "__main__":
    main()
