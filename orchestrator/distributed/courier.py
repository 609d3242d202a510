"""A job that packs a run's folder among Ray's logs, and takes it away again when it is stopped."""

import json
import logging
import signal
import sys
import time
from pathlib import Path

import ray

from orchestrator.places import from_home
from orchestrator.store import parcel

PACKED = "Packed on node"
NOTHING = "Nothing to pack"
# In case the sender never says that it has the parcel. An open download outlasts the file.
WAIT_SECONDS = 600


def main(order_file: str) -> None:
    order = json.loads(Path(order_file).read_bytes())
    folder = from_home(order["storage"])
    if not (folder / "run.json").exists():
        print(NOTHING)
        return
    cluster = ray.init("auto", logging_level=logging.ERROR).address_info  # type: ignore[attr-defined]
    ray.shutdown()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    file = Path(cluster["session_dir"], "logs", order["file"])
    try:
        parcel.pack(folder, file, order["weights"])
        print(PACKED, cluster["node_id"], flush=True)
        time.sleep(WAIT_SECONDS)
    finally:
        file.unlink(missing_ok=True)


if __name__ == "__main__":
    main(sys.argv[1])
