"""Ways to observe a run on real Ray, and to inject faults."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import ray
from ray.exceptions import RayActorError

from orchestrator.actor.on_ray import WorkerActor
from orchestrator.coordinator import on_ray
from orchestrator.coordinator.scheduler import Coordinator
from orchestrator.coordinator.worker_pool import WorkerPool
from orchestrator.distributed.cluster import runtime
from orchestrator.distributed.failures import LostWorker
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

    def step():
        raise LostWorker("its GPU failed")

    handle.actor.__ray_call__.remote(lambda me: setattr(me, "_updates", iter(step, None)))


def on_each_update(monkeypatch, act):
    """Call `act(coordinator, handle, member, update)` after each update is stored."""
    receive = Coordinator._receive

    def received(self, result):
        receive(self, result)
        for member, update in result.outcome.items() if isinstance(result.outcome, dict) else ():
            self.training.writer.wait_for(member)
            act(self, result.handle, member, update)

    monkeypatch.setattr(Coordinator, "_receive", received)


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
        return WorkerPool(
            lambda: borrow(*start.__self__._arguments), capacity, display, stop=spares.extend
        )

    monkeypatch.setattr(on_ray, "WorkerPool", pool)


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
