"""Every registered likelihood implements the interface, and a new one needs only registering."""

import json
from dataclasses import dataclass
from typing import get_args

import pytest
import torch
from torch import nn

from members import Calibration, Mixture, RegressionPrediction
from members.likelihoods import (
    LIKELIHOODS,
    Categorical,
    Gaussian,
    Likelihood,
    Predictive,
    TaskKind,
    likelihood_of,
)
from tests.members.cases import wander


def members_of(protocol):
    return {name for name in (*vars(protocol), *protocol.__annotations__) if name[0] != "_"}


def test_the_settings_offer_every_registered_likelihood():
    assert (
        get_args(TaskKind) == tuple(LIKELIHOODS) == tuple(one.task for one in LIKELIHOODS.values())
    )


@pytest.mark.parametrize("likelihood", [Categorical(["a", "b"]), Gaussian(3.0, 0.5)])
def test_a_likelihood_implements_the_interface_and_is_rebuilt_from_json(likelihood):
    prediction = likelihood.predict(torch.randn(4, likelihood.outputs))
    assert members_of(Likelihood) <= set(dir(likelihood))
    assert members_of(Predictive) <= set(dir(prediction))
    assert (type(prediction), prediction.task) == (likelihood.predictive, likelihood.task)
    assert set(likelihood.main_metrics) <= set(likelihood.metrics)
    assert likelihood_of(json.loads(json.dumps(likelihood.describe()))) == likelihood


class TwoModes(RegressionPrediction):
    task = "two_modes"


@dataclass(frozen=True)
class Symmetric(Gaussian):
    """An equal mixture of two unit Gaussians, at plus and minus the network's one output."""

    task = "two_modes"
    predictive = TwoModes
    outputs = 1

    def predict(self, outputs):
        means = torch.cat([outputs, -outputs], dim=-1).double()
        return TwoModes(means, torch.ones_like(means), means.new_full([2], 0.5))


def test_a_new_likelihood_predicts_and_is_calibrated_once_it_is_registered(monkeypatch):
    monkeypatch.setitem(LIKELIHOODS, "two_modes", Symmetric)
    model, targets = nn.Sequential(nn.Linear(4, 1)), torch.randn(99)
    found = Mixture([wander(model)]).predict(model, torch.randn(99, 4), 3, task="two_modes")
    assert (type(found), found.means.shape) == (TwoModes, (99, 6))
    calibration = Calibration.fit(found, targets, coverage=0.9)
    covered, _ = found.region_stats(calibration.threshold + 1e-6, targets)
    assert (calibration.task, int(covered.sum())) == ("two_modes", 90)
    assert likelihood_of(Symmetric().describe()) == Symmetric()
