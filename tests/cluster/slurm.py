"""A real Slurm of several nodes, in namespaces that have no route out. It needs root."""

import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

PROGRAMS = ["munged", "slurmctld", "slurmd", "sbatch", "unshare", "nsenter", "ip", "ps"]
# Ray picks the first by itself.
ADDRESSES = {"eth0": "10.78.0.1", "ib0": "10.79.0.1"}
# Each node has its own disk here.
SCRATCH = "/mnt"

CONFIG = """
ClusterName=test
SlurmctldHost=login({address})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
MailProg=/bin/true
MessageTimeout=60
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=DEFAULT CPUs=8 RealMemory=40000 Gres=gpu:2
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""

# Process 1 of the namespaces. When it ends, so does everything in them.
BOOT = """
set -e
hostname login
for file in hosts nsswitch.conf; do mount --bind $file /etc/$file; done
ip link set lo up
for pair in {addresses}; do
    ip link add ${{pair%=*}} type bridge
    ip address add ${{pair#*=}}/24 dev ${{pair%=*}}
    ip link set ${{pair%=*}} up
done
munged --foreground --force --socket=$PWD/munge.socket --key-file=$PWD/munge.key \
    --pid-file=$PWD/munge.pid --seed-file=$PWD/munge.seed &
until [ -S munge.socket ]; do sleep 0.1; done
slurmctld -D &
for node in {nodes}; do
    unshare --mount --uts sh -c \
        "hostname $node && mount -t tmpfs scratch {scratch} && exec slurmd -D -N $node" &
done
touch booted
read -r _
"""

# Ray would find its own address by way of a public DNS server.
OWN_ADDRESS = """
import sys
from importlib.machinery import PathFinder

class OwnAddress:
    def find_spec(self, name, path, target=None):
        if name == "ray._private.services":
            from ray._common import network_utils

            network_utils.node_ip_address_from_perspective = lambda address=None: "{address}"
            return PathFinder.find_spec(name, path)

sys.meta_path.insert(0, OwnAddress())
"""


def what_is_missing():
    if absent := [program for program in PROGRAMS if not shutil.which(program)]:
        return f"needs {', '.join(absent)}: apt install slurmctld slurmd iproute2 procps"
    if os.geteuid() or subprocess.run(["unshare", "--net", "true"], check=False).returncode:
        return "needs root, to make namespaces"
    return ""


def until(condition, explain, seconds=900):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.2)
    return result


class Slurm:
    """Its nodes share one network, and its GPUs are only names."""

    def __init__(self, folder, nodes=2):
        self.folder, address = folder, ADDRESSES["eth0"]
        self.nodes = [f"node{number}" for number in range(1, nodes + 1)]
        lines = [
            f"NodeName={node} NodeAddr={address} Port={7000 + number}"
            for number, node in enumerate(self.nodes)
        ]
        files = {
            "slurm.conf": CONFIG.format(folder=folder, address=address, nodes="\n".join(lines)),
            "gres.conf": "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n",
            "munge.key": secrets.token_hex(32),
            "hosts": f"127.0.0.1 localhost\n{address} login {' '.join(self.nodes)}\n",
            "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
            "sitecustomize.py": OWN_ADDRESS.format(address=address),
            "ray_bootstrap_config.yaml": "{}\n",  # Or Ray's head would query cloud metadata.
        }
        for name, text in files.items():
            (folder / name).write_text(text)
        (folder / "munge.key").chmod(0o600)
        self.environment = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": f"{folder}:{Path(__file__).parents[2]}",
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "SLURM_CONF": str(folder / "slurm.conf"),
            "RAY_TMPDIR": SCRATCH,
            "RAY_worker_niceness": "0",
            "MULTISWAG_LOGICAL_GPUS": "1",
        }

    def __enter__(self):
        pairs = " ".join(f"{name}={address}" for name, address in ADDRESSES.items())
        boot = BOOT.format(addresses=pairs, nodes=" ".join(self.nodes), scratch=SCRATCH)
        private = ["--net", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"]
        with (self.folder / "daemons.log").open("w") as log:
            self.process = subprocess.Popen(
                ["unshare", *private, "bash", "-c", boot],
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        log = (self.folder / "daemons.log").read_text
        until((self.folder / "booted").exists, log, 60)
        (self.first,) = psutil.Process(self.process.pid).children()
        until(lambda: self.run("sinfo", "--noheader", "--format=%t") == "idle", log, 60)
        return self

    def __exit__(self, *_):
        self.process.communicate()

    def run(self, *command, **variables):
        """Run a command on the login node, and return its output."""
        done = subprocess.run(
            ["nsenter", "--all", f"--target={self.first.pid}", f"--wd={self.folder}", *command],
            env=self.environment | variables,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def leftovers(self):
        """The processes other than Slurm's own."""
        names = set(self.run("ps", "-e", "--format=comm=").split())
        return names - {"bash", "munged", "slurmctld", "slurmscriptd", "slurmd", "ps"}

    def sbatch(self, *words, **variables):
        return Job(self, self.run("sbatch", "--parsable", *words, **variables))


class Job:
    def __init__(self, slurm, number):
        self.slurm, self.number = slurm, number

    def __getitem__(self, field):
        shown = self.slurm.run("scontrol", "show", "job", self.number)
        return re.search(rf"\b{field}=(\S+)", shown)[1]

    def log(self):
        path = self.slurm.folder / f"slurm-{self.number}.out"
        return path.read_text() if path.exists() else ""

    def minutes_run(self):
        hours, minutes, _ = map(int, self["RunTime"].split(":"))
        return 60 * hours + minutes

    def set_time_limit(self, minutes):
        self.slurm.run("scontrol", "update", f"JobId={self.number}", f"TimeLimit={minutes}")

    def has_ended(self):
        return self["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")

    def end(self):
        """Wait, and return the job's state, its exit status and how often it was requeued."""
        until(self.has_ended, self.log)
        return self["JobState"], int(self["ExitCode"].partition(":")[0]), int(self["Restarts"])
