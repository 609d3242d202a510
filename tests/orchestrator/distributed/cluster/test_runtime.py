"""The product's own start-up of Ray, each time in a process of its own."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest

from orchestrator.store.run_log import read_activity
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import TINY, contents, run_here

MULTISWAG = [Path(sys.executable).with_name("multiswag")]

# Stops at Ray's first daemon and prints what it would have been given. Nothing can connect.
INTERCEPT = """
import json, os, pathlib, subprocess, sys

class Stop(BaseException):
    pass

def audit(event, arguments):
    if event in ("socket.connect", "socket.sendto"):
        sys.exit(f"a connection was tried: {arguments[1]}")
    if event == "subprocess.Popen" and "gcs_server" in str(arguments[1]):
        from ray._private import ray_constants as read
        _, command, _, environment = arguments
        print(json.dumps({
            "command": command,
            "environment": environment,
            "home": {p.name: p.read_text() for p in pathlib.Path(environment["HOME"]).iterdir()},
            "switches": [read.ENABLE_RAY_CLUSTER, read.RAY_ENABLE_UV_RUN_RUNTIME_ENV],
        }))
        raise Stop

sys.addaudithook(audit)
from orchestrator.distributed.cluster.runtime import ray_session

# A child goes first, without Ray. Its parent then does the same with Ray imported beforehand.
assert "ray" not in sys.modules
if os.fork():
    assert os.wait()[1] == 0
    import ray

before = dict(os.environ)
for _ in range(2):
    try:
        with ray_session():
            sys.exit("Ray started")
    except Stop:
        pass
watched = lambda env: {k: v for k, v in env.items() if k == "HOME" or k.startswith("RAY_AUTH")}
assert watched(os.environ) == watched(before)
assert sys.modules["ray._private.ray_constants"].ENABLE_RAY_CLUSTER
"""


@pytest.fixture
def environment(tmp_path):
    """A user's environment: an empty home, and nothing set for Ray."""
    (tmp_path / "home").mkdir()
    plain = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    plain["RAY_worker_niceness"] = "0"  # As in conftest.py.
    return plain | {"HOME": str(tmp_path / "home"), "MULTISWAG_TEST": str(tmp_path)}


def started_with(environment):
    """Every live process that inherited the environment, orphans too."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("MULTISWAG_TEST") == environment["MULTISWAG_TEST"]:
                found += [process, *process.children(recursive=True)]
    return set(found)


def alive(processes):
    living = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living


def test_the_daemons_would_get_a_private_environment(environment):
    hostile = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
        "RAY_USAGE_STATS_ENABLED": "1",
        "RAY_ADDRESS": "127.0.0.1:1",
        "RAY_AUTH_MODE": "disabled",
    }
    done = subprocess.run(
        [sys.executable, "-c", INTERCEPT],
        env=environment | hostile,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    starts = list(map(json.loads, done.stdout.splitlines()))
    assert len({start["environment"]["RAY_AUTH_TOKEN"] for start in starts}) == 4
    for start in starts:
        given = start["environment"]
        assert (
            given.items()
            >= {
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_USAGE_STATS_REPORT_URL": "disabled",
                "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
                "RAY_AUTH_MODE": "token",
            }.items()
        )
        assert "--node-ip-address=127.0.0.1" in start["command"]
        assert start["switches"] == [False, False]
        assert start["home"] == {"ray_bootstrap_config.yaml": "{}\n"}
        assert len(given["RAY_AUTH_TOKEN"]) == 64
        assert not Path(given["HOME"]).exists()
    assert not contents(Path(environment["HOME"]))


@pytest.mark.slow_cases
@pytest.mark.parametrize(
    ("shortened", "least_accuracy"), [(("train.epochs=3", "swag.epochs=2"), 0.8), ((), 0.97)]
)
def test_the_demo_learns_quietly_on_loopback_and_leaves_nothing(
    environment, tmp_path, shortened, least_accuracy
):
    (tmp_path / "members.py").write_text("raise SystemExit('a file of the user')")
    # The sweep, the surfaces and the shifts change no clean score.
    less = ("ensemble.members=2", "evaluate.surface_points=0", "evaluate.branchouts=[]")
    less += ("evaluate.shifts=[]", "evaluate.ood=", "resources.workers=1", "swag.lr=0.05")
    with (tmp_path / "out").open("w") as out, (tmp_path / "err").open("w") as err:
        driver = subprocess.Popen(
            [*MULTISWAG, "run", "demo", *(f"--set={setting}" for setting in less + shortened)],
            env=environment,
            cwd=tmp_path,
            stdout=out,
            stderr=err,
        )
    processes, listening = set(), set()
    while driver.poll() is None:
        processes |= started_with(environment)
        for process in alive(processes):
            with suppress(psutil.Error):
                listening |= {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
        time.sleep(2)
    log = (tmp_path / "err").read_text()
    assert driver.returncode == 0, log
    assert len(processes) > 6
    assert not alive(processes)
    assert listening
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)

    ours = ("cnn on 10 classes", "Training 2", "member ", "Choosing", "Chose", "Evaluating")
    ours += ("training: ", "evaluating: ")  # The time left, which only a long wait shows.
    assert [line for line in log.splitlines() if not line.startswith(ours)] == []
    assert "MultiSWAG" in (tmp_path / "out").read_text()
    results = pd.read_csv(tmp_path / "runs/demo/results.csv")
    accuracy = results.query("members == 2 and shift == 'none' and metric == 'accuracy'")["value"]
    assert len(accuracy) == 3
    assert accuracy.min() >= least_accuracy
    assert not (Path(environment["HOME"]) / ".ray").exists()


def test_ctrl_c_leaves_no_process_and_the_same_command_resumes(environment, reference, tmp_path):
    out = tmp_path / "run"
    command = [*MULTISWAG, "run", reference / "experiment.toml", "--out", out]
    with subprocess.Popen(
        [*command, "--set", "resources.engine=ray", "--set", "resources.workers=1"],
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as driver:
        next(line for line in driver.stderr if "member 0 is trained" in line)
        processes = started_with(environment)
        os.killpg(driver.pid, signal.SIGINT)
        rest = driver.stderr.read()
    assert driver.returncode == 130
    assert "Traceback" not in rest
    assert "the same command resumes" in rest
    assert not alive(processes)

    assert read_activity(RunFolder(out)).ending == "interrupted"
    assert RunFolder(out).missing_phases(1, ["anneal", "swag"])
    run_here(TINY, out)
    assert contents(out, "*.csv") == contents(reference, "*.csv")
