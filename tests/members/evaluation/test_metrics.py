import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as reference

from members.errors import InputError
from members.evaluation import metrics
from members.likelihoods import Gaussian
from members.likelihoods.averaging import mean_of
from members.likelihoods.classification import from_logits


def averaged(draws):
    return mean_of(map(from_logits, draws))


@pytest.mark.parametrize("rows", [1, 7, 1000])
def test_uniform_predictions_score_ln_4_at_any_size(rows):
    score = metrics.nll(from_logits(torch.zeros(rows, 4)), torch.arange(rows) % 4)
    assert score.value == pytest.approx(math.log(4))


def test_confidence_one_belongs_to_the_last_bin():
    prediction = from_logits(torch.tensor([[0.94, 0.06], [1.0, 0.0]]).log())
    score = metrics.METRICS["classification"]["ece"](prediction, torch.tensor([0, 1]))
    assert score.value == pytest.approx(0.47)


def test_logits_between_0_and_1_are_still_logits_and_probabilities_are_averaged():
    draws = torch.tensor([[[0.9, 0.1]], [[0.4, 0.6]]])
    expected = (1 / (1 + math.exp(-0.8)) + 1 / (1 + math.exp(0.2))) / 2
    assert float(averaged(draws).mean[0, 0]) == pytest.approx(expected)


def test_a_confident_wrong_answer_from_every_draw_has_a_large_finite_nll():
    prediction = averaged(torch.tensor([[[2000.0, 0.0]]] * 3)).to(torch.float32)
    assert metrics.nll(prediction, torch.tensor([1])).value == pytest.approx(2000)
    assert prediction.total.tolist() == prediction.epistemic.tolist() == [0]


def test_disagreement_of_one_draw_is_not_applicable_in_valid_json():
    prediction, labels = from_logits(torch.randn(5, 3)), torch.zeros(5).long()
    scores = {
        name: metric(prediction, labels).value
        for name, metric in metrics.METRICS["classification"].items()
    }
    assert json.loads(json.dumps(scores, allow_nan=False))["epistemic_uncertainty"] is None
    assert prediction.epistemic is None


@given(st.integers(2, 5), st.integers(2, 40), st.integers(3, 6), st.integers(0, 999))
def test_scores_match_scikit_learn_and_scipy(count, rows, classes, seed):
    generator = np.random.default_rng(seed)
    draws = torch.tensor(generator.normal(0, 2, (count, rows, classes)))
    labels = generator.integers(classes, size=rows)
    prediction = averaged(draws)
    found = {
        name: f(prediction, torch.tensor(labels))
        for name, f in metrics.METRICS["classification"].items()
        # Those are tested with the bins, the risks and the rare classes.
        if name not in ("ece_log", "aurc", "roc_auc", "average_precision")
    }

    each = draws.softmax(-1).numpy()
    mean, names = each.mean(0), range(classes)
    total, aleatoric = stats.entropy(mean, axis=-1).mean(), stats.entropy(each, axis=-1).mean()
    right, confidence = mean.argmax(-1) == labels, mean.max(-1)
    gaps, _ = np.histogram(confidence, bins=15, range=(0, 1), weights=confidence - right)
    assert {name: score.value for name, score in found.items()} == pytest.approx(
        {
            "nll": reference.log_loss(labels, mean, labels=names),
            "accuracy": reference.accuracy_score(labels, mean.argmax(-1)),
            "ece": np.abs(gaps).sum() / rows,
            "brier": sum(reference.brier_score_loss(labels == k, mean[:, k]) for k in names),
            "total_uncertainty": total,
            "aleatoric_uncertainty": aleatoric,
            "epistemic_uncertainty": total - aleatoric,
        }
    )
    wilson = stats.binomtest(int(right.sum()), rows).proportion_ci(method="wilson")
    assert found["accuracy"][1:] == pytest.approx(tuple(wilson), abs=1e-9)
    losses = -np.log(mean[np.arange(rows), labels])
    low, high = stats.norm.interval(0.95, losses.mean(), stats.sem(losses))
    assert found["nll"][1:] == pytest.approx((max(low, 0), high))


@pytest.mark.parametrize("task", metrics.METRICS)
def test_every_metric_pairs_each_labelled_target_with_its_own_prediction(task):
    outputs, kept = torch.randn(2, 24, 2), torch.arange(24) % 5 > 0
    if task == "regression":
        prediction, targets = mean_of(map(Gaussian().predict, outputs)), torch.randn(24)
    else:
        prediction, targets = averaged(outputs), torch.randint(2, (24,))
    missing = torch.nan if task == "regression" else -100
    grid = torch.arange(24).view(2, 3, 4)
    for metric in metrics.METRICS[task].values():
        assert metric(prediction, targets[:, None]) == metric(prediction, targets)
        found = metric(prediction[grid], targets.where(kept, missing)[grid])
        assert found == metric(prediction[kept], targets[kept])
        assert metric(prediction[:0], targets[:0]).value is None
        with pytest.raises(InputError, match="must be shaped"):
            metric(prediction, targets[:1])
