"""Folders, locks and data in an object store: moto's S3 server, or SeaweedFS."""

import os
import re
import shutil
import sys
import threading
import time

import pandas as pd
import pytest
from botocore.exceptions import EndpointConnectionError

from members import Posterior, files
from members.errors import InputError, StorageError
from orchestrator import Experiment, pipeline, run
from orchestrator.data import load_dataset
from orchestrator.locations import is_in_use, locate, remove, write
from orchestrator.store import locks
from orchestrator.store.locks import Lease
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import SEARCH, TINY, contents, run_here, tune_here, write_images

pytestmark = pytest.mark.usefixtures("no_ray")


SMALL = TINY.override(
    {"ensemble.methods": ["multiswag"], "evaluate.samples": 2, "evaluate.shifts": []}
    | {"train.epochs": 1, "evaluate.batch_size": 32}
)


@pytest.fixture(scope="module")
def small_run(tmp_path_factory):
    """A run with few files, since each costs several requests. Tests must not change it."""
    out = tmp_path_factory.mktemp("small")
    run_here(SMALL, out)
    return out


@pytest.fixture
def uploaded(small_run, bucket):
    folder = locate(f"{bucket}/run[1] x")
    for name, content in contents(small_run, "[!.]*").items():
        write(folder / name, content)
    return f"{bucket}/run[1] x"


@pytest.fixture
def lease(bucket, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2.0)
    made = []
    yield lambda: made.append(Lease(locate(f"{bucket}/run/.lease"))) or made[-1]
    for one in made:
        one._released.set()


def test_every_command_takes_a_uri(uploaded, small_run, command):
    for step in ("status", "evaluate", "report"):
        code, out, _ = command(step, uploaded)
        assert code == 0
    assert out.endswith(f"Wrote {uploaded}/report.html\n")
    assert command("run", f"{uploaded}/experiment.toml", "--out", uploaded)[0] == 0
    assert RunFolder(uploaded).report.read_bytes() == (small_run / "report.html").read_bytes()
    log = RunFolder(uploaded).log.read_bytes()
    assert log.startswith((small_run / "run.log").read_bytes())
    assert log.count(b"cnn on 10 classes") == 3


def test_a_damaged_object_is_named(uploaded):
    path = RunFolder(uploaded).phase_path(1, "swag")
    write(path, path.read_bytes()[:-20])
    with pytest.raises(
        InputError, match=f"^{re.escape(uploaded)}/members/001/swag.safetensors .*damaged"
    ):
        run(SMALL, uploaded)


def test_a_posterior_of_rank_0_is_read_from_a_uri(small_run, bucket):
    posterior = RunFolder(small_run).read_posterior(0, "swag")
    content = posterior.sliced(0, posterior.variance).to_bytes()
    write(locate(f"{bucket}/p"), content)
    assert Posterior.load(locate(f"{bucket}/p")).variance.keys() == posterior.variance.keys()


@pytest.mark.slow
def test_a_search_in_s3_gives_a_winner_that_reuses_it(bucket, tmp_path, capsys):
    experiment = SEARCH.override(
        {"tune": {"lr": [0.05], "rank": [2], "branchout": ["fc"]}, "train.epochs": 1}
    )
    found = tune_here(experiment, f"{bucket}/search")
    pd.testing.assert_frame_equal(found, tune_here(experiment, tmp_path / "disk"))
    best = Experiment.load(f"{bucket}/search/best.toml")
    assert best.reuse == [f"{bucket}/search"]
    with pipeline.opened(
        best.override({"ensemble": {"members": 1, "methods": ["multiswag"]}}), tmp_path / "run"
    ) as steps:
        steps.train()
    assert f"reuses pretrain, swag from {bucket}/search" in capsys.readouterr().err


def test_other_objects_are_left_alone_until_they_are_deleted(bucket):
    write(notes := locate(f"{bucket}/mine/old/notes.txt"), b"mine")
    with pytest.raises(InputError, match="not a run folder"):
        run(TINY, f"{bucket}/mine")
    remove(notes)
    assert not is_in_use(locate(f"{bucket}/mine"))


@pytest.mark.skipif("TEST_S3" in os.environ, reason="SeaweedFS makes a missing bucket")
@pytest.mark.usefixtures("bucket")
def test_a_missing_bucket_is_named():
    with pytest.raises(StorageError, match=r"s3://absent/run: .*bucket does not exist"):
        run(TINY, "s3://absent/run")


@pytest.mark.usefixtures("s3")
@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "demo", "--out", "s3://bucket/run"],
        ["run", "s3://bucket/experiment.toml"],
        ["run", "demo", "--set", 'reuse=["s3://bucket/run"]'],
        ["tune", "demo", "--set", 'reuse=["s3://bucket/run"]'],
        ["run", "demo", "--set", 'model.checkpoints=["s3://bucket/a.pt"]'],
        ["run", "demo", "--set", "data.source=s3://bucket/birds.csv"],
        ["run", "demo", "--set", "evaluate.ood=s3://bucket/images"],
        ["status", "s3://bucket/run"],
    ],
)
def test_without_s3fs_the_command_that_installs_it_is_given(
    command, tmp_path, monkeypatch, arguments
):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    code, _, err = command(*arguments)
    assert (code, err.count("\n")) == (2, 1)
    assert re.search(r"s3://bucket/\S+: s3fs is not installed; run `pip install s3fs`$", err)
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("s3")
def test_without_s3fs_a_finished_run_that_reused_from_s3_goes_on(finished, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    assert command("evaluate", finished, "--set", 'reuse=["s3://bucket/run"]')[0] == 0


def test_a_file_uri_is_a_local_folder(small_run, tmp_path):
    run_here(SMALL.override({"ensemble.members": 1}), f"file://{tmp_path}/run")
    assert contents(tmp_path / "run/members/000") == contents(small_run / "members/000")


@pytest.mark.parametrize("name", ["images", "images.zip"])
def test_data_comes_from_a_uri(bucket, tmp_path, name):
    images = write_images(tmp_path / "data/images", {"a": 6, "b": 6})
    shutil.make_archive(images, "zip", images)
    for path, content in contents(tmp_path / "data").items():
        write(locate(bucket) / path, content)
    there, here = (
        load_dataset(Experiment(data={"source": source}).anchored(tmp_path).data, 0).describe()
        for source in (f"{bucket}/{name}", images)
    )
    assert there == here


def test_two_drivers_cannot_hold_one_uri(bucket, lease):
    with pipeline.opened(TINY, f"{bucket}/run"):
        assert RunFolder(f"{bucket}/run").is_held()
        with pytest.raises(InputError, match="another multiswag"):
            run(TINY, f"{bucket}/run")
    assert not RunFolder(f"{bucket}/run").is_held()


def test_of_many_that_ask_at_once_one_gets_the_lease(lease, monkeypatch):
    """All see the same last holder, so only the store's exclusive create tells them apart."""
    rivals, won = [lease() for _ in range(4)], []
    for rival in rivals:
        monkeypatch.setattr(rival, "_last", lambda: 0)
        won.append(rival.acquire())
    assert won == [True, False, False, False]


def test_a_contender_that_withdraws_deletes_its_own_claim_and_no_other(bucket, monkeypatch):
    write(locate(f"{bucket}/run1/.lease/1.json"), b"{}")
    contender = Lease(locate(f"{bucket}/run[1]/.lease"))
    monkeypatch.setattr(contender, "_is_unopposed", lambda *_: False)
    assert not contender.acquire()
    assert locate(bucket).fs.find(bucket) == [locate(f"{bucket}/run1/.lease/1.json").path]


def test_a_silent_holders_lease_lapses_and_it_can_write_no_more(lease):
    first, second = lease(), lease()
    assert first.acquire()
    first.check()
    with first._renewing:  # As if its machine were suspended.
        start = time.monotonic()
        assert second.acquire()
        assert time.monotonic() - start >= locks.LEASE_SECONDS
    with pytest.raises(StorageError, match="taken over"):
        first.check()
    first.release()
    second.check()
    assert second.is_held()


def test_a_holder_that_ends_hands_over_to_one_that_waits(lease):
    first = lease()
    first._keep = lambda: None
    assert first.acquire()
    threading.Timer(0.2, first.release).start()
    assert lease().acquire()


def test_a_store_that_goes_away_is_one_line(uploaded, command, monkeypatch):
    def gone(*_):
        raise EndpointConnectionError(endpoint_url="http://127.0.0.1")

    monkeypatch.setattr(files, "read_header", gone)
    code, _, err = command("status", uploaded)
    assert (code, err.count("\n"), "Could not connect" in err) == (1, 1, True)


@pytest.mark.slow
def test_a_folder_copied_down_from_s3_goes_on(uploaded, small_run, tmp_path):
    run(SMALL, uploaded)
    for name in locate(uploaded).fs.find(locate(uploaded).path):
        write(tmp_path / name.partition(" x/")[2], locate(uploaded).fs.cat_file(name))
    assert (tmp_path / ".lease").is_dir()
    pd.testing.assert_frame_equal(run(SMALL, tmp_path), pd.read_csv(small_run / "results.csv"))
