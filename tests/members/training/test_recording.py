"""Replayed steps, against the same steps as PyTorch runs them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from members import heartbeat
from members.data.batches import Vectors
from members.likelihoods import Categorical, Gaussian, GaussianMixture, SeveralTargets
from members.likelihoods.log_mixture import LogMixture
from members.networks.small import mlp
from members.networks.tabular import tabular
from members.training import recording
from members.training.recording import Recording
from members.training.stacking import Stack
from members.training.trainer import Recipe, Trainer

MIXTURE = GaussianMixture(3.0, 2.0, components=2, nonnegative=True)
LIKELIHOODS = {
    "classes": Categorical("abc"),
    "gaussian": Gaussian(3.0, 2.0, limits=(0.5, 4.0)),
    "mixture": MIXTURE,
    "logarithmic": LogMixture(3.0, 2.0, components=2),
    "several": SeveralTargets(target_names=["a", "b"], parts=[MIXTURE, MIXTURE]),
}


def trainer(
    name, replays, rows=23, batch=8, member=0, optimizer="adam", dropout=False, device="cpu"
):
    torch.manual_seed(0)
    likelihood, features = LIKELIHOODS[name], torch.randn(rows, 3)
    if name == "classes":
        targets, loss = torch.randint(3, (rows,)), likelihood.loss
    else:
        targets = 5 * torch.rand((rows, 2) if name == "several" else rows, dtype=torch.float64)
        targets[1], loss = torch.nan, lambda *pair: likelihood.loss(*pair, beta=0.5)
    torch.manual_seed(member)
    model = tabular((3,), likelihood.outputs, [(0, 0.0, 1.0), (2, 0.5, 2.0)], width=8)
    if dropout:
        model = nn.Sequential(nn.Dropout(0.3), mlp((3,), likelihood.outputs, width=8))
    recipe = Recipe(3, lambda done: 0.02 * (1 - done), optimizer, 0.9, 0.01, 0.5, slack=None)
    data = Vectors(features.to(device), targets.to(device), batch)
    return Trainer(model.to(device), data, recipe, member, loss=loss, replays=replays)


def trained(one):
    losses = [step.loss for step in one.steps()]
    return losses, [weight.tolist() for weight in one._weights.values()]


@given(
    name=st.sampled_from(list(LIKELIHOODS)),
    rows=st.integers(4, 40),
    batch=st.integers(2, 17),
    optimizer=st.sampled_from(["sgd", "adam"]),
    dropout=st.booleans(),
)
def test_replays_give_the_same_weights_and_losses(**case):
    assert trained(trainer(replays=True, **case)) == trained(trainer(replays=False, **case))


def calls_of(network):
    calls = []
    network.register_forward_hook(lambda _, inputs, __: calls.append(len(inputs[0])))
    return calls


def check_a_stack_replays(name, device):
    plain, replaying = (
        Stack([trainer(name, r, member=m, device=device) for m in range(3)]) for r in (0, 1)
    )
    calls = calls_of(replaying.model)
    assert trained(replaying) == trained(plain)
    assert calls == ([8, 7] if device.type == "cpu" else [8, 8, 7, 7])
    assert not replaying._recordings  # They hold much memory.


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_a_stack_replays_too(name, device):
    check_a_stack_replays(name, device)


def test_the_network_runs_once_for_each_size_of_batch_but_every_step_shows_life():
    one, before = trainer("classes", True), heartbeat.count
    calls = calls_of(one.model)
    assert len(list(one.steps())) == heartbeat.count - before == 9
    assert calls == [8, 7]


@pytest.mark.cuda
def test_a_graph_draws_the_dropout_masks_of_plain_steps():
    plain, replaying = (trainer("classes", r, dropout=True, device="cuda") for r in (0, 1))
    assert trained(replaying) == trained(plain)


def check_a_gpu_without_room_takes_plain_steps(device, monkeypatch):
    monkeypatch.setattr(recording, "has_room", lambda *_: False)
    plain, cramped = (trainer("classes", r, device=device) for r in (0, 1))
    calls = calls_of(cramped.model)
    assert trained(cramped) == trained(plain)
    assert calls == [8, 8, 7] * 3


@pytest.mark.cuda
def test_a_gpu_without_room_takes_plain_steps(monkeypatch):
    check_a_gpu_without_room_takes_plain_steps("cuda", monkeypatch)


def test_work_that_reads_a_value_is_refused():
    with pytest.raises(AssertionError, match="cannot be replayed"):
        Recording(lambda one: one * float(one.sum()), [torch.ones(2)])
