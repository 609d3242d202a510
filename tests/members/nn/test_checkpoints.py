import io
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from members.errors import InputError
from members.nn.checkpoints import choose_weights
from members.nn.models import buffers_of, parameters_of
from tests.members.cases import Tied, normed_mlp


def saved(content):
    file = io.BytesIO()
    torch.save(content, file)
    return file.getvalue()


def prefixed(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize("build", [normed_mlp, Tied])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: dict(reversed(state.items())),
        lambda state: {"epoch": 3, "model_state_dict": state, "optimizer": {"lr": 0.1}},
        lambda state: {"net": state, "best": np.float64(1), "args": Namespace(out=Path("a"))},
        lambda state: prefixed(state, "_orig_mod.module."),
        lambda state: {"state_dict": prefixed(state, "net.") | {"loss.weight": torch.ones(3)}},
    ],
)
def test_weights_are_found_as_training_scripts_save_them(build, wrap):
    trained = build()
    found = choose_weights(build(), saved(wrap(trained.state_dict())), "a.pt").weights
    torch.testing.assert_close(found, parameters_of(trained) | buffers_of(trained), rtol=0, atol=0)


@pytest.mark.parametrize("dropped", ["embed.weight", "head.weight"])
def test_a_tied_weight_may_be_stored_under_either_name(dropped):
    trained = Tied()
    state = {name: w for name, w in trained.state_dict().items() if name != dropped}
    found = choose_weights(Tied(), safetensors.torch.save(state), "a.safetensors").weights
    assert torch.equal(found["embed.weight"], trained.embed.weight)


class Runs:
    def __reduce__(self):
        return pytest.fail, ("the checkpoint's code ran",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (saved(nn.Linear(4, 2).state_dict()), r"'weight' is \[3, 4\] in the network and \[2, 4\]"),
        (saved({"weight": torch.zeros(3, 4)}), "'bias' is missing from a.pt"),
        (saved(nn.Linear(4, 3)), r"holds a torch.nn.*Linear, .* with torch.save\(model.state_dict"),
        (saved(Runs()), "which would run code"),
        (saved([1, 2]), "holds no state dict"),
        (saved(nn.Linear(4, 3).state_dict())[:300], "a.pt is damaged"),
    ],
    ids=range(6),
)
def test_any_other_file_is_refused_with_the_cause(content, message):
    with pytest.raises(InputError, match=message):
        choose_weights(nn.Linear(4, 3), content, "a.pt")


def constant(value):
    return {"weight": torch.full((3, 4), float(value)), "bias": torch.zeros(3)}


FLAT = prefixed(constant(1), "model.") | prefixed(constant(2), "ema.")
NESTED = {"state_dict_ema": constant(2), "state_dict": prefixed(constant(1), "module.")}


@pytest.mark.parametrize(
    ("content", "prefix", "value", "taken", "others"),
    [
        (FLAT, None, 2, "ema", ["model"]),
        (FLAT, "model", 1, "model", ["ema"]),
        ({"model": FLAT}, "model.", 1, "model.model", ["model.ema"]),
        (NESTED, None, 1, "state_dict.module", ["state_dict_ema"]),
        (NESTED, "state_dict", 1, "state_dict.module", ["state_dict_ema"]),
        (NESTED, "state_dict_ema", 2, "state_dict_ema", ["state_dict.module"]),
        (constant(1) | {"ema": constant(2)}, None, 1, "", ["ema"]),
        (constant(1) | prefixed(constant(2), "ema."), "", 1, "", ["ema"]),
        (
            {"student": constant(1), "optimizer": {0: {"step": torch.ones(1)}}},
            None,
            1,
            "student",
            [],
        ),
    ],
)
def test_one_of_several_sets_is_chosen_and_named(content, prefix, value, taken, others):
    choice = choose_weights(nn.Linear(4, 3), saved(content), "a.pt", prefix)
    torch.testing.assert_close(choice.weights, constant(value))
    assert (choice.prefix, choice.others) == (taken, others)


@pytest.mark.parametrize(
    ("prefix", "message"), [("em", 'no weights under "em"'), ("net", "several sets")]
)
def test_a_prefix_must_name_one_set(prefix, message):
    with pytest.raises(InputError, match=f'{message}.* one of "net.ema", "net.model"'):
        choose_weights(nn.Linear(4, 3), saved({"net": FLAT}), "a.pt", prefix)
