import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import models

from members.errors import InputError
from members.networks import ADAPTED, BUILT_IN, Network, check_name, is_pretrained, published_format

# These differ only in size from one that is tried, and the next two tests check their sizes.
LARGER = {"preresnet110", "preresnet164", "resnet152", "wideresnet28_10"}


@pytest.mark.parametrize("name", sorted({*BUILT_IN, *ADAPTED, "torchvision:googlenet"} - LARGER))
def test_every_weight_takes_part_in_the_logits(name):
    shape = (5,) if name == "tabular" else (1, 17, 17)
    model = Network(name, shape, 7, small_stem=True, scaling=[(0, 0.0, 1.0)]).build()
    logits = model(torch.randn(2, *shape))
    logits.square().sum().backward()
    assert logits.shape == (2, 7)
    assert all(weight.grad is not None for weight in model.parameters())


@pytest.mark.parametrize("depth", [8, 20, 56, 110, 164])
def test_a_preresnet_is_as_deep_as_its_name(depth):
    model = Network(f"preresnet{depth}", (3, 32, 32), 10).build()
    layers = [n for n, w in model.named_parameters() if w.ndim > 1 and "shortcut" not in n]
    assert len(layers) == depth
    assert list(dict(model.named_children())) == ["conv1", "layer1", "layer2", "layer3", "bn", "fc"]


@pytest.mark.parametrize(
    ("name", "classes", "weights"),
    [
        ("preresnet20", 10, 272_282),
        ("wideresnet28_10", 10, 36_479_194),
        ("vgg16", 10, 14_714_688 + 2 * 513 * 512 + 513 * 10),
        ("mobilenetv2", 1000, 3_504_872),
        ("densenet161", 1000, 28_681_000),
        ("resnet50", 1000, 25_557_032),
        ("resnet152", 1000, 60_192_808),
    ],
)
def test_networks_have_their_published_numbers_of_weights(name, classes, weights):
    with torch.device("meta"):
        model = Network(name, (3, 32, 32), classes).build(device="meta")
    assert sum(weight.numel() for weight in model.parameters()) == weights


@pytest.mark.parametrize(
    ("name", "small_stem", "layer", "side"),
    [
        ("torchvision:resnet18", True, "layer1", 32),
        ("torchvision:resnet18", False, "layer1", 8),
        ("mobilenetv2", True, "features.2", 32),
        ("torchvision:mobilenet_v2", True, "features.2", 8),
    ],
)
def test_the_small_stem_keeps_a_cifar_images_resolution(name, small_stem, layer, side):
    model, sides = Network(name, (3, 32, 32), 10, small_stem).build(), []
    model.get_submodule(layer).register_forward_hook(lambda _, x, y: sides.append(y.shape[2:]))
    model(torch.randn(2, 3, 32, 32))
    assert sides == [(side, side)]


@pytest.mark.parametrize(
    ("name", "asked", "expected"),
    [
        ("torchvision:resnet18", None, False),
        ("torchvision:resnet18", True, True),
        ("torchvision:resnet18.DEFAULT", None, True),
        ("timm:resnet18", None, True),
        ("timm/resnet18.a1_in1k", None, True),
        ("timm:resnet18.a1_in1k", False, False),
        ("timm/net.py:build", None, False),
    ],
)
def test_the_name_says_whether_weights_are_published_ones(name, asked, expected):
    assert is_pretrained(name, asked) is expected


@pytest.mark.parametrize("size", [(300, 200), (101, 333), (224, 224)])
@pytest.mark.parametrize("name", ["torchvision:resnet50.DEFAULT", "timm:resnet18.a1_in1k"])
def test_published_preprocessing_is_the_publishers_own(name, size):
    import timm

    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8))
    if name.startswith("timm"):
        config = timm.get_pretrained_cfg("resnet18.a1_in1k").to_dict()
        theirs = timm.data.create_transform(**timm.data.resolve_data_config(config))
    else:
        theirs = models.ResNet50_Weights.DEFAULT.transforms()
    form = published_format(name)
    ours = (form.pixels([image])[0] - np.array(form.mean)) / np.array(form.std)
    np.testing.assert_allclose(ours, theirs(image).permute(1, 2, 0), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm:resnet19", "choose from .*resnet18"),
        ("timm:resnet18.best", "choose from .*resnet18.a1_in1k"),
        ("timm:local-dir:/somewhere", "timm has no network"),
        ("torchvision:resnet18.BEST", "choose from IMAGENET1K_V1"),
    ],
)
def test_an_unknown_library_network_or_tag_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        check_name(name)


@pytest.mark.parametrize("name", ["resnet", "torchvision:resnet19", "torchvision:fcn_resnet50"])
def test_an_unknown_network_lists_the_known_ones(name):
    with pytest.raises(InputError, match=r"choose from .*resnet(8|18)"):
        check_name(name)
