import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, optimize, stats
from sklearn.metrics import root_mean_squared_error
from torch import nn

from members import Mixture, Posterior, RegressionPrediction, gaussian_loss
from members.errors import InputError
from members.evaluation.metrics import METRICS
from members.inference.draws import Masked, average_draws
from members.likelihoods import UNLABELLED, Categorical, Gaussian
from members.likelihoods.averaging import Average
from members.likelihoods.regression import LEAST_STD
from members.seeds import draw_seeds
from tests.members.cases import wander


def mixture(rows, draws, seed):
    generator = np.random.default_rng(seed)
    means = generator.normal(size=(rows, draws)) * 3
    stds = np.exp(generator.normal(size=(rows, draws)))
    weights = generator.dirichlet(np.ones(draws))
    return means, stds, weights, RegressionPrediction(*map(torch.tensor, (means, stds, weights)))


@given(st.integers(1, 6), st.integers(0, 999))
def test_moments_and_interval_match_integration_of_the_density(draws, seed):
    (means,), (stds,), weights, prediction = mixture(1, draws, seed)
    grid = np.linspace((means - 9 * stds).min(), (means + 9 * stds).max(), 20_001)
    density = stats.norm.pdf(grid[:, None], means, stds) @ weights
    mean = integrate.simpson(grid * density, x=grid)
    assert prediction.mean.item() == pytest.approx(mean, abs=1e-6)
    assert prediction.total.item() == pytest.approx(
        integrate.simpson((grid - mean) ** 2 * density, x=grid)
    )
    for end, level in ((prediction.lower, 0.025), (prediction.upper, 0.975)):
        expected = optimize.brentq(
            lambda x, p: stats.norm.cdf(x, means, stds) @ weights - p, *grid[[0, -1]], args=(level,)
        )
        assert end.item() == pytest.approx(expected, abs=1e-8)


def test_scores_match_scipy_and_scikit_learn():
    means, stds, weights, prediction = mixture(40_000, 3, seed=0)
    generator = np.random.default_rng(1)
    chosen = np.arange(len(means)), generator.choice(3, len(means), p=weights)
    truth = generator.normal(means[chosen], stds[chosen])
    found = {n: f(prediction, torch.tensor(truth)) for n, f in METRICS["regression"].items()}
    density = stats.norm.pdf(truth[:, None], means, stds) @ weights
    level = stats.norm.cdf(truth[:, None], means, stds) @ weights
    assert found["nll"].value == pytest.approx(-np.log(density).mean())
    assert found["rmse"].value == pytest.approx(root_mean_squared_error(truth, means @ weights))
    assert found["coverage"].value == (np.abs(level - 0.5) <= 0.475).mean()
    assert found["coverage"].low < 0.95 < found["coverage"].high


def test_one_gaussian_has_its_closed_forms_and_may_score_below_zero():
    one = RegressionPrediction(torch.zeros(2, 1), torch.full((2, 1), 0.01), torch.ones(1))
    found = {n: f(one, torch.tensor([0.0, 0.01])) for n, f in METRICS["regression"].items()}
    assert found["width"].value == pytest.approx(2 * 1.959964 * 0.01)
    assert found["nll"].low < found["nll"].value < 0
    assert (found["epistemic_std"].value, one.epistemic) == (None, None)


def test_members_weigh_the_same_however_many_draws_they_have():
    parts, average = [mixture(4, draws, draws)[3] for draws in (1, 5)], Average()
    for part in parts:
        average.add(part)
    truth = torch.randn(4, dtype=torch.float64)
    expected = sum(part.log_prob(truth).exp() for part in parts) / 2
    torch.testing.assert_close(average.result().log_prob(truth).exp(), expected)


def test_predictions_are_in_the_targets_own_units_even_far_from_zero():
    outputs, truth = torch.randn(9, 2), torch.randn(9, dtype=torch.float64)
    far = Gaussian(centre=1.7e9, spread=3.0)
    torch.testing.assert_close(far.loss(outputs, 1.7e9 + 3 * truth), gaussian_loss(outputs, truth))
    nll = -far.predict(outputs).compact().log_prob(1.7e9 + 3 * truth).mean()
    assert nll.item() == pytest.approx(gaussian_loss(outputs, truth).item() + np.log(3), rel=1e-5)


def test_the_loss_is_pytorchs_gaussian_nll():
    outputs, truth = torch.randn(9, 2), torch.randn(9)
    variance = (nn.functional.softplus(outputs[:, 1]) + LEAST_STD) ** 2
    expected = nn.functional.gaussian_nll_loss(outputs[:, 0], truth, variance, full=True)
    torch.testing.assert_close(gaussian_loss(outputs, truth), expected)


@given(st.floats(0, 1), st.integers(0, 999))
def test_beta_keeps_the_nll_and_weighs_its_gradient_by_the_variance(beta, seed):
    torch.manual_seed(seed)
    outputs, truth = torch.randn(9, 2, requires_grad=True), torch.randn(9)
    variance = (nn.functional.softplus(outputs[:, 1]) + LEAST_STD) ** 2
    each = nn.functional.gaussian_nll_loss(
        outputs[:, 0], truth, variance, full=True, reduction="none"
    )
    weights, found = variance.detach() ** beta, Gaussian().loss(outputs, truth, beta)
    torch.testing.assert_close(found, each.mean())
    gradients = (torch.autograd.grad(y, outputs) for y in (found, each @ weights / weights.sum()))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("labelled", [0, 4])
def test_masked_targets_take_no_share_of_betas_weights(labelled):
    outputs, truth = torch.randn(9, 2, requires_grad=True), torch.randn(9)
    truth[labelled:] = torch.nan
    (found,) = torch.autograd.grad(Gaussian().loss(outputs, truth, 0.5), outputs)
    alone = Gaussian().loss(outputs[:labelled], truth[:labelled], 0.5)
    torch.testing.assert_close(found, torch.autograd.grad(alone, outputs)[0])
    assert found.any(dim=1).equal(~truth.isnan())


@pytest.mark.parametrize(
    ("outputs", "targets", "message"),
    [((9, 2), (9, 1), r"need targets shaped \[9\]"), ((9, 1), (9,), "a mean and a noise")],
)
def test_shapes_that_would_broadcast_are_refused(outputs, targets, message):
    with pytest.raises(InputError, match=message):
        gaussian_loss(torch.zeros(outputs), torch.zeros(targets))


@pytest.mark.parametrize("share", [0.5, 1.0])
@pytest.mark.parametrize(
    ("likelihood", "mark"), [(Categorical(), UNLABELLED), (Gaussian(), float("nan"))]
)
def test_masked_positions_give_no_loss_and_no_gradient(likelihood, mark, share):
    outputs, masked = torch.randn(4, 5, 2, requires_grad=True), torch.rand(4, 5) < share
    targets = torch.randint(2, (4, 5)).where(~masked, mark)
    loss = likelihood.loss(outputs, targets)
    loss.backward()
    rest = likelihood.loss(outputs[~masked], targets[~masked]) if share < 1 else torch.tensor(0.0)
    torch.testing.assert_close(loss, rest)
    assert outputs.grad.any(dim=-1).equal(~masked)


def test_batches_of_different_lengths_are_scored_at_their_labelled_positions_alone():
    model = nn.Linear(3, 4)
    inputs = [torch.randn(2, 5, 3), torch.randn(3, 2, 3)]
    keep = [torch.rand(x.shape[:2]) < 0.6 for x in inputs]
    for x, mask in zip(inputs, keep, strict=True):
        x[~mask] = float("nan")
    found = average_draws(model, Posterior.from_model(model), map(Masked, inputs, keep), [0])
    rows = torch.cat([x[mask] for x, mask in zip(inputs, keep, strict=True)])
    torch.testing.assert_close(found.mean.float(), model(rows).softmax(-1))


def test_a_mixture_averages_each_draws_density():
    model, inputs, truth = nn.Linear(3, 2), torch.randn(6, 3), torch.randn(6)
    posterior, densities = wander(model), []
    found = Mixture([posterior]).predict(model, inputs, samples=5, task="regression")
    for seed in draw_seeds(0, 0, range(5)):
        mean, raw = torch.func.functional_call(model, posterior.sample_branch(seed, None), inputs).T
        densities.append(stats.norm.pdf(truth, mean, nn.functional.softplus(raw) + LEAST_STD))
    np.testing.assert_allclose(found.log_prob(truth).exp(), np.mean(densities, 0), rtol=1e-4)
    with pytest.raises(InputError, match="task must be one of"):
        Mixture([posterior]).predict(model, inputs, task="ranking")
