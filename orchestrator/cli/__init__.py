"""The `multiswag` command. Commands import what they need, so that `--help` is quick."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from orchestrator.cli import comparisons, jobs, predictors, runs
from orchestrator.version import __version__

app = typer.Typer(
    help="Train MultiSWAG on Ray, and compare it with a deep ensemble.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(runs.app)
app.add_typer(comparisons.app)
app.add_typer(predictors.app)
app.add_typer(jobs.app, name="submit")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"multiswag {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    with plain_errors():
        app()


@contextmanager
def plain_errors() -> Iterator[None]:
    """A failure with a known cause is one line and an exit status."""
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        yield
    except Exception as error:
        from members import MultiswagError
        from orchestrator.places import is_store_error

        if not isinstance(error, MultiswagError | OSError) and not is_store_error(error):
            raise
        print(f"error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ValueError) else 1)
