"""A finished run exports without its data, and never with a calibration that is out of date."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

from members import Calibration, Predictor
from members.deploy import drift
from members.deploy.abstention import RiskCurve
from members.errors import InputError
from orchestrator import export, pipeline
from orchestrator.store.records import Failure
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import LOCAL, TINY, birds, contents, on_table, run_here, write_images
from tests.orchestrator.evaluator.test_summaries import summarise_everything
from tests.orchestrator.notebooks import Kernel
from tests.orchestrator.pipeline.test_python_objects import CELLS, quick
from tests.orchestrator.pipeline.test_targets import TAGS, houses

METHODS = ["multiswag", "multiswag_temp", "laplace", "mc_dropout"]
QUICK = {"train.epochs": 3, "swag.epochs": 3, "swag.lr": 0.002, "swag.scale": 0.5, "swag.window": 2}
PARTS = np.resize(["train", "train", "validation", "validation", "test"], 300)


@pytest.fixture(scope="module", autouse=True)
def _no_pages():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "report_files", lambda folder: {})
        yield


def finished(root, table, settings, **data):
    """Run, and move the table to moved.csv."""
    run_here(on_table(root, table, **data).override(QUICK | settings), root / "run")
    (root / "birds.csv").rename(root / "moved.csv")
    return root


@pytest.fixture(scope="module")
def weighed(tmp_path_factory):
    root, table = tmp_path_factory.mktemp("weighed"), birds(300).assign(part=PARTS)
    settings = {"ensemble.methods": METHODS, "ensemble.min_members": 1}
    return finished(root, table, settings, target="grams", split_column="part")


@pytest.fixture
def run(weighed, tmp_path):
    return shutil.copytree(weighed / "run", tmp_path / "run")


def with_data(root):
    return {"data.source": root / "moved.csv"}


def predicted_again(root, tmp_path, method=None):
    """Export a copy of the run that has only its weights, as a run that was only trained has."""
    stored = shutil.ignore_patterns("export.json", "draws", "predictions", "refits")
    bare = shutil.copytree(root / "run", tmp_path / "bare", ignore=stored)
    return export(bare, tmp_path / "again", method=method, overrides=with_data(root))


def assert_alike(found, expected):
    """Compare JSON values, with numbers equal to rounding."""

    def parts(values):
        text, number = json.dumps(values), r"-?\d+\.\d+(?:e[-+]\d+)?|-?\d+e[-+]\d+"
        return re.sub(number, "", text), list(map(float, re.findall(number, text)))

    assert parts(found)[0] == parts(expected)[0]
    assert parts(found)[1] == pytest.approx(parts(expected)[1], rel=1e-4, abs=1e-6)


def manifest(model):
    return json.loads((model / "predictor.json").read_text())


def assert_describes(predictor, rows, targets=None):
    """Check the drift test and abstention against the predictor's own answers for those rows."""
    bundle, prediction = predictor.bundle, predictor.predict(rows)
    (encoded,) = bundle.preprocessing.chunks(rows, len(rows))[0]
    measures = predictor.drift_measures(torch.from_numpy(encoded), prediction)
    expected = drift.Reference.fit(bundle.reference.names, measures)
    assert_alike([bundle.reference.cuts, bundle.reference.below], [expected.cuts, expected.below])
    if targets is not None:
        known = (targets.view(len(rows), -1) >= 0).all(dim=1)
        risks = RiskCurve.fit(prediction[known], targets[known], bundle.likelihood)
        assert_alike(vars(bundle.risks), vars(risks))


@pytest.mark.parametrize("method", [None, *METHODS])
def test_it_gives_the_predictor_that_the_data_gives(weighed, tmp_path, method):
    model = export(weighed / "run", tmp_path / "model", method=method)
    again = predicted_again(weighed, tmp_path, method)
    assert contents(model / "weights") == contents(again / "weights") != {}
    assert_alike(manifest(model), manifest(again))
    predictor, rows = Predictor.load(model), birds(300)[PARTS == "validation"]
    targets = torch.tensor(rows["grams"].to_numpy())
    assert_describes(predictor, rows, targets)
    if not predictor.bundle.temperature:  # A temperature's threshold is cross-fitted.
        fitted = Calibration.fit(predictor.predict(rows), targets, 0.95)
        assert predictor.calibration.threshold == pytest.approx(fitted.threshold, rel=1e-4)


def test_the_command_takes_its_options_after_cleaning(run, command):
    assert command("clean", run, "--yes")[0] == 0
    options = "--method", "best", "--abstain", 1e4, "--set", "resources.workers=1"
    status, printed, said = command("export", run, "--out", "model", *options)
    assert (status, "it answers 100% of the validation rows" in printed) == (0, True), said


@pytest.mark.parametrize("names", [["heat", "cost"], ["heat", "z"], TAGS, TAGS[:2]], ids=str)
def test_several_targets_are_measured_by_whole_rows_even_if_some_are_missing(tmp_path, names):
    table = houses(300).assign(part=PARTS, wide=lambda rows: (rows["z"] > 0) * 1)
    table = table[["x", "street", "part", *names]]
    settings = {"ensemble.methods": ["multiswag_temp"]}
    finished(tmp_path, table, settings, target=names, split_column="part")
    predictor = Predictor.load(export(tmp_path / "run", tmp_path / "model"))
    rows = table[PARTS == "validation"]
    labels = torch.tensor(rows[names].fillna(-100).to_numpy(int)) if "big" in names else None
    assert_describes(predictor, rows, labels)


def test_folds_and_backtests_calibrate_as_they_do_with_the_data(tmp_path):
    table = houses(300)[["x", "w", "heat"]].assign(day=pd.date_range("2020-01-01", periods=300))
    settings = {"ensemble.methods": ["multiswa"], "ensemble.members": 1}
    settings |= {"evaluate.calibration_rows": 50, "data.features": "full"}
    finished(tmp_path, table, settings, target="heat", time="day", weight="w")
    found = manifest(export(tmp_path / "run", tmp_path / "model"))
    assert found["bounds"]["later"] and found["risks"]["rows"] > found["reference"]["rows"]
    assert_alike(found, manifest(predicted_again(tmp_path, tmp_path)))


def test_a_summarised_run_calibrates_from_its_summaries(tmp_path, monkeypatch):
    summarise_everything(monkeypatch)
    table, settings = birds(300).assign(part=PARTS), {"ensemble.methods": ["multiswag"]}
    finished(tmp_path, table, settings, target="kind", split_column="part")
    found = manifest(export(run := tmp_path / "run", tmp_path / "model"))
    one = with_data(tmp_path) | {"ensemble.members": 1}
    alone = Predictor.load(export(run, tmp_path / "one", method="multiswag", overrides=one))
    rows = table[PARTS == "validation"]
    labels = torch.tensor(list(map(alone.classes.index, rows["kind"])))
    fitted = Calibration.fit(prediction := alone.predict(rows), labels, 0.95)
    assert alone.calibration.threshold == pytest.approx(fitted.threshold, rel=1e-4)
    # Summaries are float32, so a row this near a cut point may count on either side of it.
    reference, near = alone.bundle.reference, 3e-7
    own = np.sort(drift.of_prediction(prediction).T.astype(float))
    for values, cuts, below in zip(own, reference.cuts[-2:], reference.below[-2:], strict=True):
        least, most = (values.searchsorted(np.add(cuts, by)) for by in (-near, near))
        assert len(cuts) > 10 and (least <= below).all() and (below <= most).all()
    shutil.move(run / "summaries", tmp_path)
    expected = manifest(predicted_again(tmp_path, tmp_path))
    for key in ("temperature", "risks"):
        assert_alike(found[key], expected[key])
    shutil.move(tmp_path / "summaries", run)
    monkeypatch.setattr("orchestrator.deploy.export_calibration.SummarisePart", pytest.fail)
    other = with_data(tmp_path) | {"evaluate.coverage": 0.8}
    assert (
        Predictor.load(export(run, tmp_path / "other", overrides=other)).calibration.coverage == 0.8
    )


def test_a_summarised_run_exports_a_temperature_for_each_member(tmp_path, monkeypatch):
    summarise_everything(monkeypatch)
    settings = {"ensemble.methods": ["deep_ensemble_temp"], "evaluate.pooled_temperature": False}
    finished(tmp_path, birds(300).assign(part=PARTS), settings, target="kind", split_column="part")
    found = manifest(export(tmp_path / "run", tmp_path / "model"))
    results = pd.read_csv(tmp_path / "run/results.csv").query("metric == 'temperature'")
    assert found["temperature"] == pytest.approx(results["value"].iloc[-1], rel=1e-3)
    predictor, rows = Predictor.load(tmp_path / "model"), birds(300)
    assert not predictor.drift(rows)
    assert [one.measure for one in predictor.drift(rows.assign(grams=1e4))] == ["grams"]


@pytest.mark.parametrize(
    "changes",
    [
        {"evaluate.samples": 2},
        {"evaluate.calibration_rows": 100},
        {"ensemble.methods": ["multiswag_temp"]},
    ],
    ids=str,
)
def test_a_summarised_run_calibrates_other_settings_as_a_whole_one_does(
    tmp_path, monkeypatch, changes
):
    settings, found = {"ensemble.methods": ["multiswag"], "evaluate.pooled_temperature": False}, []
    for root in (tmp_path / "whole", tmp_path / "summarised"):
        root.mkdir()
        finished(root, birds(300), settings, target="kind")
        model = export(root / "run", root / "model", overrides=with_data(root) | changes)
        calibration = Predictor.load(model).calibration
        found.append([calibration.threshold, manifest(model)["temperature"] or 1])
        summarise_everything(monkeypatch)
        monkeypatch.setattr("orchestrator.deploy.export_calibration.average_draws", pytest.fail)
    assert found[1] == pytest.approx(found[0], rel=1e-3)


def test_the_folder_gains_no_rows_target(weighed):
    text = (weighed / "run/export.json").read_text()
    numbers = {round(float(one), 2) for one in re.findall(r"\b\d{4}\.\d+", text)}
    assert numbers and len(numbers & set(birds(300)["grams"])) <= 2  # By chance.


def gain_a_member(run, root):
    settings = RunFolder(run).experiment.override(with_data(root) | {"ensemble.members": 3})
    with pipeline.opened(settings.override(LOCAL), run) as steps:
        steps.train()
    RunFolder(run).record_settings({"data.source": root / "birds.csv"})


def lose_a_member(run, root):
    RunFolder(run).write_failures({0: Failure("swag", True, "it diverged")})


def swap_a_member(run, root):
    shutil.copy(run / "members/000/swag.safetensors", run / "members/001")


def gain_draws(run, root):
    RunFolder(run).record_settings({"evaluate.samples": 5})


def edit_the_facts(run, root):
    (path := run / "export.json").write_text(path.read_text().replace('"draws":3', '"draws":2'))


def cut_the_facts(run, root):
    (path := run / "export.json").write_bytes(path.read_bytes()[:100])


def lose_the_facts(run, root):
    (run / "export.json").unlink()


@pytest.mark.parametrize(
    ("change", "reason", "draws"),
    [
        (gain_a_member, "calibrated with ensemble.members = 2, not 3", 9),
        (lose_a_member, "members have changed", 3),
        (swap_a_member, "members have changed", 6),
        (gain_draws, "calibrated with evaluate.samples = 3, not 5", 10),
        (edit_the_facts, "export.json, which holds the run's calibration, is damaged", 6),
        (cut_the_facts, "is damaged", 6),
        (lose_the_facts, "has no export.json", 6),
    ],
)
def test_after_a_change_it_says_why_it_needs_the_data(
    weighed, run, tmp_path, change, reason, draws
):
    change(run, weighed)
    with pytest.raises(InputError, match=f"{reason}.*--set data.source.*submit export.*birds.csv"):
        export(run, tmp_path / "model")
    predictor = Predictor.load(export(run, tmp_path / "model", overrides=with_data(weighed)))
    assert predictor.bundle.draws == draws
    assert_describes(predictor, birds(300)[PARTS == "validation"])


def test_a_calibration_for_other_held_out_rows_is_not_used(run, tmp_path):
    digest = RunFolder(run).record["data"]["digests"]["validation"]
    (path := run / "run.json").write_text(path.read_text().replace(digest, digest[::-1]))
    with pytest.raises(InputError, match="data or choices have changed"):
        export(run, tmp_path / "model")


def test_other_settings_need_the_data_until_the_run_is_evaluated_with_them(weighed, run, tmp_path):
    more = {"evaluate.samples": 4, "evaluate.coverage": 0.8}
    with pytest.raises(InputError, match=r"evaluate\.samples = 3, not 4"):
        export(run, tmp_path / "model", overrides=more)
    moved = {"data.source": shutil.copy(weighed / "moved.csv", tmp_path)}
    before = export(run, tmp_path / "before", method="laplace", overrides=more | moved)
    run_here(RunFolder(run).experiment.override(more | moved), run)
    (tmp_path / "moved.csv").unlink()
    after = manifest(export(run, tmp_path / "after", method="laplace"))
    assert (len(after["shares"][0]), after["calibration"]["coverage"]) == (4, 0.8)
    assert_alike(after, manifest(before))


def test_laplace_needs_the_data_only_if_its_draws_are_damaged(weighed, run, tmp_path):
    (path := run / "draws/laplace-001.safetensors").write_bytes(path.read_bytes()[:-1] + b"!")
    with pytest.raises(InputError, match=r"fitted on training rows, and .*laplace-001"):
        export(run, tmp_path / "model", method="laplace")
    model = export(run, tmp_path / "model", method="laplace", overrides=with_data(weighed))
    assert contents(model) == contents(
        export(weighed / "run", tmp_path / "whole", method="laplace")
    )


def test_only_a_refresh_of_batch_norm_needs_the_images(tmp_path):
    images = write_images(tmp_path / "images", {"a": 15, "b": 15})
    settings = {"data": {"source": images}, "evaluate.shifts": [], "ensemble.members": 1}
    run_here(TINY.override(settings | QUICK | {"swag.window": None}), run := tmp_path / "run")
    moved = {"data.source": images.rename(tmp_path / "moved")}
    assert Predictor.load(export(run, tmp_path / "plain", method="deep_ensemble")).bundle.reference
    with pytest.raises(InputError, match="batch norm, which multiswag refreshes on training rows"):
        export(run, tmp_path / "model")
    assert Predictor.load(export(run, tmp_path / "model", overrides=moved)).bundle.draws == 7


def test_a_notebooks_network_is_written_without_its_datasets(monkeypatch, tmp_path):
    kernel = Kernel(monkeypatch, *CELLS)
    run_here(quick(kernel.rows, kernel.build), run := tmp_path / "run")
    monkeypatch.setattr("orchestrator.deploy.exported_run.data_of", pytest.fail)
    assert "class Net" in (export(run, tmp_path / "model") / "code/notebook.py").read_text()
    other = {"model.name": Kernel(monkeypatch, *CELLS, "SLOPE = 0.5").build}
    with pytest.raises(InputError, match="has changed since"):
        export(run, tmp_path / "other", overrides=other)
