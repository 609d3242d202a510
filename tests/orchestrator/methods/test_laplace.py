import math
from dataclasses import replace

import pytest
import torch
from torch import nn

from members import Predictor
from members.data.batches import Vectors
from members.errors import InputError
from members.likelihoods import Categorical, Gaussian
from members.likelihoods.averaging import mean_of
from members.nn.models import parameters_of
from orchestrator import export, pipeline
from orchestrator.methods import METHODS, laplace
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import birds, on_table, run_here, with_own_network


def fitted(layer, features, targets, likelihood, prior=2.0):
    mean = {name: weight.detach() for name, weight in parameters_of(layer).items()}
    rows = laplace.labelled_features(layer, layer, Vectors(features, targets, 7), likelihood)
    with torch.no_grad():
        factors = laplace.fit_factors(torch.column_stack([*mean.values()]), rows, likelihood)
    return laplace.KroneckerGaussian(mean, {}, list(mean), *factors, prior)


def covariance_of(posterior):
    """What its map from noise to weights implies."""
    basis = torch.eye(posterior.weights.numel(), dtype=torch.float64)
    root = posterior.deviation(basis.view(-1, *posterior.weights.shape)).flatten(1)
    return root.T @ root


def exact_precision(posterior, features, targets, likelihood):
    """The Hessian of the negative log posterior over every weight, by automatic differentiation."""
    padded, shape = nn.functional.pad(features, (0, 1), value=1.0), posterior.weights.shape

    def energy(flat):
        loss = likelihood.loss(padded[:, : shape[1]] @ flat.view(shape).T, targets)
        return len(targets) * loss + posterior.prior_precision / 2 * flat.square().sum()

    return torch.autograd.functional.hessian(energy, posterior.weights.flatten())


@pytest.mark.parametrize("bias", [True, False])
def test_the_covariance_is_the_exact_hessians_inverse_where_the_factorisation_is_exact(bias):
    """Rows differ only along inputs that the weights ignore, so each has the same ∇²ℓ."""
    layer, features = nn.Linear(4, 3, bias).double(), torch.randn(30, 4).double()
    features[:, 0], layer.weight.data[:, 1:] = 1.5, 0
    case = features, torch.randint(3, (30,)), Categorical()
    posterior = fitted(layer, *case)
    torch.testing.assert_close(
        covariance_of(posterior), exact_precision(posterior, *case).inverse()
    )


def test_a_regressions_mean_has_the_covariance_of_bayesian_linear_regression():
    """With a constant noise σ, that is (ΦᵀΦ / σ² + τ I)⁻¹. The residuals are ±σ."""
    layer, features = nn.Linear(3, 2).double(), torch.randn(20, 3).double().repeat(2, 1)
    layer.weight.data[1] = 0
    means, noise = layer(features).detach().unbind(-1)
    std = nn.functional.softplus(noise) + 1e-4
    targets = means + std * torch.tensor([1.0, -1.0]).repeat_interleave(20)
    posterior = fitted(layer, features, targets, Gaussian())
    padded = nn.functional.pad(features, (0, 1), value=1.0)
    expected = (padded.T @ padded / std[0] ** 2 + 2 * torch.eye(4)).inverse()
    torch.testing.assert_close(covariance_of(posterior)[:4, :4], expected)
    exact = exact_precision(posterior, features, targets, Gaussian())
    torch.testing.assert_close(covariance_of(posterior), exact.inverse())


def test_elsewhere_it_is_the_kronecker_product_and_draws_follow_it():
    layer, features = nn.Linear(2, 3).double(), torch.randn(50, 2).double()
    labels = torch.randint(3, (50,)).masked_fill(torch.arange(50) < 9, -100)
    posterior, kept = fitted(layer, features, labels, Categorical()), features[9:]
    chances, padded = layer(kept).detach().softmax(-1), nn.functional.pad(kept, (0, 1), value=1.0)
    outputs = (chances.sum(0).diag() - chances.T @ chances) / 41
    expected = (torch.kron(outputs, padded.T @ padded) + 2 * torch.eye(9)).inverse()
    torch.testing.assert_close(covariance_of(posterior), expected)
    draws = [[*posterior.sample_branch(key, None).values()] for key in range(3000)]
    flat = torch.stack([torch.column_stack(draw).flatten() for draw in draws])
    torch.testing.assert_close(flat.T.cov(), expected, atol=0.03, rtol=0)
    torch.testing.assert_close(flat.mean(0), posterior.weights.flatten(), atol=0.04, rtol=0)


def test_the_prior_is_chosen_by_validation_rows_or_else_by_the_marginal_likelihood():
    layer, features = nn.Linear(2, 2).double(), 5 * torch.randn(6, 2).double()
    labels = layer(features).argmax(-1)
    posterior = fitted(layer, features, labels, Categorical())
    padded = nn.functional.pad(features, (0, 1), value=1.0)
    right, wrong = (
        laplace.choose_prior(posterior, iter([(padded, y)]), Categorical()).prior_precision
        for y in (labels, 1 - labels)
    )
    assert right > 100 * wrong

    def predictions(precision):
        covariance = covariance_of(replace(posterior, prior_precision=precision))
        prior = torch.distributions.Normal(0, precision**-0.5).log_prob(posterior.weights).sum()
        return prior + (2 * math.pi * covariance).logdet() / 2

    alone = laplace.choose_prior(posterior, iter(()), Categorical())
    assert alone.prior_precision == max(laplace.PRIOR_PRECISIONS, key=predictions)


def test_the_last_layer_is_found_or_the_network_is_refused():
    tied = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    tied[1].weight = tied[0].weight
    logs = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2), nn.LogSoftmax(-1))
    assert laplace.last_layer(logs, torch.randn(2, 3)) == "1"
    for model in (tied, nn.Sequential(nn.Linear(3, 2), nn.Tanh()), nn.PReLU()):
        with pytest.raises(InputError, match="laplace needs"):
            laplace.last_layer(model, torch.randn(2, 3))


def test_all_methods_leaves_it_out_where_the_network_does_not_suit(tmp_path):
    experiment = with_own_network(tmp_path)
    code = (tmp_path / "net.py").read_text()
    (tmp_path / "net.py").write_text(code.replace("return self.fc", "return 2 * self.fc"))
    with pytest.raises(InputError, match=r"ensemble\.methods: laplace needs"):
        pipeline.prepare(experiment.override({"ensemble.methods": ["laplace"]}))
    plan = pipeline.prepare(experiment.override({"ensemble.methods": "all"}))[0]
    assert plan.experiment.ensemble.methods == [name for name in METHODS if name != "laplace"]
    assert "The method laplace is left out" in "".join(plan.notes)


@pytest.mark.slow_cases
@pytest.mark.parametrize("target", ["kind", "grams"])
def test_it_is_scored_and_exported_and_test_rows_change_no_weight(tmp_path, target):
    table = birds().assign(set=["train"] * 60 + ["val"] * 15 + ["test"] * 15)
    exported = []
    for name, rows in (
        ("first", table),
        ("second", table.assign(eggs=[*table["eggs"][:75], *[0] * 15])),
    ):
        (root := tmp_path / name).mkdir()
        experiment = on_table(root, rows, target=target, split_column="set")
        brief = {"ensemble.methods": ["laplace"], "train.epochs": 4, "swag.epochs": 1}
        results = run_here(experiment.override(brief), root / "run")
        exported.append(Predictor.load(export(root / "run", root / "model")))
    assert exported[0].bundle.members == exported[1].bundle.members
    scored = mean_of(RunFolder(root / "run").read_scored("laplace", m).prediction for m in (0, 1))
    found = exported[1].predict(rows[75:])
    assert found.draws == 6
    torch.testing.assert_close(
        found.mean.sort(0).values, scored.mean[:15].sort(0).values, rtol=1e-4, atol=1e-5
    )
    passes = results.query("metric == 'forward_passes' and members == 1")["value"].item()
    assert 1 < passes < 1.2
