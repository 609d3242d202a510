from orchestrator.coordinator.on_ray.usable_nodes import GPU_FAILURES, UsableNodes
from orchestrator.distributed.cluster.nodes import Node
from orchestrator.distributed.cluster.placement import WorkerResources
from orchestrator.distributed.failures import GPUFailed


def test_code_that_crashes_every_gpu_takes_out_only_two_nodes():
    nodes = UsableNodes({}, False, (notes := []).append)
    nodes.update([Node(str(at) * 6, {"CPU": 1, "GPU": 1}) for at in range(6)])
    for node in nodes.live * GPU_FAILURES:
        nodes.blame(GPUFailed("illegal memory access"), f"({node.id})", WorkerResources(1, 1))
    assert (len(nodes.usable), len(notes)) == (4, 2)
