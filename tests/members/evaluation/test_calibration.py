import json
import pickle
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.calibration import calibration_curve
from sklearn.isotonic import IsotonicRegression

from members import Calibration, Prediction, RegressionPrediction
from members.errors import InputError
from members.evaluation import metrics
from members.evaluation.calibration import beta, beta_levels, conformal
from members.evaluation.calibration.temperature import bound_warning, fit_temperature
from members.likelihoods.averaging import average_by_halves, mean_of
from members.likelihoods.bins import LOG_EDGES, log_bins
from members.likelihoods.classification import from_logits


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


@given(st.integers(0, 99), st.integers(2, 6))
def test_ece_and_its_bins_match_scikit_learn(seed, classes):
    torch.manual_seed(seed)
    prediction, labels = from_logits(2 * torch.randn(200, classes)), torch.randint(classes, (200,))
    confidence, chosen = prediction.mean.max(-1)
    observed, predicted = calibration_curve(chosen == labels, confidence, n_bins=15)
    found = prediction.reliability(labels, None)
    np.testing.assert_allclose([found.observed, found.predicted], [observed, predicted])
    cases = np.histogram(confidence, 15, (0, 1))[0]
    score = metrics.METRICS["classification"]["ece"](prediction, labels)
    assert score.value == pytest.approx(abs(observed - predicted) @ cases[cases > 0] / 200)


def test_the_30_log_bins_are_mirrored_and_give_the_binned_error():
    assert len(LOG_EDGES) == 29
    np.testing.assert_allclose(LOG_EDGES, 1 - LOG_EDGES.flip(0), atol=1e-15)
    np.testing.assert_allclose(LOG_EDGES[1:15] / LOG_EDGES[:14], 5000 ** (1 / 14))
    prediction, labels = from_logits(5 * torch.randn(3000, 4)), torch.randint(4, (3000,))
    chances, truth = prediction.mean.flatten(), torch.eye(4)[labels].flatten()
    gaps = stats.binned_statistic(chances, chances - truth, "sum", [0, *LOG_EDGES, 1]).statistic
    assert len(log_bins(prediction.mean, labels).cases) == 30
    assert metrics.METRICS["classification"]["ece_log"](prediction, labels).value == pytest.approx(
        abs(gaps).sum() / 12_000
    )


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


@pytest.mark.parametrize(("std", "end"), [(0.01, "upper"), (100, "lower"), (0.15, None), (4, None)])
def test_a_temperature_at_a_bound_has_a_warning(std, end):
    stds = torch.full((2, 1), std).double()
    member = RegressionPrediction(torch.zeros_like(stds), stds, torch.ones(1).double())
    warning = bound_warning(fit_temperature([member], torch.tensor([1.0, -1])))
    assert f"its {end} bound" in warning if end else warning is None


def test_platts_rule_counts_labelled_positions():
    member, labels = from_logits(torch.tensor([[[3.0, 0]] * 50] * 2)), torch.zeros(2, 50).long()
    labels[:, 0] = -100
    heat = fit_temperature([member], labels)
    assert float(member.tempered(heat).mean[0, 0, 0]) == pytest.approx(0.99, abs=1e-4)


def numbers(means):
    """One draw, with a deviation of 1."""
    means = means.double()[..., None]
    return RegressionPrediction(means, torch.ones_like(means), torch.ones(1).double())


def classes(*shape, count=2):
    """Three draws that nearly agree, and labels that follow them."""
    logits = torch.randn(*shape, count).flatten(end_dim=-2)
    flat = mean_of(from_logits(logits + 0.3 * torch.randn_like(logits)) for _ in range(3))
    rows = torch.arange(len(logits)).view(shape)
    return flat[rows], labels_from(flat.mean)[rows]


FORMS = {
    "column": lambda targets: targets[:, None],
    "list": lambda targets: targets.tolist(),
    "list of tensors": list,
    "reversed view": lambda targets: targets.flip(0).numpy()[::-1],
    "big-endian": lambda targets: targets.numpy().astype(">f8"),
    "series": lambda targets: pd.Series(targets.numpy(), index=range(len(targets), 0, -1)),
    "frame": lambda targets: pd.DataFrame({"y": targets.numpy()}),
    "nullable": lambda targets: pd.Series(targets.numpy()).convert_dtypes(),
    "categorical": lambda targets: pd.Series(targets.numpy()).astype("category"),
    "gradient": lambda targets: targets.double().requires_grad_(),
}


@pytest.mark.parametrize("form", FORMS)
def test_targets_in_any_form_give_the_same_calibration(form):
    """The regression's targets are like timestamps, which float32 cannot tell apart."""
    means, errors = 1.7e9 + 100 * torch.rand(200).double(), torch.randn(200).double()
    found = Calibration.fit(numbers(means), FORMS[form](means + errors))
    assert found.threshold == pytest.approx(float(errors.abs().sort().values[190]), abs=1e-5)
    prediction, labels = classes(200)
    assert Calibration.fit(prediction, FORMS[form](labels)) == Calibration.fit(prediction, labels)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.bfloat16])
def test_labels_may_have_any_type(dtype):
    prediction, labels = classes(200)
    assert Calibration.fit(prediction, labels.to(dtype)) == Calibration.fit(prediction, labels)


@pytest.mark.parametrize("shape", [(240,), (240, 1), (20, 12), (15, 4, 4)])
def test_any_shape_is_calibrated_on_its_labelled_targets(shape):
    (prediction, labels), kept = classes(*shape, count=3), torch.rand(shape) < 0.8
    expected = Calibration.fit(prediction[kept], labels[kept])
    for targets in (
        labels.where(kept, -100),
        labels.float().where(kept, torch.nan)[..., None],
        np.ma.array(labels.numpy(), mask=~kept.numpy()),
    ):
        assert Calibration.fit(prediction, targets) == expected
    lower, _ = expected.credible_interval(prediction, recalibrated=True)
    flat, _ = expected.credible_interval(prediction[kept], recalibrated=True)
    torch.testing.assert_close(lower[kept], flat, equal_nan=True)
    assert expected.conformal_set(prediction).shape == (*shape, 3)

    errors = torch.randn(shape).double()
    found = Calibration.fit(numbers(torch.zeros(shape)), errors.where(kept, torch.nan), 0.5)
    assert found.threshold == errors[kept].abs().sort().values[int(kept.sum()) // 2]


def test_without_a_labelled_row_nothing_is_applicable():
    prediction, _ = classes(30)
    missing = pd.Series([pd.NA] * 30, dtype="boolean")
    for some, labels in ((prediction[:0], []), (prediction, [-100] * 30), (prediction, missing)):
        calibration = Calibration.fit(some, labels)
        assert calibration.conformal_set(prediction) is None
        assert calibration.credible_interval(prediction, recalibrated=True)[0].isnan().all()


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ([0, 1], r"shaped \[3\], one for each prediction; got \[2\]"),
        (1, r"got \[\]"),
        ([[0, 1]] * 3, "For one-hot labels"),
        ([0, 1, 2], "from 0 to 1, or -100 where they are missing; got 2"),
        ([0, 1, -1], "got -1"),
        ([0, 1, 0.5], "got 0.5"),
        (torch.tensor([0, 1, 156], dtype=torch.uint8), "got 156"),
        (["0", "1", "1"], "as its index"),
        (pd.Series(["0", "1", "1"]), "as its index"),
        ([[0], [1, 1], [0]], "array of real numbers"),
        (torch.ones(3) * 1j, "array of real numbers"),
    ],
)
def test_labels_that_do_not_fit_are_refused(targets, message):
    with pytest.raises(InputError, match=message):
        Calibration.fit(classes(3)[0], targets)


def test_other_faults_of_a_fit_are_refused():
    zeros = torch.zeros(20)
    for arguments, message in [
        ((numbers(torch.zeros(20, 20)), zeros), r"shaped \[20, 20\]"),
        ((numbers(zeros), zeros + torch.inf), "must be finite"),
        ((numbers(zeros + torch.nan), zeros), "not finite"),
        ((zeros, zeros), "got Tensor"),
        ((numbers(zeros), zeros, "95%"), "between 0 and 1"),
    ]:
        with pytest.raises(InputError, match=message):
            Calibration.fit(*arguments)
    with pytest.raises(InputError, match="fitted for regression"):
        Calibration.fit(numbers(zeros), zeros).conformal_set(classes(3)[0])


def stored(calibration):
    return Calibration(**json.loads(json.dumps(asdict(calibration), allow_nan=False)))


def test_labels_of_probability_zero_give_a_full_set_that_can_be_stored():
    prediction = from_logits(torch.tensor([[0, -torch.inf]] * 20))
    assert stored(Calibration.fit(prediction, [1] * 20)).conformal_set(prediction).all()


def two_members(chances, rows, wrong):
    draws = (torch.tensor([[one, 1 - one]] * rows).log() for one in chances)
    return mean_of(map(from_logits, draws)), (torch.arange(rows) < wrong).long()


@pytest.mark.parametrize("chances", [(0.9, 0.901), (0.9, 0.9), (0.85, 0.95), (0.99999, 0.999999)])
@pytest.mark.parametrize(("rows", "wrong"), [(30, 4), (3000, 400), (300, 3)])
def test_like_cases_get_jeffreys_interval_for_their_frequency(chances, rows, wrong):
    prediction, labels = two_members(chances, rows, wrong)
    calibration = stored(Calibration.fit(prediction, labels))
    lower, upper = calibration.credible_interval(prediction[:1], recalibrated=True)
    if chances[0] > 0.9999:  # The outermost bin gives no map.
        assert torch.cat([lower, upper]).isnan().all()
        return
    low, high = stats.beta(rows - wrong + 0.5, wrong + 0.5).interval(0.95)
    np.testing.assert_allclose([lower[0], upper[0]], [[low, 1 - high], [high, 1 - low]], rtol=1e-4)


@pytest.mark.parametrize("miss", [2e-4, 1e-7])
def test_mistakes_among_sure_cases_widen_their_interval(miss):
    usual, labels, _ = overconfident(2000)
    sure = binary([1 - miss] * 100, [miss**2] * 100)
    labels = torch.cat([labels, (torch.arange(100) < 5).long()])
    calibration = Calibration.fit(Prediction.concatenate([usual, sure]), labels)
    lower, upper = calibration.credible_interval(sure[:1], recalibrated=True)
    assert [lower[0, 0], upper[0, 0]] == pytest.approx(stats.beta(95.5, 5.5).interval(0.95))


def without_counts(calibration):
    """As an earlier version pickled it: without the later fields."""
    earlier = object.__new__(Calibration)
    vars(earlier).update(coverage=0.95, threshold=calibration.threshold, maps=calibration.maps)
    return pickle.loads(pickle.dumps(earlier))


@pytest.mark.parametrize(
    ("chances", "wrong"), [((0.9, 0.901), 4), ((0.9, 0.901), 0), ((0.85, 0.95), 4)]
)
def test_a_calibration_without_counts_gives_nan_for_a_collapsed_interval(chances, wrong):
    prediction, labels = two_members(chances, 30, wrong)
    earlier = without_counts(Calibration.fit(prediction, labels))
    assert torch.cat(earlier.credible_interval(prediction, recalibrated=True)).isnan().all()
    assert earlier.conformal_set(prediction)[:, 0].all()


@pytest.mark.parametrize(("last", "levels"), [(0.8, [0.02, 0.78]), (2, [np.nan] * 2)])
def test_a_map_without_counts_keeps_its_quantiles_unless_it_saturates(last, levels):
    truth, knots = stats.beta(2, 5), np.linspace(0, last, 201).clip(max=1).tolist()
    ends = Calibration(0.95, None, {"unimodal": knots}).credible_interval(
        binary([truth.mean()], [truth.var()]), recalibrated=True
    )
    np.testing.assert_allclose([end[0, 0] for end in ends], truth.ppf(levels))


@pytest.mark.parametrize("concentration", [20, 500, 1e5])
@pytest.mark.parametrize(("rows", "spread"), [(40, 0.1), (400, 0.1), (2000, 0.1), (400, 4)])
def test_the_recalibrated_interval_holds_a_known_frequency(concentration, rows, spread):
    """The model is wrong half as often as it says, as often, or twice as often."""

    def cases(count, factor):
        miss = 0.1 * torch.exp(spread * (0.25 - torch.rand(count, dtype=torch.float64)))
        total = concentration * torch.exp(0.7 * torch.randn(count))
        labels = torch.bernoulli(factor * miss).long()
        return binary(1 - miss, miss * (1 - miss) / (total + 1)), labels, 1 - factor * miss

    held, widths = [], []
    for factor in (0.5, 1, 2) * 15:
        calibration = Calibration.fit(*cases(rows, factor)[:2])
        prediction, _, truth = cases(30, factor)
        ends = calibration.credible_interval(prediction, recalibrated=True)
        lower, upper = (end[:, 0] for end in ends)
        held.append((lower <= truth) & (truth <= upper))
        widths.append(upper - lower)
    assert torch.cat(held).double().mean() > 0.87
    assert torch.cat(widths).mean() < 0.25
