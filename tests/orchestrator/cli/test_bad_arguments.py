"""Odd paths, overrides, files and streams end in one line, or simply work."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from members.errors import InputError
from orchestrator import Experiment, run


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "demo", "--set", "data.source=~no-such-user/a.csv"], "~no-such-user/a.csv"),
        (["run", "demo", "--set", r'data.root="a\u0000b"'], "data.root: should hold no NUL"),
        (["run", "demo", "--set", "data.root=caf\udce9"], "data.root: 'caf\\udce9' is not UTF-8"),
        (["run", "demo", "--set", "data.source=loop"], "data.source: '"),
        (["run", "demo", "--set", f"model.name={'x' * 300}:f"], "name too long"),
        (["run", "demo", "--set", f"seed=0x{'f' * 5000}"], "seed: should be at most"),
        (["run", "demo", "--set", f"seed={'9' * 5000}"], "seed: should be a valid integer"),
        (["run", "demo", "--set", f"seed={'[' * 5000}"], "seed: should be a valid integer"),
        (["run", "x" * 300], "name too long"),
        (["run", "demo", "--out", "file/run"], "file is in use and is not a folder"),
        (["tune", "demo", "--out", "dangling"], "dangling is in use and is not a folder"),
        (["repeat", "demo", "--seeds", "2", "--out", "file"], "file is in use"),
        (["compare", "a", "--out", "file"], "file is in use"),
        (["init", "--out", "file/e.toml"], "file is in use"),
        (["run", "demo", "--out", "caf\udce9"], "is not a UTF-8 path"),
        (["status", "loop"], "not a usable path"),
        (["submit", "list", "--address", "127.0.0.1:99999"], "--address takes"),
    ],
    ids=range(17),
)
def test_a_bad_argument_is_one_short_line(command, tmp_path, arguments, message):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "dangling").symlink_to("nothing")
    code, _, err = command(*arguments)
    assert (code, err.count("\n")) == (2, 1)
    assert message in err
    assert len(err) < 500


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("e.toml", "seed = " + "[" * 5000, "too deeply"),
        ("e.toml", "seed = " + "9" * 5000, "not valid TOML"),
        ("e.toml", r'data.source = "C:\Users\me\a.csv"', "backslashes goes in single quotes"),
        ("a.csv", "x,y\n1,2\n", "name it as data.source"),
    ],
    ids=range(4),
)
def test_a_file_that_is_no_experiment_says_why(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        Experiment.load(tmp_path / name)


@pytest.mark.parametrize("key", ["data.source", "data.target", "swag.branchout"])
@pytest.mark.parametrize("text", ["0", "1.10", "true", "2024-01-01", "1_000"])
def test_a_name_that_looks_like_another_value_stays_as_typed(key, text):
    assert Experiment().override([f"{key}={text}"]).flat()[key] == text


def test_one_override_needs_no_list():
    assert Experiment.load("demo", "swag.rank=3").swag.rank == 3


def test_a_file_name_may_start_with_a_tilde(tmp_path):
    experiment = Experiment(data={"source": "~draft.csv"}).anchored(tmp_path)
    assert experiment.data.source == str(tmp_path.resolve() / "~draft.csv")


@pytest.mark.parametrize(("experiment", "out"), [({"seed": 1}, "run"), ("demo", None)])
def test_python_callers_are_told_of_an_argument_that_is_no_path(experiment, out):
    with pytest.raises(InputError, match="expected a path or a URI"):
        run(experiment, out)


def test_evaluating_a_search_says_what_to_do(command, searched):
    code, _, err = command("evaluate", searched)
    assert (code, "holds a search, not a run: run its best.toml" in err) == (2, True)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("status.json", {"updated": "x"}),
        ("trials/swag-0.01.json", {"lr": "x"}),
        ("trials/swag-0.01.json", {"rungs": "x"}),
    ],
)
def test_json_with_an_entry_of_the_wrong_type_is_named(command, searched, name, damage):
    path = searched / name
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    code, out, _ = command("status", searched)
    assert code == 2
    assert f"{path} is damaged" in out


def test_output_that_nobody_reads_is_no_error_message():
    command = [Path(sys.executable).with_name("multiswag"), "--version"]
    buffered = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
    reading, writing = os.pipe()
    os.close(reading)
    piped = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, env=buffered)
    os.close(writing)
    closed = subprocess.run(["sh", "-c", '"$@" >&-', "sh", *command], stderr=subprocess.PIPE)
    assert (piped.returncode, piped.stderr) == (1, b"")
    assert (closed.returncode, closed.stderr) == (0, b"")
