"""Read the rows of a Parquet file, or of a folder of them with Hive partitions."""

import re
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa
from pyarrow import parquet, types

from members.errors import InputError
from members.files import Readable
from orchestrator.data.file_kinds import PARQUET, TEXT, visible_files
from orchestrator.data.splits import SPLIT_NAMES
from orchestrator.data.tables.records import cell_text
from orchestrator.locations import Location

_EMPTY_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# float64 holds whole numbers of this many digits exactly.
_EXACT_DIGITS = 15
FOOTER_THREADS = 8


class RowGroups(NamedTuple):
    """Some row groups of the file `name`, which has `before` rows before their own `rows`."""

    name: str
    groups: list[int]
    before: int
    rows: int


class ParquetTable:
    """A Parquet table. `names` lists partition keys, a named pandas index, then other columns.

    `files` has its files, by their names within its folder. A table of one file names it "".
    """

    def __init__(self, files: Mapping[str, Readable]) -> None:
        self._files = files
        self._only: RowGroups | None = None
        # How many rows of the file precede those that are read.
        self.rows_before = 0
        with ThreadPoolExecutor(FOOTER_THREADS) as threads:
            schemas, sizes = zip(*threads.map(self._footer, files), strict=True)
        self._sizes = dict(zip(files, sizes, strict=True))
        self.names: list[str] = schemas[0].names
        for name, schema in zip(files, schemas, strict=True):
            check_same_columns({next(iter(files)): self.names, name: schema.names})
        self._types = schemas[0]
        if len(schemas) > 1:
            try:
                self._types = pa.unify_schemas(schemas, promote_options="permissive")
            except pa.ArrowException as error:
                raise InputError(f"its files store a column as different types ({error})") from None

    @property
    def zones(self) -> list[str | None]:
        """The time zone of each column, if it has one."""
        return [getattr(self._types.field(at).type, "tz", None) for at in range(len(self.names))]

    @property
    def rows(self) -> int:
        return sum(map(sum, self._sizes.values()))

    def pieces(self, cells: int) -> Iterator[RowGroups]:
        """Divide each file into runs of row groups, which end once they have that many cells."""
        for name, sizes in self._sizes.items():
            groups, before, rows = list[int](), 0, 0
            for at, size in enumerate(sizes):
                groups, rows = [*groups, at], rows + size
                if rows * len(self.names) >= cells or at == len(sizes) - 1:
                    yield RowGroups(name, groups, before, rows)
                    groups, before, rows = [], before + rows, 0

    def only(self, piece: RowGroups, file: Readable) -> Self:
        """Return the table with just those rows, which are read from `file`."""
        table = copy(self)
        table._files, table._only, table._sizes = {piece.name: file}, piece, {}
        table.rows_before = piece.before
        return table

    def tables(self, rows: int) -> Iterator[pa.Table]:
        for name in self._files:
            with self._opened(name) as file:
                stored = set(file.schema_arrow.names)
                keys = {k: v for k, v in partition_of(name).items() if k not in stored}
                columns = [column for column in self.names if column in stored]
                groups = self._only.groups if self._only else None
                for batch in file.iter_batches(rows, groups, columns):
                    table = pa.table(batch)
                    for key, value in keys.items():
                        cells = pa.repeat(pa.scalar(value, pa.string()), len(table))
                        table = table.append_column(key, cells)
                    yield table.select(self.names).cast(self._types)

    def _footer(self, name: str) -> tuple[pa.Schema, list[int]]:
        """Return a file's columns, and the number of rows in each of its row groups."""
        with self._opened(name) as file:
            schema = file.schema_arrow
            sizes = [file.metadata.row_group(at).num_rows for at in range(file.num_row_groups)]
        # pandas writes a frame's index last, and makes up a name if it has none.
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        fields = [field for field in schema if not field.name.startswith("__index_level_")]
        fields.sort(key=lambda field: field.name not in index)
        keys = [(key, pa.string()) for key in partition_of(name) if key not in schema.names]
        return pa.schema([*keys, *((field.name, _decoded(field.type)) for field in fields)]), sizes

    @contextmanager
    def _opened(self, name: str) -> Iterator[Any]:
        try:
            with self._files[name].open("rb") as stream:
                yield parquet.ParquetFile(stream, pre_buffer=False, buffer_size=2**20)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            which = "it" if self._only or not name else name
            raise InputError(f"{which} is not a whole Parquet file ({error})") from None


def partition_of(name: str) -> dict[str, str | None]:
    """Read values from a file's folders, such as `year=2024`, as text, so that 007 stays 007."""
    pairs = (map(unquote, one.split("=", 1)) for one in name.split("/")[:-1] if "=" in one)
    return {key: None if value == _EMPTY_PARTITION else value for key, value in pairs}


def check_same_columns(files: Mapping[str, Collection[str]]) -> None:
    """Raise unless the first and the last of the files, given by name, have the same columns."""
    names, columns = list(files), list(files.values())
    if different := sorted(set(columns[0]) ^ set(columns[-1])):
        raise InputError(
            f"only one of {names[0]} and {names[-1]} has the column '{different[0]}'; the files "
            "of a table need the same columns"
        )


def cells_of(column: Any) -> pd.Series:
    """Convert an Arrow column to pandas: numbers stay numbers, and all else becomes text."""
    kind = column.type
    is_long_code = types.is_decimal(kind) and not kind.scale and kind.precision > _EXACT_DIGITS
    if types.is_floating(kind) or (types.is_decimal(kind) and not is_long_code):
        return column.cast(pa.float64()).to_pandas()
    if types.is_integer(kind):
        return column.to_pandas(types_mapper=pd.ArrowDtype)
    return pd.Series(list(map(cell_text, _values(column))), dtype="string[pyarrow]")


def copy_of(column: Any) -> pd.Series:
    """Convert an Arrow column to pandas exactly, without rounding or adding a digit."""
    if types.is_floating(column.type):
        return column.to_pandas()
    if types.is_decimal(column.type) or "binary" in str(column.type):
        return pd.Series(list(map(_exact, column.to_pylist())), dtype="string[pyarrow]")
    return cells_of(column)


def _exact(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return f"{value:f}" if isinstance(value, Decimal) else cell_text(value)


def _values(column: Any) -> list[Any]:
    try:
        return column.to_pylist()
    except (OverflowError, ValueError):
        return list(map(_value, column))


def _value(cell: Any) -> Any:
    """Convert one cell. A date past the year 9999, which Python cannot hold, becomes text."""
    try:
        return cell.as_py()
    except (OverflowError, ValueError):
        return pa.repeat(cell, 1).to_string(top_level_indent=0, skip_new_lines=True)[1:-1]


def _decoded(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if types.is_dictionary(kind) else kind


def check_plain(folder: Location) -> None:
    if (folder / "_delta_log").exists() or any(folder.glob("metadata/*.metadata.json")):
        raise InputError(
            "it is a Delta or Iceberg table, whose folder keeps deleted rows too; export the table "
            "to plain Parquet"
        )


def check_distinct(files: list[Path]) -> None:
    if len({path.resolve() for path in files}) < len(files):
        raise InputError("links in the folder lead to the same file twice; remove them")


def in_natural_order(names: Collection[str]) -> list[str]:
    """Sort a table's files so that part-2 comes before part-10. Raise if they mix splits."""

    def natural(name: str) -> list[str | int]:
        parts = re.split("([0-9]+)", name)
        return [*(int(part) if at % 2 else part for at, part in enumerate(parts)), name]

    tops = (name.partition("/")[0].lower() for name in names)
    words = {word for top in tops if "=" not in top for word in re.findall("[a-z]+", top)}
    if len(splits := [split for split, own in SPLIT_NAMES.items() if words & set(own)]) > 1:
        raise InputError(
            f"the folder holds the splits {' and '.join(splits)}, which would be mixed; give the "
            "files or the folder of one split, and the test split as data.test_source"
        )
    return sorted(names, key=natural)


def files_in(folder: Path, notes: list[str]) -> dict[str, Path]:
    check_plain(folder)
    every = [path.relative_to(folder).as_posix() for path in visible_files(folder)]
    of_hive = [name for name in every if not name.lower().endswith(TEXT)]  # They have no suffix.
    names = [name for name in every if name.lower().endswith(PARQUET)] or of_hive
    if not names:
        raise InputError("the folder holds no Parquet files")
    if others := sorted(folder / name for name in set(every) - set(names)):
        notes.append(f"Ignoring {len(others):,} file(s) that are not Parquet, such as {others[0]}")
    check_distinct([folder / name for name in names])
    return {name: folder / name for name in in_natural_order(names)}
