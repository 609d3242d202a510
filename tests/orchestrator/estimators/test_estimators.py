import copy
import pickle
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from members.errors import InputError
from multiswag import MultiSWAGClassifier, MultiSWAGRegressor, Predictor, export
from orchestrator.deploy import exporting
from tests.orchestrator.cases import birds, contents

SETTINGS = {"evaluate.samples": 2, "swag": {"epochs": 2, "lr": 1e-3, "scale": 0.5, "rank": 2}}
WITH_FOLDS = {"members": 1, "epochs": 8, "weight_decay": 1e-3, "settings": SETTINGS}
NO_FOLDS = SETTINGS | {"evaluate.calibration_rows": 0}
QUICK = WITH_FOLDS | {"settings": NO_FOLDS}


@pytest.mark.slow
@parametrize_with_checks([MultiSWAGClassifier(**QUICK), MultiSWAGRegressor(**QUICK)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def frame(rows=300, seed=0):
    """With text, empty cells, categories, flags, durations, dates and an index of its own."""
    table = birds(rows, seed)
    table = table.assign(
        seen=pd.date_range("2020-01-01", periods=rows, freq="7h", tz="Europe/Oslo"),
        eggs=table["eggs"].astype("category"),
        ringed=pd.array([True, False, None] * (rows // 3))[::-1].take(table["ring_id"] - 1000),
        price=[f"${900 + 37 * (at % 11):,}.50" for at in range(rows)],
        away=pd.to_timedelta(np.arange(rows) % 5, "h"),
    )
    return table.set_axis([f"bird {at}" for at in range(rows)])


@pytest.fixture(scope="module")
def regressor():
    table = frame()
    return MultiSWAGRegressor(**WITH_FOLDS).fit(table.drop(columns="grams"), table["grams"])


def test_the_regressor_gives_spreads_and_intervals_that_cover(regressor):
    table = frame(seed=1)
    inputs, truth = table.drop(columns="grams"), table["grams"].to_numpy()
    assert regressor.score(inputs, truth) > 0.9
    mean, std = regressor.predict(inputs, return_std=True)
    lower, upper = regressor.predict_interval(inputs).T
    assert ((lower <= truth) & (truth <= upper)).mean() > 0.85
    plain = regressor.predict_interval(inputs, conformal=False)
    levels = regressor.predict_distribution(inputs).cdf(plain.T)
    np.testing.assert_allclose(levels.T, [[0.025, 0.975]] * len(inputs), 1e-5)
    parts = regressor.predict_uncertainty(inputs)
    np.testing.assert_allclose(parts["aleatoric"] + parts["epistemic"], std**2)
    assert parts.index.equals(inputs.index)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(regressor)).predict(inputs), mean)
    assert any("ring_id" in note for note in regressor.notes_)


@pytest.mark.slow
def test_its_report_and_export_are_those_of_a_run(regressor, tmp_path):
    table = frame(60, seed=1)
    inputs, truth = table.drop(columns="grams"), table["grams"]
    regressor = copy.copy(copy.deepcopy(regressor))
    results = regressor.report(inputs, truth, tmp_path / "run")
    expected = regressor.predict_distribution(inputs)
    nll = results.query("metric == 'nll'").set_index("method")["value"]
    plain = expected.tempered(1 / regressor.predictor_.bundle.temperature)
    assert nll["multiswag"] == pytest.approx(-plain.log_prob(truth).mean().item(), rel=1e-4)
    assert "deep_ensemble" in nll and "Deep ensemble" in (tmp_path / "run/report.html").read_text()
    price = inputs["price"].str.replace("[$,]", "", regex=True)
    inputs = inputs.assign(away=inputs["away"].dt.total_seconds(), price=price)
    for model in (regressor.export(tmp_path / "a"), export(tmp_path / "run", tmp_path / "b")):
        np.testing.assert_allclose(Predictor.load(model).predict(inputs).mean, expected.mean, 1e-6)


def test_a_pickle_holds_no_rows_and_still_exports(regressor, tmp_path, capsys):
    pickled = pickle.dumps(regressor)
    assert len(pickled) < len(pickle.dumps(regressor.predictor_)) + 10_000
    assert b"PAR1" not in pickled and tempfile.gettempdir().encode() + b"/" not in pickled
    restored, inputs = pickle.loads(pickled), frame(30).drop(columns="grams")
    options = {"method": "multiswag", "abstain": 500}
    ours, theirs = (one.export(tmp_path / str(id(one)), **options) for one in (restored, regressor))
    assert contents(ours) == contents(theirs) and Predictor.load(ours).bundle.abstain == 500
    assert capsys.readouterr().err.count("stores values of these text columns: 'coast' (3), ") == 2
    with pytest.raises(InputError, match="call report before pickling, or fit it again"):
        restored.report(inputs, np.zeros(30), tmp_path / "run")
    for options in ({"method": "multiswa"}, {"overrides": ["evaluate.samples=3"]}):
        with pytest.raises(InputError, match="export without them"):
            restored.export(tmp_path / "other", **options)


@pytest.mark.slow_cases
@pytest.mark.parametrize(
    "labels",
    [
        ["tern", "auk", "gull"],
        [10, 9, -1],
        ["NA", "1", "01"],
        [True, False, False],
        ["$5", "10%", "1,000"],
    ],
)
def test_the_classifier_keeps_any_labels_and_leaves_nothing(labels, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    inputs, y = frame().drop(columns="kind"), np.array(labels * 100)
    model = MultiSWAGClassifier(**QUICK).fit(inputs, y)
    assert model.classes_.tolist() == sorted(set(labels)) and model.score(inputs, y) > 0.95
    truth = y[:, None] == model.classes_
    assert model.predict_proba(inputs)[truth].mean() > 0.9
    assert model.predict_set(inputs)[truth].mean() > 0.85
    left = [path for path in tmp_path.iterdir() if not path.name.startswith("torchinductor")]
    assert (left, *capfd.readouterr()) == ([], "", "")


def test_a_grid_search_over_a_pipeline_prefers_enough_training():
    x = np.random.default_rng(0).normal(size=(120, 2))
    pipeline = make_pipeline(StandardScaler(), MultiSWAGRegressor(**QUICK))
    grid = {"multiswagregressor__learning_rate": [1e-6, 1e-2]}
    search = GridSearchCV(pipeline, grid, cv=2, refit=False, error_score="raise").fit(x, x.sum(1))
    assert search.best_index_ == 1 and search.best_score_ > 0.7


def test_several_targets_with_gaps_and_columns_of_groups_and_weights():
    table = frame().assign(flock=np.arange(300) // 5, count=np.arange(300) % 4)
    inputs, y = table.drop(columns=["grams", "wing"]), table[["grams", "wing"]]
    settings = SETTINGS | {
        "evaluate.calibration_rows": 40,
        "data.group": "flock",
        "data.weight": "count",
    }
    model = MultiSWAGRegressor(**QUICK | {"settings": settings}).fit(inputs, y)
    assert not {"flock", "count"} & {*model.predictor_.bundle.preprocessing.names}
    assert ((model.predict(inputs) - y).abs().mean() < y.std() / 3).all()
    assert model.predict_interval(inputs, conformal=False).shape == (300, 2, 2)
    assert list(model.predict_uncertainty(inputs)["epistemic"]) == ["grams", "wing"]


def test_mistakes_are_named(regressor):
    table = frame(30)
    inputs = table.drop(columns="grams")
    with pytest.raises(ValueError, match="wing"):
        regressor.predict(inputs.drop(columns="wing"))
    with pytest.raises(InputError, match=r"swag\.ranks: unknown key"):
        clone(regressor).set_params(settings={"swag.ranks": 1}).fit(inputs, table["grams"])
    with pytest.raises(InputError, match="needs 19 validation rows"):
        MultiSWAGRegressor(**QUICK).fit(inputs[:15], table["grams"][:15]).predict_interval(inputs)


def test_settings_add_to_the_parameters_in_either_spelling_and_an_export_takes_more(tmp_path):
    table = frame(60)[["wing", "eggs"]].assign(zone=np.arange(60) % 3)
    settings = NO_FOLDS | {"data": {"categorical": ["zone"]}, "train": {"batch_size": 16}}
    model = MultiSWAGRegressor(**QUICK | {"settings": settings}).fit(table, np.arange(60) % 4)
    data, train = model.experiment_.data, model.experiment_.train
    assert (data.task, set(data.categorical)) == ("regression", {"zone", "eggs"})
    assert (train.epochs, train.batch_size) == (8, 16)
    options = {"method": "multiswag", "overrides": ["evaluate.samples=3"]}
    (files,) = Predictor.load(model.export(tmp_path / "model", **options)).bundle.members
    assert len(files) == len(model.predictor_.bundle.members[0]) + 1


def test_a_class_that_is_never_trained_on_has_no_probability():
    y = np.arange(330) % 3
    inputs = pd.DataFrame({"x": y + np.linspace(0, 0.1, 330), "count": np.sign(y)})
    settings = NO_FOLDS | {"data.weight": "count"}
    model = MultiSWAGClassifier(**QUICK | {"settings": settings}).fit(inputs, y)
    probabilities = model.predict_proba(inputs)
    assert not probabilities[:, 0].any() and not model.predict_set(inputs)[:, 0].any()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert (model.predict(inputs) == y)[y > 0].all()


@pytest.mark.parametrize("role", ["time", "group"])
def test_a_role_is_named_in_any_case_and_notes_say_nothing_of_a_test_split(role):
    table = frame(60)[["wing", "grams"]].assign(week=np.arange(60) // 2)
    model = MultiSWAGRegressor(**QUICK | {"settings": NO_FOLDS | {f"data.{role}": "Week"}})
    model.fit(inputs := table.drop(columns="grams"), table["grams"])
    assert [note for note in model.notes_ if "test" in note] == []
    assert model.score(inputs, table["grams"]) > 0.3


def test_a_blank_name_arrow_durations_and_nullable_targets():
    hours = np.arange(120) % 7
    inputs = pd.DataFrame({"": hours % 2 + 0.5, "away": pd.to_timedelta(hours, "h")})
    y = pd.DataFrame({"a": pd.array(hours, "Float64"), "b": -hours})
    y.loc[::5, "a"] = pd.NA
    model = MultiSWAGRegressor(**QUICK).fit(inputs.convert_dtypes(dtype_backend="pyarrow"), y)
    assert model.predictor_.bundle.preprocessing.columns[1].high == pytest.approx(6 * 3600, 0.03)
    assert np.abs(model.predict(inputs)[:, 0] - hours).mean() < 1


def test_a_report_matches_classes_by_value(tmp_path):
    inputs = np.linspace(-1, 1, 60)[:, None]
    y = (inputs[:, 0] > 0).astype(int)
    model = MultiSWAGClassifier(**QUICK).fit(inputs, y.astype(float))
    results = model.report(inputs, y, tmp_path / "run").set_index(["method", "metric"])["value"]
    truth = model.predict_proba(inputs)[np.arange(60), y]
    assert results["multiswag", "nll"] == pytest.approx(-np.log(truth).mean(), rel=1e-3)


def test_fits_in_threads_are_as_alone_and_hide_only_their_own_progress(capsys, monkeypatch):
    table, stream, export = birds(), sys.stderr, exporting.export
    shown = []

    def predicted(seed):
        model = MultiSWAGRegressor(**QUICK | {"epochs": 2}, random_state=seed)
        return model.fit(table[["wing"]], table["grams"]).predict(table[["wing"]])

    def while_another_thread_writes(*arguments):
        with ThreadPoolExecutor(1) as other:
            other.submit(lambda: print("heard", file=sys.stderr))
        warnings.warn("from the fit", stacklevel=1)
        return export(*arguments)

    monkeypatch.setattr(warnings, "showwarning", lambda *one: shown.append((*one, sys.stderr)))
    monkeypatch.setattr(exporting, "export", while_another_thread_writes)
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(predicted, (0, 1)))
    assert sys.stderr is stream
    assert [one[-1] for one in shown if str(one[0]) == "from the fit"] == [stream] * 2
    assert capsys.readouterr().err == "heard\n" * 2
    np.testing.assert_array_equal(together, [predicted(0), predicted(1)])


@pytest.mark.slow
def test_an_arrow_table_keeps_its_dates_and_categories():
    table = frame(90)[["seen", "coast", "wing", "grams"]].astype({"coast": "category"})
    targets, arrow = table.pop("grams"), pa.Table.from_pandas(table, preserve_index=False)
    expected, found = (MultiSWAGRegressor(**QUICK).fit(one, targets) for one in (table, arrow))
    assert found.experiment_.data.categorical == ["coast"]
    np.testing.assert_array_equal(found.predict(arrow), expected.predict(table))
    np.testing.assert_array_equal(found.predictor_.predict(arrow).mean, expected.predict(table))


def test_the_network_may_be_the_users_own(tmp_path):
    (tmp_path / "net.py").write_text("import torch\nnet = lambda: torch.nn.Linear(2, 2)")
    x = np.random.default_rng(0).normal(size=(60, 2))
    settings = {"model.name": f"{tmp_path}/net.py:net", "evaluate.calibration_rows": 0}
    model = MultiSWAGClassifier(members=1, epochs=20, learning_rate=0.1, settings=settings)
    expected = model.fit(x, x[:, 0] > 0).predict_proba(x)
    assert model.score(x, x[:, 0] > 0) > 0.9
    predictor = Predictor.load(model.export(tmp_path / "model"), trust_code=True)
    np.testing.assert_allclose(predictor.predict(x).mean, expected, atol=1e-5)
