import threading
from types import SimpleNamespace

import pytest

from orchestrator.store.phases import TrainingUpdate
from orchestrator.store.writer import AT_ONCE, Writer


def report(epochs):
    return TrainingUpdate("swag", epochs, "cpu", [], checkpoint=b"state")


def test_a_slow_write_holds_up_only_its_own_member_and_few_reports_are_held():
    stored, slow = [], threading.Event()

    def keep(member, _, report):
        assert (member, report.epochs) != (0, 1) or slow.wait(30)
        stored.append((member, report.epochs))

    with Writer(SimpleNamespace(keep=keep)) as writer:
        for member in range(3 * AT_ONCE):
            writer.keep(member, report(1))
            assert len(writer._writes) <= AT_ONCE
        assert len(stored) >= 2 * AT_ONCE
        threading.Timer(0.05, slow.set).start()
        writer.keep(0, report(2))
    assert [epochs for member, epochs in stored if member == 0] == [1, 2]


def test_a_failed_write_is_raised_in_the_caller():
    with Writer(SimpleNamespace(keep=lambda *_: 1 / 0)) as writer:
        writer.keep(0, report(1))
    with pytest.raises(ZeroDivisionError):
        writer.check()
