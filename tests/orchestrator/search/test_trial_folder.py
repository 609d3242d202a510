import pytest

from members.errors import StorageError
from orchestrator.search.trial_folder import AttemptFolder, Attempts


def test_only_the_latest_attempt_at_a_trial_may_write():
    running = {"a": [], "b": []}
    attempts = Attempts(running)
    given_up, other, successor = (AttemptFolder(attempts, name) for name in "aba")
    successor.append("finished")
    other.append("stopped")
    with pytest.raises(StorageError, match="taken over the trial a"):
        given_up.append("diverged")
    assert running == {"a": ["finished"], "b": ["stopped"]}
