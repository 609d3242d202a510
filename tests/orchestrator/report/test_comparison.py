import shutil

import pandas as pd
import pytest
from scipy import stats

from members.errors import InputError
from orchestrator import Experiment, compare
from orchestrator.report.comparison import Comparison, Gap
from orchestrator.store.runs import RunFolder
from tests.orchestrator.analysis.cases import on_table
from tests.orchestrator.cases import birds, run_here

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
# These tests are about which runs are paired, so the networks need not learn much.
BRIEF = {"ensemble": {"members": 1, "methods": ["multiswa"]}, "train.epochs": 6, "swag.lr": 0.005}


def nll(run, method):
    rows = RunFolder(run).read_results()[0]
    return rows.query("method == @method and metric == 'nll'")["value"].iloc[-1]


def alone(root, seed=0):
    root.mkdir(exist_ok=True)
    experiment = on_table(root, birds(150, seed), target="grams")
    return experiment.override(BRIEF)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A finished run of `alone`. Tests must not change it."""
    root = tmp_path_factory.mktemp("first")
    run_here(alone(root), root / "run")
    return root / "run"


@pytest.mark.slow
def test_folds_are_averaged_and_paired_though_their_defaults_differ(command, tmp_path):
    birds(91).to_csv("birds.csv", index=False)
    (tmp_path / "e.toml").write_text(TOML)
    local = ("--set", "resources.engine=local")
    status, said, _ = command("repeat", "e.toml", "--folds", 3, "--out", "all", *local)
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


def test_other_settings_are_told_apart_and_paired_by_row(first, tmp_path, command):
    experiment = alone(first.parent)
    shutil.copytree(first, tmp_path / "a")
    for name, overrides in {
        "<b>": {"swag.lr": 0.002},
        "c": {"seed": 1, "swag.lr": 0.01},
    }.items():
        run_here(experiment.override(overrides), tmp_path / name)
    table = compare(["a", "<b>", "a"], "out")
    assert list(table["settings"].unique()) == ["swag.lr 0.005", "swag.lr 0.002"]
    assert set(table["runs"]) <= {0, 1}
    gap = Comparison(["a", "<b>"]).gaps[1]
    assert gap.value == pytest.approx(abs(nll("a", "multiswa") - nll("<b>", "multiswa")))
    assert (gap.low < gap.value < gap.high, gap.over) == (True, "30 test items")
    assert "&lt;b&gt;" in (tmp_path / "out/comparison.html").read_text()
    assert "cannot be paired" in command("compare", "a", "c")[1]


@pytest.mark.slow
def test_other_files_or_code_of_one_name_are_no_repeats(tmp_path):
    for seed, name in enumerate("ab"):
        run_here(alone(tmp_path / name, seed).override({"seed": seed}), tmp_path / "runs" / name)
    groups = [run.group for run in Comparison([tmp_path / "runs"]).runs]
    assert groups == ["data.source a/birds.csv", "data.source b/birds.csv"]

    run_here(alone(tmp_path / "a", seed=5), tmp_path / "changed")
    with pytest.raises(InputError, match="their data differs"):
        compare([tmp_path / "runs", tmp_path / "changed"])
    run_here(alone(tmp_path / "a").override({"data.target": "wing"}), tmp_path / "wing")
    assert "cannot be ranked" in Comparison([tmp_path / "runs", tmp_path / "wing"]).verdict[0]

    for seed, width in enumerate((4, 4, 8)):
        net = f"nn.Sequential(nn.LazyLinear({width}), nn.LazyLinear(2))"
        (tmp_path / "net.py").write_text(f"from torch import nn\nnet = lambda: {net}  # {seed}")
        own = {"model.name": f"{tmp_path}/net.py:net", "seed": seed}
        run_here(alone(tmp_path).override(own), tmp_path / f"own/{seed}")
    assert compare([tmp_path / "own"]).query("metric == 'nll'")["runs"].tolist() == [2, 1]


def test_a_run_from_anothers_resolved_settings_is_its_repeat(first, tmp_path):
    run_here(Experiment.load(first / "experiment.toml", ["seed=2"]), tmp_path)
    assert [run.group for run in Comparison([first, tmp_path]).runs] == ["", ""]


def test_the_same_rows_are_paired_though_they_are_prepared_otherwise(first, tmp_path):
    run_here(alone(first.parent).override({"data.ignore": ["wing"]}), tmp_path)
    found = Comparison([first, tmp_path])
    assert found.runs[0].digests["test"] != found.runs[1].digests["test"]
    assert found.gaps[1].over == "30 test items"
    found.gaps[1] = Gap(-0.2, -0.3, -0.1, "2 repeats")
    assert "is lower by 0.2. That is beyond noise" in " ".join(found.verdict)


def test_other_rows_with_the_same_labels_are_not_paired(tmp_path):
    experiment = on_table(tmp_path, birds(240)).override(BRIEF)
    run_here(experiment, tmp_path / "runs/a")
    run_here(experiment.override({"data.folds": 5}), tmp_path / "runs/b")
    found = Comparison([tmp_path / "runs"])
    assert len({run.analysis["targets"] for run in found.runs}) == 1 and not found.gaps[1].over


def test_a_setting_that_is_given_later_is_no_longer_left_to_the_data(first, tmp_path):
    for heat in (0.001, 0.1):
        experiment, out = alone(first.parent), shutil.copytree(first, tmp_path / f"runs/{heat}")
        run_here(
            experiment.override({"ensemble.methods": ["sgld"], "sampler.temperature": heat}), out
        )
    groups = [run.group for run in Comparison([tmp_path / "runs"]).runs]
    assert groups == ["sampler.temperature 0.001", "sampler.temperature 0.1"]


def test_what_cannot_be_compared_or_repeated_is_refused(
    command, reference, reference_search, first
):
    for arguments, message in [
        (("compare", reference), "two or more runs"),
        (("compare", reference, first), "is regression"),
        (("compare", reference, reference_search), "holds a search"),
        (("compare", reference, "nowhere"), "not a run folder"),
        (("repeat", "demo"), "give --seeds or --folds"),
        (("repeat", "demo", "--seeds", 2, "--out", reference), "holds a single run"),
        (("repeat", "demo", "--folds", 4, "--set", "data.folds=3"), "there are 3 folds"),
    ]:
        status, _, said = command(*arguments)
        assert (status, message in said) == (2, True), said
