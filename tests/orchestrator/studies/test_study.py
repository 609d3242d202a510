"""Studies on the local engine."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from members.errors import DivergedError, InputError
from orchestrator import Experiment, pipeline, study
from orchestrator.actor.loop import PhaseTrainer
from orchestrator.report.study import page
from orchestrator.search import pilot
from orchestrator.store.studies import StudyFolder
from orchestrator.studies.cells import Grid, has_search
from tests.orchestrator.cases import LOCAL, birds, contents, run_here, tune_here

STUDIES = sorted((Path(__file__).parents[3] / "benchmarks/studies").glob("*.toml"))
QUICK = Experiment(
    data={"train_examples": 100, "test_examples": 20, "validation_fraction": 0.3},
    model={"name": "mlp"},
    train={"epochs": 1},
    swag={"epochs": 3, "rank": 3, "lr": 0.01, "scale": 0.5},
    ensemble={"members": 1, "methods": ["multiswag"]},
    evaluate={"samples": 2, "shifts": [], "branchouts": [], "surface_points": 0},
    resources={"engine": "local", "gpus_per_member": 0},
)
WIDTHS = {"tune.space": {"model.params.width": [4, 8]}}


@pytest.fixture(autouse=True)
def _no_pages_of_runs(monkeypatch):
    monkeypatch.setattr(pipeline, "report_files", lambda folder: {})
    monkeypatch.setattr(page, "figures_of", lambda outcomes: [])


def interrupted(experiment, out, monkeypatch):
    """Stop a study when its first run has all but its report."""

    def stop(folder):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pipeline, "report_files", stop)
        study(experiment, out)


@pytest.fixture
def trained(monkeypatch):
    """Counts the phases that begin to train, by name."""
    counts, begin = Counter(), PhaseTrainer.__init__

    def counting(self, plan, worker, phase, *others, **named):
        counts[phase] += 1
        begin(self, plan, worker, phase, *others, **named)

    monkeypatch.setattr(PhaseTrainer, "__init__", counting)
    return counts


def over(grid, experiment=QUICK, **more):
    return experiment.override({"study": {"grid": grid, **more}})


def stored(folder):
    kinds = ("*.safetensors", "*.csv", "analysis.json", "experiment.toml")
    return {name: content for kind in kinds for name, content in contents(folder, kind).items()}


def test_cells_train_a_shared_phase_once_and_store_what_they_do_alone(tmp_path, trained):
    table = study(over({"swag.lr": [0.01, 0.05], "swag.rank": [2, 3]}), tmp_path / "out")
    assert trained == {"pretrain": 1, "swag": 2}
    assert list(table.columns[:4]) == ["swag.lr", "swag.rank", "seed", "method"]
    alone = run_here(QUICK.override({"swag.lr": 0.05, "swag.rank": 2}), tmp_path / "alone")
    assert stored(tmp_path / "out/swag.lr-0.05_swag.rank-2_seed-0") == stored(tmp_path / "alone")
    ours = table.query("`swag.lr` == 0.05 and `swag.rank` == 2")[alone.columns]
    pd.testing.assert_frame_equal(ours.reset_index(drop=True), alone)


def test_a_study_that_grows_or_moves_trains_only_what_is_missing(tmp_path, trained):
    def newly(experiment):
        trained.clear()
        study(experiment, tmp_path / "moved")
        return trained["pretrain"], trained["swag"]

    study(over({"swag.lr": [0.01]}), tmp_path / "out")
    shutil.move(tmp_path / "out", tmp_path / "moved")
    assert newly(over({"swag.lr": [0.05, 0.01]})) == (0, 1)
    assert newly(over({"swag.lr": [0.01], "swag.scale": [0.25]})) == (0, 0)
    two = QUICK.override({"ensemble.members": 2})
    assert newly(over({"swag.lr": [0.01]}, two, seeds=2)) == (3, 3)


@pytest.mark.slow
def test_cells_share_a_phase_in_an_object_store(bucket, trained, command):
    for _ in range(2):
        study(over({"swag.lr": [0.01, 0.05]}), f"{bucket}/study")
    assert trained == {"pretrain": 1, "swag": 2}
    assert "finished (2 finished)" in command("status", f"{bucket}/study")[1]


def test_cells_of_a_table_share_a_pilot(tmp_path, monkeypatch):
    pilots = []
    monkeypatch.setattr(pilot.table_pilot, "run_pilot", lambda *_: pilots.append(1) or (2, 5))
    birds(60).to_csv(tmp_path / "birds.csv", index=False)
    table = Experiment(
        data={"source": tmp_path / "birds.csv"},
        ensemble={"members": 1, "methods": ["multiswa"]},
        evaluate={"calibration_rows": 0},
    ).override(LOCAL)
    study(over({"swag.lr": [0.001, 0.002]}, table), tmp_path / "out")
    assert len(pilots) == 1
    run_here(table.override({"swag.lr": 0.002}), tmp_path / "alone")
    assert stored(tmp_path / "out/swag.lr-0.002_seed-0") == stored(tmp_path / "alone")


def test_a_failed_cell_is_named_and_stops_no_other(tmp_path, command):
    with pytest.raises(DivergedError, match=r"^swag\.lr-1e-30-\w+_seed-0: member 0"):
        study(over({"swag.lr": [1e30, 0.01]}), tmp_path / "out")
    assert set(pd.read_csv(tmp_path / "out/study.csv")["swag.lr"]) == {0.01}
    status, said, _ = command("status", "out", "--verify")
    assert status == 0 and "not running (1 finished, 1 failed)" in said and "diverged" in said


def test_a_study_whose_runs_all_fail_keeps_no_results_of_an_earlier_grid(tmp_path):
    study(over({"swag.lr": [0.01]}), tmp_path)
    with pytest.raises(DivergedError):
        study(over({"swag.lr": [1e30]}), tmp_path)
    assert all(pd.read_csv(tmp_path / name).empty for name in ("study.csv", "gaps.csv"))
    assert "diverged" in (tmp_path / "report.html").read_text()


def test_runs_of_earlier_settings_are_not_reported_as_those_of_the_new(
    tmp_path, command, monkeypatch
):
    one = QUICK.override({"study.seeds": 2})
    study(one, tmp_path)
    interrupted(one, tmp_path, monkeypatch)
    assert command("report", ".")[0] == 0 and set(pd.read_csv("study.csv")["seed"]) == {0, 1}
    interrupted(one.override({"ensemble.members": 2}), tmp_path, monkeypatch)
    assert "not running (2 waiting)" in command("status", ".")[1]
    assert command("report", ".")[0] == 0 and pd.read_csv("study.csv").empty


def test_other_settings_are_refused_whichever_run_was_begun(tmp_path, monkeypatch):
    interrupted(QUICK.override({"seed": 1}), tmp_path, monkeypatch)
    with pytest.raises(InputError, match="different experiment"):
        study(QUICK.override({"study.seeds": 2, "train.epochs": 2}), tmp_path)
    assert not (tmp_path / "seed-0").exists()


def test_a_cell_that_follows_another_stops_the_same_trials_as_alone(tmp_path):
    searched = QUICK.override({"swag.epochs": 6, "tune": {"lr": [0.01, 1.0], "scale": [0.5]}})
    study(over({"ensemble.members": [1, 2]}, searched), tmp_path / "out")
    assert "stopped" in set(tune_here(searched, tmp_path / "alone")["status"])
    ours = tmp_path / "out/ensemble.members-1_seed-0/search"
    assert contents(ours, "trials.csv") == contents(tmp_path / "alone", "trials.csv")
    assert contents(ours / "trials", "*.json") == contents(tmp_path / "alone/trials", "*.json")


def test_a_wider_search_runs_its_new_winner_and_keeps_the_old(tmp_path, trained):
    def searching(*epochs):
        trained.clear()
        table = study(QUICK.override({"tune.space": {"train.epochs": [*epochs]}}), tmp_path)
        (name,) = StudyFolder(tmp_path).record.runs[0].winners
        return table, Experiment.load(tmp_path / "seed-0" / name / "experiment.toml").train.epochs

    first, epochs = searching(1)
    assert (epochs, searching(1, 8)[1], trained["pretrain"]) == (1, 8, 1)
    pd.testing.assert_frame_equal(searching(1)[0], first)
    assert not trained


def test_a_resumed_search_follows_a_change_in_swag_or_refuses_it(tmp_path, trained):
    methods = {"ensemble.methods": ["deep_ensemble", "multiswag"]}
    searched = QUICK.override(methods | {"tune.lr": [0.01]})
    study(searched, tmp_path / "out")
    trained.clear()
    changed = searched.override({"swag.scale": 0.25, "swag.lr": 0.02})
    resumed = study(changed, tmp_path / "out")
    assert not trained
    pd.testing.assert_frame_equal(resumed, study(changed, tmp_path / "new"))
    with pytest.raises(InputError, match=r"tune\.rank is \[3\] there and \[2\] here"):
        study(changed.override({"swag.rank": 2}), tmp_path / "out")


def test_the_winners_of_a_search_get_the_secrets_that_no_file_holds(tmp_path):
    (tmp_path / "private.py").write_text(
        "import torch\n"
        "def load(api_key):\n"
        "    assert len(api_key) == 14\n"
        "    x = torch.linspace(-1, 1, 150)[:, None]\n"
        "    rows = torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())\n"
        "    return {'train': rows}\n"
    )
    data = {
        "data.source": f"{tmp_path}/private.py:load",
        "data.params": {"api_key": "hunter2hunter2"},
    }
    assert not study(QUICK.override(data | WIDTHS), tmp_path / "out").empty
    assert not any(b"hunter2" in one for one in contents(tmp_path / "out").values())


def test_status_shows_the_whole_study_while_it_runs(tmp_path, command, monkeypatch):
    seen = []
    monkeypatch.setattr(
        pipeline, "report_files", lambda _: seen.append(command("status", ".")) or {}
    )
    study(QUICK.override({"study.seeds": 2}), tmp_path)
    assert "State: running (1 running, 1 waiting)" in seen[0][1]
    assert "State: running (1 finished, 1 running)\nRunning: seed-1" in seen[1][1]
    assert "State: finished (2 finished)" in command("status", ".")[1]


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"swag.branchout": ["fc", "nowhere"]}, r"at swag\.branchout nowhere: swag\.branchout"),
        ({"data.source": ["digits", "no.csv"]}, r"at data\.source no\.csv"),
        ({"swag.rnak": [1]}, r"study\.grid: swag\.rnak: unknown key"),
        ({"swag.rank": [1, -1]}, r"study\.grid: swag\.rank: should be"),
        ({"swag.rank": 3}, "should be a list"),
        ({"seed": [1, 2]}, r"study\.seeds gives"),
        ({"resources.workers": [1, 2]}, "share one set"),
        ({"swag": [{"rank": 1}], "swag.rank": [2]}, "sets it too"),
        ({"model.params.width": [8], "model.params": [{"depth": 1}]}, "sets it too"),
        ({"model": [{"params": {}}], "model.params.width": [8]}, "sets it too"),
        ({"tune.lr": [[0.1], [0.2]]}, "no search"),
        ({"swag": [3]}, "should be a section"),
        ({"swag.rank": [*range(400)], "train.epochs": [*range(400)]}, "at most"),
    ],
)
def test_a_bad_cell_is_refused_before_anything_is_written(tmp_path, grid, message):
    with pytest.raises(InputError, match=message):
        study(over(grid), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_other_settings_and_other_files_are_refused_and_left_alone(tmp_path):
    study(QUICK, tmp_path / "out")
    (tmp_path / "mine/figures").mkdir(parents=True)
    before = contents(tmp_path)
    for experiment, out, message in [
        (QUICK.override({"train.epochs": 2, "study.seeds": 2}), "out", "different experiment"),
        (QUICK.override({"tune.lr": [0.1]}), "out", "without a search"),
        (over({"swag.lr": [0.1]}).override({"tune.lr": [0.1]}), "new", "searches it"),
        (over({"model.params": [{"width": 8}]}).override(WIDTHS), "new", "searches it"),
        (over({"tune.rank": [[2]], "swag.rank": [3]}).override(WIDTHS), "new", "searches it"),
        (QUICK, "out/seed-0", "single run"),
        (QUICK, "mine", "figures"),
    ]:
        with pytest.raises(InputError, match=message):
            study(experiment, tmp_path / out)
    assert contents(tmp_path) == before
    (tmp_path / "out/study.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="format version 2"):
        StudyFolder(tmp_path / "out").record  # noqa: B018


def test_a_file_gives_paths_from_its_folder_and_sets_several_keys_at_once(tmp_path):
    (tmp_path / "s.toml").write_text(
        '[study.grid]\nswag.rank = [1]\ndata = [{source = "a/t.csv", target = "x"}, '
        '{source = "https://me:secret@host/b/t.csv", target = "y"}]'
    )
    experiment = Experiment.load(tmp_path / "s.toml")
    grid = Grid(experiment, False)
    assert grid.axes["data"] == ["source t.csv, target x", "source t.csv, target y"]
    assert grid.cells[0].experiment.data.source == str(tmp_path / "a/t.csv")
    assert not has_search(experiment) and not has_search(Experiment(**experiment.to_table()))
    assert "secret" not in str([run.described() for run in grid.runs])


@given(st.lists(st.text("aA_-./ 1é", min_size=1, max_size=3), min_size=1, max_size=4, unique=True))
def test_each_cell_has_a_folder_of_its_own_and_waits_only_for_earlier_runs(values):
    axes = {"train.params.a": values, "swag.rank": [1, 2], "swag.lr": [0.1, 0.2]}
    grid = Grid(over(axes), False)
    names = [run.name for run in grid.in_running_order()]
    assert len({name.lower() for name in names}) == 4 * len(values)
    assert not any("/" in name or name.startswith(".") for name in names)
    for at, run in enumerate(grid.in_running_order()):
        assert set(grid.siblings(run)) <= set(names[:at])


def test_a_study_of_each_format_is_reported_and_resumed(tmp_path, trained, command):
    shutil.unpack_archive(Path(__file__).parents[2] / "fixtures/study-1.tar.xz", tmp_path)
    before = pd.read_csv("study/study.csv")
    assert command("report", "study")[0] == 0
    pd.testing.assert_frame_equal(pd.read_csv("study/study.csv"), before)
    study("study.toml", "study")
    assert not trained


@pytest.mark.parametrize("path", STUDIES, ids=lambda path: path.stem)
def test_the_benchmarks_studies_have_several_runs(path):
    experiment = Experiment.load(path)
    assert len(Grid(experiment, has_search(experiment)).runs) >= 3
