"""The interface of a kind of input: a table, text or images."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from members.data.preprocessing.columns import Unseen
from members.data.preprocessing.missing import MissingCodes
from members.data.preprocessing.training_range import TrainingRange
from members.nn.models import Inputs

# Encoded rows, a chunk at a time, and the findings about all of them.
EncodedChunks = tuple[Iterator[NDArray[Any]], list[Unseen]]
# A network's batches. If they reorder the rows, also the indices that put them back in order.
OrderedBatches = tuple[Sequence[Inputs], Tensor | None]


class InputFormat(ABC):
    """A dataclass that converts a caller's inputs to a network's, in two steps.

    `chunks` encodes them as arrays of features, tokens or pixels, which are cheap to send to
    another process. `batches` turns such an array into what the network takes.
    """

    # The format's key in predictor.json.
    kind: ClassVar[str]
    # The keys of `to_json` whose values are stored in files of their own, and those files.
    files: ClassVar[Mapping[str, str]] = {}

    @abstractmethod
    def chunks(self, inputs: Any, rows: int) -> EncodedChunks:
        """Encode inputs lazily, `rows` at a time, and report what is unlike training."""

    @abstractmethod
    def identities(self, inputs: Any) -> pd.DataFrame:
        """Return a row of values for each input, which are the same however it was saved."""

    def joined(self, chunks: Sequence[NDArray[Any]]) -> NDArray[Any]:
        return np.concatenate(chunks)

    @abstractmethod
    def batches(
        self, encoded: Tensor, size: int | None, device: torch.device, channels_last: bool
    ) -> OrderedBatches:
        """Cut encoded rows into batches of up to `size`, which defaults to what suits `device`."""

    @abstractmethod
    def unbatched(self, batch: Inputs) -> Tensor:
        """Convert a batch of the network's inputs back to encoded rows."""

    @property
    def missing_codes(self) -> MissingCodes | None:
        """The values that stand for an empty cell, in the inputs and in the targets."""
        return None

    @property
    def training_range(self) -> TrainingRange | None:
        """The range of the training rows, if the format can tell that a row lies outside it."""
        return None

    @property
    @abstractmethod
    def drift_names(self) -> Sequence[str]:
        """A name for each column of `drift_measures`."""

    @abstractmethod
    def drift_measures(self, encoded: Tensor) -> NDArray[np.float32]:
        """Return the numbers that the drift test compares, shaped (rows, measures)."""

    @abstractmethod
    def schema(self) -> dict[str, Any]:
        """Return the JSON Schema of one input in a request."""

    @abstractmethod
    def example(self) -> Any:
        """Return one input that fits the schema."""

    @property
    def why_not_onnx(self) -> str:
        """The reason that an ONNX graph cannot encode these inputs, or "" if it can."""
        return ""

    def to_json(self: Any) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**stored)
