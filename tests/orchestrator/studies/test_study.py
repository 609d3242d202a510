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
from orchestrator.search import pilot
from orchestrator.store.studies import StudyFolder
from orchestrator.studies.cells import Grid, has_search
from tests.orchestrator.cases import LOCAL, birds, contents, run_here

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


@pytest.fixture(autouse=True)
def _no_pages_of_runs(monkeypatch):
    monkeypatch.setattr(pipeline, "report_files", lambda folder: {})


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
