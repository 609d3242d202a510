"""`slurm.sbatch` on a real Slurm, with real Ray."""

import re
from pathlib import Path

import pytest

from tests.cluster.slurm import ADDRESSES, Slurm, until, what_is_missing

pytestmark = pytest.mark.slow

SCRIPT = str(Path(__file__).parents[2] / "cluster/slurm.sbatch")
# Training crawls while the file `slow` exists, so that a test decides when a job can end.
NETWORK = """
import time
from pathlib import Path
from torch import nn

class Network(nn.Sequential):
    def forward(self, inputs):
        if self.training and Path({slow!r}).exists():
            time.sleep(1)
        return super().forward(inputs)

def build(num_classes):
    return Network(nn.Flatten(), nn.Linear(64, 16), nn.Dropout(0.1), nn.Linear(16, num_classes))
"""
# No checkpoint falls due, so a job can resume only from one that the drain notice caused.
SETTINGS = [
    *("resources.gpus_per_member=1", "ensemble.members=2", "model.name=net.py:build"),
    *("train.epochs=30", "train.lr=0.01", "swag.lr=0.01"),
    *("train.checkpoint_seconds=9999", "evaluate.samples=2"),
]


@pytest.fixture
def slurm(tmp_path_factory):
    if missing := what_is_missing():
        pytest.skip(missing)
    folder = tmp_path_factory.mktemp("slurm")  # Short, since it holds Unix sockets.
    (folder / "net.py").write_text(NETWORK.format(slow=str(folder / "slow")))
    with Slurm(folder) as started:
        yield started


def submit(slurm, out, *settings, **variables):
    settings = [f"--set={one}" for one in [*SETTINGS, *settings]]
    return slurm.sbatch(SCRIPT, "run", "demo", "--out", out, *settings, **variables)


def results(folder):
    paths = [*folder.glob("members/**/*.*"), folder / "results.csv"]
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def epochs_done(log):
    """The first count of epochs that each member shows."""
    return dict(reversed(re.findall(r"member (\d): pretrain (\d+)/", log)))


def test_a_job_is_requeued_at_its_time_limit_and_ends_as_an_unbroken_one(slurm):
    unbroken = submit(slurm, "unbroken")
    assert unbroken.end() == ("COMPLETED", 0, 0), unbroken.log()
    assert "error" not in unbroken.log() and "ray stop" not in unbroken.log()
    assert f"starts on {ADDRESSES['eth0']}" in unbroken.log()

    (slurm.folder / "slow").touch()
    job = submit(slurm, "broken", MULTISWAG_INTERFACE="ib0")
    until(lambda: len(set(re.findall(r"member (\d): pretrain [2-9]", job.log()))) == 2, job.log)
    job.set_time_limit(job.minutes_run() + 3)
    until(lambda: job["Restarts"] == "1" or job.has_ended(), job.log)
    before = job.log()
    job.set_time_limit(240)
    (slurm.folder / "slow").unlink()
    assert job.end() == ("COMPLETED", 0, 1), job.log()

    resumed = epochs_done(job.log().removeprefix(before))
    assert len(resumed) == 2 and "0" not in resumed.values(), job.log()
    nodes = set(re.findall(r"starts on (\S+) \((\w+)\)", before))
    assert [address for address, _ in nodes] == [ADDRESSES["ib0"]] * 2
    assert results(slurm.folder / "broken") == results(slurm.folder / "unbroken")
    until(lambda: not slurm.leftovers(), slurm.leftovers, 60)


def test_a_cancelled_job_is_not_requeued(slurm):
    (slurm.folder / "slow").touch()
    job = submit(slurm, "cancelled")
    until(lambda: epochs_done(job.log()), job.log)
    slurm.run("scancel", job.number)
    state, _, requeues = job.end()
    assert (state, requeues) == ("CANCELLED", 0)
    until(lambda: not slurm.leftovers(), slurm.leftovers, 60)


def test_a_bad_setting_fails_the_job_once(slurm):
    job = submit(slurm, "bad", "swag.rnak=3")
    assert job.end() == ("FAILED", 2, 0)
    assert "swag.rnak" in job.log().splitlines()[-1]


def test_an_unknown_interface_is_refused_with_the_nodes_own(slurm):
    job = submit(slurm, "bad", MULTISWAG_INTERFACE="ib7")
    assert job.end() == ("FAILED", 1, 0)
    assert "is ib7, but this node has IPv4 only on ['eth0', 'ib0', 'lo']" in job.log()
