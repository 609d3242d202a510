"""The `multiswag` command. Commands import what they need, so that `--help` is quick."""

import shlex
import sys
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from orchestrator.settings import Experiment

app = typer.Typer(
    help="Train MultiSWAG on Ray, and compare it with a deep ensemble.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Source = Annotated[
    str, typer.Argument(metavar="EXPERIMENT", help="A TOML file, or a preset such as demo.")
]
Target = Annotated[
    str, typer.Argument(metavar="RUN", help="A run folder; or, with --out, an experiment.")
]
Out = Annotated[
    Path | None,
    typer.Option(metavar="RUN", help="The run folder. Default: runs/ and the experiment's name."),
]
RunOf = Annotated[
    Path | None, typer.Option(metavar="RUN", help="The run folder, if RUN names an experiment.")
]
Sets = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, as in swag.rank=10."),
]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"multiswag {version('multiswag')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
def run(experiment: Source, out: Out = None, sets: Sets = None) -> None:
    """Train, evaluate and report. The same command again resumes."""
    from orchestrator import workflow

    out = out or _default_out(experiment)
    workflow.run(_load(experiment, sets), out)
    _summarise(out, "report.html")


@app.command()
def train(experiment: Source, out: Out = None, sets: Sets = None) -> None:
    """Train the members that the run folder lacks."""
    from orchestrator import workflow

    with workflow.opened(_load(experiment, sets), out or _default_out(experiment)) as steps:
        steps.train()
    print(f"Trained: {steps.folder.path}")


@app.command()
def evaluate(target: Target, out: RunOf = None, sets: Sets = None) -> None:
    """Score a trained run, and write results.csv."""
    from orchestrator import workflow
    from orchestrator.report import write_report
    from orchestrator.run_store import RunFolder

    folder = RunFolder(out or Path(target))
    stored = folder.experiment
    experiment = _load(target, sets) if out else stored.override(sets or ())
    with workflow.opened(experiment, folder.path, trained=True) as steps:
        steps.evaluate()
        if folder.report.exists():
            write_report(steps.folder)
    _summarise(folder.path, "results.csv")


@app.command()
def report(target: Target, out: RunOf = None) -> None:
    """Write report.html from an evaluated run, or from a search."""
    from orchestrator.report import write_report, write_search_report
    from orchestrator.run_store import RunFolder
    from orchestrator.search_store import SearchFolder

    path = out or Path(target)
    if RunFolder(path).record["kind"] == SearchFolder.KIND:
        write_search_report(SearchFolder(path))
        _summarise_search(path)
    else:
        write_report(RunFolder(path))
        _summarise(path, "report.html")


@app.command()
def tune(
    experiment: Source,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The search's folder. Default: runs/NAME-tune."),
    ] = None,
    sets: Sets = None,
) -> None:
    """Search the constant rate, rank, branchout and scale."""
    from orchestrator import search

    out = out or Path(f"{_default_out(experiment)}-tune")
    search.tune(_load(experiment, sets), out)
    _summarise_search(out)


@app.command()
def layers(
    experiment: Source,
    sets: Sets = None,
    depth: Annotated[int, typer.Option(min=1, help="Levels of nested modules to list.")] = 2,
) -> None:
    """List branchout points, with their share of weights and operations."""
    from members.branching import describe_points
    from orchestrator.plan import probe
    from orchestrator.report.terminal import print_points
    from orchestrator.workflow import prepare

    plan, data = prepare(_load(experiment, sets).override({"swag.branchout": None}))
    points = describe_points(*probe(plan.experiment, data))
    print_points([point for point in points if point.name.count(".") < depth])


@app.command()
def init(
    preset: Annotated[str | None, typer.Argument(help="A preset to start from.")] = None,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="Where to write; - is standard output.")
    ] = Path("experiment.toml"),
) -> None:
    """Write a commented experiment file to start from."""
    from members.errors import InputError
    from members.files import write_whole
    from orchestrator.settings import Experiment
    from orchestrator.settings.template import commented_toml

    text = commented_toml(_load(preset) if preset else Experiment(data={"source": "digits"}))
    if str(out) == "-":
        print(text, end="")
    elif out.exists():
        raise InputError(f"{out} exists already: give another --out, or --out - to print the file")
    else:
        write_whole(out, text.encode())
        print(f"Wrote {out}")


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app()
    except Exception as error:
        from members import MultiswagError

        if not isinstance(error, MultiswagError | OSError):
            raise
        print(f"error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ValueError) else 1)


def _load(source: str, sets: list[str] | None = None) -> "Experiment":
    from orchestrator.settings import Experiment

    return Experiment.load(source, sets or ())


def _default_out(source: str) -> Path:
    return Path("runs", Path(source).stem)


def _summarise(out: Path, written: str) -> None:
    from orchestrator.report.terminal import print_summary
    from orchestrator.run_store import RunFolder

    print_summary(RunFolder(out).read_results()[0])
    print(f"Wrote {out / written}")


def _summarise_search(out: Path) -> None:
    from orchestrator.report.terminal import print_trials
    from orchestrator.search_store import SearchFolder

    trials, experiment = SearchFolder(out).read_table()
    print_trials(trials, experiment.tune.metric)
    print(f"Wrote {out / 'report.html'}")
    command = ["multiswag", "run", str(out / "best.toml"), "--out", f"{out}-best"]
    print(f"Next: {shlex.join(command)}")
