"""A client of the Ray Jobs API: start, find and stop multiswag's jobs."""

import json
import signal
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray.job_submission import JobDetails

from members.errors import InputError
from members.redaction import redacted
from members.sent import SENT
from orchestrator.distributed.cluster.joining import PACKAGES
from orchestrator.distributed.jobs.dashboard import Dashboard
from orchestrator.distributed.jobs.environment import Environment

POLL_SECONDS = 0.5
# A job that is lost with its head or its node is sent again this many times, at most.
MOST_RESENDS = 5
# How a driver ends when it is killed, or its node shuts down. Ray's handler exits with the signal.
_KILLED = (-9, -signal.SIGTERM, signal.SIGTERM)


@dataclass(frozen=True)
class SubmittedJob:
    """A submitted job. `storage` is its folder on the cluster, and `out` the user's copy."""

    name: str
    kind: str
    storage: str
    out: str
    state: str
    started: float
    message: str
    exit_status: int | None
    error_type: str

    @property
    def ended(self) -> bool:
        return self.state not in ("pending", "running")

    @property
    def was_lost(self) -> bool:
        """Whether it was ended from outside, and not by the user or by an error of its own."""
        is_outside = self.error_type.startswith("JOB_SUPERVISOR") or self.exit_status in _KILLED
        return self.state == "failed" and is_outside

    @property
    def cause(self) -> str:
        """Why Ray says that it ended, in one line."""
        if self.error_type != "RUNTIME_ENV_SETUP_FAILURE":
            return redacted(self.message.partition("\n")[0].partition(", last available logs")[0])
        lines = [line.strip() for line in self.message.strip().splitlines()]
        last = next((line for line in reversed(lines) if line.startswith("ERROR")), lines[-1])
        return redacted(f"the head could not set up its packages; check --pip: {last:.300}")


@dataclass
class Jobs:
    """A cluster's jobs. Those that this starts get `environment`."""

    dashboard: Dashboard
    environment: Environment

    def start(
        self,
        name: str,
        spec: dict[str, Any],
        labels: dict[str, str],
        places: dict[str, str],
        packages: list[str],
    ) -> None:
        """Start a job, unless an earlier call has, whose answer was lost.

        `spec` is sent as a file, since the command goes through a shell. `places` says where the
        cluster has each sent path, and `packages` are those of them that workers read.
        """
        if self.get(name):
            return
        runtime_env = self.environment.for_ray()
        runtime_env["py_modules"] = [*PACKAGES, *packages]
        # Ray would take $NAME in a variable's value for another variable.
        runtime_env["env_vars"][SENT] = json.dumps(places).replace("$", r"\u0024")
        for package in packages:
            self.dashboard.pin(package.removeprefix("gcs://"))
        with (
            tempfile.TemporaryDirectory(prefix="multiswag-") as folder,
            self.dashboard.plain_errors(),
        ):
            Path(folder, "order.json").write_text(json.dumps(spec), encoding="ascii")
            self.dashboard.client.submit_job(
                entrypoint="exec python -m orchestrator.job order.json",
                submission_id=name,
                runtime_env=runtime_env | {"working_dir": folder, "excludes": ["*.pyc"]},
                metadata=labels,
            )

    def all(self) -> list[SubmittedJob]:
        with self.dashboard.plain_errors():
            listed = self.dashboard.client.list_jobs()
        found = [job for job in listed if "multiswag" in (job.metadata or {})]
        return sorted(map(_job, found), key=lambda job: job.started)

    def get(self, name: str) -> SubmittedJob | None:
        response = self.dashboard.request("GET", f"/api/jobs/{name}")
        return None if response is None else _job(JobDetails(**response.json()))

    def find(self, name: str) -> SubmittedJob:
        jobs = {job.name: job for job in self.all()}
        if name not in jobs:
            latest = ", ".join(list(jobs)[-3:]) or "none"
            raise InputError(
                f"{self.dashboard.address} has no job '{name}'; its latest are: {latest}. "
                "`multiswag submit list --stored` also has runs from before a restart"
            )
        return jobs[name]

    def logs(self, name: str) -> str:
        response = self.dashboard.request("GET", f"/api/jobs/{name}/logs")
        return "" if response is None else str(response.json()["logs"])

    def ask_to_stop(self, name: str) -> None:
        self.dashboard.request("POST", f"/api/jobs/{name}/stop")

    def stop(self, name: str) -> SubmittedJob:
        self.ask_to_stop(name)
        while not (job := self.find(name)).ended:
            time.sleep(POLL_SECONDS)
        return job


def _job(details: Any) -> SubmittedJob:
    return SubmittedJob(
        details.submission_id,
        **{key: (details.metadata or {}).get(key, "") for key in ("kind", "storage", "out")},
        state=details.status.value.lower(),
        started=(details.start_time or 0) / 1000,
        message=details.message or "",
        exit_status=details.driver_exit_code,
        error_type=details.error_type or "",
    )
