"""A whole run on a real GPU. Only the case on Ray needs Ray to be installed."""

from importlib.util import find_spec

import pytest
import torch

from orchestrator import export, run
from tests.orchestrator.cases import EVERY_METHOD, run_here

# The samplers add no noise here, since a GPU draws other random numbers than a CPU. Their steps
# are short, since long ones magnify rounding errors.
FLOAT32 = EVERY_METHOD.override(
    {"train.autocast": False, "sampler": {"temperature": 0, "lr": 0.02}, "ensemble.members": 4}
)
# Their training draws dropout masks on the device, so they agree only roughly.
DROPOUT = ["mc_dropout", "multiswa_dropout"]


def nlls(results):
    clean = results.query("members == 4 and shift == 'none' and metric == 'nll'")
    return clean.set_index("method")["value"]


@pytest.mark.cuda
@pytest.mark.parametrize("engine", ["local", "ray"])
def test_stacks_on_a_gpu_score_as_members_on_a_cpu_do(tmp_path, monkeypatch, engine):
    if engine == "ray" and not find_spec("ray"):
        pytest.skip("needs Ray")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", False)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")  # For Ray's workers.
    resources = {"engine": engine, "gpus_per_member": 0.5, "members_per_worker": 2}
    found = nlls(run(FLOAT32.override({"resources": resources}), tmp_path / "run"))
    assert " on cuda" in (tmp_path / "run/run.log").read_text()

    expected = nlls(run_here(FLOAT32, tmp_path / "cpu"))
    for methods, nats in ((expected.index.difference(DROPOUT), 0.005), (DROPOUT, 0.3)):
        assert found[methods].to_dict() == pytest.approx(expected[methods].to_dict(), abs=nats)
    assert (export(tmp_path / "run", tmp_path / "model") / "predictor.json").exists()
