"""Write predictions as a table. The file is replaced atomically."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_numeric_dtype
from torch import Tensor

from members import Predictor
from members.data.preprocessing.cells import parsed
from members.data.preprocessing.names import free_names
from members.deploy.drift import Tally
from members.errors import InputError
from orchestrator.data.dataset import as_tensor
from orchestrator.scratch import scratch_for

SEPARATORS = {".csv": ",", ".tsv": "\t", ".parquet": None}
_CALIBRATED = ("label_", "recalibrated_", "conformal_")
# With a carriage return in the line terminator, pandas quotes cells that contain one.
_TEXT: dict[str, Any] = {"index": False, "lineterminator": "\r\n"}


class PredictedChunk(NamedTuple):
    """A chunk's predictions, and its counts for the drift test if the predictor has one."""

    table: pd.DataFrame
    tally: Tally | None


def rows_of(predictor: Predictor, encoded: NDArray[Any]) -> PredictedChunk:
    """Predict a chunk of inputs as a table. A column that does not apply is left empty."""
    prediction, tally = predictor.predict_encoded(chunk := as_tensor(encoded)), None
    if reference := predictor.bundle.reference:
        tally = reference.tally(predictor.drift_measures(chunk, prediction))
    cells = {name: _cells(column) for name, column in predictor.columns(prediction).items()}
    return PredictedChunk(pd.DataFrame(cells), tally)


def _cells(column: Tensor | list[str] | None) -> Any:
    if isinstance(column, Tensor):
        return column.flatten().numpy()
    return np.nan if column is None else column


def output_names(kept: Sequence[str], predicted: Sequence[str]) -> list[str]:
    """Name the kept input columns and then the predicted ones, so that none clash.

    A calibration column gets the prefix "model_", so that input names do not depend on whether
    there is a calibration. In any other clash the input column gets the prefix "input_".
    """
    renamed = free_names([one for one in predicted if one.startswith(_CALIBRATED)], kept, "model_")
    predicted = [renamed.get(name, name) for name in predicted]
    free = free_names(kept, predicted, "input_")
    return [*(free[name] for name in kept), *predicted]


def check_out(out: Path, source: Path) -> None:
    if out.suffix.lower() not in SEPARATORS or out.is_dir():
        raise InputError(f"--out must be a file that ends in {', '.join(SEPARATORS)}; got {out}")
    if out.exists() and source.exists() and out.samefile(source):
        raise InputError(f"--out would overwrite the input, {source}")


def write_rows(tables: Iterable[pd.DataFrame], out: Path, notes: list[str]) -> int:
    """Write the tables to one file and return the number of rows. Warnings go into `notes`."""
    separator, count = SEPARATORS[out.suffix.lower()], 0
    escaped: set[str] = set()
    with scratch_for(out) as partial:
        with ExitStack() as stack:
            for table in tables:
                if separator:
                    safe, changed = escape_formulas(table)
                    safe.to_csv(partial, sep=separator, mode="a", header=not count, **_TEXT)
                    escaped.update(changed)
                else:
                    from pyarrow import Table, parquet

                    columns = Table.from_pandas(table, preserve_index=False)
                    if not count:
                        writer = stack.enter_context(parquet.ParquetWriter(partial, columns.schema))
                    writer.write_table(columns)
                count += len(table)
        partial.replace(out)
    if escaped:
        notes.append(
            f"Some cells of {', '.join(sorted(escaped))} got an apostrophe before them, so that a "
            "spreadsheet does not run them as formulas; a .parquet output has them unchanged"
        )
    return count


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
