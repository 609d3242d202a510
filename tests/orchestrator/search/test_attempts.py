from types import SimpleNamespace

import pytest

from members.errors import StorageError
from orchestrator.search.on_ray.attempts import AttemptFolder, Attempts


def test_only_the_latest_attempt_at_a_trial_may_write():
    running, specs = {"a": [], "b": []}, {"a": SimpleNamespace(label="lr 0.1")}
    attempts = Attempts(SimpleNamespace(running=running, specs=specs))
    given_up, other, successor = (AttemptFolder(attempts, name) for name in "aba")
    successor.append("finished")
    other.append("stopped")
    with pytest.raises(StorageError, match=r"taken over the trial of lr 0\.1"):
        given_up.append("diverged")
    assert running == {"a": ["finished"], "b": ["stopped"]}
