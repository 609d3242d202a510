"""The `multiswag` command. Commands import what they need, so that `--help` is quick."""

import errno
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from orchestrator.cli import comparisons, costs, jobs, later, predictors, runs
from orchestrator.startup import import_pytorch
from orchestrator.version import __version__

# Errors that mean the user gave a bad path.
_BAD_PATH = (errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.EEXIST)


class _Command(TyperCommand):
    """Imports PyTorch once its arguments are parsed, which `--help` never reaches."""

    def invoke(self, ctx: Any) -> Any:
        import_pytorch()
        return super().invoke(ctx)


app = typer.Typer(
    help="Train MultiSWAG on Ray, and compare it with a deep ensemble.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _module in (runs, comparisons, costs, predictors, later, jobs):
    for _command in _module.app.registered_commands:
        _command.cls = _Command
    app.add_typer(_module.app)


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
    """Turn a failure with a known cause into one line on standard error and an exit status."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # The caller closed it.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        try:
            yield
        finally:
            _flush_output()
    except BrokenPipeError:  # The reader has gone, as `head` does, and wants no message.
        sys.exit(1)
    except Exception as error:
        from members import MultiswagError
        from members.data.preprocessing.names import printable
        from members.redaction import redacted
        from orchestrator.locations import is_store_error

        known = MultiswagError | OSError | MemoryError
        if not isinstance(error, known) and not is_store_error(error):
            trace = redacted(traceback.format_exc())
            sys.excepthook = lambda *_: sys.stderr.write(trace)
            raise
        message = " ".join(redacted(_described(error)).splitlines())
        print(f"error: {printable(message)}", file=sys.stderr)
        is_input = isinstance(error, ValueError) or getattr(error, "errno", None) in _BAD_PATH
        sys.exit(2 if is_input else 1)


def _flush_output() -> None:
    """Flush now, since Python's own flush at exit reports a failure as an ignored exception."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _described(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "this machine ran out of memory: use fewer rows, smaller images or a smaller network"
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error)
