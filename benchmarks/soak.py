"""Kill workers, nodes and drivers at random, and compare every file with an unbroken run's.

    python -m benchmarks.soak --kills 50 --seed 0 [--relay] [--stream ROWS]

The seed decides what is killed and after how long. What that hits depends on the machine's speed.
With --stream, a table is prepared in a bucket of SeaweedFS, and the number of nodes changes.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from benchmarks import s3_server
from benchmarks.streaming import write_table
from cluster.local import LocalCluster
from orchestrator import locations
from orchestrator.store.archiving import RECORDS
from orchestrator.store.folder import COPY_OF

SETTINGS = (
    *("model.name=cnn", "train.epochs=20", "swag.epochs=12", "train.checkpoint_seconds=0.5"),
    *("ensemble.members=4", "evaluate.samples=20"),
)
STREAMED = (
    *("data.source=s3://runs/table", "data.cache=s3://runs/cache", "data.stream=true"),
    *("train.epochs=2", "train.batch_size=512", "train.weight_decay=1e-5", "swag.epochs=1"),
    *("train.checkpoint_seconds=0.5", "ensemble.members=3"),
)
VICTIMS = {"worker": 5, "node": 2, "driver, SIGKILL": 2, "driver, Ctrl-C": 1}
NODES = 2
# The files that may differ between two runs of one experiment, and why.
LEFT_OUT = {
    "*.log": "times and faults",
    "status.json": "the driver's host and its lost workers",
    ".lock": "the driver's claim",
    COPY_OF: "the folder's random id",
}


def contents(folder: Path) -> dict[Path, bytes]:
    """Read the files of a run or a study, but for `LEFT_OUT` and the records' random ids."""
    found = {}
    for path in folder.rglob("*"):
        if path.is_file() and not any(map(path.match, LEFT_OUT)):
            content = path.read_bytes()
            if path.name in RECORDS:
                content = content.replace(json.loads(content)["id"].encode(), b"")
            found[path.relative_to(folder)] = content
    return found


def check_identical(unbroken: Path, broken: Path) -> None:
    wanted, found = contents(unbroken), contents(broken)
    if not any(path.suffix == ".safetensors" for path in wanted):
        sys.exit(f"{unbroken} holds no weights to compare")
    if wrong := sorted(str(path) for path in wanted | found if wanted.get(path) != found.get(path)):
        sys.exit(f"{broken} differs from {unbroken} in {', '.join(wrong)}")
    left_out = "; ".join(f"{name} ({reason})" for name, reason in LEFT_OUT.items())
    print(f"{broken.name}: all {len(found)} files are identical", flush=True)
    print(f"Left out: {left_out}; and the random id in {' and '.join(RECORDS)}", flush=True)


class Driver:
    def __init__(self, cluster: LocalCluster, out: Path, settings: list[str], relay: bool) -> None:
        self.cluster, self.out, self.settings, self.relay = cluster, out, settings, relay
        self.streams = STREAMED[0] in settings
        self.start()

    def start(self) -> None:
        # In another process /proc/self is another folder, so workers cannot reach that path.
        out = f"/proc/self/cwd/{self.out.name}" if self.relay else self.out
        self.out.with_name("empty.toml").touch()
        experiment, self._started = "empty.toml" if self.streams else "demo", time.monotonic()
        command = [Path(sys.executable).with_name("multiswag"), "run", experiment, "--out", out]
        command += ["--address", self.cluster.address, *(f"--set={one}" for one in self.settings)]
        with self.out.with_suffix(".txt").open("ab") as log:
            self.process = subprocess.Popen(
                command,
                env=os.environ | self.cluster.environment,
                cwd=self.out.parent,
                stdout=log,
                stderr=log,
                # A shell starts background commands with Ctrl-C ignored.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
            )

    def stage(self) -> str | None:
        """What some worker is at, by this driver's own account."""
        if self.streams and not self.out.exists() and time.monotonic() > self._started + 20:
            return "prepare"
        with suppress(FileNotFoundError):
            activity = json.loads((self.out / "status.json").read_bytes())
            if activity["pid"] == self.process.pid:
                work = activity["work"]
                phases = (text.split()[0] for name, text in work.items() if name[:6] == "member")
                return "evaluate" if "evaluating" in work else next(phases, None)
        return None

    def is_running(self) -> bool:
        """A run stops if the same work is hit three times, and is then started again."""
        if self.process.poll():
            screen = self.out.with_suffix(".txt").read_text()
            if "times without progress" not in screen.rpartition("\nerror: ")[2]:
                sys.exit(f"a driver failed:\n{screen[-2000:]}")
            print("The run gave up after three losses, and is started again", flush=True)
            self.start()
        return self.process.poll() != 0

    def finish(self) -> Path:
        while self.is_running():
            self.process.wait()
        if ("pass through the driver" in (self.out / "run.log").read_text()) != self.relay:
            sys.exit(f"the workers of {self.out} took the other way to their files")
        return self.out


def strike(victim: str, driver: Driver, chance: random.Random) -> bool:
    """False if there was nothing to hit."""
    cluster, pick = driver.cluster, chance.random()
    if victim == "worker":
        workers = []
        for node in cluster.nodes[1:]:
            for process in psutil.Process(node.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    if process.name().startswith(("ray::Worker", "ray::RayTrainWo", "ray::Map(")):
                        workers.append(process)
        with suppress(psutil.NoSuchProcess, IndexError):
            workers[int(pick * len(workers))].kill()
            return True
        return False
    if victim == "node":
        cluster.kill_node(cluster.nodes[1 + int(pick * (len(cluster.nodes) - 1))])
        wanted = chance.randint(1, NODES + 1) if driver.streams else NODES
        while len(cluster.nodes) - 1 < wanted:
            cluster.add_node(1)
        print(f"There are {len(cluster.nodes) - 1} nodes", flush=True)
    else:
        driver.process.send_signal(signal.SIGKILL if "KILL" in victim else signal.SIGINT)
        if not driver.process.wait():
            return False
        driver.start()
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--relay", action="store_true", help="hide the folder from the workers")
    parser.add_argument("--stream", type=int, metavar="ROWS", help="train on a table in S3")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    chance = random.Random(options.seed)
    settings = [*(STREAMED if options.stream else SETTINGS), *options.set]
    kills: list[tuple[str, str]] = []
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"Runs and their logs go to {folder}", flush=True)
    with ExitStack() as stack:
        if options.stream:
            (folder / "store").mkdir()
            endpoint = stack.enter_context(s3_server.running(folder / "store"))
            os.environ.update(s3_server.KEYS, AWS_ENDPOINT_URL=endpoint)
            for path in write_table(folder / "table", options.stream).iterdir():
                locations.write(locations.locate("s3://runs/table") / path.name, path.read_bytes())
        cluster = stack.enter_context(LocalCluster(folder / "home", jobs_api=False))
        for _ in range(NODES):
            cluster.add_node(1)
        unbroken, runs = Driver(cluster, folder / "unbroken", settings, relay=False).finish(), 0
        while len(kills) < options.kills:
            runs += 1
            if options.stream:  # So that kills hit the preparation too.
                locations.remove_folder(locations.locate("s3://runs/cache"))
            driver = Driver(cluster, folder / f"broken-{runs}", settings, options.relay)
            while driver.is_running() and len(kills) < options.kills:
                # A preparation starts over, so it would otherwise take every kill.
                is_spared = sum(stage == "prepare" for _, stage in kills) >= options.kills / 5
                if not (stage := driver.stage()) or (stage == "prepare" and is_spared):
                    time.sleep(0.2)
                    continue
                victim = chance.choices(list(VICTIMS), list(VICTIMS.values()))[0]
                time.sleep(chance.uniform(0, 6))
                if (stage := driver.stage()) and strike(victim, driver, chance):
                    kills.append((victim, stage))
                    print(f"{len(kills)}: {victim} ({stage})", flush=True)
            check_identical(unbroken, driver.finish())
    for side in zip(*kills, strict=True):
        print("; ".join(f"{name}: {count}" for name, count in Counter(side).most_common()))


if __name__ == "__main__":
    main()
