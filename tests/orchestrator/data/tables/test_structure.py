"""No row of a table is lost, merged or invented, whatever the file's layout."""

import csv
import datetime
import io
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from members.errors import InputError
from orchestrator.data import load_dataset
from orchestrator.data.file_kinds import is_table
from orchestrator.data.tables.files import ReadOptions, TableFile
from orchestrator.settings.sections import Data
from tests.orchestrator.cases import birds, write_images


def read(path, content=None, **options):
    if content is not None:
        path.write_bytes(content.encode())
    return TableFile(path, options=ReadOptions(**options)).whole()


def loaded(path, **settings):
    return load_dataset(Data(source=path, **settings), 0)


def copies(path, *names):
    _, kept = next(TableFile(path).chunks_with_copies(100, names))
    return {name: list(cells.array) for name, cells in kept.items()}


CELLS = st.text('ab1 ,;"\né', max_size=6).filter(lambda cell: cell == cell.lstrip(" "))


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=12),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(1, 5),
)
def test_rows_come_back_as_the_csv_module_wrote_them(tmp_path_factory, cells, quoting, end, size):
    rows = [[f"{at:03d}", *pair, "end"] for at, pair in enumerate(cells)]
    csv.writer(text := io.StringIO(), quoting=quoting, lineterminator=end).writerows(
        [["id", "a", "b", "y"], *rows]
    )
    path = tmp_path_factory.mktemp("rows") / "a.csv"
    path.write_bytes(text.getvalue().encode())
    found = pd.concat(frame for frame, _ in TableFile(path, ["y"]).chunks_with_copies(size, ()))
    assert found.to_numpy().tolist() == rows
    heights = [1 + "".join(row).count("\n") for row in rows]
    assert found.index.tolist() == (2 + np.cumsum([0, *heights[:-1]])).tolist()


@pytest.mark.parametrize("separator", ",;")
@pytest.mark.parametrize(
    "rows",
    ['1,"big,a\n2,ok,b\n3,5",a', '1,"big one,a\r\n2,5",b', '"1,big,a\n2,ok,b\n3",ok,a'],
)
def test_stray_quotes_that_would_join_rows_are_refused(tmp_path, separator, rows):
    content = f"x,note,y\n0,fine,b\n{rows}\n4,fine,b\n".replace(",", separator)
    with pytest.raises(InputError, match=r"line 3 opens a quotation mark that closes on line [45]"):
        read(tmp_path / "a.csv", content)


@pytest.mark.parametrize(
    "note", ["one\ntwo", "Dear Ann, hello\nYours, Bo", "costs 1,000\nor,more", "a,b,c\n\nd"]
)
def test_text_with_line_breaks_is_one_cell(tmp_path, note):
    found = read(tmp_path / "a.csv", f'x,note,y\n1,"{note}",a\n2,ok,b\n')
    assert found["note"].tolist() == [note, "ok"]


@pytest.mark.parametrize("note", ["Hello,\nI like it", "one,two\nthree", "Hi,\nThanks,\nBo"])
@pytest.mark.parametrize("label", ["a", "1"])
def test_text_that_happens_to_split_into_rows_is_one_cell(tmp_path, note, label):
    found = read(tmp_path / "a.csv", f'note,y\n"{note}",{label}\nok,{label}\n')
    assert found["note"].tolist() == [note, "ok"]


@pytest.mark.parametrize(
    "content",
    [
        'x,note,k,y\n1,"big,7,a\n2,ok,u,b\n3,5",u,a\n',
        'x,note,y\nred,"big,a\nblue,5",b\ngreen,ok,a\n',
    ],
)
def test_stray_quotes_are_refused_among_mixed_spaced_or_wordy_cells(tmp_path, content):
    with pytest.raises(InputError, match="line 2 opens a quotation mark"):
        read(tmp_path / "a.csv", content)


@pytest.mark.parametrize("before", [0, 150])
@pytest.mark.parametrize("notes", [['"Late," she said, twice', '"ok"'], ['"big', "ok", '5"']])
def test_quotes_among_tabs_are_text_if_each_line_is_a_whole_row(tmp_path, notes, before):
    notes = ['"fine"'] * before + notes
    content = "x\tnote\ty\n" + "".join(f"1\t{note}\ta\n" for note in notes)
    assert read(tmp_path / "a.tsv", content)["note"].tolist() == notes


def test_quotes_among_tabs_still_enclose_a_line_break(tmp_path):
    found = read(tmp_path / "a.tsv", 'x\tnote\n1\t"one\ntwo"\n2\t"5"" wide"\n')
    assert found["note"].tolist() == ["one\ntwo", '5" wide']


def test_a_long_text_is_read_and_a_space_before_a_quote_is_dropped(tmp_path):
    found = read(tmp_path / "a.csv", f'x, note\n1, "a, b"\n2,"{"c" * 200_000}"\n3," d"\n')
    assert found["note"].tolist() == ["a, b", "c" * 200_000, " d"]


def test_an_empty_cell_of_a_single_column_is_a_row_and_an_empty_line_is_not(tmp_path):
    pd.DataFrame({"x": [1, None, 3]}).to_csv(tmp_path / "a.csv", index=False)
    assert read(tmp_path / "a.csv")["x"].tolist() == ["1.0", "", "3.0"]
    assert read(tmp_path / "a.csv", "x\n1\n \n\n3\n")["x"].tolist() == ["1", "3"]


def test_each_kind_of_skipped_row_is_counted(tmp_path):
    (tmp_path / "a.csv").write_text("a,y\n,\n1,n\na,y\n2,m\n\n")
    (file := TableFile(tmp_path / "a.csv", ["y"])).whole()
    assert file.notes == [
        "Skipping 1 empty row(s); the first is line 2",
        "Skipping 1 repeat(s) of the header; the first is line 4",
    ]


ROWS = "".join(f"n{at},{at},{2 * at}\n" for at in range(1, 21))


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (f"{ROWS}Total,141,200\nSource: survey,,\n", 22),
        (f"{ROWS}Mean,10.5,21\n\nNotes,,\nMore notes,,\n", 22),
        (f"{ROWS}Total,141,200\nSource: survey,2020,\n", 22),
        (f"{ROWS}Avg,10.5,21\nStd,5.9,11.8\n", 22),
        ("a,1,7\nb,2,7\nc,4,7\nNorth total,7,\n", 5),
        (f"{ROWS}Gesamt,210,420\n", 22),
        (f"{ROWS},210,420\n", 22),
        (f"All regions,210,420\n{ROWS}", 2),
        (f"{ROWS}North total,210,420\n{ROWS}South total,210,420\nn,1,2\n", 22),
    ],
    ids=range(9),
)
def test_a_row_of_totals_is_refused_wherever_it_stands(tmp_path, content, line):
    (tmp_path / "a.csv").write_text(f"name,x,y\n{content}")
    with pytest.raises(InputError, match=f"line {line} looks like a summary"):
        loaded(tmp_path / "a.csv")


def test_a_name_that_mentions_a_total_is_data(tmp_path):
    (tmp_path / "a.csv").write_text(f"name,x,y\n{ROWS}Total Energies,7,9\n{ROWS}")
    assert sum(loaded(tmp_path / "a.csv").sizes.values()) == 41


@pytest.mark.parametrize("counts", [[3, 1, 1, 1] + [0] * 36, [1, 2, 3, 6, *range(36)]])
def test_a_cell_that_is_the_sum_of_a_few_others_by_chance_is_data(tmp_path, counts):
    table = pd.DataFrame({"x": counts, "y": ["dent", "theft", "dent", "total loss"] * 10})
    table.to_csv(tmp_path / "a.csv", index=False)
    assert sum(loaded(tmp_path / "a.csv").sizes.values()) == 40


@pytest.mark.parametrize(
    "row", ["blue,{n}.5,{y}", "blue,red,{y}", "id{n},{n}.5,{y}", "a,a,{n}", "a,1,2,b,{y}"]
)
def test_a_file_without_a_header_is_refused(tmp_path, row):
    lines = (row.format(n=n, y=["yes", "no"][n % 2]) for n in range(20))
    with pytest.raises(InputError, match=r"line 1 holds values like those below .* data\.target"):
        read(tmp_path / "a.csv", "\n".join(lines))


@pytest.mark.parametrize("header", ["colour,2023,2024,y", "colour,2023,size,y", "blue,a,b,y"])
def test_a_header_with_years_or_a_category_for_a_name_is_a_header(tmp_path, header):
    lines = (f"blue,{2000 + n},{n},{'ab'[n % 2]}" for n in range(20))
    assert len(read(tmp_path / "a.csv", "\n".join([header, *lines]))) == 20


def test_years_that_are_not_consecutive_are_names(tmp_path):
    lines = (f"land{n},L{n},{n}.5,{2 * n}" for n in range(20))
    assert len(read(tmp_path / "a.csv", "\n".join(["country,code,1990,2000", *lines]))) == 20


@pytest.mark.parametrize("separator", ["\t", " ", ","])
def test_the_row_names_that_r_writes_are_an_index(tmp_path, separator):
    lines = ['"x"|"y"', '"1"|0|"a b"', '"2"|NA|"c"']
    found = read(tmp_path / "a.txt", "\n".join(lines).replace("|", separator))
    assert found.to_dict("list") == {"Unnamed: 0": ["1", "2"], "x": ["0", "NA"], "y": ["a b", "c"]}


def test_decimal_commas_without_quotes_are_not_taken_for_row_names(tmp_path):
    with pytest.raises(InputError, match=r"line 2 has 3 cell\(s\) and the header 2"):
        read(tmp_path / "a.csv", "x,y\n1,5,a\n2,5,b\n")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "mac_roman"])
def test_another_encoding_gives_the_clean_result_once_it_is_named(tmp_path, encoding):
    birds().to_csv(tmp_path / "clean.csv", index=False)
    birds().to_csv(tmp_path / "a.csv", index=False, encoding=encoding)
    with pytest.raises(InputError, match=r"not UTF-8 text .* data\.encoding"):
        loaded(tmp_path / "a.csv")
    found = loaded(tmp_path / "a.csv", encoding=encoding)
    assert found.describe() == loaded(tmp_path / "clean.csv").describe()


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_an_unknown_encoding_is_refused(tmp_path, encoding):
    with pytest.raises(InputError, match="not a known text encoding"):
        read(tmp_path / "a.csv", "a,b\n1,2", encoding=encoding)


def workbook(path, rows, *merged):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for area in merged:
        book.active.merge_cells(area)
    book.save(path)
    return book


def test_merged_cells_fill_their_range_but_invent_no_row_and_no_header(tmp_path):
    rows = [
        ["Survey"],
        ["coast", "a", "b"],
        ["north", 1, 2],
        [None, 3, 4],
        [None, 5],
        ["south", 6, 7],
    ]
    rows += [[], ["A footnote"]]
    workbook(tmp_path / "a.xlsx", rows, "A1:C1", "A3:A5", "B5:C5", "A6:A7", "A8:C8")
    assert read(tmp_path / "a.xlsx").to_numpy().tolist() == [
        ["north", "1", "2"],
        ["north", "3", "4"],
        ["north", "5", "5"],
        ["south", "6", "7"],
        ["A footnote", "", ""],
    ]


def test_a_merged_range_beyond_the_last_column_adds_no_cells(tmp_path):
    workbook(tmp_path / "a.xlsx", [["a", "b"], [1, 2], [3, 4]], "B2:F2")
    assert read(tmp_path / "a.xlsx").to_numpy().tolist() == [["1", "2"], ["3", "4"]]


@pytest.mark.parametrize("position", [0, 1])
def test_a_chart_sheet_is_passed_over(tmp_path, position):
    book = workbook(tmp_path / "a.xlsx", [["a", "b"], [1, 2]])
    book.create_chartsheet("Chart", position)
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx").to_numpy().tolist() == [["1", "2"]]


def test_a_sheet_is_chosen_by_name_and_a_run_records_the_choice(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        birds(60).to_excel(book, sheet_name="2023", index=False)
        birds(90).to_excel(book, sheet_name="2024", index=False)
    first = loaded(path)
    assert (sum(first.sizes.values()), first.chosen["sheet"]) == (60, "2023")
    assert "give data.sheet to read another (2024)" in "".join(first.notes)
    assert sum(loaded(path, sheet=2024).sizes.values()) == 90
    with pytest.raises(InputError, match=r"data\.sheet: there is no sheet 'Q3'.* 2023, 2024"):
        loaded(path, sheet="Q3")
    birds(30, seed=1).to_csv(tmp_path / "test.csv", index=False)
    assert loaded(path, sheet="2024", test_source=tmp_path / "test.csv").sizes["test"] == 30
    with pytest.raises(InputError, match=r"data\.sheet goes with an xlsx file"):
        loaded(tmp_path / "test.csv", sheet="2024")


@pytest.mark.parametrize("note", ["ok", '"two\nlines"'])
def test_an_identifier_keeps_its_spaces_unless_the_whole_file_is_padded(tmp_path, note):
    (tmp_path / "a.csv").write_text(f"x,id,note\n1,  A7,{note}\n2,B ,ok\n")
    assert copies(tmp_path / "a.csv", "id") == {"id": ["  A7", "B "]}
    (tmp_path / "a.csv").write_text(f"x, id, note\n1, A7, {note}\n")
    assert copies(tmp_path / "a.csv", "id") == {"id": ["A7"]}


def test_identifiers_are_copied_as_the_file_has_them(tmp_path):
    book = workbook(tmp_path / "a.xlsx", [["id", "x"], [501, 1.5], ["007", 2]])
    book.active["A2"].number_format = "00000"
    book.save(tmp_path / "a.xlsx")
    assert copies(tmp_path / "a.xlsx", "ID", "x") == {"id": ["00501", "007"], "x": ["1.5", "2"]}
    written = {
        "long": (["12345678901234567891", "501"], pa.decimal128(38, 0)),
        "money": (["1.50", "0.00"], pa.decimal128(9, 2)),
        "tiny": (["0.0000000000", "0.0000000100"], pa.decimal128(20, 10)),
    }
    columns = {n: pa.array(map(Decimal, cells), kind) for n, (cells, kind) in written.items()}
    columns |= {"raw": pa.array([b"ab", b"c"]), "big": pa.array([2**63 - 1, None])}
    parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
    found = copies(tmp_path / "a.parquet", *columns)
    assert found.pop("big")[0] == 2**63 - 1
    assert found == {name: cells for name, (cells, _) in written.items()} | {"raw": ["ab", "c"]}


@pytest.mark.parametrize(
    ("kind", "value"),
    [(pa.timestamp("ms"), 253402300800000), (pa.date32(), 2932897), (pa.duration("s"), 2**60)],
)
def test_a_time_beyond_pythons_range_is_read_as_text(tmp_path, kind, value):
    parquet.write_table(pa.table({"t": pa.array([0, value, None], kind)}), tmp_path / "a.parquet")
    first, far, empty = read(tmp_path / "a.parquet")["t"]
    assert first in ("1970-01-01", str(datetime.timedelta())) and empty == ""
    assert "10000-01-01" in far or str(value) in far


def test_a_folder_of_parquet_files_gives_the_result_of_one_file(tmp_path):
    table = birds().assign(year=["2023"] * 30 + ["2024"] * 60)
    table[["year", *birds()]].to_parquet(tmp_path / "clean.parquet")
    parts = {
        "year=2023/part-0": (0, 30),
        "year=2024/part-2": (30, 50),
        "year=2024/part-10": (50, 90),
    }
    for name, rows in parts.items():
        (path := tmp_path / f"sales/{name}.parquet").parent.mkdir(parents=True, exist_ok=True)
        birds().iloc[slice(*rows)].astype({"eggs": float if rows[0] else int}).to_parquet(path)
    (tmp_path / "sales/_SUCCESS").touch()
    assert loaded(tmp_path / "sales").describe() == loaded(tmp_path / "clean.parquet").describe()
    with pytest.raises(InputError, match="would train and test"):
        loaded(tmp_path / "sales", test_source=path)
    birds().drop(columns="wing").to_parquet(tmp_path / "sales/year=2024/part-3.parquet")
    with pytest.raises(InputError, match=r"part-3\.parquet has the column 'wing'"):
        loaded(tmp_path / "sales")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train.parquet", "test.parquet"], "the splits train and test"),
        (["a.parquet", "_delta_log/0.parquet"], "keeps deleted rows"),
    ],
)
def test_a_folder_whose_files_are_not_one_table_is_refused(tmp_path, names, message):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        birds().to_parquet(tmp_path / name)
    with pytest.raises(InputError, match=message):
        loaded(tmp_path)


def test_images_beside_a_parquet_file_are_still_images(tmp_path):
    birds().to_parquet(write_images(tmp_path, {"cat": 1}) / "metadata.parquet")
    assert not is_table(tmp_path)
