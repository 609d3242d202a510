import pandas as pd
import pytest

from orchestrator import Experiment
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import LOCAL
from tests.test_released import assert_as_released, released_program

LATER_METRICS = ["crps", "deep_ensemble_equivalent"]


def workflow_numbers(folder, settings):
    """Run the program as a user would who has added those settings to its experiment."""

    def edited(**sections):
        return Experiment(**sections).override(settings | LOCAL)

    edited.load = Experiment.load
    workflow = released_program()["workflow_numbers"]
    workflow.__globals__["Experiment"] = edited
    return workflow(folder)


def test_a_program_for_the_released_version_works_with_todays_network_for_tables(tmp_path):
    found = workflow_numbers(tmp_path, {})
    assert RunFolder(tmp_path / "wider").experiment.model.name == "tabular"
    assert "reuses pretrain" in (tmp_path / "wider/run.log").read_text()
    truth = pd.read_csv(tmp_path / "table.csv")["y"][:5]
    assert found["predicted"] == pytest.approx(truth.tolist(), abs=0.8)  # Its deviation is 1.7.


def test_the_changelogs_upgrade_steps_give_the_released_numbers(tmp_path):
    found = workflow_numbers(tmp_path, {"model.name": "mlp", "train.weight_decay": 0.0345})
    compared = pd.read_csv(tmp_path / "comparison/comparison.csv")
    assert len(compared) == found["compared"]
    found["compared"] -= compared["metric"].isin(LATER_METRICS).sum()
    # PyTorch 2.16 rounds otherwise, which training enlarges to half a percent.
    assert_as_released(found, "workflow", tmp_path, rtol=1e-2)
