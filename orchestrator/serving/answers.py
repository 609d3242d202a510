"""Predict a batch of requests, and give each the rows that `multiswag predict` would write."""

import hashlib
import threading
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic_core import to_json
from torch import Tensor

from members import Predictor
from members.deploy import drift
from members.deploy.bundle import Bundle
from members.likelihoods.interface import Columns
from orchestrator.output_tables import output_names
from orchestrator.serving.inputs import EncodedRequest, Reader
from orchestrator.serving.metrics import ServiceMetrics

# The latest rows of all requests are tested for drift together.
WINDOW_ROWS = 1000
# Fewer rows cannot show drift at the test's level.
LEAST_TESTED = 4
# Writing answers holds Python's lock, so it is done for this many rows between predictions.
BLOCK_ROWS = 512


class _Written(NamedTuple):
    rows: list[bytes]
    measures: drift.Measures
    abstained: int


def model_name(bundle: Bundle) -> str:
    """Name a predictor by its content. The manifest names each file of weights by its own."""
    digests = b"".join(hashlib.sha256(content).digest() for _, content in bundle.text_files())
    return hashlib.sha256(digests).hexdigest()[:16]


class Answers:
    """Turns a batch of requests into their JSON answers, and keeps recent rows for the drift test.

    An example is predicted at once, to warm the predictor up and to learn its output `columns`.
    """

    def __init__(self, predictor: Predictor, reader: Reader, metrics: ServiceMetrics) -> None:
        self._predictor, self._reader, self._metrics = predictor, reader, metrics
        self._reference = predictor.bundle.reference
        self._example = reader.encoded_example()
        columns = self.predict_example()
        self.names = output_names(reader.identifiers, list(columns))
        self.columns: Columns = dict(
            zip(self.names[len(reader.identifiers) :], columns.values(), strict=True)
        )
        width = len(self._reference.names) if self._reference else 0
        self._window, self._seen = np.empty((WINDOW_ROWS, width), np.float32), 0
        self._lock = threading.Lock()

    def __call__(self, requests: list[EncodedRequest]) -> list[bytes]:
        encoded = torch.from_numpy(self._reader.form.joined([one.encoded for one in requests]))
        kept = (cells for one in requests for cells in one.kept)
        blocks = [self._block(one, kept) for one in encoded.split(BLOCK_ROWS)]
        rows = [row for one in blocks for row in one.rows]
        measures = np.concatenate([one.measures for one in blocks])
        ends = accumulate((len(one.encoded) for one in requests), initial=0)
        bodies = [
            self._body(request, rows[start:end], measures[start:end])
            for request, (start, end) in zip(requests, pairwise(ends), strict=True)
        ]
        self._record(measures, sum(one.abstained for one in blocks))
        return bodies

    def predict_example(self) -> Columns:
        """Predict the example, without counting it in the metrics or the drift."""
        return self._predictor.columns(self._predictor.predict_encoded(self._example))

    def recent_drift(self) -> dict[str, Any]:
        """Test the latest rows. `drift` is None if the predictor has no validation rows."""
        with self._lock:
            measures = self._window[: self._seen].copy()
        return {"rows": len(measures), "drift": self._drifts(measures)}

    def _block(self, encoded: Tensor, kept: Iterator[Sequence[Any]]) -> _Written:
        """Predict some rows, and write each as JSON with the next identifiers from `kept`."""
        prediction = self._predictor.predict_encoded(encoded)
        columns = self._predictor.columns(prediction)
        cells = zip(*(_cells(one, len(encoded)) for one in columns.values()), strict=True)
        rows = (dict(zip(self.names, (*next(kept), *row), strict=True)) for row in cells)
        measures = np.empty((len(encoded), 0), np.float32)
        if self._reference:
            measures = self._predictor.drift_measures(encoded, prediction)
        abstained = int(marked.sum()) if isinstance(marked := columns.get("abstain"), Tensor) else 0
        return _Written([to_json(row, inf_nan_mode="null") for row in rows], measures, abstained)

    def _body(self, request: EncodedRequest, rows: list[bytes], measures: drift.Measures) -> bytes:
        rest = {"notes": request.notes, "model": self._metrics.model}
        ending = to_json(rest | {"drift": self._drifts(measures)}, inf_nan_mode="null")
        return b'{"predictions":[%b],%b' % (b",".join(rows), ending.removeprefix(b"{"))

    def _drifts(self, measures: drift.Measures) -> Any:
        if self._reference is None:
            return None
        if len(measures) < LEAST_TESTED:
            return []
        return [one._asdict() for one in self._reference.drifts(self._reference.tally(measures))]

    def _record(self, measures: drift.Measures, abstained: int) -> None:
        self._metrics.batch_rows.observe(len(measures))
        self._metrics.abstained.inc(abstained)
        latest = measures[-WINDOW_ROWS:]
        with self._lock:
            self._window[(self._seen + np.arange(len(latest))) % WINDOW_ROWS] = latest
            self._seen += len(latest)


def _cells(column: Tensor | list[str] | None, rows: int) -> list[Any]:
    if isinstance(column, Tensor):
        return column.flatten().tolist()
    return [None] * rows if column is None else column
