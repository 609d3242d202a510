import pytest
import torch

from members import files
from orchestrator import Experiment, run, tune
from orchestrator.pipeline import opened, prepare
from tests.members.test_ambient import STATES, settings
from tests.orchestrator.cases import train_here
from tests.orchestrator.data.custom.programs import own

SEQUENCES = """import torch
from torch import nn
from torch.utils.data import TensorDataset


def data():
    x = torch.randn(40, 16, 3)
    y = x[..., 0].clone()
    y[{}] = torch.nan
    return {{"train": TensorDataset(x, y), "test": TensorDataset(x[:4] + 1, x[:4, :, 0])}}


def build():
    return nn.Linear(3, 2)
"""


def test_a_samplers_noise_counts_labelled_targets(tmp_path):
    experiment = own(tmp_path, SEQUENCES.format(":, 12:"), name="mine.py:build")
    plan, data = prepare(
        experiment.override({"ensemble.methods": ["sgld"], "sampler.temperature": 1.0})
    )
    assert plan.recipes["sgld"].langevin.temperature == 1 / (12 * data.rows("train"))


def test_a_first_batch_that_is_wholly_masked_is_not_taken_for_a_perfect_start(tmp_path):
    experiment = own(tmp_path, SEQUENCES.format("torch.arange(40) % 8 > 0"), name="mine.py:build")
    quick = {"train.batch_size": 2, "train.epochs": 1, "train.lr": 1e-4}
    quick["data.validation_fraction"] = 0
    with opened(experiment.override(quick), tmp_path / "run") as steps:
        train_here(steps, 0)
    state = files.read(steps.folder.phase_path(0, "pretrain"), "checkpoint")[0]
    assert 0 < state["loop"]["first_and_best"][0] < torch.inf


@pytest.mark.parametrize("command", [run, tune])
def test_a_run_and_a_search_set_the_callers_settings_aside(tmp_path, monkeypatch, command):
    def stop(*args, **kwargs):
        raise LookupError(settings())

    monkeypatch.setattr("orchestrator.streaming.loading.load_dataset", stop)
    fresh = settings()
    for state in STATES.values():
        with state(), pytest.raises(LookupError) as stopped:
            command(Experiment(), tmp_path / "out")
        assert stopped.value.args == (fresh,)
