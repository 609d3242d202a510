"""Several Ray nodes on this machine, on loopback alone, to try jobs, placement and faults."""

import argparse
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from members.errors import MultiswagError
from orchestrator.cli import plain_errors
from orchestrator.distributed.cluster import runtime

START_SECONDS = 180
STORE_BYTES = 300_000_000
# `ray start --address` refuses to add a node to a cluster that is kept to loopback.
NODE = """
import json, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

settings = RayParams(
    node_ip_address="127.0.0.1", node_manager_port=0, min_worker_port=0, max_worker_port=0,
    dashboard_agent_listen_port=0, **json.loads(sys.argv[1]),
)
node = Node(settings, head=False)
print("Ray runtime started")
signal.pause()
"""


class LocalCluster:
    """A head that takes no members, and worker nodes. GPUs are logical: counted, and never used.

    `folder` is the nodes' home. `environment` is what a driver or `multiswag submit` needs.
    """

    def __init__(self, folder: Path, jobs_api: bool = True) -> None:
        self.folder = folder.absolute()
        self.nodes: list[subprocess.Popen[bytes]] = []
        self.address = f"127.0.0.1:{_free_port()}"
        self.dashboard = f"http://127.0.0.1:{_free_port()}"
        self.environment = runtime.private_switches() | {"RAY_API_SERVER_ADDRESS": self.dashboard}
        self.environment["MULTISWAG_LOGICAL_GPUS"] = "1"
        self._jobs_api = jobs_api
        self._started = 0

    def __enter__(self) -> Self:
        runtime.check_platform()
        self.folder.mkdir(parents=True, exist_ok=True)
        runtime.prepare_home(self.folder)
        # Not inside `folder` or TMPDIR: the paths of Ray's sockets must be short.
        self.scratch = tempfile.TemporaryDirectory(
            prefix="ray-", dir="/tmp", ignore_cleanup_errors=True
        )
        try:
            self.head = self._start(
                *(str(Path(sys.executable).with_name("ray")), "start", "--head", "--block"),
                *("--node-ip-address=127.0.0.1", "--num-cpus=0", "--num-gpus=0"),
                *("--min-worker-port=0", "--max-worker-port=0"),
                f"--object-store-memory={STORE_BYTES}",
                f"--dashboard-agent-listen-port={_free_port()}",
                f"--port={self.address.rpartition(':')[2]}",
                f"--include-dashboard={self._jobs_api}",
                "--dashboard-host=127.0.0.1",
                f"--dashboard-port={self.dashboard.rpartition(':')[2]}",
                f"--ray-client-server-port={_free_port()}",
                f"--temp-dir={self.scratch.name}",
                "--disable-usage-stats",
            )
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for node in self.nodes[::-1]:
            self.kill_node(node)
        self.scratch.cleanup()

    def add_node(self, cpus: int, gpus: int = 0, **more: object) -> subprocess.Popen[bytes]:
        """`more` may have Ray's `labels` and `resources`."""
        settings = {"gcs_address": self.address, "num_cpus": cpus, "num_gpus": gpus, **more}
        # If they shared this folder, a node that unpacks a job's files would delete another's.
        scratch = f"{self.scratch.name}/{self._started}"
        settings |= {"temp_dir": scratch, "object_store_memory": STORE_BYTES}
        return self._start(sys.executable, "-c", NODE, json.dumps(settings), gpus=gpus)

    def kill_node(self, node: subprocess.Popen[bytes]) -> None:
        """Kill a node and all its processes at once, as a power cut would."""
        self.nodes.remove(node)
        with suppress(psutil.NoSuchProcess):
            runtime.end_all(runtime.with_descendants({psutil.Process(node.pid)}))
        node.wait()

    def _start(self, *command: str, gpus: int = 0) -> subprocess.Popen[bytes]:
        tools = Path(sys.executable).parent
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
        environment = inherited | runtime.LONGER_TIMEOUTS | self.environment
        environment |= {
            "HOME": str(self.folder),
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            "PATH": f"{tools}{os.pathsep}{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
            # Numbers that no real GPU has.
            "CUDA_VISIBLE_DEVICES": ",".join(str(90 + gpu) for gpu in range(gpus)),
            # Notice a dead node within seconds.
            "RAY_health_check_initial_delay_ms": "1000",
            "RAY_health_check_period_ms": "1000",
            "RAY_enable_worker_prestart": "0",
        }
        log = self.folder / f"node-{self._started}.log"
        self._started += 1
        with log.open("wb") as file:
            node = subprocess.Popen(
                command,
                env=environment,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self.nodes.append(node)
        deadline = time.monotonic() + START_SECONDS
        while b"Ray runtime started" not in log.read_bytes():
            if node.poll() is not None or time.monotonic() > deadline:
                raise MultiswagError(f"a node did not start: see {log}")
            time.sleep(0.1)
        return node


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2, help="worker nodes beside the head")
    parser.add_argument("--cpus", type=int, default=1, help="CPUs a node")
    parser.add_argument("--gpus", type=int, default=0, help="logical GPUs a node")
    parser.add_argument("--dir", type=Path, default=Path("runs/cluster"), help="the nodes' home")
    options = parser.parse_args()
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    with suppress(KeyboardInterrupt), LocalCluster(options.dir) as cluster:
        for _ in range(options.nodes):
            cluster.add_node(options.cpus, options.gpus)
        script = options.dir / "env.sh"
        script.unlink(missing_ok=True)
        script.touch(mode=0o600)
        exports = (f"export {k}={shlex.quote(v)}\n" for k, v in cluster.environment.items())
        script.write_text("".join(exports))
        print(f"In another shell:\n  source {shlex.quote(str(script))}")
        print(f"  multiswag submit run demo --address {cluster.dashboard}")
        print(f"  multiswag run demo --address {cluster.address}")
        print("Ctrl-C ends the cluster.", flush=True)
        try:
            cluster.head.wait()
        finally:
            script.unlink()


if __name__ == "__main__":
    with plain_errors():
        main()
