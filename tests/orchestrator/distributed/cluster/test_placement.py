from dataclasses import replace
from unittest.mock import Mock

import pytest

from members.errors import InputError
from orchestrator.coordinator.on_ray import capacity
from orchestrator.distributed.cluster import runtime
from orchestrator.distributed.cluster.placement import (
    WorkerResources,
    autoscaled_kinds,
    shortage,
    worker_resources,
)
from orchestrator.pipeline import prepare
from orchestrator.settings.sections import Resources
from tests.orchestrator.cases import TINY

LAPTOP = {"CPU": 8, "memory": 16e9}
SERVER = {"CPU": 16, "GPU": 2, "memory": 64e9}


@pytest.mark.parametrize(
    ("settings", "memory", "nodes", "expected"),
    [
        ({}, 1e9, [LAPTOP], (8, 0)),
        ({"cpus_per_member": 3}, 1e9, [LAPTOP, LAPTOP], (4, 0)),
        ({}, 5e9, [LAPTOP], (3, 0)),
        ({}, 99e9, [LAPTOP], (1, 0)),
        ({"gpus_per_member": 0}, 20e9, [LAPTOP, SERVER], (4, 0)),
        ({}, 1e9, [LAPTOP, SERVER], (2, 1)),
        ({"gpus_per_member": 0}, 1e9, [SERVER], (16, 0)),
        ({"gpus_per_member": 0.4}, 1e9, [SERVER], (4, 0.4)),
        ({"gpus_per_member": 0.2}, 1e9, [SERVER], (10, 0.2)),
        ({"gpus_per_member": 1}, 1e9, [LAPTOP], (0, 1)),
        ({"cpus_per_member": 9}, 1e9, [LAPTOP, LAPTOP], (0, 0)),
    ],
)
def test_slots_are_what_fits_on_each_node(settings, memory, nodes, expected):
    share = worker_resources(Resources(**settings), memory, nodes)
    assert (share.slots(nodes), share.gpus) == expected


def test_a_shortage_names_what_is_asked_and_what_exists():
    assert shortage(WorkerResources(20, 1), 2, [LAPTOP, SERVER, LAPTOP]) == (
        "a member asks for 2 workers, each with 20 CPU and 1 GPU, and nodes have 16 CPU and 2 GPU; "
        "8 CPU and 0 GPU (2 of them)"
    )


def test_an_autoscaler_is_known_by_its_marks(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert autoscaled_kinds() is None
    runtime.prepare_home(tmp_path)
    assert autoscaled_kinds() is None
    (tmp_path / "ray_bootstrap_config.yaml").write_text(
        "available_node_types:\n"
        "  head: {max_workers: 0, resources: {CPU: 0}}\n"
        "  gpu: {max_workers: 4, resources: {CPU: 4, GPU: 1}}\n"
    )
    assert autoscaled_kinds() == [{"CPU": 4, "GPU": 1}]
    monkeypatch.setenv("RAY_USAGE_STATS_KUBERAY_IN_USE", "1")
    assert autoscaled_kinds() == []


@pytest.fixture
def room(monkeypatch):
    """The capacity for 20 members of that many bytes, on these nodes."""
    plan = prepare(TINY.override({"ensemble.members": 20, "resources.gpus_per_member": None}))[0]

    def make(member_bytes, nodes, kinds=None):
        monkeypatch.setenv("MULTISWAG_LOGICAL_GPUS", "1")
        monkeypatch.setattr(capacity, "_nodes", lambda: nodes)
        monkeypatch.setattr(capacity, "autoscaled_kinds", lambda: kinds)
        found = capacity.Capacity(plan, Mock())
        found.admit(replace(plan, member_bytes=member_bytes, posterior_bytes=member_bytes))
        return found

    return make


def test_an_autoscaler_is_asked_for_gpus_for_all_members_but_for_one_group_at_a_time(room):
    empty = room(1, [{"memory": 8e9}], [{"CPU": 4, "GPU": 1}])
    assert (empty.request.gpus, empty.slots(), empty.slots_to_request()) == (1, 0, 20)
    assert [empty.slots_to_request(2), room(1, [SERVER], []).slots_to_request(2)] == [1, 2]


@pytest.mark.parametrize("kinds", [None, []])
def test_memory_limits_the_workers_on_any_cluster(room, kinds):
    assert room(5e9, [LAPTOP], kinds).slots() == 2
    assert room(5e9, [LAPTOP], kinds).short_of_memory
    assert not room(1, [LAPTOP], kinds).short_of_memory


def test_a_rank_beyond_every_nodes_memory_is_refused_before_training(room):
    with pytest.raises(InputError, match=r"^swag.rank: .*branchout"):
        room(int(70e9), [LAPTOP, SERVER])


@pytest.mark.parametrize(
    ("options", "kinds"),
    [("--head  --block", None), ("--head  --no-monitor  --block", []), ("--address=h:6379", [])],
)
def test_a_kuberay_head_with_its_own_monitor_is_of_a_fixed_cluster(monkeypatch, options, kinds):
    monkeypatch.setenv("RAY_USAGE_STATS_KUBERAY_IN_USE", "1")
    monkeypatch.setenv("KUBERAY_GEN_RAY_START_CMD", f"ray start {options}")
    assert autoscaled_kinds() == kinds
