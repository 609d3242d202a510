import re
import shutil

import numpy as np
import pandas as pd
import pytest

from members.errors import InputError
from orchestrator import pipeline
from orchestrator.coordinator.reuse import reuse_phases
from orchestrator.methods import METHODS
from orchestrator.report import write_report
from orchestrator.report.figures import curves, data_uri, figures_of, plots, rendered
from orchestrator.report.results import RunResults
from orchestrator.report.tables import score_tables, to_width
from orchestrator.store.runs import RunFolder
from tests.orchestrator.analysis.cases import NO_CHOICE, ONE_NETWORK, on_table
from tests.orchestrator.cases import TINY, birds, contents, run_here, write_images


def test_the_page_needs_no_other_file_and_its_figures_are_files_too(
    every_method, tmp_path, figures
):
    folder = RunFolder(shutil.copytree(every_method, tmp_path / "run"))
    folder.write(folder.path / "figures/band.svg", b"of an earlier report")
    write_report(folder, with_pdfs=True)
    page = folder.report.read_text()
    links = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert all(link.startswith("data:") for link in links)
    assert "<script" not in page
    names = {
        *("differences", "nll-by-size-jpeg", "nll-by-cost", "nll-by-draws", "reliability"),
        *("reliability-log", "risk", "branchout-sweep", "training"),
        *("surface-swa", "surface-principal", "verdict"),
    }
    files = contents(folder.path / "figures")
    assert set(files) == {f"{name}.{kind}" for name in names for kind in ("svg", "pdf")}
    assert {data_uri(files[f"{name}.svg"]) for name in names} == {
        link for link in links if "svg" in link[:20]
    }
    assert files["risk.pdf"].startswith(b"%PDF")
    assert sum(link.startswith("data:image/png") for link in links) == 10
    for value in pd.read_csv(folder.results).query("metric == 'nll'")["value"]:
        assert f">{value:.3f} <small>" in page
    write_report(folder)
    assert set(contents(folder.path / "figures")) == {f"{name}.svg" for name in names}


def test_at_scale_0_the_page_describes_no_draws(reference, finished):
    run_here(TINY.override({"swag.scale": 0}), finished)
    drawn, undrawn = ((folder / "report.html").read_text() for folder in (reference, finished))
    assert ["MultiSWAG averages" in page for page in (drawn, undrawn)] == [True, False]
    assert ["the branchout changes nothing" in page for page in (drawn, undrawn)] == [False, True]


def test_a_regression_gets_bands_along_its_one_input_whatever_its_name(tmp_path):
    table = birds()[["wing", "grams"]].dropna().set_axis([r"<b>$\bad{$", "克"], axis=1)
    experiment = on_table(tmp_path, table).override(NO_CHOICE | {"evaluate.examples": True})
    results = run_here(experiment, tmp_path / "run")
    folder = RunFolder(tmp_path / "run")
    made = dict(figures_of(RunResults(folder)))
    band, coverage = made["band"], made["coverage"]
    assert rendered(band, "svg") and made["reliability"] is None
    assert band.axes[0].get_ylabel() == "Target"
    along, means = band.axes[0].lines[0].get_data()
    assert set(np.round(along, 3)) <= set(table.iloc[:, 0])
    assert np.corrcoef(along, means)[0, 1] > 0.95
    levels, gaps = coverage.axes[0].lines[2].get_data()
    covered = results.query("metric == 'coverage'")["value"].iloc[-1]
    assert levels[46] + gaps[46] - 1e-6 <= covered <= levels[47] + gaps[47] + 1e-6
    page = folder.report.read_text()
    assert "<b>$" not in page and page.count("Truth: ") == 12


def test_reused_pretraining_without_validation_rows_has_no_validation_curve(tmp_path):
    small = TINY.override({"ensemble": {"members": 1, "methods": ["deep_ensemble"]}})
    run_here(small.override({"data.validation_fraction": 0}), tmp_path / "first")
    later = {"reuse": [str(tmp_path / "first")], "ensemble.methods": ["multiswa"]}
    with pipeline.opened(small.override(later), tmp_path / "run") as steps:
        assert "reuses pretrain" in next(reuse_phases(steps.plan, steps.folder, {})).text
    run_here(small.override(later), tmp_path / "run")
    figure = curves.training(RunFolder(tmp_path / "run").read_analysis())
    drawn = {one.get_title(): [line.get_label() for line in one.lines] for one in figure.axes}
    assert drawn["Training loss"] == ["Pretraining", "Constant rate"]
    assert drawn["Validation NLL"] == ["Constant rate"]


@pytest.mark.parametrize("is_changed", [False, True])
def test_reused_training_keeps_its_validation_scores_only_for_the_same_rows(tmp_path, is_changed):
    table = birds().assign(part=np.repeat(["train", "validation", "test"], 30))
    small = {"ensemble": {"members": 1, "methods": ["deep_ensemble"]}, "train.epochs": 3}
    experiment = on_table(tmp_path, table, target="kind", split_column="part").override(small)
    run_here(experiment, tmp_path / "first")
    table.loc[30 if is_changed else 60, "kind"] = "tern"
    table.to_csv(tmp_path / "birds.csv", index=False)
    later = experiment.override({"reuse": [str(tmp_path / "first")]})
    with pipeline.opened(later, tmp_path / "run") as steps:
        assert "reuses pretrain, anneal" in next(reuse_phases(steps.plan, steps.folder, {})).text
    run_here(later, tmp_path / "run")
    then, now = (pd.read_csv(tmp_path / one / "members/000/anneal.csv") for one in ("first", "run"))
    blank = {"validation_nll": np.nan, "validation_accuracy": np.nan} if is_changed else {}
    pd.testing.assert_frame_equal(now, then.assign(**blank), check_exact=True)
    figure = curves.training(RunFolder(tmp_path / "run").read_analysis())
    assert ("Validation NLL" in [panel.get_title() for panel in figure.axes]) != is_changed


def test_each_panel_draws_the_curves_nll_against_size(reference):
    analysis = RunFolder(reference).read_analysis()
    panel = curves.nll_by_size(analysis, "gaussian_blur").axes[2]
    assert panel.get_title() == "Blur 5 (σ 1)"
    rows = pd.DataFrame(analysis["by_size"]).query("shift == 'gaussian_blur' and severity == 5")
    assert [line.get_label() for line in panel.lines] == ["Deep ensemble", "MultiSWA", "MultiSWAG"]
    assert [list(point) for line in panel.lines for point in line.get_xydata()] == (
        rows[["members", "nll"]].to_numpy().tolist()
    )


def test_a_regressions_example_has_the_digits_that_its_interval_needs():
    assert to_width(1_000_000.512, (1_000_000.4, 1_000_000.6)) == "1,000,000.512"
    assert to_width(-1234.5678, (-2000, 0)) == "-1,235"


def test_the_lowest_loss_and_the_highest_accuracy_are_marked(reference):
    results = pd.read_csv(reference / "results.csv")
    results["value"] = results["method"].map(
        {"deep_ensemble": 0.1, "multiswa": 0.2, "multiswag": 0.3}
    )
    rows = score_tables(results, 2)["Clean"].values()
    assert [[metric for metric, cell in row.items() if cell.best] for row in rows] == [
        ["nll", "ece", "brier", "ece_log", "aurc"],
        [],
        ["accuracy", "roc_auc", "average_precision"],
    ]
    tied = score_tables(results.assign(value=1.0), 2)["Clean"].values()
    assert not any(cell.best for row in tied for cell in row.values())


def test_the_users_names_stay_text(tmp_path):
    images = write_images(tmp_path / "<i>set", {"<img src=x onerror=alert(1)>": 6, "a&b": 6})
    overrides = ONE_NETWORK | {"data.source": images, "evaluate.shifts": []}
    run_here(TINY.override(overrides), tmp_path / "run")
    page = (tmp_path / "run/report.html").read_text()
    assert "&lt;img src=x onerror=alert(1)&gt;, a&amp;b" in page
    assert "<img src=x" not in page
    assert "<i>" not in page


def test_the_page_describes_the_settings_that_gave_its_scores(reference, finished):
    with pipeline.opened(TINY.override({"ensemble.members": 5}), finished) as steps:
        write_report(steps.folder)
    assert (finished / "report.html").read_text() == (reference / "report.html").read_text()


def test_a_run_without_results_says_what_to_do(tmp_path):
    with pipeline.opened(TINY, tmp_path), pytest.raises(InputError, match="multiswag evaluate"):
        write_report(RunFolder(tmp_path))


def test_each_method_has_its_own_line_and_its_own_marker():
    styles = [plots.style(method) for method in METHODS]
    for key in ("linestyle", "marker"):
        assert len({(style["color"], style[key]) for style in styles}) == len(METHODS)
