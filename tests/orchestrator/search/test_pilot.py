"""The pilot that chooses a table's epochs and weight decay."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from members import gaussian_loss
from members.data.batches import Vectors
from members.errors import InputError
from members.likelihoods import Gaussian, GaussianMixture
from members.training import table_pilot
from members.training.table_pilot import Pilot, run_pilot
from orchestrator import Experiment, pipeline
from orchestrator.store.searches import SearchFolder
from tests.orchestrator.cases import LOCAL, on_table, tune_here


def by_default(root, table=None, **settings):
    return Experiment(data=on_table(root, table).data).override(LOCAL | settings)


def piloted(experiment, out):
    with pipeline.opened(experiment, out) as steps:
        return steps.plan.experiment


@pytest.fixture
def pilots(monkeypatch):
    """The rows of each pilot. The first chooses a precision of 8 and 100 steps; others differ."""
    seen = []

    def pilot(build, rows, *_):
        seen.append(rows)
        return Pilot(8, 100) if len(seen) == 1 else Pilot(2, 70)

    monkeypatch.setattr(table_pilot, "run_pilot", pilot)
    return seen


@pytest.mark.slow_cases
@pytest.mark.parametrize("name", ["mlp", "tabular"])
def test_noise_trains_more_briefly_or_under_a_stronger_prior_than_a_precise_table(tmp_path, name):
    x, found = np.random.default_rng(0).normal(size=(300, 4)), []
    for at, y in enumerate((x[:, 3], x[:, 0] + x[:, 1] / 2)):
        table = pd.DataFrame(x[:, :3]).add_prefix("x").assign(y=y)
        experiment = by_default(tmp_path, table, **{"model.name": name})
        found.append(piloted(experiment, tmp_path / str(at)).train)
    noisy, precise = found
    assert noisy.epochs / noisy.weight_decay < precise.epochs / precise.weight_decay / 5


def test_it_runs_on_one_thread_and_a_candidate_that_diverges_loses():
    def loss(outputs, targets):
        seen.add(torch.get_num_threads())
        return gaussian_loss(outputs, targets)

    seen, rows = set(), Vectors(torch.randn(16, 2), torch.randn(16), 4)
    torch.set_num_threads(2)
    try:
        found = run_pilot(
            lambda: torch.nn.Linear(2, 2), rows, Gaussian(), loss, 0.01, 0, [np.inf, 3], 6
        )
        assert (found.precision, seen, torch.get_num_threads()) == (3, {1}, 2)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(("noise", "scorings"), [(0.3, 3), (0.02, 5)])
def test_a_pause_in_the_gains_ends_it_unless_the_errors_are_tiny(monkeypatch, noise, scorings):
    def build():
        """The true distribution of the targets."""
        layer = torch.nn.Linear(1, 2)
        layer.weight.data = torch.tensor([[1.0], [0.0]])
        layer.bias.data = torch.tensor([0, np.log(np.expm1(noise))]).float()
        return layer

    seen, inputs = [], torch.randn(200, 1)
    monkeypatch.setattr(table_pilot, "STOPS", (2, 4, 6, 8, 10))
    monkeypatch.setattr(table_pilot, "_longest_of_the_best", lambda *a: seen.append(a) or (0, 0))
    rows = Vectors(inputs, 1000 * (inputs[:, 0] + noise * torch.randn(200)), 32)
    run_pilot(build, rows, likelihood := Gaussian(0, 1000), likelihood.loss, 0, 0, [1])
    assert len(seen) == scorings and (seen[-1][1] > 0) == (scorings == 5)


def test_spikes_on_whole_numbers_do_not_make_a_table_precise():
    targets = torch.tensor([0.0, 1.0]).repeat(50).double()
    spikes = GaussianMixture(components=2).predict(torch.tensor([[0.0, 1, -9, -9, 0, 0]] * 100))
    assert spikes.log_prob(targets).min() > 5
    assert not table_pilot._is_precise(spikes, targets, torch.ones(100))


@pytest.mark.parametrize(("weight", "expected"), [(1e-4, True), (1.0, False)])
def test_a_table_is_precise_by_its_rows_weights_and_its_targets_that_vary(weight, expected):
    means = torch.stack([torch.linspace(-1, 1, 100), torch.zeros(100)], dim=1).double()
    prediction = Gaussian().predict(torch.stack([means, means * 0], dim=-1))
    targets, weights = means.clone(), torch.ones(101)
    targets[0, 1], targets[1:, 1] = 3, torch.nan
    targets[50:, 0] += 1
    weights[51:] = weight
    assert table_pilot._is_precise(prediction, targets, weights) == expected


@pytest.mark.parametrize(("tie", "chosen"), [(0.0, (0, 1)), (table_pilot.JITTER, (1, 0))])
def test_the_jitter_of_a_precise_tables_scores_decides_nothing(tie, chosen):
    by_stop_and_prior = torch.tensor([[3.09, 3.19], [3.08, 2.97]])
    scores = by_stop_and_prior[..., None] + torch.randn(100)
    assert table_pilot._longest_of_the_best(scores, tie) == chosen


def test_planning_trains_nothing_and_a_resumed_run_keeps_its_pilots_values(tmp_path, pilots):
    experiment = by_default(tmp_path)
    pipeline.prepare(experiment)
    assert not pilots
    first, again = (piloted(experiment, tmp_path / "run") for _ in range(2))
    # 65 rows make 2 batches. Pretraining takes 60% of the steps, and SWAG half as many.
    assert (first.train.epochs, first.swag.epochs, first.train.weight_decay) == (30, 15, 0.123)
    assert (again, len(pilots)) == (first, 1)
    assert (
        "Chose train.epochs = 30, train.weight_decay = 0.123"
        in (tmp_path / "run/run.log").read_text()
    )


def test_a_bad_setting_is_refused_before_the_pilot(tmp_path, pilots):
    with pytest.raises(InputError, match=r"swag\.branchout"):
        piloted(by_default(tmp_path, **{"swag.branchout": "nowhere"}), tmp_path / "run")
    assert not pilots and not (tmp_path / "run").exists()


def test_a_batch_size_that_means_all_rows_gives_the_pilot_all_rows(tmp_path, pilots):
    piloted(by_default(tmp_path, **{"train.batch_size": 10**9}), tmp_path / "run")
    assert pilots[0].batch_size == 65


def test_a_search_has_one_pilot_and_keeps_its_steps_at_another_batch_size(tmp_path, pilots):
    settings = {"tune.space": {"train.batch_size": [32, 64]}, "ensemble.methods": ["multiswag"]}
    experiment = by_default(tmp_path, **settings, **{"evaluate.samples": 2})
    for _ in range(2):
        tune_here(experiment, tmp_path / "search")
    trained = [one.experiment.train for one in SearchFolder(tmp_path / "search").inner_folders()]
    found = {(one.batch_size, one.epochs, one.weight_decay) for one in trained}
    assert (found, len(pilots)) == ({(32, 30, 0.123), (64, 60, 0.123)}, 1)


def test_an_interrupted_pilot_is_logged_and_its_settings_may_then_be_given(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(table_pilot, "run_pilot", interrupt)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            piloted(by_default(tmp_path), tmp_path / "run")
    assert (tmp_path / "run/run.log").read_text().count("Interrupted") == 2
    given = by_default(tmp_path, train={"epochs": 6, "weight_decay": 0.1})
    assert piloted(given, tmp_path / "run").swag.epochs == 3


@pytest.mark.parametrize("number", [8, 9])
@pytest.mark.parametrize(
    "space", [{"swag.epochs": [2]}, {"train.lr": [0.02]}], ids=["own", "inner"]
)
def test_a_resumed_search_keeps_its_pilot_and_its_defaults(
    tmp_path, pilots, monkeypatch, number, space
):
    settings = {"tune.space": space, "ensemble.methods": ["multiswag"], "evaluate.samples": 2}
    monkeypatch.setattr("orchestrator.search.pilot.PILOT_FACTOR", 0.04)
    expected = tune_here(experiment := by_default(tmp_path, **settings), tmp_path / "search")
    if number == 9:
        monkeypatch.setattr("orchestrator.planning.table_defaults.TABULAR_LR", 0.5)
    for path in tmp_path.rglob("run.json") if number == 8 else ():
        record = json.loads(path.read_bytes())
        kept = {key: record[key] for key in record.keys() - {"defaults", "piloted"}}
        path.write_text(json.dumps(kept | {"format": 8}))
    pd.testing.assert_frame_equal(tune_here(experiment, tmp_path / "search"), expected)
    assert len(pilots) == 1
