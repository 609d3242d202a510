"""`multiswag submit`: runs, searches and studies as jobs on a cluster."""

import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.options import ExperimentArgument, Sets, default_out

if TYPE_CHECKING:
    from orchestrator.distributed.jobs.client import Jobs
    from orchestrator.distributed.jobs.submitting import Submission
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
Variables = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME[=VALUE]", help="Set a variable on the cluster. NAME alone passes your value."
    ),
]
Packages = Annotated[
    list[str] | None,
    typer.Option(metavar="PACKAGE", help="Install a package for the job, on each node it uses."),
]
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
    env: Variables = None,
    pip: Packages = None,
) -> None:
    kind = str(context.info_name)
    settings, jobs = _load(experiment, sets), _connect(address, env, pip)
    from orchestrator.distributed.jobs.submitting import Submission

    out = out or default_out(experiment, "" if kind == "run" else f"-{kind}")
    _follow_and_fetch(jobs, Submission(jobs, kind, settings, out, storage), detach, weights)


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
    for line in (jobs.logs(job.name) or job.message).splitlines()[-12:]:
        print(f"  {line}")


@app.command()
def logs(
    name: JobName,
    address: Dashboard = LOCAL_DASHBOARD,
    follow: Annotated[bool, typer.Option("--follow", help="Go on until the job ends.")] = False,
) -> None:
    """Print a job's output."""
    jobs = _connect(address)
    from members import MultiswagError
    from orchestrator.distributed.jobs.following import Follower

    jobs.find(name)
    if not follow:
        print(jobs.logs(name), end="")
    elif not Follower(jobs, name, sys.stdout).follow():
        raise MultiswagError(
            f"{name} was lost when the head restarted; the command that sent it resumes it"
        )


@app.command()
def stop(name: JobName, address: Dashboard = LOCAL_DASHBOARD) -> None:
    """Stop a job. The command that sent it resumes it."""
    jobs = _connect(address)
    print(f"{name}: {jobs.stop(jobs.find(name).name).state}")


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
    env: Variables = None,
    pip: Packages = None,
) -> None:
    """Bring back a job's folder as it stands."""
    jobs = _connect(address, env, pip)
    job = jobs.find(name)
    _fetch(jobs, storage or job.storage, out or job.out, weights)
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


def _connect(address: str, env: list[str] | None = None, pip: list[str] | None = None) -> "Jobs":
    from orchestrator.distributed.cluster.runtime import require_ray

    require_ray()
    from orchestrator.distributed.jobs.client import Jobs
    from orchestrator.distributed.jobs.dashboard import Dashboard
    from orchestrator.distributed.jobs.environment import Environment

    environment = Environment.parsed(env or (), pip or ())
    return Jobs(Dashboard(address), environment)


def _fetch(jobs: "Jobs", storage: str, out: str, weights: bool) -> None:
    from members.errors import InputError
    from orchestrator.distributed.jobs.fetching import fetch

    if not fetch(jobs, storage, out, weights):
        raise InputError(f"{storage} holds no run on the cluster, or none yet")


def _follow_and_fetch(jobs: "Jobs", sent: "Submission", detach: bool, weights: bool) -> None:
    from members import MultiswagError
    from orchestrator.distributed.jobs.dashboard import Unreachable
    from orchestrator.distributed.jobs.fetching import fetch

    address = ["--address", jobs.dashboard.address]

    def later() -> str:
        return f"multiswag submit {{logs --follow|stop|fetch}} {shlex.join([sent.name, *address])}"

    sent.send()
    if detach:
        print(f"Later: {later()}", file=sys.stderr)
        print(sent.name)
        return
    try:
        job = sent.see_through()
    except (KeyboardInterrupt, Unreachable):
        print(f"The job goes on: {later()}", file=sys.stderr)
        raise
    if job.state == "succeeded":
        if not sent.is_shared:
            _fetch(jobs, sent.storage, sent.out, weights)
        print(f"Wrote {job.out}/report.html")
        if job.kind == "tune":
            best = [f"{job.out}/best.toml", "--out", f"{job.out}-best", *address]
            print(f"Next: multiswag submit run {shlex.join([*best, *jobs.environment.options()])}")
    elif job.state == "failed" and job.exit_status in (1, 2):  # The job has said why.
        if job.exit_status == 1 and not sent.is_shared:
            fetch(jobs, sent.storage, sent.out, weights=False)
        raise typer.Exit(job.exit_status)
    else:
        raise MultiswagError(f"{job.name} has {job.state} ({job.cause}); the same command resumes")


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
