"""What a table's cells mean: money, units, classes, and extreme values."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from members.data.preprocessing.cells import numbers
from members.data.preprocessing.numbers import Numbers
from members.errors import InputError
from orchestrator.data import load_dataset
from orchestrator.data.tables.outliers import are_outliers, spread_of
from tests.orchestrator.cases import birds, on_table


@pytest.fixture
def load(tmp_path):
    return lambda table, **settings: load_dataset(on_table(tmp_path, table, **settings).data, 0)


def text(**columns):
    return pd.DataFrame(columns, dtype="string[pyarrow]")


def test_money_in_any_currency_gives_the_result_of_plain_numbers(load):
    forms = ["R$ {}", "USD {}", "CHF {}", "{} EUR", "US${}", "{} zł", "₩{}"]
    sums = birds()["eggs"] + 10
    priced = pd.DataFrame({f"sum {at}": sums.map(form.format) for at, form in enumerate(forms)})
    plain = pd.DataFrame(dict.fromkeys(priced, sums))
    assert load(priced.join(birds()["kind"])).digests == load(plain.join(birds()["kind"])).digests


def test_an_exponent_is_no_part_of_a_currency(load):
    priced, plain = (birds().assign(eggs=[f"{s}1e1", f"{s}2", f"{s}7"] * 30) for s in ("$", ""))
    assert load(priced).digests == load(plain).digests


def test_two_currencies_in_a_column_are_refused_and_codes_are_not_money(load):
    with pytest.raises(InputError, match=r"'eggs' has '.*' beside sums in"):
        load(birds().assign(eggs=["$1", "€2", "$3"] * 30))
    assert (
        "ref"
        in load(birds().assign(ref=[f"INR{n}" for n in range(90)]), target="kind").describe()[
            "identifiers"
        ]
    )


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False) | st.none(), min_size=1))
def test_plain_numbers_get_pythons_own_values(values):
    frame = text(a=["1", *("NA" if value is None else f" {value!r}" for value in values)])
    found = Numbers(None, False, "").typed(frame, ["a"])["a"]
    np.testing.assert_array_equal(found, np.array([1, *values], float))


def test_a_decimal_mark_that_shows_late_in_a_file_is_not_missed():
    reader, first, second = Numbers(None, False, "--decimal"), text(a=["1.234"]), text(a=["2,5"])
    assert numbers(reader.plain(first, ["a"], first)["a"]).tolist() == [1.234]
    with pytest.raises(InputError, match=r"decimal commas begin .* --decimal"):
        reader.plain(second, ["a"], second)


def test_a_target_with_a_unit_is_refused_unless_classes_are_asked_for(load):
    table = birds(60).assign(kind=[f"{10 + n % 20} kg" for n in range(60)])
    with pytest.raises(InputError, match=r"target 'kind' holds numbers with a unit.* data\.task"):
        load(table)
    assert len(load(table, task="classification").likelihood.classes) == 20


def test_an_input_with_a_unit_is_pointed_out_or_refused_despite_a_few_other_cells(load):
    few = birds().assign(wing=[f"{n % 8} cm" for n in range(90)])
    assert "'wing' holds numbers with a unit" in "".join(load(few).notes)
    with pytest.raises(InputError, match="'wing' holds numbers with a unit"):
        load(birds().assign(wing=["?"] * 9 + ["7"] * 9 + [f"{n} m²" for n in range(72)]))


@pytest.mark.parametrize("task", [None, "classification"])
def test_a_class_that_is_a_number_is_one_class_however_it_is_spelt(load, task):
    table = birds().assign(kind=["0", "1", "01", "+1", "?", "0.0"] * 15)
    data = load(table, task=task)
    labels = np.concatenate([split[1] for split in data.splits.values()])
    assert (data.likelihood.classes, np.bincount(labels).tolist()) == (["0", "1"], [30, 45])
    assert "30 cell(s) spell a class in another way" in "".join(data.notes)
    apart = load(table, task=task, categorical=["kind"])
    assert sorted(apart.likelihood.classes) == ["+1", "0", "01", "1", "?"]


def test_codes_keep_their_zeros(load):
    codes = ["007", "010", "1.1", "1.10", "12345678901234567891", "12345678901234567892"]
    found = load(birds().assign(kind=codes * 15), task="classification").likelihood.classes
    assert sorted(found) == codes


@pytest.mark.parametrize(
    ("stranger", "how"), [("0.5", "split_column"), ("2", "test_rows"), ("maybe", "split_column")]
)
def test_test_rows_decide_neither_the_task_nor_the_classes(load, tmp_path, stranger, how):
    table = birds().assign(kind=["0", "1"] * 44 + [stranger] * 2)
    (tmp_path / "rows.json").write_text(str(list(range(80, 90))))
    if how == "split_column":
        table["set"] = ["train"] * 80 + ["test"] * 10
    settings = {how: "set" if how == "split_column" else tmp_path / "rows.json"}
    with pytest.raises(InputError, match=f"line 90 has the class '{stranger}', which training"):
        load(table, **settings)
    searched = load_dataset(on_table(tmp_path, table, **settings).data, 0, test=False)
    assert searched.likelihood.classes == ["0", "1"]


def test_a_test_file_matches_in_any_case_and_its_copied_rows_are_counted(load, tmp_path):
    tested = pd.concat([birds(20, seed=1), birds()]).rename(columns=str.upper)
    tested.to_csv(tmp_path / "test.csv", index=False)
    data = load(birds(), test_source=tmp_path / "test.csv", validation_fraction=0)
    assert "90 of 110 test rows are identical to" in "".join(data.notes)
    assert "are identical to" not in "".join(load(birds()).notes)


def test_an_identifier_of_twenty_digits_is_an_identifier(load):
    table = birds().assign(ring_id=[str(10**19 + n) for n in range(90)])
    assert load(table).preprocessing.identifiers == ["ring_id"]


def line(**cells):
    """y is x plus unit noise. Rows from 240 on test, and the 24 before them validate."""
    generator = np.random.default_rng(0)
    x = generator.permutation(300) % 100.0
    split = ["train"] * 216 + ["val"] * 24 + ["test"] * 60
    table = pd.DataFrame({"set": split, "x": x, "y": x + generator.normal(size=300)})
    for name, changes in cells.items():
        table.loc[list(changes), name] = list(changes.values())
    return table


@pytest.mark.parametrize(
    "wild", [[999999] * 3, [-999], [1e4, -1e7, 1e300], [500, 2500, 12000, 60000, 300000]]
)
def test_wild_inputs_are_named_and_do_not_erase_their_column(load, wild):
    table = line(x=dict(enumerate(wild)))
    data = load(table, split_column="set")
    assert data.sizes == {"train": 216, "validation": 24, "test": 60}
    assert data.splits["test"][0].std() > (0.01 if 1e300 in wild else 0.3)
    assert wild[0] == 500 or "line 2" in data.cautions[0].finding
    (column,) = data.preprocessing.columns
    restored = np.sort(column.restored(data.splits["test"][0][:, 0]))
    np.testing.assert_allclose(restored, np.sort(table["x"][240:]), atol=1e-3)


def test_wild_targets_and_wild_held_out_cells_count_but_set_no_scale(load):
    table = line(x={220: 1e6, 250: -1e6}, y={0: 123456, 260: 654321})
    data = load(table, split_column="set")
    assert data.sizes == {"train": 216, "validation": 24, "test": 60}
    assert (data.splits["train"][1].max(), data.splits["test"][1].max()) == (123456, 654321)
    assert data.likelihood.spread == pytest.approx(table["y"][1:216].std(ddof=0))
    assert "line 2" in data.cautions[0].finding and "line 252" in data.notes[-1]


@pytest.mark.parametrize(("code", "every"), [(-200, 5), (-1, 10), (999999, 150), (-9999, 300)])
def test_a_likely_code_in_the_target_is_asked_about(load, code, every):
    table = line(y=dict.fromkeys(range(0, 300, every), code))
    table["y"] = table["y"].where(table["y"] == code, table["y"].abs())
    with pytest.raises(InputError, match=rf"data\.missing = \[{code}\]"):
        load(table)
    assert sum(load(table, missing=[code]).sizes.values()) == 300 - 300 // every
    assert sum(load(table, missing=[]).sizes.values()) == 300


AMOUNTS, RATINGS = np.linspace(0.5, 900, 300), np.arange(300) % 5 + 1.0


@pytest.mark.parametrize(
    ("real", "planted", "codes"),
    [
        (AMOUNTS, [-1, -2] * 15, "-2, -1"),
        (AMOUNTS, [-7, -8, -9] * 10, "-9, -8, -7"),
        (AMOUNTS - 1, [-200] * 50, "-200"),
        (np.exp(AMOUNTS / 60) - 3, [-9999] * 25, "-9999"),
        (AMOUNTS, [9999998] * 3, "9999998"),
        (AMOUNTS, [1e20] * 3, "1e+20"),
        (RATINGS, [-999] * 40, "-999"),
        (RATINGS, [-1] * 40, None),
        (np.arange(300) % 31 - 1.0, [], None),
        (AMOUNTS, [20_000] * 12, None),
        (AMOUNTS, [999], None),
    ],
)
def test_several_codes_are_found_and_real_values_are_not(load, real, planted, codes):
    table = line().assign(y=np.append(planted, real[: 300 - len(planted)]))
    if codes:
        with pytest.raises(InputError, match=re.escape(f"data.missing = [{codes}]")):
            load(table)
    else:
        assert sum(load(table).sizes.values()) == 300


def test_an_input_can_be_kept_linear(load):
    table = line(x={0: 999999})
    data = load(table, split_column="set", keep_outliers=True)
    assert data.preprocessing.columns[0].std == pytest.approx(table["x"][:216].std(ddof=0))


def test_a_common_code_for_unknown_is_learned_and_a_shifted_test_set_is_scored(load):
    coded = load(line(x=dict.fromkeys(range(0, 300, 8), -9999)), split_column="set")
    assert (coded.sizes["test"], len(coded.cautions)) == (60, 1)
    shifted = load(line(x=dict.fromkeys(range(240, 300), 1e4)), split_column="set")
    assert shifted.sizes["test"] == 60 and "60 row(s) have a value of 'x' far" in shifted.notes[-1]


ORDINARY = {
    "normal": lambda g: g.normal(size=500),
    "skewed": lambda g: g.lognormal(size=500),
    "a rare flag": lambda g: np.arange(500.0) == 7,
    "mostly zeros": lambda g: (g.random(500) < 0.1) * g.uniform(100, 2000, 500),
    "levels of a design": lambda g: g.choice([-5, -2.4, -2.3, -2.3, -2.3, -2.2, 0], 500),
    "one value and its neighbours": lambda g: g.choice([-1, 0, 1], 500, p=[0.02, 0.96, 0.02]),
}


@pytest.mark.parametrize("name", ORDINARY)
@given(st.integers(0, 999))
def test_ordinary_columns_have_no_outliers_and_a_planted_one_is_found(name, seed):
    values = ORDINARY[name](np.random.default_rng(seed)).astype(float)
    assert spread_of(values)[:2] == (values.min(), values.max())
    if name != "levels of a design":
        planted = np.append(values, [np.nan, 1e6])
        assert np.flatnonzero(are_outliers(planted)).tolist() == [501]
