"""Several targets, and labels: their losses, predictions and conformal regions."""

import json
import math
from dataclasses import asdict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from members import Calibration, Mixture
from members.likelihoods import (
    Gaussian,
    GaussianMixture,
    Likelihood,
    MultiLabel,
    SeveralTargets,
    likelihood_of,
)
from members.likelihoods.averaging import concatenate, mean_of
from members.seeds import seeded_generator
from tests.members.cases import wander
from tests.members.likelihoods.test_interface import members_of

PLAIN = SeveralTargets(["a", "b"], [Gaussian(1.0, 2.0), Gaussian(-5e4, 1e4)])
MIXED = SeveralTargets(
    ["a", "b"], [GaussianMixture(1.0, 2.0, 3, True), GaussianMixture(-5e4, 1e4, 3, False)]
)
LABELS = MultiLabel(["a", "b"])
each_kind = pytest.mark.parametrize("likelihood", [PLAIN, MIXED, LABELS])


def drawn(likelihood, rows=40, seed=0):
    """Random outputs and targets, of which a third are missing."""
    generator = seeded_generator(seed)
    outputs = torch.randn(rows, likelihood.outputs, generator=generator).double()
    noise, chance = torch.randn(2, rows, 2, generator=generator).double()
    targets = (noise > 0).long()
    if likelihood is not LABELS:
        targets = torch.stack([noise[:, 0].relu(), 9e4 * noise[:, 1]], dim=1)
    return outputs, targets.masked_fill(chance > 0.43, likelihood.predictive.missing)


@each_kind
def test_it_implements_the_interface_and_is_rebuilt_from_json(likelihood):
    assert members_of(Likelihood) <= set(dir(likelihood))
    assert likelihood_of(json.loads(json.dumps(likelihood.describe()))) == likelihood


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.sampled_from([PLAIN, MIXED]), st.integers(0, 999))
def test_each_target_is_as_it_would_be_alone_in_loss_prediction_and_scoring(likelihood, seed):
    outputs, targets = drawn(likelihood, seed=seed)
    labelled, whole, losses = likelihood.labelled(targets), likelihood.predict(outputs), []
    flat = likelihood.predict_labelled([(outputs, labelled)]), likelihood.labelled_targets(targets)
    for at, (part, own) in enumerate(zip(likelihood.parts, outputs.chunk(2, 1), strict=True)):
        rows, alone = labelled[:, at], part.predict(own)
        losses.append(part.loss(own, targets[:, at]) * rows.double().mean())
        torch.testing.assert_close(whole.lower[:, at], alone.lower)
        cells = labelled.nonzero()[:, 1] == at
        back, truth = likelihood.in_own_units(at, flat[0][cells], flat[1][cells])
        torch.testing.assert_close(back.lower, alone.lower[rows])
        torch.testing.assert_close(back.log_prob(truth), alone.log_prob(targets[:, at])[rows])
    torch.testing.assert_close(likelihood.loss(outputs, targets), sum(losses))


def test_a_target_at_its_floor_is_inside_an_interval_that_is_cut_off_there():
    outputs, targets = torch.zeros(1, MIXED.outputs), torch.zeros(1, 2).double()
    outputs[0, :3] = -9
    flat = MIXED.predict_labelled([(outputs, MIXED.labelled(targets))])
    assert flat.lower[0] == MIXED.labelled_targets(targets)[0]
    assert MIXED.predict(outputs).lower[0, 0] == 0 > MIXED.predict(outputs).lower[0, 1]


def test_labels_have_the_bernoulli_likelihood():
    outputs, targets = drawn(LABELS)
    known = targets >= 0
    each = functional.binary_cross_entropy_with_logits(outputs, targets.double(), reduction="none")
    torch.testing.assert_close(LABELS.loss(outputs, targets), each[known].sum() / len(targets))
    torch.testing.assert_close(LABELS.predict(outputs).log_prob(targets)[known], -each[known])
    average = mean_of([LABELS.predict(outputs), LABELS.predict(2 * outputs)])
    torch.testing.assert_close(average.mean, (outputs.sigmoid() + (2 * outputs).sigmoid()) / 2)
    torch.testing.assert_close(average.tempered(2).mean, (average.mean.logit() / 2).sigmoid())
    model = nn.Sequential(nn.Linear(4, 3))
    found = Mixture([wander(model)]).predict(model, torch.randn(5, 4), 3, task="multilabel")
    assert found.mean.shape == found.epistemic.shape == (5, 3)


@each_kind
def test_draws_pooled_at_once_give_the_same_columns(likelihood):
    draws = [likelihood.predict(drawn(likelihood, 6, seed)[0]) for seed in range(3)]
    quick = concatenate(draws).pooled(torch.full([3], 1 / 3, dtype=torch.float64))
    found, expected = (one.columns(["a", "b"], None) for one in (quick, mean_of(draws)))
    assert found.pop("labels", None) == expected.pop("labels", None)
    torch.testing.assert_close(found, expected)


@each_kind
def test_each_target_gets_a_conformal_threshold_of_its_own(likelihood):
    outputs, targets = drawn(likelihood, 200)
    prediction = likelihood.predict(outputs)
    stored = json.dumps(asdict(Calibration.fit(prediction, targets, 0.8)), allow_nan=False)
    calibration = Calibration(**json.loads(stored))
    for at in range(2):
        alone = Calibration.fit(one := prediction.of_target(at), targets[:, at], 0.8)
        if likelihood is LABELS:
            assert calibration.conformal_set(prediction)[:, at].equal(alone.conformal_set(one))
        else:
            upper = calibration.conformal_interval(prediction)[1][:, at]
            torch.testing.assert_close(upper, alone.conformal_interval(one)[1])


def test_a_target_with_too_few_rows_has_no_interval_and_the_other_has():
    outputs, targets = drawn(PLAIN, 60)
    targets[5:, 0] = math.nan
    calibration = Calibration.fit(prediction := PLAIN.predict(outputs), targets)
    lower, _ = calibration.conformal_interval(prediction)
    assert lower[:, 0].isnan().all() and lower[:, 1].isfinite().all()
    assert prediction.columns((), calibration)["a_conformal_lower"] is None
