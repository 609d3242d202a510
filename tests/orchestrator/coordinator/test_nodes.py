"""A real `ray start` head with its Jobs API, and worker nodes that come and go."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
import ray
import tomli_w
import torch

from cluster.local import LocalCluster
from members import MultiswagError
from members.errors import InputError
from orchestrator import pipeline, run
from orchestrator.distributed.cluster import joining, runtime
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import (
    SEARCH,
    TINY,
    birds,
    contents,
    run_here,
    tune_here,
    with_own_network,
    write_network,
)
from tests.orchestrator.coordinator.scenes import (
    EVERY_STEP,
    inside,
    listening_under,
    on_each_update,
    pool_of,
    unshared,
    warm,
)
from tests.orchestrator.studies.test_study import QUICK

# A driver that is killed with half of the list of a checkpoint's parts written.
DIES_WRITING = """
import os, pathlib, signal, sys
from orchestrator.cli import main

def fsync(descriptor, real=os.fsync):
    if pathlib.Path("run/members/000/checkpoints/swag.safetensors").exists():
        if "/checkpoints/" in os.readlink(f"/proc/self/fd/{descriptor}"):
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
    real(descriptor)

os.fsync = fsync
main()
"""


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, forked_workers):
    """Two worker nodes, each with one CPU and one logical GPU."""
    cluster = LocalCluster(tmp_path_factory.mktemp("home"))
    cluster.environment["RAY_worker_niceness"] = "0"  # As in conftest.py.
    with cluster:
        cluster.add_node(1, 1)
        cluster.add_node(1, 1)
        with runtime.ray_variables(cluster.environment):
            yield cluster


def saved(experiment, path):
    path.write_text(tomli_w.dumps(experiment.to_table()))
    return path


@contextmanager
def token(value):
    """Another token, or none at all, in an empty home."""
    with runtime.ray_variables({"RAY_AUTH_TOKEN": value, "HOME": os.getcwd()}):  # noqa: PTH109
        yield


def test_members_get_a_node_each_outlive_its_loss_and_use_one_that_joins(
    nodes, reference, tmp_path, monkeypatch
):
    places, lost = {}, []

    def cut_the_power(engine, handle, member, update):
        if handle not in places:
            places[handle] = handle.node, len(inside(handle, ray.get_gpu_ids))
        if (update.phase, update.epochs) == ("swag", 2) and not lost:
            lost.extend(nodes.nodes[1:])
            for node in lost:
                nodes.kill_node(node)
            nodes.add_node(1, 1)

    on_each_update(monkeypatch, cut_the_power)
    experiment = EVERY_STEP.override({"resources.gpus_per_member": None})
    try:
        with pipeline.opened(experiment, tmp_path, address=nodes.address) as steps:
            warm(pool_of(steps), 2)
            steps.train()
            steps.evaluate()
    finally:
        while len(nodes.nodes) < 3:
            nodes.add_node(1, 1)
    assert not ray.is_initialized()
    assert [gpus for _, gpus in set(places.values())] == [1, 1, 1]
    log = (tmp_path / "run.log").read_text()
    assert (log.count("lost its worker"), log.count("pretrain 0/2")) == (2, 2)
    assert contents(tmp_path / "members") == contents(reference / "members")
    assert contents(tmp_path, "results.csv") == contents(reference, "results.csv")


def test_a_fixed_cluster_refuses_at_once_and_an_autoscaling_one_waits_to_a_deadline(
    nodes, tmp_path, monkeypatch, capfd
):
    large = TINY.override({"resources.cpus_per_member": 2})
    with joining.joined(nodes.address):
        with pytest.raises(InputError, match=r"asks for 2 CPU.*1 CPU and 1 GPU \(2 of them\)$"):
            run(large, tmp_path)
        monkeypatch.setenv("RAY_USAGE_STATS_KUBERAY_IN_USE", "1")
        with (
            pytest.raises(MultiswagError, match=r"^no node that fits came within 0.04 minutes"),
            pipeline.opened(large.override({"resources.wait_minutes": 0.04}), tmp_path) as steps,
        ):
            list(pool_of(steps).results(2))
            assert len(pool_of(steps).handles) == 2  # What the autoscaler sees as demand.
            steps.train()
    assert "Waiting up to 0.04 minutes for nodes: a member asks for 2" in capfd.readouterr().err


@pytest.mark.slow
def test_a_driver_killed_while_it_writes_shows_as_dead_and_resumes(
    nodes, reference, tmp_path, command
):
    experiment = saved(EVERY_STEP.override({"resources.workers": 1}), tmp_path / "e.toml")
    arguments = ["run", experiment, "--out", "run", "--address", nodes.address]
    driver = subprocess.run([sys.executable, "-c", DIES_WRITING, *arguments], capture_output=True)
    assert driver.returncode == -signal.SIGKILL, driver.stderr
    assert len(list(tmp_path.glob("run/members/000/checkpoints/*.partial"))) == 1

    code, out, _ = command("status", "run", "--verify")
    assert code == 0
    assert "State: dead" in out
    assert ["0", "done", "done", "0/4", "saved", "0/3"] in map(str.split, out.splitlines())

    run_here(TINY, tmp_path / "run")
    assert not list(tmp_path.rglob("*.partial"))
    assert contents(tmp_path / "run/members") == contents(reference / "members")
    assert contents(tmp_path / "run", "*.csv") == contents(reference, "*.csv")


@pytest.mark.slow
def test_two_workers_on_two_nodes_take_the_steps_of_one(nodes, tmp_path, monkeypatch):
    """Without batch norm the two differ by rounding alone. Batches of 39 end with one of 3."""
    overrides = {"train.batch_size": 39, "ensemble.methods": ["multiswag"]}
    experiment = with_own_network(tmp_path / "code").override(overrides)
    run_here(experiment, tmp_path / "one")
    pair = experiment.override({"resources.workers_per_member": 2})
    with pipeline.opened(
        pair, unshared(tmp_path / "two", monkeypatch), address=nodes.address
    ) as steps:
        commit, heard = steps.folder.commit, set()

        def listen_and_commit(*update):
            heard.update(listening_under(*(node.pid for node in nodes.nodes)))
            return commit(*update)

        monkeypatch.setattr(steps.folder, "commit", listen_and_commit)
        steps.train()
        assert heard == {"127.0.0.1"}
        steps.scheduler.engine.stop_workers()
        assert all(g["state"] == "REMOVED" for g in ray.util.placement_group_table().values())
    assert ") + 127.0.0.1 (" in (tmp_path / "two/run.log").read_text()
    for member in range(2):
        one, two = (RunFolder(tmp_path / n).read_posterior(member, "swag") for n in ("one", "two"))
        torch.testing.assert_close(two.mean, one.mean)
        torch.testing.assert_close(two.deviations, one.deviations)
        assert not torch.equal(two.mean["fc.weight"], one.mean["fc.weight"])
    histories = (pd.read_csv(tmp_path / n / "members/001/swag.csv") for n in ("one", "two"))
    pd.testing.assert_frame_equal(*histories, rtol=1e-4)


def test_a_submitted_job_brings_back_the_files_of_a_local_run(nodes, reference, tmp_path, command):
    """It reuses the training, and has one method: every process of a job takes seconds to start."""
    less = {"ensemble.methods": ["deep_ensemble"], "evaluate.shifts": [], "resources.workers": 1}
    experiment = TINY.override(less | {"reuse": [f"file://{reference}"]})
    run_here(experiment, tmp_path / "here")
    code, _, err = command("submit", "run", saved(experiment, tmp_path / "e.toml"), "--out", "back")
    assert code == 0, err
    for pattern in ("*.safetensors", "*.csv"):
        assert contents(tmp_path / "back", pattern) == contents(tmp_path / "here", pattern)
    assert "member 1: deep_ensemble is evaluated" in err


@pytest.mark.slow
def test_a_study_is_a_job_that_brings_the_code_of_its_grid_and_can_grow(nodes, tmp_path, command):
    networks = ["mlp", write_network(tmp_path / "code")]
    experiment = QUICK.override({"resources.engine": "ray", "resources.workers": 1})
    sending = ["submit", "study", saved(experiment, tmp_path / "e.toml"), "--out", "back"]
    for count in (1, 2):
        code, _, err = command(*sending, "--set", f"study.grid.model.name={networks[:count]}")
        assert code == 0, err
    assert set(pd.read_csv("back/study.csv")["model.name"]) == {"mlp", "net.py:build"}
    assert "finished (2 finished)" in command("status", "back")[1]
    code, _, err = command(*sending, "--set", "study.grid.data.source=['digits', '/no/t.csv']")
    assert code == 2 and "the cluster cannot see /no/t.csv" in err


@pytest.mark.slow
def test_a_job_is_detached_listed_stopped_sent_again_and_brought_back(nodes, tmp_path, command):
    # One method and one corruption: the job draws the report's figures, which takes seconds.
    less = {"ensemble.methods": ["multiswag"], "evaluate.shifts": ["jpeg"], "resources.workers": 1}
    experiment = with_own_network(tmp_path / "my code").override(less)
    run_here(experiment, tmp_path / "here")
    sending = ["submit", "run", saved(experiment, tmp_path / "e.toml"), "--out", "it's $back"]
    sending += ["--set", 'reuse=["http://ann:hunter2@127.0.0.1:1/run"]']

    code, out, screens = command(*sending, "--detach")
    name = out.strip()
    assert (code, name[:10]) == (0, "it-s-back-")
    assert f"{name} is at work" in command(*sending)[2]
    assert command("submit", "stop", name)[1] == f"{name}: stopped\n"
    assert [name, "run", "stopped"] in (
        line.split()[:3] for line in command("submit", "list")[1].splitlines()
    )

    code, out, err = command(*sending)
    back = tmp_path / "it's $back"
    assert code == 0, err
    assert ("member 1 is trained" in err, out) == (True, f"Wrote {back}/report.html\n")
    assert contents(back / "members") == contents(tmp_path / "here/members")
    assert contents(back, "*.csv") == contents(tmp_path / "here", "*.csv")
    assert RunFolder(back).experiment.model.name == experiment.model.name
    name = err.split()[1].rstrip(",")
    assert "run, succeeded" in command("submit", "status", name)[1]
    assert "member 1 is trained" in command("submit", "logs", name)[1]
    assert "is not a copy of" in command("submit", "fetch", name, "--out", "here")[2]

    secret = nodes.environment["RAY_AUTH_TOKEN"].encode()
    written = contents(back) | contents(nodes.folder) | contents(Path(nodes.scratch.name))
    assert any("job-driver" in path for path in written)
    assert [path for path, content in written.items() if secret in content] == []
    assert secret.decode() not in screens + err
    leaks = {Path(path).name for path, content in written.items() if b"hunter2" in content}
    assert (leaks <= {"order.json"}, "hunter2" in screens + err) == (True, False), leaks


@pytest.mark.slow
def test_a_search_is_a_job_whose_trials_need_no_disk(nodes, searched, tmp_path, command):
    overrides = {"tune": {"lr": [0.01, 0.05], "rank": [2], "branchout": ["fc"], "scale": [0.5]}}
    overrides |= {"tune.early_stop": False, "resources.gpus_per_member": None}
    for path in searched.glob("members/*/swag-*"):
        path.unlink()
    experiment = SEARCH.override(overrides | {"reuse": [searched]})
    code, out, err = command(
        *("submit", "tune", saved(experiment, tmp_path / "e.toml")),
        *("--out", "back", "--storage", "kept", "--no-weights"),
    )
    assert code == 0, err
    assert "2 at a time, on 1 CPU and 1 GPU each" in err
    assert f"Next: multiswag submit run {tmp_path}/back/best.toml" in out
    expected = tune_here(experiment, tmp_path / "here")
    assert contents(tmp_path / "back", "trials.csv") == contents(tmp_path / "here", "trials.csv")
    assert len(expected) == 2
    assert contents(nodes.folder / "kept", "*.safetensors")
    assert [*contents(tmp_path / "back", "*.safetensors")] == ["search-gaps.safetensors"]


@pytest.mark.slow
def test_a_run_is_exported_and_predicts_on_the_cluster(nodes, tmp_path, command):
    birds(120).to_csv("birds.csv", index=False)
    run_here(QUICK.override({"data": {"source": "birds.csv", "target": "kind"}}), "run")
    assert command("submit", "export", "run", "--out", "model")[0] == 0
    # Each process has its own working directory, so the head lacks this file.
    code, _, err = command(
        "submit", "predict", "model", "/proc/self/cwd/birds.csv", "--out", "p.csv"
    )
    assert (code, err.count("Sending ")) == (0, 1), err
    assert command("predict", "model", "birds.csv", "--out", "here.csv")[0] == 0
    pd.testing.assert_frame_equal(pd.read_csv("p.csv"), pd.read_csv("here.csv"))


@pytest.mark.slow
def test_data_that_the_cluster_cannot_see_is_named(nodes, tmp_path, command):
    code, _, err = command("submit", "run", "demo", "--set", "data.source=photos")
    assert code == 2
    assert err.count("error: ") == 1
    assert f"error: data.source: the cluster cannot see {tmp_path}/photos" in err
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("value", ["", "0" * 64])
def test_a_missing_or_wrong_token_is_named(nodes, tmp_path, command, value):
    with token(value):
        for arguments in (["submit", "list"], ["run", "demo", "--address", nodes.address]):
            code, _, err = command(*arguments)
            assert (code, err.count("\n")) == (2, 1)
            assert "RAY_AUTH_TOKEN" in err
    assert not (tmp_path / "runs").exists()


def test_a_driver_with_another_python_is_told_both_versions(nodes, command, monkeypatch):
    monkeypatch.setattr("ray._private.utils.compute_version_info", lambda: (ray.__version__, "3.1"))
    code, _, err = command("run", "demo", "--address", nodes.address)
    assert (code, err.count("\n")) == (2, 1)
    assert "Version mismatch" in err
    assert "Python: 3.1 " in err


def test_a_job_of_the_users_own_joins_its_cluster_and_keeps_its_environment(nodes, tmp_path):
    """What Ray hands a job that sets a working directory and a variable that embedding sets too."""
    settings = {"working_dir": str(tmp_path), "env_vars": {"HOME": "/the/jobs"}}
    given = json.dumps({"runtime_env": settings, "metadata": {}})
    job = {"RAY_JOB_CONFIG_JSON_ENV_VAR": given, "RAY_ADDRESS": nodes.address}
    (tmp_path / "shipped").touch()
    look = ray.remote(lambda: (os.environ["HOME"], Path("shipped").exists()))
    with runtime.ray_variables(job), pipeline.opened(TINY, tmp_path / "run"):
        assert ray.get(look.remote()) == ("/the/jobs", True)
