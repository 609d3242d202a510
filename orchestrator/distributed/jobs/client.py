"""A client of the Ray Jobs API: submit, follow and stop jobs, and download their results."""

import asyncio
import getpass
import hashlib
import json
import logging
import os
import re
import secrets
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import metadata
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import urlsplit

import aiohttp
import requests
from packaging.requirements import Requirement
from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient
from rich.console import Console

from members.ambient import variables
from members.errors import InputError, MultiswagError, error_context
from members.networks import is_hugging_face
from members.redaction import redacted_settings, was_redacted
from members.usercode import Code, Sources
from orchestrator.distributed.cluster.joining import CONNECT_SECONDS, PACKAGES, TOKEN_ADVICE
from orchestrator.distributed.failures import last_line
from orchestrator.distributed.jobs import download
from orchestrator.distributed.jobs.download import PART_SECONDS
from orchestrator.locations import S3, file_name, is_uri, locate
from orchestrator.settings import Experiment
from orchestrator.settings.experiment import changes_of
from orchestrator.store import archiving
from orchestrator.version import __version__

POLL_SECONDS = 0.5
# Only some experiments import these, so a cluster may lack them.
OPTIONAL_PACKAGES = ("openpyxl", "timm")
NOISY_LOGGERS = (
    "dashboard.modules.dashboard_sdk",
    "dashboard.modules.job.sdk",
    "_private.runtime_env.packaging",
)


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

    @property
    def ended(self) -> bool:
        return self.state not in ("pending", "running")

    @property
    def is_shared(self) -> bool:
        """Whether `out` is the folder that the job writes, so that nothing needs downloading."""
        if is_uri(self.out):
            return True
        is_there = self.out == self.storage and Path(self.out, "run.json").exists()
        return is_there and archiving.copied_run(Path(self.out)) is None


class Jobs:
    """A cluster's jobs. Ray's client reads and sends the token, so this class never holds it."""

    def __init__(self, address: str) -> None:
        url = (address if is_uri(address) else f"http://{address}").rstrip("/")
        self.address: str = redacted_settings(url)
        if not _is_web_address(url):
            raise InputError(
                f"--address takes the dashboard's http://HOST:8265; got {self.address!r}"
            )
        for name in NOISY_LOGGERS:
            logging.getLogger(f"ray.{name}").setLevel(logging.ERROR)
        # Ray's client has no timeout, and prefers the environment's address to the one given.
        with self._plain_errors(), variables({"RAY_API_SERVER_ADDRESS": url}):
            requests.get(f"{url}/api/version", timeout=CONNECT_SECONDS)
            try:
                self._client = JobSubmissionClient(url)
            except (requests.exceptions.InvalidHeader, UnicodeEncodeError):  # They quote the token.
                raise InputError(
                    f"the token is not one line of plain text: {TOKEN_ADVICE}"
                ) from None
            except (ValueError, KeyError, TypeError, RuntimeError) as error:
                raise InputError(
                    f"what answers at {self.address} is not a Ray dashboard"
                ) from error

    def submit(
        self, kind: str, experiment: Experiment, out: str, storage: str | None
    ) -> SubmittedJob:
        """Send the package, the experiment and the user's own code. Data stays where it is."""
        requirements = self._requirements(extras_for(kind, experiment, storage or out))
        code: dict[str, Sources] = {}
        for key in ("model.name", "data.source", "train.function"):
            with error_context(key):
                named = filter(None, map(Code.named, _names_in(experiment, key)))
                code |= {own.path: own.sources for own in named}
        out = out.rstrip("/") if is_uri(out) else str(locate(out).resolve())
        storage = storage.rstrip("/") if storage else out if is_uri(out) else _usual_storage(out)
        if is_uri(out) and storage != out:
            raise InputError("--storage: a job with a URI for --out keeps its files there")
        if storage != out:
            archiving.check_destination(Path(out))
        for job in self.all():
            if job.storage == redacted_settings(storage) and not job.ended:
                raise InputError(f"{job.name} is at work in {storage}: follow it, or stop it first")
        spec = {
            "kind": kind,
            "experiment": experiment.model_dump(exclude_unset=True),
            "code": code,
            "copy_of": None if is_uri(out) else archiving.copied_run(Path(out)),
            "storage": storage,
            "python": metadata("multiswag")["Requires-Python"],
            "requirements": requirements,
        }
        name = f"{_slug(out)}-{secrets.token_hex(3)}"
        labels = {"multiswag": __version__, "kind": kind, "storage": storage, "out": out}
        self._send(name, "orchestrator.job", spec, redacted_settings(labels))
        return self.find(name)

    def all(self) -> list[SubmittedJob]:
        with self._plain_errors():
            found = [job for job in self._client.list_jobs() if "multiswag" in (job.metadata or {})]
        return sorted(map(_job, found), key=lambda job: job.started)

    def find(self, name: str) -> SubmittedJob:
        jobs = {job.name: job for job in self.all()}
        if name not in jobs:
            latest = ", ".join(list(jobs)[-3:]) or "none"
            raise InputError(f"{self.address} has no job '{name}'; its latest are: {latest}")
        return jobs[name]

    def logs(self, job: SubmittedJob) -> str:
        with self._plain_errors():
            return str(self._client.get_job_logs(job.name))

    def follow(self, job: SubmittedJob, screen: TextIO) -> SubmittedJob:
        """Show the job's output until it ends."""

        async def show() -> None:
            async for text in self._client.tail_job_logs(job.name):
                print(text, end="", file=screen, flush=True)

        with self._plain_errors():
            asyncio.run(show())
        return self._wait_for_end(job)

    def stop(self, job: SubmittedJob) -> SubmittedJob:
        with self._plain_errors():
            self._client.stop_job(job.name)
        return self._wait_for_end(job)

    def fetch(
        self,
        job: SubmittedJob,
        out: str,
        storage: str | None,
        weights: bool,
        missing_ok: bool = False,
    ) -> None:
        """Download a job's folder. A second job packs it into Ray's logs, which are served.

        `storage` replaces the job's, which is recorded without any password.
        """
        if was_redacted(storage := storage or job.storage):
            raise InputError(f"{storage} lacks its password: give the whole URL with --storage")
        if is_uri(out):
            raise InputError(f"{job.name} keeps its files in {job.storage}: give --out a folder")
        archiving.check_destination(Path(out))
        name = f"{job.name}-fetch-{secrets.token_hex(3)}"
        spec = {"storage": storage, "weights": weights, "held": archiving.inventory(Path(out))}
        self._send(name, download.__name__, spec | {"folder": name}, {})
        try:
            with self._plain_errors(), Console(stderr=True).status("Packing the results") as shown:
                node, count = self._wait_for_archive(name)

                def parts() -> Iterator[bytes]:
                    for index in range(count):
                        shown.update(f"Fetching the results: {index / count:.0%}")
                        yield self._download(node, f"{name}/{index}")

                if count:
                    archiving.unpack(parts(), Path(out))
                elif not missing_ok:
                    raise InputError(f"{job.storage} holds no run on the cluster, or none yet")
        finally:
            with self._plain_errors():
                self._client.stop_job(name)

    def _download(self, node: str, file: str) -> bytes:
        # Ray's own reader of logs needs the head's address, which may be out of reach.
        query = {"node_id": node, "filename": file, "lines": -1, "timeout": PART_SECONDS}
        response = self._client._do_request(
            "GET", "/api/v0/logs/file", params=query, timeout=PART_SECONDS
        )
        response.raise_for_status()
        return bytes(response.content)

    def _wait_for_archive(self, name: str) -> tuple[str, int]:
        """Wait for the download job. Return the archive's node and its number of parts."""
        while True:
            ended = self._client.get_job_status(name).is_terminal()
            output = self._client.get_job_logs(name)
            if found := re.search(rf"^{download.PACKED} (\w+) (\d+)$", output, re.MULTILINE):
                return found[1], int(found[2])
            if ended:
                raise MultiswagError(f"the cluster could not pack the results: {last_line(output)}")
            time.sleep(POLL_SECONDS)

    def _wait_for_end(self, job: SubmittedJob) -> SubmittedJob:
        while True:
            with self._plain_errors():
                job = _job(self._client.get_job_info(job.name))
            if job.ended:
                return job
            time.sleep(POLL_SECONDS)

    def _send(self, name: str, module: str, spec: dict[str, Any], labels: dict[str, str]) -> None:
        """Submit `module`. Its `spec` is sent as a file, since the command goes through a shell."""
        with tempfile.TemporaryDirectory(prefix="multiswag-") as folder, self._plain_errors():
            Path(folder, "order.json").write_text(json.dumps(spec), encoding="ascii")
            self._client.submit_job(
                entrypoint=f"exec python -m {module} order.json",
                submission_id=name,
                runtime_env={"working_dir": folder, "py_modules": PACKAGES, "excludes": ["*.pyc"]},
                metadata=labels,
            )

    def _requirements(self, extras: Collection[str]) -> list[str]:
        """Check the cluster's Ray version, and return the requirements for the job to check."""
        listed = map(Requirement, metadata("multiswag").get_all("Requires-Dist") or ())
        needed = {
            one.name: one
            for one in listed
            if not one.marker or any(one.marker.evaluate({"extra": extra}) for extra in extras)
        }
        theirs, ray = self._client._server_ray_version, needed["ray"].specifier
        if theirs and not ray.contains(theirs, prereleases=True):
            raise InputError(f"{self.address} runs Ray {theirs}, and multiswag needs Ray {ray}")
        return [f"{n}{one.specifier}" for n, one in needed.items() if n not in OPTIONAL_PACKAGES]

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except MultiswagError:
            raise
        except AuthenticationError as error:
            # Ray's own text may quote the server's, so none of it is shown.
            raise InputError(
                f"{self.address} needs a token that it knows: {TOKEN_ADVICE}"
            ) from error
        except (
            requests.ConnectionError,
            requests.Timeout,
            aiohttp.ClientError,
            ConnectionError,
        ) as error:
            raise MultiswagError(
                f"no Ray dashboard answers at {self.address} ({type(error).__name__}): check the "
                "address, its port (usually 8265) and any tunnel to it"
            ) from error
        except (RuntimeError, requests.RequestException) as error:
            last = last_line(error)
            raise MultiswagError(f"the Jobs API at {self.address} failed: {last:.300}") from error


def extras_for(kind: str, experiment: Experiment, storage: str) -> list[str]:
    """Return the extras of multiswag that a job is known to need."""
    values = [storage, *experiment.flat().values()]
    values += [value for changes in _grid_changes(experiment) for value in changes.values()]
    needs = {
        "hf": any(map(is_hugging_face, _names_in(experiment, "model.name"))),
        "s3": any(str(value).startswith(S3) for value in values),
        "optuna": kind != "run" and experiment.tune.search == "optuna",
        "tensorboard": bool(experiment.tracking.tensorboard),
    }
    return [extra for extra, is_needed in needs.items() if is_needed]


def _grid_changes(experiment: Experiment) -> list[dict[str, Any]]:
    return [changes_of(key, one) for key, axis in experiment.study.grid.items() for one in axis]


def _names_in(experiment: Experiment, key: str) -> list[str]:
    """Return a setting's value, and those that a search or a study would give it."""
    searched = experiment.tune.space.get(key)
    names = [experiment.flat()[key], *(searched if isinstance(searched, list) else ())]
    names += [changes[key] for changes in _grid_changes(experiment) if key in changes]
    return [name for name in names if isinstance(name, str)]


def _is_web_address(address: str) -> bool:
    try:
        requests.Request("GET", address).prepare()
        (urlsplit(address).hostname or "").encode("idna")
    except ValueError:
        return False
    return address.startswith(("http://", "https://"))


def _job(details: Any) -> SubmittedJob:
    return SubmittedJob(
        details.submission_id,
        **{key: details.metadata[key] for key in ("kind", "storage", "out")},
        state=details.status.value.lower(),
        started=(details.start_time or 0) / 1000,
        message=details.message or "",
        exit_status=details.driver_exit_code,
    )


def _usual_storage(out: str) -> str:
    """Return the default storage. It depends on the user and `--out` alone, so jobs resume."""
    digest = hashlib.sha256(os.fsencode(f"{getpass.getuser()} {out}")).hexdigest()
    return f"~/multiswag-runs/{_slug(out)}-{digest[:8]}"


def _slug(out: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", file_name(out)).strip("-")[:40] or "run"
