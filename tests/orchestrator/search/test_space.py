import re
import sys

import pytest

from members.errors import InputError
from orchestrator import Experiment, tune
from orchestrator.data import load_dataset
from orchestrator.search.axes import grid_of, with_checked_space
from orchestrator.search.space import Space
from tests.orchestrator.cases import SEARCH, TINY


def space_of(overrides, base=TINY):
    experiment = base.override(overrides)
    return Space(with_checked_space(experiment), load_dataset(experiment.data, 0, test=False))


def rates_of(space):
    return [candidate["swag.lr"] for candidate in space.candidates([])]


def test_without_a_tune_section_the_space_surrounds_the_default_setting():
    space = space_of({}, Experiment())
    assert rates_of(space) == [0.0125, 0.025, 0.05, 0.1]
    assert (space.tune.rank, space.tune.scale) == ([0, 5, 10], [0.25, 0.5, 1.0])
    assert space.tune.branchout == ["conv1", "layer2", "layer3", "fc"]
    assert (space.plan.rank, space.plan.experiment.swag.branchout) == (10, "conv1")


def test_a_network_with_one_large_module_is_searched_inside_it():
    overrides = {"model.name": "torchvision:mobilenet_v2", "swag.branchout": None}
    first, *middle, last = space_of(overrides).tune.branchout
    assert (first, last) == ("features", "classifier")
    assert [bool(re.fullmatch(r"features\.\d+", point)) for point in middle] == [True, True]


def test_an_axis_that_is_left_out_keeps_its_value():
    space = space_of({"tune.rank": [1, 2]})
    assert rates_of(space) == [0.05]
    slices = [tuple(one.values()) for one in space.variant({}).slices("multiswag")]
    assert slices == [(1, "layer2", 0.5), (2, "layer2", 0.5)]


def test_ranges_become_points():
    space = space_of(
        {
            "swag.epochs": 16,
            "tune.lr": {"min": 0.001, "max": 0.1, "points": 3},
            "tune.rank": {"min": 2, "max": 64, "points": 6},
            "tune.scale": {"min": 0, "max": 1, "points": 3},
            "tune.branchout": {"min": "layer2", "max": "fc", "points": 3},
        }
    )
    assert rates_of(space) == [0.001, 0.01, 0.1]
    assert (space.tune.rank, space.tune.scale) == ([2, 4, 8, 16], [0, 0.5, 1])
    assert space.tune.branchout == ["layer2", "layer3", "fc"]


@pytest.mark.parametrize(
    ("key", "expected"),
    [("train.batch_size", [64, 1024, 16384]), ("train.momentum", [0.99995, 0.99999])],
)
def test_the_ends_of_a_range_are_tried_as_given(key, expected):
    span = {"min": expected[0], "max": expected[-1], "points": 3}
    checked = with_checked_space(TINY.override({"tune.space": {key: span}}))
    assert grid_of(checked.tune.space[key]) == expected


def test_random_rates_are_seeded_even_in_the_logarithm_and_grow_with_the_budget():
    random = {
        "tune.search": "random",
        "ensemble.methods": ["multiswag"],
        "tune.lr": {"min": 1e-4, "max": 1.0},
    }
    few, many = (rates_of(space_of(random | {"tune.trials": count})) for count in (3, 400))
    assert few == many[:3] != rates_of(space_of(random | {"tune.trials": 3, "seed": 1}))
    assert all(1e-4 <= lr <= 1 for lr in many)
    assert sum(lr < 0.01 for lr in many) == pytest.approx(200, abs=35)


def test_a_budget_cuts_a_grid():
    assert rates_of(space_of({"tune.lr": [0.3, 0.1, 0.2], "tune.trials": 2})) == [0.3, 0.1]
    assert rates_of(space_of({"tune.lr": {"min": 0.1, "max": 0.3}, "tune.trials": 2})) == [0.1, 0.3]


def test_the_trunk_costs_once_and_the_branch_once_a_draw():
    variant = space_of(
        {"model.name": "mlp", "swag.branchout": None, "tune.branchout": ["layer1", "fc"]}
    ).variant({})
    costs = {one["swag.branchout"]: variant.cost(one) for one in variant.slices("multiswag")}
    assert costs == pytest.approx({"layer1": 7, "fc": 1 + 6 * 10 / (64 + 128 + 10)})


@pytest.mark.parametrize(
    ("overrides", "rungs"),
    [
        ({"swag.epochs": 15}, [5, 10]),
        ({"swag.epochs": 3}, [2]),
        ({"swag.epochs": 2}, []),
        ({"swag.epochs": 6, "swag.snapshot_every": 8}, [4]),
        ({"tune.early_stop": False}, []),
    ],
)
def test_rungs_come_after_two_snapshots_and_before_the_end(overrides, rungs):
    assert space_of(overrides).trials({})[0].rungs == rungs


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"tune.branchout": ["layer9"]}, "tune.branchout: 'layer9' is not a branchout point"),
        ({"tune.branchout": {"min": "fc", "max": "layer1"}}, "'fc' does not precede 'layer1'"),
        ({"tune.lr": {"min": 0.1, "max": 0.01}}, "tune.lr: min must be below max"),
        ({"tune.lr": {"low": 0.1, "max": 1.0}}, "tune.lr: a range has min, max"),
        ({"tune.lr": {"min": 0, "max": 1}}, "min: Input should be greater than 0"),
        ({"tune.rank": {"min": 1, "max": "x"}}, "max: Input should be a valid integer"),
        ({"tune.branchout": {"min": 1, "max": 3}}, "min: Input should be a valid string"),
        ({"tune.lr": [0.1, 0]}, "tune.lr: should be greater than 0"),
        ({"tune.lr": 0.1}, "tune.lr: should be a valid list"),
        ({"tune.search": "bayes"}, "tune.search: should be 'grid', 'random' or 'optuna'"),
        ({"tune.max_cost": 1}, "tune.max_cost: the cheapest branchout costs"),
        ({"data.validation_fraction": 0}, "a search needs validation rows"),
    ],
)
def test_a_bad_space_is_refused_before_ray_and_the_folder(no_ray, tmp_path, overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        tune(SEARCH.override(overrides), tmp_path / "search")
    assert not (tmp_path / "search").exists()


def test_without_optuna_the_command_that_installs_it_is_given(command, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    code, _, err = command("tune", "demo", "--set", "tune.search=optuna")
    assert code == 2
    assert err == "error: tune.search: Optuna is not installed; run `pip install optuna`\n"
    assert not list(tmp_path.iterdir())
