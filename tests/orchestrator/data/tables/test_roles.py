"""`data.group`, `data.time` and `data.weight`."""

import json
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from members import MultiswagError, Predictor
from orchestrator import export
from orchestrator.data import load_dataset
from orchestrator.data.splits import Keys, choose_rows
from orchestrator.data.tables.target_encoding import fit_target_encoding, folds_of
from orchestrator.settings.sections import Data
from tests.orchestrator.cases import on_table, run_here


def visits(rows=200):
    """The target `y` is the row's number, so that a split's rows can be found again."""
    generator = np.random.default_rng(0)
    days = pd.Timestamp("2021-01-01") + pd.to_timedelta(generator.integers(60, size=rows), "D")
    columns = {"patient_id": generator.integers(30, size=rows), "day": days}
    columns |= {"x": generator.normal(size=rows), "y": np.arange(rows) + 0.5}
    return pd.DataFrame(columns | {"w": generator.integers(1, 9, rows)})


@pytest.fixture
def load(tmp_path):
    def loaded(table, **keys):
        table.to_csv(tmp_path / "t.csv", index=False)
        return load_dataset(Data(source=tmp_path / "t.csv", **{"target": "y"} | keys), 0)

    return loaded


def parts_of(data, table):
    return {split: table.iloc[data.targets(split, 1).long().numpy()] for split in data.sizes}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(1, 12), min_size=6, max_size=15),
    st.sampled_from(["group", "time"]),
    st.sampled_from([None, 3]),
    st.integers(0, 99),
)
def test_no_block_lies_in_two_splits(sizes, key, folds, seed):
    blocks = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(sizes)), sizes))
    keys = Keys(blocks % 2, *((blocks, None) if key == "group" else (None, 1.0 * blocks)))
    tested = []
    for fold in range(folds) if folds else [None]:
        data = Data(folds=folds, fold=fold, **{key: "k"})
        picked = choose_rows({"train": keys}, data, seed, True, False, 0)
        found = [blocks[rows] for _, rows in picked.values()]
        assert all(map(len, found))
        for one, later in combinations(found, 2):
            assert not set(one) & set(later)
            assert key == "group" or one.max() < later.min()
        assert sum(map(len, found)) == len(blocks) or (folds and key == "time")
        tested += picked["test"][1].tolist()
    assert len(set(tested)) == len(tested)
    assert len(tested) == len(blocks) or not folds or key == "time"


def test_groups_are_no_input_and_are_the_items_of_intervals(load):
    data = load(table := visits(), group="Patient_ID", weight="w", target=None, features="full")
    assert (data.preprocessing.names, data.leaks) == (["day", "x"], {})
    parts = parts_of(data, table)
    assert sum(part["patient_id"].nunique() for part in parts.values()) == 30
    for split in ("validation", "test"):
        sizes = parts[split].groupby("patient_id", sort=False).size()
        assert data.item_sizes(split, 1).tolist() == sizes.tolist()
        weights = parts[split]["w"] / parts[split]["w"].mean()
        assert data.sample(split).weights.tolist() == pytest.approx(weights.tolist())


@pytest.mark.parametrize("spelling", ["%d/%m/%Y", "%b %d, %Y", "%Y%m%d", "%Y-%m-%dT%H:%M+02:00"])
def test_the_latest_rows_are_held_out_however_dates_are_spelled(load, spelling):
    table = visits()
    data = load(table.assign(day=table["day"].dt.strftime(spelling)), time="day")
    train, validation, test = (part["day"] for part in parts_of(data, table).values())
    assert train.max() < validation.min() <= validation.max() < test.min()
    assert abs(len(test) - 40) <= 3


def test_with_a_time_the_groups_that_begin_last_are_held_out(load):
    data = load(table := visits(), group="patient_id", time="day", features="full")
    assert "day" in data.preprocessing.names
    parts = parts_of(data, table).values()
    train, validation, test = (part.groupby("patient_id")["day"].min() for part in parts)
    assert len(train) + len(validation) + len(test) == 30
    assert train.max() <= validation.min() <= validation.max() <= test.min()
    assert list(data.leaks) == ["time_overlap"]


def test_the_unit_of_weights_leaves_no_trace(load):
    table = visits()
    weighted = load(table, weight="w").digests
    assert load(table.assign(w=table["w"] / 3e7), weight="w").digests == weighted
    plain = load(table, ignore=["w"]).digests
    assert load(table.assign(w=2.5), weight="w").digests == plain != weighted
    zeroed = load(table.assign(w=(table.index >= 20) * 3), weight="w")
    assert zeroed.digests == load(table[20:], ignore=["w"]).digests


def with_cell(column, value):
    table = visits().astype({column: object})
    table.loc[4, column] = value
    return table


@pytest.mark.parametrize(
    ("table", "keys", "said"),
    [
        (with_cell("w", -2), {"weight": "w"}, "line 6: the weight 'w' is -2"),
        (with_cell("w", None), {"weight": "w"}, "line 6: the weight 'w' is empty"),
        (with_cell("w", "heavy"), {"weight": "w"}, "line 6: 'w' holds numbers, and 'heavy'"),
        (visits().assign(w=0), {"weight": "w"}, "is 0 in every row, from line 2"),
        (with_cell("day", None), {"time": "day"}, "line 6: the time 'day' is empty"),
        (with_cell("day", "soon"), {"time": "day"}, "line 6: 'day' holds dates"),
        (visits().assign(day=["01/02/2021", "03/04/2021"] * 100), {"time": "day"}, "date_order"),
        (visits().assign(day=7), {"time": "day"}, "'day' has 1 distinct time"),
        (with_cell("patient_id", None), {"group": "patient_id"}, "line 6: the group"),
        (visits().assign(g=[*"ab"] * 100), {"group": "g"}, "has 2 group.* need at least 3"),
        (visits(), {"group": "patient_id", "folds": 31}, "31 folds need at least 31"),
        (visits(), {"group": "patient"}, "data.group: .* mean 'patient_id'"),
        (visits(), {"weight": "y"}, "data.weight: 'y' is the target"),
        (
            visits().assign(part=["train", "test"] * 100),
            {"group": "patient_id", "split_column": "part"},
            "lie in both the train and the test split",
        ),
    ],
)
def test_what_cannot_be_split_or_weighted_is_refused(load, table, keys, said):
    with pytest.raises(MultiswagError, match=said):
        load(table, **keys)


def test_target_encoding_does_not_read_a_rows_own_group():
    groups = np.arange(600) // 10
    signals = np.random.default_rng(0).normal(size=(60, 1))[groups]
    ward = pd.Series(groups.astype(str), name="ward")
    apart, together = (
        fit_target_encoding(ward, signals, own)[1].of(ward, folds_of(len(ward), own))
        for own in (None, groups)
    )
    assert np.corrcoef(apart[:, 0], signals[:, 0])[0, 1] > 0.9 and not together.any()


def test_weights_decide_what_is_learned_and_scored_and_a_repeated_id_is_reported(tmp_path):
    table = visits(600).drop(columns="day")
    table["y"], table["w"] = ["heavy", "light"] * 300, 1
    table.loc[table["y"] == "heavy", "w"] = 9
    changes = {"train.epochs": 4, "train.weight_decay": 0.05, "swag.scale": 0.5, "swag.lr": 0.001}
    changes |= {"model.name": "tabular", "ensemble.members": 1, "ensemble.methods": ["multiswag"]}
    results = run_here(on_table(tmp_path, table, weight="w").override(changes), tmp_path / "run")
    accuracy = results.query("metric == 'accuracy'")["value"]
    assert accuracy.to_numpy() == pytest.approx(0.9, abs=0.01)
    predictor = Predictor.load(export(tmp_path / "run", tmp_path / "model"))
    heavy = predictor.predict(table[["patient_id", "x"]]).mean[:, 0]
    assert torch.allclose(heavy.mean(), torch.tensor(0.9).double(), atol=0.05)
    health = json.loads((tmp_path / "run/analysis.json").read_text())["health"]
    (remedy,) = (one["remedy"] for one in health if one["check"] == "repeated_identifier")
    assert 'data.group = "patient_id"' in remedy
    assert remedy in (tmp_path / "run/run.log").read_text()
