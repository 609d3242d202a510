import logging
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from copy import deepcopy
from functools import cache

import pytest
from filelock import FileLock

from benchmarks import s3_server
from orchestrator import cli
from orchestrator.data.images import known
from orchestrator.distributed.cluster import runtime
from orchestrator.report import page, search_page
from orchestrator.report.figures import figures_of
from orchestrator.report.study import page as study_page
from tests.orchestrator.cases import EVERY_METHOD, SEARCH, TINY, run_here, tune_here

RENDER_SEARCH_FIGURE = search_page._uri
STUDY_FIGURES = study_page.figures_of


@pytest.fixture(scope="session", autouse=True)
def _without_figures():
    """Drawing them takes seconds for each run. Tests that look at them ask for `figures`.

    A search's figures are still built from its trials, but only the reference's are rendered.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(page, "figures_of", lambda *_: ())
        patch.setattr(study_page, "figures_of", lambda _: ())
        patch.setattr(search_page, "_uri", lambda _: "")
        yield


@pytest.fixture(scope="session", autouse=True)
def _digits_parsed_once():
    digits = cache(known._digits)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(known, "_digits", lambda: deepcopy(digits()))
        yield


@pytest.fixture
def figures(monkeypatch):
    monkeypatch.setattr(page, "figures_of", figures_of)
    monkeypatch.setattr(study_page, "figures_of", STUDY_FIGURES)


def run_once(experiment, name, tmp_path_factory):
    """Return the folder of a run that only one of xdist's processes computes. Each gets a copy."""
    out = tmp_path_factory.mktemp(name)
    root = out.parents[1] if "PYTEST_XDIST_WORKER" in os.environ else out.parent
    shared = root / f"shared-{name}"
    with FileLock(root / f"{name}.lock"):
        if not (shared / "report.html").exists():
            run_here(experiment, shared)
    return shutil.copytree(shared, out, dirs_exist_ok=True)


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """The tiny experiment, finished on the local engine. Tests must not change it."""
    return run_once(TINY, "reference", tmp_path_factory)


@pytest.fixture(scope="session")
def every_method(tmp_path_factory):
    """The same with every method, a sweep and surfaces. Tests must not change it."""
    return run_once(EVERY_METHOD, "every", tmp_path_factory)


@pytest.fixture
def finished(reference, tmp_path):
    """A copy of the reference run, in another place."""
    return shutil.copytree(reference, tmp_path / "moved")


@pytest.fixture
def no_ray(monkeypatch):
    monkeypatch.setattr(runtime, "ray_session", lambda: pytest.fail("Ray was started"))


@pytest.fixture(scope="session")
def _fork_server():
    """The address of the server in `startup/worker_forks.py`."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as door:
        door.bind(address := f"{folder}/forks")
        door.listen()
        command = [sys.executable, "-m", "worker_forks", str(door.fileno())]
        with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[door.fileno()], cwd=folder):
            door.close()
            yield address


@pytest.fixture(scope="module")
def forked_workers(request):
    """A Ray that starts after this gets its workers sooner. Forking PyTorch needs Linux."""
    with pytest.MonkeyPatch.context() as patch:
        if sys.platform == "linux":
            patch.setenv("MULTISWAG_FORK_SERVER", request.getfixturevalue("_fork_server"))
        yield


@pytest.fixture(scope="module")
def cluster(forked_workers):
    """One real Ray for a file's tests. Its GPUs are logical: they are counted, and never used."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "98,99")
        patch.setenv("MULTISWAG_LOGICAL_GPUS", "1")
        with runtime.ray_session(num_cpus=4, num_gpus=2, object_store_memory=200_000_000):
            yield


@pytest.fixture(scope="session")
def reference_search(tmp_path_factory):
    """The tiny search, finished on the local engine. Tests must not change it."""
    out = tmp_path_factory.mktemp("search")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(study_page, "figures_of", lambda _: ())
        patch.setattr(search_page, "_uri", RENDER_SEARCH_FIGURE)
        tune_here(SEARCH, out)
    return out


@pytest.fixture
def searched(reference_search, tmp_path):
    """A copy of the reference search, in another place."""
    return shutil.copytree(reference_search, tmp_path / "searched")


@pytest.fixture
def command(monkeypatch, capsys, tmp_path, no_ray):
    """The command line, in this process: gives the exit status, the output and the errors."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["multiswag", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """The address of an S3 server on loopback: moto, or a real one with TEST_S3=seaweedfs."""
    if os.environ.get("TEST_S3") == "seaweedfs":
        with s3_server.running(tmp_path_factory.mktemp("seaweedfs")) as endpoint:
            yield endpoint
        return
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket(s3, monkeypatch):
    """The address is set for each test, since the end of a Ray restores the whole environment."""
    import s3fs

    monkeypatch.setenv("AWS_ENDPOINT_URL", s3)
    name = f"bucket-{secrets.token_hex(4)}"
    s3fs.S3FileSystem().mkdir(name)
    return f"s3://{name}"
