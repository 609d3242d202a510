from types import SimpleNamespace

import numpy as np
from ray.tune.schedulers import ASHAScheduler

from orchestrator.search import early_stopping
from orchestrator.search.early_stopping import ASHAWithMargin
from orchestrator.store.searches import TrialRecord


def test_without_its_margin_it_decides_as_rays_asha_does(monkeypatch):
    monkeypatch.setattr(early_stopping, "MARGIN_SHARE", 0)
    monkeypatch.setattr(early_stopping, "MARGIN_NATS", 0)
    ours, stopped = ASHAWithMargin([]), []
    rays = ASHAScheduler("rung", "nll", "min", max_t=9, grace_period=3, reduction_factor=2)
    for index, nlls in enumerate(np.random.default_rng(0).normal(size=(60, 2)).tolist()):
        trial = SimpleNamespace(trial_id=index)
        rays.on_trial_add(None, trial)
        for rung, nll in zip((3, 6), nlls, strict=True):
            expected = rays.on_trial_result(None, trial, {"rung": rung, "nll": nll}) == rays.STOP
            assert ours.should_stop(rung, nll) == expected
            if expected:
                stopped.append(rung)
                break
    assert set(stopped) == {3, 6}


def test_a_close_trial_goes_on_and_diverged_ones_set_no_standard():
    earlier = [TrialRecord(0.1, "finished", {2: 1.0}), TrialRecord(9.0, "diverged", {2: 0.1})]
    assert not ASHAWithMargin(earlier).should_stop(2, 1.05)
    assert ASHAWithMargin(earlier).should_stop(2, 1.07)
