"""The commands that work on a run or a search from this machine."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.options import (
    ExperimentArgument,
    Head,
    Out,
    SearchOut,
    Sets,
    default_out,
    load,
    print_unless_job,
    validated_out,
)

app = typer.Typer()

RunArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's folder or URI; or, with --out, an experiment.")
]
RunOf = Annotated[
    str | None, typer.Option(metavar="RUN", help="The run folder, if RUN names an experiment.")
]


@app.command()
def run(
    experiment: ExperimentArgument, out: Out = None, sets: Sets = None, address: Head = None
) -> None:
    """Train, evaluate and report. The same command again resumes."""
    from orchestrator import pipeline

    settings, out = load(experiment, sets), validated_out(out or default_out(experiment))
    if settings.study.model_dump(exclude_defaults=True):
        print("This is one run, without [study]. `multiswag study` runs all", file=sys.stderr)
    pipeline.run(settings, out, address=address)
    _summarise(out)


@app.command()
def train(
    experiment: ExperimentArgument, out: Out = None, sets: Sets = None, address: Head = None
) -> None:
    """Train the members that the run folder lacks."""
    from orchestrator import pipeline

    settings, out = load(experiment, sets), validated_out(out or default_out(experiment))
    with pipeline.opened(settings, out, address=address) as steps:
        steps.train()
    print(f"Trained: {steps.folder.path}")


@app.command()
def evaluate(
    target: RunArgument, out: RunOf = None, sets: Sets = None, address: Head = None
) -> None:
    """Score a trained run, and write results.csv."""
    from members.errors import InputError
    from orchestrator import pipeline
    from orchestrator.report import write_report
    from orchestrator.store.runs import RunFolder

    folder = RunFolder(out or target)
    if folder.record["kind"] != RunFolder.KIND:
        raise InputError(f"{folder.path} holds a search, not a run: run its best.toml instead")
    stored = folder.experiment
    experiment = load(target, sets) if out else stored.override(sets or ())
    with pipeline.opened(experiment, folder.path, trained=True, address=address) as steps:
        steps.evaluate()
        if folder.report.exists():
            write_report(steps.folder)
    _summarise(str(folder.path), "results.csv")


@app.command()
def report(target: RunArgument, out: RunOf = None) -> None:
    """Write report.html from an evaluated run, a search or a study, and its figures as PDFs."""
    from orchestrator.report import write_report, write_search_report
    from orchestrator.report.study import print_study, write_study_report
    from orchestrator.store.runs import RunFolder
    from orchestrator.store.searches import SearchFolder
    from orchestrator.store.studies import StudyFolder

    path = out or target
    if (study := StudyFolder(path)).exists():
        write_study_report(study)
        print_study(study)
        print(f"Wrote {study.report}")
    elif RunFolder(path).record["kind"] == SearchFolder.KIND:
        write_search_report(SearchFolder(path))
        _summarise_search(path)
    else:
        write_report(RunFolder(path), with_pdfs=True)
        _summarise(path)


@app.command()
def tune(
    experiment: ExperimentArgument, out: SearchOut = None, sets: Sets = None, address: Head = None
) -> None:
    """Search the settings in [tune], and find each method's best."""
    from orchestrator.search import tuning

    settings, out = load(experiment, sets), validated_out(out or default_out(experiment, "-tune"))
    tuning.tune(settings, out, address=address)
    _summarise_search(out)


@app.command()
def status(
    target: Annotated[
        str, typer.Argument(metavar="RUN", help="The folder or URI of a run, search or study.")
    ],
    verify: Annotated[
        bool, typer.Option("--verify", help="Read every tensor, to check its checksum.")
    ] = False,
) -> None:
    """Show the members, progress and failures of a run, whether or not it is still going."""
    from orchestrator.report.status import Status
    from orchestrator.report.study_status import StudyStatus
    from orchestrator.store.studies import StudyFolder

    study = StudyFolder(target)
    found = StudyStatus(study, verify) if study.exists() else Status(target, verify)
    found.show()
    if found.damage:
        raise typer.Exit(2)


@app.command()
def layers(
    experiment: ExperimentArgument,
    sets: Sets = None,
    depth: Annotated[int, typer.Option(min=1, help="Levels of nested modules to list.")] = 2,
) -> None:
    """List branchout points, with their share of weights and operations."""
    from members.nn.branching import describe_points
    from orchestrator.pipeline import prepare
    from orchestrator.planning.probing import probe
    from orchestrator.report.terminal import print_points

    plan, data = prepare(
        load(experiment, sets).override({"swag.branchout": None, "swag.window": None})
    )
    points = describe_points(*probe(plan.network, data, plan.experiment.seed))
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
    from orchestrator.locations import check_folder, locate, write
    from orchestrator.settings import Experiment
    from orchestrator.settings.template import commented_toml

    text = commented_toml(load(preset) if preset else Experiment(data={"source": "digits"}))
    if str(out) == "-":
        print(text, end="")
    elif locate(out).exists():
        raise InputError(f"{out} exists already: give another --out, or --out - to print the file")
    else:
        check_folder(out.parent)
        write(out, text.encode())
        print(f"Wrote {out}")


def _summarise(out: str, written: str = "report.html") -> None:
    from orchestrator.locations import locate
    from orchestrator.report.terminal import print_run

    folder = locate(out)
    print_run(folder)
    print_unless_job(f"Wrote {folder / written}")


def _summarise_search(out: str) -> None:
    from orchestrator.locations import locate
    from orchestrator.report.terminal import print_search
    from orchestrator.store.searches import SearchFolder

    folder = locate(out)
    print_search(folder)
    print_unless_job(f"Wrote {folder / 'report.html'}")
    if len(SearchFolder(out).winners()) > 1:
        command = ["multiswag", "run-best", str(folder), "--out", f"{folder}-winners"]
        print_unless_job(f"To compare the methods: {shlex.join(command)}")
    command = ["multiswag", "run", str(folder / "best.toml"), "--out", f"{folder}-best"]
    print_unless_job(f"Next: {shlex.join(command)}")
