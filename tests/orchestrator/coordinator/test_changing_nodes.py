"""Runs and searches on real nodes that are unlike, faulty, drained, late, or wanted by others."""

import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import ray
import requests
import tomli_w
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

from cluster.local import LocalCluster
from members.errors import InputError
from orchestrator import run, tune
from orchestrator.distributed.cluster import joining, runtime
from orchestrator.distributed.cluster.devices import LOGICAL_GPUS
from orchestrator.distributed.cluster.nodes import live_nodes
from tests.orchestrator.cases import TINY, contents
from tests.orchestrator.coordinator.scenes import EACH_PRETRAINS, with_forward

pytestmark = pytest.mark.slow
# Each step leaves its node's id and process in a file. It is slow until the file `hurry` exists.
SLOW = """
import ray
with (here / "steps").open("a") as file:
    print(ray.get_runtime_context().get_node_id(), os.getpid(), file=file)
time.sleep(0 if (here / "hurry").exists() else 0.5)
"""
FOLLOWER_HANGS = """
import torch
if torch.distributed.get_rank() and (here / "hang").exists():
    (here / "hang").unlink()
    time.sleep(9999)
"""
LONG = {"train.epochs": 30, "train.checkpoint_seconds": 9999, "ensemble.methods": ["multiswag"]}
LOCAL = {"resources.engine": "local", "resources.gpus_per_member": 0}
both_kinds = pytest.mark.parametrize("work", [run, tune])


@pytest.fixture
def nodes(tmp_path, forked_workers):
    """A head without workers, which this process has joined."""
    cluster = LocalCluster(tmp_path / "home", jobs_api=False)
    cluster.environment["RAY_worker_niceness"] = "0"
    with cluster, runtime.ray_variables(cluster.environment), joining.joined(cluster.address):
        yield cluster


def slow(root, work=run, **more):
    overrides = LONG | (EACH_PRETRAINS if work is tune else {})
    return with_forward(root, SLOW).override(overrides | more)


def steps_in(root):
    lines = (root / "steps").read_text().splitlines() if (root / "steps").exists() else []
    return [tuple(line.split()) for line in lines]


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return found


@contextmanager
def meanwhile(act, root):
    """Call `act` in a thread, and let training hurry once it has returned."""
    errors = []

    def acting():
        try:
            act()
        except BaseException as error:
            errors.append(error)
        (root / "hurry").touch()

    (thread := threading.Thread(target=acting, daemon=True)).start()
    yield
    thread.join()
    if errors:
        raise errors[0]


def drain_a_busy_node(root):
    node = wait_until(lambda: steps_in(root)[5:])[0][0]
    deadline = int(1000 * (time.time() + 300))
    client = ray._private.worker.global_worker.gcs_client
    assert client.drain_node(node, DRAIN_NODE_REASON_PREEMPTION, "notice", deadline)[0]
    wait_until(lambda: node not in {one.id for one in live_nodes()})  # It ends once it is idle.


def same_results(work, experiment, tmp_path):
    work(experiment.override(LOCAL), tmp_path / "here")
    return contents(tmp_path / "out", "*.csv") == contents(tmp_path / "here", "*.csv")


@both_kinds
def test_a_drained_node_checkpoints_first_so_no_step_is_taken_twice(nodes, tmp_path, capfd, work):
    code = tmp_path / "code"
    experiment = slow(code, work, **{"resources.workers": 1, "ensemble.members": 1})

    nodes.add_node(1), nodes.add_node(1)
    with meanwhile(lambda: drain_a_busy_node(code), code):
        work(experiment, tmp_path / "out")
    screen, drained = capfd.readouterr().err, steps_in(code)
    assert screen.count("leaves its worker: its node is being drained") == 1
    assert "lost its worker" not in screen and "raylet" not in screen
    assert same_results(work, experiment, tmp_path)
    work(experiment, tmp_path / "unbroken")
    assert len({node for node, _ in drained}) == 2
    assert len(steps_in(code)) == 2 * len(drained)


def test_a_data_parallel_member_keeps_to_its_labels_and_outlasts_a_drain_and_a_hang(
    nodes, tmp_path, capfd, monkeypatch
):
    monkeypatch.setenv("MULTISWAG_HUNG_SECONDS", "15")
    code = tmp_path / "code"
    pair = {"ensemble.members": 1, "resources": {"workers_per_member": 2, "labels": {"ok": "yes"}}}
    experiment = with_forward(code, SLOW + FOLLOWER_HANGS).override(LONG | pair)

    def strike():
        drain_a_busy_node(code)
        before = len(steps_in(code))
        wait_until(lambda: steps_in(code)[before + 4 :])
        (code / "hang").touch()

    nodes.add_node(2)
    for _ in range(3):
        nodes.add_node(1, labels={"ok": "yes"})
    labelled = {node.id for node in live_nodes() if "ok" in node.labels}
    with meanwhile(strike, code):
        run(experiment, tmp_path / "out")
    screen = capfd.readouterr().err
    assert screen.count("leaves its worker: its node is being drained") == 1
    assert screen.count("is stopped, and resumes from its checkpoint") == 1
    assert "find_unused_parameters" not in screen
    assert {node for node, _ in steps_in(code)} == labelled
    run(experiment, tmp_path / "unbroken")
    assert contents(tmp_path / "out/members") == contents(tmp_path / "unbroken/members")


@both_kinds
def test_labels_and_the_accelerator_choose_nodes_and_a_faulty_gpu_takes_out_its_own(
    nodes, tmp_path, capfd, work
):
    wanted = {"labels": {"market": "spot"}, "resources": {"accelerator_type:H100": 1}}
    nodes.add_node(1, 1, **wanted | {"labels": {"market": "fixed"}})
    nodes.add_node(1, 1, **wanted | {"resources": {"accelerator_type:T4": 1}})
    with patch.dict(nodes.environment, {LOGICAL_GPUS: "0"}):  # PyTorch cannot use this one's GPU.
        nodes.add_node(1, 1, **wanted)
    nodes.add_node(1, 1, **wanted | {"labels": {"market": "spot", "sound": "yes"}})
    code = tmp_path / "code"
    chosen = {"resources": {"accelerator": "H100", "labels": {"market": "spot"}}}
    experiment = slow(code, work).override(chosen | {"train.epochs": 2})
    work(experiment, tmp_path / "out")

    (sound,) = (node.id for node in live_nodes() if "sound" in node.labels)
    assert {node for node, _ in steps_in(code)} == {sound}
    assert capfd.readouterr().err.count("is left out: a worker's GPU cannot be used") == 1
    with pytest.raises(InputError, match=r"accelerator.*1 GPU \(A100\), and nodes .*\(T4\)"):
        work(experiment.override({"resources.accelerator": "A100"}), tmp_path / "none")
    with pytest.raises(InputError, match=r"labels: no usable node has the labels .*'free'"):
        work(experiment.override({"resources.labels.market": "free"}), tmp_path / "none")


def test_a_stack_spreads_over_the_nodes_that_an_autoscaler_adds(nodes, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_KUBERAY_IN_USE", "1")
    code = tmp_path / "code"
    experiment = slow(code, **{"ensemble.members": 4, "resources.members_per_worker": 4})

    def scale():
        for count in (1, 2):
            wait_until(lambda: len(ray.util.list_named_actors()) == 4)  # The demand that it sees.
            nodes.add_node(1)
            wait_until(lambda: len(set(steps_in(code))) == count)  # noqa: B023

    with meanwhile(scale, code):
        results = run(experiment, tmp_path / "out")
    log = (tmp_path / "out/run.log").read_text()
    assert (log.count("A stack of 4 is divided in 2"), log.count("is trained")) == (1, 4)
    assert results["members"].max() == 4


@both_kinds
def test_a_second_job_gets_half_of_a_full_cluster_and_both_show_in_rays_metrics(
    nodes, tmp_path, capfd, work
):
    code, other = tmp_path / "code", tmp_path / "e.toml"
    experiment = slow(code, work)
    other.write_text(tomli_w.dumps(TINY.override({"ensemble.methods": ["multiswa"]}).to_table()))

    def metrics():
        token = {"Authorization": f"Bearer {nodes.environment['RAY_AUTH_TOKEN']}"}
        pages = (f"http://127.0.0.1:{node['MetricsExportPort']}" for node in ray.nodes())
        return "".join(requests.get(page, headers=token, timeout=60).text for page in pages)

    def second_job():
        wait_until(lambda: len(set(steps_in(code))) == 2)
        wait_until(lambda: re.search(r"ray_multiswag_busy_workers{.*} 2", metrics()))
        wait_until(lambda: re.search(r"ray_multiswag_progress{.*work=.*} 0\.\d*[1-9]", metrics()))
        command = ["run", other, "--out", tmp_path / "second", "--address", nodes.address]
        subprocess.run(
            [sys.executable, "-c", "from orchestrator.cli import main; main()", *command],
            check=True,
        )
        assert not (tmp_path / "out/report.html").exists()
        before = len(steps_in(code))
        wait_until(lambda: len(set(steps_in(code)[before:][-4:])) == 2)  # It takes both again.

    nodes.add_node(2)
    experiment = experiment.override({"train.epochs": 200})
    with meanwhile(second_job, code):
        work(experiment, tmp_path / "out")
    assert capfd.readouterr().err.count("another job is owed its share") == 1
    assert same_results(work, experiment, tmp_path)
