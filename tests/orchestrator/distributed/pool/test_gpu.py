"""A whole run on a real GPU."""

import pandas as pd
import pytest

from orchestrator import export, run
from tests.orchestrator.cases import EVERY_METHOD


@pytest.mark.cuda
def test_two_stacks_that_share_a_gpu_score_as_members_on_cpus_do(every_method, tmp_path):
    shared = {"resources": {"gpus_per_member": 0.5, "members_per_worker": 2}, "ensemble.members": 4}
    results = run(EVERY_METHOD.override(shared), tmp_path / "run")
    assert " on cuda" in (tmp_path / "run/run.log").read_text()
    query = "members == 2 and shift == 'none' and metric == 'nll'"
    expected = pd.read_csv(every_method / "results.csv").query(query)["value"].tolist()
    assert results.query(query)["value"].tolist() == pytest.approx(expected, abs=0.3)
    assert (export(tmp_path / "run", tmp_path / "model") / "predictor.json").exists()
