"""Dates, and columns of many categories."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from members.data.preprocessing.columns import Date, TargetEncoded
from members.data.preprocessing.dates import moments_of, order_of
from members.errors import InputError
from orchestrator.data import load_dataset
from orchestrator.data.tables.dates import holds_dates
from orchestrator.data.tables.target_encoding import fit_target_encoding, folds_of, signals_of
from orchestrator.settings.sections import Data

DAYS = pd.Series(pd.date_range("2019-01-01", periods=200, freq="5D"))
SPELLINGS = [
    *("%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m-%d-%y"),
    *("%d %b %Y", "%d-%b-%y", "%d%b%Y", "%B %d, %Y", "%A, %d %B %Y", "%Y-%m-%dT00:00:00Z"),
    "%m/%d/%Y 12:00 AM",
]


def load(folder, columns, name="t.csv", **settings):
    table = pd.DataFrame(columns)
    table = table.assign(x=np.arange(len(table)) % 7, y=np.sin(np.arange(len(table))))
    write = {"csv": table.to_csv, "parquet": table.to_parquet, "xlsx": table.to_excel}
    write[name.rpartition(".")[2]](folder / name, index=False)
    return load_dataset(Data(source=folder / name, **{"features": "full"} | settings), 0)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_is_recognised_and_gives_the_same_days(spelling):
    cells = DAYS[:40].dt.strftime(spelling)
    assert holds_dates(cells)
    assert moments_of(cells, order_of(cells)).tolist() == DAYS[:40].tolist()


@pytest.mark.parametrize("first", ["1500-01-01", "2300-01-01"])
def test_dates_are_recognised_in_any_century(first):
    days = np.datetime64(first) + np.arange(40)
    cells = pd.Series(days.astype(str))
    assert holds_dates(cells)
    np.testing.assert_array_equal(moments_of(cells, None).to_numpy(), days)


def test_every_kind_of_file_gives_the_same_features(tmp_path):
    expected = load(tmp_path, {"day": DAYS}, "t.parquet")
    assert list(expected.preprocessing.columns[0].parts) == [
        *("time", "year_sine", "year_cosine", "day", "weekday")
    ]
    others = [load(tmp_path, {"day": DAYS.dt.strftime(one)}) for one in ("%Y%m%d", "%d.%m.%y")]
    for found in [*others, load(tmp_path, {"day": DAYS}, "t.xlsx")]:
        np.testing.assert_array_equal(found.splits["test"][0], expected.splits["test"][0])


@given(
    st.datetimes(pd.Timestamp("1970-01-02"), pd.Timestamp("2068-01-01")),
    st.sampled_from(["%d/%m/%y %H:%M", "%d %b %Y %I:%M %p", "%Y-%m-%dT%H:%M+05:30"]),
)
def test_a_moment_is_read_back_on_its_own_clock(moment, spelling):
    found = moments_of(pd.Series([moment.strftime(spelling), "", "?"]), "dmy")
    assert found[0] == pd.Timestamp(moment).floor("min") and found[1:].isna().all()


def test_an_ambiguous_order_is_asked_about_unless_a_setting_or_another_column_shows_it(tmp_path):
    early = DAYS[DAYS.dt.day <= 12].reset_index(drop=True)
    unclear = {"day": early.dt.strftime("%d/%m/%Y")}
    with pytest.raises(InputError, match=r"'day' has dates such as .* set data\.date_order"):
        load(tmp_path, unclear)
    expected = load(tmp_path, {"day": early}).splits["train"][0]
    np.testing.assert_array_equal(
        load(tmp_path, unclear, date_order="dmy").splits["train"][0], expected
    )
    shown = load(tmp_path, unclear | {"due": DAYS[: len(early)].dt.strftime("%d/%m/%Y")})
    np.testing.assert_array_equal(shown.splits["train"][0][:, :4], expected[:, :4])


@pytest.mark.parametrize(("cell", "row"), [("soon", 3), ("31/02/2020", 4), ("01/25/2020", 5)])
def test_a_cell_that_is_no_date_is_named_in_any_split(tmp_path, cell, row):
    days = DAYS.dt.strftime("%d/%m/%Y").mask(DAYS.index == row, cell)
    with pytest.raises(InputError, match=rf"t\.csv: line {row + 2}: 'day' .* '{cell}' is not one"):
        load(tmp_path, {"day": days})


def test_midnight_is_next_to_the_minute_before_it_and_other_text_is_no_date(tmp_path):
    clock = pd.date_range("2020-01-01", periods=96, freq="15min").strftime("%H:%M")
    others = {"month": ["may", "june"] * 48, "code": ["45-67-89", "33-44-55"] * 48}
    form = load(tmp_path, {"at": clock} | others).preprocessing
    assert form.names_of(Date) == ["at"]
    rows = pd.DataFrame({"at": ["23:59", "12:00 am", "12:00"], "month": "may", "code": "", "x": 1})
    late, midnight, noon = form.encode(rows)[:, 1:3]
    assert np.abs(late - midnight).max() < 0.02 < 2 < np.abs(noon - midnight).max()
    assert form.decode(form.encode(rows)[0])["at"] == "23:59"


def test_a_placeholder_for_no_date_is_an_empty_cell(tmp_path):
    cells = np.repeat(["9999-12-31", "1900-01-01", "0000-00-00", "unknown"], 50)
    days, missing = DAYS.dt.strftime("%Y-%m-%d"), DAYS.index % 10 == 0
    expected = load(tmp_path, {"day": days.mask(missing, "")})
    found = load(tmp_path, {"day": days.mask(missing, cells)})
    np.testing.assert_array_equal(found.splits["train"][0], expected.splits["train"][0])
    (note,) = (note for note in found.notes if note.startswith("'day' holds"))
    assert "placeholder(s) count as empty, the first in line" in note and "2019" not in note


def test_a_year_that_may_come_first_is_asked_about(tmp_path):
    short = {"day": DAYS.dt.strftime("%y-%m-%d")}
    with pytest.raises(InputError, match='"ymd"'):
        load(tmp_path, short)
    found, expected = load(tmp_path, short, date_order="ymd"), load(tmp_path, {"day": DAYS})
    np.testing.assert_array_equal(found.splits["train"][0], expected.splits["train"][0])


def test_seasons_versions_race_times_and_nothing_are_no_dates(tmp_path):
    at = np.arange(140)
    columns = {
        "season": [f"{2000 + n % 14}-{1 + n % 14:02}" for n in at],
        "version": [f"2.{n % 9}.{10 + n % 3}" for n in at],
        "race": [f"{20 + n % 9}:49" for n in at],
        "nothing": pd.array([None] * 140, "Int64"),
    }
    form = load(tmp_path, columns, "t.parquet").preprocessing
    assert (form.names, form.names_of(Date)) == (["season", "version", "race", "x"], [])


def test_a_forecast_from_one_year_goes_by_the_season(tmp_path):
    deviations = [
        load(tmp_path, {"day": days}, time="day").splits["train"][0][:, :2].std(axis=0)
        for days in (DAYS[:100], DAYS)
    ]
    np.testing.assert_allclose(deviations, [[0.001, 1], [1, 1]], rtol=0.01)


def test_basic_features_leave_dates_as_they_were_and_say_so(tmp_path):
    data = load(tmp_path, {"day": DAYS}, features=None)
    assert list(data.preprocessing.identifiers) == ["day"]
    assert any('data.features = "full"' in note for note in data.notes)


def with_effects(spread, categories=2000, rows=12_000):
    generator = np.random.default_rng(0)
    codes, effects = generator.integers(categories, size=rows), generator.normal(size=categories)
    cells = pd.Series([f"shop {code}" for code in codes], name="shop")
    return cells, effects[codes], spread * effects[codes] + generator.normal(size=rows)


def test_thousands_of_categories_keep_what_their_rows_can_tell():
    cells, effects, targets = with_effects(1.0)
    column, by_fold = fit_target_encoding(cells, signals_of(targets))
    own = by_fold.of(cells, folds_of(len(cells), None))
    # The best estimate from n rows with unit noise has a squared correlation of n / (n + 1).
    others = 0.9 * (cells.map(cells.value_counts()) - 1)
    best = np.sqrt((others / (others + 1)).mean())
    assert np.corrcoef(own[:, 0], effects)[0, 1] == pytest.approx(best, abs=0.015)
    out = np.empty((2, column.width), np.float32)
    column.encode(column.parse(pd.Series([cells[0], "a new shop"])), out)
    assert out[0, 0] != 0 == out[1, 0]


def test_a_training_rows_features_do_not_give_its_target_away(tmp_path):
    cells, _, targets = with_effects(0.0, 250, 4000)
    pd.DataFrame({"shop": cells, "y": targets}).to_csv(tmp_path / "t.csv", index=False)
    data = load_dataset(Data(source=tmp_path / "t.csv", features="full"), 0)
    assert data.preprocessing.names_of(TargetEncoded) == ["shop"]
    features, truth = data.splits["train"]
    assert abs(np.corrcoef(features[:, 0], truth)[0, 1]) < 0.08
