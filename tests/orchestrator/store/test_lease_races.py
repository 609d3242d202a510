"""Races for a lease, played step by step in a store in memory, with a clock that never waits."""

import secrets
from types import SimpleNamespace

import pytest
from upath import UPath

from members.errors import StorageError
from orchestrator import locations
from orchestrator.store import locks
from orchestrator.store.locks import Lease


@pytest.fixture
def folder(monkeypatch):
    clock = SimpleNamespace(now=1000.0)

    def sleep(seconds):
        clock.now += seconds

    def read():
        clock.now += 1e-3
        return clock.now

    monkeypatch.setattr(locks, "time", SimpleNamespace(time=read, monotonic=read, sleep=sleep))
    monkeypatch.setattr(locks, "LOOKS", 4)
    monkeypatch.setattr(Lease, "_keep", lambda _: None)
    folder = UPath(f"memory://{secrets.token_hex(4)}/.lease")
    yield folder
    folder.fs.rm(folder.parent.path, recursive=True)


def before_read(monkeypatch, lease, count, event):
    """Let `event` happen just before the lease's read of that number. Gives the reads so far."""
    reads, renewed = [], lease._renewed

    def reading(number):
        if len(reads) == count:
            event()
        reads.append(number)
        return renewed(number)

    monkeypatch.setattr(lease, "_renewed", reading)
    return reads


def with_a_claim(folder):
    """A holder that has just renewed, and the file of a contender that has yet to see that."""
    holder = Lease(folder)
    assert holder.acquire()
    holder.check()
    locations.write(folder / "2.json", locks._stamp())
    return holder, folder / "2.json"


# A third driver reads the claim once, four times as it waits, and once after making its own.
@pytest.mark.parametrize("read", range(6))
def test_a_claim_withdrawn_before_any_read_leaves_the_holder_alone(folder, monkeypatch, read):
    (holder, claim), third = with_a_claim(folder), Lease(folder)
    reads = before_read(monkeypatch, third, read, claim.unlink)
    assert not third.acquire()
    assert len(reads) == read + 1
    assert locations.files_in(folder) == ["1.json"]
    holder._renew()


def test_a_claim_withdrawn_after_a_third_built_on_it_leaves_only_the_third(folder, monkeypatch):
    (holder, claim), third = with_a_claim(folder), Lease(folder)
    reads = before_read(monkeypatch, third, -1, None)
    assert third.acquire()
    assert len(reads) == 6
    claim.unlink()
    third.check()
    with pytest.raises(StorageError, match="taken over"):
        holder.check()


def test_the_number_that_a_withdrawal_frees_below_a_holder_gives_no_lease(folder, monkeypatch):
    first, third, slow = Lease(folder), Lease(folder), Lease(folder)
    assert first.acquire()

    def overtake():
        locations.write(folder / "2.json", locks._stamp())
        assert third.acquire()
        (folder / "2.json").unlink()
        first.release()

    before_read(monkeypatch, slow, 0, overtake)
    assert not slow.acquire()
    assert locations.files_in(folder) == ["1.json", "3.json"]
    third.check()


def test_a_contender_withdraws_if_the_holder_renews_at_the_last_moment(folder, monkeypatch):
    holder, second = Lease(folder), Lease(folder)
    assert holder.acquire()
    before_read(monkeypatch, second, 5, lambda: locations.write(folder / "1.json", locks._stamp()))
    assert not second.acquire()
    holder.check()


def test_a_reader_that_meets_a_withdrawal_finds_the_folder_held(folder, monkeypatch):
    (_, claim), reader = with_a_claim(folder), Lease(folder)
    before_read(monkeypatch, reader, 0, claim.unlink)
    assert reader.is_held()
