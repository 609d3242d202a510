"""Submit a study to separate hosts, strike it with six faults, and compare with an unbroken one.

    python -m benchmarks.soak_hosts --seed 0 [--short]

It needs root and iproute2. The storage is SeaweedFS if `weed` is on the PATH, and else moto.
The seed decides the faults' order, their victims, and how far training goes between them. Each
fault strikes while both workers train, and must be seen to take effect.
"""

import argparse
import json
import random
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import hosts, s3_server
from benchmarks.hosts import Host, Network
from benchmarks.soak import check_identical

STUDY = """\
data = {source = "rows.csv", target = "side"}
model = {name = "net.py:build"}
train = {epochs = 40, batch_size = 12, checkpoint_seconds = 2}
swag = {epochs = 20, lr = 0.01}
ensemble = {members = 2}
evaluate = {samples = 4, calibration_rows = 0}
study = {seeds = 2}
"""
GREETING = "The user's network takes its first step"
PROGRESS = re.compile(r"member \d+: \S+ \d+/\d+")
RAY_NOISE = re.compile(r"Traceback \(most|\(raylet|ray\.exceptions|\.cc:\d+|StackTrace")
# The seconds that a step sleeps during a fault, and on the way to the next.
SLOW, BRISK = 0.5, 0.02
# Training goes at least this far between faults, which makes a line of progress.
FEWEST_STEPS = 80
# The most that anything is waited for. It allows for a busy machine.
PATIENCE_SECONDS = 420
S3_PORT = 8333
MAKE_BUCKET = """
import os
from benchmarks import s3_server
s3_server.KEYS |= os.environ
s3_server.make_bucket(os.environ["AWS_ENDPOINT_URL"], "soak")
"""
LIST_NODES = """
import os, sys, urllib.request as web
token = {"Authorization": "Bearer " + os.environ["RAY_AUTH_TOKEN"]}
print(web.urlopen(web.Request(sys.argv[1] + "/api/v0/nodes", headers=token)).read().decode())
"""


@dataclass(frozen=True)
class Form:
    """How many seconds the faults last, and the variables of Ray and of the job."""

    outage: int
    drain: int
    without_head: int
    without_workers: int
    ray: dict[str, str]
    job: dict[str, str]


FULL = Form(outage=300, drain=30, without_head=90, without_workers=60, ray={}, job={})
SHORT = Form(
    outage=30,
    drain=15,
    without_head=10,
    without_workers=0,
    ray={"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "3000"},
    job={"MULTISWAG_HUNG_SECONDS": "20"},
)


class Soak:
    def __init__(self, network: Network, form: Form) -> None:
        self.form, self.folder, self.hosts = form, network.folder, network.hosts
        self.laptop, self.head, self.s3, *self.workers = network.hosts.values()
        self.dashboard = f"http://{self.head.address}:8265"
        self.keys = {"AWS_ACCESS_KEY_ID": "soak", "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16)}
        self.keys["AWS_ENDPOINT_URL"] = f"http://{self.s3.address}:{S3_PORT}"
        self.rays: dict[Host, subprocess.Popen] = {}
        self.client: subprocess.Popen | None = None

    def set_up(self) -> None:
        self.laptop.shared.append(hosts.CHECKOUT)
        self.laptop.boot()
        write_study(self.laptop.home)
        self.start_storage()
        self.boot(self.head)
        self.boot(*self.workers)

    def start_storage(self) -> None:
        if weed := shutil.which("weed"):
            self.s3.shared.append(Path(weed))
            command, _ = s3_server.command(hosts.HOME, self.s3.address, S3_PORT)
        else:
            command = ["moto_server", f"--host={self.s3.address}", f"--port={S3_PORT}"]
        print(f"The storage is {'SeaweedFS' if weed else 'moto'}", flush=True)
        self.s3.boot()
        self.s3.start(*command, log=self.folder / "s3.log", **self.keys)
        self.laptop.run("python", "-c", MAKE_BUCKET, **self.keys, PYTHONPATH=str(hosts.CHECKOUT))

    def boot(self, *nodes: Host) -> None:
        """Switch on nodes and start their Ray, after a power cut if they were on."""
        for node in nodes:
            self.power_off(node)
            node.boot()
            self.start_ray(node)
        for node in nodes:
            self.wait(f"Ray to start on {node.name}", partial(self.has_started, node))

    def start_ray(self, node: Host) -> None:
        command = ["ray", "start", "--block", f"--node-ip-address={node.address}"]
        command += ["--disable-usage-stats", "--num-gpus=0", "--object-store-memory=200000000"]
        if node is self.head:
            command += ["--head", "--num-cpus=0", f"--dashboard-host={node.address}"]
        else:
            command += [f"--address={self.head.address}:6379", "--num-cpus=1"]
        log = self.folder / f"{node.name}.log"
        log.unlink(missing_ok=True)
        self.rays[node] = node.start(*command, log=log, **self.form.ray)

    def has_started(self, node: Host) -> bool:
        has_ended = self.rays[node].poll() is not None
        said = (self.folder / f"{node.name}.log").read_text()
        if has_ended:  # On a busy machine Ray may give up, after a time that cannot be set.
            require("timed out" in said, f"Ray has ended on {node.name}:\n{said[-2000:]}")
            self.power_off(node)
            node.boot()
            self.start_ray(node)
        return not has_ended and "Ray runtime started" in said

    def power_off(self, node: Host) -> None:
        if self.rays.pop(node, None):
            require(not node.calls_outside(), f"{node.name} tried to reach an outside address")
            node.power_off()

    def node_id(self, node: Host) -> str | None:
        """Return the id under which Ray holds the node to be alive, if it does."""
        answer = json.loads(self.head.run("python", "-ISc", LIST_NODES, self.dashboard))
        alive = (one for one in answer["data"]["result"]["result"] if one["state"] == "ALIVE")
        return next((one["node_id"] for one in alive if one["node_ip"] == node.address), None)

    def submit(self, name: str) -> None:
        """Give the user's one command."""
        command = ["multiswag", "submit", "study", "study.toml", "--address", self.dashboard]
        command += ["--out", name, "--storage", f"s3://soak/{name}"]
        variables = self.keys | self.form.job
        command += [f"--env={variable}" for variable in variables]
        self.screen = self.folder / f"{name}.txt"
        variables["PYTHONPATH"] = str(hosts.CHECKOUT)
        for worker in self.workers:
            (worker.home / "steps").write_text("")
        self.client = self.laptop.start(*command, log=self.screen, **variables)

    def finish(self) -> int:
        """Let the study end at full speed. Return how many steps it took."""
        self.pace(0)
        client, self.client = self.client, None
        self.wait("the study to end", lambda: client.poll() is not None)
        require(not client.returncode, f"the client failed:\n{self.output()[-2000:]}")
        return self.total_steps()

    def output(self) -> str:
        return self.screen.read_text(errors="replace")

    def pace(self, seconds: float) -> None:
        for worker in self.workers:
            (worker.home / "pause").write_text(str(seconds))

    def total_steps(self) -> int:
        return sum(len(steps(worker)) for worker in self.workers)

    def wait(self, what: str, is_over: Callable[[], object], pause: float = 0.1) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not is_over():
            if self.client and self.client.poll() is not None:
                sys.exit(f"the client ended during the wait for {what}:\n{self.output()[-2000:]}")
            require(time.monotonic() < deadline, f"waited {PATIENCE_SECONDS} s for {what}")
            time.sleep(pause)

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.wait("the fault to pass", lambda: time.monotonic() > end)

    def wait_for_training(self) -> None:
        """Wait until every worker takes steps within the same few seconds."""

        def all_train() -> bool:
            before = {worker: len(steps(worker)) for worker in self.workers}
            time.sleep(4 * SLOW)
            return all(len(steps(worker)) > count + 1 for worker, count in before.items())

        self.wait("both workers to train", all_train)

    def train_on(self, count: int) -> None:
        """Let training go that many steps further, and see that the client shows it."""
        goal, shown = self.total_steps() + count, len(self.output())
        self.pace(BRISK)
        self.wait("more steps", lambda: self.total_steps() >= goal)
        self.pace(SLOW)
        self.wait("the client to show progress", lambda: PROGRESS.search(self.output(), shown))
        self.wait_for_training()


# Each fault returns once its cause has gone, and the rest is up to multiswag.


def partition(soak: Soak, victim: Host) -> None:
    victim.disconnect()
    soak.wait("Ray to give up the node", lambda: not soak.node_id(victim), pause=2)
    victim.connect()
    # Until it hears that it was given up, its worker can reach the storage again.
    soak.wait("the node's Ray to end", lambda: soak.rays[victim].poll() is not None)
    soak.boot(victim)


def killed_node(soak: Soak, victim: Host) -> None:
    soak.power_off(victim)
    soak.sleep(5)
    soak.boot(victim)


def drained_node(soak: Soak, victim: Host) -> None:
    command = ["ray", "drain-node", f"--address={soak.head.address}:6379"]
    command += [f"--node-id={soak.node_id(victim)}", "--reason=DRAIN_NODE_REASON_PREEMPTION"]
    command += ["--reason-message=soak", f"--deadline-remaining-seconds={soak.form.drain}"]
    soak.head.run(*command)
    soak.sleep(soak.form.drain - 4 * SLOW)
    taken = len(steps(victim))
    soak.sleep(4 * SLOW)
    require(len(steps(victim)) == taken, f"{victim.name} still trained at its deadline")
    soak.boot(victim)


def hung_member(soak: Soak, victim: Host) -> None:
    shown = len(soak.output())
    (victim.home / "hang").touch()
    soak.wait("the member to hang", lambda: not (victim.home / "hang").exists())
    soak.wait("its stack to be shown", lambda: re.search(r"net\.py.*step", soak.output()[shown:]))


def storage_outage(soak: Soak, _: Host) -> None:
    shown = len(soak.output())
    soak.s3.disconnect()
    soak.sleep(soak.form.outage)
    soak.s3.connect()
    require("is away" in soak.output()[shown:], "the job said nothing while the storage was away")


def restarted_head(soak: Soak, _: Host) -> None:
    soak.power_off(soak.head)
    soak.sleep(soak.form.without_head)
    soak.boot(soak.head)
    soak.sleep(soak.form.without_workers)
    soak.boot(*soak.workers)


FAULTS = {
    fault.__name__: fault
    for fault in (partition, killed_node, drained_node, hung_member, storage_outage, restarted_head)
}


def strike(soak: Soak, name: str, victim: Host) -> None:
    process, shown, start = steps(victim)[-1], len(soak.output()), time.monotonic()
    FAULTS[name](soak, victim)
    over = time.monotonic()
    if name == "storage_outage":
        soak.wait("the storage to be found again", lambda: "is back" in soak.output()[shown:])
    else:
        soak.wait(f"a new process to train on {victim.name}", lambda: steps(victim)[-1] != process)
    soak.wait_for_training()
    place = {"storage_outage": soak.s3, "restarted_head": soak.head}.get(name, victim).name
    print(
        f"{name.replace('_', ' ')} ({place}): lasted {over - start:.0f} s, "
        f"and both workers trained {time.monotonic() - over:.0f} s later",
        flush=True,
    )


def steps(worker: Host) -> list[str]:
    """Return the process that took each training step on this host."""
    return (worker.home / "steps").read_text().split()


def write_study(home: Path) -> None:
    chance, lines = random.Random(0), ["x,y,side"]
    for _ in range(300):
        x, y = chance.gauss(0, 1), chance.gauss(0, 1)
        lines.append(f"{x:.4f},{y:.4f},{'in' if x + y * y < chance.gauss(1, 0.3) else 'out'}")
    (home / "rows.csv").write_text("\n".join(lines) + "\n")
    (home / "study.toml").write_text(STUDY)
    shutil.copy(Path(__file__).with_name("soak_net.py"), home / "net.py")


def check_output(soak: Soak) -> None:
    output = soak.output()
    # The driver tries the network too, so only a line with a member's name counts.
    require(re.search(rf"member \d.*{GREETING}", output), "no worker's print reached the job's log")
    noise = [line for line in output.splitlines() if RAY_NOISE.search(line)]
    require(not noise, "\n".join(["Ray's traces reached the job's log:", *noise[:10]]))
    require(soak.keys["AWS_SECRET_ACCESS_KEY"] not in output, "the secret key was shown")


def require(condition: object, fault: str) -> None:
    if not condition:
        sys.exit(fault)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--short", action="store_true", help="brief faults, noticed sooner")
    parser.add_argument("--faults", nargs="+", choices=FAULTS, help="only these, in this order")
    parser.add_argument("--dir", type=Path, help="a new folder for the hosts' disks and the logs")
    options = parser.parse_args()
    if lack := hosts.lacking():
        sys.exit(lack)
    chance = random.Random(options.seed)
    faults = options.faults or chance.sample(list(FAULTS), len(FAULTS))
    folder = options.dir or Path(tempfile.mkdtemp(prefix="soak-"))
    folder.mkdir(parents=True, exist_ok=True)
    require(not any(folder.iterdir()), f"--dir: {folder} is not empty")
    print(f"The hosts' disks and the client's output go to {folder}", flush=True)
    with Network(folder, ["laptop", "head", "s3", "worker1", "worker2"]) as network:
        soak = Soak(network, SHORT if options.short else FULL)
        soak.set_up()
        soak.submit("unbroken")
        needed = soak.finish()
        print(f"The unbroken study took {needed:,} steps", flush=True)
        soak.pace(SLOW)
        soak.submit("broken")
        for name in faults:
            soak.train_on(chance.randint(FEWEST_STEPS, needed // 20))
            strike(soak, name, chance.choice(soak.workers))
        soak.train_on(FEWEST_STEPS)
        print(f"The broken study took {soak.finish():,} steps", flush=True)
        for name, host in network.hosts.items():
            require(not host.calls_outside(), f"{name} tried to reach an outside address")
    check_identical(soak.laptop.home / "unbroken", soak.laptop.home / "broken")
    check_output(soak)
    print("The user's print reached the job's log, and no trace of Ray's did")


if __name__ == "__main__":
    main()
