import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.calibration import calibration_curve
from sklearn.isotonic import IsotonicRegression
from torchmetrics.functional.classification import multiclass_calibration_error

from members import Calibration, Prediction, RegressionPrediction, metrics
from members.averaging import average_by_halves, mean_of
from members.calibration import beta, beta_levels, conformal
from members.calibration.bins import LOG_EDGES, log_bins, top_class_bins
from members.calibration.temperature import fit_temperature
from members.errors import InputError
from members.prediction import from_logits


def binary(mean, variance):
    mean, variance = (torch.as_tensor(one, dtype=torch.float64) for one in (mean, variance))
    logs = torch.stack([mean.log(), (-mean).log1p()], dim=-1)
    return Prediction(logs, torch.zeros(len(mean)), 9, torch.stack([variance] * 2, dim=-1))


def labels_from(probabilities):
    return torch.multinomial(probabilities, 1)[:, 0]


@given(st.lists(st.floats(0.01, 5), min_size=2, max_size=9))
def test_the_variance_is_that_of_the_weighted_draws(shares):
    logits = 4 * torch.randn(len(shares), 6, 3, dtype=torch.float64)
    found = average_by_halves(
        range(len(shares)),
        lambda some: from_logits(logits[some[0]]) if len(some) == 1 else None,
        shares,
    )
    mean = np.average(logits.softmax(-1), axis=0, weights=shares)
    variance = np.average((logits.softmax(-1).numpy() - mean) ** 2, axis=0, weights=shares)
    np.testing.assert_allclose(found.mean, mean, rtol=1e-9)
    np.testing.assert_allclose(found.variance, variance, rtol=1e-6, atol=1e-18)


@pytest.mark.parametrize(("a", "b"), [(2, 5), (30, 3), (0.4, 0.7), (0.5, 2e4), (3e6, 2)])
def test_a_betas_moments_give_it_back_with_its_interval_even_from_float32(a, b):
    truth = stats.beta(a, b)
    prediction = binary([truth.mean()], [truth.var()]).compact()
    fitted = beta.fit(prediction).select((0, 0))
    assert [fitted.a, fitted.b] == pytest.approx(sorted([a, b]), rel=1e-4)
    assert (fitted.mirrored, fitted.of_shape("bimodal")) == (a > b, max(a, b) < 1)
    lower, upper = Calibration(0.95, None, {}).credible_interval(prediction, 0.9)
    assert [lower[0, 0], upper[0, 0]] == pytest.approx(truth.interval(0.9), rel=1e-3)
    assert [lower[0, 1], upper[0, 1]] == pytest.approx(stats.beta(b, a).interval(0.9), rel=1e-3)


def test_draws_that_agree_or_are_certain_give_finite_intervals():
    draws = torch.tensor([[[1.0, 0], [900, 0], [900, 0]], [[1.0, 0], [900, 0], [0, 900]]])
    lower, upper = Calibration(0.95, None, {}).credible_interval(mean_of(map(from_logits, draws)))
    sure = float(torch.sigmoid(torch.tensor(1.0)))
    assert lower[:, 0].tolist() == pytest.approx([sure, 1, 0], abs=1e-4)
    assert upper[:, 0].tolist() == pytest.approx([sure, 1, 1], abs=1e-4)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=30))
def test_the_wasserstein_distance_matches_scipy(levels):
    expected = stats.wasserstein_distance(levels, np.linspace(0, 1, 20_001))
    assert beta.wasserstein(np.array(levels)) == pytest.approx(expected, abs=1e-4)


def test_the_map_is_scikit_learns_isotonic_regression():
    levels = np.random.default_rng(0).beta(0.6, 2, 3000)
    reference = IsotonicRegression().fit(levels, stats.rankdata(levels, "max") / len(levels))
    knots = beta.isotonic_maps({"unimodal": levels})["unimodal"]
    np.testing.assert_allclose(
        beta.recalibrated(levels, knots), reference.predict(levels), atol=0.005
    )


def test_recalibration_stays_finite_between_knots_that_are_next_to_zero():
    knots = np.concatenate([[0, 2e-311], np.linspace(0.1, 1, 199)])
    found = beta.recalibrated(np.array([0, 1e-311, 1]), knots)
    assert found == pytest.approx([0.0025, 0.0025, 1])


def overconfident(rows):
    """It is wrong half as often again as it says. A tenth of the Betas are bimodal."""
    miss = torch.exp(-1.2 - 3 * torch.rand(rows, dtype=torch.float64))
    total = torch.where(torch.arange(rows) % 10 == 0, 0.5, 60.0)
    labels = torch.bernoulli(1.5 * miss).long()
    return binary(1 - miss, miss * (1 - miss) / (total + 1)), labels, 1 - 1.5 * miss


def test_recalibration_brings_new_cases_near_uniform_and_intervals_onto_the_truth():
    calibration = Calibration.fit(*overconfident(60_000)[:2])
    prediction, labels, truth = overconfident(60_000)
    for shape, levels in beta_levels(prediction, labels).items():
        assert len(levels) == {"unimodal": 108_000, "bimodal": 12_000}[shape]
        after = beta.wasserstein(beta.recalibrated(levels, calibration.maps[shape]))
        assert after < 0.06 < 0.25 < beta.wasserstein(levels)
    lower, upper = calibration.credible_interval(prediction, 0.9, recalibrated=True)
    assert ((lower[:, 0] <= truth) & (truth <= upper[:, 0])).double().mean() > 0.9
    assert (upper[:, 0] < prediction.mean[:, 0]).double().mean() > 0.8


def test_a_bin_of_under_ten_cases_gives_no_level():
    miss = torch.tensor([0.3] * 5 + [0.01] * 4, dtype=torch.float64)
    prediction = binary(1 - miss, miss * (1 - miss) / 500)
    assert len(beta_levels(prediction, torch.zeros(9).long())["unimodal"]) == 10


def test_too_few_bimodal_cases_or_one_draw_are_not_applicable():
    prediction, labels, _ = overconfident(200)
    calibration = Calibration.fit(prediction, labels)
    assert (calibration.maps["bimodal"], len(calibration.maps["unimodal"])) == (None, 201)
    lower, _ = calibration.credible_interval(prediction, recalibrated=True)
    assert lower[:, 0].isnan().tolist() == [row % 10 == 0 for row in range(200)]
    assert calibration.credible_interval(from_logits(torch.randn(3, 2))) is None
    with pytest.raises(InputError, match="between 0 and 1"):
        calibration.credible_interval(prediction, 95)
    with pytest.raises(InputError, match="see conformal_set"):
        calibration.conformal_interval(prediction)


@given(st.integers(0, 99), st.integers(2, 6), st.integers(1, 20))
def test_ece_and_its_bins_match_torchmetrics_and_scikit_learn(seed, classes, bins):
    torch.manual_seed(seed)
    prediction, labels = from_logits(2 * torch.randn(200, classes)), torch.randint(classes, (200,))
    expected = multiclass_calibration_error(prediction.mean, labels, classes, bins)
    assert metrics.ece(prediction, labels, bins).value == pytest.approx(float(expected), abs=1e-5)
    confidence, chosen = prediction.mean.max(-1)
    observed, predicted = calibration_curve(chosen == labels, confidence, n_bins=bins)
    found = top_class_bins(prediction, labels, bins)
    np.testing.assert_allclose([found.observed, found.predicted], [observed, predicted])


def test_the_30_log_bins_are_mirrored_and_give_the_binned_error():
    assert len(LOG_EDGES) == 29
    np.testing.assert_allclose(LOG_EDGES, 1 - LOG_EDGES.flip(0), atol=1e-15)
    np.testing.assert_allclose(LOG_EDGES[1:15] / LOG_EDGES[:14], 5000 ** (1 / 14))
    prediction, labels = from_logits(5 * torch.randn(3000, 4)), torch.randint(4, (3000,))
    chances, truth = prediction.mean.flatten(), torch.eye(4)[labels].flatten()
    gaps = stats.binned_statistic(chances, chances - truth, "sum", [0, *LOG_EDGES, 1]).statistic
    assert len(log_bins(prediction, labels).cases) == 30
    assert metrics.ece_log(prediction, labels).value == pytest.approx(abs(gaps).sum() / 12_000)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_wrong_model_gets_the_conformal_coverage_on_average(task):
    """With 19 rows at 80%, the threshold is the 16th score, and covers exactly 16/20."""

    def rows(count):
        if task == "classification":
            return from_logits(torch.randn(count, 30)), torch.randint(30, (count,))
        means, stds = torch.randn(2, count, 3, dtype=torch.float64)
        return RegressionPrediction(means, stds.exp() / 9, torch.ones(3).double() / 3), torch.randn(
            count
        )

    covered = []
    for _ in range(400):
        calibration, (prediction, truth) = Calibration.fit(*rows(19), 0.8), rows(50)
        if task == "classification":
            covered.append(calibration.conformal_set(prediction)[torch.arange(50), truth])
        else:
            lower, upper = calibration.conformal_interval(prediction)
            covered.append((lower <= truth) & (truth <= upper))
    assert torch.cat(covered).double().mean() == pytest.approx(0.8, abs=0.015)


@pytest.mark.parametrize(("coverage", "least"), [(0.95, 19), (0.9, 9), (0.99, 99), (0.7, 3)])
def test_too_few_rows_give_no_set_and_no_set_is_empty(coverage, least):
    sure, labels = from_logits(torch.tensor([[9.0, 0]] * least)), torch.zeros(least).long()
    assert conformal.least_rows(coverage) == least
    assert Calibration.fit(sure[1:], labels[1:], coverage).conformal_set(sure) is None
    unsure = from_logits(torch.tensor([[0, 0.1]]))
    assert Calibration.fit(sure, labels, coverage).conformal_set(unsure).tolist() == [[False, True]]


def test_the_temperature_that_spoiled_a_model_is_found():
    logits = 2 * torch.randn(3, 30_000, 4)
    labels = labels_from(logits.softmax(-1).mean(0))
    members = [from_logits(2.5 * one) for one in logits]
    assert fit_temperature(members, labels) == pytest.approx(2.5, rel=0.06)
    stds, targets = torch.rand(99, 1).double() + 0.1, torch.randn(99).double()
    member = RegressionPrediction(torch.zeros_like(stds), stds, torch.ones(1).double())
    expected = float((targets / stds[:, 0]).square().mean())
    assert fit_temperature([member], targets) == pytest.approx(expected, rel=1e-3)


def test_rows_without_a_mistake_get_platts_confidence():
    member = from_logits(torch.tensor([[3.0, 0, 0]] * 98))
    heat = fit_temperature([member], torch.zeros(98).long())
    assert float(member.tempered(heat).mean[0, 0]) == pytest.approx(0.99, abs=1e-4)
