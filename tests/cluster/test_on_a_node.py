"""What `rayjob.yaml` and `launcher.yaml` run on a node, on a local Ray."""

import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml

from cluster.local import LocalCluster
from tests.cluster.slurm import until

pytestmark = pytest.mark.slow

CLUSTER = Path(__file__).parents[2] / "cluster"


@pytest.fixture
def environment(tmp_path):
    with LocalCluster(tmp_path / "home") as cluster:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        yield os.environ | cluster.environment | {"PATH": path, "RAY_ADDRESS": cluster.address}


def output_of(environment, *command):
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    return done.stdout + done.stderr


def test_a_bad_setting_stops_the_rayjob_since_kuberay_would_retry_a_failure(environment, tmp_path):
    config, job, _ = yaml.safe_load_all((CLUSTER / "rayjob.yaml").read_text())
    for name, text in config["data"].items():
        (tmp_path / name).write_text(text.replace("[swag]", "[swag]\nrnak = 3"))
    entrypoint = job["spec"]["entrypoint"].replace("/etc/multiswag", str(tmp_path))
    submit = ["ray", "job", "submit", "--submission-id", job["spec"]["jobId"]]
    as_in_a_pod = ["env", "-u", "RAY_API_SERVER_ADDRESS"]
    log = output_of(environment, *submit, "--", *as_in_a_pod, *entrypoint.split())
    assert "swag.rnak" in log and "Job 'multiswag' was stopped" in log


class Metadata(BaseHTTPRequestHandler):
    """EC2's metadata service, which has a notice from the second time that it is asked."""

    def do_PUT(self):
        asked = self.headers["X-aws-ec2-metadata-token-ttl-seconds"]
        self.answer(200 if asked and self.path == "/latest/api/token" else 400, b"ticket")

    def do_GET(self):
        if self.headers["X-aws-ec2-metadata-token"] != "ticket":
            return self.answer(401)
        self.server.asked.append(self.path)
        return self.answer(200 if len(self.server.asked) > 1 else 404)

    def answer(self, status, body=b""):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)


@pytest.mark.skipif(not shutil.which("wget"), reason="needs wget")
def test_a_spot_notice_drains_the_node(environment):
    with HTTPServer(("127.0.0.1", 0), Metadata) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = {"AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        watcher = ["sh", CLUSTER / "watch_spot.sh"]
        subprocess.run(watcher, env=environment | address, check=True, timeout=300)
        server.shutdown()
    assert server.asked == ["/latest/meta-data/spot/instance-action"] * 2
    code = "import sys, ray; print(ray._raylet.GcsClient(address=sys.argv[1]).get_all_node_info())"

    def nodes():
        return output_of(environment, "python", "-c", code, environment["RAY_ADDRESS"])

    until(lambda: "the spot instance will end" in nodes(), nodes, 200)
