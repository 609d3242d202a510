import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from torch import distributions

from members import Calibration, RegressionPrediction
from members.errors import InputError
from members.likelihoods import Gaussian, GaussianMixture, likelihood_of
from members.likelihoods.averaging import concatenate, mean_of
from members.likelihoods.normal_mixtures import NormalMixture

MIXTURE = GaussianMixture(10.0, 3.0, components=3)
seeds = st.integers(0, 10_000)


def outputs(seed, draws=1, rows=5, size=2.0):
    return size * torch.randn(draws, rows, 9, generator=torch.Generator().manual_seed(seed))


def reference(drawn):
    """PyTorch's own mixture, of every draw's components."""
    means, noises, logits = (part.transpose(0, 1) for part in drawn.double().chunk(3, dim=-1))
    stds = 3 * (torch.nn.functional.softplus(noises) + 1e-3)
    return distributions.MixtureSameFamily(
        distributions.Categorical(logits.softmax(-1).flatten(1)),
        distributions.Normal((10 + 3 * means).flatten(1), stds.flatten(1)),
    )


@given(seeds, st.integers(1, 4))
def test_an_average_of_draws_is_the_mixture_of_all_their_components(seed, draws):
    drawn = outputs(seed, draws)
    found, expected = mean_of(map(MIXTURE.predict, drawn)), reference(drawn)
    targets = torch.linspace(2, 18, 5, dtype=torch.float64)
    close = {"rtol": 1e-3, "atol": 1e-4}
    torch.testing.assert_close(found.log_prob(targets), expected.log_prob(targets), **close)
    torch.testing.assert_close(found.cdf(targets), expected.cdf(targets), **close)
    torch.testing.assert_close(found.mean, expected.mean)
    torch.testing.assert_close(found.total, expected.variance)
    assert found.draws == draws and (found.epistemic is None) == (draws == 1)


@given(seeds, st.sampled_from([1e-9, 0.025, 0.4, 0.5, 0.975]), st.sampled_from([0.5, 6.0]))
def test_a_quantile_inverts_the_distribution_function(seed, level, size):
    found = mean_of(map(MIXTURE.predict, outputs(seed, 3, size=size)))
    assert found.cdf(found.quantile(level)).tolist() == pytest.approx([level] * 5, rel=1e-5)


def test_the_loss_is_the_predictions_nll_on_the_standard_scale():
    (drawn,), targets = outputs(0), torch.tensor([9.0, 11, torch.nan, 3, 20], dtype=torch.float64)
    for likelihood in (MIXTURE, GaussianMixture(10.0, 3.0, 3, nonnegative=True)):
        nll = -likelihood.predict(drawn).log_prob(targets).nanmean().item() - np.log(3)
        for beta in (0, 0.5):
            assert likelihood.loss(drawn, targets, beta).item() == pytest.approx(nll, rel=1e-4)
        assert likelihood_of(likelihood.describe()) == likelihood
    with pytest.raises(InputError, match=r"model\.components = 3 needs 9 numbers"):
        MIXTURE.predict(torch.zeros(5, 2))


@pytest.mark.parametrize(("noise", "is_plain"), [(-1.0, True), (-4.6, False)])
def test_only_a_narrow_mixture_has_another_gradient_than_its_nll(noise, is_plain):
    found = torch.tensor([[0, 0, noise, 9, 0, -6.0]] * 2, requires_grad=True)
    likelihood, targets = GaussianMixture(components=2), torch.tensor([0.01, torch.nan])
    nll = -likelihood.predict(found).log_prob(targets.nan_to_num())[0]
    ours, plain = (
        torch.autograd.grad(one, found)[0] for one in (likelihood.loss(found, targets, 0.5), nll)
    )
    assert ours.allclose(plain, atol=1e-4) == is_plain and not ours[1].any()


@pytest.mark.parametrize(("rare", "expected"), [(0, 0.01), (10, 0.1)])
def test_a_light_wide_component_stays_only_if_large_errors_occur(rare, expected):
    """With 1% of the errors a hundred times as large, the deviation is ten times as large."""
    targets = torch.tensor([-0.01, 0.01]).repeat(500)
    targets[:rare] *= 100
    found = torch.tensor([0, 0, -4.6, 1, 0, -4.0], requires_grad=True)
    likelihood = GaussianMixture(components=2)
    # As in a network, weight decay holds up what has almost no gradient.
    optimizer = torch.optim.Adam([found], lr=0.03)
    for _ in range(400):
        optimizer.zero_grad()
        decay = 1e-4 * found[3:].square().sum()
        (likelihood.loss(found.expand(1000, 6), targets, 0.5) + decay).backward()
        optimizer.step()
    assert float(likelihood.predict(found.detach()[None]).std) == pytest.approx(expected, rel=0.35)


@pytest.mark.parametrize(("draws", "tolerance"), [(1, 1e-5), (8, 1e-5), (20, 5e-3)])
def test_crps_is_the_integral_of_the_squared_gap_to_a_step(draws, tolerance):
    drawn = outputs(1, draws, rows=2, size=1.0)
    targets = torch.tensor([9.0, 25.0], dtype=torch.float64)
    found, cdf = mean_of(map(MIXTURE.predict, drawn)).crps(targets), reference(drawn).cdf
    for row, target in enumerate(targets.tolist()):
        below, above = (torch.linspace(target, target + by, 20_001).double() for by in (-90, 90))
        area = integrate.simpson(cdf(below[:, None])[:, row] ** 2, dx=90 / 20_000)
        area += integrate.simpson((1 - cdf(above[:, None])[:, row]) ** 2, dx=90 / 20_000)
        assert found[row].item() == pytest.approx(area, rel=tolerance)


def test_a_gaussians_crps_has_its_closed_form():
    found = RegressionPrediction(torch.tensor([[1.0]]), torch.tensor([[2.0]]), torch.ones(1))
    z = 1.5
    expected = 2 * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)
    assert found.crps([4.0]).item() == pytest.approx(expected, rel=1e-6)


def test_one_component_scores_conformally_as_a_gaussian_does():
    drawn, targets = outputs(2, size=0.5)[0, :, :3], torch.linspace(-20, 40, 5).double()
    one, plain = GaussianMixture(10.0, 3.0, 1).predict(drawn), Gaussian(10, 3).predict(drawn[:, :2])
    expected = plain.conformal_scores(targets)
    torch.testing.assert_close(one.conformal_scores(targets), expected, rtol=5e-3, atol=0)


def test_conformal_intervals_of_skewed_rows_cover_and_follow_the_skew():
    drawn = torch.tensor([0.0, 2, 2, -2, 1, 1, 2, 0, 0]).expand(1, 4000, 9)
    found, targets = MIXTURE.predict(drawn[0]), reference(drawn).sample()
    calibration = Calibration.fit(found[:2000], targets[:2000], coverage=0.9)
    lower, upper = calibration.conformal_interval(found[2000:])
    inside = (lower <= targets[2000:]) & (targets[2000:] <= upper)
    assert inside.double().mean().item() == pytest.approx(0.9, abs=0.025)
    assert upper[0] - found.mean[0] > 2 * (found.mean[0] - lower[0])


@given(seeds)
def test_a_nonnegative_target_gets_no_negative_mean_or_bound(seed):
    likelihood = GaussianMixture(1.0, 3.0, 3, nonnegative=True)
    found = mean_of(map(likelihood.predict, outputs(seed, 2, size=5.0))).tempered(4.0)
    found = concatenate([found[:2], found[2:]])
    lowest = torch.stack([found.mean, found.lower, found.conformal_region(6.0)[0]]).min()
    assert lowest >= -1e-12 and (found.upper >= found.lower).all()


def test_a_positive_target_far_from_zero_keeps_its_digits():
    (drawn,), targets = outputs(0), torch.linspace(-3, 3, 5).double()
    far = GaussianMixture(1.7e9, 1.0, 3, nonnegative=True).loss(drawn, 1.7e9 + targets)
    assert far.item() == pytest.approx(GaussianMixture(components=3).loss(drawn, targets).item())


def test_a_temperature_stretches_the_whole_mixture():
    found = mean_of(map(MIXTURE.predict, outputs(3, 3)))
    wider = found.tempered(4.0)
    torch.testing.assert_close(wider.upper - wider.mean, 2 * (found.upper - found.mean))


@pytest.mark.parametrize(("rows", "components"), [(100_000, 5), (5000, 40)])
def test_quantiles_are_found_between_components_that_lie_far_apart(rows, components):
    """With 40 equal components, the distribution function is flat at exactly 0.025."""
    means, stds, logits = torch.randn(3, rows, components, dtype=torch.float64)
    weights = (logits * 2 * (components == 5)).softmax(dim=1)
    mixture = NormalMixture(10 * means**3, stds.exp(), weights)
    assert (mixture.cdf(mixture.at_z(stats.norm.ppf(0.025))) - 0.025).abs().max() < 1e-8
