"""What training, evaluation and trials share on a running Ray."""

from functools import partial

import ray

from orchestrator.data import Dataset
from orchestrator.display import Display
from orchestrator.distributed import team
from orchestrator.distributed.actors import Worker
from orchestrator.distributed.capacity import Capacity
from orchestrator.distributed.crew import Crew
from orchestrator.plan import Plan
from orchestrator.roster import Roster
from orchestrator.store.folder import Folder


class Workplace:
    """The data enters the object store here, once."""

    def __init__(
        self, plan: Plan, data: Dataset, folder: Folder, display: Display, roster: Roster
    ) -> None:
        self.plan = plan
        self.folder = folder
        self.display = display
        self.roster = roster
        self.capacity = Capacity(plan, display)
        self.data = ray.put(data)
        share = self.capacity.share
        worker = Worker.options(num_cpus=share.cpus, num_gpus=share.gpus)  # type: ignore[attr-defined]
        self.crew = Crew(partial(worker.remote, plan, self.data), self.capacity, display)

    def trainers(self) -> Crew:
        """The crew, or one of data-parallel teams."""
        size = self.plan.experiment.resources.workers_per_member
        if size == 1:
            return self.crew
        hire = partial(team.hire, self.plan, self.data, self.capacity.share)
        return Crew(hire, self.capacity, self.display, size, team.end)
