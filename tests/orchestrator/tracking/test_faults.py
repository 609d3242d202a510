"""Bad settings are refused at once. A tracker that fails later gives one note."""

import socket
import sys
import threading
import time

import pytest

from members.errors import InputError
from orchestrator import Experiment
from orchestrator.tracking import feed
from orchestrator.tracking.interface import Reading, TrackedRun, Tracker
from orchestrator.tracking.run import parameters
from tests.orchestrator.analysis.cases import ONE_NETWORK, on_table
from tests.orchestrator.cases import TINY, contents, run_here

RUN = TrackedRun("0" * 16, "run", {})


@pytest.fixture
def port():
    """A socket that refuses connections, or that never answers once it listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound
    for thread in feed_threads():
        thread.join(10)


def feed_threads():
    return [thread for thread in threading.enumerate() if thread.name == "tracking"]


def notes_of(out, tracker):
    return [line for line in (out / "run.log").read_text().splitlines() if f" {tracker} " in line]


def quick_run(root, **tracking):
    results = run_here(
        on_table(root).override(ONE_NETWORK | {"train.epochs": 2, "tracking": tracking}), root / "r"
    )
    assert results["value"].notna().any() and (root / "r/report.html").exists()
    return root / "r"


def test_a_closed_port_and_an_unwritable_folder_give_a_note_each(
    port, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv(
        "MLFLOW_TRACKING_URI", f"http://ann:hunter2@127.0.0.1:{port.getsockname()[1]}"
    )
    (tmp_path / "file").touch()
    out = quick_run(tmp_path, mlflow="env", tensorboard=tmp_path / "file/logs")
    (mlflow,), (tensorboard,) = notes_of(out, "MLflow"), notes_of(out, "TensorBoard")
    assert "MLflow failed" in mlflow and "127.0.0.1" in mlflow
    assert "TensorBoard failed" in tensorboard and "file/logs" in tensorboard
    assert [name for name, content in contents(out).items() if b"hunter2" in content] == []
    assert "hunter2" not in "".join(capsys.readouterr())


def test_a_server_that_never_answers_is_left_behind(port, tmp_path, monkeypatch):
    monkeypatch.setattr(feed, "LAST_CALL_SECONDS", 0.1)
    port.listen()
    out = quick_run(tmp_path, mlflow=f"http://127.0.0.1:{port.getsockname()[1]}")
    (note,) = notes_of(out, "MLflow")
    assert "does not answer" in note
    (stuck,) = feed_threads()
    assert stuck.daemon


class Slow(Tracker):
    NAME = "Slow"

    def __init__(self, seconds=0.0):
        self.awake, self.seconds, self.points = threading.Event(), seconds, []

    def open(self, run):
        self.awake.wait(10)

    def last_points(self, member):
        return []

    def write(self, member, points):
        time.sleep(self.seconds)
        self.points += points

    def close(self, ending):
        self.ending = ending


def test_a_long_silence_is_noted_once_during_the_run_and_nothing_is_lost(monkeypatch):
    monkeypatch.setattr(feed, "SILENT_SECONDS", 0.01)
    tracker, notes = Slow(), []
    one, points = feed.Feed(tracker, RUN, notes.append), [Reading("a", n, 1.0) for n in range(600)]
    for _ in range(5):
        time.sleep(0.02)
        one.curves(0, "swag", lambda: points)
    assert len(notes) == 1 and notes[0].startswith("Slow does not answer")
    tracker.awake.set()
    one.end("finished")
    one.wait()
    assert (tracker.points, tracker.ending, len(notes)) == (points, "finished", 1)


def test_a_tracker_that_answers_slowly_is_not_awaited_for_ever(monkeypatch):
    monkeypatch.setattr(feed, "CLOSING_SECONDS", 0.05)
    tracker, notes = Slow(0.02), []
    tracker.awake.set()
    one = feed.Feed(tracker, RUN, notes.append)
    for member in range(500):
        one.curves(member, "swag", lambda: [Reading("a", 0, 1.0)])
    one.end("finished")
    one.wait()
    for thread in feed_threads():
        thread.join(10)
    assert len(tracker.points) < 500 and len(notes) == 1 and "too slow" in notes[0]


@pytest.mark.parametrize(
    ("key", "module", "advice"),
    [
        ("tensorboard", "tensorboard", "pip install tensorboard"),
        ("mlflow", "mlflow", "pip install mlflow-skinny"),
        ("mlflow", "alembic", "pip install mlflow-skinny sqlalchemy alembic"),
    ],
)
def test_a_missing_package_is_refused_before_any_work(key, module, advice, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=f"tracking.{key}: {module} is not installed.*{advice}"):
        quick_run(tmp_path, **{key: tmp_path / "store.db"})
    assert [path.name for path in tmp_path.iterdir()] == ["birds.csv"]


def test_telemetry_is_off_before_mlflow_is_imported(tmp_path, monkeypatch):
    from orchestrator.tracking import run

    seen = []

    def importing(name):
        seen.append((name, run.os.environ.get("MLFLOW_DISABLE_TELEMETRY")))
        raise ImportError("a part is missing")

    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    monkeypatch.setattr(run, "import_module", importing)
    with pytest.raises(InputError, match=r"cannot be imported \(a part is missing\)"):
        quick_run(tmp_path, mlflow=tmp_path / "store.db")
    assert seen == [("mlflow", "true")]


def test_env_needs_its_variable(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    with pytest.raises(InputError, match="set MLFLOW_TRACKING_URI"):
        quick_run(tmp_path, mlflow="env")


@pytest.mark.parametrize(
    ("key", "value", "advice"),
    [
        ("mlflow", "https://ann:hunter2@localhost", "MLFLOW_TRACKING_PASSWORD"),
        ("mlflow", "https://ann:a/hunter2@localhost", "MLFLOW_TRACKING_PASSWORD"),
        ("mlflow", "https://localhost/?token=hunter2", "MLFLOW_TRACKING_TOKEN"),
        ("mlflow", "postgresql://ann:hunter2@localhost/runs", "MLFLOW_TRACKING_URI"),
        ("mlflow", "mlruns", "a local SQLite file"),
        ("mlflow", "localhost:5000", "http://localhost:5000"),
        ("mlflow", "sqlite://runs.db", "a local SQLite file"),
        ("mlflow", "sqlite:///", "a local SQLite file"),
        ("tensorboard", "s3://ann:hunter2@bucket/logs", "not a URI"),
    ],
)
def test_a_bad_address_is_refused_without_being_repeated(key, value, advice):
    with pytest.raises(InputError, match=f"^tracking.{key}: .*{advice}") as refusal:
        Experiment(tracking={key: value})
    assert "hunter2" not in str(refusal.value)


def test_credentials_in_other_settings_are_not_sent():
    experiment = TINY.override({"data.source": "https://ann:hunter2@localhost/a.csv?key=hunter2"})
    sent = parameters(experiment.override({"train.params": {"hf_token": "hunter2", "rate": 3}}))
    assert sent["data.source"] == "https://***@localhost/a.csv?***"
    assert sent["train.params"] == "{'hf_token': '***', 'rate': 3}"


@pytest.mark.parametrize("store", ["runs/a.db", "sqlite:///runs/a.db"])
def test_paths_are_relative_to_the_experiment_file(store, tmp_path):
    (file := tmp_path / "e.toml").write_text(
        f'[tracking]\ntensorboard = "logs"\nmlflow = "{store}"'
    )
    tracking = Experiment.load(file).tracking
    assert tracking.tensorboard == str(tmp_path / "logs")
    assert tracking.mlflow == f"sqlite:///{tmp_path}/runs/a.db"
    assert Experiment.load(file, ["tracking.mlflow="]).tracking.mlflow is None
