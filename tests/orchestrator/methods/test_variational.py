"""Mean-field variational inference, against a linear model's closed form and in a run."""

from itertools import islice

import pytest
import torch
from torch import nn

from members.data.batches import Vectors
from members.training.stacking import Stack
from members.training.trainer import Trainer
from orchestrator import Experiment, pipeline
from orchestrator.methods.interface import TrainingSize
from orchestrator.methods.variational import VARIATIONAL
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import contents, on_table, run_here, train_here, tune_here

ROWS = 12
ALONE = {"ensemble": {"members": 1, "methods": ["variational"]}, "train.epochs": 2}


def recipe(epochs, batches=1, train=(), **settings):
    train = {"lr": 0.1, "final_lr": 0.02, "clip_norm": 0.01, "weight_decay": 0.25} | dict(train)
    experiment = Experiment(train=train, swag={"epochs": epochs}, variational=settings)
    return VARIATIONAL.phase.recipe(experiment, TrainingSize(ROWS, batches))


@pytest.mark.parametrize(
    ("optimizer", "decay", "prior", "kl_weight"),
    [("sgd", 0.25, 3, 1), ("adamw", 0.25, 3, 0.2), ("adam", 0, 1, 1)],
)
def test_a_linear_model_reaches_the_mean_field_optimum(optimizer, decay, prior, kl_weight):
    """It has the posterior's mean, and variances 1 / diag(precision). Each output is a repeat."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(ROWS, 3, generator=generator) @ torch.tensor(
        [[1, 0.8, 0], [0, 0.4, 0], [0, 0, 0.3]]
    )
    targets = inputs.sum(1, keepdim=True) + torch.randn(ROWS, 1, generator=generator)
    train = {"optimizer": optimizer, "weight_decay": decay}
    train["final_lr"] = 0.02 if optimizer == "sgd" else 0.1
    trainer = Trainer(
        nn.Linear(3, 200, bias=False),
        Vectors(inputs, targets, ROWS // 2),
        recipe(250, 2, train, lr=0.05, initial_std=0.05, kl_weight=kl_weight),
        seed=0,
        loss=lambda f, y: (f - y).square().mean(0).sum() / 2,
    )
    list(trainer.steps())
    precision = inputs.T @ inputs / kl_weight + prior * torch.eye(3)
    mean = torch.linalg.solve(precision, inputs.T @ targets / kl_weight).flatten()
    torch.testing.assert_close(trainer.model.weight.detach().mean(0), mean, atol=0.03, rtol=0)
    variance = (2 * trainer.optimizer.log_std("weight")).exp().mean(0)
    torch.testing.assert_close(variance, 1 / precision.diag(), rtol=0.06, atol=0)
    assert variance[0] < precision.inverse()[0, 0] / 1.5, "the true marginal is wider"


def test_a_stack_goes_on_from_its_members_checkpoints_to_the_same_bits():
    data = Vectors(torch.randn(ROWS, 3), torch.arange(ROWS) % 2, 4)

    def trainers():
        torch.manual_seed(0)
        own = recipe(3, 3, {"optimizer": "adam"})
        return [Trainer(nn.Linear(3, 2), data, own, seed) for seed in range(2)]

    whole, first, second = trainers(), trainers(), trainers()
    for some, steps in ((whole, 9), (first, 4)):
        list(islice((stack := Stack(some)).steps(), steps))
        stack.unstack_optimizer()
    for one, other in zip(first, second, strict=True):
        other.restore(one.state())
    list((stack := Stack(second)).steps())
    stack.unstack_optimizer()
    for one, other in zip(whole, second, strict=True):
        torch.testing.assert_close(other.state(), one.state(), rtol=0, atol=0)


def test_an_interrupted_run_gives_the_same_bytes(tmp_path):
    experiment = on_table(tmp_path).override(ALONE | {"train.checkpoint_seconds": 0})
    for name, stop in (("whole", None), ("cut", 2.5), ("cut", None)):
        with pipeline.opened(experiment, tmp_path / name) as steps:
            train_here(steps, 0, lambda report, at=stop: report.epochs == at)
            assert bool(steps.folder.missing_phases(0, ["variational"])) == bool(stop)
    assert contents(tmp_path / "cut/members") == contents(tmp_path / "whole/members")


def test_draws_have_the_fitted_spread_and_their_own_batch_norm(every_method):
    posterior = RunFolder(every_method).read_posterior(0, "variational")
    drawn = posterior.sample_branch(0, None)["fc.weight"]
    std = posterior.variance["fc.weight"].sqrt()
    assert ((drawn - posterior.mean["fc.weight"]) / std).std() == pytest.approx(1, abs=0.05)
    assert std.median() > 2 * Experiment().variational.initial_std
    swag = RunFolder(every_method).read_posterior(0, "swag")
    assert posterior.stale_norms == swag.stale_norms != ()


def test_a_search_chooses_its_settings_and_a_run_reuses_the_winner(tmp_path, capsys):
    space = {
        "variational.initial_std": 0.3,
        "tune.space": {"variational.initial_std": [0.001, 0.3]},
    }
    tune_here(on_table(tmp_path).override(ALONE | space | {"train.epochs": 10}), tmp_path / "s")
    best = Experiment.load(tmp_path / "s/best-variational.toml")
    assert best.variational.initial_std == 0.001
    run_here(best, tmp_path / "run")
    assert "reuses pretrain, variational" in "".join(capsys.readouterr())


def test_the_plan_has_memory_for_all_that_a_step_and_its_checkpoint_hold(tmp_path):
    experiment = on_table(tmp_path).override(ALONE | {"train.optimizer": "adam"})
    with pipeline.opened(experiment, tmp_path / "run") as steps:
        plan, data = steps.plan, steps.data
    own, batches = plan.recipes["variational"], data.batches("train", plan.batch_size)
    trainer = Trainer(plan.new_network(), batches, own, seed=0, loss=data.likelihood.loss)
    next(trainer.steps())
    (fitted := trainer.optimizer).before_gradient(1)
    stored = [*fitted.weights.values(), *fitted.state.values()]
    drawn = [one for pair in fitted._drawn.values() for one in pair]
    assert plan.member_bytes >= sum(one.nbytes for one in (*stored, *stored, *drawn))
