"""The service on Ray Serve, in a real cluster on loopback."""

import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import requests
import yaml

from benchmarks.serving import replicas_under
from cluster.local import LocalCluster
from members import Predictor
from members.errors import InputError
from members.likelihoods import Categorical
from orchestrator.serving import health
from orchestrator.serving.versions import WatchedFolder
from tests.cluster.test_files import CLUSTER
from tests.members.deploy.cases import EVERY_COLUMN, shops, write_predictor
from tests.orchestrator.coordinator.scenes import listening_under
from tests.orchestrator.serving.cases import Client, records
from tests.orchestrator.serving.test_versions import point, version

pytest.importorskip("ray.serve", reason="needs the ray-serve extra")
pytestmark = pytest.mark.slow

TOKEN, ROWS = "s3cret-token", records(shops(8))
MAIN = [sys.executable, "-c", "from orchestrator.cli import main; main()"]
DEPLOY = """
import json, sys
from orchestrator.distributed.cluster import joining

with joining.joined(sys.argv[1]):
    from ray import serve
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    config = ServeDeploySchema(**json.loads(sys.argv[2]))
    serve.start("HeadOnly", {"host": "127.0.0.1", "port": int(sys.argv[3])})
    _get_global_client().deploy_apps(config)
    sys.stdin.read()
    serve.shutdown()
"""


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """The cluster and its worker node, which alone has the token in its environment."""
    with LocalCluster(tmp_path_factory.mktemp("cluster"), jobs_api=False) as cluster:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MULTISWAG_TOKEN", "of-the-node")
            node = cluster.add_node(2)
        yield cluster, psutil.Process(node.pid)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return write_predictor(folder, "mlp", EVERY_COLUMN, Categorical(["x", "y", "z"]))


def until(condition):
    deadline = time.monotonic() + 300
    while time.monotonic() < deadline:
        with suppress(requests.ConnectionError):
            if found := condition():
                return found
        time.sleep(0.3)
    pytest.fail("it did not happen in time")


@contextmanager
def started(command, cluster, token):
    """Run a command that takes a port last, and yield it with a client once it serves."""
    with socket.create_server(("127.0.0.1", 0)) as door:
        client = Client(door.getsockname()[1])
    client.headers["Authorization"] = f"Bearer {token}"
    variables = os.environ | cluster.environment | {"MULTISWAG_TOKEN": TOKEN}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    words = [*map(str, command), str(client.port)]
    with subprocess.Popen(words, env=variables, text=True, **pipes) as process:
        try:
            until(lambda: process.poll() is not None or client.get("/health").ok)
            assert process.poll() is None, process.stdout.read()
            yield process, client
        finally:
            process.kill()


def assert_right(answer, model):
    expected = Predictor.load(model).predict(ROWS).mean[:, 0].tolist()
    assert [row["p_x"] for row in answer.json()["predictions"]] == pytest.approx(expected, abs=1e-5)


def test_replicas_answer_come_back_after_a_kill_and_finish_on_sigterm(nodes, model):
    cluster, node = nodes
    command = [*MAIN, "serve", model, "--address", cluster.address, "--max-body-mb", 5]
    variables = os.environ | cluster.environment
    many = subprocess.run([*map(str, command), "--replicas=3"], env=variables, capture_output=True)
    assert (many.returncode, b"the cluster has 2 free" in many.stderr) == (2, True), many.stderr
    with started([*command, "--replicas", 1, "--port"], cluster, TOKEN) as (process, client):
        assert process.stdout.readline().startswith("Serving")
        assert_right(client.predict(ROWS, params={"token": TOKEN}), model)
        assert "'size'" in client.predict([ROWS[0] | {"size": "big"}]).json()["detail"]
        assert client.post("/predict", data=b" " * 5_000_001).status_code == 413
        assert Client(client.port).predict(ROWS).status_code == 401
        assert "size" in client.get("/openapi.json").text
        assert listening_under(cluster.head.pid, node.pid) == {"127.0.0.1"}

        (victim,) = replicas_under(node)
        victim.kill()
        assert_right(until(lambda: client.predict(ROWS)), model)
        (replica,) = replicas_under(node)
        assert replica != victim

        def slowly():
            yield b'{"rows": '
            until(lambda: re.search(r'in_progress{replica="\w+"} 1', client.get("/metrics").text))
            process.send_signal(signal.SIGTERM)
            time.sleep(5)
            yield f"{json.dumps(ROWS)}}}".encode()

        assert_right(
            Client(client.port).post("/predict", data=slowly(), headers=client.headers), model
        )
        printed = process.communicate(timeout=200)[0]
    assert process.returncode == 0, printed
    until(lambda: not replicas_under(node))
    logs = [
        path.read_bytes()
        for path in Path(cluster.scratch.name).rglob("logs/**/*.*")
        if path.is_file()
    ]
    assert logs and not any(TOKEN.encode() in text for text in [*logs, printed.encode()])


def test_a_replica_publishes_its_metrics_to_ray_and_fails_with_its_model(model, monkeypatch):
    from orchestrator.distributed import serving

    published = {}

    def gauge(name, tag_keys):
        return SimpleNamespace(set=lambda value, tags: published.update({name: (value, tags)}))

    context = SimpleNamespace(replica_id=SimpleNamespace(unique_id="first"))
    monkeypatch.setattr(serving.metrics, "Gauge", gauge)
    monkeypatch.setattr(serving.serve, "get_replica_context", lambda: context)
    for name in ("_listen_on_own_address", "_own_cpus", "claim_device"):
        monkeypatch.setattr(serving, name, lambda *_: None)
    for name, value in (("FRESH_SECONDS", 0), ("IDLE_SHARE", 1e9), ("WAIT_SECONDS", 60)):
        monkeypatch.setattr(health, name, value)
    replica = serving.Replica(lambda _: WatchedFolder(model, Predictor.load), serving.Options)
    replica._app.service.measured.requests.labels(200).inc(3)
    asyncio.run(replica.check_health())
    assert published["multiswag_requests_total"] == (3, {"status": "200"})
    monkeypatch.setattr(Predictor, "predict_encoded", lambda *_: 1 / 0)
    with pytest.raises(Exception, match="cannot answer"):
        asyncio.run(replica.check_health())


def test_a_serve_config_needs_a_token_unless_it_is_open(monkeypatch):
    from orchestrator.distributed import serving

    monkeypatch.delenv("MULTISWAG_TOKEN", raising=False)
    monkeypatch.setattr(serving, "_deployment", lambda _: SimpleNamespace(bind=lambda _, one: one))
    with pytest.raises(InputError, match="has no token"):
        serving.build({"model": "model"})()
    assert serving.build({"model": "model", "open": True})().token_digest is None


def test_the_config_of_the_rayservice_serves_with_its_nodes_token(nodes, model):
    cluster, _ = nodes
    manifest, _ = yaml.safe_load_all((CLUSTER / "rayservice.yaml").read_text())
    config = yaml.safe_load(manifest["spec"]["serveConfigV2"].replace("/model", str(model)))
    del config["http_options"]  # A test listens on loopback alone.
    config["applications"][0]["deployments"][0]["num_replicas"] = 1
    command = [sys.executable, "-c", DEPLOY, cluster.address, json.dumps(config)]
    with started(command, cluster, "of-the-node") as (process, client):
        assert_right(client.predict(ROWS), model)
        assert Client(client.port).predict(ROWS).status_code == 401
        process.communicate(timeout=200)


def test_replicas_take_a_new_version_without_dropping_a_request(nodes, model, tmp_path):
    (cluster, node), link = nodes, tmp_path / "current"
    point(link, model)
    command = [*MAIN, "serve", link, "--address", cluster.address, "--port"]
    with started(command, cluster, TOKEN) as (process, client):
        replicas, name = replicas_under(node), client.predict(ROWS).json()["model"]
        point(link, version(tmp_path / "bad", Categorical(["x", "y"])))
        next(line for line in process.stdout if "does not give 'z'" in line)
        point(link, new := version(tmp_path / "new", Categorical(["x", "y", "z", "w"])))
        deadline = time.monotonic() + 120
        while (answer := client.predict(ROWS)).json()["model"] == name:
            assert time.monotonic() < deadline
        assert_right(answer, new)
        assert replicas_under(node) == replicas
        process.terminate()
        process.communicate(timeout=200)
