"""`model.params` and `data.params` reach the functions that they are for."""

import pytest

from members import Predictor
from members.errors import InputError
from members.networks import BUILT_IN, Network
from orchestrator import Experiment, export
from orchestrator.pipeline import prepare
from tests.orchestrator.cases import LOCAL, TINY, birds, on_table, run_here, tune_here

PROGRAM = """import torch
from torch import nn
from torch.utils.data import TensorDataset


def load(rows, seed, jitter=0.0):
    inputs = torch.randn(rows, 3)
    return TensorDataset(inputs, (inputs[:, 0] > 0).long())


def build(num_classes, hidden, bias=True):
    return nn.Sequential(nn.Linear(3, hidden.pop(), bias), nn.ReLU(), nn.LazyLinear(num_classes))
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "mine.py").write_text(PROGRAM)
    return on_table(tmp_path).override(
        {
            "data": {"source": f"{tmp_path}/mine.py:load", "params": {"rows": 50}},
            "model": {"name": f"{tmp_path}/mine.py:build", "params": {"hidden": [5]}},
            "ensemble": {"members": 1, "methods": ["deep_ensemble"]},
            "train.epochs": 1,
        }
    )


@pytest.mark.parametrize("name", sorted(BUILT_IN.keys() - {"preresnet110", "preresnet164"}))
def test_width_is_that_of_a_built_in_networks_first_layer(name):
    shape = (4,) if name == "tabular" else (1, 8, 8)
    model = Network(name, shape, 2, params={"width": 3}).build()
    assert next(len(one) for one in model.parameters() if one.ndim > 1) == 3


def test_a_users_functions_get_them_and_another_value_is_another_experiment(own, tmp_path):
    run_here(own, tmp_path / "run")
    assert sum(prepare(own)[1].sizes.values()) == 50
    Predictor.load(export(tmp_path / "run", tmp_path / "m"), trust_code=True).predict([[0.0] * 3])
    for key, value in {"model.params.bias": False, "data.params.jitter": 0.1}.items():
        changed, table = own.override({key: value}), key.rpartition(".")[0]
        with pytest.raises(InputError, match=f"different experiment .{table} is"):
            run_here(changed, tmp_path / "run")
        run_here(changed.override({"reuse": [tmp_path / "run"]}), tmp_path / key)
        assert f"it differs in {table}" in (tmp_path / key / "run.log").read_text()


@pytest.mark.slow
def test_a_search_tries_widths_and_its_winner_is_exported_at_that_width(tmp_path):
    settings = {"train.epochs": 2, "tune.space": {"model.params.width": [3, 5]}}
    trials = tune_here(on_table(tmp_path).override(settings), tmp_path / "search")
    assert trials.groupby("model.params.width")["nll"].min().nunique() == 2
    best = Experiment.load(tmp_path / "search/best.toml", ["model.params.depth=1"])
    run_here(best, tmp_path / "run")
    predictor = Predictor.load(export(tmp_path / "run", tmp_path / "model"))
    assert predictor.predict(birds(4)).mean.shape == (4, 3)
    model = predictor.bundle.network.build()
    assert model.fc.in_features == best.model.params["width"] and not hasattr(model, "layer2")


def test_a_grid_keeps_their_values(tmp_path):
    grid = {"model.params.width": [2, 4], "model.params": [{"depth": 1}], "data.label_noise": [0.2]}
    assert TINY.override({"study.grid": grid}).anchored(tmp_path).study.grid == grid


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.params.hiden": 3}, "build has no argument 'hiden'; choose from hidden, bias"),
        ({"model.params": {}}, "needs the argument 'hidden'.* model.params"),
        ({"model.params.num_classes": 3}, "multiswag gives 'num_classes' itself"),
        ({"model.params.api_key": "abc"}, "a predictor stores these values"),
        ({"data.params.row": 3}, "load has no argument 'row'; choose from rows, jitter"),
        ({"data.params.token": "***"}, "Give it again with --set data.params.token="),
        ({"data.source": "digits"}, "data.params: goes with your own datasets"),
        ({"model.name": "mlp"}, "mlp has no argument 'hidden'; choose from width, depth"),
        ({"model": {"params": {"width": 2.5}}}, "width should be a whole number from 1 to 8,192"),
        ({"data": {}, "model": {"params": {"depth": 3}}}, "'depth'; choose from width$"),
    ],
)
def test_a_wrong_one_is_refused(own, settings, message):
    with pytest.raises(InputError, match=message):
        prepare(own.override(settings | LOCAL))
