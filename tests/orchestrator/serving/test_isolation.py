"""No request or client hurts another, and the service says when and which model answers."""

import asyncio
import hashlib
import io
import json
import multiprocessing
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np
import psutil
import pytest
from PIL import Image

from members import Predictor
from members.likelihoods import Categorical
from orchestrator.serving import admission, app, health, inputs, server
from orchestrator.serving.answers import Answers, model_name
from orchestrator.serving.batching import Batcher
from orchestrator.serving.inputs import TableReader, reader_for
from orchestrator.serving.reading import ReadingProcesses
from tests.members.deploy.cases import EVERY_COLUMN, PICTURES, shops, write_predictor
from tests.orchestrator.serving.cases import Client, held, metric, records, served, wait_until

CLASSES, ROWS = Categorical(["x", "y", "z"]), records(shops(1))
POST = b"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    return Predictor.load(write_predictor(folder, "tabular", EVERY_COLUMN, CLASSES, (2,)))


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder, form = tmp_path_factory.mktemp("pictures"), replace(PICTURES, crop=0.8)
    return Predictor.load(write_predictor(folder, "mlp", form, CLASSES, (2,)))


def sent(stack, client, content=b""):
    line = stack.enter_context(socket.create_connection(("127.0.0.1", client.port), 30))
    line.sendall(content)
    return line


def until_closed(line):
    found = b""
    with suppress(ConnectionResetError):
        while more := line.recv(2**16):
            found += more
    return found


def png(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype="u1")
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def in_progress(client, count):
    wait_until(lambda: metric(client, "multiswag_requests_in_progress") == count)


def test_silent_connections_are_closed_but_not_one_that_waits_for_its_answer(table, monkeypatch):
    monkeypatch.setattr(server, "SILENT_SECONDS", 0.5)
    with served(table) as client, ExitStack() as stack, ThreadPoolExecutor(1) as threads:
        release = held(monkeypatch)
        call = threads.submit(Client(client.port).predict, ROWS)
        in_progress(client, 1)
        health_then_half = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\nGET /"
        lines = [sent(stack, client, one) for one in (b"", b"POST /pre", health_then_half)]
        assert [until_closed(line)[:12] for line in lines] == [b"", b"", b"HTTP/1.1 200"]
        release.set()
        assert call.result().ok


def test_a_connection_too_many_replaces_the_one_that_has_waited_longest(table, monkeypatch):
    monkeypatch.setattr(server, "MOST_CONNECTIONS", 4)
    monkeypatch.setattr(server, "SILENT_SECONDS", 600)
    with served(table) as client, ExitStack() as stack:
        lines = [sent(stack, client, one) for one in (b"", POST % 9) * 3]
        assert client.predict(ROWS).ok
        assert [until_closed(line) for line in lines[:3]] == [b""] * 3


def test_stalled_bodies_take_no_place_in_the_queue_and_hold_limited_bytes(table, monkeypatch):
    monkeypatch.setattr(admission, "HELD_BODIES", 3)
    with served(table, queue=2, body_bytes=1000) as client, ExitStack() as stack:
        lines = [sent(stack, client, POST % 1000 + b" " * size) for size in (990, 999, 990, 0)]
        in_progress(client, 4)
        assert client.predict(ROWS).ok
        assert lines[1].recv(12) == b"HTTP/1.1 503"
        in_progress(client, 3)


def test_large_bodies_that_wait_leave_room_for_small_ones(table, monkeypatch):
    monkeypatch.setattr(app, "HELD_BODIES", 2)
    large = json.dumps(ROWS).encode().ljust(1000)
    with served(table, queue=8, body_bytes=1000) as client, ExitStack() as stack:
        release, lines = held(monkeypatch), []
        for count, body in enumerate((large, large, large.strip()), 1):
            lines.append(sent(stack, client, POST % len(body) + body))
            in_progress(client, count)
        assert client.post("/predict", data=large).status_code == 503
        release.set()
        assert [line.recv(12) for line in lines] == [b"HTTP/1.1 200"] * 3


def test_the_request_of_a_client_that_has_gone_is_dropped(table, monkeypatch):
    body = json.dumps(ROWS).encode()
    with served(table) as client, ExitStack() as stack:
        release, lines = held(monkeypatch), []
        for count in (1, 2):
            lines.append(sent(stack, client, POST % len(body) + body))
            in_progress(client, count)
        lines[1].close()
        wait_until(lambda: metric(client, "multiswag_requests_total", status="499") == 1)
        release.set()
        assert client.predict(ROWS).ok
        assert metric(client, "multiswag_requests_total", status="200") == 2
        assert metric(client, "multiswag_batch_rows_sum") == 2


def test_a_small_request_passes_the_large_ones_that_wait():
    batches, sizes = [], [30, 40, 20, 1, 2]

    async def submit_all():
        batcher = Batcher(lambda items: batches.append(items) or items, 10)
        return await asyncio.gather(*(batcher.submit(size, size) for size in sizes))

    assert asyncio.run(submit_all()) == sizes
    assert batches == [[30], [1, 2], [40], [20]]


def test_wrong_tokens_are_counted(table):
    with served(table, token_digest=hashlib.sha256(b"right").digest()) as client:
        client.predict(ROWS, headers={"Authorization": "Bearer wrong"})
        client.headers["Authorization"] = "Bearer right"
        assert metric(client, "multiswag_requests_total", status="401") == 1


def test_a_form_of_images_is_read_in_order(pictures):
    files = [png(9, 14, seed) for seed in range(2)]
    expected = pictures.predict([Image.open(io.BytesIO(one)) for one in files]).mean[:, 0]
    with served(pictures) as client:
        answer = client.post("/predict", files=[("a", one) for one in files], data={"note": "x"})
        found = [row["p_x"] for row in answer.json()["predictions"]]
        assert found == pytest.approx(expected.tolist(), abs=1e-5)
        whole, kind = answer.request.body, answer.request.headers["Content-Type"]
        for body, stated in ((whole[:-60], kind), (b"x", kind), (whole, "multipart/form-data")):
            refused = client.post("/predict", data=body, headers={"Content-Type": stated})
            assert (refused.status_code, "the form" in refused.text) == (422, True), refused.text


def test_a_forms_other_fields_are_limited(pictures, monkeypatch):
    monkeypatch.setattr(inputs, "chunk_rows", lambda _: 20)
    with served(pictures) as client:
        for count, status in ((52, 200), (53, 413)):
            form = {"files": [("a", png(9, 9))], "data": [("note", "x")] * count}
            assert client.post("/predict", **form).status_code == status


def test_pixels_are_limited_for_a_request_and_after_resizing(pictures, monkeypatch):
    monkeypatch.setattr(inputs, "MOST_PIXELS", 1000)
    monkeypatch.setattr(inputs, "REQUEST_PIXELS", 2000)
    with served(pictures) as client:
        for files, status in [
            ([png(30, 30)] * 2, 200),
            ([png(30, 30)] * 3, 413),
            ([png(1, 30)], 413),
        ]:
            assert client.post("/predict", files=[("a", f) for f in files]).status_code == status


class Crash:
    """Unpickling this ends the process."""

    def __reduce__(self):
        return os._exit, (1,)


def readers():
    """The processes that read for this process's services, in the order in which they began."""
    return sorted(multiprocessing.active_children(), key=lambda one: int(one.name.split("-")[-1]))


def test_large_images_wait_for_their_own_process_and_small_ones_pass(pictures, monkeypatch):
    monkeypatch.setattr(admission, "LANES", ((250_000, 1), (float("inf"), 1)))
    Image.new("L", (300, 300)).save(large := io.BytesIO(), "PNG")
    with served(pictures, queue=8) as client, ExitStack() as stack:
        (decoder := psutil.Process(readers()[-1].pid)).suspend()
        stack.callback(decoder.resume)
        lines = [sent(stack, client, POST % large.tell() + large.getvalue()) for _ in range(3)]
        wait_until(lambda: metric(client, "multiswag_requests_total", status="503") == 1)
        assert client.post("/predict", data=png(9, 9)).ok
        assert metric(client, "multiswag_requests_total", status="200") == 1
        decoder.resume()
        assert sorted(line.recv(12)[-3:] for line in lines) == [b"200", b"200", b"503"]


def test_a_reading_process_that_ends_is_replaced_and_fails_only_its_cause(table):
    async def crash_and_read():
        processes = ReadingProcesses(reader_for(table.bundle), 1)
        body = json.dumps(ROWS).encode()
        work = processes.run(TableReader.read, Crash()), processes.run(TableReader.read, body)
        return await asyncio.gather(*work, return_exceptions=True)

    crashed, read = asyncio.run(crash_and_read())
    assert "crashed" in str(crashed) and len(read.encoded) == len(ROWS)


def test_a_small_request_is_answered_while_a_large_one_is_predicted(table, monkeypatch):
    release, predict, entered = threading.Event(), Predictor.predict_encoded, []

    def large_waits(predictor, rows):
        entered.append(len(rows))
        assert len(rows) < 100 or release.wait(60)
        return predict(predictor, rows)

    with served(table) as client, ExitStack() as stack:
        monkeypatch.setattr(Predictor, "predict_encoded", large_waits)
        stack.callback(release.set)
        body = json.dumps(ROWS[:1] * 600).encode()
        line = sent(stack, client, POST % len(body) + body)
        wait_until(lambda: entered)
        assert client.predict(ROWS[:1]).ok
        release.set()
        assert line.recv(12).endswith(b"200")
    assert entered == [512, 1, 88]


def test_health_fails_if_only_a_large_request_hangs(table, monkeypatch):
    monkeypatch.setattr(health, "HUNG_SECONDS", 0.2)
    monkeypatch.setattr(health, "FRESH_SECONDS", 600)
    monkeypatch.setattr(inputs, "chunk_rows", lambda _: 20)
    with served(table) as client, ExitStack() as stack:
        stack.callback(held(monkeypatch).set)
        body = json.dumps(ROWS[:1] * 20).encode()
        sent(stack, client, POST % len(body) + body)
        wait_until(lambda: client.get("/health").status_code == 503)


def test_encoded_inputs_that_wait_are_limited(table, monkeypatch):
    monkeypatch.setattr(app, "ENCODED_BYTES", 256 * 100)
    with served(table) as client:
        assert [client.predict(ROWS[:1] * count).status_code for count in (1, 8000)] == [200, 503]


def test_answers_that_nobody_reads_are_limited(table, monkeypatch):
    monkeypatch.setattr(server, "UNSENT_BYTES", 1000)
    monkeypatch.setattr(server, "SILENT_SECONDS", 600)
    monkeypatch.setattr(Answers, "_body", lambda *_: bytes(size))
    size, body = 20_000_000, json.dumps(ROWS).encode()
    with served(table) as client, ExitStack() as stack:
        lines = []
        for _ in range(2):
            lines.append(sent(stack, client, POST % len(body) + body).makefile("rb"))
            assert lines[-1].read(1000)
        client.get("/health")
        assert [len(line.read(size - 1000)) == size - 1000 for line in lines] == [False, True]


def test_health_fails_while_the_model_does_but_not_for_one_requests_fault(table, monkeypatch):
    predict, faults = Predictor.predict_encoded, []

    def faulty(*arguments):
        if faults:
            raise faults.pop()
        return predict(*arguments)

    monkeypatch.setattr(Predictor, "predict_encoded", faulty)
    monkeypatch.setattr(health, "WAIT_SECONDS", 60)
    with served(table) as client:
        for count, status in ((1, 200), (2, 503)):
            faults += [RuntimeError("a private detail")] * count
            assert Client(client.port).predict(ROWS).status_code == 500
            answer = client.get("/health")
            assert (answer.status_code, "private" in answer.text) == (status, False)
        assert client.get("/health").ok
        assert metric(client, "multiswag_batch_rows_count") == 0


def test_health_answers_while_the_model_hangs_and_then_fails(table, monkeypatch):
    monkeypatch.setattr(health, "FRESH_SECONDS", 0)
    monkeypatch.setattr(health, "HUNG_SECONDS", 0.2)
    monkeypatch.setattr(inputs, "chunk_rows", lambda _: 1)
    with served(table) as client:
        release = held(monkeypatch)
        wait_until(lambda: "has not answered" in client.get("/health").text)
        release.set()
        wait_until(lambda: client.get("/health").ok)


def test_answers_errors_and_metrics_name_the_model_by_its_content(table, tmp_path):
    same, other = (
        Predictor.load(
            write_predictor(tmp_path / str(n), "tabular", EVERY_COLUMN, CLASSES, (n,))
        ).bundle
        for n in (2, 3)
    )
    with served(table) as client:
        name = client.predict(ROWS).json()["model"]
        assert name == model_name(same) != model_name(other)
        assert client.predict([]).headers["Multiswag-Model"] == name
        assert metric(client, "multiswag_model_info", model=name, method="multiswag", run="") == 1
