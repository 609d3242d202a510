import json

import pandas as pd
import pytest
from scipy import stats

from orchestrator.analysis.scores import COLUMNS
from orchestrator.report.study import charts, print_study, write_study_report
from orchestrator.report.study.charts import charts_of
from orchestrator.report.study.drawing import Labels, chart_figure, is_geometric
from orchestrator.report.study.results import StudyResults
from orchestrator.store.runs import RunFolder
from tests.orchestrator.report.study.cases import noisy, study_of, with_gaps

GAPS = ["method", "other", "shift", "severity", "metric", "value", "low", "high"]
CLEAN_NLL = "shift == 'none' and metric == 'nll' and members == 2"


def only_clean(run, rows):
    return noisy(run, rows[rows["shift"] == "none"])


def test_the_files_hold_every_run_and_each_cells_own_gaps(reference, tmp_path):
    axes = {"model.width": [4, 16], "data.noise": [0, 0.1234567891], "swag.rank": [3]}
    table = write_study_report(study_of(reference, tmp_path, axes, seeds=2))
    assert list(table) == [*axes, "seed", *COLUMNS]
    pd.testing.assert_frame_equal(table, pd.read_csv(tmp_path / "study.csv"))
    last = table.query("`model.width` == 16 and `data.noise` > 0")
    stored = RunFolder(tmp_path / "run-7").read_results()[0]
    pd.testing.assert_frame_equal(last.query("seed == 1")[COLUMNS].reset_index(drop=True), stored)

    gaps = pd.read_csv(tmp_path / "gaps.csv")
    assert list(gaps) == [*axes, *GAPS]
    ours, theirs = (
        last.query(f"{CLEAN_NLL} and method == '{name}'")["value"].to_numpy()
        for name in ("multiswag", "multiswa")
    )
    key = (16, 0.1234567891, 3, "multiswag", "multiswa", "none", 0, "nll")
    expected = [(ours - theirs).mean(), *stats.ttest_rel(ours, theirs).confidence_interval()]
    assert list(gaps.set_index(list(gaps)[:-3]).loc[key]) == pytest.approx(expected)
    assert (gaps["metric"] == "brier").sum() == 4 * 6 * 5  # Cells, pairs and test sets.
    row = (tmp_path / "tables/scores-clean.md").read_text().splitlines()[-1]
    assert "MultiSWAG | 2 |" in row and f"{ours.mean():.3f} ± {stats.sem(ours):.3f}" in row


def test_the_users_text_stays_text(reference, tmp_path):
    values = ["=1+1", "<script>\r,", -1, True, 1]
    folder = study_of(reference, tmp_path, {"@<i>": values}, 1, only_clean, folds=[0])
    assert write_study_report(folder)["@<i>"].iloc[0] == "=1+1"
    for name in ("study.csv", "gaps.csv"):
        table = pd.read_csv(tmp_path / name)
        assert list(table["'@<i>"].unique()) == ["'=1+1", "<script>\r,", "-1", "true", "1"]
        assert (list(table)[1:3] == ["seed", "fold"]) == (name == "study.csv")
    page = folder.report.read_text()
    assert "<script>" not in page and "<i>" not in page and "&lt;script&gt;" in page


def test_runs_without_results_are_named_and_left_out(reference, tmp_path, capsys):
    folder = study_of(reference, tmp_path, {"a.b": [1, 2]}, 3, only_clean)
    folder.record.runs[0].error = "it diverged at https://me:hunter2@host/x"
    (tmp_path / "run-1/results.csv").write_text("edited")
    (tmp_path / "run-2/run.json").unlink()
    unfinished = RunFolder(tmp_path / "run-3")
    unfinished.write_analysis(unfinished.read_analysis(), unfinished.read_losses())
    table = write_study_report(folder)
    assert set(zip(table["a.b"], table["seed"], strict=True)) == {(2, 1), (2, 2)}
    print_study(folder)
    said = capsys.readouterr().out
    assert "run-0 (a.b = 1): it diverged" in said and "a.b = 2" in said
    for text in (said, folder.report.read_text()):
        for words in ("4 of the 6 runs", "run-1/results.csv is damaged", "not started"):
            assert words in text
        assert "not finished" in text and "hunter2" not in text and str(tmp_path) not in text

    for run in folder.record.runs[4:6]:
        run.error = "no"
    assert write_study_report(folder).empty and "No run has results" in folder.report.read_text()


def test_a_lone_method_is_reported_without_gaps(reference, tmp_path, capsys):
    folder = study_of(reference, tmp_path, change=with_gaps(lambda _: {"multiswag": 0}))
    write_study_report(folder)
    print_study(folder)
    assert (tmp_path / "gaps.csv").read_text().split() == [",".join(GAPS)]
    assert "nothing is compared" in capsys.readouterr().out


def test_a_new_report_deletes_only_its_own_outdated_files(reference, tmp_path, figures):
    def few_figures(run, rows):
        return only_clean(
            run, rows.query("members == 2 and metric not in ('training_epochs', 'forward_passes')")
        )

    write_study_report(study_of(reference, tmp_path, {"a.b": [1, 2]}, 1, few_figures))
    assert (tmp_path / "figures/scores-by-a-b.pdf").read_bytes().startswith(b"%PDF")
    assert (tmp_path / "report.html").read_text().count('src="data:image/svg') == 2
    (tmp_path / "figures/mine.pdf").write_text("mine")
    write_study_report(study_of(reference, tmp_path, {}, 1, few_figures))
    assert {one.name for one in (tmp_path / "figures").iterdir()} == {"gaps.pdf", "mine.pdf"}


def test_tasks_are_kept_apart(reference, tmp_path):
    def by_task(run, rows):
        rows = only_clean(run, rows)
        names = {"accuracy": "rmse", "ece": "coverage", "brier": "width"}
        return rows.replace({"metric": names}) if run.cell["data.source"] == "prices" else rows

    folder = study_of(reference, tmp_path, {"data.source": ["digits", "prices"]}, 1, by_task)
    record = json.loads((path := tmp_path / "run-1/run.json").read_text())
    record["data"]["task"] = "regression"
    path.write_text(json.dumps(record))
    write_study_report(folder)
    text = (tmp_path / "tables/scores-regression-clean.md").read_text()
    assert "RMSE" in text and "prices" in text and "digits" not in text
    found = {chart.name: chart for chart in charts_of(StudyResults(folder))}
    assert [one.fixed for one in found["rmse-by-members"].panels] == [{"data.source": "prices"}]
    assert found["scores-by-data-source"].along.categories == ["digits", "prices"]


def test_each_panel_holds_the_other_settings_fixed(reference, tmp_path, monkeypatch):
    axes = {"a.width": [64, 4, 16], "a.kind": ["x" * 40 + one + "$" * 40 for one in "ab"]}
    folder = study_of(reference, tmp_path, axes, 2, only_clean)
    table, study = write_study_report(folder), StudyResults(folder)
    found = {chart.name: chart for chart in charts_of(study)}
    for along in ("a-width", "a-kind", "members", "training_epochs", "forward_passes"):
        assert {f"{m}-by-{along}" for m in ("nll", "accuracy", "ece", "brier")} <= found.keys()
    first, second = chart_figure(found["nll-by-a-width"], Labels(study.axes)).axes
    assert second.get_xscale() == "log" and first.get_title() != second.get_title()
    rows = table[(table["a.kind"] == axes["a.kind"][1]) & (table["method"] == "multiswag")]
    nll = rows.query(CLEAN_NLL).groupby("a.width")["value"]
    assert list(second.lines[2].get_xdata()) == [4, 16, 64]
    assert second.lines[2].get_ydata() == pytest.approx(list(nll.mean()))
    band = second.collections[2].get_paths()[0].vertices[:, 1]
    assert band.max() == pytest.approx((nll.mean() + nll.sem()).max())
    passes = rows.query("metric == 'forward_passes' and `a.width` == 16").groupby("members")[
        "value"
    ]
    line = found["nll-by-forward_passes"].panels[-1].lines["multiswag"]
    assert [x for x, _ in line] == pytest.approx(list(passes.mean()))

    monkeypatch.setattr(charts, "MOST_PANELS", 4)
    chart = next(one for one in charts_of(study) if one.name == "nll-by-members")
    assert len(chart.panels) == 4 and "shows 4 of 6 panels" in chart.caption


def test_a_log_scale_is_for_values_that_grow_by_factors():
    assert all(map(is_geometric, ([4, 16, 64], [0, 1e-4, 1e-2], [1, 2, 5, 10, 20])))
    assert not any(map(is_geometric, ([1, 100], [0, 0.1, 0.2], [-1, 1, 100], [*range(1, 17)], [0])))
