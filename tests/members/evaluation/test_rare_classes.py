"""ROC AUC, average precision and class-conditional conformal sets."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score

from members import Calibration
from members.evaluation.calibration import conformal
from members.evaluation.metrics import METRICS
from members.likelihoods.classification import from_logits
from members.likelihoods.scores import WeightsAndGroups
from members.seeds import seeded_generator

REFERENCES = {"roc_auc": roc_auc_score, "average_precision": average_precision_score}


def calibrated(rows, seed, bias=(0.0, -3.0)):
    """A prediction whose labels are drawn from it. The last class is rare."""
    generator = seeded_generator(seed)
    prediction = from_logits(torch.randn(rows, len(bias), generator=generator) + torch.tensor(bias))
    return prediction, prediction.mean.multinomial(1, generator=generator)[:, 0]


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.sampled_from([(0.0, -2.0), (-2.0, 0.0), (0.0, 1.0, -1.0)]))
def test_they_are_scikit_learns_with_ties_and_weights(seed, bias):
    prediction, labels = calibrated(150, seed, bias)
    prediction = from_logits(prediction.log_mean.round())
    weights = torch.rand(150, generator=seeded_generator(seed, "w")).double() + 0.1
    scored = [int(np.argmin(bias))] if len(bias) == 2 else range(3)
    for name, reference in REFERENCES.items():
        found = METRICS["classification"][name](
            prediction, labels, sample=WeightsAndGroups(weights)
        )
        logs = prediction.log_mean
        each = [reference(labels == at, logs[:, at], sample_weight=weights) for at in scored]
        assert found.value == pytest.approx(np.mean(each))


def test_one_class_cannot_be_ranked():
    prediction, labels = calibrated(20, 0)
    assert METRICS["classification"]["roc_auc"](prediction, 0 * labels).value is None


def test_the_interval_of_roc_auc_is_as_wide_as_its_spread():
    scores = [METRICS["classification"]["roc_auc"](*calibrated(600, seed)) for seed in range(200)]
    values, lows, highs = np.array(scores).T
    assert np.mean(highs - lows) == pytest.approx(2 * 1.96 * values.std(), rel=0.12)


def test_only_class_conditional_sets_cover_a_rare_class():
    held, (prediction, labels) = calibrated(8000, 0), calibrated(20_000, 1)
    covered = {}
    for by_class in (False, True):
        within = Calibration.fit(*held, 0.9, class_conditional=by_class).conformal_set(prediction)
        covered[by_class] = [float(within[labels == at, at].double().mean()) for at in (0, 1)]
    assert covered[False][1] < 0.5
    assert covered[True][0] > 0.89 and covered[True][1] == pytest.approx(0.9, abs=0.03)


def test_a_class_with_too_few_rows_is_in_every_set_and_sets_are_written_as_they_are():
    prediction, labels = calibrated(300, 0, (0.0, 0.0, -4.0))
    assert 0 < (labels == 2).sum() < 19
    calibration = Calibration.fit(prediction, labels, class_conditional=True)
    within = calibration.conformal_set(prediction)
    assert within[:, 2].all() and not within[:, 0].all()
    written = map(json.loads, prediction.columns("abc", calibration)["conformal_set"])
    assert [[name in one for name in "abc"] for one in written] == within.tolist()


def test_several_classes_with_too_few_rows_share_a_threshold():
    labels = torch.tensor([0] * 39 + [1] * 10 + [2] * 9)
    scores = torch.cat([torch.arange(39.0), 100 + torch.arange(19.0)])
    assert conformal.by_class(scores, labels, 3, 0.95, pool_rare=True) == [37, 118, 118]
    assert conformal.by_class(scores[:-1], labels[:-1], 3, 0.95, pool_rare=True) == [37, 116, 116]
