"""Separate hosts on one Linux machine, for faults that nodes with one disk and network never show.

Each host has its own address, processes and disk. It sees the system's programs and this Python,
read-only, and nothing else unless that is shared with it. The hosts' bridge has no route out.
Every namespace lasts only while this process holds a pipe to it, so nothing outlives a kill.
"""

import os
import secrets
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from orchestrator.distributed.cluster import runtime

CHECKOUT = Path(__file__).resolve().parents[1]
HOME = "/home/user"
SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib64"]
SYSTEM += ["/etc/alternatives", "/etc/fonts", "/etc/ld.so.cache"]
# Process 1 of a host. It reaps orphans, and when it ends the kernel kills all the others.
INIT = "import signal as s; s.signal(s.SIGCHLD, s.SIG_IGN); print('up', flush=True); open(0).read()"
# Whatever it is told, Ray finds its own address by way of a public DNS server. The hosts see its
# module with these lines at the end.
OWN_ADDRESS = """

def node_ip_address_from_perspective(address=None):
    import socket

    return socket.gethostbyname(socket.gethostname())
"""


def lacking() -> str | None:
    """Say what this machine lacks to make hosts, if anything."""
    if sys.platform != "linux" or os.geteuid():
        return "separate hosts need root on Linux"
    tools = {"ip": "iproute2"} | dict.fromkeys(("unshare", "nsenter", "pivot_root"), "util-linux")
    for tool, package in tools.items():
        if not shutil.which(tool):
            return f"separate hosts need `{tool}`: install {package}"
    trial = ["unshare", "--net", "--mount", "ip", "link", "add", "trial", "type", "bridge"]
    refusal = subprocess.run(trial, capture_output=True, text=True).stderr.strip()
    return f"separate hosts need namespaces and a bridge ({refusal})" if refusal else None


class Network:
    """A bridge in its own namespace, and hosts that are off at first. `folder` has their disks."""

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self.folder, self.token = folder.resolve(), secrets.token_hex(32)
        self.hosts = {name: Host(self, name, number) for number, name in enumerate(names, 1)}

    def __enter__(self) -> Self:
        script = "ip link add bridge0 up type bridge; echo up; exec cat"
        self._holder = _hold(["--net"], script)
        return self

    def __exit__(self, *_: object) -> None:
        for host in self.hosts.values():
            host.power_off()
        self._holder.communicate()

    def link(self, *words: str) -> None:
        """Run `ip link` beside the bridge."""
        enter = ["nsenter", f"--target={self._holder.pid}", "--net"]
        subprocess.run([*enter, "ip", "link", *words], check=True)


class Host:
    """`home` is its home as this process sees it. `shared` lists what else it sees, read-only."""

    def __init__(self, network: Network, name: str, number: int) -> None:
        self.name, self.address = name, f"10.29.0.{number}"
        self.disk = network.folder / name
        self.home = self.disk / HOME.lstrip("/")
        self.shared: list[Path] = []
        self._network, self._port = network, f"port{number}"
        self._hardware_address = f"02:00:00:00:00:{number:02x}"
        self._holder: subprocess.Popen[str] | None = None
        self._started: list[subprocess.Popen] = []

    def boot(self) -> None:
        self._install()
        spaces = ["--net", "--mount", "--uts", "--ipc", "--pid", "--fork"]
        self._holder = _hold(spaces, self._boot_script())
        card = ["eth0", "address", self._hardware_address, "netns", str(self._holder.pid)]
        self._network.link("add", self._port, "up", "type", "veth", "peer", "name", *card)
        self.connect()
        self.run("sh", "-ec", f"ip address add {self.address}/24 dev eth0; ip link set eth0 up")

    def power_off(self) -> None:
        """End all its processes at once. The cable goes first, so that no peer is told."""
        if holder := self._holder:
            self._holder = None
            try:
                self._network.link("delete", self._port)
            finally:
                holder.communicate()
                while self._started:
                    self._started.pop().wait()

    def disconnect(self) -> None:
        """Drop all its packets, silently."""
        self._network.link("set", self._port, "nomaster")

    def connect(self) -> None:
        self._network.link("set", self._port, "master", "bridge0")

    def start(self, *command: str, log: Path, **variables: str) -> subprocess.Popen:
        """Start a command in its home, and add the output to `log`."""
        with log.open("ab") as file:
            return self._enter(command, variables, stdout=file, stderr=file)

    def run(self, *command: str, **variables: str) -> str:
        """Run a command in its home, and return the output."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = self._enter(command, variables, **pipes)
        output, errors = process.communicate()
        if process.returncode:
            raise RuntimeError(f"on {self.name}, {shlex.join(command)} failed:\n{errors}")
        return output

    def calls_outside(self) -> int:
        """Count its tries, since it booted, to reach an IPv4 address beyond the bridge."""
        lines = self.run("cat", "/proc/net/snmp").splitlines()
        return int(lines[1].split()[lines[0].split().index("OutNoRoutes")])

    def _enter(self, command: Iterable[str], variables: dict[str, str], **streams):
        assert self._holder, f"{self.name} is off"
        pid = self._holder.pid
        enter = [shutil.which("nsenter"), f"--target={pid}", "--net", "--mount", "--uts", "--ipc"]
        enter += [f"--pid=/proc/{pid}/ns/pid_for_children", "env", f"--chdir={HOME}"]
        environment = runtime.QUIET | runtime.LONGER_TIMEOUTS | runtime.NO_IDLE_WORKERS
        environment |= {
            "HOME": HOME,
            "USER": "user",
            "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
            "LANG": "C.UTF-8",
            "PYTHONUNBUFFERED": "1",
            "OMP_NUM_THREADS": "1",
            "RAY_worker_niceness": "0",  # Or other hosts' daemons would starve its workers.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self._network.token,
            "AWS_EC2_METADATA_DISABLED": "true",
            "HF_HUB_OFFLINE": "1",
        }
        process = subprocess.Popen(
            [*enter, *command],
            env=environment | variables,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            **streams,
        )
        self._started.append(process)
        return process

    def _install(self) -> None:
        for folder in (HOME, "/etc", "/tmp", "/proc", "/sys", "/dev", "/old"):
            (self.disk / folder.lstrip("/")).mkdir(parents=True, exist_ok=True)
        runtime.prepare_home(self.home)
        names = (f"{host.address} {name}\n" for name, host in self._network.hosts.items())
        for name, text in {
            "hosts": "".join(["127.0.0.1 localhost\n", *names]),
            "nsswitch.conf": "hosts: files\n",  # No DNS.
            "passwd": f"user:x:0:0::{HOME}:/bin/sh\n",
            "ray-network.py": _ray_network_module().read_text() + OWN_ADDRESS,
        }.items():
            (self.disk / "etc" / name).write_text(text)

    def _boot_script(self) -> str:
        pythons = [
            Path(sys.prefix),
            Path(sys.base_prefix),
            Path(sys.executable).resolve().parents[1],
        ]
        shown = [path for path in (*map(Path, SYSTEM), *pythons, *self.shared) if path.exists()]
        # What appears at each path. None hides a private folder that lies within a shown one.
        mounts: dict[Path, Path | None] = {
            private: None
            for private in (CHECKOUT, self._network.folder)
            if any(map(private.is_relative_to, shown))
        }
        mounts |= {path: path for path in shown}
        mounts[_ray_network_module()] = self.disk / "etc/ray-network.py"
        disk = shlex.quote(str(self.disk))
        lines = [f"mount --bind {disk} {disk}", f"cd {disk}"]
        for path, source in sorted(mounts.items()):
            place = shlex.quote(f".{path}")
            if source is None:
                lines.append(f"mount -t tmpfs hidden {place}")
                continue
            make = "mkdir -p" if source.is_dir() else "install -D /dev/null"
            lines.append(f"test -e {place} || {make} {place}")
            lines.append(f"mount --bind -o ro {shlex.quote(str(source))} {place}")
        lines += [
            "mount -t proc proc proc; mount --rbind /sys sys; mount --rbind /dev dev",
            "mount -t tmpfs shm dev/shm",
            f"echo {shlex.quote(self.name)} > proc/sys/kernel/hostname; ip link set lo up",
            "pivot_root . old; cd /; umount --lazy old",
            shlex.join(["exec", sys.executable, "-ISc", INIT]),
        ]
        return "\n".join(lines)


def _ray_network_module() -> Path:
    return Path(find_spec("ray").origin).parent / "_common/network_utils.py"


def _hold(spaces: list[str], script: str) -> subprocess.Popen[str]:
    """Run a script in new namespaces. It prints "up", and then lasts until its input ends."""
    holder = subprocess.Popen(
        ["unshare", *spaces, "sh", "-ec", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    if (said := holder.stdout.readline()) != "up\n":
        raise RuntimeError(f"a namespace could not be set up: {said}{holder.communicate()[0]}")
    return holder
