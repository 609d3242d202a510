"""Where `predict` does its work, and what it computes for each chunk of inputs."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

import numpy as np
import pandas as pd
from torch import Tensor

from members import Predictor
from orchestrator.data.dataset import as_tensor
from orchestrator.deploy.inputs import Chunk
from orchestrator.deploy.totals import Totals
from orchestrator.devices import Notify
from orchestrator.locations import Location
from orchestrator.output_tables import output_names
from orchestrator.store.storage import DirectStorage, Storage

T = TypeVar("T")
R = TypeVar("R")
Work = Callable[[Predictor, T], R]


class Workers(Protocol):
    def map(self, work: Work[T, R], items: Iterable[T], in_order: bool = True) -> Iterator[R]:
        """Yield each item's result. `work` may be called again if its worker is lost."""

    def relay_to(self, folder: Location) -> Storage:
        """Return a storage through which `work` can read one of the driver's folders."""

    def way_to(self, file: Location, note: Notify) -> Callable[[], Storage]:
        """Return a function that gives `work` its best way to write beside that file."""


class ThisProcess:
    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor

    def map(self, work: Work[T, R], items: Iterable[T], in_order: bool = True) -> Iterator[R]:
        return (work(self._predictor, item) for item in items)

    def relay_to(self, folder: Location) -> Storage:
        return DirectStorage(folder)

    def way_to(self, file: Location, note: Notify) -> Callable[[], Storage]:
        return lambda: DirectStorage(file.parent)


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
