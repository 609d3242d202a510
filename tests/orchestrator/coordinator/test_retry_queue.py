from collections import deque

import pytest
import torch

from members import MultiswagError
from orchestrator.coordinator.retry_queue import ATTEMPTS, RetryQueue, lost_too_often
from orchestrator.distributed.failures import LostWorker, as_multiswag_error


def test_a_node_that_loses_every_worker_fails_no_task():
    queue, nodes = RetryQueue(deque(range(5))), {"bad", "good"}
    while (task := queue.take("bad", nodes)) is not None:
        assert queue.retry(task, "bad")
    assert sorted(queue.take("good", nodes) for _ in range(5)) == list(range(5))


def test_with_no_other_node_a_task_has_its_attempts_and_progress_renews_them():
    queue, outcomes = RetryQueue(deque([0])), []
    while (task := queue.take("only", {"only"})) is not None:
        if len(outcomes) == 2:
            queue.reset_attempts(task)
        outcomes.append(queue.retry(task, "only"))
    assert outcomes == [True] * (ATTEMPTS + 1) + [False]
    named, unnamed = (str(lost_too_often("lost", nodes)) for nodes in (queue.lost_on[0], ()))
    assert named.startswith("lost 3 times without progress, on only; if memory ran out")
    assert unnamed == named.replace(", on only", "")


@pytest.mark.parametrize(
    ("text", "kind"),
    [("uncorrectable ECC error", LostWorker), ("device-side assert triggered", MultiswagError)],
)
def test_a_failing_device_is_a_lost_worker_and_a_failing_kernel_is_not(text, kind):
    with pytest.raises(kind, match=text), as_multiswag_error("member 0"):
        raise torch.AcceleratorError(f"CUDA error: {text}")
