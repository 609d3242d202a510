"""Searches on a real `ray.tune.Tuner`, with two CPUs."""

import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from members import MultiswagError
from orchestrator import Experiment, pipeline, tune
from orchestrator.distributed.cluster import runtime
from orchestrator.search.on_ray.hooks import Progress
from orchestrator.store.searches import SearchFolder
from tests.orchestrator.actor.test_own_training import BOTH, own
from tests.orchestrator.cases import SEARCH, contents, run_here, tune_here, write_images
from tests.orchestrator.coordinator.scenes import unshared
from tests.orchestrator.search.test_any_setting import on_birds

ONE_SLICE = {"rank": [2], "branchout": ["fc"], "scale": [0.5]}


@pytest.fixture(scope="module", autouse=True)
def two_cpus(forked_workers):
    with runtime.ray_session(num_cpus=2, num_gpus=0, object_store_memory=200_000_000):
        yield


def searching(reference_search, **settings):
    """A search that takes its pretraining from the reference."""
    return SEARCH.override({"tune": ONE_SLICE | settings, "reuse": [reference_search]})


def without_trials(search, out):
    """Copy a search's pretraining alone."""
    shutil.copytree(search, out, dirs_exist_ok=True)
    shutil.rmtree(out / "trials")
    for path in out.glob("members/*/[as]*-*"):
        path.unlink()


def stored(out):
    """The parts of a stopped trial's checkpoint have random names, so only their bytes count."""
    members = {
        name: one for name, one in contents(out / "members").items() if "/checkp" not in name
    }
    parts = sorted(contents(out / "members", "checkpoints/*/*").values())
    return members | {"parts": parts} | contents(out / "trials") | contents(out, "trials.csv")


def statuses(out):
    return {record.lr: record.status for record in SearchFolder(out).trials() if record.lr}


def test_2_trials_of_3_members_finish_on_2_cpus_from_relative_paths(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    write_images(Path("images"), {"a": 30, "b": 30})
    overrides = {"data.source": "images", "tune.members": 3, "tune.early_stop": False}
    overrides |= {"tune.lr": np.array([0.01, 0.05]), "tune.rank": [2], "tune.scale": [0.5]}
    experiment = SEARCH.override(overrides)
    expected = tune_here(experiment, "here")
    without_trials(Path("here"), Path("search"))
    capfd.readouterr()
    trials = tune(experiment, "search")
    out, err = capfd.readouterr()
    ours = ("cnn on", "There is no test", "Every member", "Trying", "lr 0.0", "The best")
    ours += ("anneal", "search: ")
    assert (out, [line for line in err.splitlines() if not line.startswith(ours)]) == ("", [])
    assert "2 rate(s) at 3 setting(s) each, 2 at a time" in err
    pd.testing.assert_frame_equal(trials, expected, check_exact=True)
    assert stored(Path("search")) == stored(Path("here"))

    monkeypatch.chdir("here")
    best = Experiment.load(tmp_path / "search/best.toml", {"ensemble.methods": ["multiswag"]})
    with pipeline.opened(best, "../run") as steps:
        steps.train()
        assert steps.scheduler.engine is None
    results = run_here(best, "../run")
    assert set(results["members"]) == {1, 2}


@pytest.fixture(scope="module")
def early_stopped(reference_search, tmp_path_factory):
    """A search of four rates, one at a time, and its trials. Tests must not change its folder."""
    # A rate of 1e-9 leaves the two-epoch network as it is; 0.059 is a close call, and goes on.
    experiment = searching(reference_search, lr=[1e20, 0.06, 0.059, 1e-9])
    experiment, out = experiment.override({"resources.workers": 1}), tmp_path_factory.mktemp("asha")
    return experiment, out, tune(experiment, out)


def test_a_diverged_first_trial_never_wins_and_asha_stops_a_poor_rate(early_stopped, tmp_path):
    experiment, out, trials = early_stopped
    assert statuses(out) == {1e20: "diverged", 0.06: "finished", 1e-9: "stopped", 0.059: "finished"}
    rungs = [SearchFolder(out).read_trial(f"swag-{lr}").rungs[2] for lr in (0.06, 0.059)]
    assert rungs[0] < rungs[1]
    assert trials["status"].tolist()[:2] == ["scored", "scored"]
    assert not (out / "members/000/swag-1e-09.safetensors").exists()

    shutil.copytree(out, tmp_path, dirs_exist_ok=True)
    tune_here(experiment.override({"tune.early_stop": False}), tmp_path)
    assert statuses(tmp_path)[1e-9] == "finished"


def test_the_local_engine_stops_the_same_trials_and_stores_the_same_files(early_stopped, tmp_path):
    experiment, out, _ = early_stopped
    tune_here(experiment, tmp_path)
    assert stored(tmp_path) == stored(out)


def test_new_rates_are_compared_with_old_ones_and_an_error_ends_the_search(early_stopped, tmp_path):
    experiment, out, _ = early_stopped
    shutil.copytree(out, tmp_path, dirs_exist_ok=True)
    (tmp_path / "members/000/checkpoints/swag-0.07.safetensors").write_text("junk")
    with pytest.raises(MultiswagError, match=r"swag-0\.07\.safetensors.*delete it"):
        tune(experiment.override({"tune.lr": [0.06, 2e-9, 0.07, 0.05]}), tmp_path)
    assert statuses(tmp_path) == statuses(out) | {2e-9: "stopped", 0.07: "unfinished"}
    assert "_epochs_saved" in (tmp_path / "run.log").read_text()


@pytest.mark.slow
def test_optuna_proposes_the_same_rates_on_both_engines(reference_search, tmp_path):
    experiment = searching(reference_search, lr={"min": 1e-4, "max": 0.1}, search="optuna")
    for trials in (3, 5):
        experiment = experiment.override({"resources.workers": 1, "tune.trials": trials})
        assert len(tune(experiment, tmp_path / "ray")) == trials
        tune_here(experiment, tmp_path / "local")
        assert stored(tmp_path / "local") == stored(tmp_path / "ray")


@pytest.mark.slow
def test_an_interrupted_search_and_a_killed_trial_resume_without_repeating_finished_trials(
    reference_search, tmp_path, monkeypatch
):
    def interrupt(self, iteration, trials, trial, **info):
        signal.raise_signal(signal.SIGINT)

    experiment = SEARCH.override({"resources.workers": 1, "tune.early_stop": False})
    without_trials(reference_search, tmp_path)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Progress, "on_trial_complete", interrupt)
        tune(experiment, tmp_path)
    assert statuses(tmp_path) == {0.01: "finished"}

    show, killed = Progress.on_trial_result, []

    def kill_once(self, iteration, trials, trial, result, **info):
        show(self, iteration, trials, trial, result)
        second = trial.config["name"] == "swag-0.05"
        if second and result["status"].endswith("epoch 2/4") and not killed:
            killed.append(os.kill(result["pid"], signal.SIGKILL))

    monkeypatch.setattr(Progress, "on_trial_result", kill_once)
    tune(experiment.override({"resources.cpus_per_member": 1.5}), unshared(tmp_path, monkeypatch))
    assert "lr 0.05 lost its worker, and resumes" in (tmp_path / "run.log").read_text()
    assert (tmp_path / "run.log").read_text().count("pass through the driver") == 1
    # The copy of the reference's log has one.
    assert (tmp_path / "run.log").read_text().count("lr 0.01: scoring") == 2
    assert contents(tmp_path, "*.csv") == contents(reference_search, "*.csv")


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "minutes"), [("ray", 0.08), ("local", 0.005)])
def test_a_time_budget_ends_a_search_that_would_take_hours(
    reference_search, tmp_path, engine, minutes
):
    experiment = searching(reference_search, lr=[0.01], minutes=minutes)
    with pytest.raises(MultiswagError, match=r"no trial has finished: raise tune\.minutes"):
        tune(experiment.override({"swag.epochs": 10**6, "resources.engine": engine}), tmp_path)


@pytest.mark.slow
def test_trials_share_pretrainings_and_store_what_the_local_engine_does(tmp_path, monkeypatch):
    space = {"train.lr": [0.002, 0.02], "data.ignore": [["coast"]], "swag.lr": [0.001, 0.01]}
    experiment = on_birds(tmp_path, space, early_stop=False)
    tune(experiment, tmp_path / "local")
    tune(experiment.override({"resources.engine": "ray"}), unshared(tmp_path / "ray", monkeypatch))
    for pattern in ("*.csv", "*.safetensors"):
        assert contents(tmp_path / "ray", pattern) == contents(tmp_path / "local", pattern)
    assert len(re.findall("pretrain, .*: finished", (tmp_path / "ray/run.log").read_text())) == 2


@pytest.mark.slow
def test_a_users_function_is_searched_as_on_the_local_engine(tmp_path):
    experiment = own(tmp_path, BOTH).override({"tune.space": {"train.params.rate": [0.001, 0.03]}})
    tune_here(experiment, tmp_path / "local")
    tune(experiment, tmp_path / "ray")
    assert contents(tmp_path / "ray", "*.csv") == contents(tmp_path / "local", "*.csv")
