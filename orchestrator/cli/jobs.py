"""`multiswag submit`: runs, searches and studies as jobs on a cluster."""

import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.options import ExperimentArgument, Sets, default_out

if TYPE_CHECKING:
    from orchestrator.distributed.jobs.client import Jobs, SubmittedJob
    from orchestrator.settings import Experiment

app = typer.Typer(help="Send work as a job to a Ray cluster.", no_args_is_help=True)

LOCAL_DASHBOARD = "http://127.0.0.1:8265"
Dashboard = Annotated[
    str,
    typer.Option(
        metavar="URL",
        envvar=["RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"],
        help="The cluster's dashboard, which serves the Jobs API.",
    ),
]
BringWeights = Annotated[bool, typer.Option(help="Bring back the members' tensor files too.")]
JobName = Annotated[str, typer.Argument(metavar="JOB", help="A name from `multiswag submit list`.")]
_THEN = "follow it, and bring back its results. The same command again resumes."


@app.command("study", help=f"Send a study, {_THEN}")
@app.command("tune", help=f"Send a search, {_THEN}")
@app.command("run", help=f"Send a run, {_THEN}")
def submit(
    context: typer.Context,
    experiment: ExperimentArgument,
    out: Annotated[
        str | None,
        typer.Option(
            metavar="DIR",
            help="The results' folder or URI. Default: runs/NAME, with -tune or -study.",
        ),
    ] = None,
    sets: Sets = None,
    address: Dashboard = LOCAL_DASHBOARD,
    storage: Annotated[
        str | None,
        typer.Option(
            metavar="FOLDER",
            help="Where the job keeps its files: a URI, or a folder on the head node. Default: "
            "--out if that is a URI, else a folder in ~/multiswag-runs there.",
        ),
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Print the job's name and leave it to run.")
    ] = False,
    weights: BringWeights = True,
) -> None:
    kind = str(context.info_name)
    settings, jobs = _load(experiment, sets), _connect(address)
    out = out or default_out(experiment, "" if kind == "run" else f"-{kind}")
    _follow_and_fetch(jobs, jobs.submit(kind, settings, out, storage), storage, detach, weights)


@app.command("list")
def list_jobs(address: Dashboard = LOCAL_DASHBOARD) -> None:
    """List multiswag's jobs, oldest first."""
    rows = [
        (job.name, job.kind, job.state, _date(job.started), job.out)
        for job in _connect(address).all()
    ]
    rows.insert(0, ("Job", "Kind", "State", "Started", "Out"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


@app.command()
def status(name: JobName, address: Dashboard = LOCAL_DASHBOARD) -> None:
    """Show a job's state, its folders and its latest lines."""
    jobs = _connect(address)
    job = jobs.find(name)
    print(f"{job.name}: {job.kind}, {job.state}, started {_date(job.started)}")
    print(f"Storage: {job.storage}\nOut: {job.out}")
    for line in (jobs.logs(job) or job.message).splitlines()[-12:]:
        print(f"  {line}")


@app.command()
def logs(
    name: JobName,
    address: Dashboard = LOCAL_DASHBOARD,
    follow: Annotated[bool, typer.Option("--follow", help="Go on until the job ends.")] = False,
) -> None:
    """Print a job's output."""
    jobs = _connect(address)
    if follow:
        jobs.follow(jobs.find(name), sys.stdout)
    else:
        print(jobs.logs(jobs.find(name)), end="")


@app.command()
def stop(name: JobName, address: Dashboard = LOCAL_DASHBOARD) -> None:
    """Stop a job. The command that sent it resumes it."""
    jobs = _connect(address)
    print(f"{name}: {jobs.stop(jobs.find(name)).state}")


@app.command()
def fetch(
    name: JobName,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Default: the --out it was sent with.")
    ] = None,
    address: Dashboard = LOCAL_DASHBOARD,
    storage: Annotated[
        str | None,
        typer.Option(metavar="URI", help="The job's storage, if its URI has a password."),
    ] = None,
    weights: BringWeights = True,
) -> None:
    """Bring back a job's folder as it stands."""
    jobs = _connect(address)
    job = jobs.find(name)
    jobs.fetch(job, out or job.out, storage, weights)
    print(f"Wrote {out or job.out} (the job is {job.state})")


def _load(source: str, sets: list[str] | None) -> "Experiment":
    from members.errors import InputError
    from orchestrator.settings import Experiment

    experiment, folder = Experiment.read(source)
    experiment = experiment.anchored(folder, for_job=True).override(sets or ())
    if experiment.resources.engine == "local":
        raise InputError(
            "resources.engine: `multiswag submit` needs Ray, and the engine is local; add --set "
            "resources.engine=ray, or use `multiswag run` or `multiswag tune`"
        )
    return experiment.anchored(Path.cwd(), for_job=True)


def _connect(address: str) -> "Jobs":
    from orchestrator.distributed.cluster.runtime import require_ray

    require_ray()
    from orchestrator.distributed.jobs.client import Jobs

    return Jobs(address)


def _follow_and_fetch(
    jobs: "Jobs", job: "SubmittedJob", storage: str | None, detach: bool, weights: bool
) -> None:
    from members import MultiswagError

    later = f"multiswag submit {{logs --follow|stop|fetch}} {job.name} --address {jobs.address}"
    print(f"Sent {job.name}, which keeps its files in {job.storage}", file=sys.stderr)
    if detach:
        print(f"Later: {later}", file=sys.stderr)
        print(job.name)
        return
    try:
        job = jobs.follow(job, sys.stderr)
    except (KeyboardInterrupt, MultiswagError):
        print(f"The job goes on: {later}", file=sys.stderr)
        raise
    if job.state == "succeeded":
        if not job.is_shared:
            jobs.fetch(job, job.out, storage, weights)
        print(f"Wrote {job.out}/report.html")
        if job.kind == "tune":
            best = [f"{job.out}/best.toml", "--out", f"{job.out}-best", "--address", jobs.address]
            print(f"Next: multiswag submit run {shlex.join(best)}")
    elif job.state == "failed" and job.exit_status in (1, 2):  # The job has said why.
        if job.exit_status == 1 and not job.is_shared:
            jobs.fetch(job, job.out, storage, weights=False, missing_ok=True)
        raise typer.Exit(job.exit_status)
    else:
        cause = job.message.partition("\n")[0].partition(", last available logs")[0]
        raise MultiswagError(f"{job.name} has {job.state} ({cause}); the same command resumes")


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
