"""`multiswag submit`: send a command as a job to a cluster, and manage jobs and stored runs."""

import shlex
import sys
import time
from collections.abc import Callable, Sequence
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.cli import comparisons, predictors, runs
from orchestrator.cli.options import default_out

if TYPE_CHECKING:
    from orchestrator.distributed.jobs.client import Jobs
    from orchestrator.distributed.jobs.submitting import Submission

app = typer.Typer(name="submit", help="Send work as a job to a Ray cluster.", no_args_is_help=True)

# The ordinary commands that a job can run.
COMMANDS: dict[str, Callable[..., None]] = {
    "run": runs.run,
    "tune": runs.tune,
    "study": comparisons.study,
    "evaluate": runs.evaluate,
    "export": predictors.export,
    "predict": predictors.predict,
}
_WITHOUT = {"export": ("weights",), "predict": ("weights", "storage")}

LOCAL_DASHBOARD = "http://127.0.0.1:8265"
Dashboard = Annotated[
    str,
    typer.Option(
        metavar="URL",
        envvar=["RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"],
        help="The cluster's dashboard, which serves the Jobs API.",
    ),
]
Storage = Annotated[
    str | None,
    typer.Option(
        metavar="FOLDER",
        help="Where the cluster keeps the run: a URI, or a folder on the head node. Default: "
        "the run's own URI, else a folder in ~/multiswag-runs there.",
    ),
]
WholeStorage = Annotated[
    str | None, typer.Option(metavar="URI", help="The run's storage, if its URI has a password.")
]
Detach = Annotated[bool, typer.Option("--detach", help="Print the job's name and leave it to run.")]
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
StoredName = Annotated[
    str,
    typer.Argument(
        metavar="NAME", help="A job's name, or one from `multiswag submit list --stored`."
    ),
]


def _submit(
    kind: str,
    /,
    address: Dashboard = LOCAL_DASHBOARD,
    storage: Storage = None,
    detach: Detach = False,
    weights: BringWeights = True,
    env: Variables = None,
    pip: Packages = None,
    **arguments: Any,
) -> None:
    jobs = _connect(address, env, pip)
    from orchestrator.distributed.jobs.dashboard import Unreachable
    from orchestrator.distributed.jobs.orders import order_for
    from orchestrator.distributed.jobs.submitting import Submission

    if "experiment" in arguments and not arguments["out"]:
        arguments["out"] = default_out(arguments["experiment"], f"-{kind}" * (kind != "run"))
    sent = Submission(jobs, order_for(jobs, kind, storage, **arguments))

    def later() -> str:
        words = shlex.join([sent.name, "--address", jobs.dashboard.address])
        return f"multiswag submit {{logs --follow|stop|fetch}} {words}"

    sent.send()
    if detach:
        print(f"Later: {later()}", file=sys.stderr)
        print(sent.name)
        return
    try:
        _follow_and_fetch(jobs, sent, weights)
    except (KeyboardInterrupt, Unreachable):
        print(f"The job goes on: {later()}", file=sys.stderr)
        raise


def _add_submitted(kind: str, ordinary: Callable[..., None]) -> None:
    """Add a command that has the ordinary one's options, and then those of a job."""

    def command(**given: Any) -> None:
        _submit(kind, **given)

    options = signature(_submit).parameters.copy()
    for name in ("kind", "arguments", *_WITHOUT.get(kind, ())):
        del options[name]
    own = [one for one in signature(ordinary).parameters.values() if one.name not in options]
    listed = [one.replace(kind=Parameter.KEYWORD_ONLY) for one in (*own, *options.values())]
    command.__signature__ = Signature(listed)  # type: ignore[attr-defined]
    command.__annotations__ = {one.name: one.annotation for one in listed}
    app.command(kind, help=f"Send `multiswag {kind}`, follow it, and bring back its results.")(
        command
    )


for _kind, _ordinary in COMMANDS.items():
    _add_submitted(_kind, _ordinary)


@app.command("list")
def list_jobs(
    address: Dashboard = LOCAL_DASHBOARD,
    is_stored: Annotated[
        bool, typer.Option("--stored", help="List the stored runs, which outlive a head's restart.")
    ] = False,
    env: Variables = None,
    pip: Packages = None,
) -> None:
    """List multiswag's jobs, oldest first."""
    jobs = _connect(address, env, pip)
    if not is_stored:
        rows = [(job.name, job.kind, job.state, _date(job.started), job.out) for job in jobs.all()]
        _print_table(("Job", "Kind", "State", "Started", "Out"), rows)
        return
    from rich.filesize import decimal

    from orchestrator.distributed.jobs.stored import listed

    found = []
    for one, size in listed(jobs):
        shown = decimal(size) if size else ""
        found.append((one.name, one.kind, _date(one.started), shown, one.storage, one.out))
    _print_table(("Name", "Last job", "Started", "Size", "Storage", "Out"), found)


@app.command()
def status(name: JobName, address: Dashboard = LOCAL_DASHBOARD) -> None:
    """Show a job's state, its folders and its latest lines."""
    jobs = _connect(address)
    from members.redaction import redacted

    job = jobs.find(name)
    print(f"{job.name}: {job.kind}, {job.state}, started {_date(job.started)}")
    print(f"Storage: {job.storage}\nOut: {job.out}")
    for line in redacted(jobs.logs(job.name) or job.message).splitlines()[-12:]:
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
    from members.redaction import redacted
    from orchestrator.distributed.jobs.following import Follower

    jobs.find(name)
    if not follow:
        print(redacted(jobs.logs(name)), end="")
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
    name: StoredName,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Default: the --out it was sent with.")
    ] = None,
    address: Dashboard = LOCAL_DASHBOARD,
    storage: WholeStorage = None,
    weights: BringWeights = True,
    env: Variables = None,
    pip: Packages = None,
) -> None:
    """Bring back a run's folder as it stands, or the output of an export or a prediction."""
    jobs = _connect(address, env, pip)
    from orchestrator.distributed.jobs import fetching, stored

    record = stored.record_of(jobs, name)
    has_copy = record.out and not record.out.startswith("~")  # That is the head's home.
    out = out or (record.out if has_copy else str(Path("runs", record.name)))
    fetching.fetch(jobs, record.kind, storage or record.storage, out, weights)
    job = jobs.get(record.job) if record.job else None
    print(f"Wrote {out}" + (f" (the job is {job.state})" if job else ""))


@app.command()
def delete(
    name: StoredName,
    address: Dashboard = LOCAL_DASHBOARD,
    storage: WholeStorage = None,
    env: Variables = None,
    pip: Packages = None,
) -> None:
    """Delete a stored run, and the files that were sent for it alone. A fetched copy stays."""
    jobs = _connect(address, env, pip)
    from orchestrator.distributed.jobs import stored

    print(f"Deleted {stored.delete(jobs, name, storage)}")


def _connect(address: str, env: list[str] | None = None, pip: list[str] | None = None) -> "Jobs":
    from orchestrator.distributed.cluster.runtime import require_ray

    require_ray()
    from orchestrator.distributed.jobs.client import Jobs
    from orchestrator.distributed.jobs.dashboard import Dashboard
    from orchestrator.distributed.jobs.environment import Environment

    environment = Environment.parsed(env or (), pip or ())
    jobs = Jobs(Dashboard(address), environment)
    if pip:  # Ray shows nothing meanwhile, and tries a failed installation three times.
        print("Each node installs the --pip packages once, which may take minutes", file=sys.stderr)
    return jobs


def _follow_and_fetch(jobs: "Jobs", sent: "Submission", weights: bool) -> None:
    from members import MultiswagError
    from orchestrator.distributed.jobs.fetching import fetch

    job, order = sent.see_through(), sent.order
    if job.state == "failed" and job.exit_status in (1, 2):  # The job has said why.
        if job.exit_status == 1 and not (sent.is_shared or order.output):
            fetch(jobs, job.kind, sent.storage, order.out, weights=False, missing_ok=True)
        raise typer.Exit(job.exit_status)
    if job.state != "succeeded":
        raise MultiswagError(f"{job.name} has {job.state} ({job.cause}); the same command resumes")
    if not sent.is_shared:
        fetch(jobs, job.kind, sent.storage, order.out, weights)
    main = {"export": "", "predict": "", "evaluate": "/results.csv"}.get(job.kind, "/report.html")
    print(f"Wrote {job.out}{main}")
    if job.kind == "export":
        predictors.suggest_use(Path(order.out))
    if job.kind == "tune":
        best = [f"{job.out}/best.toml", "--out", f"{job.out}-best"]
        best += ["--address", jobs.dashboard.address, *jobs.environment.options()]
        print(f"Next: multiswag submit run {shlex.join(best)}")


def _print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
