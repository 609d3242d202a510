import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from members.errors import InputError
from orchestrator.data import load_dataset
from orchestrator.data.splits import Keys, choose_rows
from orchestrator.settings.sections import Data
from tests.orchestrator.cases import birds, on_table


@pytest.fixture
def load(tmp_path):
    def loaded(table=None, test=True, **settings):
        return load_dataset(on_table(tmp_path, table, **settings).data, 0, test)

    return loaded


def rows_in(data, split, table):
    """The made-up weights all differ, so they tell the rows apart."""
    return table.reset_index().set_index("grams").loc[data.splits[split][1]].reset_index()


def test_inputs_are_scikit_learns_when_it_is_fitted_on_training_rows(load):
    table = birds().drop(columns="kind").fillna({"coast": ""})
    data = load(table, target="grams")
    train, test = (rows_in(data, split, table) for split in ("train", "test"))
    coasts = OneHotEncoder().fit(train[["coast"]]).transform(test[["coast"]]).toarray()
    wing, eggs = StandardScaler().fit(train[["wing", "eggs"]]).transform(test[["wing", "eggs"]]).T
    assert np.isnan(wing).any()
    expected = np.column_stack([coasts, np.nan_to_num(wing), np.isnan(wing), eggs])
    np.testing.assert_allclose(data.splits["test"][0], expected, atol=1e-6)
    scale = data.likelihood.centre, data.likelihood.spread
    assert scale == pytest.approx((train["grams"].mean(), train["grams"].std(ddof=0)))


def test_rows_that_are_held_out_change_nothing_that_is_fitted(load):
    table = birds()
    before = load(table, target="grams")
    held = [row for s in ("validation", "test") for row in rows_in(before, s, table)["index"]]
    table.loc[held, ["coast", "wing", "eggs", "grams"]] = ["inland", 1e6, np.nan, -5.5]
    after = load(table, target="grams")
    assert (after.preprocessing, after.likelihood) == (before.preprocessing, before.likelihood)
    assert after.digests["train"] == before.digests["train"]
    assert "18 row(s) have a value of 'coast' that training lacked" in "".join(after.notes)
    assert "18 row(s) have no 'eggs', which training always had" in after.notes[-1]


@pytest.mark.parametrize(
    ("settings", "classes"),
    [
        ({}, ["auk", "gull", "tern"]),
        ({"target": "grams"}, []),
        ({"target": "eggs"}, ["0", "3", "6", "9", "12"]),
        ({"target": "eggs", "task": "regression"}, []),
    ],
)
def test_the_target_decides_the_task_unless_it_is_given(load, settings, classes):
    data = load(birds().assign(eggs=lambda table: 3.0 * table["eggs"]), **settings)
    assert list(data.likelihood.classes) == classes


def test_columns_can_be_left_out_or_read_as_codes(load):
    form = load(ignore=["coast", "wing", "grams"], categorical=["eggs"]).preprocessing
    assert (form.names, form.columns[0].categories) == (["eggs"], list("01234"))


def changed(row, **cells):
    table = birds().astype(object)
    table.loc[row, list(cells)] = list(cells.values())
    return table


@pytest.mark.parametrize(
    ("table", "note", "inputs"),
    [
        (birds().assign(name=[f"bird {n}" for n in range(90)]), "differs: ring_id, name", 4),
        (birds().assign(n=range(90)), "'n' counts the rows", 5),
        (birds().assign(year=2024, remark=None), "all training rows: year, remark", 4),
        (changed(7, kind="gulll"), "The class in line 9 has no other row", 4),
        (changed(7, kind="gulll"), "is it a misspelling of that in line", 4),
        (changed(slice(4, 6), kind="Auk"), "'Auk' and 'auk' differ only in case", 4),
        (changed(slice(4, 9), coast="NORTH"), "In 'coast', 'NORTH' and 'north' differ", 4),
        (changed(slice(4, 6), kind=None), "3 row(s) without 'kind'; the first is line 6", 4),
    ],
    ids=range(8),
)
def test_what_is_odd_but_usable_is_noted(load, table, note, inputs):
    data = load(table, target="kind")
    assert note in "\n".join(data.notes)
    assert len(data.preprocessing.columns) == inputs


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        (None, {"target": "Kinds"}, r"no column 'Kinds' \(did you mean 'kind'"),
        (None, {"ignore": ["wings"]}, "data.ignore: the table has no column 'wings'"),
        (birds().assign(kind=None), {"target": "kind"}, "'kind' is empty in every row"),
        (birds().assign(kind="auk"), {}, "'kind' is 'auk' in every row"),
        (birds().assign(kind=2.5), {}, "'kind' is 2.5 in every training row"),
        (birds().assign(kind=[f"b{n}" for n in range(90)]), {}, "looks like an identifier"),
        (None, {"task": "regression"}, "'kind' holds numbers, and '[a-z]+' is not one"),
        (changed(7, wing="2o.1"), {}, "line 9: 'wing' holds numbers, and '2o.1' .*data.ignore"),
        (changed(7, wing="inf"), {}, "line 9: 'wing' holds numbers, and 'inf'"),
        (birds()[["ring_id", "kind"]], {}, r"no column is left to predict from \(ring_id"),
        (changed(7, wing="12%"), {}, "'wing' has '.*' beside '12%'"),
        (changed(slice(60), wing="unknown"), {}, "'wing' holds numbers, and 'unknown'"),
        (birds().assign(wing=[f"{n}.5 cm" for n in range(90)]), {}, "numbers with a unit"),
        (
            birds().assign(set=["test"] + ["train"] * 89, kind=[None] + ["a", "b"] * 44 + ["a"]),
            {"split_column": "set"},
            "no row that has a target is given to the test split",
        ),
        (None, {"image_size": 8}, "data.image_size: goes with images"),
        (None, {"fold": 1}, "data.fold: goes with data.folds"),
        (None, {"folds": 3, "fold": 3}, "there are 3 folds"),
        (None, {"split_column": "coast"}, "line 2 has '.*', which is not train"),
    ],
    ids=range(18),
)
def test_what_cannot_be_used_is_refused_with_the_cause(load, table, settings, message):
    with pytest.raises(InputError, match=message):
        load(table, **settings)


@pytest.mark.parametrize("how", ["split_column", "test_rows", "test_source"])
def test_given_splits_are_kept_and_a_search_gets_the_same_training_rows(load, tmp_path, how):
    table = changed(2, grams=None)
    tested = table.index % 9 == 4
    source, settings = table, {"target": "grams", "ignore": ["kind"]}
    if how == "split_column":
        source, settings[how] = table.assign(set=np.where(tested, "Test", "train")), "set"
    elif how == "test_rows":
        (tmp_path / "rows.json").write_text(json.dumps([[0], np.flatnonzero(tested).tolist()]))
        settings |= {how: tmp_path / "rows.json", "fold": 1}
    else:
        table[tested].iloc[:, -2::-1].to_csv(tmp_path / "test.tsv", sep="\t")
        source, settings[how] = table[~tested], tmp_path / "test.tsv"
    data = load(source, **settings)
    assert sorted(data.splits["test"][1]) == sorted(table["grams"][tested])
    assert data.sizes == {"train": 71, "validation": 8, "test": 10}
    searched = load(source, test=False, **settings).digests
    assert searched == {split: data.digests[split] for split in ("train", "validation")}


@given(st.lists(st.integers(8, 40), min_size=2, max_size=4), st.integers(2, 7), st.integers(0, 99))
def test_folds_test_every_row_once_with_the_classes_in_proportion(counts, folds, seed):
    labels, tested = np.repeat(np.arange(len(counts)), counts), []
    for fold in range(folds):
        picked = choose_rows(
            {"train": Keys(labels)}, Data(folds=folds, fold=fold), seed, True, False, 0
        )
        assert sorted(row for _, rows in picked.values() for row in rows) == [*range(len(labels))]
        tested += picked["test"][1].tolist()
        taken = np.bincount(labels[picked["test"][1]], minlength=len(counts))
        assert np.abs(taken - np.array(counts) / folds).max() < 3
    assert sorted(tested) == [*range(len(labels))]


@pytest.mark.parametrize(
    ("name", "identifies"),
    [
        ("PassengerId", True),
        ("Order no.", True),
        ("index", True),
        ("cost_index", False),
        ("paid", False),
    ],
)
def test_whole_numbers_that_all_differ_are_an_identifier_only_by_their_name(load, name, identifies):
    found = load(birds().rename(columns={"ring_id": name})).preprocessing
    assert (name in found.identifiers, name in found.names) == (identifies, not identifies)


def test_other_units_or_categories_are_other_data_though_they_encode_alike(load):
    table = birds()
    tables = table, table.assign(eggs=4 * table["eggs"]), table.replace("south", "sud")
    found = [load(one) for one in tables]
    assert len({data.splits["train"][0].tobytes() for data in found}) == 1
    assert len({data.digests["train"] for data in found}) == 3


def test_a_category_is_known_however_pandas_holds_it(load):
    table = birds().assign(zip=["007", "0.50", "x"] * 30, day=["2020-01-02", "2021-03-04"] * 45)
    form = load(table, target="kind", categorical=["zip"]).preprocessing
    typed = table.assign(zip=[7, 0.5, "x"] * 30, day=pd.to_datetime(table["day"]))
    np.testing.assert_array_equal(form.encode(typed), form.encode(table))
    assert form.unseen(typed) == []


def test_data_tells_its_size_in_memory_and_its_kinds_defaults(load):
    table, images = load(birds()), load_dataset(Data(), 0)
    assert table.nbytes == 90 * (4 * table.preprocessing.width + 8)
    assert images.nbytes == 1797 * 8 * 8
    assert (table.defaults()["evaluate.shifts"], images.defaults()) == ([], {})
