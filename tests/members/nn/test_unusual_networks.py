"""Networks that plain PyTorch trains, through SWAG, a saved posterior and a mixture."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from members import SWAG, Mixture, Posterior
from members.errors import InputError
from members.networks import Network
from members.nn.models import evaluating

INPUTS = torch.linspace(-2, 2, 24).view(6, 4)


class Net(nn.Module):
    def __init__(self, middle=None, run=lambda net, hidden: net.middle(hidden), **buffers):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(4, 4), middle or nn.Tanh(), nn.Linear(4, 3)
        self.run = run
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=name != "passing")

    def forward(self, x):
        return self.last(self.run(self, self.first(x)))


class Merging(nn.Linear):
    def train(self, mode=True):
        self.weight.data += float(self.training) - float(mode)
        return super().train(mode)


def collected(model, branchout=None):
    swag, optimizer = SWAG(model, 2, branchout), torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(INPUTS), torch.arange(6) % 3).backward()
        optimizer.step()
        swag.collect()
    return swag.posterior()


@pytest.mark.filterwarnings("ignore:.*cannot be split")
@pytest.mark.parametrize("branchout", [None, "last"])
@pytest.mark.parametrize(
    "build",
    [
        lambda: Net(nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(4))),
        lambda: Net(nn.BatchNorm1d(4), lambda net, x: net.middle(input=x)),
        lambda: Net(nn.Linear(4, 4, dtype=torch.cfloat), lambda n, x: n.middle(x.cfloat()).abs()),
        lambda: Net(run=lambda net, x: x * net.gain[0], gain=torch.ones(4).expand(2, 4)),
        lambda: Net(run=lambda net, x: (net.passing @ x.T).T, passing=torch.eye(4).to_sparse()),
        lambda: Net(run=lambda net, x: x[..., None].squeeze()),
    ],
    ids=["lazy", "keyword", "complex", "expanded", "sparse", "squeeze"],
)
def test_a_lone_row_is_predicted_as_it_is_in_a_batch(tmp_path, build, branchout):
    collected(model := build(), branchout).save(tmp_path / "posterior")
    mixture, rows = Mixture([tmp_path / "posterior"]), [(INPUTS, None)]
    whole, alone = (mixture.predict(model, INPUTS, 3, rows, batch_size=n) for n in (None, 1))
    torch.testing.assert_close(alone.mean, whole.mean)
    assert whole.epistemic.max() > 0


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Net(adjacency=torch.eye(4).to_sparse()), "'adjacency' is a sparse tensor"),
        (lambda: Net(nn.LazyLinear(4), lambda _, x: x), "'middle.weight' belongs to a lazy layer"),
        (lambda: Net(Merging(4, 4)), r"train\(\) and eval\(\) changes 'middle.weight'"),
        pytest.param(
            lambda: Net(torch.jit.script(nn.BatchNorm1d(4))),
            "hides the batch norm 'middle'",
            marks=pytest.mark.torchscript,
        ),
        pytest.param(
            lambda: Net(torch.jit.script(nn.Linear(4, 4))),
            "hides the order",
            marks=pytest.mark.torchscript,
        ),
        (lambda: Net(phase=torch.ones(1, dtype=torch.cdouble)), "'phase' is torch.complex128"),
    ],
)
def test_what_cannot_work_is_refused_with_the_cause(build, message):
    with pytest.raises(InputError, match=message):
        collected(build(), "last").to_bytes()


def test_a_networks_own_train_is_called_when_evaluation_ends():
    model = Merging(4, 4)
    nn.init.zeros_(model.weight)
    with evaluating(model):
        assert model.weight.all()
    assert not model.weight.any()


def posterior_of(snapshots, rank):
    model = nn.ParameterDict({"w": snapshots[0].clone()})
    swag = SWAG(model, rank)
    for snapshot in snapshots:
        model["w"].data = snapshot
        swag.collect()
        swag.load_state_dict(swag.state_dict())
    return swag.posterior()


@pytest.mark.parametrize("values", [[1, 1j, -1, -1j], [1j, -1j, 1j, -1j]])
def test_a_complex_weight_has_a_real_variance_and_draws_that_match_it(values):
    posterior = posterior_of(torch.tensor(values)[:, None].repeat(1, 20_000), rank=0)
    torch.testing.assert_close(posterior.variance["w"], torch.ones(20_000))
    drawn = posterior.sample(torch.Generator().manual_seed(0))
    parts = torch.view_as_real(drawn["w"]).double()
    assert parts.var(dim=0).tolist() == pytest.approx([0.5, 0.5], abs=0.02)
    expected = torch.distributions.Normal(0, 0.5**0.5).log_prob(parts).sum()
    assert float(posterior.log_prob(drawn)) == pytest.approx(float(expected), rel=1e-5)


def test_a_complex_variance_from_an_earlier_version_is_not_drawn_from():
    posterior = posterior_of(torch.tensor([[1j], [-1j]]), rank=2)
    with pytest.raises(InputError, match="wrong variance"):
        replace(posterior, variance={"w": torch.tensor([-1 + 0j])}).sample()


def test_a_large_whole_number_among_the_parameters_stays_exact():
    model = Net()
    model.key = nn.Parameter(torch.tensor(2**24 + 1), requires_grad=False)
    assert int(collected(model).mean["key"]) == 2**24 + 1


def test_a_lazy_network_that_has_not_run_cannot_take_a_posterior(tmp_path):
    Posterior.from_model(nn.Linear(4, 3)).save(tmp_path / "posterior")
    with pytest.raises(InputError, match="run the model once first"):
        Posterior.load(tmp_path / "posterior", nn.LazyLinear(3))
    with pytest.raises(InputError, match="run the model once first"):
        Mixture([tmp_path / "posterior"]).predict(nn.LazyLinear(3), INPUTS)


@pytest.mark.slow
def test_timms_cache_of_attention_biases_does_not_outlive_a_draw():
    model, images = (
        Network("timm:tiny_vit_5m_224", (3, 224, 224), 3).build(),
        torch.randn(1, 3, 224, 224),
    )
    with evaluating(model):
        before = model(images)
        for name, weight in model.named_parameters():
            if name.endswith("attention_biases"):
                weight.normal_(std=5)
        assert not model(images).equal(before)
