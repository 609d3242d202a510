"""A stack against its members trained one after another."""

from dataclasses import replace
from functools import partial
from itertools import islice

import pytest
import torch
from torch import nn

from members import SWAG
from members.data.batches import Batches, Vectors
from members.data.images import Images
from members.errors import DivergedError
from members.evaluation import metrics
from members.likelihoods import Categorical, Gaussian
from members.networks import BUILT_IN, TABULAR, Network
from members.networks.preresnet import PreResNet
from members.networks.small import mlp
from members.nn.models import evaluating
from members.seeds import global_seed
from members.training import schedules
from members.training.sgmcmc import Langevin
from members.training.stacking import STREAMS, SideBySide, Stack, stack_of
from members.training.trainer import Recipe, Trainer
from members.training.validation import validation_scores
from tests.members.cases import HeadFirst, Tied, normed_mlp

RECIPE = Recipe(3, partial(schedules.anneal, lr=0.05), weight_decay=0.01, clip_norm=0.5)
MLP = partial(mlp, (4,), 3)


def rows(shape=(4,), device="cpu"):
    with global_seed("rows"):
        inputs, labels = torch.randn(21, *shape).double(), torch.randint(3, (21,))
    return Vectors(inputs.to(device), labels.to(device), 8)


def trainers(make, data, recipe=RECIPE, seeds=range(3), **options):
    found = []
    for seed in seeds:
        with global_seed(seed):
            model = make().double().to(data.targets.device)
        found.append(Trainer(model, data, recipe, seed, swag=SWAG(model, rank=2), **options))
    return found


def frozen_trunk():
    model = HeadFirst()
    model.trunk.requires_grad_(False)
    return model


def assert_same_alone_and_stacked(make, data, recipe):
    alone, stacked = trainers(make, data, recipe), trainers(make, data, recipe)
    list((stack := Stack(stacked)).steps())
    stack.unstack_optimizer()
    for one, other in zip(alone, stacked, strict=True):
        list(one.steps())
        torch.testing.assert_close(other.state(), one.state())
        assert other.last_loss == pytest.approx(one.last_loss)


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw"])
def test_stacked_members_take_their_own_steps(device, optimizer):
    recipe = replace(RECIPE, optimizer=optimizer, factors={"fc.bias": 3})
    assert_same_alone_and_stacked(MLP, rows(device=device), recipe)


@pytest.mark.parametrize(
    ("make", "shape"),
    [(HeadFirst, (4,)), (frozen_trunk, (4,)), (partial(PreResNet, 8, (3, 4, 4), 3), (3, 4, 4))],
    ids=["batch norm", "frozen", "convolutions"],
)
def test_other_networks_do_too(device, make, shape):
    assert_same_alone_and_stacked(make, rows(shape, device), RECIPE)


def check_side_by_side_members_take_their_own_steps(device, members, rule):
    make, data = partial(PreResNet, 8, (3, 4, 4), 3, width=2), rows((3, 4, 4), device)
    recipe, seeds = replace(RECIPE, slack=None, **rule), range(members)
    alone = trainers(make, data, recipe, seeds)
    first, second = (trainers(make, data, recipe, seeds, replays=True) for _ in range(2))
    list(islice(stack_of(first).steps(), 2))
    for one, other in zip(first, second, strict=True):
        other.restore(one.state())
    list((stack := stack_of(second)).steps())
    assert isinstance(stack, SideBySide)
    scores = validation_scores(stack, data, Categorical("abc"))
    for one, other, found in zip(alone, second, scores, strict=True):
        list(one.steps())
        torch.testing.assert_close(other.state(), one.state())
        assert other.last_loss == pytest.approx(one.last_loss)
        assert found == pytest.approx(validation_scores(one, data, Categorical("abc"))[0])


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("members", "rule"),
    [(STREAMS + 2, {}), (2, {"optimizer": "adamw"}), (2, {"langevin": Langevin(0.5, 1e-4)})],
)
def test_side_by_side_members_take_their_own_steps(members, rule):
    check_side_by_side_members_take_their_own_steps("cuda", members, rule)


@pytest.mark.cuda
@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != TABULAR])
def test_every_built_in_network_replays_in_bfloat16(name, monkeypatch):
    inputs = torch.randn(32, 3, 8, 8, device="cuda").contiguous(memory_format=torch.channels_last)
    data = Vectors(inputs, (inputs.mean(dim=(1, 2, 3)) > 0).long(), 8)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    moves, recipe = [], Recipe(1, lambda _: 1e-3, momentum=0, slack=None)
    for replays in (False, True):
        model = Network(name, (3, 8, 8), 2).build(device="cuda")
        before = model.fc.weight.detach().clone()
        list((one := Trainer(model, data, recipe, 0, autocast=True, replays=replays)).steps())
        moves.append(model.fc.weight.detach() - before)
        assert one.replays == replays
    assert (moves[1] - moves[0]).norm() < 0.05 * moves[0].norm()


def test_tied_weights_stay_tied():
    data = Vectors(torch.arange(21) % 5, torch.arange(21) % 3, 8)
    assert_same_alone_and_stacked(Tied, data, RECIPE)


def test_batches_gathered_for_a_stack_are_each_members_own():
    pixels = torch.randint(256, (22, 8, 8, 3), dtype=torch.uint8)
    for data in (rows(), Images(pixels, torch.arange(22), *torch.ones(2, 3), 8, "crop_flip")):
        found, expected = list(data.epochs([4, 9], 1)), list(Batches.epochs(data, [4, 9], 1))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("langevin", [None, Langevin(0.5, 0.01)], ids=["adam", "sghmc"])
def test_a_stack_goes_on_from_its_members_checkpoints_to_the_same_bits(langevin):
    recipe = replace(RECIPE, optimizer="adam", langevin=langevin, slack=100)
    whole, first, second = (trainers(normed_mlp, rows(), recipe) for _ in range(3))
    list(Stack(whole).steps())
    list(islice((stack := Stack(first)).steps(), 4))
    stack.unstack_optimizer()
    for one, other in zip(first, second, strict=True):
        other.restore(one.state())
    list(Stack(second).steps())
    for one, other in zip(whole, second, strict=True):
        for group in ("model", "swag", "loop"):
            torch.testing.assert_close(other.state()[group], one.state()[group], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "langevin", "differ"),
    [(MLP, None, False), (normed_mlp, None, True), (MLP, Langevin(1, 0.01), True)],
)
def test_twins_part_by_their_own_dropout_and_noise_alone(make, langevin, differ):
    twins = trainers(make, rows(), replace(RECIPE, langevin=langevin, slack=100), seeds=[0, 0])
    list(Stack(twins).steps())
    first, second = (next(one.model.parameters()) for one in twins)
    assert torch.allclose(first, second) != differ


def test_a_member_that_diverges_is_named_and_touches_no_other():
    sound, harmed = trainers(MLP, rows()), trainers(MLP, rows())
    harmed[1].model.fc.weight.data.fill_(torch.nan)
    list(islice(Stack(sound).steps(), 3))
    with pytest.raises(DivergedError) as caught:
        list(Stack(harmed).steps())
    assert caught.value.member == 1
    assert torch.equal(harmed[2].model.fc.weight, sound[2].model.fc.weight)


@pytest.mark.parametrize("likelihood", [Categorical("ab"), Gaussian(1.0, 2.0)])
def test_tallies_are_each_members_metrics_without_its_masked_rows(likelihood):
    classes = likelihood.task == "classification"
    targets = torch.arange(21) % 2 if classes else torch.randn(21).double()
    targets[3] = -100 if classes else torch.nan
    data, kept = replace(rows(), targets=targets), torch.arange(21) != 3
    members = trainers(lambda: nn.Sequential(normed_mlp(), nn.Linear(3, 2)), data)
    for one, tally in zip(
        members, validation_scores(Stack(members), data, likelihood), strict=True
    ):
        with evaluating(one.model):
            prediction = likelihood.predict(one.model(data.features[kept]))
        named = metrics.METRICS[likelihood.task]
        expected = {
            name: named[name](prediction, targets[kept]).value
            for name in metrics.SCORES[likelihood.task][:2]
        }
        assert tally.scores(likelihood) == pytest.approx(expected)
        assert validation_scores(one, data, likelihood)[0] == pytest.approx(tally)


def test_a_stack_of_convolutions_learns_in_bfloat16(device):
    inputs = torch.randn(64, 3, 4, 4, device=device)
    data = Vectors(inputs, (inputs.mean(dim=(1, 2, 3)) > 0).long(), 32)
    networks = [Network("preresnet8", (3, 4, 4), 2).build(0, at, device) for at in range(2)]
    recipe = replace(RECIPE, epochs=15, clip_norm=None)
    members = [Trainer(one, data, recipe, at, autocast=True) for at, one in enumerate(networks)]
    list((stack := Stack(members)).steps())
    assert max(one.last_loss for one in members) < 0.3
    rows = replace(data, features=inputs.contiguous(memory_format=torch.channels_last))
    for tally in validation_scores(stack, rows, Categorical("ab")):
        assert tally.errors < 16


def test_a_stacks_batch_norm_never_gets_channels_last(monkeypatch):
    """cuDNN's would raise. A convolution to one pixel may give this layout."""
    members, strides = trainers(lambda: nn.BatchNorm2d(3), rows()), []
    monkeypatch.setattr(nn.BatchNorm2d, "forward", lambda _, x: strides.append(x.stride()) or x)
    for one in members:
        one.model.register_forward_pre_hook(lambda _, x: x[0].view(4, 1, 1, 3).permute(0, 3, 1, 2))
    Stack(members).outputs(torch.randn(4, 3).double())
    assert strides == [(3, 1, 1, 1)]


def test_rows_that_are_all_masked_give_no_scores():
    data, likelihood = replace(rows(), targets=torch.full((21,), -100)), Categorical("abc")
    (tally,) = validation_scores(trainers(MLP, data)[0], data, likelihood)
    assert tally.scores(likelihood) == {}
