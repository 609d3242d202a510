"""Where `predict` does its work, and what it computes for each chunk of inputs."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from members import Predictor
from orchestrator.data.dataset import as_tensor
from orchestrator.deploy.inputs import Chunk
from orchestrator.deploy.totals import Totals
from orchestrator.output_tables import output_names
from orchestrator.streaming.workers import R, T, Workers


class Predictors(NamedTuple):
    """Workers, and a function that gives each of them its predictor."""

    workers: Workers
    predictor: Callable[[], Predictor]

    def map(
        self, work: Callable[[Predictor, T], R], items: Iterable[T], in_order: bool = True
    ) -> Iterator[R]:
        predictor = self.predictor
        return self.workers.map(lambda item: work(predictor(), item), items, in_order)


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
