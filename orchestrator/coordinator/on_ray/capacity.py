"""Track how many workers fit on a cluster whose nodes come and go, and wait when none does."""

import math
import sys
import time
from dataclasses import replace

from members.errors import InputError, MultiswagError, error_context
from members.posteriors.swag import check_memory
from orchestrator.coordinator.on_ray.sharing import CLAIM_SECONDS, Claim, Claims, fair_share
from orchestrator.coordinator.on_ray.usable_nodes import UsableNodes
from orchestrator.devices import SETTING, can_use_gpu
from orchestrator.distributed.cluster import runtime
from orchestrator.distributed.cluster.devices import cluster_gpu_problem
from orchestrator.distributed.cluster.nodes import live_nodes
from orchestrator.distributed.cluster.placement import (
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


class Capacity:
    """Compares a worker's `request` with the nodes. Ray waits for ever if no node can meet it."""

    def __init__(self, plan: Plan, display: Display) -> None:
        self._resources = plan.experiment.resources
        self._members = plan.experiment.ensemble.members
        self._display = display
        self._polled = -math.inf
        self._claims = None if runtime.embedded() else Claims()
        # The workers that fairness allows, and the last time at which this driver had more.
        self._share, self._exceeded = sys.maxsize, -math.inf
        self._short_since: float | None = None
        # The sizes of group that have fitted at some time.
        self._had_room: set[int] = set()
        self._last_progress = time.monotonic()
        kinds = None if runtime.embedded() else autoscaled_kinds()
        self.is_autoscaling = kinds is not None
        self.nodes = UsableNodes(self._resources.labels, self.is_autoscaling, display.note)
        self.nodes.update(live_nodes())
        self.request = worker_resources(self._resources, 0, [*self.nodes.amounts, *(kinds or ())])
        # Whether members get GPUs depends on the nodes, and a restarted cluster has none at first.
        while not self.is_autoscaling and self.nodes.has_no_workers:
            self.watch()
            time.sleep(POLL_SECONDS)
            self.request = worker_resources(self._resources, 0, self.nodes.amounts)
        requested = self._resources.gpus_per_member is not None or bool(self.request.accelerator)
        growing = self.is_autoscaling or self._resources.wait_minutes
        if self.request.gpus:
            with error_context(SETTING):
                problem = cluster_gpu_problem(self.request.gpus, self.nodes.fitting(self.request))
                if not can_use_gpu(problem, requested, display.note):
                    self.request = replace(self.request, gpus=0)
        elif growing and not requested:
            display.note(f"No GPU is up, so members use CPUs; {SETTING} = 1 asks for GPUs")

    def admit(self, plan: Plan) -> None:
        """Make room for the plan's members, or raise if no node can hold their posteriors."""
        memory = max(self.request.memory, plan.member_bytes + WORKER_BYTES)
        self.request = replace(self.request, memory=memory)
        fitting = [node.resources for node in self.nodes.fitting(self.request)]
        if fitting and not self.is_autoscaling and not runtime.embedded():
            largest = max(n.get("memory", 0) + n.get("object_store_memory", 0) for n in fitting)
            with error_context("swag.rank"):
                check_memory(plan.posterior_bytes, int(largest), plan.rank)

    def slots(self, workers: int = 1) -> int:
        """Return how many groups of `workers` workers fit on the nodes, as last polled."""
        slots = self.request.slots(self.nodes.amounts) // workers
        return min(slots, self._resources.workers or slots)

    def slots_to_request(self, workers: int = 1) -> int:
        """Return how many groups to ask Ray for. An autoscaler adds nodes only on demand.

        Data-parallel groups are requested one at a time, since even a waiting one takes memory on
        the driver's node.
        """
        slots = self.slots(workers)
        if not self.is_autoscaling or time.monotonic() - self._exceeded < CLAIM_SECONDS:
            return min(slots, self.share(workers))
        wanted = max(slots, self._resources.workers or self._members)
        return wanted if workers == 1 else min(wanted, slots + 1)

    def share(self, workers: int = 1) -> int:
        """Return how many groups this driver may keep, given the other drivers on the cluster."""
        return max(self._share // workers, 1)

    @property
    def short_of_memory(self) -> bool:
        """Whether Ray, left to itself, would start more workers than memory allows."""
        unlimited = replace(self.request, memory=0)
        return self.request.slots(self.nodes.amounts) < unlimited.slots(self.nodes.amounts)

    def watch(self, workers: int = 1, wanted: int = 0, held: int = 0) -> None:
        """Poll the nodes, show any wait, and raise at its deadline. It must be called often.

        `wanted` groups of `workers` workers would have work, and `held` are up.
        """
        now = time.monotonic()
        if self._claims:
            wanted = self._claims.lately(min(wanted, self._resources.workers or wanted) * workers)
        if now - self._polled >= POLL_SECONDS:
            before, self._polled = len(self.nodes.live), now
            self.nodes.update(live_nodes())
            if len(self.nodes.live) != before:  # A lost node's members say so themselves.
                tell = self._display.note if len(self.nodes.live) > before else self._display.log
                tell(f"The cluster has {len(self.nodes.live)} node(s), and had {before}")
            self._claim(wanted, workers)
        if held > self.share(workers):
            self._exceeded = now
        if not self.slots(workers):
            self._last_progress = now
            self._wait(workers)
            return
        self._short_since = None
        self._had_room.add(workers)
        self._display.drop_bar("waiting")
        if held:
            self._last_progress = now
        elif now - self._last_progress > REMINDER_SECONDS:
            self._last_progress = now
            self._display.note("Still waiting for a worker: other jobs may be using the cluster")

    def close(self) -> None:
        if self._claims:
            self._claims.withdraw()

    def _claim(self, wanted: int, size: int) -> None:
        if not self._claims:
            return
        request, nodes = self.request, self.nodes.fitting(self.request)
        slots = {node.id: request.slots([node.resources]) for node in nodes}
        mine = Claim(self._claims.began, request.cpus, request.gpus, wanted, slots, size)
        self._share = sys.maxsize
        if others := self._claims.exchange(mine):
            total = sum(node.resources["GPU" if request.gpus else "CPU"] for node in nodes)
            self._share = fair_share(replace(mine, workers=sys.maxsize), others, total)

    def _wait(self, workers: int) -> None:
        resources, had_room = self._resources, workers in self._had_room
        if (minutes := resources.wait_minutes) is None:
            may_grow = self.is_autoscaling or had_room or self.nodes.has_no_workers
            minutes = DEFAULT_WAIT_MINUTES if may_grow else 0
        lack = shortage(self.request, workers, self.nodes.amounts)
        if not self.nodes.usable:
            labelled = f"no usable node has the labels {resources.labels}"
            lack = labelled if resources.labels else "every node is faulty or being drained"
        elif unused := len(self.nodes.live) - len(self.nodes.amounts):
            lack += f"; {unused} more lack the labels, have a faulty GPU or are being drained"
        if not minutes and not had_room:
            keys = ["cpus_per_member", "gpus_per_member", *["workers_per_member"] * (workers > 1)]
            keys += [key for key in ("accelerator", "labels") if getattr(resources, key)]
            raise InputError(f"{', '.join(f'resources.{key}' for key in keys)}: {lack}")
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
