"""Any architecture gives one answer: alone and in a batch, after export, and in a new process."""

import json
import subprocess
import sys

import pytest
import torch

from multiswag import Predictor, export
from orchestrator import pipeline
from orchestrator.store.runs import RunFolder
from tests.orchestrator.architectures import ARCHITECTURES, write_architecture
from tests.orchestrator.cases import run_here
from tests.orchestrator.hub_models import questions
from tests.orchestrator.pipeline.test_hugging_face import on_questions

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::members.data.preprocessing.tables.UnseenWarning"),
]

PAIRS = [("card", ""), ("", "card"), ("", ""), ("my loan", "help"), ("my", "loan help")]
PAIRS += [("a trip is not the rate", "please"), ("euro hotel " * 400, "pin " * 400)]
PREDICT = """
import json, sys
from multiswag import Predictor
for line in sys.stdin:
    folder, pairs = json.loads(line)
    print(json.dumps(Predictor.load(folder).predict(pairs).mean.tolist()), flush=True)
"""


@pytest.fixture(scope="module")
def elsewhere():
    """Predict in a process that has trained nothing."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PREDICT], **pipes) as process:

        def predict(folder):
            print(json.dumps([str(folder), PAIRS]), file=process.stdin, flush=True)
            return torch.tensor(json.loads(process.stdout.readline()), dtype=torch.float64)

        yield predict


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_way_to_a_prediction_agrees(name, elsewhere, tmp_path):
    write_architecture(tmp_path / "hub", name)
    table = questions(60).assign(answer=["help", "", "my pin please", "a"] * 15)
    settings = {"data.text": ["question", "answer"], "data.target": "topic", "swag.scale": 0.5}
    settings |= {"ensemble": {"members": 1, "methods": ["multiswag"]}, "swag.lr": 0.005}
    settings |= {"evaluate.shifts": [], "evaluate.branchouts": [], "evaluate.surface_points": 0}
    experiment = on_questions(tmp_path, f"hf:{tmp_path / 'hub'}", table, **settings)
    run_here(experiment, tmp_path / "run")
    predictor = Predictor.load(export(tmp_path / "run", tmp_path / "model"))

    together = predictor.predict(PAIRS).mean
    alone = torch.cat([predictor.predict([pair]).mean for pair in PAIRS])
    torch.testing.assert_close(together, alone, rtol=0, atol=1e-5)
    assert not together[0].allclose(together[1]) and not together[3].allclose(together[4])
    torch.testing.assert_close(elsewhere(tmp_path / "model"), together, rtol=0, atol=1e-6)
    folder = RunFolder(tmp_path / "run")
    tested = pipeline.prepare(folder.experiment, folder)[1].splits["test"].strings
    scored = folder.read_scored("multiswag", 0).prediction.mean[: len(tested)]
    torch.testing.assert_close(predictor.predict(tested).mean, scored.double(), rtol=0, atol=1e-5)
