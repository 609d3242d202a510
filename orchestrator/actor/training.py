"""The task that trains members."""

from dataclasses import dataclass, field

from orchestrator.actor.sources import source_of
from orchestrator.actor.worker import Place, Send, Task, Worker
from orchestrator.planning.plan import Plan
from orchestrator.store.phases import Resume


@dataclass(frozen=True)
class TrainMembers(Task[None]):
    """Trains one member, or a stack of them, and sends `TrainingUpdates`.

    The driver fills in `resumes`, which say where each member stands, when a worker takes the task.
    """

    plan: Plan
    members: list[int]
    resumes: dict[int, Resume] = field(default_factory=dict)

    ON_RETRY = "resumes from its checkpoint"
    MEMORY_SETTINGS = "resources.workers"

    @property
    def label(self) -> str:
        first, *others = self.members
        return f"the stack of members {first} to {others[-1]}" if others else f"member {first}"

    @property
    def place(self) -> Place:
        return source_of(self.plan).PLACE

    @property
    def processes(self) -> int:
        return self.plan.experiment.resources.workers_per_member

    @property
    def parts(self) -> int:
        return len(self.members)

    def run(self, worker: Worker, send: Send) -> None:
        source_of(self.plan).train(worker, self.resumes, send)
