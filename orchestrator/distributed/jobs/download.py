"""The download job: pack a run's folder into Ray's log folder, and delete that when stopped."""

import json
import logging
import shutil
import signal
import sys
import time
from pathlib import Path

import ray

from orchestrator.locations import from_home
from orchestrator.store import archiving

PACKED = "Packed, on this node, in this many parts:"
# The dashboard's own limit on a download.
PART_SECONDS = 300


def main(spec_file: str) -> None:
    spec = json.loads(Path(spec_file).read_bytes())
    folder = from_home(spec["storage"])
    cluster = ray.init("auto", logging_level=logging.ERROR).address_info  # type: ignore[attr-defined]
    ray.shutdown()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    parts, count = Path(cluster["session_dir"], "logs", spec["folder"]), 0
    parts.mkdir()
    try:
        if archiving.identifier(folder) is not None:
            count = archiving.pack(folder, parts, spec["weights"], spec["held"])
        print(PACKED, cluster["node_id"], count, flush=True)
        time.sleep(PART_SECONDS * count)  # The client usually stops this job sooner.
    finally:
        shutil.rmtree(parts)


if __name__ == "__main__":
    main(sys.argv[1])
