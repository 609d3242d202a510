"""A search's winners are calibrated as if other rows had picked them."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from members.evaluation.calibration import conformal
from members.evaluation.calibration.cross_fitting import RowScores, folds
from multiswag import Predictor, export
from orchestrator import Experiment, pipeline, run, tune
from orchestrator.analysis.predictions import StoredPredictions
from orchestrator.coordinator.reuse import reuse_gaps
from orchestrator.search.outcome import Row
from orchestrator.search.selection import select
from orchestrator.store import archiving
from orchestrator.store.choices import GAPS_FILE, read_gaps
from orchestrator.store.folder import Folder
from orchestrator.store.runs import RunFolder
from orchestrator.store.searches import SearchFolder
from tests.orchestrator.cases import LOCAL, contents, on_table
from tests.orchestrator.search.test_any_setting import counting

pytestmark = pytest.mark.usefixtures("no_ray")

RATES, SCALES, ROWS = [0.002, 0.005, 0.01], [0.5, 4.0], 30
METHODS = ["multiswag", "multiswa"]


@pytest.fixture(autouse=True, scope="module")
def no_reports():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("orchestrator.search.tuning.write_search_report", lambda folder: None)
        patch.setattr(pipeline, "report_files", lambda folder: {})
        yield


@pytest.fixture(scope="module")
def finished_search(tmp_path_factory):
    """A search on a target that is mostly noise, so that the folds disagree about the winner."""
    root = tmp_path_factory.mktemp("noise")
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(125, 4)), columns=[*"abcy"])
    settings = {"train.epochs": 2, "ensemble": {"members": 1, "methods": METHODS}}
    settings |= {"evaluate.calibration_rows": 0}
    settings["tune"] = {"lr": RATES, "scale": SCALES, "early_stop": False}
    experiment = on_table(root, table, validation_fraction=0.3).override(settings | LOCAL)
    tune(experiment, root / "search")
    return experiment, root / "search"


@pytest.fixture
def search(finished_search, tmp_path):
    return SearchFolder(shutil.copytree(finished_search[1], tmp_path / "search"))


def gap_by_hand(search, method):
    """Pick MultiSWAG's settings without each fold, and score `method` on that fold."""

    def scores(name, lr, scale):
        rows = search.read_trial(f"swag-{lr}").scores
        slices = (row["slice"] for row in rows if row["method"] == name)
        one = next(one for one in slices if one.get("swag.scale", scale) == scale)
        return torch.stack(search.read_row_scores(f"swag-{lr}", name, one))

    def winner(rows):
        tried = [(lr, scale) for lr in RATES for scale in SCALES]
        return min(tried, key=lambda one: scores("multiswag", *one)[0, rows].mean())

    held_out = [scores(method, *winner(torch.arange(ROWS) % 5 != fold)) for fold in range(5)]
    crossed = torch.stack([held_out[row % 5][:, row] for row in range(ROWS)], dim=1)
    return crossed - scores(method, *winner(slice(None)))


def gap_of(experiment, out):
    """Return MultiSWAG's gap in a run of the experiment, without training it."""
    with pipeline.opened(experiment, out) as steps:
        reuse_gaps(steps.folder)
    return steps.folder.optimism("multiswag", ROWS)


def test_the_best_of_many_equals_covers_only_when_cross_fitted():
    """Each candidate's errors are standard normal, so a threshold t covers erf(t / √2)."""
    generator, sizes = torch.Generator().manual_seed(0), torch.ones(39, dtype=torch.int64)
    spec = SimpleNamespace(to_minimise=lambda m: m["nll"], variant=SimpleNamespace(cost=len))
    thresholds = []
    for _ in range(100):
        errors = torch.randn(50, 39, generator=generator).abs()
        scores = [RowScores(one.square() / 2, one) for one in errors]
        subsets = [slice(None), *(~fold for fold in folds(sizes))]
        means = torch.stack([errors[:, rows].square().mean(1) for rows in subsets], dim=1)
        rows = [
            Row(spec, one, {}, {"nll": whole}, "scored", [{"nll": nll} for nll in partial])
            for one, (whole, *partial) in zip(scores, means.tolist(), strict=True)
        ]
        selection = select(rows, Row.places)
        own = selection.winner.record
        crossed = own.plus(selection.optimism(lambda row: row.record, sizes))
        thresholds.append([conformal.quantile(one.conformal, 0.95) for one in (own, crossed)])
    plain, cross_fitted = torch.erf(torch.tensor(thresholds) / 2**0.5).mean(0).tolist()
    assert plain < 0.9 and 0.935 < cross_fitted < 0.965


def test_a_winners_run_and_export_add_the_gap_and_outlive_the_search(search, tmp_path):
    expected = {method: gap_by_hand(search, method) for method in METHODS}
    own = {gap.method: gap for gap in reversed(read_gaps(search))}["multiswa"]
    best, folder = Experiment.load(search.best), RunFolder(tmp_path / "run")
    assert own.settings != {"swag.lr": best.swag.lr}, "MultiSWA should have another winner"
    run(best, folder.path)
    shutil.rmtree(search.path)
    for method, gap in expected.items():
        assert gap.any()
        torch.testing.assert_close(torch.stack(folder.optimism(method, ROWS)), gap)
    assert folder.optimism("multiswag_temp", ROWS).nll.equal(expected["multiswag"][0])
    assert folder.optimism("multiswag", ROWS + 1) is None

    plan, data = pipeline.prepare(best, folder)
    stored = StoredPredictions(plan, data, folder, [0])
    (held,) = stored.source.on_validation("multiswag")
    plain = held.conformal_scores(data.targets("validation", ROWS))
    crossed = plain + expected["multiswag"][1]
    torch.testing.assert_close(stored.calibrating("multiswag").scores.conformal, crossed.double())
    assert abs(crossed.max() - plain.max()) > 0.001
    predictor = Predictor.load(export(folder.path, tmp_path / "model", method="multiswag"))
    assert predictor.calibration.threshold == pytest.approx(float(crossed.max()), abs=1e-4)


@pytest.mark.parametrize("change", [{"seed": 1}, {"swag.scale": 0.7}, {"swag.lr": 0.003}])
def test_other_rows_or_settings_get_no_gap(search, tmp_path, change):
    assert gap_of(Experiment.load(search.best, change), tmp_path / "run") is None
    assert not (tmp_path / "run" / GAPS_FILE).exists()


def test_a_run_that_leaves_the_winners_scale_loses_the_gap(search, tmp_path):
    best = Experiment.load(search.best)
    assert gap_of(best, tmp_path / "run")
    assert gap_of(best.override({"swag.scale": 0.7}), tmp_path / "run") is None


def test_a_search_fetched_without_weights_keeps_its_gaps(finished_search, search, tmp_path):
    archiving.pack(search.path, tmp_path, weights=False, held={})
    archiving.unpack([(tmp_path / "0").read_bytes()], tmp_path / "fetched")
    shutil.rmtree(search.path)
    tune(finished_search[0], tmp_path / "fetched")
    assert gap_of(Experiment.load(tmp_path / "fetched/best.toml"), tmp_path / "run").nll.any()


@pytest.mark.parametrize("recorded", [True, False])
def test_trials_of_other_rows_are_scored_again_without_training(
    finished_search, search, monkeypatch, recorded
):
    path = search.path / f"trials/swag-{RATES[0]}.json"
    trial = json.loads(path.read_text())
    for row in trial["scores"]:
        row["metrics"]["nll"] = -9.0
    if recorded:
        trial["validation"] = "other rows"
    else:  # As format 7 left it.
        del trial["validation"]
        search.record["data"]["digests"]["validation"] = "other rows"
        search._save(search.record | {"format": 7})
        monkeypatch.setattr(Folder, "check_same", lambda *_: None)
    path.write_text(json.dumps(trial))
    steps = counting(monkeypatch)
    tune(finished_search[0], search.path)
    assert not steps
    assert contents(search.path, "trials*.csv") == contents(finished_search[1], "trials*.csv")
