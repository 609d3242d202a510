"""Write predictions as a table. The file is replaced atomically."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path, PurePath
from typing import IO, Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from members.data.preprocessing.cells import parsed
from members.data.preprocessing.names import free_names
from members.errors import InputError
from orchestrator.locations import is_uri
from orchestrator.scratch import scratch_for

SEPARATORS = {".csv": ",", ".tsv": "\t", ".parquet": None}
_CALIBRATED = ("label_", "recalibrated_", "conformal_")
# With a carriage return in the line terminator, pandas quotes cells that contain one.
_TEXT: dict[str, Any] = {"index": False, "lineterminator": "\r\n"}


def output_names(kept: Sequence[str], predicted: Sequence[str]) -> list[str]:
    """Name the kept input columns and then the predicted ones, so that none clash.

    A calibration column gets the prefix "model_", so that input names do not depend on whether
    there is a calibration. In any other clash the input column gets the prefix "input_".
    """
    renamed = free_names([one for one in predicted if one.startswith(_CALIBRATED)], kept, "model_")
    predicted = [renamed.get(name, name) for name in predicted]
    free = free_names(kept, predicted, "input_")
    return [*(free[name] for name in kept), *predicted]


def is_folder_out(out: str) -> bool:
    """Whether `--out` names a folder of predictions, and not one table."""
    return is_uri(out) or out.endswith("/") or Path(out).suffix.lower() not in SEPARATORS


def check_out(out: str, source: str) -> None:
    if is_folder_out(out):
        if not (is_uri(out) or out.endswith("/") or Path(out).is_dir()) and Path(out).suffix:
            raise InputError(
                f"--out must end in {', '.join(SEPARATORS)}, or in / for a folder; got {out}"
            )
        places = (one.removeprefix("file://") for one in (out, source))
        inner, outer = (PurePath(one) if is_uri(one) else Path(one).resolve() for one in places)
        if inner.is_relative_to(outer):
            raise InputError(f"--out must not lie in the input, {source}")
    elif is_uri(source):
        raise InputError(f"--out must be a folder if the input is a URI; got {out}")
    elif Path(out).is_dir():
        raise InputError(f"--out: {out} is a folder; end it in / to write many files there")
    elif Path(out).exists() and Path(source).exists() and Path(out).samefile(source):
        raise InputError(f"--out would overwrite the input, {source}")


def write_rows(tables: Iterable[pd.DataFrame], out: Path, notes: list[str]) -> None:
    """Write the tables to one file. Warnings go into `notes`."""
    escaped: set[str] = set()
    with scratch_for(out) as partial:
        if separator := SEPARATORS[out.suffix.lower()]:
            for at, table in enumerate(tables):
                safe, changed = escape_formulas(table)
                safe.to_csv(partial, sep=separator, mode="a", header=not at, **_TEXT)
                escaped.update(changed)
        else:
            write_parquet(tables, partial)
        partial.replace(out)
    if escaped:
        notes.append(
            f"Some cells of {', '.join(sorted(escaped))} got an apostrophe before them, so that a "
            "spreadsheet does not run them as formulas; a .parquet output has them unchanged"
        )


def write_parquet(
    tables: Iterable[pd.DataFrame],
    file: Path | IO[bytes],
    footer: Callable[[], dict[str, str]] | None = None,
) -> None:
    """Write nothing if there are no tables. `footer` is called for metadata after the last."""
    from pyarrow import Table, parquet

    converted = (Table.from_pandas(table, preserve_index=False) for table in tables)
    if (first := next(converted, None)) is None:
        return
    with parquet.ParquetWriter(file, first.schema) as writer:
        for columns in chain([first], converted):
            writer.write_table(columns)
        if footer:
            writer.add_key_value_metadata(footer())


def escape_formulas(table: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Prefix an apostrophe to text that a spreadsheet would run. Also list the changed columns."""
    words = {str(n): _escaped(table[n]) for n in table if not is_numeric_dtype(table[n])}
    changed = [name for name in words if not words[name].equals(table[name].astype("string"))]
    table = pd.DataFrame({name: words.get(str(name), table[name]) for name in table})
    return table.set_axis(_escaped(pd.Series(table.columns)), axis=1), changed


def _escaped(cells: pd.Series) -> pd.Series:
    text = cells.astype("string")
    runs = text.str.contains(r"^[\t\r]|^\s*[-=+@]").to_numpy(bool, na_value=False)
    return text.mask(runs & np.isnan(parsed(text)[0]), "'" + text) if runs.any() else text
