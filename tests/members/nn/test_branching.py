import pytest
import torch
from torch import nn

from members import SWAG
from members.errors import InputError
from members.networks import Network
from members.nn.branching import describe_points, observed_order, traced_order
from tests.members.cases import Attending, HeadFirst, Tied, normed_mlp, wander


@pytest.mark.parametrize("example", [None, torch.randn(2, 4)])
def test_a_branchout_follows_execution_and_not_declaration(example):
    posterior = wander(HeadFirst(), branchout="norm", example_inputs=example)
    assert list(posterior.variance) == ["norm.weight", "norm.bias", "head.weight", "head.bias"]


@pytest.mark.parametrize("example", [None, torch.tensor([0, 1])])
def test_a_weight_tied_across_the_branchout_belongs_to_the_trunk(example):
    posterior = wander(Tied(), branchout="head", example_inputs=example)
    assert list(posterior.variance) == ["head.bias"]


@pytest.mark.parametrize("example", [None, torch.randn(2, 3, 4)])
def test_a_bare_parameter_is_placed_where_it_is_used(example):
    posterior = wander(Attending(), branchout="head", example_inputs=example)
    assert list(posterior.variance) == ["head.weight", "head.bias", "sharpness"]


def test_an_unknown_branchout_lists_the_valid_ones():
    with pytest.raises(InputError, match=r"did you mean 'head'.*head, norm, trunk, trunk\.0"):
        SWAG(HeadFirst(), branchout="haed")


def test_a_branch_with_nothing_to_sample_is_refused():
    model = normed_mlp()
    model[7].requires_grad_(False)
    with pytest.raises(InputError, match="nothing to sample"):
        SWAG(model, branchout="7")


@pytest.mark.parametrize(
    "name", ["preresnet20", "torchvision:resnet18", "torchvision:mobilenet_v2"]
)
def test_tracing_and_watching_agree(name):
    model = Network(name, (3, 32, 32), 4).build()
    traced, watched = traced_order(model), observed_order(model, torch.randn(2, 3, 32, 32))
    assert traced.parameters == watched.parameters
    assert traced.points == watched.points


def test_shares_of_weights_and_operations_match_a_count_by_formula():
    class Listed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(4, 10, bias=False)
            self.blocks = nn.ModuleList([nn.Linear(10, 5), nn.Linear(5, 2, bias=False)])

        def forward(self, x):
            return self.blocks[1](self.blocks[0](self.first(x)))

    points = describe_points(Listed(), torch.randn(3, 4))
    assert [point.name for point in points] == ["first", "blocks", "blocks.0", "blocks.1"]
    assert [point.weights for point in points] == [105, 65, 65, 10]
    assert [point.operation_share for point in points] == pytest.approx([1, 0.6, 0.6, 0.1])
