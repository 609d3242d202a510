"""Ways to observe a run on real Ray, and to inject faults."""

import os
import queue
import signal
import textwrap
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
from tests.orchestrator.cases import TINY, with_own_network

QUICK = TINY.override({"ensemble.methods": ["multiswag"]})
EVERY_STEP = TINY.override({"train.checkpoint_seconds": 0})
# A search of two pretrainings, all of which Ray Tune runs.
EACH_PRETRAINS = {
    "data.validation_fraction": 0.2,
    "ensemble.methods": ["multiswag"],
    "tune": {"lr": [0.01], "rank": [2], "branchout": ["fc"], "scale": [0.5], "early_stop": False},
    "tune.space": {"train.lr": [0.01, 0.02]},
}
STEPPING = """
import os, pathlib, sys, time, warnings
here, steps, plain = pathlib.Path({root!r}), 0, Net.forward


def stepping(self, inputs):
    global steps
    if self.training and len(inputs) > 8 and sys.argv[0].endswith("default_worker.py"):
        steps += 1
{body}
    return plain(self, inputs)


Net.forward = stepping
"""
HANGS_ONCE = """
if steps == 3 and not (here / "hung").exists():
    (here / "hung").touch()
    time.sleep(9999)
"""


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

    def borrow(cpus):
        while spares:
            actor = spares.pop()
            with suppress(RayActorError):
                ray.get(actor.__ray_call__.remote(lambda me: me.__init__(cpus)))
                return actor
        return WorkerActor.options(num_cpus=0).remote(cpus)

    def pool(start, capacity, display):
        cpus = capacity._resources.cpus_per_member
        return WorkerPool(lambda _: borrow(cpus), capacity, display, stop=spares.extend)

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


def with_forward(root, statements):
    """The tiny experiment, with a network that runs those statements in each step of training.

    In them, `here` is `root`, and `steps` counts the steps of this process.
    """
    experiment = with_own_network(root)
    with (root / "net.py").open("a") as file:
        file.write(STEPPING.format(root=str(root), body=textwrap.indent(statements, " " * 8)))
    return experiment
