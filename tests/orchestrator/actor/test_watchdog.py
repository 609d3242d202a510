"""The watchdog, on a clock that the tests move, so that no result depends on the machine's load."""

import inspect
import io
import queue
import threading
import time
from contextlib import redirect_stderr
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from members import files, heartbeat
from members.errors import InputError
from members.nn import splitting
from orchestrator import outages
from orchestrator.actor import watchdog
from orchestrator.actor.on_ray.actors import Done, WorkerActor
from orchestrator.actor.watchdog import Patience, Watchdog
from orchestrator.actor.worker import Hung


class Watched:
    """`rest` blocks this thread while the watchdog takes one sample for each of those seconds."""

    def __init__(self, monkeypatch, restarts=0):
        self.now, self.until, self.hangs = 0, 0, []
        self._go, self._back = threading.Semaphore(0), threading.Lock()
        self._back.acquire()
        self._is_over = False
        monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.dog = Watchdog(Patience(10, restarts), self._hung)
        self.dog._ended = self

    def rest(self, seconds):
        if not self.hangs:
            self.until = self.now + seconds
            self._go.release()
            self._back.acquire()

    def steps(self, *pauses):
        for pause in pauses:
            heartbeat.beat()
            self.rest(pause + 1)

    def wait(self, _):
        if self.now == self.until:
            if self.now:
                self._back.release()
            self._go.acquire()
            time.sleep(0.01)  # For the watched thread to block.
        self.now += 1
        return self._is_over

    def set(self):
        self._is_over = True
        self._go.release()

    def _hung(self, error):
        self.hangs.append(str(error))
        self._back.release()


@pytest.mark.parametrize(
    ("pauses", "restarts", "allowed"),
    [([0, 0], 0, 10), ([3, 1, 0], 0, 60), ([0, 0], 1, 50), ([3, 0], 2, 1500), ([0], 0, 50)],
)
def test_a_task_is_hung_after_20_times_its_longest_pause(monkeypatch, pauses, restarts, allowed):
    task = Watched(monkeypatch, restarts)
    with task.dog:
        task.steps(*pauses)
        task.rest(allowed)
        assert not task.hangs
        task.rest(1)
    (report,) = task.hangs
    assert report.startswith("has shown no progress for ")
    assert "in test_a_task_is_hung_after" in report and "task.rest(1)" in report


def test_work_that_never_calls_the_network_is_reported_once_and_left(monkeypatch, capsys):
    task = Watched(monkeypatch)
    with task.dog:
        task.rest(200)
    assert not task.hangs
    assert capsys.readouterr().err.count("has shown no progress for 12 s") == 1


@pytest.mark.parametrize("cause", ["driver", "store", "disk"])
def test_waiting_for_others_is_no_hang_and_does_not_count_afterwards(monkeypatch, tmp_path, cause):
    task = Watched(monkeypatch)
    with task.dog:
        task.steps(0, 0)
        with monkeypatch.context() as patch:
            if cause == "driver":
                task.dog.excusing(task.rest)(300)
            elif cause == "store":
                patch.setattr(outages, "is_waiting", lambda: True)
                task.rest(300)
            else:
                patch.setattr("os.fsync", lambda _: task.rest(300))
                files.write_whole(tmp_path / "file", b"")
        task.rest(9)
        assert not task.hangs
        task.rest(3)
    assert task.hangs


def test_the_users_function_is_hung_only_while_it_stands_still(monkeypatch):
    def function():
        task.steps(0, 0)
        for _ in range(3):
            task.rest(8)
            task.rest(8)
        assert not task.hangs
        task.rest(12)

    monkeypatch.setattr(watchdog, "call_function", function)
    task = Watched(monkeypatch)
    with task.dog:
        function()
    assert task.hangs


def test_short_waits_for_the_driver_do_not_hide_a_hang(monkeypatch):
    task = Watched(monkeypatch)
    with task.dog:
        task.steps(0, 0)
        for _ in range(6):
            task.rest(2)
            task.dog.excusing(task.rest)(1)
    assert task.hangs


def test_multiswags_own_work_is_not_hung_while_it_moves_on_without_the_network(monkeypatch):
    work = compile("for _ in range(5):\n task.rest(8)\n task.rest(8)", "work.py", "exec")
    for module, hangs in (("members.work", 0), ("users_net", 1)):
        task = Watched(monkeypatch)
        with task.dog:
            task.steps(0, 0)
            exec(work, {"__name__": module, "task": task})
        assert len(task.hangs) == hangs


def test_a_redirected_standard_error_does_not_end_the_watch(monkeypatch):
    task = Watched(monkeypatch)
    with task.dog, redirect_stderr(io.StringIO()):
        task.steps(0, 0)
        task.rest(12)
    assert task.hangs


@pytest.mark.parametrize("kind", ["traced", "replayed"])
def test_each_half_of_a_split_network_counts_as_progress(monkeypatch, kind):
    if kind == "replayed":
        monkeypatch.setattr(splitting, "traced", None)
    model, inputs = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).eval(), torch.ones(3, 2)
    with torch.no_grad():
        halves = splitting.split(model, ["1.weight", "1.bias"], [inputs])
        before = heartbeat.count
        features = halves.trunk(inputs)
        between = heartbeat.count
        halves.branch(features)
    assert halves.kind == kind and before < between < heartbeat.count


@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "2 min"])
def test_a_wrong_least_time_is_refused(monkeypatch, text):
    monkeypatch.setenv(watchdog.VARIABLE, text)
    with pytest.raises(InputError, match=f"^MULTISWAG_HUNG_SECONDS must be .* got '{text}'"):
        Patience.after(0)


def test_what_a_woken_task_sends_after_its_verdict_does_not_reach_the_driver():
    messages = queue.Queue()
    for message in ("before", verdict := Done(error=Hung("stuck")), "after"):
        messages.put(message)
    advance = inspect.unwrap(WorkerActor.__ray_actor_class__.advance)
    assert advance(SimpleNamespace(_messages=messages)) == ["before", verdict]
