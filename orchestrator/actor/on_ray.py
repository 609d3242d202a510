"""The Ray actor that hosts a `Worker`. It returns only CPU data."""

from collections.abc import Callable, Iterator
from typing import Any

import ray

from orchestrator.actor.loop import TrainingUpdates
from orchestrator.actor.worker import Worker
from orchestrator.coordinator.worker_pool import WorkerInfo
from orchestrator.data import Dataset
from orchestrator.distributed.cluster.devices import claim_device
from orchestrator.distributed.failures import as_multiswag_error
from orchestrator.planning.plan import Plan
from orchestrator.store.phases import Resume
from orchestrator.store.storage import Probe, Storage


def node_name() -> str:
    """Return the node's address, with the start of its id to tell apart nodes on one machine."""
    return f"{ray.util.get_node_ip_address()} ({ray.get_runtime_context().get_node_id()[:6]})"


@ray.remote
class WorkerActor:
    """Trains one member after another and then evaluates, because starting PyTorch takes seconds.

    Ray never restarts it, since it would come back without its state. Its work goes to another.
    """

    def __init__(self, plan: Plan, data: Dataset, probe: Probe) -> None:
        self._worker = Worker(plan, data, claim_device(plan.experiment.resources.cpus_per_member))
        self._probed = probe.run()
        self._who = ""
        self._updates: Iterator[TrainingUpdates] = iter(())

    def ready(self) -> WorkerInfo:
        with as_multiswag_error("a worker"):
            self._worker.plan.check_installed()
            return WorkerInfo(node_name(), (self._probed,), self._worker.stack_limit)

    def use(self, plan: Plan) -> None:
        self._worker.plan = plan

    def begin(self, resumes: dict[int, Resume], storage: Storage) -> TrainingUpdates | None:
        noun = "members" if len(resumes) > 1 else "member"
        self._who = f"{noun} {', '.join(map(str, resumes))}"
        self._updates = self._worker.train(resumes, storage)
        return self.advance()

    def advance(self) -> TrainingUpdates | None:
        """Train until the next update and return it, or return None at the end."""
        with as_multiswag_error(self._who):
            return next(self._updates, None)

    def compute(self, who: str, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call a method of `Worker`. `who` names the work in an error message."""
        with as_multiswag_error(who):
            return method(self._worker, *arguments)
