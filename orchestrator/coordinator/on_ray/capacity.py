"""Track how many workers fit on a cluster whose nodes come and go, and wait when none does."""

import time
from dataclasses import replace

import ray

from members.errors import InputError, MultiswagError, error_context
from members.posteriors.swag import check_memory
from orchestrator.devices import SETTING, can_use_gpu
from orchestrator.distributed.cluster import runtime
from orchestrator.distributed.cluster.devices import cluster_gpu_problem
from orchestrator.distributed.cluster.placement import (
    Node,
    autoscaled_kinds,
    shortage,
    worker_resources,
)
from orchestrator.planning.plan import Plan
from orchestrator.progress import Display

# The memory that a worker takes before it holds a network: Python, PyTorch and Ray.
WORKER_BYTES = 600_000_000
DEFAULT_WAIT_MINUTES = 10.0
POLL_SECONDS = 1.0
REMINDER_SECONDS = 120.0
_KEYS = "resources.cpus_per_member, resources.gpus_per_member"


class Capacity:
    """Compares a worker's `request` with the nodes. Ray waits for ever if no node can meet it."""

    def __init__(self, plan: Plan, display: Display) -> None:
        self._resources = plan.experiment.resources
        self._members = plan.experiment.ensemble.members
        self._display = display
        self._nodes, self._polled = _nodes(), time.monotonic()
        self._short_since: float | None = None
        # The sizes of group that have fitted at some time.
        self._had_room: set[int] = set()
        self._last_progress = time.monotonic()
        kinds = None if runtime.embedded() else autoscaled_kinds()
        self._autoscaling = kinds is not None
        self.request = worker_resources(self._resources, 0, [*self._nodes, *(kinds or ())])
        requested = self._resources.gpus_per_member is not None
        growing = self._autoscaling or self._resources.wait_minutes
        if self.request.gpus:
            with error_context(SETTING):
                if not can_use_gpu(cluster_gpu_problem(self.request.gpus), requested, display.note):
                    self.request = replace(self.request, gpus=0)
        elif growing and not requested:
            display.note(f"No GPU is up, so members use CPUs; {SETTING} = 1 asks for GPUs")

    def admit(self, plan: Plan) -> None:
        """Make room for the plan's members, or raise if no node can hold their posteriors."""
        memory = max(self.request.memory, plan.member_bytes + WORKER_BYTES)
        self.request = replace(self.request, memory=memory)
        fitting = [node for node in self._nodes if self.request.slots([node])]
        if fitting and not self._autoscaling and not runtime.embedded():
            largest = max(n.get("memory", 0) + n.get("object_store_memory", 0) for n in fitting)
            with error_context("swag.rank"):
                check_memory(plan.posterior_bytes, int(largest), plan.rank)

    def slots(self, workers: int = 1) -> int:
        """Return how many groups of `workers` workers fit on the nodes, as last polled."""
        slots = self.request.slots(self._nodes) // workers
        return min(slots, self._resources.workers or slots)

    def slots_to_request(self, workers: int = 1) -> int:
        """Return how many groups to ask Ray for. An autoscaler adds nodes only on demand.

        Data-parallel groups are requested one at a time, since even a waiting one takes memory on
        the driver's node.
        """
        slots = self.slots(workers)
        if not self._autoscaling:
            return slots
        wanted = max(slots, self._resources.workers or self._members)
        return wanted if workers == 1 else min(wanted, slots + 1)

    @property
    def short_of_memory(self) -> bool:
        """Whether Ray, left to itself, would start more workers than memory allows."""
        return self.request.slots(self._nodes) < replace(self.request, memory=0).slots(self._nodes)

    def watch(self, workers: int = 1, working: bool = False) -> None:
        """Poll the nodes, show any wait, and raise at its deadline. It must be called often."""
        now = time.monotonic()
        if now - self._polled >= POLL_SECONDS:
            before, self._nodes, self._polled = len(self._nodes), _nodes(), now
            if len(self._nodes) != before:
                self._display.note(f"The cluster has {len(self._nodes)} node(s), and had {before}")
        if not self.slots(workers):
            self._last_progress = now
            self._wait(workers)
            return
        self._short_since = None
        self._had_room.add(workers)
        self._display.drop_bar("waiting")
        if working:
            self._last_progress = now
        elif now - self._last_progress > REMINDER_SECONDS:
            self._last_progress = now
            self._display.note("Still waiting for a worker: other jobs may be using the cluster")

    def _wait(self, workers: int) -> None:
        minutes, had_room = self._resources.wait_minutes, workers in self._had_room
        if minutes is None:
            minutes = DEFAULT_WAIT_MINUTES if self._autoscaling or had_room else 0
        lack = shortage(self.request, workers, self._nodes)
        if not minutes and not had_room:
            keys = f"{_KEYS}, resources.workers_per_member" if workers > 1 else _KEYS
            raise InputError(f"{keys}: {lack}")
        if self._short_since is None:
            self._short_since = time.monotonic()
            self._display.note(f"Waiting up to {minutes:g} minutes for nodes: {lack}")
        waited = (time.monotonic() - self._short_since) / 60
        if waited >= minutes:
            raise MultiswagError(
                f"no node that fits came within {minutes:g} minutes (resources.wait_minutes): "
                f"{lack}. The same command resumes"
            )
        self._display.bar("waiting", waited, minutes, f"for nodes: {waited:.1f}/{minutes:g} min")


def _nodes() -> list[Node]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]
