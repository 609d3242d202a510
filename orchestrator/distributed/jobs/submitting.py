"""Send a command as a job, and see it through: a job that is lost is sent again, and resumes."""

import getpass
import hashlib
import os
import re
import secrets
import sys
from pathlib import Path

from members.errors import InputError, MultiswagError
from members.redaction import redacted_settings
from orchestrator.distributed.jobs.client import MOST_RESENDS, Jobs, SubmittedJob
from orchestrator.distributed.jobs.dashboard import say
from orchestrator.distributed.jobs.following import Follower
from orchestrator.distributed.jobs.needs import needs, own_code
from orchestrator.locations import file_name, is_uri, locate
from orchestrator.settings import Experiment
from orchestrator.store import archiving
from orchestrator.version import __version__


class Submission:
    """A command for a cluster. `storage` is its folder there, and `out` the user's copy."""

    name: str

    def __init__(
        self, jobs: Jobs, kind: str, experiment: Experiment, out: str, storage: str | None
    ) -> None:
        self._jobs, self._kind = jobs, kind
        self.out = out = out.rstrip("/") if is_uri(out) else str(locate(out).resolve())
        storage = storage.rstrip("/") if storage else out if is_uri(out) else _usual_storage(out)
        if is_uri(out) and storage != out:
            raise InputError("--storage: a job with a URI for --out keeps its files there")
        if storage != out:
            archiving.check_destination(Path(out))
        self.storage = storage
        self._order = needs(jobs.dashboard, kind, experiment, storage) | {
            "kind": kind,
            "experiment": experiment.model_dump(exclude_unset=True),
            "code": own_code(experiment),
            "copy_of": None if is_uri(out) else archiving.copied_run(Path(out)),
            "storage": storage,
        }

    @property
    def is_shared(self) -> bool:
        """Whether `out` is the folder that the job writes, so that nothing needs downloading."""
        if is_uri(self.out):
            return True
        is_there = self.out == self.storage and archiving.identifier(Path(self.out)) is not None
        return is_there and archiving.copied_run(Path(self.out)) is None

    def send(self, again: bool = False) -> None:
        jobs, shown = self._jobs, redacted_settings({"storage": self.storage, "out": self.out})
        for job in jobs.dashboard.patiently(jobs.all):
            if job.storage == shown["storage"] and not job.ended:
                raise InputError(
                    f"{job.name} is at work in {self.storage}: follow it, or stop it first"
                )
        self.name = f"{_slug(self.out)}-{secrets.token_hex(3)}"
        labels = {"multiswag": __version__, "kind": self._kind} | shown
        order = self._order | {"again": again}
        jobs.dashboard.patiently(lambda: jobs.start(self.name, order, labels))
        say(f"Sent {self.name}, which keeps its files in {shown['storage']}")

    def see_through(self) -> SubmittedJob:
        """Follow the job until it succeeds, is stopped, or fails with an error of its own."""
        resends = 0
        while not (job := Follower(self._jobs, self.name, sys.stderr).follow()) or job.was_lost:
            fate = f"was lost ({job.cause})" if job else "was lost when the head restarted"
            if (resends := resends + 1) > MOST_RESENDS:
                raise MultiswagError(
                    f"{self.name} {fate}, and was sent {resends} times; the same command resumes"
                )
            say(f"{self.name} {fate}: sending it again to resume ({resends} of {MOST_RESENDS})")
            self.send(again=True)
        return job


def _usual_storage(out: str) -> str:
    """Return the default storage. It depends on the user and `--out` alone, so jobs resume."""
    digest = hashlib.sha256(os.fsencode(f"{getpass.getuser()} {out}")).hexdigest()
    return f"~/multiswag-runs/{_slug(out)}-{digest[:8]}"


def _slug(out: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", file_name(out)).strip("-")[:40] or "run"
