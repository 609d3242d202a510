"""Start a real S3 server, SeaweedFS, for tests and soaks. conda-forge has it, as `seaweedfs`."""

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# What a client needs beside `AWS_ENDPOINT_URL`. The server refuses any other key.
KEYS = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
PORTS = 8


def command(folder: Path | str, address: str, port: int) -> tuple[list[str], dict[str, str]]:
    """Return the command line and the environment of a server at http://address:port.

    It keeps its objects in `folder`, which must exist, and finds them there after a restart. It
    takes `PORTS` ports from `port` on. Only S3's own listen at `address`, and the rest on loopback.
    """
    options: dict[str, object] = {
        "dir": folder,
        "ip": "127.0.0.1",
        "s3": "true",
        "s3.ip.bind": address,
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
        "master.electionTimeout": "1s",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 2000,  # Each bucket takes several.
        "volume.preStopSeconds": 0,
    }
    for at, part in enumerate(("s3", "master", "volume", "filer")):
        options |= {f"{part}.port": port + 2 * at, f"{part}.port.grpc": port + 2 * at + 1}
    line = [shutil.which("weed") or "weed", "server"]
    line += [f"-{name}={value}" for name, value in options.items()]
    return line, KEYS | {"HOME": str(folder), "PATH": os.environ["PATH"]}


@contextmanager
def running(folder: Path, port: int = 0) -> Iterator[str]:
    """Serve on loopback during the block, and yield the address. It has a bucket named "runs"."""
    port = port or _free_ports()
    line, environment = command(folder, "127.0.0.1", port)
    with (
        (folder / "weed.log").open("ab") as log,
        subprocess.Popen(line, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            make_bucket(endpoint := f"http://127.0.0.1:{port}", "runs")
            yield endpoint
        finally:
            server.kill()


def _free_ports() -> int:
    """Return the first of `PORTS` free ports, below those that the system hands out."""
    for first in range(20000 + os.getpid() % 1000 * PORTS, 32000, PORTS):
        with suppress(OSError), ExitStack() as stack:
            for port in range(first, first + PORTS):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    raise OSError(f"no {PORTS} ports in a row are free")


def make_bucket(endpoint: str, name: str, seconds: float = 120) -> None:
    """Wait until the server takes writes, and leave an empty bucket of that name in it."""
    import s3fs

    key, secret = KEYS["AWS_ACCESS_KEY_ID"], KEYS["AWS_SECRET_ACCESS_KEY"]
    fs = s3fs.S3FileSystem(endpoint_url=endpoint, key=key, secret=secret, skip_instance_cache=True)
    deadline = time.monotonic() + seconds
    while True:
        try:
            fs.makedirs(name, exist_ok=True)
            fs.pipe_file(f"{name}/.ready", b"ready")
            return fs.rm_file(f"{name}/.ready")
        except Exception:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)
