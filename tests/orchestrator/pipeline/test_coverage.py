"""Default exports of small, skewed and drifting tables, against the rows that come after them."""

import json

import numpy as np
import pandas as pd
import pytest

from multiswag import Experiment, MultiSWAGRegressor, Predictor, export, run
from orchestrator import pipeline
from orchestrator.coordinator.reuse import reuse_phases
from orchestrator.planning.refits import refits_of
from tests.orchestrator.cases import contents

pytestmark = pytest.mark.filterwarnings("ignore::members.data.preprocessing.tables.UnseenWarning")

QUICK = {
    "train": {"epochs": 25, "weight_decay": 0.003, "lr": 0.005},
    "swag": {"epochs": 4, "lr": 0.002, "scale": 0.1, "rank": 2},
    "ensemble": {"members": 1, "methods": ["multiswag"]},
    "evaluate": {"samples": 2, "branchouts": [], "surface_points": 0},
    "resources": {"engine": "local"},
}


@pytest.fixture(autouse=True)
def _no_reports(monkeypatch):
    monkeypatch.setattr(pipeline, "report_files", lambda folder: {})


def on(root, table, **settings):
    table.to_csv(root / "t.csv", index=False)
    return Experiment(data={"source": root / "t.csv"}, **QUICK).override(settings)


def exported(root, table, **settings):
    results = run(on(root, table, **settings), root / "run")
    return Predictor.load(export(root / "run", root / "model")), results


def held(prediction, truth):
    return np.mean((prediction.lower.numpy() <= truth) & (truth <= prediction.upper.numpy()))


def sales(days, trend=0.0):
    """Two rows a day, with unit noise. After day 300, they rise by `trend` a day."""
    generator, day = np.random.default_rng(0), np.arange(days).repeat(2)
    table = pd.DataFrame({"day": np.datetime64("2020-01-01") + day})
    table["price"] = generator.uniform(1, 3, len(day))
    noise = generator.normal(size=len(day))
    return table.assign(sold=50 - 4 * table["price"] + trend * (day - 300).clip(0) + noise)


def test_a_small_table_is_calibrated_on_folds_that_are_trained_once(tmp_path, capsys, monkeypatch):
    table = sales(1000).drop(columns="day")
    predictor, _ = exported(tmp_path, table[:150])
    assert 0.91 < held(predictor.predict(table[150:]), table["sold"][150:]) < 0.99
    refits = contents(tmp_path / "run/refits")
    assert len(refits) == 5 and predictor.bundle.risks.rows == 120
    capsys.readouterr()
    run(on(tmp_path, table[:150]), tmp_path / "run")
    assert "again" not in capsys.readouterr().err and contents(tmp_path / "run/refits") == refits
    (tmp_path / "run/export.json").unlink()
    for name in refits:  # An export trains what the folder lacks, and gets the same.
        (tmp_path / "run/refits" / name).unlink()
    assert contents(export(tmp_path / "run", tmp_path / "other")) == contents(tmp_path / "model")
    # The folds are 108 of the 120 rows, and their scores are shrunk by nearly 8%.
    monkeypatch.setattr("orchestrator.planning.refits.PESSIMISM", 0.0)
    unshrunk = Predictor.load(export(tmp_path / "run", tmp_path / "unshrunk")).bundle.bounds
    assert 0.92 < predictor.bundle.bounds.reach[0] / unshrunk.reach[0] < 0.97


@pytest.mark.parametrize("key", ["group", "time"])
def test_a_fold_is_never_trained_on_its_own_groups_or_on_later_rows(tmp_path, key):
    table = sales(100).assign(sold=np.arange(200) // 2 + 0.5)
    plan, data = pipeline.prepare(on(tmp_path, table, **{f"data.{key}": "day"}))
    days, refits = data.splits["train"][1], refits_of(plan, data)
    assert len(refits) >= 3
    for refit in refits:
        trained, held_out = days[refit.trained], days[refit.held]
        assert trained.max() <= held_out.min() if key == "time" else not {*trained} & {*held_out}


def test_later_dates_keep_their_bounds_where_nothing_drifts(tmp_path):
    table = sales(490)
    predictor, results = exported(tmp_path, table[:800], **{"train.epochs": 10})
    assert "so later dates keep their intervals" in results.attrs["verdict"]["text"]
    found = predictor.predict(table[800:])
    assert not any(predictor.outside_training(found)) and held(found, table["sold"][800:]) > 0.9
    assert (found.upper - found.lower).mean() < 1.4 * 2 * 1.96


@pytest.mark.parametrize(("days", "data"), [(400, {}), (340, {"data.time": "day"})])
def test_later_dates_are_marked_and_passed_on_after_a_drift(tmp_path, command, days, data):
    """With `data.time`, the rise begins among the test rows, where no backtest can see it."""
    table = sales(days + 30, trend=0.5)
    settings = {"evaluate.calibration_rows": 0, "data.validation_fraction": 0.15} | data
    _, results = exported(tmp_path, table[: 2 * days], **settings)
    verdict = results.attrs["verdict"]
    assert "marks later dates, and leaves their bounds empty" in json.dumps(verdict)
    table.iloc[[9, -1]].assign(price=2).to_csv("new.csv", index=False)
    assert command("predict", "model", "new.csv", "--out", "o.csv", "--abstain", 99)[0] == 0
    found = pd.read_csv("o.csv")
    assert found["outside_training"].fillna("").tolist() == ["", "day"]
    assert found["lower"].isna().tolist() == found["abstain"].tolist() == [False, True]


def test_a_slow_trend_widens_bounds_with_the_distance(tmp_path):
    """Over training it adds 1.5 deviations, of which the latest quarter shows little."""
    table = sales(800)
    table["sold"] += 1.5 * np.arange(len(table)) / 800
    table["delivered"] = table["day"] + pd.to_timedelta(np.arange(len(table)) % 3, "D")
    settings = {"evaluate.calibration_rows": 0, "data.validation_fraction": 0.25}
    predictor, results = exported(tmp_path, table[:800], **settings, **{"data.target": "sold"})
    assert "show a trend over time, so an export marks" in results.attrs["verdict"]["text"]
    growths = [
        one.growth * table["sold"][:800].std() for one in predictor.bundle.bounds.later.values()
    ]
    assert growths == pytest.approx([1.5, 1.5], abs=0.75)
    found = predictor.predict(late := table[1000:1200])
    assert all(predictor.outside_training(found)) and held(found, late["sold"]) > 0.92


def test_a_rare_regime_of_large_targets_is_learned(tmp_path):
    generator = np.random.default_rng(0)
    is_total = np.arange(600) % 25 == 0
    cost = np.where(is_total, 20_000, 1000) + generator.normal(0, 50, 600)
    table = pd.DataFrame({"total": is_total, "age": generator.uniform(18, 80, 600), "cost": cost})
    settings = {"evaluate.calibration_rows": 0, "train.epochs": 60, "train.weight_decay": 5e-4}
    predictor, _ = exported(tmp_path, table, **settings)
    found = predictor.predict({"total": [True, False], "age": [40, 40]})
    assert found.mean.tolist() == pytest.approx([20_000, 1000], rel=0.15)


def test_counts_over_four_orders_of_magnitude_are_right_at_the_low_end_too(tmp_path):
    generator = np.random.default_rng(0)
    fame = generator.uniform(1, 11, 800)
    table = pd.DataFrame({"fame": fame, "votes": np.exp(fame + generator.normal(0, 0.3, 800))})
    predictor, _ = exported(tmp_path, table.round(2), **{"evaluate.calibration_rows": 0})
    found = predictor.predict({"fame": [2, 4, 10]})
    assert found.mean.tolist() == pytest.approx(np.exp(np.array([2, 4, 10]) + 0.045), rel=0.3)
    # Weights that were trained on a linear scale are of no use here.
    record = json.loads((tmp_path / "run/run.json").read_text())
    del record["data"]["origin"]
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    again = on(tmp_path, table.round(2), reuse=[tmp_path / "run"])
    with pipeline.opened(again, tmp_path / "new") as steps:
        assert "the scale of its target" in next(reuse_phases(steps.plan, steps.folder, {})).text


def test_an_estimator_stores_no_rare_value_and_marks_what_it_has_not_seen(tmp_path):
    table = sales(150).drop(columns="day")
    table["shop"] = ["kiosk of Ann Lee"] * 4 + ["north", "south"] * 148
    table["home"] = [f"{at // 3} Elm Street" for at in range(300)]
    settings = {"swag": QUICK["swag"], "evaluate.samples": 2, "evaluate.calibration_rows": 0}
    model = MultiSWAGRegressor(members=1, epochs=10, weight_decay=0.003, settings=settings)
    model.fit(inputs := table.drop(columns="sold"), table["sold"])
    stored = b"".join(contents(model.export(tmp_path / "model")).values())
    assert b"north" in stored and b"Ann Lee" not in stored and b"Elm" not in stored
    assert repr(float(table["price"].max())).encode() not in stored
    new = inputs[10:13].assign(price=[2, 3.1, 9])
    assert model.outside_training(new).tolist() == ["", "price", "price"]
    widths = np.diff(model.predict_interval(new)).ravel()
    assert widths[1] > 1.3 * widths[0] and np.isnan(widths[2])
