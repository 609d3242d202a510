"""A whole run on a real GPU. Only the case on Ray needs Ray to be installed."""

from functools import cache
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from members import Predictor
from members.likelihoods.averaging import mean_of
from members.posteriors import dropout
from orchestrator import export, run
from orchestrator.pipeline import prepare
from tests.orchestrator.cases import EVERY_METHOD, TINY, run_here

# The samplers add no noise here, since a GPU draws other random numbers than a CPU. Their steps
# are short, since long ones magnify rounding errors.
FLOAT32 = EVERY_METHOD.override(
    {"train.autocast": False, "sampler": {"temperature": 0, "lr": 0.02}, "evaluate.shifts": []}
)
# Their training draws dropout masks on the device, so it has a test of its own, with fixed masks.
DROPOUT = ["mc_dropout", "multiswa_dropout"]
# Their noise is drawn on the device too, so they are checked through their exported draws.
GAUSSIAN = ["multiswag", "multiswag_diag", "variational"]


def nlls(results):
    clean = results.query("members == 2 and shift == 'none' and metric == 'nll'")
    return clean.set_index("method")["value"]


def assert_near(found, expected, nats):
    assert found[expected.index].to_dict() == pytest.approx(expected.to_dict(), abs=nats)


@pytest.mark.cuda
@pytest.mark.parametrize("engine", ["local", "ray"])
def test_stacks_on_a_gpu_score_as_members_on_a_cpu_do(tmp_path, monkeypatch, engine):
    if engine == "ray" and not find_spec("ray"):
        pytest.skip("needs Ray")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")  # For Ray's workers.
    resources = {"engine": engine, "gpus_per_member": 0.5, "workers": 1}
    found = nlls(run(FLOAT32.override({"resources": resources}), folder := tmp_path / "run"))
    assert "share a GPU as a stack" in (folder / "run.log").read_text()

    # Rounding that tips one ReLU the other way in training can move a score by 0.003.
    trained = nlls(run_here(FLOAT32, tmp_path / "cpu")).drop(GAUSSIAN)
    assert_near(found, trained.drop(DROPOUT), 0.02)

    # From the GPU's weights, the CPU draws the same masks.
    rescored = nlls(run_here(FLOAT32.override({"reuse": [str(folder)]}), tmp_path / "rescored"))
    assert_near(found, rescored.drop(GAUSSIAN), 0.001)

    inputs, targets = prepare(FLOAT32)[1].batches("test", 128).batch(slice(None))
    for method in GAUSSIAN:
        predictor = Predictor.load(export(folder, tmp_path / method, method=method, device="cuda"))
        nll = -mean_of(predictor.by_member([inputs])).log_prob(targets).mean()
        assert found[method] == pytest.approx(float(nll), abs=0.001)


def check_dropout_with_the_same_masks(tmp_path, monkeypatch):
    """Train with dropout as a stack on the GPU and singly on the CPU, with masks from NumPy."""
    devices = set()

    @cache  # A CUDA graph cannot copy from the host.
    def kept(shape, rate, device):
        return torch.from_numpy(np.random.default_rng(0).random(shape) >= rate).to(device)

    def drop(inputs, rate, training):
        if not training:
            return inputs
        devices.add(inputs.device.type)
        return inputs * kept(inputs.shape, rate, inputs.device) / (1 - rate)

    monkeypatch.setitem(dropout._DROP, 2, drop)
    # Few steps and few units, so that rounding is unlikely to tip a ReLU.
    experiment = TINY.override(
        {"model.name": "mlp", "swag.branchout": None, "ensemble.methods": DROPOUT}
        | {"data.train_examples": 40, "train.batch_size": 18, "train.epochs": 1, "swag.epochs": 2}
        | {"evaluate.samples": 2, "evaluate.shifts": [], "evaluate.batch_size": 16}
        | {"train.autocast": False, "dropout.rate": 0.5}
    )
    expected = nlls(run_here(experiment, tmp_path / "cpu"))
    found = nlls(run_here(experiment.override({"resources.gpus_per_member": 1}), tmp_path / "gpu"))
    assert "share a GPU as a stack" in (tmp_path / "gpu/run.log").read_text()
    assert len(devices) == 2
    assert_near(found, expected[DROPOUT], 1e-5)  # Other masks move one by 1e-3.


@pytest.mark.cuda
def test_local_dropout_training_on_a_gpu_is_the_cpus_given_the_same_masks(tmp_path, monkeypatch):
    check_dropout_with_the_same_masks(tmp_path, monkeypatch)
