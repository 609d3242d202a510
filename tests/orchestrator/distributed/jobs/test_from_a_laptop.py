"""Whole commands against a head that cannot see the laptop's disk. Its jobs run in this process."""

import json
import os
import shutil
import threading
from contextlib import chdir
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import Mock

import pandas as pd
import pytest
import tomli_w
import torch

from members.ambient import variables
from members.errors import InputError, MultiswagError
from orchestrator import Experiment, job, pipeline, run
from orchestrator.deploy import predicting
from orchestrator.distributed.jobs import delivery, errands, fetching, following, orders, stored
from orchestrator.locations import from_home
from orchestrator.store.head import JobRecord
from orchestrator.store.locks import holding
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import birds, contents, write_images
from tests.orchestrator.hub_models import questions, write_text_model
from tests.orchestrator.studies.test_study import QUICK

TABLE = QUICK.override({"data": {"source": "birds.csv", "target": "kind"}, "train.lr": 0.01})
SENDING = ("submit", "run", "e.toml", "--out", "back")


@pytest.fixture
def cluster(head, command, tmp_path, monkeypatch):
    """The working directory is the laptop. The head has HOME, and `head.disk` for other paths."""
    laptop, head.home, head.disk = (tmp_path / name for name in ("laptop", "home", "disk"))
    head.log_folder, waiting = tmp_path / "logs", []
    for folder in (laptop, head.home, head.disk, head.log_folder):
        folder.mkdir()
    monkeypatch.chdir(laptop)
    monkeypatch.setenv("HOME", str(head.home))
    monkeypatch.setenv("RAY_ADDRESS", "head")
    birds(120).to_csv("birds.csv", index=False)
    save(TABLE)

    def errand(name, spec):
        try:
            resolve_name(spec["function"])(**spec["arguments"])
        except MultiswagError as error:
            head.logs[name] += f"error: {error}\n"
            head.jobs[name] |= ended(1 + isinstance(error, InputError))

    def on_start(name, spec):
        if "name" in spec["arguments"]:
            threading.Thread(target=errand, args=(name, spec), name=name, daemon=True).start()
        else:
            waiting.append((name, spec, head.sent[-1]["runtime_env"]))

    def answer(value):
        head.logs[threading.current_thread().name] += f"{errands._ANSWER}{json.dumps(value)}\n"

    def follow(follower, real=following.Follower.follow):
        name, spec, environment = waiting.pop()
        (tmp_path / "order.json").write_text(json.dumps(spec))
        for uri in environment.get("py_modules", ()):
            (package := tmp_path / "package.zip").write_bytes(head.packages[uri[6:]])
            shutil.unpack_archive(package, tmp_path / name)
            monkeypatch.syspath_prepend(tmp_path / name)
        hidden = laptop.rename(tmp_path / "hidden")
        try:
            with chdir(head.home), variables(environment["env_vars"]):
                job.main(tmp_path / "order.json")
            head.jobs[name] |= ended(0)
        except SystemExit as exit:
            head.jobs[name] |= ended(exit.code)
        finally:
            hidden.rename(laptop)
        return real(follower)

    store = Mock()
    store.internal_kv_get = lambda key, *_: head.packages.get(key[6:].decode())
    store.internal_kv_put = lambda key, value, *_: head.packages.update({key[6:].decode(): value})
    ray = Mock()
    ray.init().address_info = {"session_dir": tmp_path, "node_id": "head"}
    head.on_start = on_start
    for module in (delivery, fetching, stored):
        monkeypatch.setattr(module, "answer", answer)
    monkeypatch.setattr(delivery, "GcsClient", lambda address: store)
    monkeypatch.setattr(delivery, "PART_BYTES", 500)
    monkeypatch.setattr(delivery, "from_home", lambda path: from_home(f"{head.disk}{path}"))
    monkeypatch.setattr(fetching, "ray", ray)
    monkeypatch.setattr(fetching, "signal", Mock())
    monkeypatch.setattr(errands, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(following.Follower, "follow", follow)
    monkeypatch.setattr(orders, "_on_ray", lambda experiment: experiment)
    monkeypatch.setattr(pipeline, "report_files", lambda folder: {})
    return head


def ended(status):
    return {"status": "FAILED" if status else "SUCCEEDED", "driver_exit_code": status}


def save(experiment):
    Path("e.toml").write_text(tomli_w.dumps(experiment.model_dump(exclude_unset=True)))


def succeeds(command, *arguments):
    code, out, err = command(*arguments)
    assert code == 0, err
    assert (out + err).count("Wrote ") <= 1
    return out + err


@pytest.mark.slow
def test_a_local_table_is_sent_once_and_gives_what_this_machine_gives(
    cluster, command, monkeypatch
):
    assert succeeds(command, *SENDING).count("Sending ") == 1
    run("e.toml", "here")
    assert RunFolder("back").experiment == RunFolder("here").experiment
    assert contents(Path("back"), "*.safetensors") == contents(Path("here"), "*.safetensors") != {}

    said = succeeds(command, "submit", "export", "back", "--out", "model")
    assert ("Sending " in said, said.count("Next: ")) == (False, 1)
    succeeds(command, "export", "back", "--out", "local-model")
    assert contents(Path("model")) == contents(Path("local-model")) != {}

    def unsharded(*arguments, real=predicting.predict, **options):
        assert arguments[-1] == "auto"
        return real(*arguments[:-1], **options)

    succeeds(command, "predict", "model", "birds.csv", "--out", "here.csv", "--keep", "kind")
    monkeypatch.setattr(predicting, "predict", unsharded)
    shutil.copy("birds.csv", "new $HOME.csv")
    arguments = ("model", "new $HOME.csv", "--out", "p.csv", "--keep", "kind")
    assert succeeds(command, "submit", "predict", *arguments).count("Sending ") == 1
    assert Path("p.csv").read_bytes() == Path("here.csv").read_bytes()

    Path("many").mkdir()
    for name in ("a.csv", "b.csv"):
        shutil.copy("birds.csv", Path("many", name))
    for is_repeated in (False, True):
        said = succeeds(command, "submit", "predict", "model", "many", "--out", "parts")
        assert ("Sending " in said, len(pd.read_parquet("parts"))) == (not is_repeated, 240)
        shutil.rmtree("parts")


def test_an_export_on_the_cluster_asks_for_the_data_only_if_it_needs_it(cluster, command):
    succeeds(command, *SENDING)
    Path("birds.csv").rename("moved.csv")
    succeeds(command, "submit", "export", "back", "--out", "model")
    succeeds(command, "export", "back", "--out", "local-model")
    assert contents(Path("model")) == contents(Path("local-model")) != {}
    more = "submit", "export", "back", "--out", "more", "--set", "evaluate.samples=3"
    code, _, err = command(*more)
    assert (code, "samples = 2, not 3" in err, "nor on the head" in err) == (2, True, True), err
    succeeds(command, *more, "--set", "data.source=moved.csv")
    assert len(json.loads(Path("more/predictor.json").read_text())["shares"][0]) == 3


def test_a_continuation_sends_the_network_that_its_first_run_names(cluster, command):
    Path("net.py").write_text("import torch\ndef build(): return torch.nn.Linear(8, 3)")
    save(TABLE.override({"model.name": "net.py:build"}))
    run("e.toml", "first")
    Path("e.toml").write_text('data.source = "birds.csv"\nresources.engine = "local"')
    succeeds(command, *SENDING, "--set", "model.start_from=first")
    assert RunFolder("back").experiment.model.name == RunFolder("first").experiment.model.name


def test_an_edit_is_sent_and_refused_and_the_advised_command_clears_the_way(cluster, command):
    succeeds(command, *SENDING)
    shutil.rmtree("back")
    before = Path("birds.csv").stat()
    header, *rows = Path("birds.csv").read_text().splitlines(keepends=True)
    Path("birds.csv").write_text("".join([header, *reversed(rows)]))
    os.utime("birds.csv", ns=(before.st_atime_ns, before.st_mtime_ns))
    code, _, err = command(*SENDING)
    assert (code, "Sending " in err, "was not the same as this" in err) == (2, True, True)
    cluster.jobs.clear()  # The head restarts.
    advised = err.partition("the cluster's: multiswag ")[2].split()
    assert advised[2] in succeeds(command, "submit", "list", "--stored")
    succeeds(command, "submit", "fetch", cluster.sent[1]["submission_id"])
    succeeds(command, "submit", "fetch", advised[2], "--out", "other")
    assert contents(Path("back")) == contents(Path("other")) != {}
    with holding(cluster.home / "multiswag-runs" / advised[2]):
        assert "is at work" in command(*advised)[2]
    succeeds(command, *advised)
    assert [path for path in cluster.home.rglob("*") if path.is_file()] == []
    assert "no job or stored run" in command(*advised)[2]


@pytest.mark.slow
def test_a_run_that_was_trained_here_is_evaluated_there(cluster, command):
    succeeds(command, "train", "e.toml", "--out", "here")
    said = succeeds(command, "submit", "evaluate", "here", "--set", "evaluate.samples=3")
    assert said.count("Sending ") == 2
    assert RunFolder("here").read_results()[1].evaluate.samples == 3
    # It is now a copy, and the cluster works on its own.
    shutil.rmtree("here")
    assert "Sending " not in succeeds(command, "submit", "evaluate", "here")
    assert RunFolder("here").read_results()[1].evaluate.samples == 3


def test_too_much_is_refused_before_the_job_unless_the_head_has_it(cluster, command, monkeypatch):
    monkeypatch.setattr(delivery, "MOST_BYTES", 2000)
    there = Path(f"{cluster.disk}{Path.cwd()}/birds.csv")
    there.parent.mkdir(parents=True)
    there.write_text("an older table")
    code, _, err = command(*SENDING)
    assert (code, [one["metadata"] for one in cluster.sent]) == (2, [{}])
    assert "birds.csv is too large, since a job is sent 2.0 kB" in err and "give its URI" in err
    shutil.copy("birds.csv", there)
    assert "the head's own is used" in succeeds(command, *SENDING, "--detach")


def test_a_path_on_the_cluster_alone_is_used_and_one_on_neither_is_named(
    cluster, command, monkeypatch
):
    shutil.move("birds.csv", cluster.home)
    code, _, err = command(*SENDING)
    assert (code, "data.source: the cluster cannot see" in err, "neither on" in err) == (2, 1, 1)
    monkeypatch.setattr(orders, "with_own_home", lambda experiment: experiment)
    sending = (*SENDING, "--set", "data.source=~/birds.csv")
    assert "neither on" in command(*sending, "--set", "model.checkpoints=['a.pt']")[2]
    assert "Sending " not in succeeds(command, *sending)
    assert RunFolder("back").experiment.data.source == f"{cluster.home}/birds.csv"


def test_a_run_on_the_cluster_alone_is_listed_while_live_and_fetched_by_its_name(
    cluster, command, monkeypatch
):
    (folder := from_home(storage := "~/multiswag-runs/older")).mkdir(parents=True)
    (folder / "run.json").write_text('{"id": "1"}')
    JobRecord(job="older-1", kind="evaluate", storage=storage, out=storage, started=1).save()
    succeeds(command, "submit", "fetch", "older")
    assert Path("runs/older/run.json").exists()
    monkeypatch.setattr(stored, "files_in", lambda folder: ["run.json", "a replaced checkpoint"])
    assert "11 bytes" in succeeds(command, "submit", "list", "--stored")


def test_a_tilde_means_this_machines_home_if_the_file_is_there(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.csv").touch()
    given = Experiment(study={"grid": {"data.source": ["~/a.csv", "~/b.csv"]}})
    assert orders.with_own_home(given).study.grid["data.source"] == [f"{tmp_path}/a.csv", "~/b.csv"]


OWN_DATA = """import os, torch
def load(root):
    if "MODULE" in os.environ:
        __import__(os.environ["MODULE"])
    os.environ["REGION"]
    return torch.utils.data.TensorDataset(*torch.load(root / ".rows.pt"))
"""


@pytest.mark.slow
def test_a_functions_root_goes_to_every_node_and_what_it_lacks_is_named(cluster, command):
    Path("data.py").write_text(OWN_DATA)
    Path("rows").mkdir()
    Path("rows/.gitignore").write_text("*")
    save(QUICK.override({"data": {"source": "data.py:load", "root": "rows"}}))
    machine = f"The machine {os.uname().nodename} lacks"
    assert f"{machine} that variable: pass --env REGION" in command(*SENDING)[2]
    sending = (*SENDING, "--env", "REGION=here")
    assert f"{machine} the module absent: " in command(*sending, "--env", "MODULE=absent")[2]
    assert f"{machine} that file" in command(*sending)[2]
    torch.save((torch.eye(4).repeat(20, 1), torch.arange(80) % 4), "rows/.rows.pt")
    succeeds(command, *sending)
    assert len(cluster.sent[-2]["runtime_env"]["py_modules"]) == 1


@pytest.mark.slow
def test_a_root_that_the_head_has_goes_to_workers_and_may_hold_the_storage(cluster, command):
    Path("data.py").write_text(OWN_DATA)
    (root := cluster.home / "project").mkdir()
    torch.save((torch.eye(4).repeat(20, 1), torch.arange(80) % 4), root / ".rows.pt")
    shutil.copytree(root, f"{cluster.disk}{root}")
    save(QUICK.override({"data": {"source": "data.py:load", "root": str(root)}}))
    succeeds(command, *SENDING, "--env", "REGION=here", "--storage", "~/project/run")
    assert len(cluster.sent[1]["runtime_env"]["py_modules"]) == 1
    assert (root / "run/run.json").exists()


@pytest.mark.slow
def test_a_studys_grid_checkpoints_and_folders_are_sent(cluster, command):
    for name in ("a", "b"):
        write_images(Path(name), {"cats": 20, "dogs": 20 + (name == "b")})
    experiment = QUICK.override({"data": {"source": "a"}, "model.name": "cnn"})
    plan, _ = pipeline.prepare(experiment)
    for member in range(2):
        torch.save(plan.new_network(member).state_dict(), f"{member}.pt")
    more = {"model.checkpoints": ["*.pt"], "ensemble.members": 2}
    save(experiment.override(more | {"study.grid": {"data.source": ["a", "b"]}}))
    assert succeeds(command, "submit", "study", "e.toml", "--out", "back").count("Sending ") == 4
    succeeds(command, "study", "e.toml", "--out", "here")
    assert Path("back/study.csv").read_bytes() == Path("here/study.csv").read_bytes()


@pytest.mark.slow
def test_a_model_folder_is_sent_and_keeps_its_name(cluster, command):
    questions().to_csv("questions.csv", index=False)
    name = write_text_model(Path("bert").absolute())
    save(
        QUICK.override(
            {"data": {"source": "questions.csv", "text": "question"}, "model.name": name}
        )
    )
    assert succeeds(command, *SENDING).count("Sending ") == 2
    assert RunFolder("back").experiment.model.name == name
    succeeds(command, "export", "back", "--out", "model")
    succeeds(command, "run", "e.toml", "--out", "back")


@pytest.mark.slow
def test_a_searchs_winner_reuses_the_clusters_own_copy(cluster, command):
    save(
        TABLE.override({"tune": {"lr": [0.01], "rank": [2], "scale": [0.5]}, "swag": {"epochs": 3}})
    )
    assert succeeds(command, "submit", "tune", "e.toml", "--out", "search").count("Next: ") == 1
    said = succeeds(
        command, "submit", "run", "search/best.toml", "--out", "best", "--set", "reuse=['search']"
    )
    assert ("Sending " in said, "member 0 reuses" in said) == (False, True)
