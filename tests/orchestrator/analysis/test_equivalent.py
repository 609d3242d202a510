"""The deep-ensemble equivalent, and the share of confident mistakes."""

import numpy as np
import pandas as pd
import pytest
import torch

from members import RegressionPrediction
from members.likelihoods.classification import from_logits
from orchestrator import Experiment, pipeline
from orchestrator.analysis import sources
from orchestrator.analysis.curves import members_to_match
from orchestrator.analysis.scores import confidently_wrong
from orchestrator.store.runs import RunFolder
from tests.orchestrator.analysis.cases import NO_CHOICE, on_table
from tests.orchestrator.cases import birds, run_here


@pytest.mark.parametrize("members", [1, 1.3, 2, 3.7, 14.2, 25])
def test_it_inverts_the_nll_of_an_average_of_noisy_members(members):
    """Each member's mean is off by noise of variance 3, so m of them add 3 / 2m to the NLL."""
    curve = {size: 1.4 + 3 / (2 * size) for size in (1, 2, 3, 4, 10, 25)}
    assert members_to_match(curve, 1.4 + 3 / (2 * members)).value == pytest.approx(members)


def test_nothing_is_extrapolated_and_the_first_match_counts():
    curve = {1: 1.0, 2: 0.6, 3: 0.7, 4: 0.5}
    assert members_to_match(curve, 0.49) == (None, 4, None)
    assert members_to_match(curve, 1.5).value == 1
    assert members_to_match(curve, 0.6).value == pytest.approx(2)


def test_a_run_has_it_whether_or_not_it_lists_the_tempered_ensemble(reference, finished):
    def equivalents(results):
        rows = results.query("metric == 'deep_ensemble_equivalent' and method == 'multiswag'")
        return rows.reset_index(drop=True)

    without = equivalents(pd.read_csv(reference / "results.csv"))
    assert len(without) == 2 * 5
    assert (without["value"].between(1, 2) != (without["low"] == 2)).all()
    listed = {"ensemble.methods": ["deep_ensemble_temp", "multiswag"]}
    results = run_here(RunFolder(finished).experiment.override(listed), finished)
    pd.testing.assert_frame_equal(equivalents(results), without)
    assert "Deep-ensemble equivalent" in (finished / "report.html").read_text()
    results = run_here(
        RunFolder(finished).experiment.override(["ensemble.methods=['multiswag']"]), finished
    )
    assert equivalents(results).empty


def test_a_confident_mistake_is_wrong_and_sure():
    chances = torch.tensor([[0.95, 0.05], [0.95, 0.05], [0.85, 0.15], [0.01, 0.99]])
    prediction = from_logits(chances.log())
    assert confidently_wrong(prediction, torch.tensor([0, 1, 1, 1])) == 0.25
    assert confidently_wrong(prediction, None) == 0.75
    zeros = torch.zeros(4, 1).double()
    standard = RegressionPrediction(zeros, zeros + 1, torch.ones(1).double())
    assert confidently_wrong(standard, torch.tensor([-2, -1.9, 1.9, 2])) == 0.5


def test_the_single_network_is_the_mean_over_members(reference):
    analysis = RunFolder(reference).read_analysis()
    curves = pd.DataFrame(analysis["by_size"])
    alone = curves.query("method == 'deep_ensemble' and members == 1 and shift == 'none'")
    assert analysis["single"]["scores"]["nll"] == pytest.approx(alone["nll"].item(), rel=1e-5)


def test_the_demos_unknown_inputs_are_photographs_and_do_not_stop_it_on_a_table(tmp_path):
    tiles = pipeline.prepare(Experiment.load("demo"))[1].splits["ood"].pixels
    assert tiles.shape == (320, 8, 8, 1) and len(np.unique(tiles, axis=0)) == 320
    birds().to_csv(tmp_path / "birds.csv", index=False)
    table = {
        "data.source": tmp_path / "birds.csv",
        "model.name": "tabular",
        "train.weight_decay": 0.01,
    }
    data = pipeline.prepare(Experiment.load("demo", table))[1]
    assert "ood" not in data.sizes and "evaluate.ood is skipped" in data.notes[-1]


def test_many_members_are_scored_as_if_each_size_stood_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "report_files", lambda folder: {})
    experiment = on_table(tmp_path, target="grams").override(
        NO_CHOICE
        | {"ensemble.members": 5, "train.epochs": 2, "swag.epochs": 2, "train.weight_decay": 0.01}
        | {"evaluate.calibration_rows": 0, "evaluate.surface_points": 0, "evaluate.samples": 2}
    )
    whole = run_here(experiment, tmp_path / "run")
    monkeypatch.setattr(sources, "MOST_RESCORED", 2)
    monkeypatch.setattr(sources, "MOST_VALUES_KEPT", 500)
    summed = run_here(experiment.override({"evaluate.examples": True}), tmp_path / "run")
    pd.testing.assert_frame_equal(summed, whole, rtol=2e-3)
    differs = ~np.isclose(summed["value"], whole["value"], rtol=1e-7, equal_nan=True)
    assert set(whole[differs]["members"]) == {3, 4}
    assert set(whole[differs]["metric"]) == {"crps", "width"}
