import re

import pandas as pd
import pytest

from members.errors import InputError
from orchestrator import workflow
from orchestrator.report import plots, write_report
from orchestrator.report.tables import by_condition, comparison
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import TINY, run_here, write_images


def test_the_page_needs_no_other_file_and_holds_every_score(reference):
    page = (reference / "report.html").read_text()
    links = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert sum(link.startswith("data:image/svg") for link in links) == 2
    assert all(link.startswith("data:") for link in links)
    assert "<script" not in page
    for value in pd.read_csv(reference / "results.csv").query("metric == 'nll'")["value"]:
        assert f">{value:.3f} <small>" in page
    assert page.count(">n/a<") == 2 * 5


def test_each_panel_draws_the_tables_nll_against_size(reference):
    results = pd.read_csv(reference / "results.csv")
    figure = plots.nll_by_size([(title, rows) for _, title, rows in by_condition(results)])
    panel = figure.axes[2]
    assert panel.get_title() == "Blur 5 (σ 1)"
    rows = results.query("shift == 'gaussian_blur' and severity == 5 and metric == 'nll'")
    assert [line.get_label() for line in panel.lines] == ["Deep ensemble", "MultiSWA", "MultiSWAG"]
    assert [list(point) for line in panel.lines for point in line.get_xydata()] == (
        rows[["members", "value"]].to_numpy().tolist()
    )


def test_the_lowest_loss_and_the_highest_accuracy_are_marked(reference):
    results = pd.read_csv(reference / "results.csv")
    results["value"] = results["method"].map(
        {"deep_ensemble": 0.1, "multiswa": 0.2, "multiswag": 0.3}
    )
    rows = comparison(results, 2)["Clean"]
    assert [[metric for metric, cell in row.cells.items() if cell.best] for row in rows] == [
        ["nll", "ece", "brier"],
        [],
        ["accuracy"],
    ]


def test_the_users_names_stay_text(tmp_path):
    images = write_images(tmp_path / "<i>set", {"<img src=x onerror=alert(1)>": 6, "a&b": 6})
    overrides = {"data.source": images, "ensemble.members": 1, "evaluate.shifts": []}
    run_here(TINY.override(overrides), tmp_path / "run")
    page = (tmp_path / "run/report.html").read_text()
    assert "&lt;img src=x onerror=alert(1)&gt;, a&amp;b" in page
    assert "<img src=x" not in page
    assert "<i>" not in page


def test_the_page_describes_the_settings_that_gave_its_scores(reference, finished):
    with workflow.opened(TINY.override({"ensemble.members": 5}), finished) as steps:
        write_report(steps.folder)
    assert (finished / "report.html").read_text() == (reference / "report.html").read_text()


def test_a_run_without_results_says_what_to_do(tmp_path):
    with workflow.opened(TINY, tmp_path), pytest.raises(InputError, match="multiswag evaluate"):
        write_report(RunFolder(tmp_path))
