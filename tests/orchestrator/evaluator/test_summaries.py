"""Runs that keep only summaries of their rows, against the same runs with whole predictions."""

import itertools
import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from members import Posterior
from members.errors import InputError, MultiswagError
from members.likelihoods import summaries
from orchestrator import run
from orchestrator.analysis.predictions import StoredPredictions
from orchestrator.coordinator import session
from orchestrator.coordinator.disk import DiskUse
from orchestrator.costs import estimate
from orchestrator.evaluator import summarising
from orchestrator.evaluator.summarising import SummarisePart
from orchestrator.pipeline import prepare
from orchestrator.report.status import Status
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import (
    EVERY_METHOD,
    LOCAL,
    SEARCH,
    TINY,
    birds,
    contents,
    on_table,
    run_here,
    tune_here,
)
from tests.orchestrator.data.custom.programs import TAGGER, own

KEYS = ["method", "members", "samples", "shift", "severity", "metric"]
EMPTY = "ece_log|roc_auc|average_precision|wasserstein"


def summarise_everything(patch):
    patch.setattr(summaries, "FEW_CLASSES", 0)
    patch.setattr(summaries, "MOST_RANKED_VALUES", 0)
    patch.setattr(summarising, "PART_BATCHES", 8)


@pytest.fixture
def summarised(monkeypatch):
    summarise_everything(monkeypatch)


def without_predictions(folder, out):
    return shutil.copytree(folder, out, ignore=shutil.ignore_patterns("predictions"))


@pytest.fixture(scope="module")
def small(reference, tmp_path_factory):
    """The reference run's members, scored from summaries. Tests must not change it."""
    out = without_predictions(reference, tmp_path_factory.mktemp("summarised") / "run")
    with pytest.MonkeyPatch.context() as patch:
        summarise_everything(patch)
        run_here(TINY, out)
    return out


def assert_alike(found, expected, where=""):
    """Compare JSON values, but for the entries that need every class's probability."""
    if isinstance(expected, dict):
        lacking = ("log_bins", "beta_cases", "interval", "recalibrated", "set")
        kept = pd.Series([k for k in expected if k not in lacking], dtype=str)
        for key in kept[~kept.str.match(EMPTY)]:
            assert_alike(found[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, list):
        for at, pair in enumerate(zip(found, expected, strict=True)):
            assert_alike(*pair, f"{where}/{at}")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, abs=2e-4, rel=2e-4), where
    else:
        assert found == expected, where


def assert_same_scores(summarised, whole):
    assert not list(summarised.glob("members/*/predictions"))
    found, expected = (pd.read_csv(one / "results.csv") for one in (summarised, whole))
    pd.testing.assert_frame_equal(found[KEYS], expected[KEYS])
    is_empty = found["metric"].str.match(EMPTY)
    assert found["value"][is_empty].isna().all()
    pd.testing.assert_frame_equal(found[~is_empty], expected[~is_empty], atol=2e-4, rtol=2e-4)
    assert_alike(*(json.loads((one / "analysis.json").read_text()) for one in (summarised, whole)))


def test_every_method_scores_as_with_whole_predictions(every_method, summarised, tmp_path):
    run_here(EVERY_METHOD, out := without_predictions(every_method, tmp_path / "run"))
    assert_same_scores(out, every_method)


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        ({"weight": "grams"}, {"evaluate.pooled_temperature": False, "ensemble.members": 3}),
        (
            {"time": "grams"},
            {"evaluate.calibration_rows": 60, "evaluate.class_conditional": True},
        ),
    ],
    ids=["weighted, each member tempered", "by time, with folds"],
)
@pytest.mark.slow_cases
def test_a_table_chooses_and_scores_as_with_whole_predictions(
    data, settings, tmp_path, monkeypatch
):
    table = birds(240).assign(wing=lambda rows: rows["wing"] + np.arange(240) % 7 * 2)
    experiment = on_table(
        tmp_path, table, target="kind", validation_fraction=0.15, **data
    ).override(
        {"ensemble.methods": ["deep_ensemble_temp", "multiswag", "multiswag_temp"]}
        | {"train.epochs": 8, "evaluate.samples": 6, "evaluate.coverage": 0.8}
        | settings
    )
    run_here(experiment, whole := tmp_path / "whole")
    summarise_everything(monkeypatch)
    run_here(experiment, out := tmp_path / "summarised")
    assert_same_scores(out, whole)
    tried = [RunFolder(one).read_choice().tried for one in (out, whole)]
    assert len(tried[0]) > 1
    assert_alike(*tried)


@pytest.mark.parametrize("validation", [0.3, 0], ids=["validated", "without validation rows"])
@pytest.mark.slow_cases
def test_tokens_behind_a_frozen_trunk_score_as_with_whole_predictions(
    validation, tmp_path, monkeypatch
):
    """The first sentence has no label, so neither has the first part."""
    source = TAGGER.replace("Embedding(7, 8)", "Embedding(7, 8).requires_grad_(False)")
    source = source.replace("tokens != 6,", "(tokens != 6) & (index > 0),")
    experiment = own(tmp_path, source, name="mine.py:Tagger").override(
        {"train.epochs": 2, "data.validation_fraction": validation}
        | {"evaluate.batch_size": 1, "evaluate.examples": True, "evaluate.coverage": 0.8}
    )
    run_here(experiment, whole := tmp_path / "whole")
    summarise_everything(monkeypatch)
    monkeypatch.setattr(summarising, "PART_BATCHES", 1)
    run_here(experiment, out := without_predictions(whole, tmp_path / "summarised"))
    assert_same_scores(out, whole)
    assert (out / "base.safetensors").exists()
    assert ("Set: " in (out / "report.html").read_text()) == bool(validation)


def test_a_search_scores_as_with_whole_predictions(tmp_path, monkeypatch):
    tune = {"lr": [0.01, 0.05], "rank": [2], "branchout": ["fc"], "scale": [0.5]}
    tune |= {"shifts": ["gaussian_noise"], "severities": [3], "early_stop": True, "members": 2}
    methods = ["multiswag", "multiswag_temp"]
    experiment = SEARCH.override({"tune": tune, "ensemble.methods": methods})
    tune_here(experiment, tmp_path / "whole")
    summarise_everything(monkeypatch)
    monkeypatch.setattr(summarising.Scorer, "score", lambda *_: pytest.fail("a whole prediction"))
    tune_here(experiment, tmp_path / "summarised")
    found, expected = (
        [json.loads(path.read_text()) for path in sorted(tmp_path.glob(f"{one}/trials/*.json"))]
        for one in ("summarised", "whole")
    )
    assert any(trial["rungs"] and trial["scores"] for trial in expected)
    for key in ("rungs", "scores"):
        assert_alike([one[key] for one in found], [one[key] for one in expected])


def test_only_missing_damaged_or_outdated_parts_are_computed(
    small, summarised, tmp_path, monkeypatch, capsys
):
    out, computed, compute = shutil.copytree(small, tmp_path / "run"), [], SummarisePart.run

    def recorded(task, *arguments):
        computed.append((task.request.method, len(task.request.conditions) > 1))
        return compute(task, *arguments)

    monkeypatch.setattr(SummarisePart, "run", recorded)
    (out / "summaries/multiswag/scoring/001.safetensors").unlink()
    (out / "summaries/multiswa/calibrating/000.safetensors").write_bytes(b"junk")
    Status(out).show()
    assert "2/3" in capsys.readouterr().out
    run_here(TINY, out)
    assert sorted(computed) == [("multiswa", False), ("multiswag", True)]
    for pattern in ("*.safetensors", "results.csv"):
        assert contents(out, pattern) == contents(small, pattern)
    Status(out).show()
    assert "3/3" in capsys.readouterr().out

    computed.clear()
    results = run_here(TINY.override({"evaluate.coverage": 0.5}), out)
    assert computed and all(is_scoring for _, is_scoring in computed)
    assert results.query("metric == 'conformal_size'")["value"].between(1, 9).all()


@pytest.mark.slow
def test_workers_on_ray_give_the_same_numbers_in_other_parts(
    small, summarised, cluster, tmp_path, monkeypatch
):
    out = shutil.copytree(small, tmp_path / "run")
    monkeypatch.setattr(summarising, "PART_BATCHES", 3)
    run(TINY.override({"resources.workers": 2}), out)
    assert len(contents(out / "summaries")) > len(contents(small / "summaries"))
    assert contents(out, "results.csv") == contents(small, "results.csv")


def test_a_member_whose_outputs_are_not_finite_is_left_out(small, summarised, tmp_path):
    out = shutil.copytree(small, tmp_path / "run")
    posterior = Posterior.load(path := out / "members/001/anneal.safetensors")
    posterior.mean["fc.bias"][0] = math.nan
    posterior.save(path)
    results = run_here(TINY.override({"ensemble.min_members": 1}), out)
    assert RunFolder(out).left_out == [
        "member 1, deep_ensemble: outputs are not finite; lower train.lr"
    ]
    before = pd.read_csv(small / "results.csv").query("metric == 'nll' and members == 1")
    assert results.query("metric == 'nll'")["value"].tolist() == before["value"].tolist()


def test_a_member_whose_fit_diverges_is_the_one_left_out(small, tmp_path, summarised):
    out = shutil.copytree(small, tmp_path / "run")
    posterior = Posterior.load(path := out / "members/001/anneal.safetensors")
    next(iter(posterior.mean.values())).view(-1)[0] = math.nan
    posterior.save(path)
    with pytest.raises(MultiswagError):
        run_here(TINY.override({"ensemble.methods": ["laplace"]}), out)
    assert list(RunFolder(out).failures) == [1]


def test_held_out_rows_can_try_a_temperature_on_any_method(small, reference, monkeypatch):
    def tempered(folder):
        run = StoredPredictions(*prepare(TINY, RunFolder(folder)), RunFolder(folder), [0, 1])
        held = replace(run.calibrating("multiswag"), tempers=True)
        prediction = held.prediction
        rows = prediction.rejection_scores(), prediction.total, prediction.epistemic
        return [held.temperature, *(one.tolist() for one in (*held.scores, *rows))]

    expected = tempered(reference)
    summarise_everything(monkeypatch)
    assert_alike(tempered(small), expected)
    with pytest.raises(InputError, match="`multiswag evaluate` writes it"):
        tempered(reference)


def test_the_report_says_what_is_empty_and_runs_compare(small, reference, command):
    assert "need every class" in (small / "report.html").read_text()
    assert "need every class" not in (reference / "report.html").read_text()
    status, printed, _ = command("compare", small, reference)
    assert not status and "MultiSWAG" in printed


def test_the_disk_check_and_the_estimate_count_the_summaries(summarised, tmp_path, monkeypatch):
    methods = ["deep_ensemble", "multiswag", "multiswag_temp"]
    experiment = on_table(tmp_path, birds(3000), target="kind", test_fraction=0.5).override(
        {"train.epochs": 1, "swag.lr": 0.01, "swag.scale": 1, "ensemble.methods": methods}
    )
    run_here(experiment, out := tmp_path / "run")
    plan, data = prepare(experiment, folder := RunFolder(out))
    use, stored = DiskUse(plan, data), sum(map(len, contents(out / "summaries").values()))
    assert 2 * sum(map(use.prediction, plan.scored)) == pytest.approx(stored, rel=0.05)
    assert use.unwritten(folder) == 0
    shutil.rmtree(out / "summaries")
    assert use.unwritten(folder) == pytest.approx(stored, rel=0.05)
    monkeypatch.setattr(summarising.Scorer, "score", lambda *_: pytest.fail("a whole prediction"))
    found = estimate(experiment.override(LOCAL), clock=itertools.count().__next__)
    assert found.disk_bytes > stored and found.parts["evaluation"] > 0


def test_a_batch_that_cannot_fit_is_refused_before_training(summarised, tmp_path, monkeypatch):
    plan, _ = prepare(TINY)
    monkeypatch.setattr(session, "total_memory", lambda: 2 * plan.posterior_bytes)
    monkeypatch.setattr(session, "check_memory", lambda *_: None)
    with pytest.raises(InputError, match=r"evaluate\.batch_size, .* scoring a batch with all"):
        run_here(TINY, tmp_path / "run")
