"""One value is read alike in every spelling and type, in training and by every way in."""

import json
import time
from dataclasses import asdict
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from members.data.preprocessing.columns import Numeric, Text
from members.data.preprocessing.tables import TableFormat
from members.deploy.bundle import Bundle
from members.errors import InputError
from members.likelihoods import Gaussian
from members.networks import Network
from orchestrator.data import load_dataset
from orchestrator.data.rules import USUAL_RULES, Rules
from orchestrator.data.tables.dates import fit_date
from orchestrator.data.tables.files import ReadOptions, TableFile
from orchestrator.deploy.inputs import TableOptions, read_chunks
from orchestrator.serving.inputs import reader_for
from orchestrator.settings.sections import Data

HOURS = pd.Series(pd.date_range("2023-02-01", periods=60, freq="37h", tz="America/New_York"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("spellings")


def load(folder, columns, name="t.csv", rules=USUAL_RULES, **options):
    table = pd.DataFrame(columns)
    table = table if "y" in table else table.assign(y=np.sin(np.arange(len(table))))
    (table.to_csv if name.endswith("csv") else table.to_parquet)(folder / name, index=False)
    return load_dataset(
        Data(source=folder / name, target="y", features="full", **options), 0, rules=rules
    )


def bundle_of(form):
    """The format is as a predictor reads it from its file."""
    stored = TableFormat.from_json(json.loads(json.dumps(asdict(form))))
    return Bundle(Network("mlp", (form.width,), 2), stored, Gaussian(0, 1), [], {}, [])


def of_file(form, path):
    chunks = read_chunks(bundle_of(form), path, TableOptions(), [])
    return np.concatenate([chunk.encoded for chunk in chunks])


def every_way(folder, form, **columns):
    """Return the features, which a frame, a file, and requests of one row must agree on."""
    frame, reader = pd.DataFrame(columns, dtype=object), reader_for(bundle_of(form))
    frame.assign(other="-").to_csv(folder / "new.csv", index=False)
    bodies = (json.dumps([row], default=str).encode() for row in frame.to_dict("records"))
    served = np.concatenate([reader.read(body).encoded for body in bodies])
    np.testing.assert_array_equal(form.encode(frame), served)
    np.testing.assert_array_equal(of_file(form, folder / "new.csv"), served)
    return served


def amounts(mark, **fields):
    return TableFormat([Numeric("a", 0, 1, False)], (), mark == ",", decimal=mark, **fields)


@settings(max_examples=12, derandomize=True)
@given(
    st.lists(st.integers(-(10**7), 10**7), min_size=1, max_size=3),
    st.sampled_from([0, 2, 3]),
    st.sampled_from([",.", ".,", " ,", "'."]),
    st.sampled_from(["{}", "${}", "{} €", "{}%"]),
)
def test_a_formatted_number_has_its_value_by_every_way_in(folder, units, digits, marks, shape):
    values = np.array(units) / 10**digits
    spelt = [shape.format(f"{v:,.{digits}f}".translate(str.maketrans(",.", marks))) for v in values]
    found = every_way(folder, amounts(marks[1]), a=spelt)[:, 0]
    np.testing.assert_allclose(found, values / (100 if "%" in shape else 1), rtol=1e-6)


@pytest.mark.parametrize(("mark", "expected"), [(".", [1200, 1.2]), (",", [1.2, 1200])])
def test_the_mark_that_training_found_decides_an_unclear_number(folder, mark, expected):
    form = load(folder, {"a": [f"{n}{mark}5" for n in range(30)], "y": range(30)}).preprocessing
    found = form.columns[0].restored(every_way(folder, form, a=["1,200", "1.200"])[:, 0])
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_file_may_show_another_mark_but_rows_in_memory_never_change_each_other(folder):
    rows = pd.DataFrame({"a": ["1,200", "0,5"]})
    rows.to_csv(folder / "new.csv", index=False)
    np.testing.assert_allclose(of_file(amounts("."), folder / "new.csv")[:, 0], [1.2, 0.5])
    with pytest.raises(InputError, match="'1,200' in 'a' could be a fraction or thousands"):
        amounts(".").encode(rows)
    typed = amounts(",").encode(pd.DataFrame({"a": ["1.200", 1.234, Decimal("1.234")]}))
    np.testing.assert_allclose(typed[:, 0], [1200, 1.234, 1.234], rtol=1e-6)


def test_dollars_truths_and_formula_errors_are_read_among_numbers(folder):
    cells = ["$1,200", True, "FALSE", Decimal("2.50"), "#DIV/0!", "#VALUE!", None]
    found = every_way(folder, amounts(None), a=cells)[:, 0]
    np.testing.assert_array_equal(found, [1200, 1, 0, 2.5, np.nan, np.nan, np.nan])
    errors, blanks = (
        load(folder, {"a": [mark, *range(29)], "y": [*range(29), mark]}) for mark in ("#REF!", "")
    )
    assert errors.digests == blanks.digests


@pytest.mark.parametrize("kind", ["Int8", "Float32", "boolean", "category", "int64[pyarrow]"])
def test_a_nullable_type_reads_as_its_numbers(kind):
    frame = pd.DataFrame({"a": pd.array([1, 0, None], kind)})
    for found in (amounts(".").encode(frame), amounts(".").encode_few(frame)[0]):
        np.testing.assert_array_equal(found[:, 0], [1, 0, np.nan])


@pytest.mark.parametrize("cell", ["1" * 60_000 + "x", "$" + " " * 60_000 + "x", "1," * 30_000])
def test_a_long_cell_is_refused_at_once(cell):
    form, start = amounts(".", missing=[-1, "no value"]), time.process_time()
    with pytest.raises(InputError, match="is not one"):
        reader_for(bundle_of(form)).read(json.dumps([{"a": cell}]).encode())
    assert time.process_time() - start < 1


def test_a_category_matches_in_any_case_unless_training_told_the_cases_apart(folder):
    form = load(folder, {"a": ["North", "Straße", "mA", "MA"] * 15}).preprocessing
    expected = every_way(folder, form, a=["North", "North", "Straße", "mA", "MA", "new"])
    found = every_way(folder, form, a=["NORTH", "nOrth", "STRASSE", "mA", "MA", "ma"])
    np.testing.assert_array_equal(found, expected)
    assert found.sum(axis=0).tolist() == [1, 2, 1, 1]


def test_true_and_one_are_the_same_category(folder):
    for trained, asked in (([False, True], [0, 1.0]), ([0, 1], ["FALSE", True])):
        form = load(folder, {"a": trained * 15}, categorical=["a"]).preprocessing
        assert every_way(folder, form, a=asked).tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_the_same_instants_give_the_same_features_across_daylight_saving(folder, name):
    # A typed column names its zone, so its winter alone tells the summer's clock.
    form = load(folder, {"at": HOURS if name == "t.csv" else HOURS[:24]}, name).preprocessing
    later = pd.Series(pd.date_range("2023-11-04 23:30", periods=5, freq="1h", tz=HOURS.dt.tz))
    expected = every_way(folder, form, at=later.dt.tz_localize(None))
    in_utc = later.dt.tz_convert("UTC")
    spellings = [
        in_utc.dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
        later.dt.strftime("%d %b %Y %I:%M %p %Z"),
        [one.to_pydatetime().astimezone(ZoneInfo("Asia/Kolkata")) for one in later],
    ]
    for cells in spellings:
        np.testing.assert_array_equal(every_way(folder, form, at=cells), expected)
    np.testing.assert_array_equal(form.encode(pd.DataFrame({"at": in_utc})), expected)


def test_times_of_many_zones_are_put_on_one_clock_and_an_unknown_clock_is_not_guessed(folder):
    zones = ["UTC", "UTC", "Asia/Tokyo"] * 20
    mixed = [str(one.tz_convert(zone)) for one, zone in zip(HOURS, zones, strict=True)]
    in_utc = load(folder, {"at": HOURS.dt.tz_convert("UTC")})
    assert load(folder, {"at": mixed}).digests == in_utc.digests
    with pytest.raises(InputError, match="a zone that is not known"):
        in_utc.preprocessing.encode(pd.DataFrame({"at": ["2023-03-01 12:00 XYZ"]}))
    naive = load(folder, {"at": HOURS.dt.tz_localize(None)}).preprocessing
    with pytest.raises(InputError, match="a zone and training's had none"):
        naive.encode(pd.DataFrame({"at": HOURS}))


def test_a_time_of_day_in_another_zone_stays_a_time_of_day():
    column = fit_date(pd.Series(["01:00-05:00", "22:00-05:00"]), None)
    assert column.moments(pd.Series(["03:00Z"]))[0] == pd.Timestamp("1970-01-01 22:00")


@pytest.mark.parametrize("spelling", ["%d/%m/%y", "%d-%b-%y", "%b %d, %y 10:30"])
@pytest.mark.parametrize(
    ("name", "years"),
    [
        ("day", [1952, 2005]),
        ("day", range(1940, 1966)),
        ("day", range(1922, 2006)),
        ("day", range(1995, 2025)),
        ("due", range(2020, 2051)),
        ("born", range(1918, 1950)),
    ],
)
def test_two_digit_years_get_their_century(name, years, spelling):
    days = pd.Series([pd.Timestamp(year, 4, 3) for year in years], name=name)
    column = fit_date(days.dt.strftime(spelling), "dmy")
    assert column.moments(days.dt.strftime(spelling)).year.tolist() == list(years)


def test_every_spelling_of_a_day_is_that_day_and_its_century_is_trainings(folder):
    days = pd.Series(pd.date_range("1940-01-13", periods=40, freq="500D"))
    form = load(folder, {"day": days.dt.strftime("%d/%m/%Y")}).preprocessing
    typed = pd.Timestamp("1952-04-03")
    cells = ["1952-04-03", "03/04/52", 19087, "19087.0", 19520403, typed, typed.date()]
    found = every_way(folder, form, day=[*cells, "#VALUE!", None])
    assert (found[:-2] == found[0]).all() and np.isnan(found[-2:]).all()
    assert form.columns[0].moments(pd.Series([19087.75]))[0] == typed.replace(hour=18)


def coded(number, word, day):
    rows = range(60)
    return {
        "a": [number[n % len(number)] if n % 5 == 0 else n / 4 for n in rows],
        "kind": [word[n % len(word)] if n % 4 == 0 else "ab"[n % 2] for n in rows],
        "day": [day if n % 7 == 0 else f"2020-01-{1 + n % 28:02}" for n in rows],
        "y": [number[n % len(number)] if n % 6 == 0 else n / 8 for n in rows],
    }


def test_missing_codes_are_empty_cells_in_training_in_a_test_file_and_at_prediction(folder):
    codes = {"missing": [-9999, "not asked", "1970-01-01"], "decimal": "."}
    columns = coded([-9999, "-9999.0", "-9,999", "Not asked"], ["NOT ASKED", -9999], "1970-01-01")
    loaded = []
    for table, options in ((columns, codes), (coded([""], [""], ""), {})):
        pd.DataFrame(table).to_csv(folder / "test.csv", index=False)
        loaded.append(load(folder, table, test_source=folder / "test.csv", **options))
    assert loaded[0].digests == loaded[1].digests and loaded[0].sizes["test"] == 50
    found = every_way(
        folder,
        loaded[0].preprocessing,
        a=[None, -9999, "-9999.0", "-9,999", "not asked"],
        kind=[None, -9999.0, "-9999,0", "Not  Asked", "-9999"],
        day=[None, "1970-01-01", pd.Timestamp(0), -9999, "not asked"],
    )
    assert (found == found[0]).all()


def test_a_code_is_found_in_float32_and_spares_an_identifier(folder):
    single = pd.DataFrame({"a": np.array([99.9, 1], np.float32)})
    assert np.isnan(amounts(".", missing=[99.9]).encode(single)[:, 0]).tolist() == [True, False]
    form = load(folder, {"id": range(60), "a": np.arange(60) % 7}, missing=[9]).preprocessing
    assert form.identifiers == ["id"]


@pytest.mark.parametrize("word", ["NA", "NULL", "n/a"])
def test_a_class_that_is_named_like_an_empty_cell_is_asked_about(folder, word):
    table = {"a": range(61), "y": [word, "EU", "None"] * 20 + [""]}
    with pytest.raises(InputError, match=r"line 2: .* data\.missing = \[\] for a class"):
        load(folder, table)
    for missing, classes in (([], {word, "EU", "None"}), ([word], {"EU", "None"})):
        data = load(folder, table, missing=missing)
        labels = np.concatenate([split[1] for split in data.splits.values()])
        assert set(data.likelihood.classes) == classes
        assert np.bincount(labels).tolist() == [20] * len(classes)


@pytest.mark.parametrize("values", [[0, 1], [0.5, 1.5]])
def test_na_among_numbers_is_an_empty_target_without_a_question(folder, values):
    assert sum(load(folder, {"a": range(60), "y": [*values, "NA"] * 20}).sizes.values()) == 40


def test_a_group_named_na_is_asked_about(folder):
    table = {"a": range(60), "site": ["NA", *"abcdefghi"] * 6}
    with pytest.raises(InputError, match=r"if 'NA' names a group, set data\.missing = \[\]"):
        load(folder, table, group="site")
    assert sum(load(folder, table, group="site", missing=[]).sizes.values()) == 60


@pytest.mark.parametrize("targets", [["cat", "dog"], [0.5, 1.5]])
def test_a_row_without_inputs_counts_and_a_footnote_does_not(folder, targets):
    inputs = [None, None, *range(38), None]
    table = {"y": [*targets * 20, "Source: a survey"], "a": inputs, "b": inputs}
    task = "classification" if "cat" in targets else "regression"
    assert sum(load(folder, table, task=task).sizes.values()) == 40


def test_rules_switch_off_the_reading_of_dates_targets_and_spellings(folder):
    rules = Rules(interpret_dates=False, examine_targets=False, remember_spellings=False)
    born = [f"{13 + n % 9}/04/{50 + n % 9}" for n in range(60)]
    table = {"at": HOURS, "born": born, "kind": ["a", "b"] * 30, "y": ["NA", "x", "z"] * 20}
    data = load(folder, table, rules=rules)
    at, born, kind = data.preprocessing.columns
    assert (at.zone, at.last_year, kind.lenient, sum(data.sizes.values())) == (None, None, None, 40)
    assert born.moments(pd.Series(["03/04/52"]))[0].year == 2052
    assert at.moments(pd.Series(["2023-03-01T12:00Z"]))[0].hour == 12
    assert kind.code_of_cell("A") == -1


@pytest.mark.parametrize("size", [1, 2, 100])
def test_predict_keeps_a_row_of_empty_cells_inside_the_table(folder, size):
    (folder / "new.csv").write_text("a,b\n,\n1,2\n,\n,\n\n3,4\n,\n")
    file = TableFile(folder / "new.csv", options=ReadOptions(keep_empty=True))
    rows = pd.concat(frame for frame, _ in file.chunks_with_copies(size, ()))
    assert rows["a"].to_dict() == {2: "", 3: "1", 4: "", 5: "", 7: "3"}
    found = of_file(amounts("."), folder / "new.csv")[:, 0]
    np.testing.assert_array_equal(found, [np.nan, 1, np.nan, np.nan, 3])


def test_notes_name_lines_and_hold_no_value():
    form = TableFormat([Numeric("a", 0, 1, False, 1234, 5678), Text("b", ["x"], True)])
    rows = pd.DataFrame({"a": [987654.0], "b": ["Elm Street"]}, pd.Index([7], name="line"))
    notes = [one.note for one in form.unseen(rows)]
    assert len(notes) == 2 and all(note.endswith("See line 7") for note in notes)
    assert not any(value in str(notes) for value in ("1234", "5678", "987654", "Elm"))


@pytest.mark.parametrize(
    ("trained", "same", "other"),
    [
        ("${}", ["$7", "USD 7", 7], "£7"),
        ("{}", [7, "$7"], "7%"),
        ("0.{:02}", [0.07, "7%"], None),
        ("{}%", ["7%", 0.07], "$7"),
    ],
)
def test_another_unit_than_trainings_is_refused(folder, trained, same, other):
    form = load(folder, {"a": [trained.format(n % 30) for n in range(60)]}).preprocessing
    assert len({every_way(folder, form, a=[cell]).item() for cell in same}) == 1
    if other:
        pd.DataFrame({"a": [other]}).to_csv(folder / "new.csv", index=False)
        with pytest.raises(InputError, match=r"line 2: 'a' is in .* training's unit"):
            of_file(form, folder / "new.csv")
        with pytest.raises(InputError, match="training's unit"):
            form.encode(pd.DataFrame({"a": [12, other]}))


def test_one_winters_offset_tells_the_summers_clock_and_the_oldest_are_born_last_century(folder):
    born = [f"{1 + n % 28:02}/03/{year:02}" for n, year in enumerate([27, *range(34, 93)])]
    at = pd.date_range("2023-01-01", periods=60, freq="7h").strftime("%Y-%m-%dT%H:%M-05:00")
    form = load(folder, {"at": [*at, *at], "dob": born * 2}).preprocessing
    assert form.columns[0].moments(pd.Series(["2023-07-01T09:00-04:00"]))[0].hour == 9
    assert form.columns[1].moments(pd.Series(["01/03/27"]))[0].year == 1927
