"""`python -m dispatch`: report what works here, or compile ahead of time."""

import argparse
import importlib.util
import json
from typing import Any

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import track
from rich.table import Table

from dispatch.cli.probe import REPORT_VERSION, probe, toolchain_refusal, versions
from dispatch.cli.survey import Job, compile_jobs, distinct_jobs, everyday
from dispatch.runtime import capabilities
from dispatch.tiers import TIERS, tuning
from dispatch.tiers.known_answers import kinds_to_check

BESIDE_VLLM = (
    "Warning: vLLM is installed too. It prefers any importable triton_kernels to its own copy, so it may find this "
    "project's, which lacks its kernels. Use a separate environment for vLLM."
)

Target = tuple[capabilities.Capabilities, torch.device | None]  # and where it is, if it is on this machine


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Report which tiers and kernels work, and what each kernel uses.")
    parser.add_argument("--arch", action="append", default=[], help="compile for sm_100, gfx942, ...; needs no GPU")
    parser.add_argument("--require", choices=TIERS, action="append", default=[], help="exit 1 if it is unavailable")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--json", action="store_true", help="print the report as JSON")
    mode.add_argument("--warm", action="store_true", help="compile the kernels for contiguous input, in parallel")
    options = parser.parse_args(arguments)
    if options.warm and options.require:
        parser.error("--require checks the report, which --warm does not make. Run them one after the other.")
    try:
        targets: list[Target] = [(capabilities.of_arch(arch), None) for arch in options.arch] or local_targets()
        for device, _ in targets:
            tuning.entries_for(device)
    except ValueError as error:
        parser.error(str(error))
    if importlib.util.find_spec("vllm"):
        Console(stderr=True, soft_wrap=True).print(BESIDE_VLLM)
    if options.warm:
        return warm(targets)

    report: dict[str, Any] = {"version": REPORT_VERSION, "software": versions()}
    report["targets"] = [probe(*target) for target in targets]
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        show(report)
    tiers = [(target, tier) for target in report["targets"] for tier in target["tiers"]]
    missing = [(target, tier) for target, tier in tiers if tier["tier"] in options.require and not tier["available"]]
    for target, tier in missing:
        message = f"The {tier['tier']} tier is unavailable on {title_of(target)}: {tier['reason']}."
        Console(stderr=True, soft_wrap=True).print(escape(message))
    return 1 if missing else 0


def local_targets() -> list[Target]:
    """One of each model of GPU, or else the CPU."""
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())] or [torch.device("cpu")]
    return list({capabilities.of_device(device): device for device in reversed(devices)}.items())


def warm(targets: list[Target]) -> int:
    jobs: list[Job] = []
    refused = False
    for device, _ in targets:
        own = distinct_jobs(everyday(torch.device("meta"), device), device)
        if own and (refusal := toolchain_refusal(device, None)):
            print("{}. {}.".format(*refusal))
            refused = True
        else:
            jobs += [*own, *(Job(device, kind) for kind in kinds_to_check(map(Job.launch, own), device))]
    results = list(track(compile_jobs(jobs), "Compiling", len(jobs), console=Console(stderr=True), transient=True))
    failures = [(job, result["error"]) for job, result in zip(jobs, results, strict=True) if "error" in result]
    for job, error in failures:
        print(f"{job.launch()[0].__name__} failed for {job.device.arch}: {error}")
    if jobs:
        print(f"{len(jobs) - len(failures)} of {len(jobs)} kernels are in Triton's cache.")
    elif not refused:
        print("Only the torch tier runs here, so there is nothing to compile. Name a GPU with --arch.")
    return 1 if failures or refused else 0


def title_of(target: dict[str, Any]) -> str:
    if target["device"] is None:
        return f"{target['arch']} (compiled only)"
    return " ".join(filter(None, (target["device"], target["name"], target["arch"])))


def show(report: dict[str, Any]) -> None:
    console = Console()
    console.print(", ".join(f"{name} {version}" for name, version in report["software"].items() if version))
    headings = "Tier and kernel", "Status", "Tensor cores"
    for target in report["targets"]:
        caption = f"Tuning table: {target['table'] or 'none, so the defaults'}"
        table = Table(*headings, title=escape(title_of(target)), caption=escape(caption))
        for heading in ("Registers", "Spills, B", "Shared, B"):
            table.add_column(heading, justify="right")
        for tier in target["tiers"]:
            table.add_row(f"[bold]{tier['tier']}", status(tier["reason"], "available"))
            for kernel in tier["kernels"]:
                variant = [kernel["dtype"], *map(str, kernel["sizes"].values()), *["ragged"] * kernel["ragged"]]
                variant += [kernel["precision"]] * (kernel["precision"] != "full")
                name = " ".join([kernel["name"], *variant])
                numbers = [kernel[key] for key in ("registers", "spilled_bytes", "shared_bytes")]
                outcome = status(kernel["error"], "runs" if kernel["ran"] else "compiles")
                figures = ("" if number is None else str(number) for number in numbers)
                table.add_row(f"  {name}", outcome, ", ".join(kernel["instructions"] or ()), *figures)
            table.add_section()
        console.print(table)


def status(fault: str | None, otherwise: str) -> str:
    return f"[red]{escape(fault)}" if fault else f"[green]{otherwise}"
