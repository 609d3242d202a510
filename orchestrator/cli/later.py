"""The commands that follow a first run: distil it, recalibrate it, and choose rows to label."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import predictors as given
from orchestrator.cli.options import Sets, check_count

# Choosing takes time in proportion to the square of this.
MOST_PICKS = 20_000

app = typer.Typer()


@app.command()
def distill(
    run: given.RunArgument,
    out: given.NewModel,
    unlabelled: Annotated[
        Path | None, typer.Option(metavar="INPUT", help="More inputs to learn on, without targets.")
    ] = None,
    invented: Annotated[
        int | None,
        typer.Option(
            "--made-up", min=0, metavar="N", help="Inputs to make up. Default: by the data."
        ),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Steps to train, up to a whole epoch.")
    ] = None,
    method: Annotated[
        str | None, typer.Option(metavar="NAME", help="The method to learn from, as in export.")
    ] = None,
    sets: Sets = None,
    decimal: given.Decimal = None,
    encoding: given.Encoding = None,
    sheet: given.Sheet = None,
    device: given.DeviceOption = None,
    abstain: given.Abstain = None,
    format: given.Format = "pytorch",
) -> None:
    """Train one network on the ensemble's predictions, and write it as a predictor."""
    from orchestrator.deploy import distilling
    from orchestrator.deploy.inputs import TableOptions

    kept = distilling.distill(
        run,
        out,
        unlabelled=unlabelled,
        options=TableOptions((), decimal, encoding, sheet),
        invented=invented,
        steps=steps,
        method=method,
        overrides=sets or (),
        device=device,
        abstain=abstain,
        format=format,
    )
    print(f"{f'On {kept.rows:,} test rows':<22}{'NLL':>9}{'Time':>8}")
    for name, one in zip(("One network", "Ensemble", "Student"), kept[1:], strict=True):
        print(f"{name:<22}{one.nll:9.4f}{one.seconds / kept.single.seconds:7.1f}×")
    if kept.share is None:
        print("The ensemble gains nothing over one network on these rows")
    else:
        print(f"The student keeps {kept.share:.0%} of the ensemble's gain over one network")
    print(f"Wrote {out}")
    given.suggest_use(Path(out))


@app.command()
def calibrate(
    model: given.ModelArgument,
    source: Annotated[
        Path,
        typer.Argument(
            metavar="LABELLED",
            help="Rows that it did not train on: a table, or a folder of images for each class.",
        ),
    ],
    out: given.NewModel,
    adaptive: Annotated[
        bool, typer.Option("--adaptive", help="The rows are the next in a series in time.")
    ] = False,
    all_new: Annotated[
        bool, typer.Option("--all-new", help="No row trained the model, so its bounds may narrow.")
    ] = False,
    target: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The target. Default: as in training.")
    ] = None,
    decimal: given.Decimal = None,
    encoding: given.Encoding = None,
    sheet: given.Sheet = None,
    trust_code: given.TrustCode = False,
    device: given.DeviceOption = None,
    abstain: given.Abstain = None,
    format: given.Format = "pytorch",
) -> None:
    """Write a predictor whose calibration is fitted on fresh labelled rows. Nothing is trained."""
    from members import Predictor
    from orchestrator.deploy import recalibrating
    from orchestrator.deploy.inputs import TableOptions
    from orchestrator.devices import driver_device

    here = driver_device(device, on_ray=False)
    predictor = Predictor.load(model, trust_code=trust_code, device=here)
    options = TableOptions((), decimal, encoding, sheet)
    choices = target, adaptive, all_new, abstain, format
    _print_notes(recalibrating.calibrate(predictor, source, out, options, *choices))
    print(f"Wrote {out}")


@app.command()
def select(
    model: given.ModelArgument,
    pool: Annotated[
        Path, typer.Argument(metavar="POOL", help="An unlabelled table, or a folder of images.")
    ],
    rows: Annotated[int, typer.Option(min=1, metavar="N", help="How many rows to pick.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .csv, .tsv or .parquet file.")],
    labelled: Annotated[
        Path | None,
        typer.Option(metavar="INPUT", help="Rows that have labels, which picks should be unlike."),
    ] = None,
    keep: given.Keep = None,
    decimal: given.Decimal = None,
    encoding: given.Encoding = None,
    sheet: given.Sheet = None,
    trust_code: given.TrustCode = False,
    workers: given.Workers = None,
    address: given.Cluster = None,
    device: given.DeviceOption = None,
) -> None:
    """Write the rows of a pool to label next, best first."""
    from members import Predictor
    from orchestrator.deploy import selecting
    from orchestrator.deploy.inputs import TableOptions
    from orchestrator.deploy.predicting import started_predictors
    from orchestrator.devices import driver_device

    check_count("--rows", rows, MOST_PICKS)
    check_count("--workers", workers, given.MOST_WORKERS)
    here = driver_device(device, on_ray=bool(workers or address))
    predictor = Predictor.load(model, trust_code=trust_code, device=here)
    started = started_predictors(predictor, model, workers, address, device)
    options = TableOptions(tuple(keep or ()), decimal, encoding, sheet)
    count, notes = selecting.select(predictor.bundle, started, pool, rows, out, options, labelled)
    _print_notes(notes)
    print(f"Wrote {count:,} row(s) to {out}")


def _print_notes(notes: Iterable[str]) -> None:
    from members.data.preprocessing.names import printable

    for note in notes:
        print(printable(note), file=sys.stderr)
