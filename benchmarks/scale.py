"""The driver's peak memory against the number of members, on 4 nodes of one machine.

python -m benchmarks.scale --members 10 100
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cluster.local import LocalCluster

# Members that train in a second, yet have summaries large enough to show if they were held.
SETTINGS = (
    *("model.name=mlp", "data.image_size=32", "data.train_examples=320", "train.lr=0.01"),
    *("train.epochs=4", "swag.epochs=2", "swag.snapshot_every=1", "swag.rank=20"),
    "evaluate.samples=5",
)
NODES = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, nargs="+", default=[10, 100])
    sizes = parser.parse_args().members
    with (
        tempfile.TemporaryDirectory(prefix="scale-") as folder,
        LocalCluster(Path(folder, "home"), jobs_api=False) as cluster,
    ):
        for _ in range(NODES):
            cluster.add_node(1)
        print("members  nodes used  summaries MB  driver's peak MB  seconds")
        for members in sizes:
            out = Path(folder, str(members))
            command = [Path(sys.executable).with_name("multiswag"), "run", "demo", "--out", out]
            command += [f"--set={one}" for one in (*SETTINGS, f"ensemble.members={members}")]
            start = time.monotonic()
            with tempfile.TemporaryFile("w+") as screen:
                driver = subprocess.Popen(
                    [*command, "--address", cluster.address],
                    env=os.environ | cluster.environment,
                    stdout=screen,
                    stderr=screen,
                )
                _, status, usage = os.wait4(driver.pid, 0)
                screen.seek(0)
                lines = screen.read().splitlines()
            if status:
                sys.exit("\n".join(lines[-20:]))
            nodes = {line.partition(" starts on ")[2] for line in lines} - {""}
            held = sum(path.stat().st_size for path in out.glob("members/*/swag.safetensors"))
            peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            print(
                f"{members:7}  {len(nodes):10}  {held / 1e6:12,.0f}  {peak / 1e6:16,.0f}  "
                f"{time.monotonic() - start:7.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
