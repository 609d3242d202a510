"""Ways to look into a run on real Ray, and to harm it."""

import os
import signal

import ray

from orchestrator.distributed.coordinator import Coordinator
from tests.orchestrator.cases import TINY

QUICK = TINY.override({"ensemble.methods": ["multiswag"]})
EVERY_STEP = TINY.override({"train.checkpoint_seconds": 0})


def inside(hand, function):
    return ray.get(hand.actor.__ray_call__.remote(lambda _: function()))


def kill(hand):
    os.kill(inside(hand, os.getpid), signal.SIGKILL)


def on_each_report(monkeypatch, act):
    """Call `act(coordinator, member, report)` after each report is stored."""
    show = Coordinator._show

    def shown(self, member, report):
        self.writer.settle(member)
        show(self, member, report)
        act(self, member, report)

    monkeypatch.setattr(Coordinator, "_show", shown)


def warm(crew, workers):
    """Wait for the workers: members are so small that the first would train them all."""
    while len(crew.idle) < workers:
        assert not list(crew.answers(workers))
