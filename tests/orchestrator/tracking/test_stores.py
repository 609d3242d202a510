"""Runs against real event files and a real SQLite store, read back by TensorBoard and MLflow."""

import math
import shutil
from collections import defaultdict

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from orchestrator import pipeline
from orchestrator.coordinator.members import _Gatherer
from orchestrator.store.phases import TrainingUpdate
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import LOCAL, SEARCH, TINY, on_table, run_here, tune_here
from tests.orchestrator.search.test_choosing import overfitting


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    """One for all tests, since MLflow takes seconds to create it."""
    return tmp_path_factory.mktemp("mlflow") / "a folder" / "mlflow.db"


@pytest.fixture
def stores(database, tmp_path):
    return Stores(database, tmp_path)


class Stores:
    def __init__(self, database, root):
        self.database, self.logs, self.name = database, root / "logs", root.name
        both = {"tensorboard": self.logs, "mlflow": database, "mlflow_experiment": self.name}
        self.settings = LOCAL | {"tracking": both}

    @property
    def client(self):
        from mlflow import MlflowClient

        return MlflowClient(f"sqlite:///{self.database}")

    def mlflow_run(self):
        experiment = self.client.get_experiment_by_name(self.name)
        (run,) = self.client.search_runs([experiment.experiment_id])
        return run

    def series(self):
        """Each series' steps and values under MLflow's names. Both stores must agree."""
        client, run, found = self.client, self.mlflow_run(), defaultdict(list)
        for key in run.data.metrics:
            points = client.get_metric_history(run.info.run_id, key)
            found[key] = sorted((point.step, point.value) for point in points)
        assert_same(self.events(), found)
        return dict(found)

    def hyperparameters(self):
        (run,) = self.logs.iterdir()
        (content,) = EventAccumulator(str(run)).Reload().PluginTagToContent("hparams").values()
        return metadata.parse_session_start_info_plugin_data(content).hparams

    def events(self):
        (run,), found = self.logs.iterdir(), {}
        for folder in [run, *run.glob("member_*")]:
            events = EventAccumulator(str(folder)).Reload()
            for tag in events.Tags()["scalars"]:
                key = tag if folder == run else f"{tag}/{folder.name}"
                found[key] = [(event.step, event.value) for event in events.Scalars(tag)]
        return found


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    for key in expected:
        np.testing.assert_allclose(found[key], expected[key], rtol=1e-6, atol=1e-30, err_msg=key)


def stored_curves(out):
    curves, folder = defaultdict(list), RunFolder(out)
    for path in out.glob("members/*/*.csv"):
        for line in folder.history(int(path.parent.name), path.stem):
            for key in line.keys() - {"epoch"}:
                if not math.isnan(line[key]):
                    name = f"{path.stem}/{key}/member_{path.parent.name}"
                    curves[name].append((line["epoch"], line[key]))
    assert "swag/loss/member_001" in curves
    return curves


def curves_in(series):
    return {key: points for key, points in series.items() if not key.startswith("scores/")}


def nll_of(results, members, shift="none", severity=0):
    rows = results.set_index(["method", "members", "shift", "severity", "metric"])
    return pytest.approx(rows.loc[("multiswag", members, shift, severity, "nll"), "value"])


@pytest.mark.slow
def test_an_interrupted_moved_and_grown_run_is_one_run_without_repeats(stores, tmp_path, capsys):
    experiment = on_table(tmp_path).override({"train.epochs": 4} | stores.settings)
    commit = _Gatherer.receive

    def until_the_third_epoch(training, updates):
        saved = commit(training, updates)
        if updates[0].epochs >= 3:
            raise KeyboardInterrupt
        return saved

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_Gatherer, "receive", until_the_third_epoch)
        run_here(experiment, tmp_path / "first")
    assert stores.mlflow_run().info.status == "KILLED"
    assert [step for step, _ in stores.series()["pretrain/loss/member_000"]] == [1, 2, 3]

    out = shutil.move(tmp_path / "first", tmp_path / "moved")
    two = run_here(experiment, out)
    three = run_here(experiment.override({"ensemble.members": 3}), out)
    series, run = stores.series(), stores.mlflow_run()
    assert_same(curves_in(series), stored_curves(out))
    assert series["scores/multiswag/clean/nll"] == [(0, nll_of(two, 2)), (1, nll_of(three, 3))]
    assert (run.info.run_name, run.info.status) == ("first", "FINISHED")
    assert (run.data.params["ensemble.members"], run.data.params["swag.rank"]) == ("2", "3")
    changed = {key: value for key, value in run.data.tags.items() if key.startswith("changed.")}
    assert changed == {"changed.ensemble.members": "3"}

    run_here(experiment.override({"ensemble.members": 3}), out)
    assert stores.series() == series
    printed = capsys.readouterr()
    ours = "\n".join(line for line in printed.err.splitlines() if " INFO mlflow." not in line)
    assert printed.out == "" and "MLflow" not in ours and "TensorBoard" not in ours


def test_evaluate_tracks_a_run_that_was_trained_without_tracking(finished, tmp_path, command):
    stores = Stores(None, tmp_path)
    assert command("evaluate", finished, "--set", f"tracking.tensorboard={stores.logs}")[0] == 0
    events, results = stores.events(), RunFolder(finished).read_results()[0]
    assert_same(curves_in(events), stored_curves(finished))
    blurred = nll_of(results, 2, "gaussian_blur", 5)
    assert events["scores/multiswag/gaussian_blur_5/nll"] == [(0, blurred)]
    assert len(events) - len(curves_in(events)) == results.query("members == 2")["value"].count()

    settings = stores.hyperparameters()
    assert (settings["swag.rank"].number_value, settings["model.name"].string_value) == (3, "cnn")


def test_trackers_get_the_chosen_settings_and_their_curves(stores, tmp_path):
    with pipeline.opened(overfitting(tmp_path).override(stores.settings), tmp_path / "r") as steps:
        steps.train()
    params, hyperparameters = stores.mlflow_run().data.params, stores.hyperparameters()
    for key, value in (("swag.lr", 0.0015), ("swag.scale", steps.folder.experiment.swag.scale)):
        assert float(params[key]) == hyperparameters[key].number_value == value
    series = stores.series()
    assert_same(
        {k: v for k, v in series.items() if "swag-" not in k}, stored_curves(tmp_path / "r")
    )


def test_train_sends_the_curves_of_reused_phases_and_no_scores(reference, tmp_path):
    stores = Stores(None, tmp_path)
    experiment = TINY.override(LOCAL | {"reuse": [reference], "tracking.tensorboard": stores.logs})
    with pipeline.opened(experiment, tmp_path / "new") as steps:
        steps.train()
    assert "starts on" not in steps.folder.log.read_text()
    assert_same(stores.events(), stored_curves(reference))


def test_any_history_is_accepted_and_a_retried_member_repeats_nothing(stores, tmp_path):
    odd = ["top-1 (%)", "top-1 [%]", "../up", "", "é" * 300, 7]
    history = [
        {"train/loss": np.float32(0.5), "gap": None, "note": "text"} | dict.fromkeys(odd, 1),
        {"train/loss": math.nan, "gap": 2, "epoch": None},
        {"train/loss": 0.25, "gap": math.inf, "epoch": 10},
        {"train/loss": 0.125, "epoch": 10},
    ]
    experiment = on_table(tmp_path).override(stores.settings)
    for lengths in ([3, 1], [2, 4]):
        with pytest.raises(OSError, match="full"), pipeline.opened(experiment, tmp_path / "r") as r:
            for length in lengths:
                r.tracking.send_update(1, TrainingUpdate("swag", 0, "cpu", history[:length]))
            raise OSError("the disk is full")
    series = stores.series()
    assert series.pop("swag/train/loss/member_001") == [(0, 0.5), (10, 0.25), (11, 0.125)]
    assert series.pop("swag/gap/member_001") == [(1, 2)]
    assert list(series.values()) == [[(0, 1)]] * len(odd)
    assert stores.mlflow_run().info.status == "FAILED"


def test_events_go_on_after_a_file_that_was_cut_off(finished, tmp_path):
    stores = Stores(None, tmp_path)
    experiment = TINY.override(LOCAL | {"tracking.tensorboard": stores.logs})
    with pipeline.opened(experiment, finished):
        pass
    (file,) = stores.logs.glob("*/member_001/events*")
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pipeline.opened(experiment, finished):
        pass
    assert_same(stores.events(), stored_curves(finished))


def test_a_search_is_not_tracked_and_hands_the_section_on(searched, tmp_path):
    tune_here(SEARCH.override({"tracking.tensorboard": tmp_path / "logs"}), searched)
    assert not (tmp_path / "logs").exists()
    assert "A search is not tracked" in (searched / "run.log").read_text()
    assert TINY.load(searched / "best.toml").tracking.tensorboard == str(tmp_path / "logs")
