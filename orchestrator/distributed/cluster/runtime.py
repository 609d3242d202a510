"""An embedded Ray that listens on loopback alone, contacts nobody and leaves no process."""

import logging
import os
import platform
import re
import secrets
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from importlib import reload
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from members.ambient import variables
from members.errors import InputError, MultiswagError
from members.memory import total_memory

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Without this, Ray still sends a report that says they are off.
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    # Under `uv run`, Ray would upload the working directory and install everything again.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Otherwise SIGTERM prints a native stack trace.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
    # Otherwise gRPC logs each connection that a failed start leaves behind.
    "GRPC_VERBOSITY": "ERROR",
}
# No look-up of this machine's address through a public DNS server, and loopback sockets only.
LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
}
# Longer timeouts, for a busy machine.
LONGER_TIMEOUTS = {
    "RAY_gcs_server_port_wait_time_s": "90",
    "RAY_gcs_server_request_timeout_seconds": "120",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_raylet_client_num_connect_attempts": "60",
}
# Ray would start an idle worker for each CPU, which no work can use: it lacks the user's HOME.
NO_IDLE_WORKERS = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
# Ray's waits for its node and for that node's agent cannot be set, so a slow start is repeated.
START_ATTEMPTS = 3
# A socket's path has room for 103 bytes on macOS, and Ray adds up to 68 to its folder's. It also
# passes the folder through command lines, so only plain characters are safe.
_FIT_FOR_SOCKETS = re.compile(r"[\w/.-]{1,35}", re.ASCII)
SHORT_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")
_embedded = False
# The engines of this process whose workers may hold a cluster's resources.
engines: set[object] = set()


def connected() -> bool:
    """Whether Ray is initialised in this process. Asking does not import it."""
    ray = sys.modules.get("ray")
    return ray is not None and ray.is_initialized()


def require_ray() -> None:
    if not find_spec("ray"):
        raise InputError(
            "Ray is not installed: run `pip install 'ray[default,train,tune]'`, or set "
            'resources.engine = "local" to run or search in this process without it'
        )


def check_platform() -> None:
    """Refuse to run Ray except on Linux or macOS. On Windows it would ignore its private HOME."""
    if (system := platform.system()) not in ("Linux", "Darwin"):
        linux = "WSL" if system == "Windows" else "Linux"
        raise InputError(
            f"multiswag runs Ray on Linux and macOS, not on {system}: use {linux}, or work without "
            'Ray (set resources.engine = "local", and leave out --address and --workers)'
        )


def embedded() -> bool:
    """Whether `ray_session` started the connected Ray."""
    return _embedded


def private_switches() -> dict[str, str]:
    """Return the variables of a private Ray, with a fresh token that needs no file in HOME."""
    return QUIET | LOOPBACK | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}


def prepare_home(home: Path) -> None:
    """Prepare a HOME for Ray's daemons. Without this file they query cloud metadata services."""
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")


@contextmanager
def ray_session(**options: Any) -> Iterator[None]:
    """Use the caller's Ray, or else embed one for the block. `options` go to `ray.init`."""
    if connected():
        yield
        return
    global _embedded
    check_platform()
    root = temporary_root()
    with ExitStack() as stack:
        short = stack.enter_context(_short_name(root))
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="multiswag-", dir=short))
        prepare_home(Path(home))
        changes = longer_timeouts() | private_switches() | {"RAY_TMPDIR": str(short)}
        stack.enter_context(ray_variables(changes | NO_IDLE_WORKERS))
        for attempts_left in reversed(range(START_ATTEMPTS)):
            try:
                stack.enter_context(_started(home, options))
                break
            except Exception as error:  # Ray raises a bare Exception when it runs out of time.
                if not (attempts_left and is_timeout(error)):
                    raise _not_started(error, root) from error
                print("Ray did not start in time, and is started again", file=sys.stderr)
        _embedded = True
        try:
            yield
        finally:
            _embedded = False


@contextmanager
def _started(home: str, options: dict[str, Any]) -> Iterator[None]:
    """Start Ray, and kill all its processes after the block or after a failed start."""
    import ray

    from orchestrator.distributed.output import quiet_ray

    # Workers get the user's home, for its caches.
    workers = {"env_vars": {"HOME": str(Path.home())}}
    older = set(psutil.Process().children())
    daemons: set[psutil.Process] = set()
    try:
        try:
            # Ray puts the working directory first on workers' path, where a stray `members.py`
            # would shadow the package. They get this process's path instead.
            path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
            with variables({"HOME": home, "PYTHONPATH": path}), chdir(home):
                ray.init(
                    address="local",
                    _node_ip_address="127.0.0.1",
                    include_dashboard=False,
                    log_to_driver=True,
                    logging_level=logging.ERROR,
                    runtime_env=workers,
                    **_memory_options(options.get("object_store_memory")) | options,
                )
        finally:
            daemons = set(psutil.Process().children()) - older
        with quiet_ray():
            yield
    finally:
        started = with_descendants(daemons)
        try:
            ray.shutdown()
        finally:
            end_all(started)


def temporary_root() -> Path:
    """Return the first usable folder of RAY_TMPDIR, TMPDIR and /tmp, for Ray's own files."""
    for name in filter(None, (os.environ.get("RAY_TMPDIR"), os.environ.get("TMPDIR"), "/tmp")):
        with suppress(OSError, UnicodeEncodeError):
            folder = Path(name).absolute()
            str(folder).encode()  # Ray sends its paths as UTF-8.
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK | os.X_OK):
                return folder
    return Path(tempfile.gettempdir())


@contextmanager
def _short_name(folder: Path) -> Iterator[Path]:
    """Yield a path to `folder` that is short enough for Ray's sockets, through a link if needed.

    Logs and spilled objects thus stay on the disk that the user chose.
    """
    if _FIT_FOR_SOCKETS.fullmatch(str(folder)):
        yield folder
        return
    for parent in SHORT_FOLDERS:
        try:
            private = tempfile.TemporaryDirectory(prefix="multiswag-", dir=parent)
        except OSError:
            continue
        with private:
            link = Path(private.name, "tmp")
            link.symlink_to(folder)
            yield link
        return
    raise MultiswagError(
        f"Ray cannot keep its sockets in {folder}: set RAY_TMPDIR or TMPDIR to a folder whose path "
        "has at most 35 characters, and no spaces or accents"
    )


def _memory_options(store: int | None) -> dict[str, Any]:
    """Size the node and its object store as Ray would, but within a nested cgroup's limit.

    Ray reads only the root cgroup, so it sees a container's limit but not a Slurm job's.
    """
    from ray._private.utils import estimate_available_memory, resolve_object_store_memory

    used = psutil.Process().memory_info().rss
    available = min(estimate_available_memory(), total_memory() - used)
    store = resolve_object_store_memory(available, store)
    return {"object_store_memory": store, "_memory": available - store}


def longer_timeouts() -> dict[str, str]:
    """Return the timeouts in `LONGER_TIMEOUTS` that the user has not set."""
    return {name: value for name, value in LONGER_TIMEOUTS.items() if name not in os.environ}


def is_timeout(error: Exception) -> bool:
    return bool(re.search("timed? ?out", f"{type(error).__name__} {error}", re.IGNORECASE))


def cause_of(error: BaseException) -> str:
    """Return an error's message, shortened, since Ray's can hold whole logs."""
    return textwrap.shorten(str(error), 300, placeholder=" ...") or type(error).__name__


def _not_started(error: Exception, root: Path) -> MultiswagError:
    logs = f"Its logs are in {root / 'ray'}"
    if is_timeout(error):
        return MultiswagError(
            f"Ray did not start in time, in {START_ATTEMPTS} attempts: the machine may be too busy "
            f"or short of memory. Run the same command again when it has less to do. {logs}"
        )
    return MultiswagError(
        f"Ray could not start: {cause_of(error)} (check the RAY_* environment variables, and that "
        f"there is free memory and disk space). {logs}"
    )


@contextmanager
def ray_variables(changes: dict[str, str]) -> Iterator[None]:
    """Set environment variables for the block, and make Ray read them."""
    require_ray()
    try:
        with variables(changes):
            _reread_environment()
            yield
    finally:
        _reread_environment()


def _reread_environment() -> None:
    """Make Ray read its variables and its token again. It caches both."""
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
    """Kill the processes. Ray's workers and agents would outlive `ray.shutdown` for a while."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=3)
