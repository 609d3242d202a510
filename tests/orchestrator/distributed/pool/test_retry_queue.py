import pytest
import torch

from members import MultiswagError
from orchestrator.distributed.pool.failures import LostWorker, explained
from orchestrator.distributed.pool.retry_queue import ATTEMPTS, RetryQueue, lost_too_often


def test_a_node_that_loses_every_worker_fails_no_task():
    backlog, nodes = RetryQueue(range(5)), {"bad", "good"}
    while (task := backlog.take("bad", nodes)) is not None:
        assert backlog.retry(task, "bad")
    assert sorted(backlog.take("good", nodes) for _ in range(5)) == list(range(5))


def test_with_no_other_node_a_task_has_its_attempts_and_progress_renews_them():
    backlog, outcomes = RetryQueue([0]), []
    while (task := backlog.take("only", {"only"})) is not None:
        if len(outcomes) == 2:
            backlog.forgive(task)
        outcomes.append(backlog.retry(task, "only"))
    assert outcomes == [True] * (ATTEMPTS + 1) + [False]
    named, unnamed = (str(lost_too_often("lost", nodes)) for nodes in (backlog.lost_on[0], ()))
    assert named.startswith("lost 3 times without progress, on only; if memory ran out")
    assert unnamed == named.replace(", on only", "")


@pytest.mark.parametrize(
    ("text", "kind"),
    [("uncorrectable ECC error", LostWorker), ("device-side assert triggered", MultiswagError)],
)
def test_a_failing_device_is_a_lost_worker_and_a_failing_kernel_is_not(text, kind):
    with pytest.raises(kind, match=text), explained("member 0"):
        raise torch.AcceleratorError(f"CUDA error: {text}")
