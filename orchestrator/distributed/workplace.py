"""What training and evaluation share on a running Ray."""

from typing import Any

import ray

from orchestrator.data import Dataset
from orchestrator.display import Display
from orchestrator.distributed.placement import fit
from orchestrator.plan import Plan
from orchestrator.store import Folder

# What a worker takes before it holds a network: Python, PyTorch and Ray.
WORKER_BYTES = 600_000_000


class Workplace:
    """The data enters the object store here, once."""

    def __init__(self, plan: Plan, data: Dataset, folder: Folder, display: Display) -> None:
        self.plan = plan
        self.folder = folder
        self.display = display
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self.placement = fit(plan.experiment.resources, plan.member_bytes + WORKER_BYTES, nodes)
        self.data = ray.put(data)

    def start(self, actor: Any, *arguments: Any) -> Any:
        """An actor on one member's share, built from the plan and `arguments`."""
        share = actor.options(num_cpus=self.placement.cpus, num_gpus=self.placement.gpus)
        return share.remote(self.plan, *arguments)
