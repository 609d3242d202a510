"""A real service on loopback, in a thread of the test's process."""

import json
import threading
import time
from contextlib import contextmanager

import requests
from prometheus_client.parser import text_string_to_metric_families

from members import Predictor
from orchestrator.serving.app import create_app
from orchestrator.serving.options import Options
from orchestrator.serving.server import bound, server_of


class Client(requests.Session):
    def __init__(self, port):
        super().__init__()
        self.port, self.trust_env = port, False

    def request(self, method, path, **options):
        return super().request(method, f"http://127.0.0.1:{self.port}{path}", timeout=60, **options)

    def predict(self, rows, key="rows", **options):
        return self.post("/predict", data=json.dumps({key: rows}), **options)


def served(predictor, **options):
    return running(create_app(predictor, Options(**options)))


@contextmanager
def running(app):
    server = server_of(app, log_config=None)
    with bound("127.0.0.1", 0) as door, Client(door.getsockname()[1]) as client:
        thread = threading.Thread(target=server.run, args=([door],))
        thread.start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join()


def records(table):
    return json.loads(table.to_json(orient="records", double_precision=15))


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(one.value for one in samples if (one.name, one.labels) == (name, labels))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def held(monkeypatch):
    """Make every prediction wait for the event that is returned."""
    release, predict = threading.Event(), Predictor.predict_encoded
    monkeypatch.setattr(Predictor, "predict_encoded", lambda *a: release.wait(60) and predict(*a))
    return release
