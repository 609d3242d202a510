"""Where `predict` does its work, and what it computes for each chunk of inputs."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from members import Predictor
from members.deploy.bundle import Bundle
from orchestrator.data.dataset import as_tensor
from orchestrator.deploy.inputs import Chunk
from orchestrator.deploy.totals import Totals
from orchestrator.output_tables import output_names
from orchestrator.streaming.workers import R, T, Workers

# A task of Ray Data costs about as much as predicting one chunk of a table, so it gets several.
TABLE_CHUNKS = 6


class Predictors(NamedTuple):
    """Workers, and a function that gives each of them its predictor."""

    workers: Workers
    predictor: Callable[[], Predictor]

    def map(
        self, work: Callable[[Predictor, T], R], items: Iterable[T], in_order: bool = True
    ) -> Iterator[R]:
        predictor = self.predictor
        return self.workers.map(lambda item: work(predictor(), item), items, in_order)


def grouped(bundle: Bundle, chunks: Iterator[Chunk]) -> Iterator[list[Chunk]]:
    """Group chunks into tasks. The first is read now, so most bad inputs never start Ray."""
    size = TABLE_CHUNKS if bundle.input_format.kind == "table" else 1
    groups = iter(lambda: list(islice(chunks, size)), [])
    return chain([next(groups)], groups)


def predict_chunk(predictor: Predictor, chunk: Chunk) -> tuple[pd.DataFrame, Totals]:
    """Return the chunk's rows of the output. A column that does not apply is left empty."""
    prediction, tally = predictor.predict_encoded(inputs := as_tensor(chunk.encoded)), None
    if reference := predictor.bundle.reference:
        tally = reference.tally(predictor.drift_measures(inputs, prediction))
    table = pd.DataFrame({name: _cells(one) for name, one in predictor.columns(prediction).items()})
    names = output_names(list(chunk.kept.columns), list(table.columns))
    return pd.concat([chunk.kept, table], axis=1).set_axis(names, axis=1), Totals.of(table, tally)


def _cells(column: Tensor | list[str] | None) -> Any:
    if isinstance(column, Tensor):
        return column.flatten().numpy()
    return np.nan if column is None else column
