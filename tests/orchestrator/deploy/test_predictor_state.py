"""A predictor gives the same numbers when copied, and under any settings of its caller."""

import copy
import os
import pickle
import shutil

import pytest
import torch
from torch import nn

from members import Predictor
from orchestrator import export
from orchestrator.pipeline import opened
from tests.members.test_ambient import STATES, Casting
from tests.orchestrator.cases import birds, contents, on_table, train_here
from tests.orchestrator.data.custom.programs import own

LINEAR = """import os

import torch
from torch import nn
from torch.utils.data import TensorDataset

os.environ["TIMES_RUN"] = str(int(os.environ.get("TIMES_RUN", 0)) + 1)


def data():
    x = torch.randn(40, 3)
    return TensorDataset(x, (x[:, 0] > 0).long())


def build():
    return nn.Linear(3, 2)
"""


def trained(experiment, root):
    with opened(experiment.override({"ensemble.members": 1}), root / "run") as steps:
        train_here(steps, 0)
    return root / "run"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    root = tmp_path_factory.mktemp("table")
    export(trained(on_table(root, target="grams"), root), root / "model")
    return root


@pytest.mark.parametrize("state", STATES)
def test_export_load_and_predict_ignore_the_callers_settings(table, tmp_path, state):
    rows = birds().head(5)
    expected = Predictor.load(table / "model").predict(rows)
    with STATES[state]():
        predictor = Predictor.load(export(table / "run", tmp_path / "model"))
        inside = predictor.predict(rows)
    assert contents(tmp_path / "model") == contents(table / "model")
    for found in (inside, predictor.predict(rows)):
        assert torch.equal(found.means, expected.means)
    assert expected.epistemic.min() > 0


def test_a_pickle_needs_no_folder_and_a_copy_shares_no_network(table, tmp_path):
    predictor = Predictor.load(shutil.copytree(table / "model", tmp_path / "model"))
    rows, before = birds().head(5), pickle.dumps(predictor)
    expected = predictor.predict(rows).means
    twin, after = copy.deepcopy(predictor), pickle.dumps(predictor)
    assert torch.equal(twin.predict(rows).means, expected)
    assert twin._model is not predictor._model
    shutil.rmtree(tmp_path / "model")
    for pickled in (before, after, pickle.dumps(pickle.loads(after))):
        assert torch.equal(pickle.loads(pickled).predict(rows).means, expected)
        assert pickle.loads(pickled).calibration == predictor.calibration


def test_a_copy_runs_the_folders_code_only_if_the_original_was_trusted_to(tmp_path, monkeypatch):
    monkeypatch.setenv("TIMES_RUN", "0")
    folder = export(trained(own(tmp_path, LINEAR, name="mine.py:build"), tmp_path), tmp_path / "m")
    trusting, rows = Predictor.load(folder, trust_code=True), [[1, 2, 3]]
    expected = trusting.predict(torch.tensor(rows).float()).mean
    assert torch.equal(pickle.loads(pickle.dumps(trusting)).predict(rows).mean, expected)
    monkeypatch.setenv("TIMES_RUN", "0")
    wary = Predictor.load(folder, model=nn.Linear(3, 2))
    for twin in (pickle.loads(pickle.dumps(wary)), copy.deepcopy(wary), copy.copy(wary)):
        assert torch.equal(twin.predict(rows).mean, expected)
    assert os.environ["TIMES_RUN"] == "0"


@pytest.mark.parametrize("source", ["table", "datasets"])
def test_a_given_model_that_needs_the_callers_autocast_gets_draws_that_differ(tmp_path, source):
    experiment, rows = own(tmp_path, LINEAR, name="mine.py:build"), torch.randn(5, 3)
    if source == "table":
        rows = birds()[["wing", "eggs", "grams"]].dropna().assign(heavy=lambda t: t.grams > 2600)
        rows = rows.astype({"heavy": str})
        experiment = on_table(tmp_path, rows).override({"model.name": experiment.model.name})
    folder = export(trained(experiment.override({"swag.scale": 1e4}), tmp_path), tmp_path / "m")
    expected = Predictor.load(folder, model=nn.Linear(3, 2)).predict(rows).epistemic
    predictor = Predictor.load(folder, model=Casting(3, 2))
    with torch.autocast("cpu", torch.bfloat16):
        found = predictor.predict(rows).epistemic
    assert expected.mean() > 0.01
    torch.testing.assert_close(found, expected, rtol=0.1, atol=0.005)
