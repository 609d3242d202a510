"""The local engine. The tests in `distributed` compare its files with those of real Ray."""

import os
import subprocess
import sys
import time
import traceback
from pathlib import Path

import pandas as pd
import pytest
import tomli_w
import torch

from members import files
from members.nn.devices import worker_numerics
from orchestrator import pipeline, run
from orchestrator.actor.sources import TrainMembers
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import LOCAL, SEARCH, TINY, contents, first, run_here, write_network

pytestmark = pytest.mark.usefixtures("no_ray")

WITHOUT_RAY = """
import sys

from benchmarks.machine import UNUSED

sys.modules.update(dict.fromkeys(UNUSED))  # Importing Ray now fails, as if it were not installed.
from orchestrator import cli
from orchestrator.report import page

page.figures_of = lambda *_: ()
for line in sys.argv[1:]:
    sys.argv = ["multiswag", *line.split()]
    try:
        cli.main()
    except SystemExit as end:
        print("exit status", end.code)
"""


@pytest.mark.slow
def test_runs_searches_and_repeats_need_no_ray_and_the_default_engine_asks_for_it(
    reference, reference_search, tmp_path
):
    search = SEARCH.override({"tune.lr": [0.01], "tune.scale": [0.5], "reuse": [reference_search]})
    small = TINY.override({"ensemble": {"members": 1, "methods": ["multiswa"]}, "swag.epochs": 2})
    small = small.override({"evaluate.shifts": [], "train.epochs": 1})
    for name, experiment in {"run": TINY, "search": search, "small": small}.items():
        (tmp_path / f"{name}.toml").write_text(tomli_w.dumps(experiment.to_table()))
    local = "--set resources.engine=local"
    commands = [
        "run run.toml --out run",
        "run run.toml --out run --address auto",
        "submit list",
        f"run run.toml --out run {local}",
        f"tune search.toml --out search {local}",
        f"repeat small.toml --seeds 2 --out repeats {local}",
    ]
    ended = subprocess.run(
        [sys.executable, "-c", WITHOUT_RAY, *commands],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])},
        capture_output=True,
        text=True,
    )
    statuses = [line[-1] for line in ended.stdout.splitlines() if line.startswith("exit status")]
    assert statuses == list("222000"), ended.stderr
    errors = [line for line in ended.stderr.splitlines() if line.startswith("error: ")]
    assert ["pip install" in line and "resources.engine" in line for line in errors] == [True] * 3
    assert contents(tmp_path / "run/members") == contents(reference / "members")
    assert (tmp_path / "search/best.toml").exists()
    assert (tmp_path / "repeats/comparison.csv").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "demo", "--address", "auto"], "--address joins a Ray cluster"),
        (["tune", "demo", "--set", "resources.workers_per_member=2"], "has one worker"),
    ],
)
def test_what_needs_a_cluster_is_refused(command, tmp_path, arguments, message):
    code, _, err = command(*arguments, "--set", "resources.engine=local")
    assert (code, err.count("\n")) == (2, 1)
    assert message in err
    assert "resources.engine" in err
    assert not (tmp_path / "runs").exists()


def test_an_error_in_the_users_code_keeps_its_class_and_traceback(tmp_path):
    name = write_network(tmp_path / "code", fails_in_training=True)
    with pytest.raises(Exception, match=r"^no$") as caught:
        run_here(TINY.override({"model.name": name, "swag.branchout": None}), tmp_path / "run")
    last = traceback.extract_tb(caught.tb)[-1]
    assert (caught.typename, Path(last.filename).name, last.name) == ("Odd", "net.py", "forward")
    assert "raise Odd" in (tmp_path / "run/run.log").read_text()


def test_growing_trains_only_the_new_member_and_scores_only_what_changed(reference, finished):
    def stamps(pattern):
        return {path: path.stat().st_mtime_ns for path in finished.glob(pattern)}

    (finished / "run.log").unlink()
    trained = stamps("members/*/*.safetensors")
    more = {"ensemble.members": 3, "evaluate.samples": 8, "evaluate.severities": [1, 3, 5]}
    results = run_here(TINY.override(more), finished)

    assert trained.items() < stamps("members/*/*.safetensors").items()
    assert (finished / "run.log").read_text().count("starts on") == 1
    assert set(results["severity"]) == {0, 1, 3, 5}
    same = "method != 'multiswag' and severity != 3"
    pd.testing.assert_frame_equal(
        first(results.query(same), 2), first(pd.read_csv(reference / "results.csv").query(same), 2)
    )


@pytest.mark.slow
def test_a_run_in_s3_equals_one_on_disk(reference, bucket):
    experiment = TINY.override({"ensemble.members": 1, "train.checkpoint_seconds": 0})
    results = run_here(experiment, f"{bucket}/run")
    pd.testing.assert_frame_equal(
        first(results, 1), first(pd.read_csv(reference / "results.csv"), 1)
    )
    folder = RunFolder(f"{bucket}/run")
    assert contents(folder.path / "members/000") == contents(reference / "members/000")
    assert b"member 0 is trained" in folder.log.read_bytes()
    assert not folder.is_held()


def test_the_rest_of_a_stack_goes_on_when_one_member_diverges(finished, capfd):
    folder = RunFolder(finished)
    state, metadata = files.read(folder.phase_path(0, "pretrain"), "checkpoint")
    state["model"]["fc.weight"] = state["model"]["fc.weight"] * torch.nan
    folder.phase_path(0, "pretrain").write_bytes(files.encode("checkpoint", state, metadata))
    expected = folder.phase_path(1, "swag").read_bytes()
    for member in range(2):
        folder.phase_path(member, "swag").unlink()
    run_here(
        TINY.override({"ensemble.min_members": 1, "resources.members_per_worker": 2}), finished
    )
    screen = capfd.readouterr().err
    assert "1 stack(s) of 2 at a time" in screen
    assert "Going on with 1 of 2 members: member 0, swag phase: training diverged" in screen
    assert folder.phase_path(1, "swag").read_bytes() == expected


def flushed_share():
    """The share of many denormal products that become zero. All threads take part."""
    products = torch.full((1_000_000,), 1e-30) * 1e-10
    return float((products.view(torch.int32) == 0).double().mean())


def test_work_has_a_workers_arithmetic_and_the_caller_gets_its_own_back(tmp_path, monkeypatch):
    seen = set()

    def state():
        return torch.get_num_threads(), flushed_share(), torch.backends.cudnn.benchmark

    def interrupt(*_):
        seen.add(state())
        raise KeyboardInterrupt

    monkeypatch.setattr(TrainMembers, "run", interrupt)
    before = state()
    with pytest.raises(KeyboardInterrupt):
        run(TINY.override(LOCAL | {"resources.cpus_per_member": 2.5}), tmp_path)
    assert (seen, state()) == ({(2, 1.0, True)}, before)


def test_threads_that_the_caller_has_started_flush_denormals_only_for_the_duration():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        shares = [flushed_share()]
        with worker_numerics(2):
            with worker_numerics(2):
                shares.append(flushed_share())
            shares.append(flushed_share())
        shares.append(flushed_share())
    finally:
        torch.set_num_threads(threads)
    assert shares == [0, 1, 1, 0]


def test_a_member_is_evaluated_while_others_still_train(tmp_path):
    """Member 1's training is held back until member 0 has its predictions."""
    predicted = tmp_path / "members/000/predictions/multiswag.safetensors"
    experiment = TINY.override(LOCAL | {"swag.lr": 0.05, "swag.scale": 0.5})
    turns = iter(range(10_000))  # The test fails, and does not hang, if it never has.

    class Gate:
        def __contains__(self, member):
            return not member or (next(turns) >= 0 and predicted.exists())

    with pipeline.opened(experiment, tmp_path) as steps:
        steps._after = [Gate()]
        steps.scheduler.complete(steps.finish())
    log = (tmp_path / "run.log").read_text()
    assert log.index("member 0: multiswag is evaluated") < log.index("member 1 starts")


def test_an_error_ends_the_run_before_the_next_member_even_if_storage_is_slow(
    tmp_path, monkeypatch
):
    commit, train = RunFolder.commit, TrainMembers.run

    def fail_at_the_end(*call):
        train(*call)
        raise OSError("no")

    monkeypatch.setattr(RunFolder, "commit", lambda *call: time.sleep(0.05) or commit(*call))
    monkeypatch.setattr(TrainMembers, "run", fail_at_the_end)
    with pytest.raises(OSError, match=r"^no$"):
        run_here(TINY.override({"ensemble.methods": ["deep_ensemble"]}), tmp_path)
    assert "member 1 starts" not in (tmp_path / "run.log").read_text()


def test_opening_a_run_again_leaves_its_record_as_it_was(finished):
    before = (finished / "run.json").read_text()
    with pipeline.opened(TINY.override({"resources.engine": "local"}), finished):
        assert (finished / "run.json").read_text() == before
