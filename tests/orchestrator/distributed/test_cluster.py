"""Training and evaluation on a real Ray, against the same work done in one process."""

import os
import signal
from pathlib import Path

import pandas as pd
import pytest
import ray
import torch

from members import MultiswagError
from members.errors import DivergedError, InputError
from orchestrator import run, workflow
from orchestrator.data import Dataset
from orchestrator.distributed import evaluator
from orchestrator.distributed.coordinator import Coordinator
from orchestrator.distributed.workplace import Workplace
from tests.orchestrator.cases import TINY, contents

pytestmark = pytest.mark.usefixtures("cluster")

QUICK = TINY.override({"ensemble.methods": ["multiswag"]})


def inside(actor, function):
    return ray.get(actor.__ray_call__.remote(lambda _: function()))


def on_each_report(monkeypatch, act):
    """Call `act(coordinator, member, report)` after each report is stored."""
    show = Coordinator._show

    def shown(self, member, report):
        show(self, member, report)
        act(self, member, report)

    monkeypatch.setattr(Coordinator, "_show", shown)


def test_5_members_on_2_slots_run_in_waves_and_are_evaluated(reference, tmp_path, monkeypatch):
    at_once, actors, stored, put = [], set(), [], ray.put

    def watch(coordinator, member, _):
        at_once.append(len(coordinator.actors))
        actors.add(coordinator.actors[member]._actor_id)

    on_each_report(monkeypatch, watch)
    monkeypatch.setattr(ray, "put", lambda value: stored.append(type(value)) or put(value))
    results = run(TINY.override({"ensemble.members": 5, "resources.workers": 2}), tmp_path)

    assert (max(at_once), len(actors), stored.count(Dataset)) == (2, 5, 1)
    assert sorted(set(results["members"])) == [1, 2, 3, 4, 5]
    pd.testing.assert_frame_equal(
        results[results["members"] <= 2].reset_index(drop=True),
        pd.read_csv(reference / "results.csv"),
        check_exact=True,
    )
    assert contents(tmp_path / "members/001") == contents(reference / "members/001")
    assert ray.is_initialized()


@pytest.mark.parametrize(("share", "members"), [(None, 2), (0.6, 3)])
def test_members_get_a_gpu_each_and_wait_for_one(tmp_path, monkeypatch, share, members):
    gpus, at_once = {}, []

    def watch(coordinator, member, _):
        at_once.append(len(coordinator.actors))
        if member not in gpus:
            gpus[member] = tuple(inside(coordinator.actors[member], ray.get_gpu_ids))

    on_each_report(monkeypatch, watch)
    overrides = {"resources.gpus_per_member": share, "ensemble.members": members}
    with workflow.opened(QUICK.override(overrides), tmp_path) as steps:
        steps.train()
    assert max(at_once) == 2
    assert [len(ids) for ids in gpus.values()] == [1] * members
    assert gpus[0] != gpus[1]


def test_a_4_cpu_member_uses_4_threads_and_the_users_home(tmp_path, monkeypatch):
    seen = set()

    def look(coordinator, member, _):
        seen.add(inside(coordinator.actors[member], lambda: (torch.get_num_threads(), Path.home())))

    on_each_report(monkeypatch, look)
    overrides = {"resources.cpus_per_member": 4, "ensemble.members": 1, "train.epochs": 1}
    with workflow.opened(QUICK.override(overrides), tmp_path) as steps:
        steps.train()
    assert seen == {(4, Path.home())}


def test_an_error_in_a_worker_is_one_line_with_its_traceback_in_the_log(tmp_path):
    with pytest.raises(MultiswagError, match=r"^member 0 failed with RuntimeError: .*details\)$"):
        run(QUICK.override({"ensemble.members": 1, "train.lr": 1e39}), tmp_path)
    log = (tmp_path / "run.log").read_text()
    assert "_descend" in log
    assert "lost its worker" not in log


def test_a_member_killed_in_mid_collection_loses_and_doubles_no_snapshot(
    reference, tmp_path, monkeypatch
):
    starts, killed = [], []

    def kill_once(coordinator, member, report):
        if killed and not starts and coordinator.actors[member] is not killed[0]:
            starts.append((report.phase, report.epochs >= 2))
        if (report.phase, report.epochs) == ("swag", 2) and not killed:
            killed.append(coordinator.actors[member])
            os.kill(inside(killed[0], os.getpid), signal.SIGKILL)

    on_each_report(monkeypatch, kill_once)
    overrides = {"ensemble.members": 1, "train.checkpoint_seconds": 0}
    with workflow.opened(QUICK.override(overrides), tmp_path) as steps:
        steps.train()
    assert starts == [("swag", True)]
    assert contents(tmp_path / "members/000", "swag.*") == contents(
        reference / "members/000", "swag.*"
    )


def test_a_member_that_keeps_dying_is_named(tmp_path, monkeypatch):
    on_each_report(monkeypatch, lambda coordinator, member, _: ray.kill(coordinator.actors[member]))
    with pytest.raises(MultiswagError, match="member 0 lost its worker 3 times"):
        run(QUICK.override({"ensemble.members": 1, "train.epochs": 1000}), tmp_path)


def test_a_diverged_member_is_reported_in_one_line(tmp_path):
    with pytest.raises(DivergedError, match=r"^member 0, pretrain phase.*--out$"):
        run(QUICK.override({"ensemble.members": 1, "train.lr": 1e20}), tmp_path)


def test_a_request_that_cannot_be_met_fails_and_does_not_wait(tmp_path):
    with pytest.raises(InputError, match=r"asks for 5 CPU.*nodes have 4 CPU and 2 GPU"):
        run(QUICK.override({"resources.cpus_per_member": 5}), tmp_path)


@pytest.mark.parametrize("workers", [1, 3])
def test_the_number_of_evaluators_changes_no_result(reference, finished, workers):
    for path in [*finished.glob("members/*/predictions/*"), finished / "results.csv"]:
        path.unlink()
    run(TINY.override({"resources.workers": workers}), finished)
    assert f"Evaluating 18 draw(s) on {workers} worker(s)" in (finished / "run.log").read_text()
    assert contents(finished, "*.csv") == contents(reference, "*.csv")


def test_a_killed_evaluator_changes_no_result(reference, finished, monkeypatch):
    workers, start, merge = [], Workplace.start, evaluator.merge

    def kill_then_merge(parts):
        while workers:
            os.kill(inside(workers.pop(), os.getpid), signal.SIGKILL)
        return merge(parts)

    monkeypatch.setattr(
        Workplace, "start", lambda *args: workers.append(start(*args)) or workers[-1]
    )
    monkeypatch.setattr(evaluator, "merge", kill_then_merge)
    for path in finished.glob("members/*/predictions/*"):
        path.unlink()
    run(TINY.override({"resources.workers": 1}), finished)
    assert contents(finished / "members") == contents(reference / "members")
