import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from members.evaluation.calibration.cross_fitting import cross_fitted_temperature, folds
from members.evaluation.calibration.temperature import fit_temperature
from members.likelihoods import Categorical, Gaussian, GaussianMixture
from members.likelihoods.averaging import mean_of


def mixture(likelihood, rows=20, width=2):
    return mean_of(likelihood.predict(3 * torch.randn(rows, width)) for _ in range(4))


@given(st.floats(0.05, 50))
def test_classes_get_a_power_of_the_average_and_keep_valid_uncertainties(temperature):
    pooled = mixture(Categorical(), width=5)
    found, power = pooled.tempered(temperature), pooled.mean ** (1 / temperature)
    torch.testing.assert_close(found.mean, power / power.sum(-1, keepdim=True))
    torch.testing.assert_close(found.epistemic, found.total * pooled.epistemic / pooled.total)
    assert found.draws == 4 and (found.variance <= found.mean * (1 - found.mean) + 1e-12).all()
    torch.testing.assert_close(pooled.tempered(1).variance, pooled.variance)


@given(st.floats(0.05, 50))
def test_a_regression_is_stretched_about_its_mean(temperature):
    pooled = mixture(Gaussian(centre=100.0))
    found = pooled.tempered(temperature)
    torch.testing.assert_close(found.mean, pooled.mean)
    torch.testing.assert_close(found.epistemic, temperature * pooled.epistemic)
    torch.testing.assert_close(
        found.upper - found.mean, temperature**0.5 * (pooled.upper - pooled.mean)
    )


def test_each_fold_gets_the_closed_form_temperature_of_the_others():
    one = Gaussian().predict(torch.randn(30, 2))
    errors = 2 * torch.randn(30, dtype=torch.float64)
    targets, sizes = one.mean + errors * one.std, torch.tensor([3] * 10)
    assert fit_temperature([one], targets) == pytest.approx(float(errors.square().mean()), rel=1e-3)
    found = cross_fitted_temperature([one], targets, sizes).conformal
    masks = list(folds(sizes))
    assert sum(masks).eq(1).all() and all(mask.view(10, 3).diff().eq(0).all() for mask in masks)
    for mask in masks:
        expected = errors[mask].abs() / errors[~mask].square().mean().sqrt()
        torch.testing.assert_close(found[mask], expected, rtol=1e-3, atol=0)


def test_a_temperature_never_fits_worse_than_none():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(200, 5, generator=generator)
    outputs = torch.cat([torch.arange(5.0).expand(200, 5), torch.full((200, 5), -9.0), logits], 1)
    targets = logits.softmax(1).multinomial(1, generator=generator)[:, 0].double()
    outputs[:, 7] = 5  # One wide component gives the search a smooth slope to follow.
    spikes = GaussianMixture().predict(outputs)
    assert fit_temperature([spikes], targets) == pytest.approx(1, 1e-3)
