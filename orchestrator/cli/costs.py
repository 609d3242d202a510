"""The commands that say what work will cost, and free the disk after it."""

import sys
from typing import Annotated

import typer

from orchestrator.cli.options import import_pytorch

app = typer.Typer()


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
    import_pytorch()
    from orchestrator.coordinator.disk import size_text
    from orchestrator.store.cleaning import Cleaning

    found = Cleaning(target)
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
