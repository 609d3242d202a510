"""Bring a folder back from the head. An errand packs it into Ray's logs, which are served."""

import logging
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import ray
from rich.console import Console

from members.errors import InputError
from members.redaction import was_redacted
from orchestrator.distributed.jobs.client import Jobs
from orchestrator.distributed.jobs.errands import Errand, answer
from orchestrator.locations import from_home, is_uri
from orchestrator.store import archiving
from orchestrator.store.head import OUTPUT_KINDS

# The dashboard's own limit on a download.
PART_SECONDS = 300


def fetch(
    jobs: Jobs, kind: str, storage: str, out: str, weights: bool, missing_ok: bool = False
) -> None:
    """Copy to `out` what a job of that kind keeps in `storage`."""
    if was_redacted(storage):
        raise InputError(f"{storage} lacks its password: give the whole URL with --storage")
    if is_uri(out):
        raise InputError(f"that job keeps its files in {storage}: give --out a folder")
    # An evaluation may be of a run that was trained on this machine, and is no copy.
    is_output, may_be_own = kind in OUTPUT_KINDS, kind == "evaluate"
    if kind == "export":
        archiving.check_output(out)
    elif not is_output:
        archiving.check_destination(Path(out), may_be_own=may_be_own)

    def download(errand: Errand) -> bool:
        with Console(stderr=True).status("Packing the results") as shown:
            node, count = errand.next_answer()

            def parts() -> Iterator[bytes]:
                # Ray's own reader of logs needs the head's address, which may be out of reach.
                query = {"node_id": node, "lines": -1, "timeout": PART_SECONDS}
                for index in range(count):
                    shown.update(f"Fetching the results: {index / count:.0%}")
                    part = query | {"filename": f"{errand.name}/{index}"}
                    yield errand.request("GET", "/api/v0/logs/file", params=part)

            if count and is_output:
                archiving.unpack_output(parts(), Path(out))
            elif count:
                archiving.unpack(parts(), Path(out), may_be_own)
        return bool(count)

    held = {} if is_output else archiving.inventory(Path(out))
    found = Errand(jobs, pack, storage=storage, weights=weights, held=held).run(download)
    if not (found or missing_ok):
        what = "output" if is_output else "run"
        raise InputError(f"{storage} holds no {what} on the cluster, or none yet")


def pack(name: str, storage: str, weights: bool, held: dict[str, str]) -> None:
    """On the head, offer a folder's archive until the job is stopped."""
    folder = from_home(storage)
    cluster = ray.init("auto", logging_level=logging.ERROR).address_info  # type: ignore[attr-defined]
    ray.shutdown()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    parts, count = Path(cluster["session_dir"], "logs", name), 0
    parts.mkdir()
    try:
        if archiving.identifier(folder) is not None or (folder / archiving.FINISHED).exists():
            count = archiving.pack(folder, parts, weights, held)
        answer([cluster["node_id"], count])
        time.sleep(PART_SECONDS * count)  # The client usually stops this job sooner.
    finally:
        shutil.rmtree(parts)
