"""Ways to look into a run on real Ray, and to harm it."""

import os
import signal
from contextlib import suppress
from functools import partial

import ray
from ray.exceptions import RayActorError

from orchestrator.distributed.pool import executor
from orchestrator.distributed.pool.actors import Worker
from orchestrator.distributed.pool.coordinator import Coordinator
from orchestrator.distributed.pool.failures import LostWorker
from orchestrator.distributed.pool.worker_pool import WorkerPool
from tests.orchestrator.cases import TINY

QUICK = TINY.override({"ensemble.methods": ["multiswag"]})
EVERY_STEP = TINY.override({"train.checkpoint_seconds": 0})


def inside(handle, function):
    return ray.get(handle.actor.__ray_call__.remote(lambda _: function()))


def kill(handle):
    os.kill(inside(handle, os.getpid), signal.SIGKILL)


def break_gpu(handle):
    """The worker is lost at its next step of training, but its process can be lent again."""

    def step():
        raise LostWorker("its GPU failed")

    handle.actor.__ray_call__.remote(lambda me: setattr(me, "_reports", iter(step, None)))


def on_each_report(monkeypatch, act):
    """Call `act(coordinator, member, report)` after each report is stored."""
    show = Coordinator._show

    def shown(self, member, report):
        self.writer.settle(member)
        show(self, member, report)
        act(self, member, report)

    monkeypatch.setattr(Coordinator, "_show", shown)


def lend(monkeypatch, spares):
    """Crews hire from `spares` first, and hand back: a new worker takes seconds to load PyTorch.

    Spares reserve nothing, so that they leave the cluster to tests of what a worker is given.
    """

    def borrow(*arguments):
        while spares:
            actor = spares.pop()
            with suppress(RayActorError):
                ray.get(actor.__ray_call__.remote(lambda me, *new: me.__init__(*new), *arguments))
                return actor
        return Worker.options(num_cpus=0).remote(*arguments)

    def pool(hire, capacity, display):
        return WorkerPool(partial(borrow, *hire.args), capacity, display, end=spares.extend)

    monkeypatch.setattr(executor, "WorkerPool", pool)


def warm(pool, workers):
    """Wait for the workers: members are so small that the first would train them all."""
    while len(pool.idle) < workers:
        assert not list(pool.answers(workers))
