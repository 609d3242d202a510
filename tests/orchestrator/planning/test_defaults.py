import shutil

import numpy as np
import pandas as pd
import pytest
import torch

from members.errors import InputError
from orchestrator import Experiment, pipeline
from orchestrator.planning.defaults import resolved
from orchestrator.planning.loading import data_of
from tests.orchestrator.cases import birds, on_table, run_here, train_here

MLP = {"name": "mlp"}


@pytest.mark.parametrize(
    ("target", "overrides", "expected"),
    [
        ("grams", {}, (0.5, 0.01)),
        ("grams", {"train.beta_nll": 0}, (0, 0.003)),
        ("grams", {"train.optimizer": "adamw"}, (0.5, 0.003)),
        ("kind", {}, (0, 0.003)),
    ],
)
def test_beta_and_its_rate_are_for_regression(tmp_path, target, overrides, expected):
    plan, _ = pipeline.prepare(on_table(tmp_path, target=target).override(overrides))
    assert (plan.experiment.train.beta_nll, plan.experiment.train.lr) == expected


def test_beta_is_refused_for_classes(tmp_path):
    with pytest.raises(InputError, match=r"train\.beta_nll: must be 0 for classes"):
        pipeline.prepare(on_table(tmp_path).override({"train.beta_nll": 0.5}))


@pytest.mark.parametrize(("method", "tail", "same"), [("sgld", "sgld", 1), ("fge", "cyclic", 0)])
def test_beta_changes_training_but_never_a_samplers(tmp_path, method, tail, same):
    experiment = on_table(tmp_path, target="grams").override({"ensemble.members": 1})
    experiment = experiment.override({"train.lr": 0.003, "ensemble.methods": [method]})
    weights = []
    for beta in (0, 0.5):
        with pipeline.opened(
            experiment.override({"train.beta_nll": beta}), tmp_path / str(beta)
        ) as steps:
            if beta:  # From the same fork.
                others = shutil.ignore_patterns(f"{tail}.*")
                shutil.copytree(tmp_path / "0/members", tmp_path / "0.5/members", ignore=others)
            train_here(steps, 0)
            weights.append(steps.folder.read_posterior(0, tail).mean["fc.weight"])
    assert torch.equal(*weights) == same


@pytest.mark.parametrize("rows", [200, 5000, 60_000, 720_000])
def test_any_table_gets_thousands_of_steps_and_enough_snapshots(tmp_path, rows):
    birds().to_csv(tmp_path / "a.csv")
    experiment = Experiment(
        model=MLP, data={"source": tmp_path / "a.csv"}, train={"weight_decay": 0}
    )
    data = data_of(experiment)
    data.sizes["train"] = rows
    found = resolved(experiment, data)
    batches = rows / found.train.batch_size
    assert 1000 < found.train.epochs * batches < 9000
    assert 35 < found.swag.epochs * batches / found.swag.snapshot_every < 45
    assert (found.model.name, found.train.clip_norm, found.evaluate.shifts) == ("mlp", 1, [])


@pytest.mark.slow
def test_a_target_that_grows_steeply_trains_with_sgd_as_it_is_given(tmp_path):
    """Unclipped, SGD at 0.01 runs away on such a table."""
    speed = np.random.default_rng(0).uniform(0.125, 0.45, 300)
    table = pd.DataFrame({"speed": speed, "drag": 0.02 * np.exp(18 * speed)})
    table.to_csv(tmp_path / "a.csv")
    experiment = Experiment(
        data={"source": tmp_path / "a.csv"},
        train={"optimizer": "sgd", "epochs": 60},
        ensemble={"members": 1},
        evaluate={"samples": 3, "branchouts": [], "surface_points": 0},
    )
    results = run_here(experiment, tmp_path / "run")
    assert results.query("metric == 'rmse'")["value"].max() < 0.25 * table["drag"].std()
