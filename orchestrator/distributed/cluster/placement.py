"""What each worker asks for, and how many of them the cluster has room for."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from orchestrator.settings.sections import Resources

# What a node has of each resource.
Amounts = Mapping[str, float]
ACCELERATOR = "accelerator_type:"


@dataclass(frozen=True)
class WorkerResources:
    """What one worker needs.

    `memory` only limits how many are started. It is not requested from Ray, because autoscalers
    and the caller's placement groups may not declare any.
    """

    cpus: float
    gpus: float
    memory: int = 0
    accelerator: str | None = None

    def __str__(self) -> str:
        return f"{self.cpus:g} CPU" + (f" and {self.gpus:g} GPU" if self.gpus else "")

    @property
    def custom(self) -> dict[str, float]:
        """The request for the accelerator's type, as Ray's own `accelerator_type` makes it."""
        return {ACCELERATOR + self.accelerator: 0.001} if self.accelerator else {}

    @property
    def bundle(self) -> dict[str, float]:
        return {"CPU": self.cpus, **({"GPU": self.gpus} if self.gpus else {}), **self.custom}

    def slots(self, nodes: Sequence[Amounts]) -> int:
        return sum(map(self._slots, nodes))

    def _slots(self, node: Amounts) -> int:
        # The memory is an estimate, so it never keeps the first member off a node.
        limits = [_how_many(self.cpus, node.get("CPU", 0))]
        if self.memory:
            limits.append(max(_how_many(self.memory, node.get("memory", 0)), 1))
        if self.gpus:  # A fraction cannot straddle two GPUs.
            limits.append(int(node.get("GPU", 0)) * _how_many(self.gpus, 1))
        return min(limits) if self.custom.keys() <= node.keys() else 0


def worker_resources(
    resources: Resources, memory: int, nodes: Sequence[Amounts]
) -> WorkerResources:
    gpus = resources.gpus_per_member
    if gpus is None:
        gpus = float(bool(resources.accelerator) or any(node.get("GPU") for node in nodes))
    return WorkerResources(resources.cpus_per_member or 1.0, gpus, memory, resources.accelerator)


def shortage(request: WorkerResources, workers: int, nodes: Sequence[Amounts]) -> str:
    """Describe what a member asks for and what the nodes have, for a message."""
    kinds = list(map(_described, nodes))
    have = "; ".join(
        kind + (f" ({kinds.count(kind)} of them)" if kinds.count(kind) > 1 else "")
        for kind in sorted(set(kinds))
    )
    each = f"{workers} workers, each with " if workers > 1 else ""
    return f"a member asks for {each}{_described(request.bundle)}, and nodes have {have}"


def _described(node: Amounts) -> str:
    kinds = (f" ({key.removeprefix(ACCELERATOR)})" for key in node if key.startswith(ACCELERATOR))
    return f"{node.get('CPU', 0):g} CPU and {node.get('GPU', 0):g} GPU{''.join(kinds)}"


def autoscaled_kinds() -> list[Amounts] | None:
    """Return the node types that an autoscaler can add, or None for a cluster of fixed size.

    Ray has no API for this. The cluster launcher leaves its file. KubeRay starts the head without
    a monitor if it adds an autoscaler; from a worker's pod, one cannot be ruled out.
    """
    if "RAY_USAGE_STATS_KUBERAY_IN_USE" in os.environ:
        words = os.environ.get("KUBERAY_GEN_RAY_START_CMD", "").split()
        return None if "--head" in words and "--no-monitor" not in words else []
    launched = Path.home() / "ray_bootstrap_config.yaml"
    config: dict[str, Any] = (launched.is_file() and yaml.safe_load(launched.read_bytes())) or {}
    return [
        kind.get("resources", {})
        for kind in config.get("available_node_types", {}).values()
        if kind.get("max_workers", config.get("max_workers"))
    ] or None


def _how_many(part: float, whole: float) -> int:
    return int(whole / max(part, 1e-4) + 1e-9)
