"""A cluster's nodes, with their labels and drain notices."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import ray
from ray._private import state


@dataclass(frozen=True)
class Node:
    id: str
    resources: Mapping[str, float]
    labels: Mapping[str, str] = field(default_factory=dict)
    # It is about to go, as a spot instance does after its notice.
    is_draining: bool = False

    def is_in(self, names: str) -> bool:
        """Whether `names`, which joins one or more results of `node_name`, has this node."""
        return f"({self.id[:6]})" in names

    def matches(self, selector: Mapping[str, str]) -> bool:
        """Apply a label selector of Ray's, whose values are like a, in(a,b), !a or !in(a,b)."""
        for key, wanted in selector.items():
            values = re.sub(r"^!?(in\((.*)\)$)?", r"\2", wanted).replace(" ", "").split(",")
            if (self.labels.get(key) in values) == wanted.startswith("!"):
                return False
        return True


def live_nodes() -> list[Node]:
    draining = state.state.get_draining_nodes()
    return [
        Node(node["NodeID"], node["Resources"], node["Labels"], node["NodeID"] in draining)
        for node in ray.nodes()
        if node["Alive"]
    ]


def node_name() -> str:
    """Return this node's address, with the start of its id to tell apart nodes on one machine."""
    return f"{ray.util.get_node_ip_address()} ({ray.get_runtime_context().get_node_id()[:6]})"
