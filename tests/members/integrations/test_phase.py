"""What the callbacks share, without a framework."""

import importlib
import json
import sys

import numpy as np
import pytest
import torch
from torch import nn

import multiswag
from members.errors import InputError
from members.integrations.phase import HeldRates, PhaseCallback


def phase(*arguments, **settings):
    callback = PhaseCallback(*arguments, **settings)
    callback._attach(nn.Linear(2, 2), None)
    return callback


def sgd(*rates):
    return torch.optim.SGD([{"params": [torch.zeros(1)], "lr": rate} for rate in rates])


def rates_of(optimizer):
    return [float(group["lr"]) for group in optimizer.param_groups]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("start", value) for value in (1.0, 2.5, -1, True, "3", float("nan"))),
        *(("lr", value) for value in (0, float("inf"), "0.1")),
        *(("snapshot_every", value) for value in (0, 0.5)),
        ("rank", -1),
        ("module", nn.Linear(1, 1)),
    ],
)
def test_a_bad_argument_is_refused_by_name(name, value):
    with pytest.raises(InputError, match=f"^{name} must be"):
        PhaseCallback(**{name: value})


def test_there_is_no_posterior_before_training():
    with pytest.raises(InputError, match="has not run"):
        PhaseCallback().posterior()


def test_numpy_numbers_leave_a_state_of_plain_ones():
    one = phase(np.int64(0), lr=np.float32(0.5), snapshot_every=np.int64(2), rank=np.int64(3))
    one._before_batch([sgd(np.float32(2))], 0, 0)
    assert json.loads(json.dumps(one._state()["facts"]))["progress"]["rates"]["share"] == 0.25


def test_a_state_of_version_1_is_resumed_and_written_as_it_was():
    one = phase(0, snapshot_every=2)
    one._before_batch([sgd(1)], 0, 0)
    settings = {"start": 0, "lr": None, "snapshot_every": 2, "rank": 20, "branchout": None}
    facts = {
        "version": 1,
        "settings": settings | {"module": None, "store_frozen": False},
        "progress": {
            "steps": 3,
            "within_epoch": True,
            "rates": {"peaks": {"0.0": 4}, "share": 0.5},
        },
    }
    resumed = phase(0, snapshot_every=2)
    resumed._restore({"facts": facts, "tensors": one._state()["tensors"]})
    assert resumed._state()["facts"] == facts
    resumed._before_batch([optimizer := sgd(1)], 1, 0.5)
    resumed._after_batch(stepped=True)
    assert (rates_of(optimizer), resumed.snapshots) == ([2], 1)


def test_a_newer_state_is_refused():
    state = phase()._state()
    state["facts"]["version"] += 1
    with pytest.raises(InputError, match="upgrade multiswag"):
        phase()._restore(state)


def test_the_peak_is_the_rate_seen_and_not_the_one_declared():
    optimizer, rates = sgd(1.0), HeldRates()
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [0, 0.004, 0.002, 0.001].__getitem__)
    for step in range(3):
        rates.watch([optimizer], from_the_start=step == 0)
        optimizer.step()
        scheduler.step()
    rates.hold([optimizer], None)
    assert rates_of(optimizer) == [0.002]


@pytest.mark.parametrize("watched", [False, True])
def test_the_declared_rate_serves_if_the_peak_was_not_seen(watched):
    optimizer, rates = sgd(1.0), HeldRates()
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.4, total_steps=10)
    if watched:
        rates.watch([optimizer], from_the_start=False)
    rates.hold([optimizer], None)
    assert rates_of(optimizer) == [0.2]


def test_a_tensor_rate_is_set_in_place_and_a_new_group_is_held_too():
    rate, rates = torch.tensor(0.5), HeldRates()
    optimizer = sgd(rate, 0.0)
    rates.hold([optimizer], 0.125)
    optimizer.add_param_group({"params": [torch.zeros(1)], "lr": 2.0})
    for _ in range(2):
        rates.hold([optimizer], 0.125)
    assert optimizer.param_groups[0]["lr"] is rate
    assert rates_of(optimizer) == [0.125, 0, 0.5]


@pytest.mark.parametrize(("rate", "message"), [(None, "its own learning rate"), (0.0, "above 0")])
def test_an_optimiser_without_a_rate_is_refused(rate, message):
    with pytest.raises(InputError, match=message):
        HeldRates().hold([sgd(rate)], None)


@pytest.mark.parametrize(
    ("name", "packages", "extra"),
    [
        ("lightning", ["lightning.pytorch", "pytorch_lightning"], "lightning"),
        ("transformers", ["transformers"], "hf"),
    ],
)
def test_a_missing_framework_names_its_extra(name, packages, extra, monkeypatch):
    for package in packages:
        monkeypatch.setitem(sys.modules, package, None)
    for module in (f"multiswag.{name}", f"members.integrations.{name}"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.delitem(vars(multiswag), name, raising=False)
    for load in (
        lambda: importlib.import_module(f"multiswag.{name}"),
        lambda: getattr(multiswag, name),
    ):
        with pytest.raises(ImportError, match=rf"pip install 'multiswag\[{extra}\]'"):
            load()


def test_a_weight_that_is_unfrozen_during_the_phase_is_sampled():
    one, seen = phase(0), []
    for epoch in range(3):
        bias = one._model.bias.requires_grad_(epoch > 0)
        one._before_batch([sgd(1)], epoch, 0)
        bias.data += epoch
        one._after_batch(stepped=True)
        one._after_epoch()
        seen.append(bias.detach().clone())
    found = one.posterior().variance["bias"]
    torch.testing.assert_close(found, torch.stack(seen).var(0, unbiased=False))
