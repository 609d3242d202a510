"""Read the rows of a Parquet file, or of a folder of them with Hive partitions."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa
from pyarrow import parquet, types

from members.errors import InputError
from orchestrator.data.file_kinds import PARQUET, visible_files
from orchestrator.data.splits import SPLIT_NAMES
from orchestrator.data.tables.records import cell_text
from orchestrator.locations import Location

_EMPTY_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# float64 holds whole numbers of this many digits exactly.
_EXACT_DIGITS = 15


class ParquetTable:
    """A Parquet table. `names` lists partition keys, a named pandas index, then other columns."""

    def __init__(self, path: Path, notes: list[str]) -> None:
        self._root = path
        self._files = _files_in(path, notes) if path.is_dir() else [path]
        schemas = list(map(self._schema, self._files))
        for file, schema in zip(self._files, schemas, strict=True):
            if different := sorted(set(schema.names) ^ set(schemas[0].names)):
                raise InputError(
                    f"only one of {self._files[0].relative_to(path)} and {file.relative_to(path)} "
                    f"has the column '{different[0]}'; the files of a table need the same columns"
                )
        self.names: list[str] = schemas[0].names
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

    def tables(self, rows: int) -> Iterator[pa.Table]:
        for path in self._files:
            with self._opened(path) as file:
                stored = set(file.schema_arrow.names)
                keys = {k: v for k, v in self._partition(path).items() if k not in stored}
                columns = [name for name in self.names if name in stored]
                for batch in file.iter_batches(rows, columns=columns):
                    table = pa.table(batch)
                    for key, value in keys.items():
                        table = table.append_column(key, pa.repeat(value, len(table)))
                    yield table.select(self.names).cast(self._types)

    def _schema(self, path: Path) -> pa.Schema:
        with self._opened(path) as file:
            schema = file.schema_arrow
        # pandas writes a frame's index last, and makes up a name if it has none.
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        fields = [field for field in schema if not field.name.startswith("__index_level_")]
        fields.sort(key=lambda field: field.name not in index)
        keys = [(key, pa.string()) for key in self._partition(path) if key not in schema.names]
        return pa.schema([*keys, *((field.name, _decoded(field.type)) for field in fields)])

    def _partition(self, path: Path) -> dict[str, pa.Scalar]:
        """Read values from folder names such as `year=2024`, as text, so that 007 stays 007."""
        folders = path.relative_to(self._root).parts[:-1]
        pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder)
        return {k: pa.scalar(None if v == _EMPTY_PARTITION else v, pa.string()) for k, v in pairs}

    @contextmanager
    def _opened(self, path: Path) -> Iterator[Any]:
        try:
            with path.open("rb") as stream:
                yield parquet.ParquetFile(stream, pre_buffer=False, buffer_size=2**20)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            which = "it" if path == self._root else path.relative_to(self._root)
            raise InputError(f"{which} is not a whole Parquet file ({error})") from None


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


def _files_in(folder: Path, notes: list[str]) -> list[Path]:
    """List a folder's Parquet files in natural order, so that part-2 comes before part-10."""

    def natural(path: Path) -> list[str | int]:
        parts = re.split("([0-9]+)", path.relative_to(folder).as_posix())
        return [*(int(part) if at % 2 else part for at, part in enumerate(parts)), str(path)]

    check_plain(folder)
    every = sorted(visible_files(folder), key=natural)
    # Hive's files have no suffix.
    files = [path for path in every if path.suffix.lower() in PARQUET] or every
    if not files:
        raise InputError("the folder holds no Parquet files")
    if others := sorted(set(every) - set(files)):
        notes.append(f"Ignoring {len(others):,} file(s) that are not Parquet, such as {others[0]}")
    check_distinct(files)
    tops = (path.relative_to(folder).parts[0].lower() for path in files)
    words = {word for top in tops if "=" not in top for word in re.findall("[a-z]+", top)}
    if len(splits := [split for split, names in SPLIT_NAMES.items() if words & set(names)]) > 1:
        raise InputError(
            f"the folder holds the splits {' and '.join(splits)}, which would be mixed; give the "
            "files or the folder of one split, and the test split as data.test_source"
        )
    return files
