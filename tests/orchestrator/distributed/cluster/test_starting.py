"""Ray's start when its folder is awkward, or when it fails. `ray.init` is a stand-in here."""

import os
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import ray

from members.errors import InputError, MultiswagError
from orchestrator.distributed.cluster import joining, runtime

TIMEOUT = "The current node timed out during startup. This could happen because ..."
LONGEST_SOCKET = "ray/session_2000-01-01_00-00-00_000000_4194304/sockets/plasma_store"


@pytest.fixture
def init(monkeypatch):
    """Makes each start leave a process, and raise the next of the errors. Gives the processes."""
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    daemons = []

    def failing_with(*errors):
        def start(*_, **__):
            daemons.append(subprocess.Popen(["sleep", "600"]))
            if len(daemons) <= len(errors):
                raise errors[len(daemons) - 1]

        monkeypatch.setattr(ray, "init", start)
        return daemons

    yield failing_with
    for daemon in daemons:
        daemon.kill()
        daemon.wait()


def living(daemons):
    return [psutil.pid_exists(daemon.pid) for daemon in daemons]


@pytest.mark.parametrize("variable", ["TMPDIR", "RAY_TMPDIR"])
@pytest.mark.parametrize("name", ["x" * 72, "two words", "café"])
def test_sockets_fit_and_files_stay_in_the_users_folder(
    init, tmp_path, monkeypatch, variable, name
):
    init()
    monkeypatch.delenv("RAY_TMPDIR", raising=False)
    monkeypatch.setenv(variable, str(tmp_path / name))
    with runtime.ray_session(), socket.socket(socket.AF_UNIX) as server:
        given = Path(os.environ["RAY_TMPDIR"])
        (given / LONGEST_SOCKET).parent.mkdir(parents=True)
        server.bind(str(given / LONGEST_SOCKET))
    assert (tmp_path / name / LONGEST_SOCKET).is_socket()
    assert not given.parent.exists()
    assert os.environ[variable] == str(tmp_path / name)


@pytest.mark.parametrize("name", ["file/below", "caf\udce9"])
def test_an_unusable_folder_gives_way_to_the_next(tmp_path, monkeypatch, name):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path / name))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert runtime.temporary_root() == tmp_path


def test_without_any_short_folder_the_remedy_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path / ("x" * 72)))
    monkeypatch.setattr(runtime, "SHORT_FOLDERS", [tmp_path / "missing"])
    with pytest.raises(MultiswagError, match="TMPDIR to a folder whose"), runtime.ray_session():
        pass


def test_a_start_that_times_out_is_cleared_away_and_made_again(init):
    daemons = init(Exception(TIMEOUT), TimeoutError())
    with runtime.ray_session():
        assert living(daemons) == [False, False, True]
        assert runtime.embedded()
    assert not any(living(daemons))


@pytest.mark.parametrize(
    ("error", "attempts", "message"),
    [
        (Exception(TIMEOUT), 3, "did not start in time.*same command again"),
        (ValueError("too little\nmemory"), 1, "could not start: too little memory"),
    ],
)
def test_a_start_that_fails_is_one_line_and_leaves_nothing(init, error, attempts, message):
    daemons, before = init(error, error, error), dict(os.environ)
    with pytest.raises(MultiswagError, match=f"^Ray {message}.*$"), runtime.ray_session():
        pass
    assert living(daemons) == [False] * attempts
    assert dict(os.environ) == before


def test_a_timeout_of_the_work_itself_is_not_taken_for_a_failed_start(init):
    daemons = init()
    with pytest.raises(TimeoutError), runtime.ray_session():
        raise TimeoutError
    assert len(daemons) == 1


def test_waits_are_longer_unless_the_user_has_set_them(init, monkeypatch):
    init()
    monkeypatch.setenv("RAY_agent_register_timeout_ms", "7")
    with runtime.ray_session():
        given = dict(os.environ)
    assert given["RAY_agent_register_timeout_ms"] == "7"
    assert given["RAY_gcs_server_port_wait_time_s"] == "90"


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (Exception(TIMEOUT), MultiswagError, "did not answer in time"),
        (ValueError("no\nnode"), InputError, "cannot join 127.0.0.1:1: no node"),
    ],
)
def test_any_failure_to_join_is_one_line(init, monkeypatch, error, kind, message):
    init(error)
    monkeypatch.setattr(joining, "_resolved", lambda address: address)
    monkeypatch.setattr(joining, "_is_on_loopback", lambda _: True)
    with pytest.raises(kind, match=message), joining.joined("127.0.0.1:1"):
        pass


@pytest.mark.parametrize(
    ("limit", "options", "store", "rest"),
    [
        (11, {}, 3, 7),
        (11, {"object_store_memory": 10**9}, 1, 9),
        (100, {}, 6, 14),
    ],
)
def test_the_node_fits_in_the_cgroup_beside_the_driver(monkeypatch, limit, options, store, rest):
    """In gigabytes. The driver takes 1, and Ray by itself would find 20 free."""
    given = {}
    monkeypatch.setattr(ray, "init", lambda **options: given.update(options))
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    monkeypatch.setattr(runtime, "total_memory", lambda: limit * 10**9)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=10**9))
    monkeypatch.setattr("ray._private.utils.estimate_available_memory", lambda: 20 * 10**9)
    monkeypatch.setattr("sys.platform", "linux")  # On macOS, Ray caps the store at 2 GB.
    monkeypatch.setattr("ray._private.utils.get_shared_memory_bytes", lambda: 10**12)
    with runtime.ray_session(**options):
        assert (given["object_store_memory"], given["_memory"]) == (store * 10**9, rest * 10**9)
