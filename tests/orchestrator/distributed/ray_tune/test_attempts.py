import pytest

from members.errors import StorageError
from orchestrator.distributed.ray_tune.attempts import AttemptFolder, Attempts
from orchestrator.store.searches import SearchFolder, TrialRecord


def test_only_the_latest_attempt_at_a_rate_may_write(tmp_path):
    attempts = Attempts(folder := SearchFolder(tmp_path))
    given_up, other, successor = (AttemptFolder(attempts, lr) for lr in (0.1, 0.2, 0.1))
    successor.write_trial(TrialRecord(0.1, "finished"))
    other.write_trial(TrialRecord(0.2, "stopped"))
    with pytest.raises(StorageError, match=r"taken over the trial of lr 0\.1"):
        given_up.write_trial(TrialRecord(0.1, "diverged"))
    assert [trial.status for trial in folder.trials()] == ["finished", "stopped"]
