import shutil
from types import SimpleNamespace

import pytest

from members.errors import InputError
from orchestrator import study
from orchestrator.coordinator.disk import DiskUse
from orchestrator.pipeline import opened, prepare
from orchestrator.store.cleaning import Cleaning
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import LOCAL, SEARCH, TINY, on_table, tune_here


@pytest.fixture
def disk(monkeypatch):
    disk = SimpleNamespace(total=10**12, free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    return disk


def test_the_sizes_are_those_of_the_files(reference):
    folder = RunFolder(reference)
    use = DiskUse(*prepare(TINY, folder))
    for phase in ("pretrain", "anneal", "swag"):
        assert use.phase(phase) == pytest.approx(folder.phase_path(1, phase).stat().st_size, 0.05)
    files = reference.glob("members/**/*.safetensors")
    assert use.unwritten() == pytest.approx(sum(one.stat().st_size for one in files), 0.15)
    assert use.unwritten(folder) == 0


def test_a_variational_phase_stores_a_variance_beside_each_mean():
    use = DiskUse(*prepare(TINY.override({"ensemble.methods": ["deep_ensemble", "variational"]})))
    assert use.phase("variational") == pytest.approx(2 * use.phase("anneal"), 0.05)


def test_only_what_is_still_to_be_written_must_fit(finished, disk):
    Cleaning(finished).delete()
    with opened(TINY.override(LOCAL), finished):
        pass
    more = TINY.override(LOCAL | {"ensemble.members": 3})
    one_member = DiskUse(*prepare(more)).unwritten() - DiskUse(*prepare(TINY)).unwritten()
    disk.free = one_member - 1
    refusal = r"needs .*B more, and its disk has .*B free"
    with pytest.raises(InputError, match=refusal), opened(more, finished):
        pass
    assert RunFolder(finished).experiment.ensemble.members == 2
    disk.free = one_member
    with opened(more, finished):
        pass


def test_a_second_learning_rate_must_fit_too(tmp_path, disk):
    changes = LOCAL | {"data.validation_fraction": 0.4, "train.epochs": 100}
    experiment = on_table(tmp_path, target="kind").override(changes)
    disk.free = DiskUse(*prepare(experiment)).unwritten()
    with pytest.raises(InputError, match="its disk has"), opened(experiment, tmp_path / "run"):
        pass
    with opened(experiment.override({"swag.lr": 0.001}), tmp_path / "run"):
        pass


def test_a_study_is_refused_if_its_runs_fit_only_one_by_one(tmp_path, disk):
    disk.free = 3 * DiskUse(*prepare(TINY)).unwritten()
    grid = {"study": {"seeds": 2, "grid": {"swag.lr": [0.01, 0.02]}}}
    with pytest.raises(InputError, match=r"study needs .* more"):
        study(TINY.override(LOCAL | grid), tmp_path / "study")
    assert not (tmp_path / "study").exists()


def test_a_search_needs_room_for_the_trials_that_are_left(searched, tmp_path, disk):
    tune_here(SEARCH, searched)
    disk.free = int(
        0.9 * sum(one.stat().st_size for one in searched.glob("members/*/*.safetensors"))
    )
    with pytest.raises(InputError, match="its disk has"):
        tune_here(SEARCH, tmp_path / "new")
