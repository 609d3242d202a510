"""A store that goes away: a gateway in front of the S3 server breaks chosen requests."""

import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from botocore.exceptions import ClientError
from fsspec.asyn import sync
from s3fs import S3FileSystem
from s3fs.errors import translate_boto_error
from upath import UPath

from members.errors import LostWorker, StorageError
from orchestrator import locations, outages
from orchestrator.store import locks
from orchestrator.store.locks import Lease
from orchestrator.store.storage import PROBE_PREFIX, PROBE_SECONDS, FileServer, ProbeResult
from tests.orchestrator.cases import TINY, contents, run_here

pytestmark = pytest.mark.usefixtures("no_ray")

CONTENT = random.Random(0).randbytes(300_000)
MULTISWAG = sys.executable, "-c", "from orchestrator.cli import main; main()"


class Forwarding(BaseHTTPRequestHandler):
    """Passes a request on, unless the gateway's `fault` names a status or a way to break it."""

    protocol_version = "HTTP/1.1"

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault, self.close_connection = self.server.fault(self), True
        self.server.seen.append(self.command)
        if fault == "closed":
            return
        status, headers, content = fault, [("Content-Length", "0")], b""
        if not isinstance(fault, int):
            del self.headers["Expect"]
            with closing(HTTPConnection(self.server.target)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                reply = connection.getresponse()
                status, headers, content = reply.status, reply.getheaders(), reply.read()
        if fault == "answer lost":
            return
        self.send_response_only(status)
        for name, value in [*headers, ("Connection", "close")]:
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


class Gateway(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), Forwarding)
        self.target, self.seen, self.fault = target, [], lambda _: None
        self.endpoint = f"http://127.0.0.1:{self.server_port}"

    def fail(self, fault, times=10**9, when=lambda _: True):
        left = iter(range(times))
        self.fault = lambda request: fault if when(request) and next(left, -1) >= 0 else None

    def heal(self):
        self.fail(None)


@pytest.fixture
def gateway(s3, monkeypatch):
    quick = {"TELLING": 0, "FIRST_CONTACT": 0.2, "POLL": 0.01, "LONGEST_PAUSE": 0.02, "LIMIT": 60}
    for name, seconds in quick.items():
        monkeypatch.setattr(outages, f"{name}_SECONDS", seconds)
    monkeypatch.setattr(outages, "_stores", {})
    monkeypatch.setattr(outages, "_is_worker", False)
    with Gateway(s3.removeprefix("http://")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def folder(gateway, bucket):
    """A folder behind the gateway, which holds `CONTENT` as "file"."""
    options = {"endpoint_url": gateway.endpoint, "default_cache_type": "none"}
    path = locations.locate(UPath(f"{bucket}/run", use_listings_cache=False, **options))
    locations.write(path / "file", CONTENT)
    return path


@pytest.fixture
def pool(gateway):
    with ThreadPoolExecutor(8) as threads:
        yield threads
        gateway.heal()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def wait_for_tries(gateway, count):
    enough = len(gateway.seen) + count
    wait_until(lambda: len(gateway.seen) >= enough)


@pytest.mark.slow_cases
@pytest.mark.parametrize("fault", ["closed", 500, 503, 429])
def test_every_kind_of_access_waits_and_the_outage_is_told_once(
    folder, gateway, pool, capsys, fault
):
    locations.write(folder / "old", b"old")
    sent = pickle.loads(pickle.dumps(folder / "file"))  # As a worker gets it.
    assert not outages.is_waiting()
    gateway.fail(fault)
    calls = [
        pool.submit(locations.read, sent),
        pool.submit(sent.exists),
        pool.submit(sent.is_file),
        pool.submit(lambda: "file" in locations.files_in(folder)),
        pool.submit(locations.write, folder / "new", b"new"),
        pool.submit(locations.move, folder / "old", folder / "moved"),
    ]
    wait_for_tries(gateway, 30)
    assert outages.is_waiting() and not any(call.done() for call in calls)
    gateway.heal()
    assert [call.result() for call in calls] == [CONTENT, True, True, True, None, None]
    assert locations.files_in(folder) == ["file", "moved", "new"]
    gone, back = capsys.readouterr().err.splitlines()
    assert f"{gateway.endpoint} is away" in gone and "is back after" in back
    assert not outages.is_waiting()


def test_a_body_that_breaks_off_is_read_whole(folder, gateway, tmp_path):
    def cut():
        gateway.fail("cut", 2, lambda request: request.command == "GET" and "?" not in request.path)

    cut()
    assert locations.read(folder / "file") == CONTENT
    cut()
    with (folder / "file").open("rb") as file:
        file.seek(1000)
        assert file.read(200_000) == CONTENT[1000:201_000]
    cut()
    locations.download(folder / "file", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == CONTENT


def test_a_broken_download_goes_on_where_it_was_and_never_joins_two_versions(folder, gateway):
    def broken_after_ten_bytes():
        bucket, key, _ = folder.fs.split_path((folder / "file").path)
        body = folder.fs.call_s3("get_object", Bucket=bucket, Key=key, Range="bytes=5-99")["Body"]
        assert sync(folder.fs.loop, body.read, 10) == CONTENT[5:15]
        folder.fs.loop.call_soon_threadsafe(body.close)
        return lambda: sync(folder.fs.loop, body.read)

    assert broken_after_ten_bytes()() == CONTENT[15:100]
    rest = broken_after_ten_bytes()
    locations.write(folder / "file", CONTENT[::-1])
    with pytest.raises(OSError, match=r"pre-conditions"):
        rest()


@pytest.mark.parametrize("status", [403, 404, 412, 501])
def test_a_refusal_is_not_repeated(folder, gateway, status):
    gateway.fail(status, 1)
    gateway.seen.clear()
    with pytest.raises(StorageError, match="cannot write"):
        locations.write(folder / "new", b"new")
    assert gateway.seen == ["PUT"]


def test_a_store_that_has_never_answered_is_not_awaited(capsys, monkeypatch):
    monkeypatch.setattr(outages, "FIRST_CONTACT_SECONDS", 0.1)
    monkeypatch.setattr(outages, "LIMIT_SECONDS", 5)
    with Gateway("") as closed:
        path = locations.remote_path("s3://bucket/run", endpoint_url=closed.endpoint)
    with pytest.raises(StorageError, match=r"does not answer \(Could not connect"):
        path.is_file()
    assert not capsys.readouterr().err


def test_a_job_that_is_started_again_awaits_a_store_that_has_not_answered(monkeypatch):
    monkeypatch.setenv(outages.AWAIT_VARIABLE, "1")
    monkeypatch.setattr(outages, "LIMIT_SECONDS", 0.5)
    with Gateway("") as closed:
        path = locations.remote_path("s3://bucket/run", endpoint_url=closed.endpoint)
    with pytest.raises(StorageError, match="has been away for"):
        path.is_file()


def test_at_the_limit_it_is_an_error_and_not_a_missing_file(folder, gateway, monkeypatch):
    monkeypatch.setattr(outages, "LIMIT_SECONDS", 0.1)
    gateway.fail(503)
    with pytest.raises(StorageError, match=r"has been away for .* the same command resumes"):
        (folder / "file").is_file()
    with pytest.raises(OSError) as later:  # Clearing up does not wait all over again.
        (folder / "file").exists()
    assert "has been away" not in str(later.value)


def test_after_ctrl_c_no_thread_waits(folder, gateway, pool):
    gateway.fail("closed")
    other = pool.submit(locations.write, folder / "new", b"new")
    wait_for_tries(gateway, 3)
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        assert isinstance(other.exception(30), StorageError)
        with pytest.raises(StorageError, match="does not answer"):
            locations.write(folder / "status", b"interrupted")
    gateway.heal()
    assert locations.files_in(folder) == ["file"]


def test_ctrl_c_stays_the_reason_though_clearing_up_fails(folder, gateway):
    with pytest.raises(KeyboardInterrupt), locks.holding(folder):
        try:
            gateway.fail("closed")
            raise KeyboardInterrupt
        finally:
            locations.write(folder / "status", b"interrupted")


def test_a_ctrl_c_that_tune_catches_ends_the_wait_too(folder, gateway, monkeypatch):
    def pressed_at_the_third_try(_):
        if len(gateway.seen) == 2:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return "closed"

    original = signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(outages, "LIMIT_SECONDS", 20)
    gateway.seen, gateway.fault = [], pressed_at_the_third_try
    with pytest.raises(KeyboardInterrupt) as ended, outages.hearing_caught_ctrl_c():
        signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, original))
        locations.write(folder / "status", b"running")
    assert "does not answer" in str(ended.value.__context__)


def test_writes_whose_answers_were_lost_count_once(folder, gateway, monkeypatch):
    monkeypatch.setattr(locations, "UPLOAD_PART_BYTES", 5 * 2**20)
    landed = set()

    def first_answer_lost(request):
        key = request.command, request.path
        is_first = request.command not in ("GET", "HEAD") and key not in landed
        landed.add(key)
        return "answer lost" if is_first else None

    gateway.fault = first_answer_lost
    with locations.creating(folder / "upload") as file:
        file.write(18 * CONTENT)
    locations.move(folder / "upload", folder / "result")
    assert locations.files_in(folder) == ["file", "result"]
    assert locations.read(folder / "result") == 18 * CONTENT
    with locks.holding(folder):
        assert locations.files_in(folder / ".lease") == ["1.json"]


@pytest.mark.parametrize("stored", ["the upload", "nothing", "another object"])
def test_an_upload_that_the_store_has_forgotten_counts_only_if_it_is_there(
    folder, monkeypatch, stored
):
    """Some stores refuse to complete an upload twice, which neither of our servers does."""
    call, path = S3FileSystem._call_s3, folder / "upload"

    async def forgetful(self, method, *defaults, **options):
        if method != "complete_multipart_upload":
            return await call(self, method, *defaults, **options)
        if stored == "the upload":
            await call(self, method, *defaults, **options)
        reply = {"Error": {"Code": "NoSuchUpload"}, "ResponseMetadata": {"HTTPStatusCode": 404}}
        raise translate_boto_error(ClientError(reply, method))

    if stored == "another object":
        locations.write(path, b"other")
    monkeypatch.setattr(S3FileSystem, "_call_s3", forgetful)
    monkeypatch.setattr(locations, "UPLOAD_PART_BYTES", 5 * 2**20)
    refused = pytest.raises(StorageError, match="NoSuchUpload")
    with nullcontext() if stored == "the upload" else refused, locations.creating(path) as file:
        file.write(18 * CONTENT)
    assert path.exists() == (stored == "the upload")


def test_a_lease_outlasts_an_outage_and_keeps_out_a_driver_that_waited_too(
    folder, gateway, pool, monkeypatch
):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.0)
    with locks.holding(folder) as lease:
        with lease._renewing:  # The rival has its first look, and then the store goes.
            rival, looked = Lease(folder / ".lease"), threading.Event()
            look = rival._renewed
            rival._renewed = lambda number: (look(number), looked.set())[0]
            won = pool.submit(rival.acquire)
            assert looked.wait(60)
            gateway.fail("closed")
            write = pool.submit(locations.write, folder / "new", b"new")
            time.sleep(locks.LEASE_SECONDS)
            gateway.heal()
            time.sleep(locks.LEASE_SECONDS / 3)  # The rival is the first to be back.
            assert not write.done()
        assert not won.result()
        write.result()
        lease.check()


def test_a_write_that_waited_is_dropped_if_another_driver_took_over(
    folder, bucket, gateway, pool, monkeypatch
):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.4)
    with locks.holding(folder) as lease:
        gateway.fail("closed")
        write = pool.submit(locations.write, folder / "file", b"stale")
        wait_until(lambda: time.monotonic() > lease._safe_until + 0.1)
        locations.write(locations.locate(f"{bucket}/run/.lease/2.json"), locks._stamp())
        gateway.heal()
        with pytest.raises(StorageError, match="taken over"):
            write.result()
    assert locations.read(folder / "file") == CONTENT


def test_a_probe_that_met_an_outage_does_not_make_its_worker_relay(folder, gateway, pool):
    notes = []
    server = FileServer(folder, notes.append)
    during = ProbeResult(error="no answer", began=time.time())
    gateway.fail("closed", 3)
    with pytest.raises(LostWorker, match="node-1 started while the store was away") as lost:
        server.passes(during, "node-1")
    assert isinstance(lost.value, OSError)  # Only those reach a trial through the driver's proxy.
    assert not notes
    assert not server.passes(ProbeResult(error="no answer", began=time.time()), "node-1")
    assert len(notes) == 1


def test_a_worker_leaves_the_telling_to_the_driver(folder, gateway, capsys):
    locations.write(folder / "run.json", b"{}")
    probe = FileServer(folder).probe
    gateway.fail("closed", 3)
    assert probe.run().written
    assert not capsys.readouterr().err


@pytest.mark.slow
def test_a_run_whose_requests_fail_at_random_stores_the_same_bytes(folder, gateway, tmp_path):
    experiment = TINY.override({"ensemble.methods": ["multiswag"], "evaluate.shifts": []})
    run_here(experiment, tmp_path / "unbroken")
    draws, faults = random.Random(0), ["closed", "answer lost", 503, "cut"] + [None] * 12
    gateway.fault = lambda _: draws.choice(faults)
    run_here(experiment, folder / "broken")
    gateway.heal()
    expected = contents(tmp_path / "unbroken", "*.safetensors")
    assert expected
    assert {name: locations.read(folder / "broken" / name) for name in expected} == expected


@pytest.mark.slow
def test_ctrl_c_ends_a_command_that_waits(bucket, gateway):
    command = [*MULTISWAG, "run", "demo", "--out", f"{bucket}/run"]
    command += ["--set", "resources.engine=local", "--set", "train.epochs=1000"]
    environment = os.environ | {"AWS_ENDPOINT_URL": gateway.endpoint}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as driver:
        try:
            assert any("Training" in line for line in driver.stderr)
            gateway.fail("closed")
            assert any("is away" in line for line in driver.stderr)
            driver.send_signal(signal.SIGINT)
            rest = driver.communicate(timeout=60)[1]
        finally:
            driver.kill()
    assert (driver.returncode, "Traceback" in rest) == (130, False), rest


@pytest.mark.slow
def test_workers_on_ray_that_start_in_an_outage_still_use_the_store_themselves(bucket, gateway):
    """The store goes during the probe of a search's first worker, and of its first trial's."""
    probes, ends = [], [0.0]

    def away_for_longer_than_a_probe(request):
        is_probe = request.command == "PUT" and PROBE_PREFIX in request.path
        if is_probe and request.path not in probes:
            probes.append(request.path)
            if len(probes) in (1, 3):
                ends.append(time.monotonic() + PROBE_SECONDS + 3)
        return "closed" if time.monotonic() < ends[-1] else None

    gateway.fault = away_for_longer_than_a_probe
    settings = ["train.epochs=1", "swag.epochs=3", "swag.rank=2", "resources.workers=1"]
    settings += ["evaluate.samples=2", "tune={lr=[0.01],scale=[0.5],rank=[2]}"]
    command = [*MULTISWAG, "tune", "demo", "--out", f"{bucket}/search"]
    command += [f"--set={one}" for one in settings]
    environment = os.environ | {"AWS_ENDPOINT_URL": gateway.endpoint}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "cannot use the folder" not in done.stderr
    lines = "is away", "is back", "lost its worker"
    assert [done.stderr.count(line) for line in lines] == [2, 2, 2], done.stderr


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS's weed")
@pytest.mark.skipif("TEST_S3" in os.environ, reason="this is that run")
def test_the_tests_of_the_store_pass_on_a_real_server():
    here = Path(__file__).parent
    names = ("uris", "requests", "storage", "outages", "cleaning")
    command = [sys.executable, "-m", "pytest", "-q", *(here / f"test_{one}.py" for one in names)]
    environment = os.environ | {"TEST_S3": "seaweedfs"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
