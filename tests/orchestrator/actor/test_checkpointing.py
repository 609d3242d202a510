import shutil
import threading
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from members import files
from members.data.batches import Vectors
from members.errors import DamagedError, StorageError
from members.posteriors.swag import Collector
from members.training.trainer import Recipe, Trainer
from orchestrator import locations, pipeline
from orchestrator.actor import checkpointing
from orchestrator.actor.checkpointing import COST_SHARE, Checkpointer, MemberState
from orchestrator.store.runs import RunFolder
from orchestrator.store.storage import DirectStorage
from tests.orchestrator.cases import TINY, contents, run_here, train_here, updates_of

EVERY_STEP = TINY.override({"train.checkpoint_seconds": 0})
RANK = 3


@pytest.fixture
def file_for_each_group(monkeypatch):
    monkeypatch.setattr(checkpointing, "PART_BYTES", 0)


def member():
    """A network with a frozen first layer, and a snapshot after every second step."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8).requires_grad_(False), nn.Linear(8, 3))
    rows, swag = Vectors(torch.randn(8, 4), torch.arange(8) % 3, 4), Collector(model, RANK)
    trainer = Trainer(model, rows, Recipe(6, lambda _: 0.1), 0, swag=swag)
    return MemberState(trainer, swag, 0, "swag", {})


def written(folder):
    headers = (files.read_header(path, "checkpoint") for path in folder.rglob("*.safetensors"))
    return Counter(name.partition("-")[0] for header in headers for name in header["names"])


def test_snapshots_moments_and_frozen_weights_are_written_once_for_each_change(tmp_path):
    state = member()
    with Checkpointer([state], DirectStorage(tmp_path), 0) as checkpointer:
        for _ in state.trainer.steps():
            if state.trainer.step == 9:  # As a moving average of the weights would be.
                state.trainer.model[0].bias.data += 1
            checkpointer.begin()
            last = checkpointer.finished()[0]
    every_step = dict.fromkeys(["model", "sgd", "loop"], 12)
    assert written(tmp_path) == every_step | {"snapshot": 6, "swag": 7, "frozen": 2}

    resumed = member()
    resumed.restore(last, DirectStorage(tmp_path))
    torch.testing.assert_close(resumed.groups(), state.groups(), rtol=0, atol=0)
    with Checkpointer([resumed], DirectStorage(tmp_path / "again"), 0) as checkpointer:
        checkpointer.begin()
        checkpointer.finished()
    assert written(tmp_path / "again").keys() == every_step.keys()


@pytest.mark.usefixtures("file_for_each_group")
@pytest.mark.parametrize("epochs", [0.25, 1, 2.5, 3.75])
def test_a_member_resumes_from_parts_and_only_the_last_ones_are_kept(reference, tmp_path, epochs):
    shutil.copytree(reference, tmp_path, dirs_exist_ok=True)
    RunFolder(tmp_path).phase_path(0, "swag").unlink()
    with pipeline.opened(EVERY_STEP, tmp_path) as steps:
        train_here(steps, 0, stop=lambda report: report.epochs == epochs)
        held = written(tmp_path / "members/000/checkpoints/swag")
        assert (held["model"], held["swag"], held["snapshot"]) == (1, 1, min(int(epochs), 3))
        train_here(steps, 0)
    assert contents(tmp_path / "members") == contents(reference / "members")


@pytest.mark.usefixtures("file_for_each_group")
def test_training_goes_on_during_a_write_until_a_snapshot_would_change_it(tmp_path):
    """The write is held back until then, and still gives the state in which it began."""
    go, direct = threading.Event(), DirectStorage(tmp_path / "slow")
    slow = SimpleNamespace(create=lambda *file: go.wait(30) and direct.create(*file))
    state, expected = member(), member()
    steps = state.trainer.steps()
    for _ in zip(range(8), steps, expected.trainer.steps(), strict=False):
        pass
    with Checkpointer([state], slow, 1e-9) as checkpointer:
        checkpointer.begin()
        next(steps)
        assert (checkpointer.finished(), checkpointer.is_due()) == ({}, False)
        threading.Timer(0.05, go.set).start()
        for _ in range(3):
            checkpointer.before_snapshot(RANK)
            next(steps)
        checkpoint = checkpointer.finished(block=True)[0]
    resumed = member()
    resumed.restore(checkpoint, direct)
    torch.testing.assert_close(resumed.groups(), expected.groups(), rtol=0, atol=0)


def test_a_run_with_slow_storage_and_frequent_checkpoints_resumes_from_each(
    reference, finished, monkeypatch
):
    monkeypatch.setattr(checkpointing, "COST_SHARE", 1e9)
    direct, starts = DirectStorage(finished), 0
    slow = SimpleNamespace(file=direct.file, create=lambda *f: time.sleep(0.1) or direct.create(*f))
    RunFolder(finished).phase_path(0, "swag").unlink()
    with pipeline.opened(TINY.override({"train.checkpoint_seconds": 1e-9}), finished) as steps:
        while steps.members.untrained(steps.plan):
            train_here(steps, 0, stop=lambda report: report.checkpoint, storage=slow)
            starts += 1
    assert starts > 1  # The first snapshot waits for the first checkpoint, however fast steps are.
    assert contents(finished / "members") == contents(reference / "members")


@pytest.mark.parametrize(("cost", "interval"), [(0.01, 30), (3, 3 / COST_SHARE), (600, 900)])
def test_the_interval_follows_the_cost(tmp_path, monkeypatch, cost, interval):
    clock = SimpleNamespace(now=0.0, worked=0.0)
    fake = SimpleNamespace(monotonic=lambda: clock.now, thread_time=lambda: clock.worked)
    monkeypatch.setattr(checkpointing, "time", fake)
    costly = SimpleNamespace(create=lambda *_: setattr(clock, "worked", clock.worked + cost))
    model = nn.Linear(2, 2)
    state = MemberState(Trainer(model, [0], Recipe(1, lambda _: 0.1), 0), None, 0, "anneal", {})
    times = []
    with Checkpointer([state], costly, 30) as checkpointer:
        for clock.now in range(2000):
            if checkpointer.is_due():
                times.append(clock.now)
                checkpointer.begin()
                checkpointer.finished(block=True)
    assert times[:3] == pytest.approx([30, 30 + interval, 30 + 2 * interval], abs=2)


@pytest.mark.parametrize("harm", [Path.unlink, lambda part: part.write_bytes(b"junk")])
def test_a_lost_part_names_the_checkpoint_to_delete(reference, finished, command, harm):
    RunFolder(finished).phase_path(0, "swag").unlink()
    with pipeline.opened(EVERY_STEP, finished) as steps:
        train_here(steps, 0, stop=lambda report: report.checkpoint)
    harm(next(finished.glob("members/000/checkpoints/swag/*")))
    code, out, _ = command("status", finished)
    assert (code, out.count("Damaged: ")) == (2, 1)
    listing = finished / "members/000/checkpoints/swag.safetensors"
    with pytest.raises(DamagedError, match=f"delete {listing}, and that part is trained again$"):
        run_here(TINY, finished)
    listing.unlink()
    run_here(TINY, finished)
    assert contents(finished / "members") == contents(reference / "members")


def test_a_worker_that_was_given_up_changes_nothing_of_its_successors(reference, finished):
    """It trains on other data, so any file of its own that counted would show."""
    RunFolder(finished).phase_path(0, "swag").unlink()
    with pipeline.opened(EVERY_STEP, finished) as steps:
        plan, other = pipeline.prepare(EVERY_STEP.override({"seed": 1}))
        given_up = updates_of(SimpleNamespace(**vars(steps) | {"plan": plan, "data": other}), [0])
        train_here(steps, 0, stop=lambda report: next(given_up) and report.epochs == 2)
        train_here(steps, 0)
        assert list(given_up)[-1][0].result
        assert contents(finished / "members").items() > contents(reference / "members").items()
    assert contents(finished / "members") == contents(reference / "members")


def test_a_checkpoint_whose_parts_the_driver_cannot_see_does_not_replace_the_last(
    finished, tmp_path
):
    RunFolder(finished).phase_path(0, "swag").unlink()
    with pipeline.opened(EVERY_STEP, finished) as steps:
        train_here(steps, 0, stop=lambda report: report.checkpoint)
        before = contents(finished / "members")
        unmounted = SimpleNamespace(file=finished.joinpath, create=DirectStorage(tmp_path).create)
        with pytest.raises(StorageError, match="the driver does not see it"):
            train_here(steps, 0, storage=unmounted)
    assert contents(finished / "members") == before


def test_a_failed_commit_stops_the_local_engine_at_once(tmp_path, monkeypatch):
    def failing(folder, member, phase, update):
        raise StorageError("no")

    monkeypatch.setattr(RunFolder, "commit", failing)
    with pytest.raises(StorageError):
        run_here(EVERY_STEP, tmp_path)
    assert "swag 0/4" not in (tmp_path / "run.log").read_text()


def test_only_our_own_leftovers_are_removed(reference, finished):
    """The driver was killed between storing a result and deleting its checkpoint."""
    result = RunFolder(finished).phase_path(0, "swag")
    result.unlink()
    with pipeline.opened(EVERY_STEP, finished) as steps:
        train_here(steps, 0, stop=lambda report: report.checkpoint)
    shutil.copy(reference / "members/000/swag.safetensors", result)
    mine = {"members/000/checkpoints/old/swag.safetensors": b"a", "other/.b.1.partial": b"b"}
    for name, content in mine.items():
        locations.write(finished / name, content)
    run_here(TINY, finished)
    assert contents(finished).items() >= mine.items()
    assert list(contents(finished / "members/000/checkpoints")) == ["old/swag.safetensors"]


@pytest.mark.parametrize("version", [5, 6])
def test_an_interrupted_run_of_each_format_resumes_from_its_checkpoint(tmp_path, version):
    """`broken` was stopped after 14 of SWAG's 16 steps, and `whole.safetensors` was not."""
    archive = Path(__file__).parents[2] / f"fixtures/checkpoint-{version}.tar.xz"
    shutil.unpack_archive(archive, tmp_path, filter="data")
    folder, reports = RunFolder(tmp_path / "broken"), []
    with pipeline.opened(folder.experiment, folder.path) as steps:
        train_here(steps, 0, stop=lambda report: reports.append(report) or report.checkpoint)
        train_here(steps, 0)
    assert (reports[0].phase, reports[0].epochs) == ("swag", 3.5)
    found, expected = (
        files.read(path, "posterior")[0]
        for path in (folder.phase_path(0, "swag"), tmp_path / "whole.safetensors")
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
