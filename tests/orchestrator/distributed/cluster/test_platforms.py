"""Ray is refused on an unsupported platform, and what needs no Ray still works there."""

import platform
import shutil

import pytest
import ray

from members.errors import InputError
from orchestrator import run
from orchestrator.distributed.cluster import joining, runtime
from tests.orchestrator.cases import TINY, write_images


@pytest.fixture(autouse=True)
def _on_windows(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    monkeypatch.setattr(joining, "_resolved", lambda _: pytest.fail("a cluster was contacted"))


@pytest.fixture
def no_ray():
    """Replaces the usual fixture, which would skip the refusal."""


@pytest.mark.parametrize("options", [[], ["--address", "auto"]])
def test_a_command_that_needs_ray_points_to_wsl(command, options):
    code, _, err = command("run", "demo", *options)
    assert code == 2
    assert err.splitlines()[-1].startswith("error: multiswag runs Ray on Linux and macOS, not on")
    assert "use WSL" in err.splitlines()[-1]


@pytest.mark.parametrize(("system", "advice"), [("Windows", "WSL"), ("FreeBSD", "Linux")])
def test_python_gets_the_same_refusal(monkeypatch, tmp_path, system, advice):
    monkeypatch.setattr(platform, "system", lambda: system)
    with pytest.raises(InputError, match=f"not on {system}: use {advice}, or work without Ray"):
        run(TINY, tmp_path)


def test_macos_starts_ray(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(ray, "init", lambda **_: None)
    with runtime.ray_session():
        assert runtime.embedded()


def test_the_local_engine_export_and_predict_are_not_refused(command, finished, tmp_path):
    shutil.rmtree(finished / "members/001")
    write_images(tmp_path / "images", {"a": 2})
    local = ("--set", "resources.engine=local")
    assert command("run", finished / "experiment.toml", "--out", finished, *local)[0] == 0
    assert command("export", finished, "--out", "model")[0] == 0
    predict = ("predict", "model", "images", "--out", "found.csv")
    code, _, err = command(*predict, "--workers", "2")
    assert (code, err.count("\n"), "use WSL" in err) == (2, 1, True)
    assert command(*predict)[0] == 0
