import shutil
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from members.evaluation.calibration.cross_fitting import RowScores
from members.likelihoods.scores import PLAIN
from members.posteriors.stored import StoredPosterior
from multiswag import SWAG, Mixture, MultiswagError, Posterior, Predictor, export
from orchestrator import pipeline
from orchestrator.analysis.predictions import StoredPredictions
from orchestrator.search import choice as choosing
from orchestrator.search.choice import cautiously_selected
from orchestrator.search.choice_space import ChoiceSpace, unset_keys
from orchestrator.search.selection import select
from orchestrator.store.phases import PhaseFiles
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import LOCAL, contents, on_table, run_here

KEYS = ["swag.lr", "swag.scale", "swag.window"]


def overfitting(root):
    """The usual swag.lr memorises this table, so the lower one wins by more than any rounding."""
    generator = np.random.default_rng(0)
    x = generator.uniform(-1, 1, (200, 20))
    table = pd.DataFrame(x).add_prefix("x").assign(y=x[:, 0] + generator.normal(0, 0.3, 200))
    train = {"epochs": 8, "lr": 0.03, "weight_decay": 0}
    settings = {"train": train, "swag": {"epochs": 10, "rank": 10}}
    settings["ensemble.methods"] = ["deep_ensemble", "multiswa", "multiswag"]
    return on_table(root, table, validation_fraction=0.2).override(settings | LOCAL)


@pytest.fixture(scope="module")
def chosen(tmp_path_factory):
    root = tmp_path_factory.mktemp("chosen")
    experiment = overfitting(root)
    return experiment, RunFolder(root / "run"), run_here(experiment, root / "run")


def test_a_run_is_the_one_with_its_chosen_values_given(chosen, tmp_path):
    experiment, folder, results = chosen
    values = folder.record["chosen"]
    assert list(values) == KEYS and values["swag.lr"] == 0.0015
    assert (
        f"Chose swag.lr = 0.0015, swag.scale = {values['swag.scale']:g}" in folder.log.read_text()
    )
    explicit = run_here(experiment.override(values), tmp_path)
    assert "chosen" not in RunFolder(tmp_path).record
    assert contents(tmp_path / "members", "[aps]*") == contents(folder.path / "members", "[aps]*")
    found, expected = (
        one.query("metric in ('nll', 'rmse')")["value"] for one in (results, explicit)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_the_candidates_scores_are_those_of_the_mixture(chosen):
    experiment, folder, _ = chosen
    plan, data = pipeline.prepare(experiment, folder)
    inputs, targets = next(iter(data.batches("validation", 1000)))
    tried = pd.DataFrame(folder.read_choice().tried)
    assert set(tried["lr"]) == {0.015, 0.0015} and set(tried["scale"]) == {0, 0.125, 0.5, 1, 3}
    means = [Posterior.load(folder.phase_path(member, "swag")).at_mean() for member in range(2)]
    expected = Mixture(means).predict(plan.new_network(), inputs, task="regression")
    found = tried.query("lr == 0.0015 and scale == 0 and window.isna()")["nll"].item()
    centre, spread = data.likelihood.centre, data.likelihood.spread
    nll = np.log(spread) - float(expected.log_prob((targets - centre) / spread).mean())
    assert found == pytest.approx(nll, abs=1e-5)


def test_test_rows_do_not_change_the_choice(chosen, tmp_path, monkeypatch):
    experiment, folder, _ = chosen
    load = pipeline.with_extras

    def spoiled(*arguments):
        data = load(*arguments)
        features, targets = data.splits["test"]
        return replace(data, splits=data.splits | {"test": (features * np.nan, -targets)})

    monkeypatch.setattr(pipeline, "with_extras", spoiled)
    with pipeline.opened(experiment.override({"reuse": [folder.path]}), tmp_path) as session:
        session.train()
    assert session.folder.read_choice().tried == folder.read_choice().tried


@pytest.mark.slow_cases
@pytest.mark.parametrize("stage", [(choosing, "select"), (PhaseFiles, "keep_variant")])
def test_an_interrupted_choice_goes_on(stage, chosen, tmp_path, monkeypatch):
    experiment, folder, results = chosen
    experiment = experiment.override({"reuse": [folder.path]})

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*stage, interrupt)
        run_here(experiment, tmp_path)
    pd.testing.assert_frame_equal(run_here(RunFolder(tmp_path).experiment, tmp_path), results)
    assert contents(tmp_path / "members") == contents(folder.path / "members")


def test_every_rate_is_reused_from_a_run_that_has_not_chosen_yet(chosen, tmp_path, monkeypatch):
    experiment, folder, _ = chosen
    monkeypatch.setattr(pipeline, "choose", lambda *_: sys.exit())
    for source, out in ((folder.path, tmp_path / "first"), (tmp_path / "first", tmp_path / "next")):
        with pytest.raises(SystemExit):
            run_here(experiment.override({"reuse": [source]}), out)
    assert "1 reuses pretrain, anneal, swag-0.015, swag-0.0015" in (out / "run.log").read_text()


def test_the_choice_holds_for_more_members_and_yields_to_the_user(chosen, tmp_path):
    experiment, folder, _ = chosen
    out = shutil.copytree(folder.path, tmp_path / "run")
    run_here(experiment.override({"ensemble.members": 3, "swag.scale": 7.0}), out)
    swag = RunFolder(out).experiment.swag
    assert (swag.lr, swag.scale) == (0.0015, 7.0)
    assert set(pd.read_csv(out / "members/002/swag.csv")["lr"]) == {0.0015}
    with pytest.raises(MultiswagError, match=r"swag\.lr is 0\.0015 there and 0\.015 here"):
        run_here(experiment.override({"swag.lr": 0.015}), out)


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        ({}, KEYS),
        ({"swag.lr": 0.01}, KEYS[1:]),
        ({"swag.scale": 1.0}, ["swag.lr", "swag.window"]),
        ({"swag.lr": 0.01, "swag.scale": 1.0}, []),
        ({"swag.branchout": "fc"}, KEYS[:2]),
        ({"ensemble.methods": ["multiswa"]}, ["swag.lr", "swag.window"]),
        ({"ensemble.methods": ["deep_ensemble"]}, []),
        ({"data.validation_fraction": 0.1}, []),
        # A second SWAG phase would add over half.
        ({"train.epochs": 1, "ensemble.methods": ["multiswag"], "swag.epochs": 50}, KEYS[1:]),
    ],
)
def test_only_unset_values_are_chosen_within_the_budget(settings, keys, tmp_path):
    experiment = overfitting(tmp_path).override({"train.epochs": 20, "swag.epochs": 5} | settings)
    assert unset_keys(experiment, *pipeline.prepare(experiment)) == keys


def test_choosing_adds_under_half_to_the_rows_that_pass_through_the_network(
    chosen, tmp_path, monkeypatch
):
    experiment, rows, forward = chosen[0], [], torch.nn.Linear.forward

    def counted(layer, inputs):
        if layer.out_features == 2 and isinstance(inputs, torch.Tensor):
            rows.append(len(inputs) * (3 if torch.is_grad_enabled() else 1))
        return forward(layer, inputs)

    monkeypatch.setattr(torch.nn.Linear, "forward", counted)
    monkeypatch.setattr("orchestrator.planning.building.REPLAYED_WORK", 0)  # Replays call no layer.
    run_here(experiment.override({"swag.lr": 0.015, "swag.scale": 0.5}), tmp_path / "given")
    usual = sum(rows)
    run_here(experiment, tmp_path / "chosen")
    assert 1.1 * usual < sum(rows) - usual < 1.5 * usual


def test_at_scale_zero_there_is_one_draw_and_the_user_is_told(chosen, tmp_path, monkeypatch):
    monkeypatch.setattr(ChoiceSpace, "second_round", lambda *_: [])
    monkeypatch.setattr(choosing, "select", lambda tried, losses: select(tried[-1:], losses))
    results = run_here(chosen[0].override({"reuse": [chosen[1].path]}), tmp_path / "run")
    assert "MultiSWAG is MultiSWA" in (tmp_path / "run/run.log").read_text()
    nll = results.query("members == 2 and metric == 'nll'").set_index("method")
    assert nll.loc["multiswag"].equals(nll.loc["multiswa"])
    bundle = Predictor.load(export(tmp_path / "run", tmp_path / "model")).bundle
    assert [len(member) for member in bundle.members] == [2, 2]


def test_the_run_and_its_export_set_the_threshold_on_cross_fitted_scores(chosen, tmp_path):
    experiment, folder, _ = chosen
    folder = RunFolder(shutil.copytree(folder.path, tmp_path / "run"))
    plan, data = pipeline.prepare(experiment, folder)
    before = StoredPredictions(plan, data, folder, [0, 1]).calibrating("multiswag").scores
    choice, ones = folder.read_choice(), torch.ones(32, dtype=torch.float64)
    folder.write_choice(
        folder.record["chosen"],
        choice._replace(of_draws=choice.of_draws.plus(RowScores(ones, ones))),
    )
    threshold = Predictor.load(export(folder.path, tmp_path / "model")).calibration.threshold
    assert threshold == pytest.approx(float(before.conformal.max()) + 1, abs=1e-4)
    scores = run_here(experiment, folder.path).query("method == 'multiswag' and members == 2")
    scores = scores.set_index("metric")["value"]
    assert scores["conformal_width"] == pytest.approx(2 * threshold * scores["total_std"], rel=1e-4)


def test_cross_fitting_removes_the_luck_of_the_best_of_many():
    """All candidates are equally good, with an expected NLL of 0."""
    lucky, corrected = [], []
    for _ in range(40):
        noise = torch.randn(20, 50, dtype=torch.float64)
        tried, sizes = [({}, RowScores(one, one)) for one in noise], torch.ones(50, dtype=int)
        selection = cautiously_selected(tried, sizes, PLAIN)
        lucky.append(selection.winner[1].nll.mean())
        corrected.append(lucky[-1] + selection.optimism(lambda one: one[1], sizes).nll.mean())
    assert np.mean(lucky) < -0.2 and abs(np.mean(corrected)) < 0.07


def test_a_gain_within_noise_keeps_the_default():
    noise = torch.tensor([1.0, -1.0] * 50)  # Its standard error is 0.1.
    for gain, expected in ((0.04, 0), (0.06, 1)):
        tried = list(enumerate([RowScores(0 * noise, noise), RowScores(noise - gain, noise)]))
        assert cautiously_selected(tried, torch.ones(100, dtype=int), PLAIN).winner[0] == expected


@given(st.integers(2, 6), st.integers(0, 4))
def test_a_window_is_the_posterior_of_the_last_snapshots_alone(window, earlier):
    model = torch.nn.Linear(3, 2)
    whole, last = SWAG(model, rank=6), SWAG(model, rank=6)
    for snapshot in range(earlier + window):
        model.reset_parameters()
        whole.collect()
        if snapshot >= earlier:
            last.collect()
    found, expected = StoredPosterior(whole.posterior()).windowed(window).load(), last.posterior()
    for group in ("mean", "variance", "deviations"):
        torch.testing.assert_close(getattr(found, group), getattr(expected, group))


def test_a_window_that_was_not_kept_is_refused(tmp_path):
    for settings in ({"swag.window": 11}, {"swag.window": 2, "swag.branchout": "fc"}):
        with pytest.raises(
            MultiswagError, match=r"swag\.window: is \d+, and can be (10|0) at most"
        ):
            pipeline.prepare(overfitting(tmp_path).override(settings))
