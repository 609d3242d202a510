"""Several targets, labels and rare classes, from a table to its predictions."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from members import MultiswagError, Predictor
from orchestrator import Experiment, export, run
from orchestrator.deploy.predicting import predict
from orchestrator.pipeline import prepare
from orchestrator.planning.loading import data_of
from tests.orchestrator import hub_models
from tests.orchestrator.cases import LOCAL, on_table, run_here, tune_here

QUICK = {"train.epochs": 6, "swag.epochs": 2, "swag.lr": 0.002, "swag.scale": 0.5}
QUICK |= {"train.weight_decay": 0.001, "ensemble.methods": ["multiswag_temp", "laplace"]}
TAGS = ["big", "wide", "odd"]


def houses(rows=500):
    generator = np.random.default_rng(0)
    x, z, *noise = generator.normal(size=(5, rows))
    table = pd.DataFrame({"x": x, "z": z, "street": generator.integers(60, size=rows)})
    table["w"] = generator.integers(1, 4, rows)
    table["heat"] = np.exp(x / 2 + noise[0] / 10)
    table["cost"] = np.where(np.arange(rows) % 4, 1e5 * (z + noise[1] / 10), np.nan)
    table["big"], table["wide"] = (x + noise[0] / 3 > 1) * 1, np.where(z > 0, "yes", "no")
    table["odd"] = np.where(np.arange(rows) % 5, noise[2] > 0, np.nan)
    return table.assign(
        part=np.resize(["train", "train", "train", "validation", "test"], rows)[::-1]
    )


def finished(root, table, changes=None, **data):
    """Run and export. Return the breakdown of MultiSWAG, and the test rows with their columns."""
    experiment = on_table(root, table, split_column="part", **data).override(
        QUICK | (changes or {})
    )
    results = run_here(experiment, root / "run")
    (tested := table.query("part == 'test'")).to_csv(root / "new.csv", index=False)
    model = export(root / "run", root / "model", method="multiswag_temp")
    predict(model, root / "new.csv", root / "out.csv")
    written = pd.read_csv(root / "out.csv").set_index(tested.index)
    by_name = pd.read_csv(root / "run/breakdown.csv").query("method == 'multiswag_temp'")
    scores = by_name.pivot(index="name", columns="metric", values="value")
    return results, scores, tested.join(written)


def checks(results):
    return {one["check"]: one for one in results.attrs["verdict"]["findings"]}


@pytest.mark.parametrize("network", ["tabular", pytest.param("mlp", marks=pytest.mark.slow)])
def test_each_target_is_scored_calibrated_and_predicted_in_its_own_units(tmp_path, network):
    table, names = houses().drop(columns=[*TAGS, "street"]), ["heat", "cost"]
    _, scores, rows = finished(tmp_path, table, {"model.name": network}, target=names, weight="w")
    for name in names:
        known = rows.dropna(subset=name)
        truth, score = known[name], scores.loc[name]
        rmse = metrics.root_mean_squared_error(
            truth, known[f"{name}_mean"], sample_weight=known["w"]
        )
        assert (score["rows"], score["rmse"]) == (len(known), pytest.approx(rmse, rel=1e-4))
        assert rmse < truth.std() / 2
        inside = truth.between(known[f"{name}_conformal_lower"], known[f"{name}_conformal_upper"])
        assert inside.mean() == pytest.approx(score["conformal_coverage"]) and inside.mean() > 0.85
    assert network == "mlp" or rows["heat_lower"].min() >= 0 > rows["cost_lower"].min()
    prediction = Predictor.load(tmp_path / "model").predict(rows[["x", "z"]])
    assert list(prediction.target_names) == names
    assert not Predictor.load(tmp_path / "model").drift(rows)
    np.testing.assert_allclose(prediction.std, rows[["heat_std", "cost_std"]], rtol=1e-4)
    assert "Scores by target" in (tmp_path / "run/report.html").read_text()


def test_each_label_is_scored_and_predicted_and_one_of_noise_is_reported(tmp_path):
    table = houses().drop(columns=["heat", "cost", "w", "street"])
    table.loc[table["part"] == "test", "odd"] = np.resize([0, 1, 1, 0, np.nan], 100)
    results, scores, rows = finished(tmp_path, table, task="multilabel")
    rows["wide"] = rows["wide"] == "yes"
    for name in TAGS:
        known = rows.dropna(subset=name)
        truth, chances = known[name].astype(int), known[f"p_{name}"]
        expected = {
            "nll": metrics.log_loss(truth, chances),
            "roc_auc": metrics.roc_auc_score(truth, chances),
            "average_precision": metrics.average_precision_score(truth, chances),
            "recall": metrics.recall_score(truth, chances > 0.5),
            "conformal_coverage": np.mean(
                [
                    y in json.loads(s)
                    for y, s in zip(truth, known[f"{name}_conformal_set"], strict=True)
                ]
            ),
        }
        assert scores.loc[name, list(expected)].to_dict() == pytest.approx(expected, abs=1e-3)
    assert scores["roc_auc"][["big", "wide"]].min() > 0.9
    assert rows["labels"].str.contains("wide").equals(rows["p_wide"] > 0.5)
    assert Predictor.load(tmp_path / "model").bundle.risks.rows == 100
    assert checks(results)["unlearned_target"]["finding"].startswith("For 'odd', ")


def test_a_rare_class_is_covered_by_default_and_its_neglect_is_reported(tmp_path):
    table = houses(2000)[["x", "z", "part"]]
    is_rare = np.random.default_rng(1).random(2000) < 1 / (1 + np.exp(2.8 - table["x"]))
    table["y"] = np.where(is_rare, "bad", "good")
    changes = {"train.epochs": 2, "ensemble.methods": ["multiswag_temp"], "evaluate.coverage": 0.9}
    results, scores, rows = finished(tmp_path, table, changes)
    bad = rows[rows["y"] == "bad"]["conformal_set"].str.contains("bad").mean()
    assert scores["conformal_coverage"]["bad"] == pytest.approx(bad) and bad > 0.75
    assert results.query("metric == 'average_precision'")["value"].iloc[-1] == pytest.approx(
        metrics.average_precision_score(rows["y"] == "bad", rows["p_bad"]), abs=1e-3
    )
    assert not {"class_coverage", "few_class_rows"} & checks(results).keys()

    stored = Experiment.load(tmp_path / "run/experiment.toml")
    strict = run(stored.override({"evaluate.coverage": 0.99}), tmp_path / "run")
    assert "'bad' has " in checks(strict)["few_class_rows"]["finding"]
    # A folder from before the setting keeps the sets that it had.
    old = shutil.copytree(tmp_path / "run", tmp_path / "old")
    record = json.loads((old / "run.json").read_text())
    record["format"] = 7
    (old / "run.json").write_text(json.dumps(record))
    marginal = run(stored.override({"evaluate.class_conditional": None}), old)
    assert "% for 'bad'" in checks(marginal)["class_coverage"]["finding"]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ({"target": ["heat", "part"]}, "'part' holds text"),
        ({"target": ["heat", "cots"]}, "did you mean 'cost'"),
        ({"target": TAGS, "task": "classification"}, 'go with "regression" or "multilabel"'),
        ({"target": "big", "task": "multilabel"}, "two or more columns"),
        ({"target": ["big", "heat"], "task": "multilabel"}, "line 2: the label 'heat' is"),
        ({"target": ["big", "ticked"]}, "'ticked' is never 0; an empty cell is unknown"),
        ({"target": ["heat", "blank"]}, "'blank' is empty in every row"),
        ({"source": "digits", "task": "multilabel"}, "multilabel goes with a table"),
    ],
)
def test_targets_that_do_not_go_together_are_refused(tmp_path, data, said):
    table = houses(60).assign(ticked=[1, None] * 30, blank=None)
    with pytest.raises(MultiswagError, match=said):
        data_of(on_table(tmp_path, table, **data))


@pytest.mark.slow
@pytest.mark.parametrize("names", [["heat", "cost"], TAGS])
def test_a_search_and_a_run_on_ray_take_groups_weights_and_other_test_sets(
    tmp_path, cluster, names
):
    table = houses()[["x", "z", "street", "w", *names]]
    table[::3].to_csv(other := tmp_path / "other.csv", index=False)
    experiment = on_table(tmp_path, table, target=names, group="street", weight="w")
    experiment = experiment.override({"model.name": "tabular", "train.epochs": 4})
    trials = tune_here(experiment.override({"tune.scale": [0.1, 1.0]}), tmp_path / "search")
    assert trials["nll"].nunique() == 2
    extras = {"evaluate.second_test": other, "evaluate.ood": other, "evaluate.surface_points": 3}
    experiment = experiment.override(extras)
    assert prepare(experiment.override({"resources.members_per_worker": 2}))[0].stack == 2
    on_ray, here = (
        run(experiment, tmp_path / "ray"),
        run(experiment.override(LOCAL), tmp_path / "here"),
    )
    pd.testing.assert_frame_equal(on_ray, here, rtol=1e-4)
    assert {"second_test", "ood"} <= set(here["shift"])


@pytest.mark.slow
@pytest.mark.parametrize("names", [["words", "letters"], list(hub_models.TOPICS)])
def test_a_table_of_text_has_them_all(tmp_path, names):
    table = hub_models.questions(300)
    table = table.join(pd.get_dummies(table["topic"])).assign(letters=table["question"].str.len())
    table = table.assign(user=table.index // 5, day=table.index, w=1 + table.index % 2)
    table.loc[::7, "letters"] = None
    table[["question", "user", "day", "w", *names]].to_csv(
        source := tmp_path / "t.csv", index=False
    )
    experiment = Experiment(
        data={"source": source, "target": names, "group": "user", "time": "day", "weight": "w"},
        model={"name": hub_models.write_text_model(tmp_path / "bert"), "lora": 4},
        train={"epochs": 6, "lr": 0.01},
        ensemble={"members": 1},
        evaluate={"shifts": ["typos"], "severities": [3]},
    )
    results = run_here(experiment, tmp_path / "run")
    assert not {"unlearned", "unlearned_target", "time_overlap"} & checks(results).keys()
    predictor = Predictor.load(export(tmp_path / "run", tmp_path / "model"))
    latest = table[-60:]
    found = pd.DataFrame(predictor.predict(list(latest["question"])).mean, latest.index, names)
    assert found.corrwith(latest[names].astype(float)).min() > 0.7
