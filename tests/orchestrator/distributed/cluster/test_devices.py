"""A real Ray that counts a GPU which PyTorch cannot use."""

from unittest.mock import Mock

import pytest
import ray

from members.errors import InputError, MultiswagError
from orchestrator.coordinator.on_ray import capacity
from orchestrator.coordinator.on_ray.capacity import Capacity
from orchestrator.deploy.on_ray import gpus_to_use
from orchestrator.distributed.cluster import runtime
from orchestrator.distributed.cluster.devices import LOGICAL_GPUS, _cpus_beside_gpu, claim_device
from orchestrator.distributed.cluster.nodes import Node
from orchestrator.distributed.failures import fetch
from orchestrator.pipeline import prepare
from tests.orchestrator.cases import TINY


@pytest.fixture(scope="module", autouse=True)
def _cluster(forked_workers):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "99")
        patch.delenv(LOGICAL_GPUS, raising=False)
        with runtime.ray_session(num_cpus=2, num_gpus=1, object_store_memory=100_000_000):
            yield


def capacity_for(gpus, display):
    return Capacity(prepare(TINY.override({"resources.gpus_per_member": gpus}))[0], display)


def test_members_that_asked_for_no_gpu_get_every_cpu_and_a_warning():
    found = capacity_for(None, display := Mock())
    assert (found.request.gpus, found.slots()) == (0, 2)
    (note,) = display.note.call_args.args
    assert note.startswith("Using CPUs, since the GPU cannot be used: on 127.0.0.1, ")


def test_a_worker_that_gets_the_gpu_fails_and_is_not_lost():
    with pytest.raises(MultiswagError, match=r"^a worker's GPU cannot be used: on 127.0.0.1, \w"):
        fetch(ray.remote(num_gpus=1)(claim_device).remote(1))


def test_a_gpu_workers_threads_are_its_share_of_the_nodes_cpus():
    for gpus, cpus in ((1, 2), (0.5, 1)):
        assert fetch(ray.remote(num_gpus=gpus)(_cpus_beside_gpu).remote()) == cpus


def test_a_request_for_the_gpu_is_refused(monkeypatch):
    found = ray.put((ray.get_runtime_context().get_node_id(), "bad"))
    monkeypatch.setattr(ray, "remote", Mock(return_value=lambda _: Mock(remote=lambda: found)))
    with pytest.raises(InputError, match=r"^resources.gpus_per_member: .* cannot be used: bad$"):
        capacity_for(0.5, Mock())
    with pytest.raises(InputError, match=r"^--device: .* cannot be used: bad$"):
        gpus_to_use("cuda", Mock())
    assert gpus_to_use(None, note := Mock()) == gpus_to_use("cpu", note) == 0
    assert note.call_count == 1


def test_no_task_is_started_for_cpus_or_logical_gpus(monkeypatch):
    monkeypatch.setattr(ray, "remote", lambda **_: pytest.fail("a task was started"))
    assert capacity_for(0, Mock()).request.gpus == 0
    monkeypatch.setenv(LOGICAL_GPUS, "1")
    assert capacity_for(None, Mock()).request.gpus == 1
    monkeypatch.delenv(LOGICAL_GPUS)
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"CPU": 2})
    monkeypatch.setattr(capacity, "live_nodes", lambda: [Node("head", {"CPU": 2})])
    assert capacity_for(1, Mock()).request.gpus == 1  # An autoscaler may add one.
    with pytest.raises(InputError, match="Ray counts no GPU"):
        gpus_to_use("cuda", Mock())
