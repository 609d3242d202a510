"""Columns that were constant in training: optional in every way in, and marked if they differ."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest

from multiswag import Predictor, export
from orchestrator import pipeline
from tests.members.onnx.test_onnx import session_of
from tests.orchestrator.cases import birds, on_table, run_here
from tests.orchestrator.serving.cases import records, served

pytestmark = pytest.mark.filterwarnings("ignore::members.data.preprocessing.tables.UnseenWarning")

USUAL = {"country": "US", "promo": 0, "rate": 0.1, "code": 123456789, "as_of": "2024-01-31"}
USUAL |= {"remark": "", "bonus": 0, "ended": "9999-12-31", "region_key": "eu-west-1"}
# In each case, one cell is changed. The last item says whether that is another value.
CASES = [
    ("country", "us", False),
    ("country", "DE", True),
    ("country", "", True),
    ("region_key", "us-east-2", True),
    ("promo", 1, True),
    ("promo", np.nan, True),
    ("rate", float(np.float32(0.1)), False),
    ("rate", 0.1001, True),
    ("code", 123456790, True),
    ("as_of", "2024-01-31T00:00:00", False),
    ("as_of", "2024-02-01", True),
    ("as_of", "2024-01-30", True),
    ("remark", "NA", False),
    ("remark", "late", True),
    ("bonus", 5000, True),
    ("ended", "", False),
    ("ended", "2024-03-01", True),
]
MARKS = [name if differs else "" for name, _, differs in CASES]


def training():
    """Two rows have a bonus and an end, which is too few to learn from or to store."""
    table = birds().assign(**USUAL, owner="ann@example.com", api_key="sk-4f9a")
    table["store"] = "host=db;password=hunter2"
    table["mirror"] = ["postgres://ann:hunter2@db/birds", "none", "local"] * 30
    table.loc[[3, 4], ["bonus", "ended"]] = [[71234, "2023-05-06"], [81234, "2023-07-08"]]
    return table


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("constants")
    experiment = on_table(root, training(), target="grams", features="full")
    run_here(experiment.override({"ensemble": {"members": 1, "methods": ["multiswa"]}}), root / "r")
    return export(root / "r", root / "model", format="onnx")


@pytest.fixture(scope="module")
def inputs(model):
    names = Predictor.load(model).bundle.preprocessing.required.names
    return (
        birds().assign(mirror="local")[names].dropna().iloc[[0] * len(CASES)].reset_index(drop=True)
    )


@pytest.fixture(scope="module")
def changed(inputs):
    return inputs.join(pd.DataFrame([USUAL | {name: value} for name, value, _ in CASES]))


def test_another_value_is_marked_and_has_no_bounds(model, inputs, changed):
    predictor = pickle.loads(pickle.dumps(Predictor.load(model)))
    plain = predictor.predict(inputs)
    assert not any(predictor.outside_training(plain)) and plain.lower.isfinite().all()
    # Each row has only the optional column that it changes.
    partial = [records(inputs)[0] | {name.upper(): value} for name, value, _ in CASES]
    many = pd.concat([changed] * 9)
    for given in (changed, many, records(changed), partial, changed.rename(columns=str.upper)):
        found = predictor.predict(given)[: len(CASES)]
        assert predictor.outside_training(found) == MARKS
        assert found.lower.isnan().tolist() == list(map(bool, MARKS))
        np.testing.assert_allclose(found.mean, plain.mean, rtol=1e-6)
    assert not any(predictor.outside_training(predictor.predict(inputs.to_numpy())))


def test_other_spellings_of_the_constant_are_not_marked(model, inputs):
    predictor = Predictor.load(model)
    spelt = {"promo": "FALSE", "rate": "10%", "code": "123,456,789", "as_of": "31 Jan 2024"}
    assert not any(predictor.outside_training(predictor.predict(inputs.assign(**spelt))))


def test_predict_the_service_and_onnx_give_the_same_marks(model, inputs, changed, command):
    session = session_of((model / "model.onnx").read_bytes())
    kinds = {one.name: float if "double" in one.type else object for one in session.get_inputs()}
    with served(Predictor.load(model)) as client:
        for table, expected in ((changed, MARKS), (inputs, [""] * len(CASES))):
            table.to_csv("new.csv", index=False)
            assert command("predict", model, "new.csv", "--out", "o.csv")[0] == 0
            assert pd.read_csv("o.csv", na_filter=False)["outside_training"].tolist() == expected
            answers = client.predict(records(table)).json()["predictions"]
            assert [one["outside_training"] for one in answers] == expected
            fed = {name: table[name].to_numpy(kinds[name]) for name in table}
            marks, lower = session.run(["outside_training", "lower"], fed)
            assert marks.tolist() == expected
            assert np.isnan(lower).tolist() == list(map(bool, expected))


def test_no_secret_or_rare_value_is_stored_and_the_network_gets_no_constant(model, tmp_path):
    manifest = (model / "predictor.json").read_text()
    assert not any(
        secret in manifest for secret in ("example.com", "sk-4f9a", "hunter2", "71234", "2023-0")
    )
    assert len(json.loads(manifest)["preprocessing"]["table"]["constants"]) == len(USUAL)
    tables = training().drop(columns="mirror"), birds()
    each = (on_table(tmp_path, one, target="grams", features="full") for one in tables)
    with_them, without = (pipeline.prepare(one)[1].digests for one in each)
    assert with_them == without
