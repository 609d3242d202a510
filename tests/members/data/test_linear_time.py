"""Every parser takes a time that is linear in a cell's length."""

import time
from contextlib import suppress
from dataclasses import replace

import pandas as pd
import pytest

from members.data.preprocessing import cells, dates, numbers
from members.errors import InputError
from members.redaction import redacted_settings, was_redacted
from orchestrator.data.tables import columns, rare_values, summaries
from tests.members.deploy.cases import EVERY_COLUMN, shops

# A quadratic parser takes a minute or more at this length, and a linear one a few milliseconds.
LENGTH, CPU_SECONDS = 200_000, 3
FORM, ROW = replace(EVERY_COLUMN, missing=[-200, "not asked"]), shops(1).iloc[0].to_dict()
UNITS = ["1", "0", " ", "1,", "1 ", ".", "-", "(", "$", "a", "a@", "?a", "://", "http:/", "\u00a0"]
LONG = [
    f"{start}{unit * (LENGTH // len(unit))}{end}"
    for unit in UNITS
    for start, end in (("1", "x"), ("$1.", "%"), ("4 Mar 2021 05:06:07.", ""))
]
MARKS = "a" + "\u0301" * (LENGTH // 2) + "\u0316" * (LENGTH // 2)


def in_a_row(name):
    def read(cell):
        with suppress(InputError):
            FORM.encode_few([ROW | {name: cell}])
        FORM.encode(pd.DataFrame([ROW | {name: cell}], dtype=object))

    return read


def in_a_file(cell):
    column = pd.Series([cell], dtype="string[pyarrow]", name="a")
    frame = pd.DataFrame({"a": column.repeat(2)})
    numbers.looks_like_number(cell)
    numbers.is_mostly_numbers(column)
    dates.date_share(column)
    dates.short_years(column, "dmy")
    columns.with_units(column)
    columns.IDENTIFYING.fullmatch(cell)
    rare_values.rare_values(column, None)
    summaries.labelled_summary(frame)


def in_a_message(cell):
    InputError(cell)
    redacted_settings(f"s3://{cell}")
    was_redacted(cell)


def assert_quick(read, cell):
    start = time.process_time()
    with suppress(InputError):
        read(cell)
    assert time.process_time() - start < CPU_SECONDS, f"{cell:.30}"


@pytest.mark.slow
@pytest.mark.parametrize(
    "read",
    [*map(in_a_row, ("size", "kind", "day")), in_a_file, in_a_message],
    ids=["number", "category", "date", "file", "message"],
)
def test_no_long_cell_takes_quadratic_time(read):
    for cell in (*LONG, MARKS):
        assert_quick(read, cell)


def test_the_cells_that_make_simple_parsers_backtrack_are_quick():
    assert_quick(in_a_row("size"), "1" * LENGTH + "x")
    assert_quick(cells.column_name, MARKS)
    assert_quick(in_a_message, "http://" * (LENGTH // 7))
    assert cells.composed("cafe\u0301 " * 40 + "\u2014" * 40) == "caf\xe9 " * 40 + "\u2014" * 40
