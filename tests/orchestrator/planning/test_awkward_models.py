"""Networks that trip other SWAG code, from the user's file to a predictor."""

import pytest
import torch

from members import Predictor
from orchestrator import export, pipeline
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import run_here
from tests.orchestrator.data.custom.programs import own

FILE = """import torch
from torch.utils.data import TensorDataset

from tests.members.cases import Attending, HeadFirst, Tied, TwoInputs

x, y, tokens = torch.randn(30, 5, 4), torch.randint(3, (30,)), torch.randint(5, (30, 6))


class Counting(HeadFirst):
    def __init__(self):
        super().__init__()
        self.register_buffer("order", torch.randperm(4))
        self.register_buffer("gain", torch.rand(4))

    def forward(self, x):
        return super().forward(x[:, self.order] * self.gain)


def data():
    return TensorDataset({})


def build():
    return {}
"""


@pytest.mark.slow_cases
@pytest.mark.filterwarnings("ignore:.*cannot be split", "ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize(
    ("tensors", "network", "branchout"),
    [
        ("x[:, 0], x[:, 1, :1], y", "TwoInputs()", "norm"),
        ("x[:, 0], y", "Counting()", "norm"),
        ("tokens, tokens", "Tied()", "middle"),
        ("x[:, 0], y", "torch.nn.utils.weight_norm(torch.nn.Linear(4, 3))", None),
        ("x, y", "Attending()", "attention"),
        ("x[:, 0], y", "torch.compile(HeadFirst(), backend='eager')", "norm"),
    ],
    ids=[
        "tuples and logits",
        "buffers",
        "tied",
        "uncopyable",
        "weight norm and attention",
        "compiled",
    ],
)
def test_the_predictor_gives_the_evaluators_numbers(tmp_path, tensors, network, branchout):
    experiment = own(tmp_path, FILE.format(tensors, network), name="mine.py:build").override(
        {"seed": 3, "train.epochs": 1, "train.lr": 0.01, "swag.branchout": branchout}
        | {"ensemble": {"members": 2, "methods": ["multiswag"]}, "evaluate.batch_size": 8}
    )
    run_here(experiment, tmp_path / "run")
    predictor = Predictor.load(export(tmp_path / "run", tmp_path / "model"), trust_code=True)
    ((inputs, _),) = pipeline.prepare(experiment)[1].batches("test", 8)
    found = predictor.predict(inputs)
    each = (
        RunFolder(tmp_path / "run").read_scored("multiswag", m).prediction.mean for m in range(2)
    )
    chances = found.mean.flatten(end_dim=-2).float()
    torch.testing.assert_close(chances, sum(each)[: len(chances)] / 2)
    assert found.epistemic.min() > 0
