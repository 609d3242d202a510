"""Pickles of predictors and estimators open whole.

`pickles-0.7.tar.xz` has those that version 0.7 wrote of made-up rows, which between them name every
class that such a pickle can. `pickles-0.8.tar.xz` adds those of bounds. `pickles-1.tar.xz` has some
of the first in the format with a version.
"""

import io
import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from members import Predictor
from members.errors import InputError
from tests.orchestrator.cases import contents

ROOT = Path(__file__).parents[3]
INPUTS = ["email", "shop", "size"]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pickles")
    for version in ("0.7", "0.8", "1"):
        archive = ROOT / f"tests/fixtures/pickles-{version}.tar.xz"
        shutil.unpack_archive(archive, folder / version, filter="data")
    return folder


@pytest.fixture
def rows(stored):
    """Some training rows of the estimators and of predictor.pickle, with their predictions."""
    return pd.read_csv(stored / "0.7/rows.csv")


def opened(stored, name):
    return pickle.loads((stored / f"{name}.pickle").read_bytes())


def our_classes_in(pickled):
    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith(("members", "orchestrator")):
                found.add(f"{module}.{name}")
            return super().find_class(module, name)

    found = set()
    Listing(io.BytesIO(pickled)).load()
    return found


@pytest.mark.parametrize(
    "name",
    ["0.7/labels", "0.7/targets", "0.7/mixture", "0.7/images", "0.7/text", "1/mixture", "1/images"],
)
def test_a_predictor_predicts_as_it_did_and_is_pickled_again_under_one_name(stored, name):
    then = json.loads((stored / "0.7/predictions.json").read_text())[Path(name).name]
    inputs = np.array(then["inputs"], np.uint8) if "images" in name else then["inputs"]
    predictor = opened(stored, name)
    again = pickle.dumps(predictor)
    for one in (predictor, pickle.loads(again)):
        np.testing.assert_allclose(one.predict(inputs).mean, then["mean"], 1e-4, 1e-6)
        assert ("abstain" in one.columns(one.predict(inputs))) == ("mixture" in name)
    assert our_classes_in(again) == {"members.deploy.predictor.Predictor"}


@pytest.mark.filterwarnings("ignore::members.data.preprocessing.tables.UnseenWarning")
def test_the_bounds_in_a_pickle_without_a_version_are_kept(stored):
    rows = pd.read_csv(stored / "0.8/rows.csv")
    for predictor in (opened(stored, "0.8/predictor"), opened(stored, "0.8/regressor").predictor_):
        found = predictor.predict(rows)
        for name in ("mean", "lower", "upper"):
            np.testing.assert_allclose(getattr(found, name), rows[name], 1e-4)


def test_a_trained_predictor_keeps_its_calibration_and_its_drift_test(stored, rows):
    predictor = opened(stored, "0.7/predictor")
    np.testing.assert_allclose(predictor.predict(rows).mean, rows["mean"], 1e-4)
    assert predictor.calibration
    assert predictor.drift(rows.assign(size=1e3 + rows["size"]))[0].distance == 1


@pytest.mark.parametrize("version", ["0.7", "1"])
@pytest.mark.parametrize("name", ["regressor", "classifier"])
def test_an_estimator_predicts_as_it_did_and_is_pickled_again_without_rows(
    stored, rows, name, version
):
    model = opened(stored, f"{version}/{name}")
    again = pickle.dumps(model)
    restored = pickle.loads(again)
    for one in (model, restored):
        found = one.predict_distribution(rows[INPUTS]).mean.reshape(len(rows), -1)[:, 0]
        np.testing.assert_allclose(
            found, rows["mean" if name == "regressor" else "large"], 1e-3, 1e-5
        )
        assert one.experiment_.data.missing is None and one.experiment_.train.epochs == 8
    assert b"PAR1" not in again and b"/tmp" not in again and len(our_classes_in(again)) == 2
    assert bool(model.predictor_.bundle.reference) == (version == "0.7")
    assert not (restored.predictor_.bundle.reference or restored.notes_)


@pytest.mark.parametrize("name", ["regressor", pytest.param("classifier", marks=pytest.mark.slow)])
def test_an_estimator_that_was_pickled_with_its_run_exports_and_reports(
    stored, rows, name, tmp_path
):
    model, is_regressor = opened(stored, f"0.7/{name}"), name == "regressor"
    for at, one in enumerate((model, pickle.loads(pickle.dumps(model)))):
        found = Predictor.load(one.export(tmp_path / str(at))).predict(rows).mean
        expected = rows["mean" if is_regressor else "large"]
        np.testing.assert_allclose(found.reshape(len(rows), -1)[:, 0], expected, 1e-3, 1e-5)
    y = rows["y"] if is_regressor else np.where(rows["y"] > 102, "large", "small")
    assert "deep_ensemble" in set(model.report(rows[INPUTS], y, tmp_path / "run")["method"])


@pytest.mark.slow
def test_an_unpickled_estimator_exports_a_graph_without_this_machines_paths(stored, tmp_path):
    files = contents(opened(stored, "1/classifier").export(tmp_path / "model", format="onnx"))
    assert b"probabilities" in files["model.onnx"]
    for path in (sys.prefix, ROOT, tmp_path):
        assert not [name for name, content in files.items() if str(path).encode() in content]


@pytest.mark.parametrize(("name", "key"), [("mixture", "version"), ("regressor", "_version")])
def test_a_pickle_of_a_later_version_is_refused(stored, name, key):
    found = opened(stored, f"1/{name}")
    with pytest.raises(InputError, match=r"format version 2 .* upgrade multiswag"):
        found.__setstate__(found.__getstate__() | {key: 2})
