"""Write a user's `ray.data.Dataset` as Parquet files, which are then read as any table is.

Ray Data keeps no order, so each row's content decides its file and its place there.
"""

import hashlib
import io
import math
from collections.abc import Callable
from functools import partial

import pandas as pd
import pyarrow as pa
from pandas.util import hash_pandas_object
from pyarrow import parquet
from ray.data import Dataset
from ray.data.context import ShuffleStrategy
from ray.exceptions import RayError

from members.errors import InputError
from orchestrator.distributed.failures import short_cause
from orchestrator.store.storage import Storage

FILE_CELLS = 2**23
_KEY, _FILE = "multiswag key", "multiswag file"


def write_dataset(dataset: Dataset, storage: Callable[[], Storage]) -> list[str]:
    """Return the names of the files, which come from their content."""
    try:
        keyed = dataset.map_batches(_with_keys, batch_format="pyarrow", batch_size=None)
        keyed.context.enable_progress_bars = False
        # The default strategy starts actors, which wait for CPUs that a laptop lacks.
        keyed.context.shuffle_strategy = ShuffleStrategy.SORT_SHUFFLE_PULL_BASED
        if not (rows := (keyed := keyed.materialize()).count()):
            raise InputError("data.source: the ray.data.Dataset has no rows")
        files = math.ceil(rows * len(keyed.columns() or ()) / FILE_CELLS)
        numbered = keyed.map_batches(partial(_with_files, files), batch_format="pyarrow")
        written = numbered.groupby(_FILE).map_groups(
            lambda table: _written(storage(), table), batch_format="pyarrow"
        )
        return sorted(one["name"] for one in written.take_all())
    except RayError as error:
        # Ray Data puts its own error and advice after that of the user's function.
        cause = short_cause(str(error).partition("The above exception was the direct cause")[0])
        raise InputError(f"data.source: the ray.data.Dataset failed with {cause}") from error


def _with_keys(table: pa.Table) -> pa.Table:
    for column in table.schema:
        if pa.types.is_nested(getattr(column.type, "storage_type", column.type)):
            raise InputError(f"each cell of '{column.name}' must hold one value, as in a table")
    hashes = hash_pandas_object(table.to_pandas(types_mapper=pd.ArrowDtype), index=False)
    return table.append_column(_KEY, pa.array(hashes.to_numpy()))


def _with_files(count: int, table: pa.Table) -> pa.Table:
    return table.append_column(_FILE, pa.array((table[_KEY].to_numpy() % count).astype(int)))


def _written(storage: Storage, table: pa.Table) -> dict[str, list[str]]:
    rows = table.sort_by(_KEY).drop_columns([_KEY, _FILE]).replace_schema_metadata()
    parquet.write_table(rows.combine_chunks(), file := io.BytesIO())
    name = f"{table[_FILE][0]}-{hashlib.sha256(file.getvalue()).hexdigest()[:32]}.parquet"
    if not (storage.path / name).is_file():  # Writing it again would make it look changed.
        storage.write(name, file.getvalue())
    return {"name": [name]}
