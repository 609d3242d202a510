"""Which nodes a command's workers may use, as nodes are drained or turn out to have faulty GPUs."""

from collections import Counter
from collections.abc import Callable, Mapping

from orchestrator.distributed.cluster.devices import MOST_PROBED
from orchestrator.distributed.cluster.nodes import Node
from orchestrator.distributed.cluster.placement import WorkerResources
from orchestrator.distributed.failures import GPUFailed, UnusableGPU, short_cause

# A node is given up when its GPUs have failed during this many tasks.
GPU_FAILURES = 2


class UsableNodes:
    """Of the `live` nodes, the `usable` ones have the user's labels, and are sound and staying."""

    def __init__(
        self, labels: Mapping[str, str], is_autoscaling: bool, note: Callable[[str], None]
    ) -> None:
        self._labels, self._is_autoscaling, self._note = labels, is_autoscaling, note
        self._faulty: set[str] = set()
        self._gpu_failures: Counter[str] = Counter()
        self.update([])

    def update(self, live: list[Node]) -> None:
        self.live = live
        self._unwanted = [node for node in live if node.is_draining or node.id in self._faulty]
        self.usable = [n for n in live if n not in self._unwanted and n.matches(self._labels)]
        self.amounts = [node.resources for node in self.usable]

    def fitting(self, request: WorkerResources) -> list[Node]:
        return [node for node in self.usable if request.slots([node.resources])]

    @property
    def has_no_workers(self) -> bool:
        return not any(node.resources.get("CPU") for node in self.live)

    @property
    def selector(self) -> dict[str, str]:
        """The label selector for a new worker."""
        ids = ",".join(sorted(node.id for node in self._unwanted))
        return {**self._labels, **({"ray.io/node-id": f"!in({ids})"} if ids else {})}

    def reason_to_leave(self, names: str) -> str:
        """Say why a worker on the nodes with those names should not stay there, or return ""."""
        for node in (node for node in self._unwanted if node.is_in(names)):
            return "its node is being drained" if node.is_draining else "its node has a faulty GPU"
        return ""

    def blame(self, error: BaseException | None, names: str, request: WorkerResources) -> None:
        """Stop using a node, if `error` shows that it has a faulty GPU and there are others.

        If there are none, raise the error, unless the GPU may still work.
        """
        if isinstance(error, UnusableGPU):
            names = error.node
        else:
            self._gpu_failures[names] += isinstance(error, GPUFailed)
            if not isinstance(error, GPUFailed) or self._gpu_failures[names] < GPU_FAILURES:
                return
        blamed = {node.id for node in self.live if node.is_in(names)}
        if blamed <= self._faulty:
            return
        are_few = len(self._faulty) < MOST_PROBED - 1
        if not are_few and isinstance(error, GPUFailed):  # The user's code is the likelier cause.
            return
        may_grow = self._is_autoscaling and are_few
        if len(blamed) == 1 and (may_grow or {one.id for one in self.fitting(request)} - blamed):
            self._faulty |= blamed
            self.update(self.live)
            self._note(f"The node {names} is left out: {short_cause(error)}")
        elif isinstance(error, UnusableGPU):
            raise error
