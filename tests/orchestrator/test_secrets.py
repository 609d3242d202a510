"""Passwords and signatures in URLs work, and are neither stored nor shown."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tomli_w
import torch

from members.errors import InputError
from orchestrator import Experiment, pipeline
from orchestrator.cli.options import default_out
from orchestrator.report import page, write_report, write_search_report
from orchestrator.store.run_log import RunLog
from orchestrator.store.runs import RunFolder
from orchestrator.store.searches import SearchFolder
from tests.orchestrator.cases import LOCAL, TINY, contents, run_here, with_own_network

pytestmark = pytest.mark.usefixtures("no_ray")

URL = "https://ann:hunter2@127.0.0.1:1/run?se=1&sig=hunter2"
QUICK = """
train = {epochs = 1, weight_decay = 0.0}
swag = {epochs = 2, lr = 0.01, scale = 0.5, rank = 2}
model.name = "mlp"
ensemble = {members = 1, methods = ["multiswag"]}
resources = {engine = "local", gpus_per_member = 0}
evaluate = {samples = 2, calibration_rows = 0, branchouts = [], surface_points = 0}
"""


def table(start, end):
    return "a,b,y\n" + "".join(
        f"{i % 17 / 7},{i % 13 / 3},{i % 17 / 3 + i % 5}\n" for i in range(start, end)
    )


def leaks(folder):
    return [name for name, content in contents(folder).items() if b"hunter2" in content]


@pytest.fixture
def web():
    """Serves `files` to a GET with the password and the current `signature`, spelt exactly."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name, _, query = self.path[1:].partition("?")
            login = f"Basic {base64.b64encode(b'ann:hunter2').decode()}"
            allowed = (query, self.headers["Authorization"]) == (server.signature, login)
            body = server.files[name] if allowed else b""
            self.send_response(200 if allowed else 403)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.signature = {}, "se=1%3A2&sig=a%2Fb/c.hunter2%3D"
        host = f"127.0.0.1:{server.server_port}"
        server.url = lambda name: f"http://ann:hunter2@{host}/{name}?{server.signature}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_signed_tables_train_resume_and_export_and_leave_no_secret(web, command, tmp_path):
    web.files = {"t.csv": table(0, 100).encode(), "more.csv": table(100, 130).encode()}
    web.files["first.toml"], screens = QUICK.encode(), []

    def call(*arguments):
        code, out, err = command(*arguments)
        screens.append(out + err)
        return code, out + err

    def urls():
        pairs = {"data.source": "t.csv", "evaluate.second_test": "more.csv"}
        return [f"--set={key}={web.url(name)}" for key, name in pairs.items()]

    assert call("run", web.url("first.toml"), *urls())[0] == 0, screens
    expired, web.signature = urls(), "sig=hunter2-fresh"
    code, said = call("run", web.url("first.toml"), *expired)
    assert (code, "has expired" in said) == (2, True)
    code, said = call("run", web.url("first.toml"), *urls())
    assert (code, "Every member has its phases" in said) == (0, True)
    other_draws = ["export", "runs/first", "--out", "model", "--set=evaluate.samples=1"]
    for words in (["evaluate", "runs/first"], other_draws):
        code, said = call(*words)
        assert (code, "Give it again with --set data.source=..." in said) == (2, True)
    assert "--set evaluate.second_test=..." in call("evaluate", "runs/first", urls()[0])[1]
    assert call("export", "runs/first", "--out", "model", urls()[0])[0] == 0, screens
    assert " on t.csv" in call("status", "runs/first")[1]
    assert (leaks(tmp_path), "hunter2" in "".join(screens)) == ([], False)


def test_a_trained_run_does_not_need_its_checkpoints_signature(web, tmp_path):
    experiment = TINY.override({"ensemble.members": 1, "ensemble.methods": ["deep_ensemble"]})
    experiment = experiment.override({"evaluate.shifts": []})
    torch.save(pipeline.prepare(experiment)[0].new_network().state_dict(), tmp_path / "w.pt")
    web.files["w.pt"] = (tmp_path / "w.pt").read_bytes()
    run_here(experiment.override({"model.checkpoints": [web.url("w.pt")]}), tmp_path / "run")
    run_here(stored := RunFolder(tmp_path / "run").experiment, tmp_path / "run")
    with pytest.raises(InputError, match=r"--set model\.checkpoints="):
        run_here(stored, tmp_path / "other")
    assert leaks(tmp_path) == []


def test_a_training_function_gets_its_token_and_never_the_stand_in(tmp_path):
    (tmp_path / "own.py").write_text(
        "from members import Posterior\n"
        "def train(member):\n"
        "    assert member.params == {'token': 'hunter' + '2'}\n"
        "    return Posterior.from_model(member.model)\n"
    )
    changes = {"train": {"function": f"{tmp_path}/own.py:train", "params": {"token": "hunter2"}}}
    changes |= {"swag": {}, "ensemble.members": 1, "evaluate.shifts": []}
    experiment = with_own_network(tmp_path).override(changes)
    run_here(experiment, tmp_path / "run")
    run_here(experiment.override({"train.params.token": "a new one"}), tmp_path / "run")
    with pytest.raises(InputError, match=r"--set train\.params\.token="):
        run_here(Experiment.load(tmp_path / "run/experiment.toml"), tmp_path / "other")
    assert leaks(tmp_path / "run") == []


def plant_secrets(folder):
    """Leave what format 7 did in a run or a search that was given `URL` to reuse."""
    record = json.loads(folder._record.read_text())
    record["experiment"]["reuse"] = record["evaluated"]["reuse"] = [URL]
    record["evaluated"]["train"]["params"] = {"token": "hunter2"}
    folder._record.write_text(json.dumps(record | {"format": 7}))
    for path in folder.path.glob("*.toml"):
        path.write_text(tomli_w.dumps(record["experiment"]))
    folder.log.write_text(f"Nothing to reuse in {URL}\n")
    folder.status.write_text(json.dumps({"error": f"{URL} failed"}))
    settings = page._templates().from_string("<td>{{ url }}</td><td>{{ params }}</td>")
    folder.report.write_text(settings.render(url=URL, params={"token": "hunter2"}))
    assert len(leaks(folder.path)) >= 5


def test_an_earlier_run_loses_its_secrets_when_it_is_reported_or_worked_in(finished):
    plant_secrets(RunFolder(finished))
    assert "hunter2" not in repr(RunFolder(finished).experiment)
    write_report(RunFolder(finished))
    assert leaks(finished) == []
    plant_secrets(RunFolder(finished))
    with pipeline.opened(TINY.override(LOCAL), finished):
        assert leaks(finished) == []


def test_an_earlier_search_loses_them_too(searched):
    plant_secrets(SearchFolder(searched))
    write_search_report(SearchFolder(searched))
    assert leaks(searched) == []


def test_a_traceback_is_logged_without_them(finished):
    log = RunLog(RunFolder(finished))
    log.open()
    log.log(f"Traceback:\nClientResponseError: 403, url='{URL}'")
    log.end("failed", URL)
    assert leaks(finished) == []


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "demo", "--out", "nosuch://ann:hunter2@host/run"],
        ["run", "demo", "--address", "ann:hunter2@127.0.0.1:1"],
        ["run", "demo", f"--set=reuse={URL}{'0' * 300}hunter2"],
        ["run", "demo", "--set", URL.partition("?")[0]],
        ["tune", "demo", '--set=tune.space={"train.params.token" = ["hunter2", "b"]}'],
        ["predict", URL, "t.csv", "--out", "p.csv"],
        ["submit", "list", "--address", "ann:hunter2@127.0.0.1:1"],
    ],
)
def test_a_refusal_repeats_no_secret(command, arguments):
    code, out, err = command(*arguments)
    assert (bool(code), err[:6], "hunter2" in out + err) == (True, "error:", False), err


def test_a_signature_does_not_name_the_default_folder():
    assert default_out("https://host/first.toml?sig=a/hunter2.b") == "runs/first"
