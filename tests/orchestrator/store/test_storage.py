"""Workers that use the folder themselves, and workers that go through the driver."""

import errno
import os
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from members import files
from members.errors import StorageError
from orchestrator import locations, pipeline
from orchestrator.actor.worker import Worker
from orchestrator.evaluator.scoring import PredictShard
from orchestrator.evaluator.shards import Shard
from orchestrator.methods import branching_at
from orchestrator.store import storage
from orchestrator.store.runs import RunFolder
from orchestrator.store.storage import DirectStorage, FileServer, RelayedStorage
from tests.orchestrator.cases import (
    CPU,
    EVERY_METHOD,
    TINY,
    contents,
    on_table,
    run_here,
    train_here,
)


class Metered(FileServer):
    """Records the size of each chunk."""

    def __init__(self, path):
        super().__init__(path)
        self.sizes = []

    def read(self, *arguments):
        self.sizes.append(len(chunk := super().read(*arguments)))
        return chunk

    def append(self, name, chunk):
        self.sizes.append(len(chunk))
        super().append(name, chunk)


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    on_s3 = request.param == "s3"
    place = locations.locate(f"{request.getfixturevalue('bucket')}/run[1]" if on_s3 else tmp_path)
    locations.write(place / "run.json", b"{}")
    return place


def test_a_worker_that_shares_the_folder_passes_and_leaves_nothing(place):
    server = FileServer(place)
    result = server.probe.run()
    assert (place / result.written / "test").exists()
    assert server.access_error(result) == ""
    # SeaweedFS removes an empty folder by itself, a little later.
    assert [path.name for path in place.iterdir() if locations.is_in_use(path)] == ["run.json"]
    assert place.as_uri().startswith("s3") or not (place / result.written).exists()


def test_a_worker_without_the_folder_fails_and_does_not_make_it(place):
    server = FileServer(place)
    elsewhere = replace(server.probe, address=str(place / "absent"))
    assert server.access_error(elsewhere.run()) == "its machine does not have it"
    assert not (place / "absent").exists()


def test_a_worker_with_a_copy_of_the_folder_fails(finished, reference):
    result = FileServer(finished).probe.run()
    assert FileServer(reference).access_error(result) == "it has another folder at that path"


def test_a_worker_that_cannot_write_or_gets_no_answer_fails(finished, monkeypatch):
    def read_only(_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    server, never = FileServer(finished), threading.Event()
    monkeypatch.setattr(os, "fsync", read_only)
    assert "Read-only file system" in server.access_error(server.probe.run())
    monkeypatch.setattr(storage, "PROBE_SECONDS", 0.01)
    monkeypatch.setattr(locations, "read", lambda _: never.wait(5) / 0)
    assert server.access_error(server.probe.run()) == "no answer in 0.01 s"
    never.set()


@pytest.mark.parametrize("relayed", [False, True])
def test_a_file_is_whole_or_absent(place, relayed, monkeypatch):
    monkeypatch.setattr(locations, "UPLOAD_PART_BYTES", part := 5 * 2**20)  # S3's smallest.

    def chunks(fails):
        yield b"a" * part
        assert not (place / "file").exists()
        if fails:
            raise KeyboardInterrupt
        yield b"b" * 10

    def storage(server):
        return RelayedStorage(server, str(place)) if relayed else DirectStorage(place)

    way = storage(server := FileServer(place))
    with pytest.raises(KeyboardInterrupt):
        way.create("file", chunks(fails=True))
    server.close()
    with pytest.raises(StorageError, match="the driver has left"):
        server.append("late", b"a")
    assert [path.name for path in place.iterdir()] == ["run.json"]
    way = storage(FileServer(place))
    way.create("file", chunks(fails=False))
    assert way.file("file").read_bytes() == b"a" * part + b"b" * 10


def test_the_relay_moves_bounded_chunks_and_gives_the_same_files(reference, tmp_path, monkeypatch):
    """The first worker is lost in the middle of a file."""
    monkeypatch.setattr(files, "CHUNK_BYTES", 50_000)
    server = Metered(tmp_path)
    relay = RelayedStorage(server, str(tmp_path))
    with pipeline.opened(TINY.override({"train.checkpoint_seconds": 0}), tmp_path) as steps:
        train_here(steps, 0, lambda report: (report.phase, report.epochs) == ("swag", 2.5), relay)
        server.append("members/000/checkpoints/swag/lost.safetensors", b"half")
        train_here(steps, 0, storage=relay)
        server.close()
    assert 40_000 < max(server.sizes) <= 60_000  # A header comes with the first chunk.
    run_here(TINY, tmp_path)
    assert contents(tmp_path / "members") == contents(reference / "members")


def test_a_full_disk_under_the_relay_is_named(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StorageError, match=r"/file: No space left"):
        RelayedStorage(FileServer(tmp_path), "").create("file", [b"a"])
    assert not contents(tmp_path)


def test_an_evaluator_fetches_only_what_its_shard_needs(every_method, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "FEW_BYTES", 0)
    monkeypatch.setattr(files, "BLOCK_BYTES", 1024)
    folder = RunFolder(shutil.copytree(every_method, tmp_path / "run"))
    posteriors = {phase: folder.read_posterior(0, phase) for phase in ("swag", "cyclic")}
    for phase, posterior in posteriors.items():
        posterior.save(folder.phase_path(0, phase))
    (plan, data), server = pipeline.prepare(EVERY_METHOD), Metered(folder.path)
    relayed = Worker(data, RelayedStorage(server, ""), CPU)
    direct = Worker(data, RunFolder(every_method).storage, CPU)
    unbuffered = SimpleNamespace(BufferedReader=lambda raw, buffer_size: raw)
    monkeypatch.setattr(storage, "io", unbuffered)

    def size(*groups, within=""):
        return sum(t.nbytes for group in groups for n, t in group.items() if n.startswith(within))

    swag, cyclic = posteriors.values()
    centre = size(swag.mean, swag.buffers)
    for name, phase, draws, needed in [
        ("multiswa", "swag", 1, centre),
        ("multiswag_diag", "swag", 1, centre + size(swag.variance)),
        ("multiswag", "swag", 1, centre + size(swag.variance, swag.deviations)),
        (branching_at("fc"), "swag", 1, centre + size(swag.variance, swag.deviations, within="fc")),
        ("fge", "cyclic", 2, centre + 2 * size(cyclic.mean)),
    ]:
        server.sizes.clear()
        task = PredictShard(plan, Shard(name, 0, range(draws), range(1)))
        found = task.run(relayed, None)
        header = int.from_bytes(folder.phase_path(0, phase).read_bytes()[:8], "little")
        assert needed <= sum(server.sizes) - header <= 1.1 * needed, name
        assert found.each.equal(task.run(direct, None).each)


def test_a_table_is_read_from_an_http_server(tmp_path):
    experiment = on_table(tmp_path)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/birds.csv"
        try:
            served = pipeline.prepare(experiment.override({"data.source": url}))[1]
        finally:
            server.shutdown()
    assert served.digests == pipeline.prepare(experiment)[1].digests
