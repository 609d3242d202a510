"""An embedded Ray that listens on loopback alone, contacts nobody and leaves no process."""

import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from importlib import reload
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Without this, Ray reports that reports are off.
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    # Under `uv run`, Ray would upload the working directory and install everything again.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Or SIGTERM prints a native stack trace.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
}
# No look-up of this machine's address through a public DNS server, and loopback sockets only.
LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
}
_embedded = False


def connected() -> bool:
    """Whether the caller has a Ray of its own."""
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def embedded() -> bool:
    return _embedded


def private_switches() -> dict[str, str]:
    """The token travels in the environment because daemons and workers have different homes."""
    return QUIET | LOOPBACK | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}


def furnish(home: Path) -> None:
    """Ray asks cloud metadata addresses who it is, unless this file is in its daemons' home."""
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")


@contextmanager
def ray_session(**options: Any) -> Iterator[None]:
    """Use the caller's Ray, or else embed one for the block. `options` go to `ray.init`."""
    if connected():
        yield
        return
    global _embedded
    with tempfile.TemporaryDirectory(prefix="multiswag-") as home, switched(private_switches()):
        import ray

        furnish(Path(home))
        # Workers get the user's home, for its caches.
        workers = {"env_vars": {"HOME": str(Path.home())}}
        older = set(psutil.Process().children())
        daemons: set[psutil.Process] = set()
        try:
            try:
                # Ray puts the working directory first on workers' path, where a stray `members.py`
                # would shadow the package. They get this process's path instead.
                path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
                with patch.dict(os.environ, HOME=home, PYTHONPATH=path), chdir(home):
                    ray.init(
                        address="local",
                        _node_ip_address="127.0.0.1",
                        include_dashboard=False,
                        log_to_driver=False,
                        logging_level=logging.ERROR,
                        runtime_env=workers,
                        **options,
                    )
            finally:
                daemons = set(psutil.Process().children()) - older
            _embedded = True
            yield
        finally:
            _embedded = False
            started = with_descendants(daemons)
            ray.shutdown()
            end_all(started)


@contextmanager
def switched(switches: dict[str, str]) -> Iterator[None]:
    """Set environment variables for the block, and have Ray notice."""
    try:
        with patch.dict(os.environ, switches):
            _reread_environment()
            yield
    finally:
        _reread_environment()


def _reread_environment() -> None:
    """Ray reads its switches on import and its token on first use; both may be past."""
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    reload(ray_constants)
    AuthenticationTokenLoader.instance().reset_cache()


def with_descendants(processes: set[psutil.Process]) -> list[psutil.Process]:
    found = list(processes)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += process.children(recursive=True)
    return found


def end_all(processes: list[psutil.Process]) -> None:
    """Workers and agents outlive `ray.shutdown` for a while."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=3)
