"""Scores of rows that have weights or groups."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as reference

from members.data.batches import Vectors
from members.evaluation.calibration.temperature import fit_temperature
from members.evaluation.metrics import METRICS
from members.evaluation.resampling import percentile_interval, resampled_means
from members.likelihoods import Categorical, Gaussian
from members.likelihoods.scores import WeightsAndGroups, mean_score, share_score
from members.seeds import seeded_generator


def scored(likelihood, seed, rows=60):
    generator = seeded_generator(seed)
    prediction = likelihood.predict(torch.randn(rows, likelihood.outputs, generator=generator))
    targets = torch.randn(rows, generator=generator).double()
    if prediction.discrete:
        targets = torch.randint(3, (rows,), generator=generator)
    return prediction, targets, torch.randint(1, 5, (rows,), generator=generator)


@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.sampled_from([Categorical("abc"), Gaussian()]))
def test_a_whole_weight_counts_as_that_many_copies(seed, likelihood):
    prediction, targets, counts = scored(likelihood, seed)
    copies, sample = torch.repeat_interleave(counts), WeightsAndGroups(0.37 * counts.double())
    for name, metric in METRICS[likelihood.task].items():
        found = metric(prediction, targets, sample=sample).value
        expected = metric(prediction[copies], targets[copies]).value
        # The risk-coverage curve of copies has a point for each.
        tolerance = 0.05 if name == "aurc" else 1e-9
        assert found == (expected and pytest.approx(expected, rel=tolerance)), name
    assert fit_temperature([prediction], targets, sample) == pytest.approx(
        fit_temperature([prediction[copies]], targets[copies]), rel=1e-3
    )


def test_weighted_scores_are_scikit_learns():
    prediction, labels, counts = scored(Categorical("abc"), 0)
    found = METRICS["classification"]["nll"](
        prediction, labels, sample=WeightsAndGroups(counts.double())
    )
    assert found.value == pytest.approx(
        reference.log_loss(labels.numpy(), prediction.mean.numpy(), sample_weight=counts.numpy())
    )


def test_equal_groups_give_students_interval_of_their_means():
    generator = seeded_generator(0)
    values = torch.randn(8, 1, generator=generator) + torch.randn(8, 25, generator=generator)
    sample = WeightsAndGroups(groups=torch.arange(8).repeat_interleave(25))
    expected = stats.ttest_1samp(values.double().mean(1), 0).confidence_interval()
    assert mean_score(values, sample, least=-np.inf)[1:] == pytest.approx(expected)
    means = resampled_means(values.view(-1, 1), torch.full([8], 25), sample)
    width = expected.high - expected.low
    assert percentile_interval(means)[:, 0].tolist() == pytest.approx(expected, abs=0.1 * width)


def test_intervals_of_grouped_shares_cover_where_those_of_rows_do_not():
    generator, sample = (
        seeded_generator(1),
        WeightsAndGroups(groups=torch.arange(15).repeat_interleave(40)),
    )
    covered = []
    for _ in range(200):
        chances = 0.4 + 0.6 * torch.rand(15, 1, generator=generator)
        hits = torch.rand(15, 40, generator=generator) < chances
        scores = share_score(hits), share_score(hits, sample)
        covered.append([one.low < 0.7 < one.high for one in scores])
    by_row, by_group = np.mean(covered, axis=0)
    assert by_row < 0.7 and 0.91 < by_group < 0.99
    assert share_score(hits, WeightsAndGroups(groups=torch.zeros(600).long())).low is None


def test_an_epoch_draws_each_row_in_proportion_to_its_weight():
    weights = torch.tensor([0.1, 0.4, 1.0, 2.5])
    rows = Vectors(torch.zeros(4, 1), torch.arange(4), 4, 7 * weights)
    counts = torch.stack([next(rows.epoch(seed))[1].bincount(minlength=4) for seed in range(400)])
    assert ((counts - weights).abs() < 1).all()
    assert counts.float().mean(0).tolist() == pytest.approx(weights.tolist(), abs=0.07)


def test_a_pilots_shuffle_keeps_groups_together():
    groups = torch.arange(40) % 10
    rows = Vectors(torch.zeros(40, 1), torch.zeros(40), 4, groups=groups)
    order = groups[rows.shuffled(seeded_generator(0))].unique_consecutive().tolist()
    assert sorted(order) == list(range(10)) != order
