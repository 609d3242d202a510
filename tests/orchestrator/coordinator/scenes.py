"""Ways to observe a run on real Ray, and to inject faults."""

import os
import queue
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import ray
from ray.exceptions import RayActorError

from members.errors import LostWorker
from orchestrator.actor.on_ray.actors import Done, WorkerActor
from orchestrator.coordinator.on_ray import engine
from orchestrator.coordinator.on_ray.engine import RayEngine
from orchestrator.coordinator.on_ray.worker_pool import WorkerPool
from orchestrator.distributed.cluster import runtime
from tests.orchestrator.cases import TINY

QUICK = TINY.override({"ensemble.methods": ["multiswag"]})
EVERY_STEP = TINY.override({"train.checkpoint_seconds": 0})


def unshared(folder, monkeypatch):
    """Return a path that leads to `folder` in this process alone, as on a disk of its own."""
    if not Path("/proc/self/cwd").exists():
        pytest.skip("needs Linux")
    monkeypatch.chdir(folder.parent)
    return Path("/proc/self/cwd", folder.name)


def inside(handle, function):
    return ray.get(handle.actor.__ray_call__.remote(lambda _: function()))


def kill(handle):
    os.kill(inside(handle, os.getpid), signal.SIGKILL)


def break_gpu(handle):
    """The worker is lost at its next step of training, but its process can be used again."""
    handle.actor.__ray_call__.remote(lambda me: setattr(me._messages, "is_broken", True))


def on_each_update(monkeypatch, act):
    """Call `act(engine, handle, member, update)` after each update of training is stored.

    Workers wait at each update until the next is asked for, so a fault strikes at a known step.
    """
    begin, receive = RayEngine._begin, RayEngine._receive

    class InStep(queue.Queue):
        is_broken = is_paused = False

        def put(self, message):
            super().put(message)
            if not isinstance(message, Done):
                self.join()
                if self.is_broken:
                    raise LostWorker("its GPU failed")

        def get(self):
            if self.is_paused:
                self.task_done()
            self.is_paused = True
            return super().get()

    def begun(engine, handle, attempt):
        handle.actor.__ray_call__.remote(lambda me: setattr(me, "_messages", InStep()))
        begin(engine, handle, attempt)

    def received(engine, handle, outcome):
        attempt = engine._running[handle]
        receive(engine, handle, outcome)
        if isinstance(outcome, list) and isinstance(outcome[0], dict):
            for member, update in outcome[0].items():
                attempt.supervisor._coordinator.writer.wait_for(member)
                act(engine, handle, member, update)

    monkeypatch.setattr(RayEngine, "_begin", begun)
    monkeypatch.setattr(RayEngine, "_receive", received)


def kill_at_first(monkeypatch, kind):
    """Kill the worker that first gets a task of that kind. Return the list of such tasks."""
    begin, tasks = RayEngine._begin, []

    def begun(engine, handle, attempt):
        if isinstance(attempt.task, kind) and handle in engine.shared[attempt.context].storages:
            if not tasks:
                kill(handle)
            tasks.append(attempt.task)
        begin(engine, handle, attempt)

    monkeypatch.setattr(RayEngine, "_begin", begun)
    return tasks


def lend(monkeypatch, spares):
    """Pools take actors from `spares` and return them: a new worker takes seconds to load PyTorch.

    Spares reserve nothing, so that they leave the cluster to tests of what a worker is given.
    """

    def borrow(*arguments):
        while spares:
            actor = spares.pop()
            with suppress(RayActorError):
                ray.get(actor.__ray_call__.remote(lambda me, *new: me.__init__(*new), *arguments))
                return actor
        return WorkerActor.options(num_cpus=0).remote(*arguments)

    def pool(start, capacity, display):
        return WorkerPool(lambda: borrow(*start.args), capacity, display, stop=spares.extend)

    monkeypatch.setattr(engine, "WorkerPool", pool)


def pool_of(steps):
    return steps.scheduler.engine_for(steps.context).pool


def warm(pool, workers):
    """Wait for the workers: members are so small that the first would train them all."""
    while len(pool.idle) < workers:
        assert not list(pool.results(workers))


def listening_under(*pids):
    """The addresses on which those processes and their descendants listen."""
    found = set()
    for process in runtime.with_descendants(set(map(psutil.Process, pids))):
        with suppress(psutil.NoSuchProcess):
            found |= {one.laddr.ip for one in process.net_connections() if one.status == "LISTEN"}
    return {address.removeprefix("::ffff:") for address in found}
