import re
import shutil
import sys

import pytest

from orchestrator import Experiment, export, study
from orchestrator.actor import loop
from orchestrator.pipeline import opened
from orchestrator.store.cleaning import Cleaning, Kind
from orchestrator.store.folder import Folder
from tests.orchestrator.cases import (
    LOCAL,
    SEARCH,
    TINY,
    contents,
    on_table,
    run_here,
    train_here,
    tune_here,
)


def stored(folder):
    """Every file, but for those that say when a command ran."""
    changing = re.compile(r"run\.log|status\.json|\.lock")
    return {name: one for name, one in contents(folder).items() if not changing.search(name)}


def cleaned(folder):
    """Clean it, and return the names that are gone. No other file may have changed."""
    before, found = stored(folder), Cleaning(folder)
    freed, after = found.delete(), stored(folder)
    gone = before.keys() - after.keys()
    assert after.items() <= before.items()
    assert freed == found.sizes.total() == sum(len(before[name]) for name in gone)
    return gone


@pytest.fixture
def trained(monkeypatch):
    """The phases whose training has begun, as (member, name)."""
    begun, start = [], loop.PhaseTrainer.start_from

    def recording(self, *arguments):
        begun.append((self.index, self.name))
        start(self, *arguments)

    monkeypatch.setattr(loop.PhaseTrainer, "start_from", recording)
    return begun


def test_it_says_what_it_will_delete_and_asks_only_on_a_terminal(finished, command, monkeypatch):
    (finished / "members/000/.x.partial").write_bytes(b"x" * 2000)
    (finished / "members/000/notes.txt").write_text("the user's own")
    before = stored(finished)
    status, said, _ = command("clean", finished, "--dry-run")
    assert status == 0 and "2.0 kB  leftovers" in said and "pretraining, in 2 file(s)" in said
    assert "will pretrain again" in said and stored(finished) == before
    with monkeypatch.context() as patch:
        patch.setattr(sys.stdin, "isatty", lambda: True, raising=False)
        patch.setattr("typer.confirm", lambda *_, **__: sys.exit(1))
        assert command("clean", finished)[0] == 1 and stored(finished) == before
        assert command("clean", finished, "--yes")[1].startswith(said + "Freed ")
    assert before.keys() - stored(finished).keys() == {
        "members/000/.x.partial",
        *(f"members/00{member}/pretrain.safetensors" for member in (0, 1)),
    }
    assert command("clean", finished)[1].startswith("Nothing to delete")


def test_it_refuses_a_folder_in_use_and_one_without_runs(finished, command, tmp_path):
    found, before = Cleaning(finished), stored(finished)
    with Folder(finished).locked():
        status, _, error = command("clean", tmp_path)
        with pytest.raises(ValueError, match="at work"):
            found.delete()
    assert status == 2 and "another multiswag is at work" in error and stored(finished) == before
    (tmp_path / "other").mkdir()
    (tmp_path / "other/link").symlink_to(finished)
    assert "holds no run" in command("clean", tmp_path / "other")[2]


@pytest.mark.parametrize(
    "name", ["reference", pytest.param("every_method", marks=pytest.mark.slow)]
)
def test_a_cleaned_run_gives_the_same_bytes(name, request, tmp_path, command, trained):
    out = shutil.copytree(request.getfixturevalue(name), tmp_path / "run")
    export(out, tmp_path / "before")
    status = command("status", out)[1]
    assert len(cleaned(out)) == 2
    assert command("status", out)[1] == status
    before = stored(out)
    trained.clear()
    export(out, tmp_path / "after")
    assert contents(tmp_path / "after") == contents(tmp_path / "before")
    for words in (["report"], ["evaluate"], ["run", out / "experiment.toml", "--out"]):
        assert command(*words, out)[0] == 0
        assert stored(out).keys() == before.keys()
        assert {name for name, one in stored(out).items() if one != before[name]} <= {"run.json"}
    assert trained == []


def test_an_unfinished_run_resumes_where_it_was(tmp_path, trained):
    changes = {"ensemble.members": 3, "evaluate.surface_points": 3, "train.checkpoint_seconds": 0}
    changes |= {"train.epochs": 2, "swag.lr": 0.001, "swag.scale": 0.5}
    experiment = on_table(tmp_path, target="kind").override(changes | LOCAL)
    with opened(experiment, out := tmp_path / "run") as steps:
        train_here(steps, 0)
        train_here(steps, 1)
        train_here(steps, 2, lambda report: report.phase == "swag" and report.checkpoint)
    run_here(experiment, untouched := shutil.copytree(out, tmp_path / "untouched"))
    assert cleaned(out) == {"members/001/pretrain.safetensors"}
    trained.clear()
    run_here(experiment, out)
    assert trained == [(2, "swag")] and (out / "surfaces/swa.safetensors").exists()
    assert stored(out)["analysis.json"] == stored(untouched)["analysis.json"]
    assert stored(out)["results.csv"] == stored(untouched)["results.csv"]


def test_a_search_keeps_its_winners_and_its_scores(searched, command, trained):
    lr = Experiment.load(searched / "best.toml").swag.lr
    (loser,) = set(SEARCH.tune.lr) - {lr}
    status, table = command("status", searched)[1], (searched / "trials.csv").read_bytes()
    assert cleaned(searched) == {f"members/000/swag-{loser}.safetensors"}
    assert command("status", searched)[1] == status
    tune_here(SEARCH, searched)
    assert trained == [] and (searched / "trials.csv").read_bytes() == table


def test_a_search_is_spared_if_its_winners_file_was_edited_or_moved(searched):
    best = searched / "best.toml"
    lr = Experiment.load(best).swag.lr
    best.write_text(best.read_text().replace(f"\nlr = {lr}\n", "\nlr = 0.00123\n", 1))
    assert Experiment.load(best).swag.lr == 0.00123 and not cleaned(searched)
    best.unlink()
    assert not cleaned(searched)


@pytest.mark.slow
def test_losing_pretrainings_go_and_can_be_trained_again(tmp_path, trained):
    tune = {"space": {"train.weight_decay": [0.001, 0.01, 3.0]}, "lr": [0.001, 0.01], "members": 2}
    experiment = on_table(tmp_path, target="kind").override({"tune": tune, "swag.scale": 0.5})
    tune_here(experiment, out := tmp_path / "search")
    tune_here(experiment, out)  # The first resume adds defaults to experiment.toml.
    untouched, before = shutil.copytree(out, tmp_path / "untouched"), stored(out)
    gone = cleaned(out)
    assert any(name.endswith("pretrain.safetensors") for name in gone)
    trained.clear()
    tune_here(experiment, out)
    assert stored(out) == {name: one for name, one in before.items() if name not in gone}
    for best in out.glob("best*.toml"):
        run_here(Experiment.load(best), tmp_path / best.stem)
    assert trained == []
    wider = experiment.override({"tune.scale": [0.5, 1.0]})
    assert tune_here(wider, out).equals(tune_here(wider, untouched))


@pytest.mark.slow
def test_a_study_keeps_what_its_unfinished_runs_will_copy(tmp_path, trained):
    grid = {"study": {"seeds": 2, "grid": {"swag.lr": [0.001, 0.01]}}, "swag.scale": 0.5}
    experiment = on_table(tmp_path, target="kind").override(grid | LOCAL)
    table = study(experiment, out := tmp_path / "study")
    shutil.rmtree(out / "swag.lr-0.01_seed-1")
    gone = cleaned(out)
    assert len(gone) == 4 and all("seed-0" in name for name in gone)
    trained.clear()
    assert study(experiment, out).equals(table)
    assert trained == [(0, "swag"), (1, "swag")]
    assert len(cleaned(out)) == 4
    assert study(experiment, out).equals(table) and len(trained) == 2


@pytest.mark.slow
def test_it_cleans_a_folder_of_runs_at_a_uri(bucket, trained):
    results = run_here(TINY, out := f"{bucket}/runs/a")
    found = Cleaning(f"{bucket}/runs")
    assert found.counts == {Kind.PRETRAINING: 2} and found.delete() == found.sizes.total() > 0
    assert not Folder(out).phase_path(0, "pretrain").exists()
    trained.clear()
    assert run_here(TINY, out).equals(results) and trained == []


def test_a_run_that_an_unfinished_one_may_copy_is_spared(finished, tmp_path, command):
    with opened(TINY.override(LOCAL | {"swag.lr": 0.002}), tmp_path / "begun"):
        pass
    assert command("clean", tmp_path)[1].startswith("1 folder(s) keep their weights")
    assert len(list(finished.glob("members/*/pretrain.safetensors"))) == 2
