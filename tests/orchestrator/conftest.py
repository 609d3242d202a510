import shutil

import pytest

from orchestrator.distributed import runtime
from tests.orchestrator.cases import SEARCH, TINY, run_here, tune_here


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """The tiny experiment, finished without Ray. Tests must not change it."""
    out = tmp_path_factory.mktemp("reference")
    run_here(TINY, out)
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
        patch.setenv("OMP_NUM_THREADS", "1")
        with runtime.ray_session(num_cpus=4, num_gpus=2, object_store_memory=200_000_000):
            yield


@pytest.fixture(scope="session")
def reference_search(tmp_path_factory):
    """The tiny search, finished without Ray. Tests must not change it."""
    out = tmp_path_factory.mktemp("search")
    tune_here(SEARCH, out)
    return out


@pytest.fixture
def searched(reference_search, tmp_path):
    """A copy of the reference search, in another place."""
    return shutil.copytree(reference_search, tmp_path / "searched")
