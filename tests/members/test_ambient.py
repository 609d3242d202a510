from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

from members import Mixture
from members.ambient import default_state
from tests.members.cases import batches, wander


@contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


STATES = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "float64": float64_by_default,
    "device": lambda: torch.device("meta"),
    "seterr": lambda: np.errstate(all="raise"),
}


def settings():
    made = torch.zeros(1)
    modes = torch.is_autocast_enabled("cpu"), torch.is_grad_enabled(), made.is_inference()
    return (*modes, made.dtype, made.device, np.geterr())


@pytest.mark.parametrize("state", STATES)
def test_the_callers_settings_are_set_aside_and_come_back(state):
    fresh = settings()
    with STATES[state]():
        callers = settings()
        assert default_state()(settings)() == fresh != callers
        assert settings() == callers


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("state", STATES)
def test_a_mixture_predicts_the_same_under_any_settings(tmp_path, state, task):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    wander(model, branchout="1").save(tmp_path / "member")
    mixture, inputs, data = Mixture([tmp_path / "member"]), torch.randn(5, 4), batches((4,), [8])

    def numbers():
        found = mixture.predict(model, inputs, 4, data, task=task)
        ends = [found.lower] if task == "regression" else []
        return [found.mean, found.epistemic, found.log_prob([0, 1, 1, 0, 1]), *ends]

    expected = numbers()
    with STATES[state]():
        found = numbers()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert model.training and expected[1].min() > 0


class Casting(nn.Linear):
    def forward(self, x):
        return super().forward(x.bfloat16())


class SelfCasting(nn.Linear):
    @torch.autocast("cpu", torch.bfloat16)
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("kind", [nn.Linear, Casting, SelfCasting])
def test_a_model_that_needs_autocast_still_gets_different_draws(kind):
    plain, model, inputs = nn.Linear(4, 3), kind(4, 3), torch.randn(5, 4).bfloat16()
    mixture = Mixture([wander(plain)])
    expected = mixture.predict(plain, inputs.float(), 6, scale=100)
    with torch.autocast("cpu", torch.bfloat16):
        before = model(inputs)
        found = mixture.predict(model, inputs, 6, scale=100)
        assert torch.equal(model(inputs), before)
    torch.testing.assert_close(found.epistemic, expected.epistemic, rtol=0.1, atol=1e-4)
    assert expected.epistemic.min() > 1e-3


def test_a_model_that_was_made_in_inference_mode_is_taken():
    model, inputs = nn.Linear(4, 3), torch.randn(5, 4)
    mixture = Mixture([wander(model)])
    with torch.inference_mode():
        frozen = nn.Linear(4, 3)
    assert torch.equal(*(mixture.predict(one, inputs, 2).mean for one in (model, frozen)))
