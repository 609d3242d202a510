"""Adapters, a training function and a mixture head on a GPU, against the CPU. None needs Ray."""

import pandas as pd
import pytest
from torch.testing import assert_close

from multiswag import Predictor, export
from tests.orchestrator.cases import birds, on_table, run_here
from tests.orchestrator.hub_models import questions, write_text_model

OWN_TRAINING = """
import torch

from multiswag import SWAG


def train(member):
    model, swag = member.model, SWAG(member.model, rank=2)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader = torch.utils.data.DataLoader(member.dataset(), 32, collate_fn=member.collate)
    for inputs, targets in [*loader, *loader]:
        optimizer.zero_grad()
        member.loss(model(inputs.to(member.device)), targets.to(member.device)).backward()
        optimizer.step()
        swag.collect()
    return swag.posterior()
"""
SHORT = {
    "train": {"epochs": 1, "lr": 0.001, "autocast": False},
    "swag": {"epochs": 2, "rank": 2},
    "ensemble": {"members": 1, "methods": ["multiswa", "laplace"]},
}


def adapters(root):
    pytest.importorskip("peft")
    from transformers import AutoConfig

    name = write_text_model(folder := root / "bert")
    # A GPU draws other dropout masks than a CPU.
    rates = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    AutoConfig.from_pretrained(folder, **rates).save_pretrained(folder)
    experiment = on_table(root, table := questions(60), text="question")
    return experiment.override(SHORT | {"model": {"name": name, "lora": 2}}), table


def training_function(root):
    (root / "own.py").write_text(OWN_TRAINING)
    settings = {"train.function": f"{root}/own.py:train", "ensemble.methods": ["multiswa"]}
    return on_table(root).override(settings | {"ensemble.members": 1}), birds()


def mixture_head(root):
    return on_table(root, target="grams").override(SHORT | {"model.components": 3}), birds()


KINDS = [adapters, training_function, mixture_head]


def check_as_on_the_cpu(kind, root, device):
    experiment, table = kind(root)
    scores, means = [], []
    for name, gpus, place in (("cpu", 0, "cpu"), ("cuda", 1, device)):
        results = run_here(experiment.override({"resources.gpus_per_member": gpus}), root / name)
        assert f"on {place} in this process" in (root / name / "run.log").read_text()
        scores.append(results.query("metric == 'nll'")["value"])
        model = export(root / name, root / f"{name}-model", device=name)
        means.append(Predictor.load(model, device=place).predict(table.dropna()).mean)
    pd.testing.assert_series_equal(*scores, rtol=0.01)
    assert_close(*means, rtol=0.01, atol=0.001)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_exports_and_predicts_as_on_the_cpu(kind, tmp_path):
    check_as_on_the_cpu(kind, tmp_path, "cuda:0")
