"""The Ray actors. They hold no logic of their own, and send only CPU data."""

from typing import Any

import ray
import torch
from ray.exceptions import RayActorError, RayError, RayTaskError

from members import MultiswagError, Posterior, Prediction
from orchestrator.data import Dataset
from orchestrator.member import train_member
from orchestrator.plan import Plan
from orchestrator.scoring import Scorer, Shard
from orchestrator.store import Report, Resume


def claim_device(cpus: float) -> torch.device:
    """Take this worker's share. With no GPU from Ray it uses none, though it sees them all."""
    torch.set_num_threads(max(int(cpus), 1))
    if ray.get_gpu_ids() and torch.cuda.is_available():
        torch.backends.cudnn.benchmark = True
        return torch.device("cuda", 0)
    return torch.device("cpu")


def fetch(reference: ray.ObjectRef, worker: str) -> Any:
    """`ray.get`. A lost worker is the caller's to replace; an error in one would only repeat."""
    try:
        return ray.get(reference)
    except (RayTaskError, RayActorError) as error:
        if isinstance(error, RayActorError) and not error.actor_init_failed:
            raise
        raise plain_error(error, worker) from error


def plain_error(error: BaseException, worker: str) -> BaseException:
    """One line, without Ray's wrapping."""
    cause = getattr(error, "cause", None) or error
    if isinstance(cause, MultiswagError):
        return cause
    # Ray's own messages end with their cause; the others start with it.
    lines = str(cause).strip().splitlines() or [""]
    text = lines[-1] if isinstance(cause, RayError) else f"{type(cause).__name__}: {lines[0]}"
    if isinstance(cause, torch.OutOfMemoryError | MemoryError):
        text += "; lower train.batch_size or evaluate.batch_size"
    return MultiswagError(f"{worker} failed with {text} (run.log has the details)")


@ray.remote
class MemberActor:
    """Trains one member. If it is lost, the coordinator starts another from the checkpoint."""

    def __init__(self, plan: Plan, data: Dataset, index: int, resume: Resume) -> None:
        device = claim_device(plan.experiment.resources.cpus_per_member)
        self._reports = train_member(plan, data, index, resume, device)

    def advance(self) -> Report | None:
        """Train until there is news; None at the end."""
        return next(self._reports, None)


@ray.remote(max_restarts=2, max_task_retries=2)
class EvaluatorActor:
    """Scores shards. It keeps nothing between them, so Ray can restart it."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._device = claim_device(plan.experiment.resources.cpus_per_member)
        self._scorer: Scorer | None = None

    def score(self, data: Dataset, shard: Shard, posterior: Posterior) -> Prediction:
        # Data comes with each call: Ray warns of a restartable actor that is built from it.
        plan = self._plan
        self._scorer = self._scorer or Scorer(plan, data, "test", plan.conditions, self._device)
        return self._scorer.score(shard, posterior, plan.experiment.swag.scale)
