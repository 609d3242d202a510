"""A job that packs a run's folder among Ray's logs, and takes it away again when it is stopped."""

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


def main(order_file: str) -> None:
    order = json.loads(Path(order_file).read_bytes())
    folder = from_home(order["storage"])
    cluster = ray.init("auto", logging_level=logging.ERROR).address_info  # type: ignore[attr-defined]
    ray.shutdown()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    parts, count = Path(cluster["session_dir"], "logs", order["folder"]), 0
    parts.mkdir()
    try:
        if (folder / "run.json").exists():
            count = archiving.pack(folder, parts, order["weights"], order["held"])
        print(PACKED, cluster["node_id"], count, flush=True)
        time.sleep(PART_SECONDS * count)  # In case the sender never says that it has them all.
    finally:
        shutil.rmtree(parts)


if __name__ == "__main__":
    main(sys.argv[1])
