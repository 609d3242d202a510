import threading
from types import SimpleNamespace

import pytest

from orchestrator.store.phases import TrainingUpdate
from orchestrator.store.writer import Writer


def report(epochs):
    return TrainingUpdate("swag", epochs, "cpu", [], result="file")


def test_a_slow_write_holds_up_only_its_own_members_later_ones():
    stored, slow = [], threading.Event()

    def keep(member, _, report):
        assert (member, report.epochs) != (0, 1) or slow.wait(30)
        stored.append((member, report.epochs))

    with Writer(SimpleNamespace(commit=keep)) as writer:
        for member, epochs in ((0, 1), (0, 2), (1, 1)):
            writer.commit(member, report(epochs))
        writer.wait_for(1)
        assert (stored, writer.is_busy_with([0]), writer.is_busy_with([1])) == (
            [(1, 1)],
            True,
            False,
        )
        slow.set()
    assert stored == [(1, 1), (0, 1), (0, 2)]


def test_a_failed_write_is_raised_in_the_caller():
    with Writer(SimpleNamespace(commit=lambda *_: 1 / 0)) as writer:
        writer.commit(0, report(1))
    with pytest.raises(ZeroDivisionError):
        writer.check()
