"""The commands that make a predictor, and that use one."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.options import Sets, check_count, print_unless_job

MOST_WORKERS, MOST_BODY_MB = 100_000, 2000

ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="An exported predictor.")]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Run the Python files that build its network.")
]
DeviceOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="cpu, cuda or cuda:N. Default: a GPU, if one works."),
]

Abstain = Annotated[
    float | None,
    typer.Option(
        metavar="ERROR",
        help="Mark the rows to pass to a person, so that the rest have this error rate, or RMSE.",
    ),
]

RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A trained run's folder or URI.")]
NewModel = Annotated[str, typer.Option(metavar="MODEL", help="The new folder.")]
Format = Annotated[
    str, typer.Option(metavar="NAME", help="pytorch, or onnx to add MODEL/model.onnx.")
]
Keep = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN", help="Copy this column too, as identifiers are."),
]
Decimal = Annotated[
    str | None, typer.Option(metavar="MARK", help="The table's decimal mark, if it is unclear.")
]
Encoding = Annotated[
    str | None, typer.Option(metavar="NAME", help="A text table's encoding. Default: UTF-8.")
]
Sheet = Annotated[
    str | None, typer.Option(metavar="NAME", help="The sheet to read in an xlsx file.")
]
Workers = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Predict on N workers, with Ray Data.")
]
Cluster = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Predict on this cluster, or auto.")
]

app = typer.Typer()


@app.command()
def export(
    run: RunArgument,
    out: NewModel,
    method: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="One of the run's methods, or best for the verdict's. Default: multiswag. "
            "Unless you name the method, it gets a temperature if it needs one.",
        ),
    ] = None,
    sets: Sets = None,
    device: DeviceOption = None,
    abstain: Abstain = None,
    format: Format = "pytorch",
) -> None:
    """Write a predictor that needs neither Ray nor the training data."""
    from members.deploy.bundle import Bundle
    from members.nn.devices import keep_freed_memory
    from orchestrator.deploy import exporting

    keep_freed_memory()
    folder = exporting.export(
        run, out, method=method, overrides=sets or (), device=device, abstain=abstain, format=format
    )
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    bundle = Bundle.read(folder.joinpath)
    if method == "best":
        print(f"The verdict recommends {bundle.about['method']}")
    print_unless_job(f"Wrote {folder} ({size / 1e6:,.1f} MB)")
    if format == "onnx":
        print(
            f"{folder / exporting.MODEL_FILE} needs only an ONNX runtime, and agrees with PyTorch"
        )
    if threshold := bundle.threshold:
        print(
            f"For an error of {abstain:g}, it answers {threshold.kept:.0%} of the validation rows"
        )
    suggest_use(folder)


def suggest_use(folder: Path) -> None:
    from members.deploy.bundle import Bundle

    bundle = Bundle.read(folder.joinpath)
    has_code = bundle.network.code is not None
    if bundle.preprocessing is None:
        trusting = ", trust_code=True" if has_code else ""
        call = f"Predictor.load({str(folder)!r}{trusting}).predict(inputs)"
        print_unless_job(f"Next, in Python: from members import Predictor; {call}")
    else:
        command = ["multiswag", "predict", str(folder), "INPUT", "--out", "predictions.csv"]
        print_unless_job(f"Next: {shlex.join([*command, '--trust-code'] if has_code else command)}")


@app.command()
def predict(
    model: ModelArgument,
    source: Annotated[
        str, typer.Argument(metavar="INPUT", help="A table or an image, or a folder of either.")
    ],
    out: Annotated[
        str,
        typer.Option(
            metavar="PATH", help="A .csv, .tsv or .parquet file, or a folder, which can resume."
        ),
    ],
    keep: Keep = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    trust_code: TrustCode = False,
    workers: Workers = None,
    address: Cluster = None,
    device: DeviceOption = None,
    abstain: Abstain = None,
) -> None:
    """Write one row an input, with its uncertainty."""
    from members.data.preprocessing.names import printable
    from members.nn.devices import keep_freed_memory
    from members.redaction import redacted
    from orchestrator.deploy import predicting

    check_count("--workers", workers, MOST_WORKERS)
    keep_freed_memory()
    options = keep or (), decimal, trust_code, workers, address
    rows, notes = predicting.predict(
        model, source, out, *options, encoding=encoding, sheet=sheet, device=device, abstain=abstain
    )
    for note in notes:
        print(printable(note), file=sys.stderr)
    print_unless_job(f"Wrote {rows:,} row(s) to {redacted(str(out))}")


@app.command()
def serve(
    model: ModelArgument,
    host: Annotated[
        str,
        typer.Option(metavar="ADDRESS", help="Where to listen. Beyond loopback it needs a token."),
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="The port.")] = 8000,
    token_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A bearer token to require. Default: MULTISWAG_TOKEN."),
    ] = None,
    is_open: Annotated[
        bool, typer.Option("--open", help="Serve anyone who can reach --host, if no token is set.")
    ] = False,
    max_body_mb: Annotated[
        float, typer.Option(metavar="MB", help="A larger request gets status 413.")
    ] = 8,
    max_queue: Annotated[
        int, typer.Option(min=1, metavar="N", help="Beyond N requests in progress, status 503.")
    ] = 256,
    address: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Serve with Ray Serve on this cluster, or auto."),
    ] = None,
    replicas: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Ray Serve's replicas. Default: 1.")
    ] = None,
    trust_code: TrustCode = False,
    device: DeviceOption = None,
    abstain: Abstain = None,
) -> None:
    """Answer HTTP requests with what predict writes. A changed MODEL is checked, then served."""
    from members.errors import InputError
    from members.nn.devices import keep_freed_memory
    from orchestrator.deploy import serving
    from orchestrator.serving.options import Options, token_digest

    check_count("--max-queue", max_queue, MOST_WORKERS)
    if not 0.001 <= max_body_mb <= MOST_BODY_MB:
        raise InputError(f"--max-body-mb: should be 0.001 to {MOST_BODY_MB:,}; got {max_body_mb}")
    keep_freed_memory()
    serving.serve(
        model,
        host,
        port,
        Options(round(max_body_mb * 1e6), max_queue, token_digest(token_file)),
        is_open=is_open,
        address=address,
        replicas=replicas,
        trust_code=trust_code,
        device=device,
        abstain=abstain,
    )
