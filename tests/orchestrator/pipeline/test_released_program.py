import pandas as pd
import pytest

from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import search_without_ray
from tests.test_released import assert_as_released, released_program

LATER_METRICS = ["crps", "deep_ensemble_equivalent"]


def test_a_program_for_the_released_version_works_with_todays_network_for_tables(tmp_path):
    with search_without_ray():
        found = released_program()["workflow_numbers"](tmp_path)
    assert RunFolder(tmp_path / "wider").experiment.model.name == "tabular"
    assert "reuses pretrain" in (tmp_path / "wider/run.log").read_text()
    truth = pd.read_csv(tmp_path / "table.csv")["y"][:5]
    assert found["predicted"] == pytest.approx(truth.tolist(), abs=0.8)  # Its deviation is 1.7.


def test_a_program_for_the_released_version_gives_its_numbers_with_mlp(tmp_path, monkeypatch):
    for module in ("loading", "table_defaults"):
        monkeypatch.setattr(f"orchestrator.planning.{module}.is_tabular", lambda _: False)
    with search_without_ray():
        found = released_program()["workflow_numbers"](tmp_path)
    compared = pd.read_csv(tmp_path / "comparison/comparison.csv")
    assert len(compared) == found["compared"]
    found["compared"] -= compared["metric"].isin(LATER_METRICS).sum()
    assert_as_released(found, "workflow", tmp_path)
