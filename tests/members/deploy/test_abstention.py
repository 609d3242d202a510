import pytest
import torch
from scipy import stats

from members.deploy.abstention import CONFIDENCE, RiskCurve, check_error
from members.errors import InputError
from members.likelihoods import Categorical, Gaussian

CLASSES = Categorical(["a", "b", "c"])


def calibrated(likelihood, rows):
    """A prediction, and targets that are drawn from it."""
    prediction = likelihood.predict(3 * torch.randn(rows, likelihood.outputs))
    if prediction.discrete:
        return prediction, torch.multinomial(prediction.mean, 1)[:, 0]
    return prediction, torch.normal(prediction.mean, prediction.std)


def test_the_bound_is_that_of_clopper_and_pearson():
    prediction, labels = calibrated(CLASSES, 300)
    threshold = RiskCurve.fit(prediction, labels, CLASSES).at(0.1)
    errors = prediction.errors(labels)[~threshold.marks(prediction)]
    exact = stats.binomtest(int(errors.sum()), len(errors), alternative="less")
    assert threshold.bound == pytest.approx(exact.proportion_ci(CONFIDENCE).high)
    assert threshold.kept == len(errors) / 300 and 0.08 < threshold.bound <= 0.1


@pytest.mark.parametrize(("likelihood", "wanted"), [(CLASSES, 0.1), (Gaussian(0, 10), 10.0)])
def test_new_rows_mostly_meet_the_wanted_error_and_many_are_answered(likelihood, wanted):
    new, targets = calibrated(likelihood, 20_000)
    errors, found = new.errors(targets), []
    assert likelihood.from_mean(errors.mean()) > 1.5 * wanted
    for _ in range(40):
        kept = ~RiskCurve.fit(*calibrated(likelihood, 1000), likelihood).at(wanted).marks(new)
        assert kept.double().mean() > 0.4
        found.append(likelihood.from_mean(errors[kept].mean()))
    assert (torch.stack(found) <= wanted).double().mean() >= 0.75


def test_an_error_that_the_rows_cannot_show_is_refused_with_one_that_they_can():
    curve = RiskCurve.fit(*calibrated(CLASSES, 50), CLASSES)
    with pytest.raises(
        InputError, match=r"50 validation rows show no error as low as 0\.01"
    ) as found:
        curve.at(0.01)
    assert curve.at(float(str(found.value).split("ask for ")[1].split()[0])).kept > 0
    with pytest.raises(InputError, match="too few"):
        RiskCurve.fit(*calibrated(Gaussian(), 10), Gaussian()).at(100)


def test_no_step_of_the_curve_is_the_error_of_a_few_rows():
    curve = RiskCurve.fit(*calibrated(CLASSES, 95), CLASSES)
    assert [round(95 * kept) for _, kept, _ in curve.thresholds] == list(range(15, 96, 10))


def test_true_is_not_taken_for_an_rmse_of_one():
    check_error(1, is_share=False)
    with pytest.raises(InputError, match="an RMSE above 0; got True"):
        check_error(True, is_share=False)


@pytest.mark.parametrize(("likelihood", "wanted"), [(CLASSES, 0.15), (Gaussian(), 1.5)])
def test_updates_bring_the_error_back_after_the_targets_get_noisier(likelihood, wanted):
    def noisier(rows):
        prediction = calibrated(likelihood, rows)[0]
        worse = prediction.tempered(2.5)
        if prediction.discrete:
            return prediction, torch.multinomial(worse.mean, 1)[:, 0]
        return prediction, torch.normal(worse.mean, worse.std)

    def error(curve):
        kept = ~curve.at(wanted).marks(later[0])
        return float(likelihood.from_mean(later[0].errors(later[1])[kept].mean()))

    curve, later = RiskCurve.fit(*calibrated(likelihood, 2000), likelihood), noisier(20_000)
    assert error(curve) > 1.3 * wanted
    for _ in range(200):
        curve = curve.updated(*noisier(100))
    assert error(curve) == pytest.approx(wanted, rel=0.12)


def test_updates_never_keep_more_rows_than_the_validation_rows_allow():
    curve = RiskCurve.fit(*calibrated(CLASSES, 500), CLASSES)
    prediction = calibrated(CLASSES, 5000)[0]
    assert curve.updated(prediction, prediction.top_class).at(0.1) == curve.at(0.1)
