"""The ONNX graph against the predictor, pandas and Pillow."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from members import Predictor
from members.data.preprocessing.columns import Numeric, Text
from members.data.preprocessing.images import ONNX_FILTERS, as_pictures
from members.data.preprocessing.tables import TableFormat
from members.data.preprocessing.texts import TextFormat
from members.deploy.abstention import RiskCurve
from members.deploy.bounds import Bounds, Later
from members.errors import InputError
from members.likelihoods import Categorical, Gaussian, GaussianMixture
from members.likelihoods.log_mixture import LogMixture
from members.onnx import check_exportable, graph, images, tables
from tests.members.deploy.cases import (
    EVERY_COLUMN,
    LABELS,
    PICTURES,
    TARGETS,
    shops,
    write_predictor,
)

DAY = EVERY_COLUMN.columns[-1]
CLASSES = Categorical(["x", "y", "z"])
RISKS = {"risks": RiskCurve(100, [[0.85, 0.5, 0.01]]), "abstain": 0.05}


def session_of(content):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(content, options)


def preprocessing(add_features, dimensions):
    built = graph.Graph()
    built.output("features", add_features(built), np.dtype("f4"), [None] * dimensions)
    return session_of(built.serialised({}))


def fed(table):
    kinds = {
        one.name: float if isinstance(one, Numeric) else object for one in EVERY_COLUMN.columns
    }
    return {name: table[name].to_numpy(kind) for name, kind in kinds.items()}


def exported(folder):
    from members.onnx.ensemble import to_onnx

    return to_onnx(Predictor.load(folder).bundle, folder.joinpath)


def assert_agrees(folder, content, inputs, given, relative=0):
    """Compare every output with the column of that name that `multiswag predict` writes."""
    predictor, session = Predictor.load(folder), session_of(content)
    prediction = predictor.predict(inputs)
    expected = predictor.columns(prediction) | {"probabilities": prediction.mean}
    names = [one.name for one in session.get_outputs()]
    for name, values in zip(names, session.run(None, given), strict=True):
        if name == "outside_training":
            assert values.tolist() == expected[name]
            continue
        wanted = np.nan if expected[name] is None else expected[name].numpy()
        np.testing.assert_allclose(values.astype(float), wanted, relative, 1e-4, err_msg=name)
    return names


@pytest.fixture(scope="module")
def table_features():
    return preprocessing(lambda built: tables.features(built, EVERY_COLUMN, ()), 2)


NUMBERS = st.floats(-1e100, 1e100) | st.just(np.nan)
NAMES = st.sampled_from(["a", "b", "007", "7", "7.0", "true", "TRUE", "", "NA", " a ", "a b", " 7"])
MOMENTS = st.datetimes(pd.Timestamp("1700-01-01"), pd.Timestamp("2200-01-01"))
SPELLINGS = st.sampled_from(["%Y-%m-%d", "%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%S", "%H:%M", "", "NA"])
DATES = st.builds(lambda moment, spelling: moment.strftime(spelling), MOMENTS, SPELLINGS)


@given(st.lists(st.tuples(NUMBERS, NUMBERS, NAMES, NAMES, DATES), min_size=1, max_size=8))
def test_a_table_is_encoded_as_by_pandas(table_features, rows):
    table = pd.DataFrame(rows, columns=EVERY_COLUMN.names)
    (found,) = table_features.run(None, fed(table))
    np.testing.assert_allclose(found, EVERY_COLUMN.encode(table), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("day", ["03/04/2021", "2021-02-29", "2021-04-31", "2021-03-04 24:00", "x"])
def test_another_spelling_of_a_date_fails_and_names_the_column(table_features, day):
    with pytest.raises(Exception, match="'day' takes dates such as 2021-03-04"):
        table_features.run(None, fed(shops(2).assign(day=["2020-02-29", day])))


def test_cases_and_missing_codes_are_read_as_by_pandas_or_fail():
    names = ["New York", "mA", "MA", "True", "", *(f"shop {n}" for n in range(300))]
    columns = [Numeric("a", 0, 1, True), Text("b", names, True, lenient=True)]
    form = TableFormat([*columns, EVERY_COLUMN.columns[-1]], missing=[-200, "not asked"])
    session = preprocessing(lambda built: tables.features(built, form, ()), 2)
    cells = ["NEW YORK", "new  york", "MA", "ma", "1", "SHOP 299", "-200,0", "Not Asked", "new"]
    rows = {"a": np.resize([-200.0, 3], 9), "b": np.array(cells, object)}
    rows["day"] = np.resize(np.array(["-200", "2021-03-04", "#VALUE!"], object), 9)
    (found,) = session.run(None, rows)
    np.testing.assert_allclose(found, form.encode(pd.DataFrame(rows)), rtol=1e-6, atol=1e-6)
    for name, cell in (("b", "nEw york"), ("b", "sHop 99\t"), ("day", "2021-03-04T05:06Z")):
        with pytest.raises(Exception, match=f"'{name}' takes"):
            session.run(None, rows | {name: np.full(9, cell, object)})


def test_a_column_that_is_named_like_an_output_gets_a_prefix():
    form = TableFormat([Numeric(name, 0, 1, False) for name in ("mean", "input_mean", "a")])
    assert tables.input_names(form, ["mean"]) == ["input_input_mean", "input_mean", "a"]


@pytest.mark.parametrize("crop", [1.0, 0.875])
@pytest.mark.parametrize("resample", ONNX_FILTERS)
def test_images_of_any_size_get_pillows_pixels(resample, crop):
    form = replace(PICTURES, size=14, crop=crop, resample=resample)
    session = preprocessing(lambda built: images.features(built, form), 4)
    for size in [(14, 14), (5, 9), (61, 40), (16, 23), (90, 20), (15, 9), (200, 301)]:
        pixels = np.random.default_rng(0).integers(256, size=(2, *size, 3), dtype=np.uint8)
        found = session.run(None, {"pixels": pixels})[0].transpose(0, 2, 3, 1)
        np.testing.assert_allclose(
            found * form.std + form.mean, form.pixels(as_pictures(pixels)), atol=1e-3
        )


@pytest.mark.slow
def test_a_regression_agrees_with_the_predictor_and_abstains_on_the_same_rows(tmp_path):
    likelihood, options = GaussianMixture(5, 2, 3, True), {"temperature": 1.7, "pooled": True}
    write_predictor(tmp_path, "tabular", EVERY_COLUMN, likelihood, (3, 2), **options)
    rows = shops(50)
    middle = float(Predictor.load(tmp_path).predict(rows).std.quantile(0.5))
    manifest = json.loads((tmp_path / "predictor.json").read_text())
    manifest |= {"risks": {"rows": 50, "thresholds": [[middle, 0.5, 1.0]]}, "abstain": 1.0}
    (tmp_path / "predictor.json").write_text(json.dumps(manifest))
    onnx.checker.check_model(content := exported(tmp_path), full_check=True)
    names = assert_agrees(tmp_path, content, rows, fed(rows))
    assert names == ["mean", "std", "aleatoric_std", "epistemic_std", "abstain"]
    assert_agrees(tmp_path, content, rows[:1], fed(rows[:1]))


def unusual_shops():
    """Rows 0 to 5 are: near, far, empty, of a new kind and shop, later, and much later."""
    rows = shops(30)
    rows.loc[:2, "size"], rows.loc[3, ["kind", "shop"]] = [9.5, 40, np.nan], "new"
    rows.loc[4:5, "day"] = "2022-03-01", "2031-01-01"
    return rows


@pytest.mark.slow_cases
@pytest.mark.filterwarnings("ignore::members.data.preprocessing.tables.UnseenWarning")
@pytest.mark.parametrize(
    "likelihood",
    [
        LogMixture(5, 2, 2, True, 0.0, 2.0, 1.0, 0.7),
        GaussianMixture(1, 2, 3, True),
        Gaussian(5, 2),
        CLASSES,
    ],
)
def test_bounds_marks_and_abstention_agree_outside_training(tmp_path, likelihood):
    form = replace(EVERY_COLUMN, columns=[*EVERY_COLUMN.columns[:4], replace(DAY, clamped=True)])
    reach = [] if likelihood is CLASSES else [3.5]
    options = {"bounds": Bounds(reach, {4: Later(100, 0.9, True, 0.25, 0.5, 4.0)}), "abstain": 0.05}
    options["risks"] = RiskCurve(100, [[1e9, 1.0, 0.01]])
    write_predictor(tmp_path, "mlp", form, likelihood, (2, 1), **options)
    content, rows = exported(tmp_path), unusual_shops()
    names = assert_agrees(tmp_path, content, rows, fed(rows))
    assert names[4:] == [*(["lower", "upper"] if reach else []), "outside_training", "abstain"]
    marks, abstains = session_of(content).run(names[-2:], fed(rows))
    assert marks[:7].tolist() == [*["size"] * 3, "kind, shop", "day", "day", ""]
    assert abstains.tolist() == [True] * 6 + [False] * 24


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::members.data.preprocessing.tables.UnseenWarning")
@pytest.mark.parametrize("reach", [[2.0, 2.5], [None, 2.0]])
def test_each_of_several_targets_has_its_own_bounds(tmp_path, reach):
    write_predictor(tmp_path, "mlp", EVERY_COLUMN, TARGETS, (2,), bounds=Bounds(reach))
    expected = Predictor.load(tmp_path).predict(rows := unusual_shops())
    lower, upper = session_of(exported(tmp_path)).run(["lower", "upper"], fed(rows))
    np.testing.assert_allclose([lower, upper], [expected.lower, expected.upper], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("likelihood", [CLASSES, Gaussian(5, 2)], ids=["classes", "gaussian"])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.6, "pooled": True} | RISKS,
        {"branch": "fc", "temperature": 1.7},
        {"draws": (1, 1, 1), "temperature": 1.7},
        {"draws": (1,)},
    ],
)
def test_each_way_of_averaging_agrees_with_the_predictor(tmp_path, likelihood, options):
    write_predictor(tmp_path, "mlp", EVERY_COLUMN, likelihood, **options)
    assert_agrees(tmp_path, exported(tmp_path), shops(30), fed(shops(30)))


@pytest.mark.slow
@pytest.mark.parametrize(("likelihood", "first"), [(LABELS, "p_{}"), (TARGETS, "{}_mean")])
def test_several_targets_lie_along_each_outputs_last_axis(tmp_path, likelihood, first):
    options = {"temperature": 1.3, "pooled": True} | RISKS
    write_predictor(tmp_path, "mlp", EVERY_COLUMN, likelihood, (2, 2), **options)
    session, predictor = session_of(exported(tmp_path)), Predictor.load(tmp_path)
    expected = predictor.columns(predictor.predict(shops(30)))
    *found, marked = session.run(None, fed(shops(30)))
    assert marked.tolist() == expected["abstain"].tolist()
    targets = json.loads(session.get_modelmeta().custom_metadata_map["targets"])
    patterns = [first, *(f"{{}}_{one.name}" for one in session.get_outputs()[1:4])]
    for pattern, values in zip(patterns, found, strict=True):
        wanted = torch.stack([expected[pattern.format(name)] for name in targets], dim=1)
        np.testing.assert_allclose(values, wanted, atol=1e-4)


@pytest.mark.slow
def test_images_need_only_onnxruntime_and_a_trunk_is_stored_and_run_once(tmp_path):
    write_predictor(tmp_path, "cnn", PICTURES, CLASSES, (4, 4), branch=("layer2", "fc"))
    (tmp_path / "model.onnx").write_bytes(content := exported(tmp_path))
    model = onnx.load_from_string(content)
    assert sum(node.op_type == "Conv" for node in model.graph.node) == 2 + 2 * 8
    assert sum(list(one.dims) == [64, 32, 3, 3] for one in model.graph.initializer) == 2
    assert json.loads(model.metadata_props[0].value) == ["x", "y", "z"]
    assert b"site-packages" not in content
    pixels = np.random.default_rng(0).integers(256, size=(9, 20, 13, 3), dtype=np.uint8)
    assert_agrees(tmp_path, content, pixels, {"pixels": pixels})
    np.save(tmp_path / "pixels.npy", pixels)
    script = (
        "import sys; sys.modules.update(torch=None, members=None, onnx=None)\n"
        "import numpy, onnxruntime\n"
        "session = onnxruntime.InferenceSession('model.onnx')\n"
        "print(session.run(['probabilities'], {'pixels': numpy.load('pixels.npy')})[0].tolist())"
    )
    found = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
    np.testing.assert_allclose(found, Predictor.load(tmp_path).predict(pixels).mean, atol=1e-4)


class Branching(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs if inputs.sum() > 0 else -inputs)


class TwoFaced(nn.Linear):
    def forward(self, inputs):
        return super().forward(2 * inputs if torch.compiler.is_exporting() else inputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "cause"),
    [(Branching, "cannot convert it .*data-dependent|operator If"), (TwoFaced, "differs from")],
)
def test_a_network_that_does_not_convert_is_refused(tmp_path, monkeypatch, kind, cause):
    monkeypatch.setattr(
        "members.networks.Network.build", lambda *_, **__: kind(EVERY_COLUMN.width, 3)
    )
    with pytest.raises(InputError, match=cause):
        exported(write_predictor(tmp_path, "mlp", EVERY_COLUMN, CLASSES))


def test_what_the_graph_cannot_hold_is_refused_with_the_cause(monkeypatch):
    for form, cause in [
        (None, "your own datasets"),
        (TextFormat.of(["question"], "", 0, 9), "tokenizer"),
        (replace(PICTURES, resample="nearest"), "nearest filter"),
    ]:
        with pytest.raises(InputError, match=cause):
            check_exportable(form)
    monkeypatch.setattr(graph, "MOST_BYTES", 100)
    with pytest.raises(InputError, match=r"lower evaluate\.samples"):
        graph.Graph().constant(np.zeros(13))
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match=r"pip install 'multiswag\[onnx\]'"):
        check_exportable(PICTURES)
