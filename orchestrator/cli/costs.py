"""The commands that say what work will cost, and free the disk after it."""

import json
import sys
from dataclasses import asdict
from enum import StrEnum
from typing import Annotated

import typer

from orchestrator.cli.options import ExperimentArgument, Sets, load

app = typer.Typer()


class Kind(StrEnum):
    RUN = "run"
    SEARCH = "search"
    STUDY = "study"


@app.command()
def estimate(
    experiment: ExperimentArgument,
    sets: Sets = None,
    kind: Annotated[
        Kind | None,
        typer.Option("--as", help="Default: a study if it has [study], or a search if [tune]."),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(min=1, help="The workers of a cluster like this machine. Default: its own."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Time a few steps, and estimate the time, disk and memory of the whole."""
    from orchestrator import costs
    from orchestrator.coordinator.disk import size_text
    from orchestrator.progress.pace import duration

    found = costs.estimate(load(experiment, sets), kind.value if kind else None, workers)
    if as_json:
        print(json.dumps(asdict(found)))
        return
    runs = f" of {found.runs:,} run(s)" if found.kind == "study" else ""
    longest = sorted(found.parts.items(), key=lambda part: -part[1])[:3]
    parts = ", ".join(f"{name} {duration(seconds)}" for name, seconds in longest)
    print(f"A {found.kind}{runs}, with {found.workers:,} worker(s) on {found.device}")
    print(f"Time:   about {duration(found.seconds)} ({parts})")
    disk, peak = size_text(found.disk_bytes), size_text(found.peak_disk_bytes)
    print(f"Disk:   {disk}, and up to {peak} on the way")
    print(f"Memory: {size_text(found.worker_memory_bytes)} for each worker")
    if found.timed_cells < found.cells:
        print(f"Only {found.timed_cells:,} of {found.cells:,} cells were timed, picked at random")


@app.command()
def clean(
    target: Annotated[
        str, typer.Argument(metavar="DIR", help="A run, a search, a study, or a folder of those.")
    ],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what would be deleted.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first on a terminal.")] = False,
) -> None:
    """Delete the files that no result, resume or export needs."""
    from orchestrator.coordinator.disk import size_text
    from orchestrator.store.cleaning import Cleaning

    found = Cleaning(target)
    if found.spared:
        print(f"{found.spared:,} folder(s) keep their weights, which an unfinished run may copy")
    if not found.counts:
        print(f"Nothing to delete in {found.path}")
        return
    print(f"To delete from {found.folders:,} folder(s) in {found.path}:")
    for kind, count in found.counts.items():
        what, given_up = kind.value
        print(f"{size_text(found.sizes[kind]):>10}  {what}, in {count:,} file(s)")
        if given_up:
            print(f"{'':>10}  {given_up}")
    sys.stdout.flush()
    if dry_run:
        return
    if not yes and sys.stdin and sys.stdin.isatty():
        typer.confirm("Delete them?", abort=True, err=True)
    print(f"Freed {size_text(found.delete())}")
