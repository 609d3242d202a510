import re

import pytest
import torch

from members.errors import InputError
from orchestrator import Experiment, run
from orchestrator.pipeline import prepare
from tests.orchestrator.cases import TINY


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"swag.branchout": "layer9"}, "swag.branchout: 'layer9' is not a branchout point"),
        ({"swag.epochs": 1}, "swag.epochs, swag.snapshot_every: SWAG needs at least 2 snapshots"),
        ({"swag.snapshot_every": 9}, "with a snapshot every 9 batches give 1"),
        ({"swag.epochs": 10**7, "swag.rank": 10**7}, "lower rank or a later branchout"),
        ({"model.name": "torchvision:alexnet"}, "alexnet cannot take images of 8×8"),
        ({"data.source": "nowhere"}, "data.source:"),
    ],
)
def test_what_cannot_work_is_refused_before_ray_and_the_folder(
    no_ray, tmp_path, overrides, message
):
    with pytest.raises(InputError, match=re.escape(message)):
        run(TINY.override(overrides), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_phases_are_equally_long_and_start_where_pretraining_ends():
    recipes = prepare(TINY.override({"train.lr": 0.2, "swag.lr": 0.03}))[0].recipes
    pretrain, anneal, swag = recipes.values()
    assert (pretrain.schedule(0), pretrain.schedule(0.95)) == (0.2, 0.1)
    assert (anneal.schedule(0), anneal.schedule(1)) == (0.1, 0)
    assert {swag.schedule(done) for done in (0, 0.5, 0.99)} == {0.03}
    assert (anneal.epochs, anneal.first_epoch) == (swag.epochs, swag.first_epoch) == (4, 2)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"train.lr": 0.1, "swag.lr": 0.05, "swag.scale": 0.5, "train.batch_size": 32}),
        ({"swag": {"rank": 0}}, {"swag.scale": 1}),
        ({"swag": {"scale": 0}}, {"swag.scale": 0}),
        ({"train": {"optimizer": "adam"}}, {"swag.optimizer": "adam", "swag.lr": 0.0005}),
        ({"train": {"optimizer": "adam"}, "swag": {"optimizer": "sgd"}}, {"swag.lr": 0.05}),
    ],
)
def test_defaults_follow_the_other_settings_and_resolving_twice_changes_nothing(settings, expected):
    resolved = prepare(Experiment(**settings))[0].experiment
    assert expected.items() <= resolved.flat().items()
    assert prepare(resolved)[0].experiment.flat() == resolved.flat()


def test_only_the_phases_that_the_methods_need_are_planned():
    alone = TINY.override({"ensemble.methods": ["deep_ensemble"], "swag.epochs": 1})
    assert list(prepare(alone)[0].recipes) == ["pretrain", "anneal"]


@pytest.mark.parametrize(
    ("changes", "replays"),
    [({}, True), ({"model.params": {"width": 2048}}, False), ({"model.name": "cnn"}, False)],
)
def test_a_cpu_replays_only_the_steps_of_small_dense_networks(changes, replays):
    plan = prepare(TINY.override({"model.name": "mlp"} | changes))[0]
    assert plan.replays_on(torch.device("cpu")) == replays
    assert plan.replays_on(torch.device("cuda"))


@pytest.mark.parametrize(
    ("changes", "autocasts"),
    [
        ({}, True),
        ({"train.autocast": False}, False),
        ({"data.image_size": 8}, False),
        ({"model.name": "mlp"}, False),
        ({"model.name": "mobilenetv2"}, False),
    ],
)
def test_a_cpu_trains_only_large_built_in_convolutions_in_bfloat16(monkeypatch, changes, autocasts):
    large = {"data.image_size": 32, "train.batch_size": 16, "swag.branchout": None}
    plan = prepare(TINY.override(large | changes))[0]
    for has_it in (False, True):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda has_it=has_it: has_it)
        assert plan.autocasts_on(torch.device("cpu")) == (autocasts and has_it)
