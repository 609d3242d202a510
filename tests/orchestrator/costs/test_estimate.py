"""The counting is checked against real runs, on a clock that ticks once for each training step."""

import json
from types import SimpleNamespace

import pytest
import tomli_w
from torch import Tensor

from members.training.trainer import Trainer
from orchestrator import costs, study
from orchestrator.costs import estimate, timing, work
from orchestrator.costs.work import Step
from orchestrator.settings import Experiment
from tests.orchestrator.cases import EVERY_METHOD, LOCAL, birds, on_table, run_here, tune_here

FIXED = {"swag.lr": 0.001, "swag.scale": 0.5, "train.epochs": 3}
TRAINING = ("pilot", "training", "trials", "refits")


@pytest.fixture
def steps(monkeypatch):
    counter, descend = SimpleNamespace(count=0), Trainer._descend

    def counted(*arguments):
        counter.count += 1
        descend(*arguments)

    monkeypatch.setattr(Trainer, "_descend", counted)
    monkeypatch.setattr(work, "METRICS_SECONDS", 0)
    monkeypatch.setattr(costs, "TIMING_SECONDS", 10**9)
    return counter


def check_steps(steps, experiment, do, out, kind):
    found = estimate(experiment.override(LOCAL), clock=lambda: steps.count)
    steps.count = 0
    do(experiment.override(LOCAL), out)
    assert found.kind == kind
    assert sum(found.parts.get(name, 0) for name in TRAINING) == steps.count
    return found


def test_a_run_counts_its_pilot_its_second_rate_and_its_refits(tmp_path, steps):
    table = on_table(tmp_path, birds(200), target="kind", validation_fraction=0.3)
    changes = {"train": {"epochs": 12}, "swag.epochs": 2, "evaluate.calibration_rows": 70}
    found = check_steps(steps, table.override(changes), run_here, tmp_path / "run", "run")
    assert found.parts.keys() >= {"pilot", "refits"}
    assert "swag.lr" in json.loads((tmp_path / "run/run.json").read_text())["chosen"]


@pytest.mark.parametrize(
    "space", [pytest.param({}, marks=pytest.mark.slow), {"train.epochs": [2, 5]}]
)
def test_a_search_counts_each_pretraining_once(tmp_path, steps, space):
    tune = {"lr": [0.001, 0.01], "space": space, "early_stop": False}
    experiment = on_table(tmp_path, target="kind").override({"train.epochs": 3, "tune": tune})
    found = check_steps(steps, experiment, tune_here, out := tmp_path / "search", "search")
    weights = sum(one.stat().st_size for one in out.rglob("members/*/*.safetensors"))
    assert found.disk_bytes - work.SEARCH_REPORT_BYTES == pytest.approx(weights, 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("tune", [{}, {"lr": [0.001, 0.01], "early_stop": False}])
def test_a_study_counts_a_shared_phase_once(tmp_path, steps, tune):
    grid = {"seeds": 2, "grid": {"swag.epochs": [4, 6], "train.epochs": [2, 5]}}
    experiment = on_table(tmp_path, target="kind").override(FIXED | {"study": grid, "tune": tune})
    assert check_steps(steps, experiment, study, tmp_path / "study", "study").runs == 8


def test_workers_train_in_waves_and_a_study_fills_the_gaps(tmp_path, steps):
    experiment = on_table(tmp_path, target="kind").override(FIXED | {"ensemble.members": 3})

    def training(workers, seeds=1):
        given = experiment.override({"study.seeds": seeds})
        return estimate(given, None, workers, lambda: steps.count).parts["training"]

    member = training(1) / 3
    assert [training(2), training(50), training(2, seeds=10)] == [2 * member, member, 15 * member]
    assert Step("", [4, 1, 1, 1]).seconds(2) == 4 and Step("", [6], divide=True).seconds(4) == 1.5


def test_a_prediction_is_scaled_by_its_rows_draws_and_refresh(tmp_path, monkeypatch):
    """The clock ticks once for each row that passes through the network's last layer."""
    passed, build = SimpleNamespace(rows=0), timing.Plan.predicting_network

    def count(_, inputs):
        passed.rows += len(inputs[0]) if isinstance(inputs[0], Tensor) else 0  # Tracing has none.

    def counting(*arguments):
        (model := build(*arguments)).fc.register_forward_pre_hook(count)
        return model

    monkeypatch.setattr(timing.Plan, "predicting_network", counting)
    monkeypatch.setattr(timing.Stopwatch, "_time_steps", lambda *_: timing.StepCost(0, 0.002))
    changes = {"ensemble.methods": ["deep_ensemble", "multiswag"], "evaluate.samples": 12}
    changes |= {"evaluate.branchouts": [], "evaluate.surface_points": 0, "evaluate.batch_size": 8}
    experiment = EVERY_METHOD.override(FIXED | changes | LOCAL | {"ensemble.members": 1})
    found = estimate(experiment, clock=lambda: passed.rows)
    passed.rows = 0
    run_here(experiment, tmp_path)
    assert found.parts["evaluation"] == pytest.approx(passed.rows, 0.1)


@pytest.mark.slow
def test_every_method_can_be_timed():
    assert estimate(EVERY_METHOD.override(LOCAL)).parts.keys() >= {"evaluation", "surfaces"}


def test_the_command_says_what_it_estimated_and_writes_nothing(tmp_path, command, monkeypatch):
    monkeypatch.setattr(timing, "STEP_SECONDS", 0)
    experiment = on_table(tmp_path, target="kind").override(FIXED | LOCAL | {"study.seeds": 3})
    (file := tmp_path / "birds.toml").write_text(
        tomli_w.dumps(experiment.model_dump(exclude_unset=True))
    )
    status, said, error = command("estimate", file)
    assert error == ""
    assert status == 0 and said.startswith("A study of 3 run(s), with 1 worker(s) on cpu\nTime: ")
    found = json.loads(command("estimate", file, "--as", "run", "--json")[1])
    assert found["kind"] == "run" and found["worker_memory_bytes"] > 10**8
    assert 0 < found["disk_bytes"] < found["peak_disk_bytes"] and found["seconds"] > 0
    assert {one.name for one in tmp_path.iterdir()} == {"birds.csv", "birds.toml"}
    assert "the local engine has one" in command("estimate", file, "--workers", 4)[2]
    with pytest.raises(ValueError, match=r"train\.function: only multiswag's own training"):
        estimate(Experiment(train={"function": "own.py:train"}))
