from unittest.mock import patch

import pandas as pd
import pytest
from scipy import stats

from orchestrator import compare, workflow
from orchestrator.report.comparison import Comparison
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import birds, on_table, run_here

TOML = """[data]
source = "birds.csv"
target = "grams"
[train]
epochs = 6
[model]
name = "mlp"
[swag]
optimizer = "adam"
[ensemble]
members = 1
methods = ["deep_ensemble", "multiswa"]
[evaluate]
surface_points = 0
"""


def nll(run, method):
    rows = RunFolder(run).read_results()[0]
    return rows.query("method == @method and metric == 'nll'")["value"].iloc[-1]


def test_folds_are_averaged_and_paired_though_their_defaults_differ(command, tmp_path):
    birds(91).to_csv("birds.csv", index=False)
    (tmp_path / "e.toml").write_text(TOML)
    with patch.object(workflow, "run", lambda experiment, out, address: run_here(experiment, out)):
        status, said, _ = command("repeat", "e.toml", "--folds", 3, "--out", "all")
    runs = [tmp_path / f"all/seed-0-fold-{fold}" for fold in range(3)]
    assert len({RunFolder(run).experiment.train.weight_decay for run in runs}) > 1
    assert sum(RunFolder(run).record["data"]["rows"]["test"] for run in runs) == 91
    table = pd.read_csv("all/comparison.csv").query("metric == 'nll'").set_index("method")
    each = {method: [nll(run, method) for run in runs] for method in table.index}
    for method, values in each.items():
        found = table.loc[method, ["runs", "mean", "standard_error"]].tolist()
        assert found == pytest.approx([3, sum(values) / 3, stats.sem(values)])
    better, worse = sorted(each.values(), key=sum)
    expected = stats.ttest_rel(worse, better).confidence_interval()
    assert list(Comparison([tmp_path / "all"]).gaps[1][1:3]) == pytest.approx(list(expected))
    assert (status, "over 3 repeats" in said) == (0, True)


def test_other_settings_are_told_apart_and_paired_by_row(tmp_path, command):
    experiment = on_table(tmp_path, target="grams").override({"ensemble.methods": ["multiswa"]})
    for name, overrides in {
        "a": {},
        "<b>": {"swag.lr": 0.03},
        "c": {"seed": 1, "swag.lr": 0.01},
    }.items():
        run_here(experiment.override(overrides), tmp_path / name)
    table = compare(["a", "<b>", "a"], "out")
    assert list(table["settings"].unique()) == ["swag.lr 0.0015", "swag.lr 0.03"]
    assert set(table["runs"]) <= {0, 1}
    gap = Comparison(["a", "<b>"]).gaps[1]
    assert gap.value == pytest.approx(abs(nll("a", "multiswa") - nll("<b>", "multiswa")))
    assert (gap.low < gap.value < gap.high, gap.over) == (True, "18 test targets")
    assert "&lt;b&gt;" in (tmp_path / "out/comparison.html").read_text()
    assert "cannot be paired" in command("compare", "a", "c")[1]


def test_what_cannot_be_compared_or_repeated_is_refused(
    command, reference, reference_search, tmp_path
):
    run_here(on_table(tmp_path, target="grams"), "numbers")
    for arguments, message in [
        (("compare", reference), "two or more runs"),
        (("compare", reference, "numbers"), "is regression"),
        (("compare", reference, reference_search), "holds a search"),
        (("compare", reference, "nowhere"), "not a run folder"),
        (("repeat", "demo"), "give --seeds or --folds"),
        (("repeat", "demo", "--seeds", 2, "--out", reference), "holds a single run"),
        (("repeat", "demo", "--folds", 4, "--set", "data.folds=3"), "there are 3 folds"),
    ]:
        status, _, said = command(*arguments)
        assert (status, message in said) == (2, True), said
