"""The commands that work on several runs."""

from typing import Annotated

import typer

from orchestrator.cli.options import (
    ExperimentArgument,
    Head,
    Sets,
    check_count,
    default_out,
    load,
    validated_out,
)

app = typer.Typer()

MOST_REPEATS = 100_000


@app.command()
def compare(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="Evaluated runs, or folders of them.")
    ],
    out: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Also write comparison.csv and comparison.html there."),
    ] = None,
) -> None:
    """Compare runs. Those that differ only in seed or fold are averaged, with standard errors."""
    from orchestrator.report.comparison import Comparison
    from orchestrator.report.terminal import print_comparison

    if out is not None:
        validated_out(out)
    found = Comparison(runs)
    print_comparison(found)
    if out is not None:
        print(f"Wrote {found.write(out)}")


@app.command()
def run_best(
    search: Annotated[str, typer.Argument(metavar="SEARCH", help="A search's folder or URI.")],
    out: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="The folder of the runs. Default: SEARCH-winners."),
    ] = None,
    sets: Sets = None,
    address: Head = None,
) -> None:
    """Run each method at its own best settings, and compare. The same command again resumes."""
    from orchestrator.locations import locate
    from orchestrator.report.terminal import print_comparison
    from orchestrator.studies.winners import run_winners

    out = validated_out(out or f"{locate(search).absolute()}-winners")
    found = run_winners(search, out, sets or (), address)
    print_comparison(found)
    print(f"Wrote {found.write(out)}")


@app.command()
def repeat(
    experiment: ExperimentArgument,
    out: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="The folder of the runs. Default: runs/NAME-repeats."),
    ] = None,
    seeds: Annotated[
        int, typer.Option(min=1, metavar="N", help="Seeds, counted up from the experiment's.")
    ] = 1,
    folds: Annotated[
        int | None, typer.Option(min=2, metavar="K", help="Test on each of K folds in turn.")
    ] = None,
    sets: Sets = None,
    address: Head = None,
) -> None:
    """Run an experiment over seeds or folds, and compare. The same command again resumes."""
    check_count("--seeds", seeds, MOST_REPEATS)
    check_count("--folds", folds, MOST_REPEATS)
    check_count("--seeds times --folds", seeds * (folds or 1), MOST_REPEATS)
    from orchestrator.studies import running

    settings = load(experiment, sets)
    out = validated_out(out or default_out(experiment, "-repeats"))
    outcome = running.repeat(settings, out, seeds, folds, address)
    outcome.checked()
    compare([str(outcome.folder.path / run.name) for run in outcome.folder.record.runs], out)
    print(f"Wrote {outcome.folder.report}")


@app.command()
def study(
    experiment: ExperimentArgument,
    out: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="The study's folder or URI. Default: runs/NAME-study."),
    ] = None,
    sets: Sets = None,
    address: Head = None,
) -> None:
    """Run every cell of [study], and compare the methods. The same command again resumes."""
    from orchestrator.studies.cells import has_search
    from orchestrator.studies.running import run_study

    settings, out = load(experiment, sets), validated_out(out or default_out(experiment, "-study"))
    run_study(settings, out, address, has_search(settings)).show()
