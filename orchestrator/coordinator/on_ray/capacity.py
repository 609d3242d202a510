"""Track how many workers fit on a cluster whose nodes come and go, and wait when none does."""

import math
import sys
import time
from collections import Counter
from dataclasses import replace

from members.errors import InputError, MultiswagError, error_context
from members.posteriors.swag import check_memory
from orchestrator.coordinator.on_ray.sharing import CLAIM_SECONDS, Claim, Claims, fair_share
from orchestrator.devices import SETTING, can_use_gpu
from orchestrator.distributed.cluster import runtime
from orchestrator.distributed.cluster.devices import MOST_PROBED, cluster_gpu_problem
from orchestrator.distributed.cluster.nodes import Node, live_nodes, without
from orchestrator.distributed.cluster.placement import (
    autoscaled_kinds,
    shortage,
    worker_resources,
)
from orchestrator.distributed.failures import GPUFailed, UnusableGPU, short_cause
from orchestrator.planning.plan import Plan
from orchestrator.progress import Display

# The memory that a worker takes before it holds a network: Python, PyTorch and Ray.
WORKER_BYTES = 600_000_000
DEFAULT_WAIT_MINUTES = 10.0
POLL_SECONDS = 1.0
REMINDER_SECONDS = 120.0
# A node is given up when its GPUs have failed during this many tasks.
GPU_FAILURES = 2


class Capacity:
    """Compares a worker's `request` with the nodes. Ray waits for ever if no node can meet it."""

    def __init__(self, plan: Plan, display: Display) -> None:
        self._resources = plan.experiment.resources
        self._members = plan.experiment.ensemble.members
        self._display = display
        self._faulty: set[str] = set()
        self._see(live_nodes())
        self._polled = -math.inf
        self._gpu_failures: Counter[str] = Counter()
        self._claims = None if runtime.embedded() else Claims()
        # The workers that fairness allows, and the last time at which this driver had more.
        self._share, self._exceeded = sys.maxsize, -math.inf
        self._short_since: float | None = None
        # The sizes of group that have fitted at some time.
        self._had_room: set[int] = set()
        self._last_progress = time.monotonic()
        kinds = None if runtime.embedded() else autoscaled_kinds()
        self.is_autoscaling = kinds is not None
        self.request = worker_resources(self._resources, 0, [*self._nodes, *(kinds or ())])
        # Whether members get GPUs depends on the nodes, and a restarted cluster has none at first.
        while not self.is_autoscaling and self._has_no_workers:
            self.watch()
            time.sleep(POLL_SECONDS)
            self.request = worker_resources(self._resources, 0, self._nodes)
        requested = self._resources.gpus_per_member is not None or bool(self.request.accelerator)
        growing = self.is_autoscaling or self._resources.wait_minutes
        if self.request.gpus:
            with error_context(SETTING):
                problem = cluster_gpu_problem(self.request.gpus, self._fitting)
                if not can_use_gpu(problem, requested, display.note):
                    self.request = replace(self.request, gpus=0)
        elif growing and not requested:
            display.note(f"No GPU is up, so members use CPUs; {SETTING} = 1 asks for GPUs")

    def _see(self, live: list[Node]) -> None:
        """Sort the nodes. Usable ones have the user's labels, and are sound and here to stay."""
        self._live, labels = live, self._resources.labels
        self._unwanted = [node for node in live if node.is_draining or node.id in self._faulty]
        self._usable = [
            node for node in live if node not in self._unwanted and node.matches(labels)
        ]
        self._nodes = [node.resources for node in self._usable]

    @property
    def _fitting(self) -> list[Node]:
        return [node for node in self._usable if self.request.slots([node.resources])]

    @property
    def _has_no_workers(self) -> bool:
        return not any(node.resources.get("CPU") for node in self._live)

    @property
    def labels(self) -> dict[str, str]:
        """The label selector for a new worker."""
        return without(self._resources.labels, self._unwanted)

    def reason_to_leave(self, names: str) -> str:
        """Say why a worker on the nodes with those names should not stay there, or return ""."""
        for node in (node for node in self._unwanted if node.is_in(names)):
            return "its node is being drained" if node.is_draining else "its node has a faulty GPU"
        return ""

    def blame(self, error: BaseException | None, names: str) -> None:
        """Stop using a node, if `error` shows that it has a faulty GPU and there are others.

        If there are none, raise the error, unless the GPU may still work.
        """
        is_unusable = isinstance(error, UnusableGPU)
        names = error.node if isinstance(error, UnusableGPU) else names
        if isinstance(error, GPUFailed):
            self._gpu_failures[names] += 1
        blamed = {node.id for node in self._live if node.is_in(names)}
        if not (is_unusable or self._gpu_failures[names] >= GPU_FAILURES) or blamed <= self._faulty:
            return
        may_grow = self.is_autoscaling and len(self._faulty) < MOST_PROBED - 1
        if len(blamed) == 1 and (may_grow or {node.id for node in self._fitting} - blamed):
            self._faulty |= blamed
            self._see(self._live)
            self._display.note(f"The node {names} is left out: {short_cause(error)}")
        elif isinstance(error, UnusableGPU):
            raise error

    def admit(self, plan: Plan) -> None:
        """Make room for the plan's members, or raise if no node can hold their posteriors."""
        memory = max(self.request.memory, plan.member_bytes + WORKER_BYTES)
        self.request = replace(self.request, memory=memory)
        fitting = [node.resources for node in self._fitting]
        if fitting and not self.is_autoscaling and not runtime.embedded():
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
        return self.request.slots(self._nodes) < replace(self.request, memory=0).slots(self._nodes)

    def watch(self, workers: int = 1, wanted: int = 0, held: int = 0) -> None:
        """Poll the nodes, show any wait, and raise at its deadline. It must be called often.

        `wanted` groups of `workers` workers would have work, and `held` are up.
        """
        now = time.monotonic()
        if self._claims:
            wanted = self._claims.lately(min(wanted, self._resources.workers or wanted) * workers)
        if now - self._polled >= POLL_SECONDS:
            before, self._polled = len(self._live), now
            self._see(live_nodes())
            if len(self._live) != before:  # A lost node's members say so themselves.
                tell = self._display.note if len(self._live) > before else self._display.log
                tell(f"The cluster has {len(self._live)} node(s), and had {before}")
            self._claim(wanted)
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

    def _claim(self, wanted: int) -> None:
        if not self._claims:
            return
        request, nodes = self.request, self._fitting
        slots = {node.id: request.slots([node.resources]) for node in nodes}
        mine = Claim(self._claims.began, request.cpus, request.gpus, wanted, slots)
        self._share = sys.maxsize
        if others := self._claims.exchange(mine):
            total = sum(node.resources["GPU" if request.gpus else "CPU"] for node in nodes)
            self._share = fair_share(replace(mine, workers=sys.maxsize), others, total)

    def _wait(self, workers: int) -> None:
        resources, had_room = self._resources, workers in self._had_room
        if (minutes := resources.wait_minutes) is None:
            may_grow = self.is_autoscaling or had_room or self._has_no_workers
            minutes = DEFAULT_WAIT_MINUTES if may_grow else 0
        lack = shortage(self.request, workers, self._nodes)
        if resources.labels and not self._nodes:
            lack = f"no usable node has the labels {resources.labels}"
        elif unused := len(self._live) - len(self._nodes):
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
