from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ray._private.label_utils import validate_label_selector

from members.errors import InputError
from orchestrator.coordinator.on_ray import capacity
from orchestrator.distributed.cluster import runtime
from orchestrator.distributed.cluster.nodes import Node
from orchestrator.distributed.cluster.placement import (
    WorkerResources,
    autoscaled_kinds,
    shortage,
    worker_resources,
)
from orchestrator.distributed.failures import GPUFailed, UnusableGPU
from orchestrator.pipeline import prepare
from orchestrator.settings.sections import Resources
from tests.orchestrator.cases import TINY

LAPTOP = {"CPU": 8, "memory": 16e9}
SERVER = {"CPU": 16, "GPU": 2, "memory": 64e9}


@pytest.mark.parametrize(
    ("chosen", "memory", "nodes", "expected"),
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
        ({"accelerator": "H100"}, 1e9, [SERVER, SERVER | {"accelerator_type:H100": 1}], (2, 1)),
        ({"accelerator": "H100"}, 1e9, [LAPTOP], (0, 1)),
        ({"cpus_per_member": 9}, 1e9, [LAPTOP, LAPTOP], (0, 0)),
    ],
)
def test_slots_are_what_fits_on_each_node(chosen, memory, nodes, expected):
    share = worker_resources(Resources(**chosen), memory, nodes)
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
        live = [Node(str(at) * 56, node) for at, node in enumerate(nodes)]
        monkeypatch.setattr(capacity, "live_nodes", lambda: live)
        monkeypatch.setattr(capacity, "Claims", lambda: None)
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


@pytest.mark.parametrize(
    ("value", "matched"),
    [("a", "a"), ("!a", "bc-"), ("in(a,b)", "ab"), ("!in(a, b)", "c-"), ("inn", "")],
)
def test_labels_select_as_rays_do(value, matched):
    labels = Resources(labels={"x.io/k": value}).labels
    nodes = {one: Node("", {}, {"x.io/k": one}) for one in "abc"} | {"-": Node("", {})}
    assert "".join(name for name, node in nodes.items() if node.matches(labels)) == matched


@given(st.text("ab1-_./", max_size=4), st.from_regex(r"!?(in\()?[a1_, é]{0,4}\)?", fullmatch=True))
@settings(max_examples=200)
def test_a_label_is_refused_here_if_ray_would_refuse_it(key, value):
    for labels in ({key: "a"}, {"a": value}):
        if validate_label_selector(labels):
            with pytest.raises(InputError, match="is not a label of Ray's"):
                TINY.override({"resources.labels": labels})


def unusable_on(node):
    error = UnusableGPU("no kernel")
    error.node = f"host ({str(node) * 6})"
    return error


def test_a_faulty_gpu_takes_out_its_node_unless_that_is_the_last(room):
    found = room(1, [SERVER] * 3)
    found.nodes.blame(unusable_on(0), "", found.request)
    found.nodes.blame(GPUFailed("ECC"), "host (111111)", found.request)
    assert found.slots() == 4
    found.nodes.blame(GPUFailed("ECC"), "host (111111)", found.request)
    assert found.nodes.selector == {"ray.io/node-id": f"!in({'0' * 56},{'1' * 56})"}
    for _ in range(2):
        found.nodes.blame(GPUFailed("ECC"), "host (222222)", found.request)
    assert (found.slots(), found.nodes.reason_to_leave("host (222222)")) == (2, "")
    with pytest.raises(UnusableGPU):
        found.nodes.blame(unusable_on(2), "", found.request)


def test_an_autoscaler_may_replace_two_faulty_nodes_before_the_image_is_blamed(room):
    found = room(1, [SERVER], [])
    for node in range(3):
        found.nodes.update([Node(str(node) * 56, SERVER)])
        with pytest.raises(UnusableGPU) if node == 2 else nullcontext():
            found.nodes.blame(unusable_on(node), "", found.request)


def test_a_cluster_without_workers_is_waited_for_before_gpus_are_decided(room, monkeypatch):
    head = Node("head", {"memory": 8e9})
    polls = iter([[head], [head], [head, Node("late", SERVER)]])
    monkeypatch.setattr(capacity, "POLL_SECONDS", 0)
    room(1, [LAPTOP])
    monkeypatch.setattr(capacity, "live_nodes", lambda: next(polls))
    plan = prepare(TINY.override({"resources.gpus_per_member": None}))[0]
    assert capacity.Capacity(plan, Mock()).request.gpus == 1
