import pytest
import torch
from torch import nn

from members.networks import built_for
from members.nn.models import assign, parameters_of
from members.posteriors.base import Base, checksums_of


def network(outputs=3):
    model = nn.Sequential(nn.Embedding(256, 128), nn.Linear(128, 128), nn.Linear(128, outputs))
    model[:2].requires_grad_(False)
    return model


def base_of(model):
    return Base.of({n: w.data for n, w in parameters_of(model).items() if not w.requires_grad})


@pytest.mark.parametrize(("outputs", "is_skipped"), [(3, True), (128, False)])
def test_only_stored_weights_go_without_random_numbers(outputs, is_skipped):
    shapes = {name: weight.shape for name, weight in base_of(network()).tensors.items()}
    model = built_for(lambda: network(outputs), shapes)
    assert [bool(layer.weight.any()) for layer in model] == [not is_skipped] * 2 + [True]


def test_networks_share_a_base_until_one_is_given_other_weights():
    base, first, second = base_of(network()), network(), network()
    for model in (first, second):
        base.share_with(model, torch.device("cpu"))
    assert first[0].weight.data_ptr() == second[0].weight.data_ptr()
    assign(parameters_of(first), {"0.weight": torch.ones(256, 128)})
    assert first[0].weight.eq(1).all() and second[0].weight.equal(base.tensors["0.weight"])
    assert base.checksums.keys() - base.matching(parameters_of(first)) == {"0.weight"}
    base.load_into(first)
    assert checksums_of(base_of(first).tensors) == base.checksums
