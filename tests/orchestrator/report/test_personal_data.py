"""A report is passed on, so by default it holds no row."""

import json
import re
import shutil
import zlib

import numpy as np
import pandas as pd
import pytest

from orchestrator import pipeline
from orchestrator.report import write_report
from orchestrator.report.figures import calibration
from orchestrator.report.verdict import verdict
from orchestrator.store.redaction import without_rows
from orchestrator.store.runs import RunFolder
from tests.orchestrator.analysis.cases import on_table
from tests.orchestrator.cases import TINY, birds, run_here, write_images

QUICK = {"ensemble": {"members": 1, "methods": ["multiswa"]}, "swag.lr": 0.005}


def numbers_in(folder):
    files = ("report.html", "analysis.json", "run.log")
    text = " ".join((folder / name).read_text() for name in files)
    return {round(float(one), 2) for one in re.findall(r"\d+\.\d+", text.replace(",", " "))}


@pytest.mark.parametrize("target", ["grams", ["grams", "wing"]])
def test_a_table_is_reported_by_line_and_in_groups(tmp_path, target):
    table = birds(200).dropna().drop(columns="ring_id")
    table = table.assign(
        wing=table["wing"] + 7000.03, split=np.resize(["train", "test"], len(table))
    )
    table.iloc[5, table.columns.get_loc("grams")] += 3000
    experiment = on_table(tmp_path, table, target=target, split_column="split").override(QUICK)
    found = run_here(experiment.override({"train.epochs": 30}), out := tmp_path / "run")
    assert table["grams"].iloc[5].round(2) not in numbers_in(out)
    assert len(numbers_in(out) & {*table["grams"], *table["wing"].round(2)}) <= 3  # By chance.
    (finding,) = (one for one in found.attrs["verdict"]["findings"] if one["check"] == "outlier")
    assert "line 7" in finding["finding"]
    analysis, page = RunFolder(out).read_analysis(), (out / "report.html").read_text()
    assert not re.search("north|south|gull|Truth", page + json.dumps(analysis))
    lines = [int(line) for line in re.findall(r"<small>line (\d+)<", page)]
    assert len(lines) == 12 and set(table["split"].iloc[np.array(lines) - 2]) == {"test"}
    dots = calibration.band(analysis, None).axes[0].containers[0].lines[0].get_ydata()
    tested = table["grams"][table["split"] == "test"]
    assert len(dots) == len(tested) // 10 and np.mean(dots) == pytest.approx(tested.mean(), 0.02)


def test_images_are_named_without_their_pixels_or_their_class(tmp_path):
    images = write_images(tmp_path / "scans", {"healthy": 8, "ill": 8})
    run_here(
        TINY.override(QUICK | {"data.source": images, "evaluate.shifts": []}), tmp_path / "run"
    )
    folder = RunFolder(tmp_path / "run")
    examples, page = folder.read_analysis()["examples"], folder.report.read_text()
    assert not re.search('healthy|ill|"png"', json.dumps(examples))
    assert "image/png" not in page and "card wrong" not in page
    assert re.search(r"<small>\d\.png<", page)


def test_a_second_test_set_has_lines_too(tmp_path):
    birds(30, seed=1).to_csv(other := tmp_path / "other.csv", index=False)
    experiment = on_table(tmp_path, target="grams").override({"evaluate.second_test": other})
    data = pipeline.prepare(experiment)[1]
    by_line = pd.read_csv(other)["grams"].iloc[data.places["second_test"] - 2]
    assert by_line.tolist() == data.targets("second_test", 1).tolist()


def test_too_few_rows_for_two_groups_get_no_band():
    def found(rows):
        band = dict.fromkeys(("x", "truth", "mean", "lower", "upper"), range(rows))
        return without_rows({"method": "", "most": [], "least": [], "band": band | {"input": None}})

    assert "band" not in found(19) and found(20)["band"]["truth"] == [4.5, 14.5]


@pytest.mark.parametrize("number", [4, 7])
def test_the_rows_in_an_earlier_analysis_are_not_shown(tmp_path, request, number):
    archive = request.config.rootpath / f"tests/fixtures/format-{number}.tar.xz"
    shutil.unpack_archive(archive, tmp_path, filter="data")
    out = tmp_path / "table"
    analysis, record = (json.loads((out / f"{n}.json").read_text()) for n in ("analysis", "run"))
    assert "cells" in analysis["examples"]["most"][0]
    said = {
        "2 of 90 test targets (8641.5 and -8641) decide the NLL of 3 method(s).": "outlier",
        "'x' has 2 extreme value(s), far from the range -8641 to 8641.5 of its usual training "
        "values: line 7 (8641e+05), line 9 (-8641.5). They are used.": "extreme_values",
        "'x' has a long tail, from 8641 to 86410 around a median of 8641.5, so": "extreme_values",
    }
    analysis["health"] = [{"check": said[one], "finding": one, "remedy": ""} for one in said]
    (out / "analysis.json").write_bytes(content := json.dumps(analysis).encode())
    (out / "run.json").write_text(json.dumps(record | {"analysis_checksum": zlib.crc32(content)}))
    write_report(RunFolder(out))
    page = (out / "report.html").read_text()
    assert not re.search("north|south|gull|Truth|8641", page) and "Width of the 95%" in page
    assert [one["finding"] for one in verdict(out)["findings"]] == [
        "2 of 90 test targets decide the NLL of 3 method(s).",
        "'x' has 2 extreme value(s): line 7, line 9. They are used.",
        "'x' has a long tail, so",
    ]
