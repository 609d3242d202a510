"""Arguments that several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from orchestrator.settings import Experiment

Source = Annotated[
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


def load(source: str, sets: list[str] | None = None) -> "Experiment":
    from orchestrator.settings import Experiment

    return Experiment.load(source, sets or ())


def default_out(source: str, suffix: str = "") -> str:
    return str(Path("runs", Path(source).stem + suffix))
