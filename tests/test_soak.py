"""The hosts that the soak sets up, its comparison, and its short form."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks import hosts
from benchmarks.soak import check_identical

ROOT = Path(__file__).parents[1]
SERVE = """
import socket
server = socket.create_server(("", 7000))
print("listening")
while True:
    server.accept()[0].close()
"""
CALL = "import socket; socket.create_connection(('one', 7000), timeout=0.5)"
OWNER = """
import sys
from pathlib import Path
from benchmarks.hosts import Network

with Network(Path(sys.argv[1]), ["one"]) as network:
    network.hosts["one"].boot()
    network.hosts["one"].run("sh", "-c", "setsid sleep 600 >/dev/null 2>&1 &")
    print("ready", flush=True)
    input()
"""


@pytest.fixture
def _hosts_possible():
    if lack := hosts.lacking():
        pytest.skip(lack)


@pytest.fixture
def pair(_hosts_possible, tmp_path):
    with hosts.Network(tmp_path / "a folder's name", ["one", "two"]) as network:
        one, two = network.hosts.values()
        one.shared.append(ROOT)
        one.boot()
        two.boot()
        yield one, two


def test_a_host_has_no_route_out_and_sees_only_its_own_files_and_processes(pair):
    one, two = pair
    assert [line.split()[0] for line in two.run("ip", "route").splitlines()] == ["10.29.0.0/24"]
    one.run("touch", "mine", "/tmp/mine", "/dev/shm/mine")
    assert (one.home / "mine").exists()
    paths = ["mine", "/tmp/mine", "/dev/shm/mine", str(ROOT / "members"), str(one.home / "mine")]
    existing = ["sh", "-c", 'for path; do test ! -e "$path" || echo "$path"; done', "-", *paths]
    assert one.run(*existing).splitlines() == paths[:4]
    assert two.run(*existing) == ""
    assert two.run("sh", "-c", "set /proc/[0-9]*; echo $#") == "2\n"


def test_a_cut_is_silent_and_a_power_cut_leaves_only_the_disk(pair, tmp_path):
    one, two = pair
    server = one.start("python", "-Sc", SERVE, log=tmp_path / "log")
    while not (tmp_path / "log").read_text() and server.poll() is None:
        one.run("true")
    two.run("python", "-Sc", CALL)
    one.disconnect()
    with pytest.raises(RuntimeError, match="timed out"):
        two.run("python", "-Sc", CALL)
    one.connect()
    two.run("python", "-Sc", CALL)

    one.run("touch", "kept")
    one.power_off()
    one.boot()
    one.run("test", "-e", "kept")
    with pytest.raises(RuntimeError, match="refused"):
        two.run("python", "-Sc", CALL)

    # Without its own route, even the other host counts as outside.
    assert two.calls_outside() == 0
    two.run("ip", "route", "flush", "dev", "eth0")
    with pytest.raises(RuntimeError, match="unreachable"):
        two.run("python", "-Sc", CALL)
    assert two.calls_outside() == 1


@pytest.mark.slow
@pytest.mark.usefixtures("_hosts_possible")
def test_hosts_end_with_an_owner_that_is_killed(tmp_path):
    command, pipe = [sys.executable, "-c", OWNER, tmp_path], subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe) as owner:
        assert owner.stdout.readline() == b"ready\n"
        started = psutil.Process(owner.pid).children(recursive=True)
        assert len(started) == 4  # The bridge's holder, the host's, its process 1, and the orphan.
        owner.kill()
    left = psutil.wait_procs(started, timeout=20)[1]
    assert [one for one in left if one.status() != psutil.STATUS_ZOMBIE] == []
    assert str(tmp_path) not in Path("/proc/self/mountinfo").read_text()


@pytest.mark.parametrize("name", ["run.json", "members/000/swag.safetensors", "extra.csv"])
def test_the_comparison_ignores_logs_and_ids_but_no_result(tmp_path, name):
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    (unbroken / "members/000").mkdir(parents=True)
    (unbroken / "members/000/swag.safetensors").write_text("weights")
    shutil.copytree(unbroken, broken)
    for folder in (unbroken, broken):
        (folder / "run.log").write_text(folder.name)
        (folder / "run.json").write_text(json.dumps({"id": folder.name, "seed": 0}))
    check_identical(unbroken, broken)
    (broken / name).write_text(json.dumps({"id": "broken", "seed": 1}))
    with pytest.raises(SystemExit, match=f" in {name}$"):
        check_identical(unbroken, broken)


@pytest.mark.slow
@pytest.mark.usefixtures("_hosts_possible")
def test_a_submitted_study_survives_six_faults_with_the_same_bytes(tmp_path):
    command = [sys.executable, "-m", "benchmarks.soak_hosts", "--short", "--dir", tmp_path]
    said = subprocess.check_output(command, cwd=ROOT, text=True)
    print(said)
    assert said.count("both workers trained") == 6
    assert "files are identical" in said
