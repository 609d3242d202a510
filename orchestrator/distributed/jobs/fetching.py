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

# The dashboard's own limit on a download.
PART_SECONDS = 300


def fetch(jobs: Jobs, storage: str, out: str, weights: bool) -> bool:
    """Copy the run in `storage` to `out`. Return False if there is none."""
    if was_redacted(storage):
        raise InputError(f"{storage} lacks its password: give the whole URL with --storage")
    if is_uri(out):
        raise InputError(f"that job keeps its files in {storage}: give --out a folder")
    archiving.check_destination(Path(out))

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

            if count:
                archiving.unpack(parts(), Path(out))
        return bool(count)

    held = archiving.inventory(Path(out))
    return Errand(jobs, pack, storage=storage, weights=weights, held=held).run(download)


def pack(name: str, storage: str, weights: bool, held: dict[str, str]) -> None:
    """On the head, offer a folder's archive until the job is stopped."""
    folder = from_home(storage)
    cluster = ray.init("auto", logging_level=logging.ERROR).address_info  # type: ignore[attr-defined]
    ray.shutdown()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    parts, count = Path(cluster["session_dir"], "logs", name), 0
    parts.mkdir()
    try:
        if archiving.identifier(folder) is not None:
            count = archiving.pack(folder, parts, weights, held)
        answer([cluster["node_id"], count])
        time.sleep(PART_SECONDS * count)  # The client usually stops this job sooner.
    finally:
        shutil.rmtree(parts)
