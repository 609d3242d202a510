"""Extreme values, from a run through `export` to `predict`; and what `predict` copies."""

import shutil
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from members import Predictor
from members.data.preprocessing.tables import UnseenWarning
from orchestrator import Experiment, export, pipeline
from orchestrator.coordinator.reuse import reuse_phases
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import as_in, birds, contents, on_table, run_here
from tests.orchestrator.data.tables.test_values import line

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture(scope="module")
def wild(tmp_path_factory):
    root = tmp_path_factory.mktemp("wild")
    table = line(x=dict.fromkeys([0, 1, 2], 999999), y={3: -12345})
    experiment = on_table(root, table, split_column="set")
    ensemble = {"members": 1, "methods": ["multiswa", "multiswag"]}
    run_here(experiment.override({"train.epochs": 100, "ensemble": ensemble}), root / "run")
    return export(root / "run", root / "model")


@pytest.fixture
def earlier(tmp_path):
    """A predictor of format 2, which stores no ranges."""
    shutil.unpack_archive(FIXTURES / "predictor-2.tar.xz", tmp_path / "old", filter="data")
    return tmp_path / "old/table"


def test_a_few_wild_cells_spoil_neither_the_fit_nor_the_scores_and_are_reported(wild):
    folder = RunFolder(wild.parent / "run")
    scores = folder.read_results()[0].query("method == 'multiswa'").set_index("metric")["value"]
    assert scores["rmse"] < 3 and scores["nll"] < 3  # Ignoring x gives 29 and 4.8.
    checks = [one for one in folder.read_analysis()["health"] if one["check"] == "extreme_values"]
    assert len(checks) == 2
    assert "line 2, line 3" in folder.log.read_text() and "line 5" in folder.report.read_text()


def test_inputs_far_from_training_are_reported_over_all_chunks(wild, command, monkeypatch):
    monkeypatch.setattr("members.deploy.predictor.CHUNK_ROWS", 2)
    pd.DataFrame({"x": [50, 999999, 105, 7, -400, 3]}).to_csv("in.csv", index=False)
    status, _, said = command("predict", wild, "in.csv", "--out", "o.csv")
    assert (status, len(pd.read_csv("o.csv"))) == (0, 6)
    assert said.splitlines() == [
        "2 row(s) have a value of 'x' far outside training's range. See line 3, line 6",
        "outside_training marks 3 of 6 rows as unlike any in training, so their bounds are wider, "
        "or in 2 of them empty. The commonest causes: x (3)",
    ]
    with pytest.warns(UnseenWarning, match=r"'x' far outside training's range. See index 1"):
        Predictor.load(wild).predict({"x": [5, 1000]})


def test_an_earlier_predictor_reports_by_its_means_and_deviations(earlier, recwarn):
    predictor = Predictor.load(earlier)
    predictor.predict(birds())
    assert not [one for one in recwarn if one.category is UnseenWarning]
    with pytest.warns(UnseenWarning, match=r"90 row.* 'eggs' far outside"):
        predictor.predict(birds().assign(eggs=40))


def test_far_inputs_are_reported_by_an_index_that_cannot_be_sorted(earlier):
    table = birds(2).assign(eggs=999).set_axis(pd.Index(["a", 0], name="key"))
    with pytest.warns(UnseenWarning, match=r"key a, key 0"):
        Predictor.load(earlier).predict(table)


def test_an_earlier_run_with_outliers_goes_on_with_its_own_numbers(tmp_path, command):
    shutil.unpack_archive(FIXTURES / "outliers-5.tar.xz", filter="data")
    before = pd.read_csv("run/results.csv")
    Path("again.toml").write_text(Path("run/experiment.toml").read_text())
    moved = ["--set", "data.source=birds.csv"]
    assert command("export", "run", "--out", "model", *moved)[0] == 0
    for _ in range(2):  # As format 5, and then as it is rewritten.
        status, _, said = command("run", "again.toml", "--out", "run", *moved)
        assert (status, "'eggs' has" in said) == (0, True)
        pd.testing.assert_frame_equal(
            as_in(pd.read_csv("run/results.csv"), before), before, rtol=1e-5
        )
    again = Experiment.load("again.toml", {"data.source": "birds.csv"})
    assert pipeline.prepare(again)[0].experiment.data.keep_outliers is False
    with pipeline.opened(
        again.override({"reuse": ["run"], "data.keep_outliers": True}), "new"
    ) as steps:
        assert "reuses pretrain" in next(reuse_phases(steps.plan, steps.folder, {})).text


def test_a_run_that_set_rows_aside_keeps_its_weights_and_is_scored_on_all_rows(command):
    """Version 0.7 left out a training, a validation and two test rows, and stored an address."""
    shutil.unpack_archive(FIXTURES / "outliers-7.tar.xz", filter="data")
    moved, table = ["--set", "data.source=line.csv"], pd.read_csv("line.csv")
    trained = contents(Path("run/members/000"), "[ps][rw]*.*")
    assert command("report", "run")[0] == command("export", "run", "--out", "first", *moved)[0] == 0
    for _ in range(2):
        assert command("evaluate", "run", *moved)[0] == 0
    assert command("export", "run", "--out", "second", *moved)[0] == 0
    assert RunFolder("run").record["data"]["rows"] == {"train": 215, "validation": 24, "test": 60}
    assert trained.items() <= contents(Path("run/members/000")).items()
    for model in ("first", "second"):
        with pytest.warns(UnseenWarning):
            means = Predictor.load(model).predict(table[240:]).mean.numpy()
        np.testing.assert_allclose(means[30:], pd.read_csv("means.csv")["mean"], rtol=1e-4)
        assert "example.org" not in Path(model, "predictor.json").read_text()
    rmse = pd.read_csv("run/results.csv").query("metric == 'rmse'")["value"].item()
    assert rmse == pytest.approx(np.sqrt(np.mean((means - table["y"][240:]) ** 2)), rel=1e-4)
    assert rmse > 1000 and "example.org" not in Path("run/run.json").read_text()


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_predict_copies_identifiers_exactly(earlier, command, suffix):
    codes = ["12345678901234567891", "501", "7"]
    table = pa.Table.from_pandas(birds(3).drop(columns="ring_id"))
    table = table.append_column("RING_ID", pa.array(map(Decimal, codes), pa.decimal128(38, 0)))
    table = table.append_column("big", pa.array([2**63 - 1, None, 1]))
    parquet.write_table(table, "in.parquet")
    assert (
        command("predict", earlier, "in.parquet", "--out", f"o.{suffix}", "--keep", "big")[0] == 0
    )
    if suffix == "csv":
        found = pd.read_csv("o.csv", dtype=str, keep_default_na=False)
        assert found["big"].tolist() == [str(2**63 - 1), "", "1"]
    else:
        found = pd.read_parquet("o.parquet")
        assert parquet.read_table("o.parquet")["big"].equals(table["big"])
    assert found["RING_ID"].tolist() == codes


def test_predict_takes_an_encoding_a_sheet_and_a_folder(earlier, command):
    birds().to_csv("clean.csv", index=False)
    birds().to_csv("windows.csv", index=False, encoding="cp1252")
    with pd.ExcelWriter("book.xlsx") as book:
        birds(5).to_excel(book, sheet_name="2023", index=False)
        birds().to_excel(book, sheet_name="2024", index=False)
    Path("parts").mkdir()
    for at in (0, 50):
        birds().iloc[at : at + 50].to_parquet(f"parts/{at}.parquet")
    assert "as --encoding" in command("predict", earlier, "windows.csv", "--out", "o.csv")[2]
    assert "give --sheet" in command("predict", earlier, "book.xlsx", "--out", "o.csv")[2]
    assert command("predict", earlier, "clean.csv", "--out", "expected.csv")[0] == 0
    for source in (
        ["windows.csv", "--encoding", "cp1252"],
        ["book.xlsx", "--sheet", "2024"],
        ["parts"],
    ):
        assert command("predict", earlier, *source, "--out", "o.csv")[0] == 0
        assert Path("o.csv").read_bytes() == Path("expected.csv").read_bytes()


def test_predict_says_what_it_changed_or_could_not_find(earlier, command):
    table = birds(3).rename(columns={"ring_id": "ring"}).assign(ring=["@a", "b", "c"])
    Path("in.csv").write_text(table.to_csv(index=False) + "A footnote,,,,,\n")
    said = command("predict", earlier, "in.csv", "--out", "o.csv", "--keep", "ring")[2]
    assert "lacks the identifier(s) ring_id" in said and "cells of ring got an apostrophe" in said
    assert "1 row(s) have no input at all" in said and len(pd.read_csv("o.csv")) == 4
