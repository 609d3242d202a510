import json
import re
import shutil
from functools import cache
from pathlib import Path

import pandas as pd
import pytest
import torch

from members import Predictor, files
from members.errors import InputError
from orchestrator import Experiment, export, pipeline, run
from orchestrator.coordinator.reuse import reuse_phases
from orchestrator.planning import defaults
from orchestrator.report.comparison import Comparison
from orchestrator.store.migrations.records import FORMAT
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import (
    LOCAL,
    TINY,
    as_in,
    contents,
    evaluate_here,
    train_here,
    tune_here,
    write_images,
)

pytestmark = pytest.mark.usefixtures("no_ray")


def test_a_finished_run_that_was_moved_gives_the_same_without_ray(reference, finished):
    (finished / "results.csv").unlink()
    (finished / "report.html").unlink()
    results = run(finished / "experiment.toml", finished)
    pd.testing.assert_frame_equal(results, pd.read_csv(reference / "results.csv"))
    assert contents(finished, "*.html") == contents(reference, "*.html")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"seed": 1}, "seed is 0 there and 1 here"),
        ({"swag.lr": 0.01}, "swag.lr is 0.05 there and 0.01 here"),
        ({"swag.branchout": None}, "swag.branchout is 'layer2' there and absent here"),
        ({"data.train_examples": 100}, "data.train_examples is 120 there and 100 here"),
    ],
)
def test_a_different_experiment_is_refused_and_nothing_changes(finished, overrides, message):
    before = contents(finished)
    with pytest.raises(InputError, match=re.escape(f"different experiment ({message})")):
        run(TINY.override(overrides), finished)
    assert contents(finished) == before


def test_a_resumed_run_keeps_its_defaults_but_not_a_value_that_the_user_took_back(
    finished, monkeypatch
):
    monkeypatch.setitem(defaults.USUAL_LR, "sgd", 0.3)  # As a later release might.
    assert pipeline.prepare(TINY)[0].experiment.train.lr == 0.3
    with pipeline.opened(TINY, finished) as steps:
        assert steps.plan.experiment.train.lr == 0.1
    with pytest.raises(InputError, match=r"train\.epochs is 2 there and 20 here"):
        run(TINY.override({"train": {}}), finished)


def test_data_may_move_but_not_change(tmp_path):
    def claim(images):
        with pipeline.opened(Experiment(data={"source": images}), tmp_path / "run"):
            pass

    images = write_images(tmp_path / "images", {"a": 6, "b": 6})
    claim(images)
    images = images.rename(tmp_path / "moved")
    claim(images)
    (images / "a/0.png").write_bytes((images / "b/0.png").read_bytes())
    with pytest.raises(InputError, match=r"data, from .*moved, was not the same"):
        claim(images)


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    for out in (tmp_path, tmp_path / "results.csv"):
        with pytest.raises(InputError, match="not a run folder"):
            run(TINY, out)
    assert contents(tmp_path) == {"results.csv": b"mine"}


def test_two_drivers_cannot_hold_one_folder(tmp_path):
    with pipeline.opened(TINY, tmp_path), pytest.raises(InputError, match="another multiswag"):
        run(TINY, tmp_path)


def test_a_library_that_is_not_installed_is_left_out_of_the_versions(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.store.folder.LIBRARIES", ("not-installed", "torch"))
    with pipeline.opened(TINY, tmp_path):
        (versions,) = RunFolder(tmp_path).record["versions"]
    assert list(versions) == ["python", "multiswag", "torch"]


def test_a_newer_format_is_refused(finished):
    record = json.loads((finished / "run.json").read_text())
    assert (record["format"], record["versions"][0]["multiswag"][0]) == (FORMAT, "0")
    (finished / "run.json").write_text(json.dumps(record | {"format": FORMAT + 1}))
    with pytest.raises(InputError, match="upgrade multiswag"):
        run(TINY, finished)


@pytest.mark.parametrize(
    "name",
    ["run.json", "members/001/swag.safetensors"],
)
def test_a_damaged_file_is_named(finished, name):
    (finished / name).write_bytes((finished / name).read_bytes()[:-20])
    with pytest.raises(InputError, match=f"{name} .*damaged"):
        run(TINY, finished)


@pytest.mark.parametrize(
    ("overrides", "stale"),
    [
        ({"resources.workers": 1, "ensemble.members": 1}, []),
        ({"swag.scale": 1.0}, ["multiswag"]),
        ({"evaluate.samples": 8}, ["multiswag"]),
        ({"evaluate.severities": [2, 5]}, TINY.ensemble.methods),
    ],
)
def test_a_prediction_is_kept_only_while_its_settings_hold(finished, overrides, stale):
    with pipeline.opened(TINY.override(overrides), finished) as steps:
        assert [m for m in TINY.ensemble.methods if not steps.folder.has_prediction(m, 0)] == stale


def test_a_prediction_of_another_posterior_is_not_kept(finished):
    (finished / "members/001/swag.safetensors").replace(finished / "members/000/swag.safetensors")
    assert not RunFolder(finished).has_prediction("multiswag", 0)


def test_members_that_are_not_trained_cannot_be_evaluated_and_nothing_changes(finished):
    before = contents(finished)
    with pytest.raises(InputError, match=r"not trained \(2, 3\)"):
        pipeline.opened(TINY.override({"ensemble.members": 4}), finished, trained=True).__enter__()
    assert contents(finished) == before


def test_a_damaged_prediction_counts_as_absent(finished):
    path = finished / "members/000/predictions/multiswa.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    assert not RunFolder(finished).has_prediction("multiswa", 0)


def test_a_finished_run_does_not_need_its_pretraining(reference, finished):
    (finished / "members/000/pretrain.safetensors").unlink()
    pd.testing.assert_frame_equal(run(TINY, finished), pd.read_csv(reference / "results.csv"))


@pytest.mark.slow_cases
@pytest.mark.parametrize("name", ["checkpoints/swag.safetensors", "pretrain.safetensors"])
@pytest.mark.parametrize("at", [3, 40, -1])
def test_a_flipped_bit_in_what_training_resumes_from_is_named(tmp_path, name, at):
    with pipeline.opened(TINY.override({"train.checkpoint_seconds": 0}), tmp_path) as steps:
        train_here(steps, 0, stop=lambda report: report.phase == "swag" and report.checkpoint)
        if name == "pretrain.safetensors":  # It is read only if there is no checkpoint.
            steps.folder.checkpoint_path(0, "swag").unlink()
        content = bytearray((tmp_path / "members/000" / name).read_bytes())
        content[at] ^= 0x80
        (tmp_path / "members/000" / name).write_bytes(content)
        with pytest.raises(InputError, match=f"{name} .*damaged.*delete it"):
            train_here(steps, 0)


@pytest.mark.parametrize(
    ("old", "new"), [(b'"F32"', b'"I32"'), (b'snapshots\\": 4', b'snapshots\\": 5')]
)
def test_damage_that_leaves_a_header_readable_is_named(finished, old, new):
    path = finished / "members/000/swag.safetensors"
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with pytest.raises(InputError, match=r"swag\.safetensors is damaged"):
        RunFolder(finished).read_posterior(0, "swag")


def test_a_record_that_lacks_a_key_is_named(finished):
    (finished / "run.json").write_text((finished / "run.json").read_text().replace("kind", "kinb"))
    with pytest.raises(InputError, match=r"run\.json is damaged"):
        run(TINY, finished)


def test_results_that_were_cut_short_are_named_and_written_again(reference, finished):
    lines = (finished / "results.csv").read_bytes().splitlines()
    (finished / "results.csv").write_bytes(b"\r\n".join([*lines, b""]))
    assert len(RunFolder(finished).read_results()[0]) == len(lines) - 1
    (finished / "results.csv").write_bytes(b"\n".join(lines[:-7]))
    with pytest.raises(InputError, match=r"results\.csv is damaged"):
        RunFolder(finished).read_results()
    run(TINY, finished)
    assert contents(finished, "*.csv") == contents(reference, "*.csv")


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """Gives a format's files, which it unpacks once. Tests must not change them."""

    @cache
    def unpack(number):
        archive = Path(__file__).parents[2] / f"fixtures/format-{number}.tar.xz"
        shutil.unpack_archive(archive, out := tmp_path_factory.mktemp("format"), filter="data")
        return out

    return unpack


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, unpacked, tmp_path):
    """A run and a search as the last release of that format wrote them, less their reports.

    From format 4 there is also `table`, a regression on `birds.csv`.
    """
    return shutil.copytree(unpacked(request.param), tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("step", "name", "table"), [("run", "run", "results.csv"), ("tune", "search", "trials.csv")]
)
def test_each_format_opens_whole_and_trains_nothing(stored, command, step, name, table):
    folder = stored / name
    trained, scores = contents(folder / "members/000", "[aps]*.*"), pd.read_csv(folder / table)
    assert command("status", folder, "--verify")[0] == 0
    assert command("report", folder)[0] == 0
    if step == "run":
        lacking = format_of(folder) < 4
        assert ("from an earlier version" in (folder / "report.html").read_text()) == lacking
        with pipeline.opened(RunFolder(folder).experiment, folder, trained=True) as steps:
            evaluate_here(steps)
    assert command(step, folder / "experiment.toml", "--out", folder)[0] == 0
    assert contents(folder / "members/000", "[aps]*.*") == trained
    now = as_in(pd.read_csv(folder / table), scores)[: len(scores)]
    pd.testing.assert_frame_equal(now, scores, rtol=1e-3, atol=1e-5)
    assert format_of(folder) == FORMAT


@pytest.mark.parametrize("stored", [7], indirect=True)
def test_a_new_seed_of_an_old_run_is_its_repeat(stored):
    run(Experiment.load(stored / "run/experiment.toml", LOCAL | {"seed": 1}), stored / "next")
    assert [one.group for one in Comparison([stored / "run", stored / "next"]).runs] == ["", ""]


def test_training_of_each_format_is_reused_and_goes_on(stored):
    best = Experiment.load(stored / "search/best.toml", {"ensemble.methods": ["deep_ensemble"]})
    with pipeline.opened(best, stored / "new") as steps:
        assert "reuses pretrain" in next(reuse_phases(steps.plan, steps.folder, {})).text
        train_here(steps, 0)
    before, after = (pd.read_csv(stored / f"new/members/000/{p}.csv") for p in steps.plan.recipes)
    assert after["loss"].iloc[0] < before["loss"].iloc[-1]


def test_a_run_of_each_format_is_exported_with_the_numbers_it_stored(stored):
    folder = RunFolder(stored / "run")
    pixels = pipeline.prepare(folder.experiment)[1].splits["test"].pixels
    found = Predictor.load(export(folder.path, stored / "model")).predict(pixels)
    scored = files.read(folder.prediction_path("multiswag", 0), "prediction")[0]["test"]
    expected = scored["log_mean"][: len(pixels)].exp()
    torch.testing.assert_close(found.mean.float(), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("stored", [7, 9], indirect=True)
@pytest.mark.parametrize("evaluated_again", [False, True])
def test_an_old_runs_export_is_calibrated_on_its_own_draws(stored, evaluated_again):
    """The stored predictions are changed, since a GPU would have drawn other weights."""
    folder = RunFolder(shutil.copytree(stored / "run", stored / "from-a-gpu"))
    groups, metadata = files.read(path := folder.prediction_path("multiswag", 0), "prediction")
    groups["test"]["log_mean"] = (2 * groups["test"]["log_mean"]).log_softmax(dim=1)
    path.write_bytes(files.encode("prediction", groups, metadata))
    if evaluated_again:
        run(folder.experiment.override(LOCAL), folder.path)
    found, expected = (
        Predictor.load(export(one, f"{one}-model")) for one in (folder.path, stored / "run")
    )
    assert found.bundle.fitted_entries() == expected.bundle.fitted_entries()


def format_of(folder):
    return json.loads((folder / "run.json").read_bytes())["format"]


def on_birds(stored):
    return Experiment(
        data={"source": stored / "birds.csv", "target": "grams"},
        train={"epochs": 20, "weight_decay": 0.01},
        swag={"epochs": 4, "rank": 2, "branchout": "fc"},
        ensemble={"members": 1, "methods": ["multiswag"]},
        evaluate={"samples": 3, "branchouts": [], "surface_points": 0},
    )


@pytest.mark.slow_cases
@pytest.mark.parametrize(
    ("stored", "beta", "lr"),
    [
        (4, 0, 0.003),
        (5, 0.5, 0.01),
        (6, 0.5, 0.01),
        *((at, 0.5, 0.01) for at in range(7, FORMAT + 1)),
    ],
    indirect=["stored"],
)
def test_a_regression_keeps_the_loss_and_rate_that_it_began_with(stored, beta, lr):
    """The experiment is the user's own, which leaves both to the defaults."""
    folder = stored / "table"
    given = on_birds(stored)
    if format_of(folder) >= 7:  # By then it was no longer the default.
        given = given.override({"model.name": "mlp", "resources.engine": "local"})
    scores = pd.read_csv(folder / "results.csv")
    if format_of(folder) == 7:  # It left a test row out, which now counts.
        scores = scores.query("metric == 'validation_nll'").reset_index(drop=True)
    for _ in range(2):
        pd.testing.assert_frame_equal(
            as_in(run(given, folder), scores), scores, rtol=1e-3, atol=1e-5
        )
        train = RunFolder(folder).experiment.train
        assert (train.beta_nll, train.lr) == (beta, lr)
    # A new folder gets today's defaults, so it must be given the old ones to reuse the training.
    fresh = pipeline.prepare(given.override({"reuse": [folder]}))[0].experiment
    assert fresh.train.beta_nll == 0.5
    outliers = RunFolder(folder).experiment.data.keep_outliers
    old = {"model.name": "mlp", "train.beta_nll": beta, "data.keep_outliers": outliers}
    given = given.override(old)
    tune_here(given.override({"reuse": [folder], "tune.scale": [0.5]}), stored / "tuned")
    assert "reuses pretrain, swag" in (stored / "tuned/run.log").read_text()
    with pipeline.opened(given.override({"reuse": [folder]}), stored / "new") as steps:
        assert (
            "reuses pretrain, swag"
            in next(reuse_phases(steps.plan, steps.folder, {"swag": lr / 2})).text
        )
    birds = pd.read_csv(stored / "birds.csv")
    found = Predictor.load(export(folder, stored / "model")).predict(birds)
    assert found.mean.numpy() == pytest.approx(birds["grams"], rel=0.5)


def test_a_folder_in_reuse_that_cannot_be_read_is_named_with_the_cause(finished, tmp_path_factory):
    (finished / "run.json").write_text("{")
    out = tmp_path_factory.mktemp("new")
    with pipeline.opened(TINY.override({"reuse": [finished]}), out) as steps:
        (said,) = reuse_phases(steps.plan, steps.folder, {})
    assert said.text.startswith(f"Nothing to reuse: {finished}/run.json is damaged")


def test_weights_are_reused_although_their_history_is_gone(finished, tmp_path_factory):
    (finished / "members/000/pretrain.csv").unlink()
    out = tmp_path_factory.mktemp("new")
    with pipeline.opened(TINY.override({"reuse": [finished]}), out) as steps:
        steps.train()
    weights = "members/000/pretrain.safetensors"
    assert (out / weights).read_bytes() == (finished / weights).read_bytes()
    assert [len(steps.folder.history(member, "pretrain")) for member in range(2)] == [0, 2]
