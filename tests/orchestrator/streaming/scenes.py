"""A table in several files, and the rows that streaming it gives."""

import numpy as np
import pandas as pd
import torch

from orchestrator import Experiment
from tests.orchestrator.cases import LOCAL


def sales(rows=6000, seed=0):
    """`n` numbers the rows, so that they can be found again. `price` depends on `shop`."""
    generator = np.random.default_rng(seed)
    shops, x = generator.integers(120, size=rows), generator.normal(size=rows)
    return pd.DataFrame(
        {
            "n": generator.permutation(rows).astype(float),
            "x": x,
            "shop": [f"s{one}" for one in shops],
            "day": pd.Timestamp("2021-01-01") + pd.to_timedelta(np.arange(rows) // 20, "D"),
            "price": x + np.sin(shops) + 0.1 * generator.normal(size=rows),
        }
    )


def write_parts(folder, table, parts=3, suffix=".parquet"):
    folder.mkdir(parents=True, exist_ok=True)
    for number, rows in enumerate(np.array_split(np.arange(len(table)), parts)):
        part, path = table.iloc[rows], folder / f"part-{number}{suffix}"
        if suffix == ".parquet":
            part.to_parquet(path, index=False, row_group_size=700)
        else:
            part.to_csv(path, index=False)
    return folder


def experiment_on(source, **data):
    return Experiment(data={"source": str(source), "stream": True} | data).override(LOCAL)


def rows_of(data, split):
    """Return all of a split's inputs and targets."""
    return [torch.cat(each) for each in zip(*data.batches(split, 1000), strict=True)]


def numbers_in(data, split):
    """Return the column `n` of a split."""
    column, inputs = data.preprocessing.columns[0], rows_of(data, split)[0]
    assert column.name == "n"
    return column.restored(inputs[:, 0].numpy()).round()
