import pytest
import torch

from members.errors import InputError
from members.networks import BUILT_IN, build_network


@pytest.mark.parametrize("name", [*BUILT_IN, "torchvision:resnet18", "torchvision:googlenet"])
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32)])
def test_every_weight_takes_part_in_the_logits(name, shape):
    model = build_network(name, shape, 7)
    logits = model(torch.randn(2, *shape))
    logits.square().sum().backward()
    assert logits.shape == (2, 7)
    assert all(weight.grad is not None for weight in model.parameters())


@pytest.mark.parametrize("depth", [8, 20, 56, 110, 164])
def test_a_preresnet_is_as_deep_as_its_name(depth):
    model = build_network(f"preresnet{depth}", (3, 32, 32), 10)
    layers = [n for n, w in model.named_parameters() if w.ndim > 1 and "shortcut" not in n]
    assert len(layers) == depth
    assert list(dict(model.named_children())) == ["conv1", "layer1", "layer2", "layer3", "bn", "fc"]


def test_preresnet20_has_the_published_number_of_weights():
    model = build_network("preresnet20", (3, 32, 32), 10)
    assert sum(weight.numel() for weight in model.parameters()) == 272_282


@pytest.mark.parametrize(("small_stem", "side"), [(True, 32), (False, 8)])
def test_the_small_stem_keeps_a_cifar_images_resolution(small_stem, side):
    model, shapes = build_network("torchvision:resnet18", (3, 32, 32), 10, small_stem), []
    model.layer1.register_forward_hook(lambda _, x, y: shapes.append(y.shape))
    model(torch.randn(2, 3, 32, 32))
    assert shapes == [(2, 64, side, side)]


@pytest.mark.parametrize("name", ["resnet", "torchvision:resnet19", "torchvision:fcn_resnet50"])
def test_an_unknown_network_lists_the_known_ones(name):
    with pytest.raises(InputError, match=r"choose from .*resnet(8|18)"):
        build_network(name, (3, 32, 32), 10)
