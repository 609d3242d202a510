import logging
import secrets
import shutil
import sys

import pytest

from orchestrator import cli
from orchestrator.distributed.cluster import runtime
from orchestrator.report import page
from orchestrator.report.figures import figures_of
from tests.orchestrator.cases import EVERY_METHOD, SEARCH, TINY, run_here, tune_here


@pytest.fixture(scope="session", autouse=True)
def _without_figures():
    """Drawing them takes seconds for each run. Tests that look at them ask for `figures`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(page, "figures_of", lambda *_: ())
        yield


@pytest.fixture
def figures(monkeypatch):
    monkeypatch.setattr(page, "figures_of", figures_of)


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """The tiny experiment, finished on the local engine. Tests must not change it."""
    out = tmp_path_factory.mktemp("reference")
    run_here(TINY, out)
    return out


@pytest.fixture(scope="session")
def every_method(tmp_path_factory):
    """The same with every method, a sweep and surfaces. Tests must not change it."""
    out = tmp_path_factory.mktemp("every")
    run_here(EVERY_METHOD, out)
    return out


@pytest.fixture
def finished(reference, tmp_path):
    """A copy of the reference run, in another place."""
    return shutil.copytree(reference, tmp_path / "moved")


@pytest.fixture
def no_ray(monkeypatch):
    monkeypatch.setattr(runtime, "ray_session", lambda: pytest.fail("Ray was started"))


@pytest.fixture(scope="module")
def cluster():
    """One real Ray for a file's tests. Its GPUs are logical: they are counted, and never used."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "98,99")
        patch.setenv("MULTISWAG_LOGICAL_GPUS", "1")
        patch.setenv("OMP_NUM_THREADS", "1")
        with runtime.ray_session(num_cpus=4, num_gpus=2, object_store_memory=200_000_000):
            yield


@pytest.fixture(scope="session")
def reference_search(tmp_path_factory):
    """The tiny search, finished on the local engine. Tests must not change it."""
    out = tmp_path_factory.mktemp("search")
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
def s3():
    """The address of an S3 server on loopback."""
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
