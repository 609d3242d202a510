import shutil

import numpy as np
import pandas as pd
import pytest
import torch

from members import gaussian_loss
from members.data.batches import Vectors
from members.errors import InputError
from members.likelihoods import Categorical, Gaussian
from members.training.weight_decay_search import PRECISIONS, choose_precision
from orchestrator import Experiment, pipeline
from orchestrator.planning.defaults import resolved
from orchestrator.planning.loading import data_of
from tests.orchestrator.cases import birds, on_table, run_here, train_here

MLP = {"name": "mlp"}


def test_noise_gets_a_stronger_prior_than_a_precise_table():
    few, many = torch.randn(200, 2), torch.randn(80, 20)
    precise, noise = (
        choose_precision(Vectors(*table, 16), Gaussian(), gaussian_loss, steps=200, lr=0.01, seed=0)
        for table in ((few, few[:, 0].abs() + 0.02 * torch.randn(200)), (many, torch.randn(80)))
    )
    assert precise < 10 < noise


def test_random_classes_get_a_stronger_prior_than_separate_ones():
    few, many, likelihood = torch.randn(200, 2), torch.randn(80, 20), Categorical("ab")
    separate, noise = (
        choose_precision(Vectors(*table, 16), likelihood, likelihood.loss, 200, 0.01, seed=0)
        for table in ((few, (few[:, 0] > 0).long()), (many, torch.randint(2, (80,))))
    )
    assert separate < 5 < noise


def test_a_candidate_that_diverges_loses_without_stopping_the_pilot(monkeypatch):
    rows = Vectors(torch.randn(16, 2), torch.randn(16), 4)
    monkeypatch.setattr("members.training.weight_decay_search.PRECISIONS", (torch.inf, 3))
    assert choose_precision(rows, Gaussian(), gaussian_loss, steps=6, lr=0.01, seed=0) == 3


@pytest.mark.parametrize("target", ["kind", "grams"])
def test_either_kind_of_table_gets_its_prior_from_the_pilot(tmp_path, monkeypatch, target):
    monkeypatch.delattr("orchestrator.planning.table_defaults.USUAL_PRECISION")
    data = on_table(tmp_path, target=target).data
    plan, rows = pipeline.prepare(Experiment(data=data, model=MLP, train={"epochs": 30}))
    assert round(plan.experiment.train.weight_decay * rows.rows("train")) in PRECISIONS


def test_the_pilot_runs_on_one_thread_and_gives_the_others_back():
    def loss(outputs, targets):
        seen.add(torch.get_num_threads())
        return gaussian_loss(outputs, targets)

    seen, rows = set(), Vectors(torch.randn(16, 2), torch.randn(16), 4)
    torch.set_num_threads(2)
    try:
        choose_precision(rows, Gaussian(), loss, steps=3, lr=0.01, seed=0)
        assert (seen, torch.get_num_threads()) == ({1}, 2)
    finally:
        torch.set_num_threads(1)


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


def test_a_resumed_run_keeps_the_prior_that_it_chose(tmp_path, monkeypatch):
    birds().to_csv(tmp_path / "a.csv")
    experiment = Experiment(model=MLP, data={"source": tmp_path / "a.csv"})
    for choice in (80, 1):
        monkeypatch.setattr(
            "orchestrator.planning.table_defaults.choose_precision", lambda *_, c=choice: c
        )
        with pipeline.opened(experiment, tmp_path / "run") as steps:
            assert steps.plan.experiment.train.weight_decay == pytest.approx(80 / 65, rel=0.01)
    assert pipeline.prepare(steps.folder.experiment)[0].experiment == steps.plan.experiment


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


def test_the_pilot_says_that_it_starts_and_what_it_chose(tmp_path, monkeypatch, capsys):
    def pilot(*_):
        assert "Choosing train.weight_decay: trying 8 values" in capsys.readouterr().err
        return 80

    monkeypatch.setattr("orchestrator.planning.table_defaults.choose_precision", pilot)
    with pipeline.opened(
        Experiment(model=MLP, data=on_table(tmp_path).data), tmp_path / "run"
    ) as steps:
        assert capsys.readouterr().err.startswith("Chose train.weight_decay = 1.23\n")
    assert "train.weight_decay = 1.23" in steps.folder.log.read_text()


def test_a_batch_size_that_means_all_rows_gives_the_pilot_all_rows(tmp_path, monkeypatch):
    sizes = []
    monkeypatch.setattr(
        "orchestrator.planning.table_defaults.choose_precision",
        lambda rows, *_: sizes.append(rows.batch_size) or 1,
    )
    for size in (128, 10**9):
        pipeline.prepare(
            Experiment(model=MLP, data=on_table(tmp_path).data, train={"batch_size": size})
        )
    assert sizes == [128, 65]
