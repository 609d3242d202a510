from contextlib import contextmanager

import numpy as np
import pytest
import torch

from members.ambient import default_state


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
