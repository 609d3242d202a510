"""Arguments that several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from orchestrator.settings import Experiment

ExperimentArgument = Annotated[
    str, typer.Argument(metavar="EXPERIMENT", help="A TOML file, or a preset such as demo.")
]
Out = Annotated[
    str | None,
    typer.Option(
        metavar="RUN", help="The run's folder or URI. Default: runs/ and the experiment's name."
    ),
]
SearchOut = Annotated[
    str | None,
    typer.Option(metavar="DIR", help="The search's folder or URI. Default: runs/NAME-tune."),
]
Sets = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, as in swag.rank=10."),
]
Head = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="Join the cluster that this machine is a node of, or auto. Default: embed a Ray.",
    ),
]


def check_count(option: str, count: int | None, limit: int) -> None:
    if count is not None and count > limit:
        from members.errors import InputError

        raise InputError(f"{option}: should be at most {limit:,}; got {count:,}")


def validated_out(out: str) -> str:
    """Refuse a folder that cannot be made now, and not after the data has been read."""
    from orchestrator.locations import check_folder, is_uri, locate

    if not is_uri(out):
        check_folder(locate(out))
    return out


def load(source: "str | Experiment", sets: list[str] | None = None) -> "Experiment":
    """Read an experiment. A job is given one that its sender has read."""
    from orchestrator.settings import Experiment

    return source if isinstance(source, Experiment) else Experiment.load(source, sets or ())


def print_unless_job(line: str) -> None:
    """Print a line about the user's paths. A job has other paths, so its sender prints those."""
    from members.sent import in_submitted_job

    if not in_submitted_job():
        print(line)


def default_out(source: str, suffix: str = "") -> str:
    from orchestrator.locations import file_name

    return str(Path("runs", Path(file_name(source)).stem + suffix))
