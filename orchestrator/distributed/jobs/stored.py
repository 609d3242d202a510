"""List, look up and delete what a cluster stores. Each is an errand, since Ray may forget jobs."""

from contextlib import suppress
from typing import Any, NamedTuple

from members.errors import InputError
from orchestrator.distributed.jobs.client import Jobs
from orchestrator.distributed.jobs.errands import Errand, answer
from orchestrator.locations import files_in, from_home, is_uri
from orchestrator.settings import Experiment
from orchestrator.store import archiving, head
from orchestrator.store.folder import Folder
from orchestrator.store.head import JobRecord


class StoredRun(NamedTuple):
    """`out` is the copy that its last job was sent with, if any."""

    storage: str
    out: str
    experiment: Experiment


def listed(jobs: Jobs) -> list[tuple[JobRecord, int | None]]:
    """Return each stored run, with its size in bytes if it is on a disk."""
    found = Errand(jobs, list_stored).run(Errand.next_answer)
    return [(JobRecord(**record), size) for record, size in found]


def record_of(jobs: Jobs, name: str) -> JobRecord:
    """Look up the name of a job or of a stored run."""
    if job := next((job for job in jobs.all() if job.name == name), None):
        fields = {key: getattr(job, key) for key in ("kind", "storage", "out", "started")}
        return JobRecord(job=name, **fields)
    return JobRecord(**Errand(jobs, look_up, wanted=name).run(Errand.next_answer))


def run_at(jobs: Jobs, name: str | None, storages: list[str]) -> StoredRun:
    """Read the settings of the run of that name, or else of the first of `storages` with one."""
    errand = Errand(jobs, describe, wanted=name, others=storages[:-1], storage=storages[-1])
    storage, out, settings = errand.run(Errand.next_answer)
    return StoredRun(
        storages[storage] if isinstance(storage, int) else storage, out, Experiment(**settings)
    )


def delete(jobs: Jobs, name: str, storage: str | None) -> str:
    """Delete a stored run, and return where it was."""
    live = [job for job in jobs.all() if not job.ended]
    for job in live:
        if name in (job.name, head.name_of(job.storage)):
            raise InputError(f"{job.name} is at work in {job.storage}: stop it first")
    busy = {job.storage: job.name for job in live}
    errand = Errand(jobs, delete_stored, wanted=name, storage=storage, busy=busy)
    return str(errand.run(Errand.next_answer))


# The rest runs on the head.


def list_stored(name: str) -> None:
    def size(storage: str) -> int:
        folder, total = from_home(storage), 0
        for file in files_in(folder):
            with suppress(FileNotFoundError):  # A live run deletes its older checkpoints.
                total += (folder / file).stat().st_size
        return total

    found = head.stored()
    answer(
        [(one.model_dump(), None if is_uri(one.storage) else size(one.storage)) for one in found]
    )


def look_up(name: str, wanted: str) -> None:
    answer(_found(wanted).model_dump())


def describe(name: str, wanted: str | None, others: list[str], storage: str) -> None:
    """A given storage is answered by its index, since the answer is logged."""
    choices: list[tuple[Any, str, str]] = [
        (at, "", one) for at, one in enumerate([*others, storage])
    ]
    if wanted and (record := head.find(wanted)):
        choices.insert(0, (record.storage, record.out, record.storage))
    for shown, out, address in choices:
        if archiving.identifier(folder := from_home(address)) is not None:
            return answer([shown, out, Folder(folder).record["experiment"]])
    raise InputError(
        f"neither your machine nor the cluster has a run at {wanted or storage}; `multiswag "
        "submit list --stored` names the cluster's"
    )


def delete_stored(name: str, wanted: str, storage: str | None, busy: dict[str, str]) -> None:
    if (record := _found(wanted)).storage in busy:
        raise InputError(f"{busy[record.storage]} is at work in {record.storage}: stop it first")
    head.delete(record, storage)
    answer(record.storage)


def _found(name: str) -> JobRecord:
    if not (record := head.find(name)):
        latest = ", ".join(one.name for one in head.stored()[-3:]) or "none"
        raise InputError(f"the cluster has no job or stored run '{name}'; its latest are: {latest}")
    return record
