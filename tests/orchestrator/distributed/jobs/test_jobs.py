"""What a sender is told when the other end is not the cluster it needs."""

import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import typer
from packaging.requirements import Requirement

from orchestrator import cli
from orchestrator.cli import jobs
from orchestrator.distributed.cluster import runtime


@pytest.fixture
def server():
    """A server on loopback that gives every request the answer in its `answer`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(served.answer.encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as served:
        threading.Thread(target=served.serve_forever, args=(0.01,)).start()
        with runtime.ray_variables({"RAY_AUTH_TOKEN": "0" * 64}):
            yield served
        served.shutdown()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["submit", "run"], "no Ray dashboard answers at"), (["run"], "no Ray cluster answers at")],
)
def test_an_unreachable_cluster_is_one_line_and_leaves_no_file(
    command, tmp_path, arguments, message
):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        code, _, err = command(*arguments, "demo", "--address", address)
    assert code
    assert (message in err, address in err, err.count("\n")) == (True, True, 1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ('{"ray_version": "2.40.0"}', "runs Ray 2.40.0, and multiswag needs Ray"),
        ("<html>Sign in</html>", "is not a Ray dashboard"),
        ("{}", "is not a Ray dashboard"),
    ],
)
def test_an_old_ray_or_another_server_is_named(command, server, monkeypatch, answer, message):
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", "http://127.0.0.1:1")  # --address wins.
    server.answer = answer
    code, _, err = command("submit", "run", "demo", "--address", f"127.0.0.1:{server.server_port}")
    assert (code, err.count("\n")) == (2, 1)
    assert message in err


def test_a_job_checks_the_extras_that_its_experiment_needs(head, command):
    more = ("--set", "model.name=hf:some/model", "--set", "tune.search=optuna", "--out", "s3://b/r")
    for arguments in (("run", "demo"), ("tune", "demo", *more)):
        assert command("submit", *arguments, "--detach")[0] == 0
    plain, more = ({Requirement(one).name for one in o["requirements"]} for o in head.orders)
    assert more - plain == {"accelerate", "peft", "transformers", "optuna", "s3fs"}


def test_a_search_sends_the_files_that_only_its_space_names(head, command, tmp_path):
    (tmp_path / "net.py").write_text("def build(): ...")
    (tmp_path / "e.toml").write_text('tune.space."model.name" = ["net.py:build", "hf:some/model"]')
    assert command("submit", "tune", "e.toml", "--detach")[0] == 0
    assert head.orders[0]["arguments"]["code"] == {
        f"{tmp_path}/net.py": {"net.py": "def build(): ..."}
    }
    assert "peft" in {Requirement(one).name for one in head.orders[0]["requirements"]}


def test_windows_may_submit_since_ray_runs_elsewhere(command, server, monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Windows")
    server.answer = '{"ray_version": "2.40.0"}'
    _, _, err = command("submit", "run", "demo", "--address", f"127.0.0.1:{server.server_port}")
    assert "runs Ray 2.40.0" in err


def test_a_token_that_is_not_plain_text_is_named_and_not_shown(command, server):
    server.answer = "{}"
    with runtime.ray_variables({"RAY_AUTH_TOKEN": "“secret”"}):
        code, _, err = command("submit", "list", "--address", f"127.0.0.1:{server.server_port}")
    assert (code, "not one line of plain text" in err, "secret" in err) == (2, True, False)


def test_paths_on_the_cluster_are_sent_as_written(head, command, tmp_path):
    (tmp_path / "link").symlink_to("/")
    (tmp_path / "e.toml").write_text('reuse = ["~/not-here", "b"]')
    command("submit", "run", "e.toml", "--set", f"data.source={tmp_path}/link/gone", "--detach")
    sent = head.orders[0]["arguments"]["arguments"]["experiment"]["settings"]
    assert sent["reuse"] == ["~/not-here", f"{tmp_path}/b"]
    assert sent["data"]["source"] == f"{tmp_path}/link/gone"


@pytest.mark.parametrize("kind", jobs.COMMANDS)
def test_a_submitted_command_has_the_options_of_the_ordinary_one(kind):
    root = typer.main.get_command(cli.app)
    ordinary, sent = (
        {(one.opts[0], one.help) for one in group.commands[kind].params if one.name != "address"}
        for group in (root, root.commands["submit"])
    )
    assert ordinary < sent
    assert {"--env", "--pip", "--detach"} <= {name for name, _ in sent - ordinary}


def test_a_job_names_what_its_cluster_lacks_without_importing_it(tmp_path):
    order = {"python": ">=4", "requirements": ["numpy>=2", "torch<2", "absent-package>=1"]}
    (tmp_path / "order.json").write_text(json.dumps(order))
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "orchestrator.job", tmp_path / "order.json"],
        capture_output=True,
        text=True,
    )
    *imports, error = done.stderr.splitlines()
    assert done.returncode == 2
    assert all(text in error for text in ("Python >=4 (it has 3.", "torch<2 (it has 2.", "none"))
    assert "numpy" not in error
    assert f"the head ({socket.gethostname()}) needs" in error and "--pip" in error
    assert not {line.rpartition("|")[2].strip() for line in imports} & {"torch", "pydantic"}


@pytest.mark.parametrize(("kind", "out"), [("run", "runs/demo"), ("tune", "runs/demo-tune")])
def test_each_command_sends_its_kind_of_job_to_its_own_folder(head, command, tmp_path, kind, out):
    assert command("submit", kind, "demo", "--detach")[0] == 0
    labels = head.sent[0]["metadata"]
    assert (labels["kind"], labels["out"]) == (kind, str(tmp_path / out))
