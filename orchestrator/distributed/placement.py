"""How many workers fit on the cluster, and what each of them asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from members.errors import InputError
from orchestrator.settings.sections import Resources


@dataclass(frozen=True)
class Placement:
    slots: int
    cpus: float
    gpus: float

    def __str__(self) -> str:
        return f"{self.cpus:g} CPU" + (f" and {self.gpus:g} GPU" if self.gpus else "")


def fit(resources: Resources, memory: int, nodes: Sequence[Mapping[str, float]]) -> Placement:
    """A request that no node can meet is refused, since Ray would wait for it for ever."""
    cpus, gpus = resources.cpus_per_member, resources.gpus_per_member
    if gpus is None:
        gpus = float(any(node.get("GPU") for node in nodes))

    def slots(node: Mapping[str, float]) -> int:
        limits = [_times(cpus, node.get("CPU", 0)), max(_times(memory, node.get("memory", 0)), 1)]
        if gpus:  # A fraction cannot straddle two GPUs.
            limits.append(int(node.get("GPU", 0)) * _times(gpus, 1))
        return min(limits)

    total = sum(map(slots, nodes))
    if not total:
        kinds = {f"{node.get('CPU', 0):g} CPU and {node.get('GPU', 0):g} GPU" for node in nodes}
        raise InputError(
            f"resources.cpus_per_member, resources.gpus_per_member: a member asks for {cpus:g} CPU "
            f"and {gpus:g} GPU, and nodes have {'; '.join(sorted(kinds))}"
        )
    return Placement(min(total, resources.workers or total), cpus, gpus)


def _times(part: float, whole: float) -> int:
    return int(whole / max(part, 1e-4) + 1e-9)
