"""Runs on streamed data that were stored earlier. Their shards must be made again."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from orchestrator import Experiment, run
from tests.orchestrator.cases import as_in, contents


@pytest.mark.parametrize("name", ["images-9", "images-10", "sales-10"])
def test_a_moved_run_prepares_the_same_data_beside_itself_and_trains_nothing(name, tmp_path):
    fixture = Path(__file__).parents[2] / "fixtures/streamed-10.tar.xz"
    shutil.unpack_archive(fixture, tmp_path, filter="data")
    folder, source = tmp_path / name, tmp_path / name.partition("-")[0]
    trained, scores = (
        contents(folder / "members/000", "[ps]*.*"),
        pd.read_csv(folder / "results.csv"),
    )
    shutil.rmtree(folder / "members/000/predictions")
    now = run(Experiment.load(folder / "experiment.toml", {"data.source": str(source)}), folder)
    assert contents(folder / "members/000", "[ps]*.csv").items() <= trained.items()
    pd.testing.assert_series_equal(as_in(now, scores)["value"], scores["value"], rtol=1e-3)
    assert list(tmp_path.glob(".multiswag-data/*/*.shard"))
