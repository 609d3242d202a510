"""Runs that share workers, on a real Ray with two CPUs."""

import gc
import weakref
from functools import partial

import pytest

from members.errors import DamagedError
from orchestrator import Experiment, pipeline, run_best, study
from orchestrator.coordinator.on_ray.engine import RayEngine
from orchestrator.coordinator.on_ray.worker_pool import WorkerPool
from orchestrator.distributed.cluster import runtime
from orchestrator.store.folder import Folder
from orchestrator.store.run_log import read_activity
from orchestrator.studies import sharing
from orchestrator.studies.running import repeat
from tests.orchestrator.cases import LOCAL, contents, on_table, run_here, tune_here
from tests.orchestrator.coordinator.scenes import unshared
from tests.orchestrator.studies.test_study import QUICK


@pytest.fixture(scope="module", autouse=True)
def two_cpus(forked_workers):
    with runtime.ray_session(num_cpus=2, num_gpus=0, object_store_memory=200_000_000):
        yield


class Watch:
    """The workers that were started, and the kinds of task and the runs that they had."""

    def __init__(self, monkeypatch):
        self.workers, self.kinds, self.runs_at_once, self.runs_of = set(), set(), 0, {}
        ping, begin = WorkerPool._ping, RayEngine._begin

        def begun(engine, handle, attempt):
            self.kinds.add(attempt.task.label)
            self.runs_of.setdefault(handle, set()).add(attempt.context)
            at_once = len({one.context for one in engine._running.values()})
            self.runs_at_once = max(self.runs_at_once, at_once)
            begin(engine, handle, attempt)

        monkeypatch.setattr(WorkerPool, "_ping", lambda *c: self.workers.add(c[1]) or ping(*c))
        monkeypatch.setattr(RayEngine, "_begin", begun)


def results_in(folder):
    """A stopped trial keeps a checkpoint, whose parts have random names."""
    found = (contents(folder, kind) for kind in ("*.safetensors", "*.csv", "analysis.json"))
    return {name: one[name] for one in found for name in one if "/checkpoints/" not in name}


def test_repeats_of_one_member_share_two_workers_and_store_what_they_do_alone(
    tmp_path, monkeypatch
):
    """No worker can reach the folders, so even an analysis reads through the driver."""
    experiment = Experiment(
        data=on_table(tmp_path).data,
        train={"epochs": 4},
        ensemble={"members": 1, "methods": ["multiswag"]},
        evaluate={"samples": 2, "surface_points": 0, "calibration_rows": 0},
    )
    watch = Watch(monkeypatch)
    repeat(experiment, unshared(tmp_path / "out", monkeypatch), 3, None, None).checked()
    assert (len(watch.workers), watch.runs_at_once) == (2, 2)
    assert max(map(len, watch.runs_of.values())) > 1
    assert {"the pilot", "member 0", "the analysis", "the report"} <= watch.kinds
    for seed in range(3):
        folder = tmp_path / f"out/seed-{seed}"
        run_here(experiment.override({"seed": seed}), tmp_path / f"alone-{seed}")
        assert results_in(folder) == results_in(tmp_path / f"alone-{seed}")
        assert (folder / "report.html").exists()


def test_winners_share_two_workers_and_each_pretraining_is_done_once(
    reference_search, tmp_path, monkeypatch
):
    settings = {"ensemble.members": 3, "evaluate.shifts": []}
    run_best(reference_search, tmp_path / "in turn", overrides=settings | LOCAL)
    watch = Watch(monkeypatch)
    run_best(reference_search, tmp_path / "out", overrides=settings | {"resources.engine": "ray"})
    assert (len(watch.workers), watch.runs_at_once) == (2, 2)
    for method in ("deep_ensemble", "multiswa", "multiswag"):
        assert results_in(tmp_path / "out" / method) == results_in(tmp_path / "in turn" / method)
    logs = b"".join(contents(tmp_path / "out", "run.log").values())
    assert logs.count(b"pretrain 0/2") == 2  # The search has the first member's.


def test_a_cell_searches_on_the_shared_workers_as_it_would_alone(tmp_path, monkeypatch):
    """The second rate is so poor that ASHA stops it, which must not cost a worker."""
    space = {"train.epochs": [1, 2]}
    searched = {"tune": {"space": space, "lr": [0.01, 1.0], "scale": [0.5]}, "swag.epochs": 6}
    methods = {"ensemble.methods": ["deep_ensemble", "multiswag"], "resources.engine": "ray"}
    experiment, watch = QUICK.override(searched | methods), Watch(monkeypatch)
    table = study(experiment, unshared(tmp_path / "out", monkeypatch))
    assert (len(watch.workers), watch.runs_at_once) == (2, 2)
    assert set(table["method"]) == {"deep_ensemble", "multiswag"}
    assert "stopped" in set(tune_here(experiment, tmp_path / "search")["status"])
    run_best(tmp_path / "search", tmp_path / "winners", overrides=LOCAL)
    for name in ("search", "winners/deep_ensemble", "winners/multiswag"):
        (ours,) = (tmp_path / "out/seed-0").glob(name.removeprefix("winners/") + "*")
        assert results_in(ours) == results_in(tmp_path / name)


def test_a_run_that_fails_is_named_and_lets_an_earlier_one_finish(tmp_path):
    """The workers of the table's pilots reach its folder, which has no final settings yet."""
    experiment = on_table(tmp_path).override(
        {"train": {"epochs": 4}, "ensemble": {"members": 1, "methods": ["multiswa"]}}
    )
    with pipeline.opened(experiment.override({"seed": 1} | LOCAL), tmp_path / "seed-1") as steps:
        (damaged := steps.folder.checkpoint_path(0, "pretrain")).parent.mkdir(parents=True)
        damaged.write_text("junk")
    with pytest.raises(DamagedError, match=r"^seed-1: .*pretrain\.safetensors"):
        repeat(experiment, tmp_path, 2, None, None).checked()
    endings = [read_activity(Folder(tmp_path / f"seed-{seed}")).ending for seed in (0, 1)]
    assert endings == ["finished", "failed"]
    assert "through the driver" not in (tmp_path / "seed-0/run.log").read_text()


def test_finished_runs_hold_no_data_and_large_data_is_loaded_one_run_at_a_time(
    tmp_path, monkeypatch
):
    loaded, alive, prepare = [], [], pipeline.prepare

    def counting(*arguments):
        alive.append(sum(data() is not None for data in loaded))
        plan, data = prepare(*arguments)
        loaded.append(weakref.ref(data))
        monkeypatch.setattr(sharing, "memory_limit", partial(float, 1.5 * data.nbytes))
        return plan, data

    monkeypatch.setattr(pipeline, "prepare", counting)
    quick = {"train": {"epochs": 4}, "ensemble": {"members": 1, "methods": ["multiswa"]}}
    gc.disable()
    try:
        repeat(on_table(tmp_path).override(quick), tmp_path / "out", 3, None, None)
    finally:
        gc.enable()
    assert alive == [0, 0, 0, 0]  # The first load is the study's check.
