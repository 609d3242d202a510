import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from members.data.preprocessing.cells import numbers
from members.data.preprocessing.numbers import Numbers
from members.errors import InputError
from orchestrator.data import load_dataset
from orchestrator.data.tables.files import TableFile
from orchestrator.settings.sections import Data
from tests.orchestrator.cases import birds


def text(**options):
    return birds().to_csv(**{"index": False, "lineterminator": "\n"} | options)


def described(path, **settings):
    found = load_dataset(Data(source=path, target="grams", **settings), 0).describe()
    return found | {"identifiers": None, "decimal_commas": None, "decimal": None}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    path = tmp_path_factory.mktemp("clean") / "birds.csv"
    path.write_text(text(), encoding="utf-8")
    return described(path)


SAVED = {
    "tabs": text(sep="\t"),
    "bars": text(sep="|"),
    "semicolons and decimal commas": text(sep=";", decimal=","),
    "quoted decimal commas": text(decimal=","),
    "byte-order mark and CRLF": "\ufeff" + text(lineterminator="\r\n"),
    "old Mac line ends": text(lineterminator="\r"),
    "title rows": "Birds of 2024, all coasts\nSource:,survey,,,,\n\n" + text(),
    "a hint for Excel": "sep=;\n" + text(sep=";"),
    "empty rows": text().replace("\n", "\n,,,,,\n\n", 9) + "\n\n",
    "spaces": text().replace(",", " , "),
    "trailing separators": text().replace("\n", ",\n"),
    "R's empty cells": text(na_rep="NA"),
    "an index": text(index=True),
    "a padded footnote": text() + "Weighed at dawn,,,,,\n",
    "the header again": text().replace(
        "tern\n", f"tern\n\ufeff{text().partition(chr(10))[0]}\n", 1
    ),
    "floats for whole numbers": birds().astype({"eggs": float}).to_csv(index=False),
}


@pytest.mark.parametrize("name", SAVED)
def test_text_as_people_save_it_gives_the_clean_result(tmp_path, clean, name):
    (tmp_path / "birds.CSV").write_bytes(SAVED[name].encode())
    assert described(tmp_path / "birds.CSV") == clean


def test_parquet_xlsx_and_gzip_give_the_clean_result(tmp_path, clean):
    birds().astype({"kind": "category"}).set_axis([7, 3] * 45).to_parquet(tmp_path / "a.parquet")
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"Column": ["wing", "grams"], "Unit": ["cm", "g"]}).to_excel(
            book, sheet_name="Notes"
        )
        birds().to_excel(book, sheet_name="Birds", index=False, startrow=2, startcol=1)
        book.sheets["Birds"]["B1"] = "Birds of 2024"
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(text().encode()))
    for path in tmp_path.iterdir():
        assert described(path) == clean, path.name


@pytest.mark.parametrize("wanted", [[], ["grams"]])
def test_a_sheet_that_holds_only_a_space_counts_as_empty(tmp_path, wanted):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame([[" "]]).to_excel(book, sheet_name="Blank", header=False, index=False)
        birds().to_excel(book, sheet_name="Birds", index=False)
    file = TableFile(tmp_path / "a.xlsx", wanted)
    assert file.whole().shape == birds().shape and file.notes == []


def test_a_sheets_own_numbers_are_never_read_as_thousands(tmp_path):
    pd.DataFrame({"a": [1.234, 5.678], "b": ["1,5", "2,5"]}).to_excel(tmp_path / "a.xlsx")
    frame = TableFile(tmp_path / "a.xlsx").whole()
    frame = Numbers(",", False, "").plain(frame, ["a", "b"], frame)
    assert [numbers(frame[name]).tolist() for name in "ab"] == [[1.234, 5.678], [1.5, 2.5]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", text().encode("cp1252"), "not UTF-8 text"),
        ("a.csv", text().encode("utf-16"), "not UTF-8 text"),
        ("a.csv", b"", "no rows of data"),
        ("a.csv", b"a,grams\n", "no rows of data"),
        ("a.csv", b"1,2,a\n3,4,b\n", "line 1 holds numbers"),
        ("a.csv", b"grams,a,a\n1,2,3\n", "two columns are named 'a'"),
        ("a.csv", b"a,grams\n1,2\n\n3,4,5\n6,7\n", r"line 4 has 3 cell\(s\) and the header 2"),
        ("a.csv", text().encode()[:-12], r"line 91 has 5 cell\(s\) and the header 6"),
        ("a.csv", b'a,grams\n1,2\n3,"4\n5,6\n', "line 3 has a quotation mark"),
        ("a.csv", text(sep=" ").encode(), "separated by commas"),
        ("a.csv", (text() + "Total (n=90),,1,2,3,\n").encode(), "line 92 looks like a summary"),
        ("a.xls", b"", "save it as CSV"),
        ("a.xlsx", b"a,b", "not a whole xlsx file"),
        ("a.parquet", b"a,b", "not a whole Parquet file"),
    ],
    ids=range(14),
)
def test_any_other_file_is_refused_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"data.source: .*{message}"):
        described(tmp_path / name)


def read(columns, decimal=None, separator=","):
    frame = pd.DataFrame(columns, dtype="string[pyarrow]")
    return numbers(Numbers(decimal, separator == ";", "THE OPTION").plain(frame, ["a"], frame)["a"])


@given(
    st.lists(st.integers(-(10**10), 10**10), min_size=1, max_size=5),
    st.sampled_from([",.", ".,", " ,", "'.", "\u00a0,"]),
    st.sampled_from(["{}", "${}", "{} €", " {} "]),
)
def test_numbers_in_any_locales_spelling_keep_their_value(cents, marks, form):
    spelt = [form.format(f"{n / 100:,.2f}".translate(str.maketrans(",.", marks))) for n in cents]
    assert read({"a": spelt}).tolist() == [n / 100 for n in cents]


@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        ({"a": ["(3)", "−1e2", "?"]}, {}, [-3, -100, np.nan]),
        ({"a": ["12%", "0"]}, {}, [0.12, 0]),
        ({"a": ["1.234"]}, {}, [1.234]),
        ({"a": ["1,234", "0,5"]}, {}, [1.234, 0.5]),
        ({"a": ["1,234", "1,234,567"]}, {}, [1234, 1234567]),
        ({"a": ["1.234"], "b": ["0,5"]}, {"separator": ";"}, [1234]),
        ({"a": ["1,234"], "b": ["0.5"]}, {}, [1234]),
        ({"a": ["1,234"]}, {"decimal": ","}, [1.234]),
        ({"a": ["1,234"]}, {"decimal": "."}, [1234]),
    ],
)
def test_an_unclear_number_follows_the_option_its_column_or_its_file(columns, options, expected):
    np.testing.assert_array_equal(read(columns, **options), expected)


@pytest.mark.parametrize(
    ("cells", "separator"),
    [(["7", "1,234"], ","), (["7", "1.234"], ";"), (["0.5", "1,234", "0,5"], ",")],
)
def test_a_number_that_nothing_settles_is_not_guessed(cells, separator):
    with pytest.raises(InputError, match=r"index 1: '1.234' in 'a' could be .* THE OPTION"):
        read({"a": cells}, separator=separator)


def test_a_row_of_data_that_holds_the_targets_name_is_not_the_header(tmp_path):
    (tmp_path / "a.csv").write_text(",a,b,y\n0,1,2,n\n1,3,4,y\n\n2,5,6,y\n\n")
    file = TableFile(tmp_path / "a.csv", ["y"])
    assert file.whole()["a"].tolist() == ["1", "3", "5"]
    assert file.notes == ["Skipping 1 empty row(s); the first is line 4"]


def test_a_wide_file_comes_in_fewer_rows_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.data.tables.files.CHUNK_CELLS", 6 * 40)
    birds().to_csv(tmp_path / "a.csv", index=False)
    birds().to_parquet(tmp_path / "a.parquet")
    for path in tmp_path.iterdir():
        chunks = TableFile(path).chunks_with_copies(1000, ())
        assert [len(frame) for frame, _ in chunks] == [40, 40, 10]
