from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from orchestrator.report.study import write_study_report
from orchestrator.report.study.gaps import KEYS, paired_gaps
from orchestrator.report.study.outcomes import Gap
from orchestrator.store.runs import Losses, RunFolder
from orchestrator.store.studies import StudyFolder, StudyRecord, StudyRun
from tests.orchestrator.report.study.cases import amend, copy_run, study_of


@pytest.mark.parametrize("seed", range(4))
def test_gaps_match_scipys_paired_t_interval_whatever_is_missing(seed):
    generator = np.random.default_rng(seed)
    levels = [range(3 + seed), list("abc"), ["none", "blur"], [0], ["nll", "ece"]]
    names = ["repeat", "method", "shift", "severity", "metric"]
    rows = pd.MultiIndex.from_product(levels, names=names).to_frame(index=False)
    rows["value"] = generator.normal(size=len(rows)) + 10 * rows["repeat"]
    rows.loc[generator.random(len(rows)) < 0.1, "value"] = np.nan
    rows = rows.sample(frac=0.8, random_state=seed)
    found = paired_gaps(rows).set_index(KEYS).to_dict("index")
    for score, some in rows.groupby(KEYS[2:]):
        wide = some.pivot(index="repeat", columns="method", values="value")
        for pair in permutations(wide, 2):
            ours, theirs = wide[list(pair)].dropna().to_numpy().T
            if len(ours):
                ends = [np.nan] * 2
                if len(ours) > 1:
                    ends = stats.ttest_rel(ours, theirs).confidence_interval()
                expected = [np.mean(ours - theirs), *ends, len(ours)]
                assert [*found.pop(pair + score).values()] == pytest.approx(expected, nan_ok=True)
    assert not found


def test_an_infinite_score_has_no_interval():
    rows = pd.DataFrame(
        {"repeat": [0, 0, 1, 1], "method": list("abab"), "value": [np.inf, 1, 2, 1]}
    )
    gaps = paired_gaps(rows.assign(shift="none", severity=0, metric="nll"))
    assert gaps["value"].tolist() == [np.inf, -np.inf] and gaps["low"].isna().all()


def test_the_correction_for_many_comparisons_is_bonferronis():
    each = [0.10, 0.12, 0.17, 0.13]
    test = stats.ttest_1samp(each, 0)
    gap, most = Gap(np.mean(each), *test.confidence_interval(), 4), int(0.05 / test.pvalue)
    assert gap.excludes_zero(most) and not gap.excludes_zero(most + 1)
    normal, most = Gap(-3, -4.96, -1.04, 1), int(0.05 / (2 * stats.norm.sf(3)))
    assert normal.excludes_zero(most) and not normal.excludes_zero(most + 1)


def test_one_repeat_takes_the_runs_bootstrap_in_both_directions(reference, tmp_path):
    folder = study_of(reference, tmp_path, seeds=1)
    stored = dict(zip(KEYS, ("multiswa", "multiswag", "gaussian_blur", 5, "nll"), strict=True))
    amend(RunFolder(tmp_path / "run-0"), differences=[stored | {"low": -1, "high": 3}])
    write_study_report(folder)
    gaps = pd.read_csv(tmp_path / "gaps.csv")
    assert gaps["value"].notna().all()
    assert gaps.dropna().drop(columns="value").to_numpy().tolist() == [
        ["multiswa", "multiswag", "gaussian_blur", 5, "nll", -1, 3],
        ["multiswag", "multiswa", "gaussian_blur", 5, "nll", -3, 1],
    ]
    page = folder.report.read_text()
    assert "Each cell has one run" in page and "1 untested on clean test rows" in page


def test_the_winners_of_one_search_are_paired_by_their_losses(reference, tmp_path):
    generator = np.random.default_rng(0)
    hard, gaps = generator.normal(0, 5, 400), generator.normal(0.3, 1, 400)
    losses = {"deep_ensemble": hard, "multiswag": hard + gaps}
    for method, each in losses.items():
        run = copy_run(reference, tmp_path / "seed-0" / method)
        rows = run.read_results()[0].query("method == @method")
        stored = Losses({method: torch.tensor(each).float()}, torch.ones(400).long())
        run.write_analysis(run.read_analysis() | {"differences": []}, stored)
        run.write_results(rows, {})
    runs = [StudyRun(name="seed-0", cell={}, seed=0, fold=None, winners=list(losses))]
    folder = StudyFolder(tmp_path)
    folder.save(StudyRecord(id="", axes={}, searches=True, runs=runs, leaders={}))
    assert list(write_study_report(folder)["method"].unique()) == list(losses)
    found = pd.read_csv(tmp_path / "gaps.csv").dropna().set_index(KEYS)
    ends = found.loc[("multiswag", "deep_ensemble", "none", 0, "nll"), ["low", "high"]]
    assert list(ends) == pytest.approx(stats.ttest_1samp(gaps, 0).confidence_interval(), abs=0.01)
    assert len(found) == 2 and 'href="seed-0/multiswag/report.html"' in folder.report.read_text()
