"""The callback in real Lightning Trainers. An epoch has 5 batches."""

from functools import cache
from itertools import product

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from members.errors import InputError
from multiswag import Mixture
from multiswag.lightning import SWAGCallback
from tests.members.integrations.cases import Killed, assert_at, assert_fits, assert_same, trainable

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:lightning", "ignore:.*(LeafSpec|val_dataloader|lr_scheduler.step)"
)

INPUTS = torch.randn(20, 3, generator=torch.Generator().manual_seed(0))
LOADER = DataLoader(TensorDataset(INPUTS, (INPUTS[:, 0] > 0).long()), 4)
SCHEDULERS = {
    "step": lambda one: {"scheduler": lr_scheduler.ExponentialLR(one, 0.9), "interval": "step"},
    "epoch": lambda one: {"scheduler": lr_scheduler.LambdaLR(one, lambda epoch: 0.5**epoch)},
    "plateau": lambda one: {
        "scheduler": lr_scheduler.ReduceLROnPlateau(one, patience=0),
        "monitor": "flat",
    },
}


class Steps:
    """`weights[n]` and `rates[n]` are those after and during optimiser step n."""

    def __init__(self, scheduler="step", kill_at=None):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
        self.scheduler, self.kill_at = scheduler, kill_at
        self.weights, self.rates = [trainable(self)], [None]

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch, _):
        if self.global_step == self.kill_at:
            raise Killed
        self.log("flat", 1.0)
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, _):
        self.log("step_count", float(self.global_step))

    def configure_optimizers(self):
        groups = [
            {"params": self.net[0].parameters(), "lr": 0.05},
            {"params": self.net[2].parameters()},
        ]
        optimizer = torch.optim.SGD(groups, lr=0.2, momentum=0.5)
        optimizer.register_step_post_hook(self.record)
        return {"optimizer": optimizer, "lr_scheduler": SCHEDULERS[self.scheduler](optimizer)}

    def record(self, optimizer, *_):
        self.weights.append(trainable(self))
        self.rates.append([group["lr"] for group in optimizer.param_groups])


class Module(Steps, pl.LightningModule):
    pass


def trainer_of(*callbacks, package=pl, **settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(one, package.callbacks.ModelCheckpoint) for one in callbacks)
    settings = {"max_epochs": 6, "accelerator": "cpu", "enable_checkpointing": saves} | settings
    return package.Trainer(callbacks=list(callbacks), **quiet, **settings)


def fitted(callback, module=None, loader=LOADER, **settings):
    module = module or Module()
    trainer_of(callback, **settings).fit(module, loader)
    return module


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_the_rate_is_held_at_half_its_peak_and_each_epoch_is_collected(scheduler):
    module = fitted(callback := SWAGCallback(3, rank=2), Module(scheduler))
    assert module.rates[15][1] < 0.06
    assert module.rates[16:] == [[0.025, 0.1]] * 15
    assert_fits(callback.posterior(), module.weights[20::5], rank=2)
    assert_at(callback.start_posterior(), module.weights[15])


@pytest.mark.parametrize("length", [{"max_epochs": 4}, {"max_epochs": -1, "max_steps": 12}])
def test_steps_are_the_optimisers_when_gradients_accumulate(length):
    callback = SWAGCallback(0.3, lr=0.04, snapshot_every=2)
    module = fitted(callback, accumulate_grad_batches=2, **length)
    assert module.rates[4][1] > 0.1
    assert module.rates[5:] == [pytest.approx([0.01, 0.04])] * 8
    assert_fits(callback.posterior(), module.weights[6::2], rank=20)
    assert_at(callback.start_posterior(), module.weights[4])


def test_two_optimisers_with_manual_schedulers_make_one_step_of_a_batch():
    class Manual(Module):
        def configure_optimizers(self):
            pair = [torch.optim.SGD(self.net[n].parameters(), lr) for n, lr in ((0, 0.1), (2, 0.4))]
            for optimizer in pair:
                optimizer.register_step_post_hook(self.record)
            return pair, [lr_scheduler.ExponentialLR(one, 0.5) for one in pair]

        def training_step(self, batch, index):
            self.zero_grad()
            self.manual_backward(super().training_step(batch, index))
            for optimizer, scheduler in zip(self.optimizers(), self.lr_schedulers(), strict=True):
                scheduler.step()
                optimizer.step()

    module = Manual()
    module.automatic_optimization = False
    fitted(callback := SWAGCallback(0.5, snapshot_every=2), module, max_epochs=2)
    assert module.rates[11:] == [[0.05], [0.2]] * 5
    assert_fits(callback.posterior(), module.weights[14::4], rank=20)


def test_epochs_of_unknown_length_or_cut_short_are_collected():
    class Stream:
        def __iter__(self):
            return iter(LOADER)

    class Skipping(Module):
        def on_train_batch_start(self, batch, index):
            return -1 if index == 2 else None

    module = fitted(callback := SWAGCallback(0.5), loader=Stream(), max_epochs=4)
    assert_fits(callback.posterior(), module.weights[15::5], rank=20)
    module = fitted(callback := SWAGCallback(2), Skipping(), max_epochs=4)
    assert_fits(callback.posterior(), module.weights[6::2], rank=20)


@cache
def never_stopped(every):
    fitted(callback := SWAGCallback(2, snapshot_every=every, rank=2))
    return callback


SAVING = [{}, {"save_on_train_epoch_end": False}, {"every_n_train_steps": 5}]


# The last checkpoint is from before the phase, from its start, or from within it.
@pytest.mark.parametrize(
    ("saving", "kill_at", "every"),
    [({}, 7, 3), *product(SAVING, [12], [None]), ({}, 12, 3), *product(SAVING, [22], [None, 3])],
    ids=str,
)
def test_a_resumed_run_gives_the_same_posterior(saving, kill_at, every, tmp_path):
    def fit(module, **resuming):
        callback = SWAGCallback(2, snapshot_every=every, rank=2)
        trainer = trainer_of(
            callback, ModelCheckpoint(tmp_path, "one", **saving), limit_val_batches=1
        )
        trainer.fit(module, LOADER, LOADER, **resuming)
        return callback

    with pytest.raises(Killed):
        fit(Module(kill_at=kill_at))
    resumed = fit(module := Module(), ckpt_path=tmp_path / "one.ckpt", weights_only=True)
    assert len(module.weights) - 1 == 30 - kill_at // 5 * 5
    assert_same(resumed, never_stopped(every))


@pytest.mark.parametrize("every", [None, 3])
@pytest.mark.parametrize("step", [17, 20])
@pytest.mark.parametrize("length", [{}, {"max_epochs": -1, "max_steps": 30}], ids=str)
def test_a_run_resumes_from_any_step_if_its_batches_repeat(length, step, every, tmp_path):
    alike = DataLoader(list(LOADER.dataset)[:4] * 5, 4)
    unbroken, resumed = (SWAGCallback(0.4, snapshot_every=every) for _ in range(2))
    saving = ModelCheckpoint(tmp_path, "one", every_n_train_steps=step)
    trainer_of(unbroken, saving, **length).fit(Module(), alike)
    trainer_of(resumed, **length).fit(Module(), alike, ckpt_path=tmp_path / "one.ckpt")
    assert_same(resumed, unbroken)


def test_a_finished_run_resumes_to_its_posterior_unless_a_setting_changed(tmp_path):
    trainer_of(first := SWAGCallback(4), ModelCheckpoint(tmp_path, "one")).fit(Module(), LOADER)
    trainer_of(again := SWAGCallback(4)).fit(Module(), LOADER, ckpt_path=tmp_path / "one.ckpt")
    assert_same(again, first)
    with pytest.raises(InputError, match=r"has lr=None, and this SWAGCallback 0\.3"):
        trainer_of(SWAGCallback(4, lr=0.3)).fit(Module(), LOADER, ckpt_path=tmp_path / "one.ckpt")


def test_the_phase_can_follow_a_checkpoint_that_was_made_without_it(tmp_path):
    trainer_of(ModelCheckpoint(tmp_path, "one"), max_epochs=3).fit(before := Module(), LOADER)
    trainer_of(callback := SWAGCallback(3)).fit(
        module := Module(), LOADER, ckpt_path=tmp_path / "one.ckpt"
    )
    assert module.rates[1:] == [[0.025, 0.1]] * 15
    assert_at(callback.start_posterior(), before.weights[-1])


def test_a_trainer_goes_on_and_a_new_one_starts_afresh(tmp_path):
    best = ModelCheckpoint(tmp_path, monitor="step_count", save_on_train_epoch_end=True)
    trainer = trainer_of(callback := SWAGCallback(0), best, max_epochs=2)
    trainer.fit(module := Module(), LOADER, LOADER)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(module, LOADER, LOADER)
    trainer.validate(module, LOADER, ckpt_path="best", verbose=False)  # The first epoch's.
    assert_fits(callback.posterior(), module.weights[5::5], rank=20)
    module = fitted(callback, max_epochs=2)
    assert_fits(callback.posterior(), module.weights[5::5], rank=20)


def test_the_other_import_name_works(tmp_path):
    class Other(Steps, pytorch_lightning.LightningModule):
        pass

    callback = SWAGCallback(4)
    assert isinstance(callback, pytorch_lightning.Callback) and isinstance(callback, pl.Callback)
    fitted(callback, Other(), package=pytorch_lightning)
    fitted(usual := SWAGCallback(4))
    assert_same(callback, usual)


def test_a_submodule_is_collected_from_its_branchout_on():
    module = fitted(callback := SWAGCallback(4, module="net", branchout="2"))
    last = [{n[4:]: w[n] for n in w if n.startswith("net.2")} for w in module.weights[25::5]]
    assert_fits(callback.posterior(), last, rank=20)
    assert Mixture([callback.posterior()]).predict(module.net, INPUTS, 3).epistemic.sum() > 0


def test_a_branchout_needs_example_inputs_if_training_never_calls_forward():
    class Indirect(Module):
        def forward(self, inputs):
            return self.net(inputs) if len(inputs) else None  # This cannot be traced.

        def training_step(self, batch, _):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    with pytest.raises(InputError, match="example_inputs"):
        fitted(SWAGCallback(4, branchout="net.2"), module := Indirect())
    assert len(module.weights) == 2
    (module := Indirect()).example_input_array = INPUTS
    fitted(callback := SWAGCallback(4, branchout="net.2"), module)
    assert callback.posterior().sampled == ["net.2.weight", "net.2.bias"]


@pytest.mark.parametrize("stored", [False, True])
def test_frozen_weights_are_left_out_by_default(stored):
    (module := Module()).net[0].requires_grad_(False)
    fitted(callback := SWAGCallback(4, **{"store_frozen": True} if stored else {}), module)
    for posterior in (callback.posterior(), callback.start_posterior()):
        assert ("net.0.weight" in posterior.mean) == stored


@pytest.mark.parametrize(
    ("start", "message"), [(1, "ended with 1, 5 steps into"), (3, "before the SWAG phase began")]
)
def test_early_stopping_before_two_snapshots_is_explained(start, message):
    stopping = EarlyStopping("flat", patience=1)
    trainer_of(callback := SWAGCallback(start), stopping).fit(Module(), LOADER)
    with pytest.raises(InputError, match=f"{message}.*early stopping"):
        callback.posterior()


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ({"start": 0.9}, {}, "start=0.9 leaves 1: training has 30 optimiser steps, 5 to an epoch"),
        ({"start": 0.5, "snapshot_every": 8}, {}, "leaves 1.*lower snapshot_every"),
        ({}, {"max_epochs": -1}, "has no set length"),
        ({"module": "model"}, {}, "no submodule 'model'; it has net"),
        ({"branchout": "net.7"}, {}, "not a branchout point"),
    ],
)
def test_a_mistake_is_refused_before_the_first_step(arguments, settings, message):
    with pytest.raises(InputError, match=message):
        fitted(SWAGCallback(**arguments), Module(kill_at=0), **settings)


def test_a_run_that_may_be_continued_is_only_warned_and_a_trial_run_is_not():
    with pytest.warns(UserWarning, match="start=8 leaves 0"):
        fitted(SWAGCallback(8), max_epochs=1)
    assert len(fitted(SWAGCallback(), fast_dev_run=True).weights) == 2


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (FSDPStrategy, "FSDPStrategy shards"),
        (ModelParallelStrategy, "ModelParallelStrategy shards"),
        (lambda: trainer_of(strategy="ddp_spawn", devices=2).strategy, "child processes"),
    ],
)
def test_sharding_and_spawning_strategies_are_refused(strategy, message):
    trainer = trainer_of()
    # Lightning would start other processes, or ask for GPUs, before it called `setup`.
    trainer._accelerator_connector.strategy = strategy()
    with pytest.raises(InputError, match=message):
        SWAGCallback().setup(trainer, Module(), "fit")
