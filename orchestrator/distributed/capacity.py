"""The room on a cluster whose nodes come and go, and how long to wait when there is none."""

import time

import ray

from members.errors import InputError, MultiswagError
from orchestrator.display import Display
from orchestrator.distributed import runtime
from orchestrator.distributed.placement import Node, autoscaled_kinds, share_of, shortage
from orchestrator.plan import Plan

# What a worker takes before it holds a network: Python, PyTorch and Ray.
WORKER_BYTES = 600_000_000
USUAL_WAIT_MINUTES = 10.0
LOOK_SECONDS = 1.0
_KEYS = "resources.cpus_per_member, resources.gpus_per_member"


class Capacity:
    """Ray would wait for ever, in silence, for a request that no node can meet."""

    def __init__(self, plan: Plan, display: Display) -> None:
        self._resources = plan.experiment.resources
        self._members = plan.experiment.ensemble.members
        self._display = display
        self._nodes, self._looked = _nodes(), time.monotonic()
        self._short_since: float | None = None
        self._had_room = False
        kinds = None if runtime.embedded() else autoscaled_kinds()
        self._autoscaling = kinds is not None
        self.share = share_of(self._resources, plan.member_bytes + WORKER_BYTES, self._nodes, kinds)
        if self._autoscaling and self._resources.gpus_per_member is None and not self.share.gpus:
            display.note(
                "No GPU is up, so members use CPUs; with resources.gpus_per_member = 1 the "
                "autoscaler would be asked for GPUs"
            )

    def slots(self, workers: int = 1) -> int:
        """How many teams of `workers` fit now. Call it often: it is what ends a wait."""
        if time.monotonic() - self._looked >= LOOK_SECONDS:
            before, self._nodes, self._looked = len(self._nodes), _nodes(), time.monotonic()
            if len(self._nodes) != before:
                self._display.note(f"The cluster has {len(self._nodes)} node(s), and had {before}")
        slots = self.share.slots(self._nodes) // workers
        if slots:
            self._short_since, self._had_room = None, True
            self._display.drop_bar("waiting")
        else:
            self._wait(workers)
        return min(slots, self._resources.workers or slots)

    def worth_asking(self, workers: int = 1) -> int:
        """An autoscaler adds nodes only for what has been asked for, so ask it for more."""
        slots = self.slots(workers)
        return self._resources.workers or max(slots, self._members) if self._autoscaling else slots

    def _wait(self, workers: int) -> None:
        minutes = self._resources.wait_minutes
        if minutes is None:
            minutes = USUAL_WAIT_MINUTES if self._autoscaling or self._had_room else 0
        lack = shortage(self.share, workers, self._nodes)
        if not minutes and not self._had_room:
            raise InputError(f"{_KEYS}{', resources.workers_per_member' * (workers > 1)}: {lack}")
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
