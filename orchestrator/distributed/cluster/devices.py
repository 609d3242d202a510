"""The device of a Ray worker, and whether a cluster's GPUs can be used."""

import os
from collections.abc import Sequence

import ray
import torch

from members.nn.devices import dedicate_process, threads_for
from orchestrator.devices import gpu_problem
from orchestrator.distributed.cluster.nodes import Node, live_nodes, node_name
from orchestrator.distributed.failures import UnusableGPU

# If this variable is 1, Ray's GPUs only place workers, which then compute on CPUs.
LOGICAL_GPUS = "MULTISWAG_LOGICAL_GPUS"
# Other jobs may hold every GPU. After this long, the check is left to each worker.
PROBE_SECONDS = 60.0
# If the GPUs of this many nodes fail, and none works, the cause is taken to be common to all.
MOST_PROBED = 3


def claim_device(cpus: float | None) -> torch.device:
    """Set up this worker process, and return its device: a GPU only if Ray has assigned one."""
    torch.set_num_threads(threads_for(cpus))
    dedicate_process()
    if not ray.get_gpu_ids() or _are_logical():
        return torch.device("cpu")
    if problem := _node_problem():
        error = UnusableGPU(f"a worker's GPU cannot be used: {problem}")
        error.node = node_name()
        raise error
    torch.set_num_threads(threads_for(cpus or _cpus_beside_gpu()))
    torch.backends.cudnn.benchmark = True
    return torch.device("cuda", torch.cuda.current_device())


def cluster_gpu_problem(gpus: float, nodes: Sequence[Node] | None = None) -> str:
    """Run a kernel on that share of a GPU, on node after node. If it fails on all, return why."""
    if _are_logical():
        return ""
    problem = ""
    nodes = live_nodes() if nodes is None else nodes
    ids = [node.id for node in nodes if node.resources.get("GPU")]
    for _ in ids[:MOST_PROBED]:
        among = {"ray.io/node-id": f"in({','.join(ids)})"}
        probe = ray.remote(num_cpus=0, num_gpus=gpus, label_selector=among)(_probe).remote()
        try:
            node, problem = ray.get(probe, timeout=PROBE_SECONDS)
        except ray.exceptions.RayError:
            ray.cancel(probe)
            return ""
        if not problem:
            break
        ids.remove(node)
    return problem


def _probe() -> tuple[str, str]:
    return ray.get_runtime_context().get_node_id(), _node_problem()


def _cpus_beside_gpu() -> float:
    """Return this worker's share of its node's CPUs, if they were divided as the GPUs are."""
    context = ray.get_runtime_context()
    (node,) = (one["Resources"] for one in ray.nodes() if one["NodeID"] == context.get_node_id())
    return float(node.get("CPU", 1) * context.get_assigned_resources().get("GPU", 1) / node["GPU"])


def _node_problem() -> str:
    problem = "" if _are_logical() else gpu_problem()
    return problem and f"on {ray.util.get_node_ip_address()}, {problem}"


def _are_logical() -> bool:
    return os.environ.get(LOGICAL_GPUS) == "1"
