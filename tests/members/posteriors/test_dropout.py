import pytest
import torch
from torch import nn

from members import Posterior
from members.errors import InputError
from members.inference.draws import average_draws
from members.networks import Network
from members.posteriors.dropout import DropoutPosterior, add_dropout, dropped_layers


@pytest.mark.parametrize("layer", [nn.Linear(3, 3), nn.Conv2d(3, 3, 1)], ids=["linear", "conv"])
def test_thinned_weights_predict_as_dropout_in_training_mode_does(layer):
    shape = (3,) if isinstance(layer, nn.Linear) else (3, 2, 2)
    model, inputs = nn.Sequential(layer, nn.Flatten()), 4 * torch.randn(1, *shape)
    thinned = DropoutPosterior(Posterior.from_model(model), {"0": 0.3})
    found = average_draws(model, thinned, [inputs], thinned.draw_keys(0, 0, range(1500)))
    add_dropout(model, {"0": 0.3})
    with torch.no_grad():
        each = model(inputs.expand(20_000, *shape)).softmax(-1).double()
        assert model.eval()(inputs.expand(9, *shape)).var(0).max() < 1e-10
    torch.testing.assert_close(found.mean[0], each.mean(0), atol=0.02, rtol=0)
    torch.testing.assert_close(found.variance[0], each.var(0), atol=0.001, rtol=0.2)


@pytest.mark.parametrize(
    ("name", "rates", "added"),
    [
        ("cnn", {"layer2.conv": 0.1, "layer3.conv": 0.1, "fc": 0.1}, True),
        ("mlp", {"layer2": 0.1, "fc": 0.1}, True),
        ("vgg16", {"dense1.1": 0.5, "dense2.1": 0.5}, False),
    ],
)
def test_a_networks_own_dropout_is_used_or_else_some_is_added(name, rates, added):
    model = Network(name, (1, 8, 8), 3).build()
    assert dropped_layers(model, torch.zeros(2, 1, 8, 8), 0.1) == (rates, added)


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        (nn.ReLU(), ({"3": 0.4}, False)),
        (nn.Flatten(), ({"3": 0.4}, False)),
        (nn.Tanh(), ({"3": 0.1}, True)),
    ],
)
def test_own_dropout_counts_through_a_layer_that_commutes_with_it(between, expected):
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.4), between, nn.Linear(2, 2))
    assert dropped_layers(model, torch.zeros(2, 2), 0.1) == expected


def test_a_layer_beside_a_dropout_or_with_a_tied_weight_is_left_alone():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.drop = nn.Embedding(5, 4), nn.Dropout(0.2)
            self.fed, self.beside, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 5)
            self.head.weight = self.embed.weight

        def forward(self, tokens):
            x = self.embed(tokens)
            return self.head(self.drop(self.fed(self.drop(x)) + self.beside(x)))

    assert dropped_layers(Net(), torch.arange(2), 0.1) == ({"fed": 0.2}, False)
    with pytest.raises(InputError, match="after the network's first layer"):
        dropped_layers(nn.Sequential(nn.Linear(2, 2)), torch.zeros(2, 2), 0.1)
