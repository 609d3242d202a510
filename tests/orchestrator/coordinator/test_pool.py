"""Training and evaluation on a real Ray, compared with the same work on the local engine."""

import errno
import os
import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pandas as pd
import psutil
import pytest
import ray
import torch
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from upath import UPath

from members import MultiswagError, files
from members.errors import DivergedError, InputError
from orchestrator import export, locations, pipeline, run, tune
from orchestrator.actor.on_ray.actors import WorkerActor
from orchestrator.coordinator.members import _Gatherer
from orchestrator.coordinator.tasks import Supervisor
from orchestrator.data.images.loading import ImageData
from orchestrator.deploy.predicting import predict
from orchestrator.evaluator.scoring import PredictShard
from orchestrator.evaluator.surfaces import SurfacePoints
from orchestrator.planning import own_training as planning
from orchestrator.planning.own_training import TrainingFunction
from orchestrator.store.runs import RunFolder
from orchestrator.store.storage import FileServer
from tests.orchestrator.actor.test_own_training import own as own_training
from tests.orchestrator.cases import (
    EVERY_METHOD,
    TINY,
    contents,
    first,
    on_table,
    run_here,
    train_here,
    write_network,
)
from tests.orchestrator.coordinator.scenes import (
    EACH_PRETRAINS,
    EVERY_STEP,
    HANGS_ONCE,
    QUICK,
    break_gpu,
    inside,
    kill,
    kill_at_first,
    lend,
    on_each_update,
    pool_of,
    unshared,
    warm,
    with_forward,
)
from tests.orchestrator.data.custom.programs import TAGGER, own
from tests.orchestrator.distributed import installed
from tests.orchestrator.search.test_choosing import overfitting

pytestmark = pytest.mark.usefixtures("cluster")

ALONE = {"resources.workers": 1}
both_engines = pytest.mark.parametrize("engine", ["ray", "local"])


@pytest.fixture(scope="module")
def spares(cluster):
    return []


@pytest.fixture
def used_workers(spares, monkeypatch):
    lend(monkeypatch, spares)


def test_5_members_at_six_tenths_of_two_gpus_run_in_waves_of_2(reference, tmp_path, monkeypatch):
    at_once, gpus, stored, put = [], {}, [], ray.put

    def watch(engine, handle, *_):
        at_once.append(len(engine._running))
        if handle not in gpus:
            gpus[handle] = inside(handle, ray.get_gpu_ids)

    on_each_update(monkeypatch, watch)
    monkeypatch.setattr(ray, "put", lambda value: stored.append(type(value)) or put(value))
    experiment = TINY.override({"ensemble.members": 5, "resources.gpus_per_member": 0.6})
    with pipeline.opened(experiment, tmp_path) as steps:
        warm(pool_of(steps), 2)
        steps.train()
        assert len(pool_of(steps).handles) == 2
        steps.evaluate()

    results = pd.read_csv(tmp_path / "results.csv")
    assert (max(at_once), stored.count(ImageData)) == (2, 1)
    assert sorted(gpus.values()) == [["98"], ["99"]]
    assert sorted(set(results["members"])) == [1, 2, 3, 4, 5]
    expected = pd.read_csv(reference / "results.csv")
    pd.testing.assert_frame_equal(first(results, 2), first(expected, 2), check_exact=True)
    assert contents(tmp_path / "members/001") == contents(reference / "members/001")
    assert ray.is_initialized()
    assert "pass through the driver" not in (tmp_path / "run.log").read_text()


@pytest.mark.usefixtures("used_workers")
def test_every_method_and_the_surfaces_are_the_same_on_three_workers(
    every_method, tmp_path, monkeypatch
):
    """No worker can reach the folder, and one is killed while it computes a surface."""
    tasks = kill_at_first(monkeypatch, SurfacePoints)
    run(EVERY_METHOD.override({"resources.workers": 3}), unshared(tmp_path, monkeypatch))
    assert (tmp_path / "run.log").read_text().count("pass through the driver") == 1
    assert (len({(one.plane, one.points) for one in tasks}), len(tasks)) == (6, 7)
    for pattern in ("*.safetensors", "*.csv", "analysis.json"):
        assert contents(tmp_path, pattern) == contents(every_method, pattern)


@pytest.mark.slow
@pytest.mark.usefixtures("used_workers")
def test_workers_choose_the_same_settings_as_the_local_engine(tmp_path):
    experiment = overfitting(tmp_path).override(
        {"ensemble.methods": ["multiswag", "multiswa_dropout"]}
    )
    run_here(experiment, tmp_path / "local")
    run(experiment.override({"resources.engine": "ray", "resources.workers": 2}), tmp_path / "ray")
    assert RunFolder(tmp_path / "ray").record["chosen"]["swag.lr"] == 0.0015
    assert set(pd.read_csv(tmp_path / "ray/members/001/dropout_swa.csv")["lr"]) == {0.0015}
    for pattern in ("*.safetensors", "*.csv"):
        assert contents(tmp_path / "ray", pattern) == contents(tmp_path / "local", pattern)


@pytest.mark.slow_cases
@pytest.mark.usefixtures("used_workers")
@pytest.mark.parametrize("shared", [True, False], ids=["shared folder", "through the driver"])
def test_a_training_function_resumes_after_its_worker_is_killed(shared, tmp_path, monkeypatch):
    """The worker ends in epoch 4 of its first attempt, once the driver has epoch 3's checkpoint."""
    dying = (
        "if member.params and epoch == 4 and first == 1 and member.index == 0: "
        "[member.folder.joinpath(str(n)).touch() or member.report(epoch=4) for n in range(4)]; "
        "__import__('os')._exit(1)"
    )
    experiment = own_training(tmp_path, after_epoch=dying).override(ALONE)
    expected = run_here(experiment, tmp_path / "local")
    out = tmp_path / "ray" if shared else unshared(tmp_path / "ray", monkeypatch)
    if not shared:  # The worker would follow the driver into its working directory.
        monkeypatch.setattr(
            planning, "TrainingFunction", lambda code, _: TrainingFunction(code, "/")
        )
    pd.testing.assert_frame_equal(
        run(experiment.override({"train.params.dies": True}), out), expected
    )
    log = (tmp_path / "ray/run.log").read_text()
    assert log.count("lost its worker") == 1 and ("through the driver" in log) != shared
    assert "member 1: training on cpu, epoch 6, loss" in log
    assert pd.read_csv(tmp_path / "ray/members/000/own.csv")["epoch"].max() == 6


def test_a_request_that_cannot_be_met_fails_and_does_not_wait(tmp_path):
    piloted = {"train": {"epochs": 2}, "resources.workers_per_member": 5}  # One worker does fit.
    with pytest.raises(InputError, match=r"asks for 5 CPU.*nodes have 4 CPU and 2 GPU"):
        run(QUICK.override({"resources.cpus_per_member": 5}), tmp_path / "run")
    with pytest.raises(InputError, match=r"workers_per_member: a member asks for 5 workers, each"):
        run(on_table(tmp_path).override(piloted), tmp_path / "table")


@pytest.mark.usefixtures("used_workers")
def test_an_error_in_the_users_code_is_shown_once_with_its_line(tmp_path, monkeypatch, capfd):
    """Its worker also has 4 threads, the user's home, and no sight of the network's files."""
    seen, name = set(), write_network(tmp_path / "code", fails_in_training=True)

    def state():  # Like a task's thread, a new one gets the number that was set last.
        return ThreadPoolExecutor().submit(torch.get_num_threads).result(), Path.home()

    def look(engine, handle, *_):
        seen.add(inside(handle, state))

    on_each_update(monkeypatch, look)
    overrides = {"model.name": name, "swag.branchout": None, "resources.cpus_per_member": 4}
    experiment = QUICK.override(overrides | {"ensemble.min_members": 1})
    with (
        pytest.raises(MultiswagError, match=r"^member 0 failed with Odd at net\.py:\d+: no \(run"),
        pipeline.opened(experiment, tmp_path / "run") as steps,
    ):
        (tmp_path / "code").rename(tmp_path / "gone")
        steps.train()
    log = (tmp_path / "run/run.log").read_text()
    assert (log.count("starts on"), log.count("raise Odd")) == (1, 1)
    assert "Traceback" not in capfd.readouterr().err
    assert seen == {(4, Path.home())}


@pytest.mark.usefixtures("used_workers")
def test_members_that_keep_dying_or_diverge_are_named_and_left_out(finished, monkeypatch, capfd):
    """Member 0 diverges in SWAG, 1 is sound, and 2 loses its worker whenever it starts."""
    starts, folder = Counter(), RunFolder(finished)
    state, metadata = files.read(folder.phase_path(0, "pretrain"), "checkpoint")
    state["model"]["fc.weight"] = state["model"]["fc.weight"] * torch.nan
    folder.phase_path(0, "pretrain").write_bytes(files.encode("checkpoint", state, metadata))
    folder.phase_path(0, "swag").unlink()

    def harm(engine, handle, member, update):
        starts[member] += not update.epochs
        if member == 2:
            break_gpu(handle)

    on_each_update(monkeypatch, harm)
    experiment = TINY.override(ALONE | {"ensemble.members": 3, "ensemble.min_members": 1})
    results = run(experiment, finished)

    assert starts == {0: 1, 2: 3}
    assert set(results["members"]) == {1}
    screen, page = capfd.readouterr().err, (finished / "report.html").read_text()
    assert "Going on with 2 of 3 members: member 0, swag phase: training diverged" in screen
    assert "Going on with 1 of 3 members: member 2 lost its worker 3 times" in screen
    assert all(text in page for text in ("use 1 of 3", "member 0, swag", "member 2 lost"))
    nll = results.query("method == 'multiswa' and shift == 'none' and metric == 'nll'")["value"]
    labels = torch.from_numpy(pipeline.prepare(TINY)[1].splits["test"].labels)
    own = folder.read_scored("multiswa", 1).prediction.log_mean[: len(labels)]
    assert nll.item() == pytest.approx(torch.nn.functional.nll_loss(own, labels).item())


@pytest.mark.usefixtures("used_workers")
def test_a_stack_outlives_its_worker_and_a_member_that_diverges(tmp_path, monkeypatch):
    """Its files are large enough to be read in parts. Member 1 is harmed as the worker is lost."""
    experiment = TINY.override(
        {"data.image_size": 72, "model.name": "mlp", "train.lr": 0.002, "swag.branchout": None}
        | {"ensemble": {"members": 3, "min_members": 2, "methods": ["multiswag"]}}
        | {"resources.members_per_worker": 3, "resources.workers": 1}
    )
    folder, stacks, start = RunFolder(tmp_path / "run"), [], _Gatherer.start

    def harm(engine, handle, member, update):
        if update.result and member == 2 and len(stacks) == 1:
            state, metadata = files.read(folder.phase_path(1, "pretrain"), "checkpoint")
            state["model"]["fc.bias"] = state["model"]["fc.bias"] * torch.nan
            locations.write(
                folder.phase_path(1, "pretrain"), files.encode("checkpoint", state, metadata)
            )
            break_gpu(handle)

    def started(*arguments):
        task = start(*arguments)
        stacks.append(sorted(task.resumes))
        return task

    on_each_update(monkeypatch, harm)
    monkeypatch.setattr(_Gatherer, "start", started)
    with pipeline.opened(experiment, folder.path) as steps:
        steps.train()
    assert (stacks, list(steps.members.failures)) == ([[0, 1, 2], [0, 1, 2], [0, 2]], [1])
    with pipeline.opened(experiment, tmp_path / "alone") as alone:
        train_here(alone, 2)
    found, expected = (one.read_posterior(2, "swag") for one in (folder, alone.folder))
    torch.testing.assert_close(found.deviations, expected.deviations, atol=1e-4, rtol=0)


@both_engines
@pytest.mark.usefixtures("used_workers")
def test_by_default_a_diverged_member_ends_the_run_in_one_line(tmp_path, engine):
    with pytest.raises(DivergedError, match=r"^member 0, pretrain phase.*lower ensemble.min_mem"):
        run(QUICK.override(ALONE | {"train.lr": 1e20, "resources.engine": engine}), tmp_path)


@both_engines
@pytest.mark.usefixtures("used_workers")
def test_a_member_whose_draws_diverge_is_left_out(finished, engine):
    folder = RunFolder(finished)
    sound = folder.read_posterior(0, "swag")
    variance = {name: torch.full_like(value, torch.inf) for name, value in sound.variance.items()}
    replace(sound, variance=variance).save(folder.phase_path(0, "swag"))
    overrides = {"ensemble.min_members": 1, "resources.engine": engine}
    results = run(TINY.override(ALONE | overrides), finished)
    assert set(results["members"]) == {1}
    assert RunFolder(finished).left_out[0].startswith("member 0, multiswag: outputs are not finite")


@pytest.mark.slow
def test_a_run_fits_in_a_callers_placement_group_of_cpus_alone(tmp_path):
    group = ray.util.placement_group([{"CPU": 1}])
    within = PlacementGroupSchedulingStrategy(group, placement_group_capture_child_tasks=True)
    caller = ray.remote(num_cpus=0, max_calls=1, scheduling_strategy=within)(run)
    try:
        results = ray.get(caller.remote(QUICK.override(ALONE), tmp_path))
    finally:
        ray.util.remove_placement_group(group)
    assert set(results["members"]) == {1, 2}


@pytest.mark.usefixtures("used_workers")
def test_a_full_disk_stops_the_run_and_loses_nothing(reference, tmp_path, monkeypatch):
    """Only the worker's disk is full, from its second checkpoint of SWAG on."""
    checkpoint, patched = tmp_path / "members/000/checkpoints/swag.safetensors", []

    def fill():
        fsync = os.fsync

        def full(descriptor):
            if any(checkpoint.with_suffix("").glob("*.safetensors")):
                os.fsync = fsync
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            fsync(descriptor)

        os.fsync = full

    on_each_update(
        monkeypatch, lambda _, worker, *__: patched or patched.append(inside(worker, fill))
    )
    with pytest.raises(MultiswagError, match=r"cannot write .*: No space left.*resumes$"):
        run(EVERY_STEP.override(ALONE), tmp_path)
    assert not list(tmp_path.rglob("*.partial"))
    assert files.read(checkpoint, "checkpoint")[0]["loop"]["step"] == 1
    run_here(TINY, tmp_path)
    assert contents(tmp_path / "members") == contents(reference / "members")
    assert contents(tmp_path, "*.csv") == contents(reference, "*.csv")


@pytest.mark.usefixtures("used_workers")
def test_two_evaluators_that_share_draws_change_no_result(reference, finished, capfd, monkeypatch):
    tasks, start = [], Supervisor.start
    monkeypatch.setattr(Supervisor, "start", lambda *call: tasks.append(call[1]) or start(*call))
    damaged = finished / "members/000/predictions/multiswag.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"oops")
    run(TINY.override({"resources.workers": 4}), finished)
    screen = capfd.readouterr().err
    assert f"{damaged} is damaged" in screen
    assert [len(task.shard.draws) for task in tasks if isinstance(task, PredictShard)] in (
        [3, 4],
        [4, 3],
    )
    assert contents(finished / "members") == contents(reference / "members")


@pytest.mark.slow
@pytest.mark.usefixtures("used_workers")
def test_a_regression_is_sharded_by_draw_and_its_predictor_by_row(tmp_path, monkeypatch):
    overrides = {"ensemble.members": 1, "resources.workers": 2}
    experiment = on_table(tmp_path, target="grams").override(overrides)
    run_here(experiment, tmp_path / "here")
    run(experiment, tmp_path / "ray")
    assert contents(tmp_path / "ray/members") == contents(tmp_path / "here/members")

    monkeypatch.setattr("members.deploy.predictor.CHUNK_ROWS", 4)
    model, table = export(tmp_path / "ray", tmp_path / "model"), tmp_path / "birds.csv"
    predict(model, table, tmp_path / "here.csv")
    monkeypatch.setattr("orchestrator.deploy.predicting.ThisProcess", None)
    relayed, read = [], FileServer.read
    monkeypatch.setattr(FileServer, "read", lambda *call: relayed.append(call[1]) or read(*call))
    assert predict(model, table, tmp_path / "ray.csv", workers=2)[0] == 90
    assert (tmp_path / "ray.csv").read_text() == (tmp_path / "here.csv").read_text()
    assert not relayed
    predict(unshared(model, monkeypatch), table, tmp_path / "relayed.csv", workers=1)
    assert (tmp_path / "relayed.csv").read_text() == (tmp_path / "here.csv").read_text()
    assert len(set(relayed)) == len(list(model.glob("weights/*")))


@pytest.mark.usefixtures("used_workers")
def test_a_worker_gets_the_users_datasets_and_checkpoint(tmp_path):
    experiment = own(tmp_path, TAGGER, name="mine.py:Tagger")
    torch.save(pipeline.prepare(experiment)[0].new_network(7).state_dict(), tmp_path / "a.pt")
    overrides = {"model.checkpoints": [tmp_path / "a.pt"], "resources.gpus_per_member": 0}
    experiment = experiment.override(overrides | ALONE)
    run_here(experiment, tmp_path / "here")
    run(experiment, tmp_path / "ray")
    assert contents(tmp_path / "ray/members") == contents(tmp_path / "here/members")


def test_a_module_that_differs_on_a_worker_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A module in the working directory would be sent as a file.
    settings = {"model.name": f"{installed.__name__}:build", "ensemble.members": 1}
    experiment = on_table(tmp_path).override(ALONE | settings)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="differs from the driver"):
        patch.setattr(installed, "SLOPE", 0.2)
        run(experiment, tmp_path / "changed")
    assert len(run(experiment, tmp_path / "same"))


@pytest.mark.usefixtures("used_workers")
def test_a_slow_move_of_one_members_file_holds_up_no_other_member(tmp_path, monkeypatch):
    """Member 0's last file is not in place until all others are trained."""
    move, others_trained = locations.move, threading.Event()

    def slow_move(source, target):
        if target == tmp_path / "members/000/swag.safetensors":
            assert others_trained.wait(120)
        move(source, target)
        if target == tmp_path / "members/001/swag.safetensors":
            others_trained.set()

    monkeypatch.setattr(locations, "move", slow_move)
    with pipeline.opened(QUICK.override(ALONE), tmp_path) as steps:
        steps.train()
        assert not steps.members.untrained(steps.plan)


@pytest.mark.usefixtures("used_workers")
def test_a_worker_writes_to_s3_itself(reference, bucket, monkeypatch):
    """The worker learns the server's address from the path, since it was started earlier."""
    out = UPath(
        f"{bucket}/run", endpoint_url=os.environ["AWS_ENDPOINT_URL"], use_listings_cache=False
    )
    monkeypatch.setattr(locations, "creating", None)
    with pipeline.opened(QUICK.override(ALONE | {"ensemble.members": 1}), out) as steps:
        steps.train()
        steps.evaluate()
    for name in ("swag.safetensors", "predictions/multiswag.safetensors"):
        assert (out / "members/000" / name).read_bytes() == (
            reference / "members/000" / name
        ).read_bytes()
    assert not locations.files_in(out / "members/000/checkpoints")


@pytest.mark.usefixtures("used_workers")
def test_what_a_member_prints_reaches_the_log_up_to_a_bound_and_just_before_its_error(tmp_path):
    chatty = """
for _ in range(40):
    print("chat " * 1000)
if steps == 3:
    warnings.warn("look out")
    os.write(2, b"10%\\r100% from C")
    raise Odd("no")
"""
    with pytest.raises(MultiswagError, match="failed with Odd"):
        run(with_forward(tmp_path / "code", chatty).override(ALONE), tmp_path / "run")
    log = (tmp_path / "run/run.log").read_text()
    assert (log.count("[member 0] chat"), log.count("the rest is only in Ray's logs")) == (50, 1)
    assert re.search(r"\[member 0\] .*net.py:\d+: UserWarning: look out", log)
    assert "[member 0] 100% from C" in log


@pytest.mark.slow
@pytest.mark.parametrize("work", [run, tune])
def test_a_hung_member_is_shown_and_restarted_and_changes_no_file(
    work, tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv("MULTISWAG_HUNG_SECONDS", "2")
    experiment = with_forward(tmp_path / "code", HANGS_ONCE).override(ALONE)
    if work is tune:
        experiment = experiment.override(EACH_PRETRAINS)
    work(experiment.override({"resources.engine": "local"}), tmp_path / "here")
    work(experiment, tmp_path / "ray")
    screen = capfd.readouterr().err
    assert re.search(r"has shown no progress for .*net.py:\d+, in stepping", screen, re.DOTALL)
    assert screen.count("is stopped, and resumes from its checkpoint") == 1
    assert contents(tmp_path / "ray", "*.csv") == contents(tmp_path / "here", "*.csv")


@pytest.mark.slow
def test_a_worker_that_is_told_to_end_does_not_wait_for_its_task():
    def occupy(me):
        me._thread.submit(time.sleep, 600)
        return os.getpid()

    actor = WorkerActor.options(num_cpus=0).remote(1)
    process = psutil.Process(ray.get(actor.__ray_call__.remote(occupy)))
    process.terminate()
    process.wait(60)
    assert not process.is_running()


@pytest.fixture(scope="module")
def thrice_killed(tmp_path_factory, spares):
    """A run whose worker is killed in pretraining, in mid-collection and in evaluation.

    Its tests come last, so that they use up the spare workers and need fewer new ones.
    """
    out, resumed = tmp_path_factory.mktemp("killed"), {}
    due, killed = [("pretrain", 1.25), ("swag", 2.5)], {}

    def kill_member(engine, handle, member, update):
        if killed and handle not in killed.values():
            resumed.setdefault(list(killed)[-1], (update.phase, update.epochs))
        if due and (update.phase, update.epochs) == due[0]:
            killed[due.pop(0)] = handle
            kill(handle)

    with pytest.MonkeyPatch.context() as patch:
        lend(patch, spares)
        on_each_update(patch, kill_member)
        kill_at_first(patch, PredictShard)
        run(EVERY_STEP.override(ALONE), out)
    return out, resumed


@pytest.mark.parametrize("at", [("pretrain", 1.25), ("swag", 2.5)])
def test_a_killed_member_resumes_from_its_last_checkpoint(thrice_killed, at):
    phase, epochs = thrice_killed[1][at]
    # The step that was under way may have ended before the kill.
    assert (phase, epochs) in (at, (at[0], at[1] + 0.25))


def test_killed_members_and_evaluators_change_no_file(thrice_killed, reference):
    out = thrice_killed[0]
    log = (out / "run.log").read_text()
    assert (log.count("worker, and resumes"), log.count("worker, and is retried")) == (2, 1)
    assert contents(out / "members") == contents(reference / "members")
    assert contents(out, "*.csv") == contents(reference, "*.csv")
