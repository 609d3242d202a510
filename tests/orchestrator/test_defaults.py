import numpy as np
import pandas as pd
import pytest
import torch

from members.batches import Vectors
from members.likelihoods import Gaussian
from members.priors import choose_precision
from orchestrator import Experiment, workflow
from orchestrator.defaults import resolved
from orchestrator.plan import data_of
from tests.orchestrator.cases import birds, run_here


def test_noise_gets_a_stronger_prior_than_a_precise_table():
    few, many = torch.randn(200, 2), torch.randn(80, 20)
    precise, noise = (
        choose_precision(Vectors(*table, 16), Gaussian(), steps=200, lr=0.01, seed=0)
        for table in ((few, few[:, 0].abs() + 0.02 * torch.randn(200)), (many, torch.randn(80)))
    )
    assert precise < 10 < noise


def test_a_resumed_run_keeps_the_prior_that_it_chose(tmp_path, monkeypatch):
    birds().to_csv(tmp_path / "a.csv")
    experiment = Experiment(data={"source": tmp_path / "a.csv"})
    for choice in (80, 1):
        monkeypatch.setattr("orchestrator.defaults.choose_precision", lambda *_, c=choice: c)
        with workflow.opened(experiment, tmp_path / "run") as steps:
            assert steps.plan.experiment.train.weight_decay == pytest.approx(80 / 65, rel=0.01)
    assert workflow.prepare(steps.folder.experiment)[0].experiment == steps.plan.experiment


@pytest.mark.parametrize("rows", [200, 5000, 60_000, 720_000])
def test_any_table_gets_thousands_of_steps_and_enough_snapshots(tmp_path, rows):
    birds().to_csv(tmp_path / "a.csv")
    experiment = Experiment(data={"source": tmp_path / "a.csv"}, train={"weight_decay": 0})
    data = data_of(experiment)
    data.sizes["train"] = rows
    found = resolved(experiment, data)
    batches = rows / found.train.batch_size
    assert 1000 < found.train.epochs * batches < 9000
    assert 35 < found.swag.epochs * batches / found.swag.snapshot_every < 45
    assert (found.model.name, found.train.clip_norm, found.evaluate.shifts) == ("mlp", 1, [])


def test_a_target_that_grows_steeply_trains_with_sgd_as_it_is_given(tmp_path):
    """Unclipped, SGD at 0.01 runs away on such a table."""
    speed = np.random.default_rng(0).uniform(0.125, 0.45, 300)
    table = pd.DataFrame({"speed": speed, "drag": 0.02 * np.exp(18 * speed)})
    table.to_csv(tmp_path / "a.csv")
    experiment = Experiment(
        data={"source": tmp_path / "a.csv"},
        train={"optimizer": "sgd", "epochs": 60},
        ensemble={"members": 1},
    )
    results = run_here(experiment, tmp_path / "run")
    assert results.query("metric == 'rmse'")["value"].max() < 0.25 * table["drag"].std()
