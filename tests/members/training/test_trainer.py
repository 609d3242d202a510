import copy
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import distributed, nn

from members import SWAG, Mixture, files
from members.data.images import Images
from members.errors import DivergedError, InputError
from members.networks import Network
from members.nn.models import evaluating
from members.training import schedules
from members.training.trainer import Recipe, Trainer
from tests.members.cases import Attending, Listed, TwoInputs, Untraceable, batches, normed_mlp

EXACT = {"rtol": 0, "atol": 0}
STEADY = partial(schedules.constant, lr=0.05)


def images(rows=33, batch_size=8):
    generator = torch.Generator().manual_seed(1)
    pixels = torch.randint(256, (rows, 8, 8, 3), generator=generator, dtype=torch.uint8)
    mean, std = torch.full((3,), 128.0), torch.full((3,), 64.0)
    return Images(pixels, torch.arange(rows) % 3, mean, std, batch_size, "crop_flip")


def network():
    torch.manual_seed(0)
    model = nn.Sequential(Network("cnn", (3, 8, 8), 6).build(), nn.Dropout(0.2), nn.Linear(6, 3))
    return model.to(memory_format=torch.channels_last)


def collecting(optimizer="sgd", **options):
    model = network()
    recipe = Recipe(4, partial(schedules.anneal, lr=0.01), optimizer, snapshot_every=2)
    return Trainer(model, images(), recipe, 0, swag=SWAG(model, rank=3), **options)


def train_and_predict(model, data, branchout=None):
    """Collect in the loop, and check that draws differ."""
    swag = SWAG(model, branchout=branchout)
    list(Trainer(model, Listed(data), Recipe(3, STEADY), 0, swag=swag).steps())
    posterior = swag.posterior()
    prediction = Mixture([posterior]).predict(model, data[0][0], 3, data)
    assert prediction.epistemic.min() > 0
    return posterior, prediction


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("sgd", partial(torch.optim.SGD, momentum=0.9)),
        ("adam", torch.optim.Adam),
        ("adamw", torch.optim.AdamW),
    ],
)
def test_the_loop_takes_the_steps_of_a_plain_one(name, reference):
    model, data = nn.Linear(4, 3), batches((4,), [8, 8, 3])
    plain = copy.deepcopy(model)
    recipe = Recipe(2, STEADY, name, weight_decay=0.1, clip_norm=0.5)
    losses = [s.loss for s in Trainer(model, Listed(data), recipe, 0).steps() if s.loss]

    optimizer, seen = reference(plain.parameters(), lr=0.05, weight_decay=0.1), []
    for inputs, targets in data * 2:
        optimizer.zero_grad()
        seen.append(nn.functional.cross_entropy(plain(inputs), targets))
        seen[-1].backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), **EXACT)
    assert losses == pytest.approx(torch.stack(seen).view(2, 3).mean(1).tolist())


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw"])
@pytest.mark.parametrize("stop", [1, 8, 11])
def test_stopped_at_any_step_and_resumed_from_a_file_is_identical(tmp_path, optimizer, stop):
    unbroken, broken, resumed = (collecting(optimizer) for _ in range(3))
    expected = list(unbroken.steps())
    steps = broken.steps()
    before = [next(steps) for _ in range(stop)]
    (tmp_path / "c").write_bytes(files.encode("checkpoint", broken.state(), {}))
    resumed.restore(files.read(tmp_path / "c", "checkpoint")[0])

    assert before + list(resumed.steps()) == expected
    torch.testing.assert_close(resumed.state(), unbroken.state(), **EXACT)
    assert resumed.swag.snapshots == 8


def test_evaluating_between_steps_changes_nothing():
    quiet, watched = collecting(), collecting()
    list(quiet.steps())
    for _ in watched.steps():
        if watched.swag.snapshots >= 2:
            mixture = Mixture([watched.swag.posterior()])
            mixture.predict(watched.model, torch.randn(2, 3, 8, 8), 1, watched.data)
        watched.model.eval()
    torch.testing.assert_close(watched.state(), quiet.state(), **EXACT)


def test_a_fork_goes_on_as_one_longer_phase_would():
    longer, first = (Trainer(network(), images(), Recipe(n, STEADY), 0) for n in (3, 2))
    list(longer.steps())
    list(first.steps())
    for _ in "ab":
        tail = Trainer(network(), images(), Recipe(1, STEADY, first_epoch=2), 0)
        tail.fork(first.state())
        list(tail.steps())
        torch.testing.assert_close(tail.model.state_dict(), longer.model.state_dict(), **EXACT)


def test_a_fork_may_change_the_optimiser():
    first = Trainer(network(), images(), Recipe(1, partial(STEADY, lr=1e-3), "adam"), 0)
    list(first.steps())
    tail = Trainer(network(), images(), Recipe(1, STEADY), 0)
    tail.fork(first.state())
    torch.testing.assert_close(tail.model.state_dict(), first.model.state_dict(), **EXACT)
    assert len(list(tail.steps())) == 4


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (
            partial(schedules.hold_then_fall, lr=0.1, final_lr=0.02),
            [0.1] * 6 + [0.08, 0.06, 0.04, 0.02],
        ),
        (partial(schedules.anneal, lr=0.1), [0.1 - 0.01 * step for step in range(10)]),
        (partial(schedules.constant, lr=0.03), [0.03] * 10),
    ],
)
def test_the_weights_move_at_the_scheduled_rate(schedule, rates):
    model = nn.Linear(1, 1, bias=False).double()
    data = Listed([(torch.ones(1, 1).double(), torch.zeros(1))] * 5)
    trainer = Trainer(model, data, Recipe(2, schedule, momentum=0), 0, loss=lambda y, _: y.sum())
    positions, logged = [model.weight.item()], []
    for step in trainer.steps():
        positions.append(model.weight.item())
        logged.append(step.lr)
    assert logged == pytest.approx(rates)
    assert (-torch.tensor(positions, dtype=torch.float64).diff()).tolist() == pytest.approx(rates)


@pytest.mark.parametrize(("every", "expected"), [(None, [4, 8, 12]), (5, [5, 10])])
def test_snapshots_are_taken_by_epoch_or_every_few_batches(every, expected):
    model = network()
    swag = SWAG(model)
    trainer = Trainer(model, images(), Recipe(3, STEADY, snapshot_every=every), 0, swag=swag)
    biases = [model[2].bias.detach().clone() for _ in trainer.steps()]
    mean = torch.stack([biases[step - 1] for step in expected]).mean(0)
    torch.testing.assert_close(swag.posterior().mean["2.bias"], mean)
    assert swag.snapshots == len(expected)


@pytest.mark.parametrize("recipe", [Recipe(1, STEADY), Recipe(3, STEADY, snapshot_every=7)])
def test_a_schedule_with_fewer_than_two_snapshots_is_refused_before_training(recipe):
    model = network()
    with pytest.raises(InputError, match="at least 2 snapshots"):
        Trainer(model, images(), recipe, 0, swag=SWAG(model))


def test_33_rows_at_batch_size_16_train_a_flat_batch_norm():
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 3), nn.BatchNorm1d(3))
    rows = []
    model.register_forward_hook(lambda _, x, y: rows.append(len(y)))
    list(Trainer(model, images(33, 16), Recipe(1, STEADY), 0).steps())
    assert rows == [16, 17]


def test_a_frozen_trunk_stays_bit_identical_in_training_and_in_every_draw():
    model, data = normed_mlp(), batches((4,), [8, 8])
    model(torch.randn(9, 4))
    model[:4].requires_grad_(False)
    before = copy.deepcopy(model[:4].state_dict())
    posterior, prediction = train_and_predict(model, data)
    torch.testing.assert_close(model[:4].state_dict(), before, **EXACT)

    # The posterior knows what was frozen, so a fresh model need not.
    fresh, states = normed_mlp(), []
    fresh[7].register_forward_hook(lambda *_: states.append(copy.deepcopy(fresh[:4].state_dict())))
    assert torch.equal(
        Mixture([posterior]).predict(fresh, data[0][0], 3, data).mean, prediction.mean
    )
    torch.testing.assert_close(states, [before] * max(len(states), 1), **EXACT)


@pytest.mark.filterwarnings("error:.*cannot be split")
@pytest.mark.parametrize("branchout", [None, "norm"])
def test_tuples_dicts_and_outputs_with_logits_work_alike(branchout):
    data = [((x, torch.rand(len(x), 1)), y) for x, y in batches((4,), [8, 8])]
    named = [({"gate": gate, "x": x, "mask": None}, y) for (x, gate), y in data]
    model = TwoInputs()
    from_tuples, from_dicts = (
        train_and_predict(copy.deepcopy(model), d, branchout)[1] for d in (data, named)
    )
    assert torch.equal(from_tuples.mean, from_dicts.mean)


@pytest.mark.filterwarnings("error:.*cannot be split", "ignore::FutureWarning")
@pytest.mark.parametrize("branchout", [None, "attention", "attention.out_proj", "head"])
def test_weight_norm_and_attention_train_and_sample(branchout):
    model = Attending()
    model.head = nn.utils.weight_norm(model.head)
    posterior, _ = train_and_predict(model, batches((5, 4), [8, 8]), branchout)
    assert {"head.weight_g", "head.weight_v"} <= posterior.variance.keys()


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*cannot be split")
@pytest.mark.parametrize(("build", "branchout"), [(normed_mlp, "4"), (Untraceable, "norm")])
@pytest.mark.parametrize(
    "wrap", [partial(torch.compile, backend="eager"), nn.parallel.DistributedDataParallel]
)
def test_a_wrapped_model_gives_the_plain_models_posterior(process_group, wrap, build, branchout):
    model, data = build(), batches((4,), [8, 8])
    wrapped, _ = train_and_predict(wrap(copy.deepcopy(model)), data, branchout)
    plain, _ = train_and_predict(model, data, branchout)
    torch.testing.assert_close(wrapped.mean, plain.mean)
    torch.testing.assert_close(wrapped.variance, plain.variance)


def test_only_the_end_of_an_epoch_reads_a_value_back():
    # Tensors on the meta device have no values, so any read raises, as does any stray CPU tensor.
    data = images()
    tensors = (tensor.to("meta") for tensor in (data.pixels, data.labels, data.mean, data.std))
    data, model = Images(*tensors, 8, "crop_flip"), Network("mlp", (3, 8, 8), 3).build().to("meta")
    recipe = Recipe(2, STEADY, clip_norm=1, snapshot_every=1)
    trainer = Trainer(model, data, recipe, 0, swag=SWAG(model))
    with pytest.raises(RuntimeError, match="meta"):
        list(trainer.steps())
    assert trainer.step == trainer.swag.snapshots == len(data)


def test_under_autocast_layers_run_in_bfloat16_and_moments_stay_in_float32():
    trainer, types = collecting(autocast=True), set()
    trainer.model[2].register_forward_hook(lambda _, x, y: types.add(y.dtype))
    list(trainer.steps())
    posterior = trainer.swag.posterior()
    assert types == {torch.bfloat16}
    assert {t.dtype for t in [*posterior.mean.values(), *posterior.variance.values()]} == {
        torch.float32
    }


def test_a_loss_that_is_not_finite_is_reported_as_diverged():
    trainer = Trainer(network(), images(), Recipe(3, partial(STEADY, lr=1e30)), 0)
    with pytest.raises(DivergedError, match="diverged in epoch 1"):
        list(trainer.steps())


def test_a_gaussian_likelihood_that_runs_away_with_a_finite_loss_is_reported_as_diverged():
    def gaussian_nll(outputs, targets):
        mean, variance = outputs[:, 0], nn.functional.softplus(outputs[:, 1]) + 1e-6
        return (0.5 * (variance.log() + (targets - mean) ** 2 / variance)).mean()

    def rmse(lr, clip_norm):
        torch.manual_seed(0)
        inputs = torch.randn(256, 6)
        targets = (2 * inputs[:, 0].clamp(-1.7, 1.7)).exp()
        targets = (targets - targets.mean()) / targets.std()
        model = nn.Sequential(nn.Linear(6, 50), nn.ReLU(), nn.Linear(50, 2))
        data = Listed(list(zip(inputs.split(32), targets.split(32), strict=True)))
        recipe = Recipe(100, partial(STEADY, lr=lr), clip_norm=clip_norm)
        list(Trainer(model, data, recipe, 0, loss=gaussian_nll).steps())
        with evaluating(model):
            return (model(inputs)[:, 0] - targets).square().mean().sqrt()

    with pytest.raises(DivergedError, match=r"epoch 100 \(the loss went from \S+ to [\d.]+\)"):
        rmse(lr=0.1, clip_norm=None)
    assert rmse(lr=0.01, clip_norm=1) < 0.5


@pytest.mark.parametrize(
    ("losses", "diverged"),
    [
        ([2.3, 9.0, 0.5], False),
        ([2.3, 2.4, 2.5], False),
        ([2.3, 0.01, 1.5], False),
        ([2.3, 0.01, 2.3], True),
        ([2.3, 50.0, 50.0], True),
        ([0.5, -2.3, 1.1], True),
    ],
)
def test_a_finite_loss_has_diverged_only_if_it_ends_far_above_its_best(losses, diverged):
    script = iter(losses)
    trainer = Trainer(
        nn.Linear(4, 3),
        Listed(batches((4,), [2])),
        Recipe(3, STEADY),
        0,
        loss=lambda outputs, _: 0 * outputs.sum() + next(script),
    )
    with pytest.raises(DivergedError) if diverged else nullcontext():
        assert [step.loss for step in trainer.steps()] == pytest.approx(losses)


@pytest.mark.parametrize(("last", "diverged"), [(11.0, False), (13.0, True)])
def test_slack_lets_a_noisy_phase_end_higher(last, diverged):
    script, recipe = iter([2.0, 1.0, last]), Recipe(3, STEADY, slack=10)
    data, loss = Listed(batches((4,), [2])), lambda outputs, _: 0 * outputs.sum() + next(script)
    with pytest.raises(DivergedError) if diverged else nullcontext():
        assert list(Trainer(nn.Linear(4, 3), data, recipe, 0, loss=loss).steps())[-1].loss == last


def test_a_factor_multiplies_the_rate_of_the_weights_that_it_names():
    model, data, moves = nn.Linear(4, 3), Listed(batches((4,), [8])), []
    for factors in ({}, {"bias": 25}):
        trained = copy.deepcopy(model)
        list(Trainer(trained, data, Recipe(1, STEADY, factors=factors), 0).steps())
        moves.append([trained.weight - model.weight, trained.bias - model.bias])
    torch.testing.assert_close(moves[1], [moves[0][0], 25 * moves[0][1]])
