"""The input format of one or two columns of text, for a pretrained model's own tokenizer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from members.data.preprocessing.cells import composed, place
from members.data.preprocessing.columns import Text, Unseen
from members.data.preprocessing.formats import EncodedChunks, OrderedBatches
from members.data.preprocessing.layout import as_pandas
from members.data.preprocessing.tables import TableFormat
from members.errors import InputError, import_extra
from members.nn.devices import is_gpu
from members.nn.models import Inputs

BATCH_TEXTS = 32
# On a CPU, one more batch costs about as much as this many tokens of padding.
SPARE_TOKENS = 32
# A text is cut to this many characters for each token allowed, so that a huge cell stays quick.
CHARACTERS_PER_TOKEN = 50
# The token type that marks padding in an encoded array.
PADDING = -1

# Shaped (rows, columns), with a string in each cell.
Strings = NDArray[np.object_]


@dataclass(frozen=True)
class TextFormat(TableFormat):
    """A table whose inputs are a text, or a pair. `tokenizer` is the content of tokenizer.json."""

    kind = "text"
    files: ClassVar[Mapping[str, str]] = {"tokenizer": "tokenizer.json"}
    why_not_onnx = (
        "ONNX has no operator for a text model's tokenizer; export it without --format, and use "
        "`multiswag serve`"
    )
    training_range = None
    drift_names = ("text length",)

    tokenizer: str = field(default="", repr=False)
    pad_id: int = 0
    max_tokens: int = 512

    @classmethod
    def of(
        cls,
        names: Sequence[str],
        tokenizer: str,
        pad_id: int,
        max_tokens: int,
        missing: Sequence[float | str] = (),
    ) -> Self:
        """Create a format. Its texts count as identifiers, so `multiswag predict` copies them."""
        columns = [Text(name, (), complete=False) for name in names]
        return cls(columns, list(names), False, tokenizer, pad_id, max_tokens, missing=missing)

    def describe(self) -> dict[str, Any]:
        """Return the arguments of `of`, without the tokenizer."""
        described = {"names": self.names, "pad_id": self.pad_id, "max_tokens": self.max_tokens}
        return described | ({"missing": self.missing} if self.missing else {})

    def matched(self, inputs: Any) -> pd.DataFrame:
        """Select a table's columns. Also accept a string, a list of them, or a list of pairs."""
        if isinstance(inputs, pd.Series) and set(self.names) <= set(inputs.index):
            inputs = dict(inputs)
        if isinstance(inputs, str):
            inputs = [inputs]
        if not isinstance(inputs, list | tuple | np.ndarray | pd.Series):
            return super().matched(inputs)
        if any(isinstance(row, Mapping) for row in inputs):
            return super().matched(list(inputs))
        rows = [list(row) if np.ndim(row) else [row] for row in inputs]
        if any(len(row) != len(self.names) for row in rows):
            wanted = "a string" if len(self.names) == 1 else "a pair of strings"
            raise InputError(f"each input must be {wanted}, for {' and '.join(self.names)}")
        return pd.DataFrame(rows, columns=self.names, dtype=object)

    def strings(self, frame: pd.DataFrame) -> Strings:
        """Return the texts with one Unicode form and one kind of line end, and "" if empty."""
        strings = np.empty((len(frame), len(self.names)), object)
        for at, name in enumerate(self.names):
            cells = self.cells(frame, name).tolist()
            if wrong := [row for row, cell in enumerate(cells) if not _is_text(cell)]:
                raise InputError(
                    f"{place(frame, wrong[0])}: '{name}' must be text; got {cells[wrong[0]]!r:.40}"
                )
            strings[:, at] = [_normalised(cell) for cell in cells]
        return strings

    def encode(self, frame: pd.DataFrame) -> NDArray[Any]:
        return self.tokens(self.strings(frame))

    def blank(self, frame: pd.DataFrame) -> NDArray[np.bool_]:
        return np.all(self.strings(frame) == "", axis=1)

    def encode_few(self, inputs: Any, index: pd.Index | None = None) -> None:
        """Return None: texts always go through pandas, whose cost is small beside the model's."""

    def tokens(self, strings: Strings) -> NDArray[np.int32]:
        """Return each row's token ids and token types, shaped (rows, 2, the longest row)."""
        encodings = self._encodings(strings)
        tokens = np.empty((len(encodings), 2, max([1, *map(len, encodings)])), np.int32)
        tokens[:, 0], tokens[:, 1] = self.pad_id, PADDING
        tokens[:, 1, 0] = 0  # An empty text may have no token, and attention needs one.
        for row, encoding in zip(tokens, encodings, strict=True):
            row[:, : len(encoding)] = encoding.ids, encoding.type_ids
        return tokens

    def measure(self, strings: Strings) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Return each row's number of tokens, and whether it was truncated."""
        found = [
            (len(encoding), bool(encoding.overflowing))
            for at in range(0, len(strings), 1024)
            for encoding in self._encodings(strings[at : at + 1024])
        ]
        lengths, truncated = np.array(found, np.int64).reshape(-1, 2).T
        return lengths, truncated > 0

    def unseen(self, frame: pd.DataFrame) -> list[Unseen]:
        strings = self.strings(frame)
        return self.remarks(frame, strings, self.measure(strings)[1])

    def remarks(
        self, frame: pd.DataFrame, strings: Strings, truncated: NDArray[np.bool_]
    ) -> list[Unseen]:
        """Report the rows that were truncated, and those without any text."""
        name = self.names[0]
        is_long = f"more than {self.max_tokens:,} tokens, and are truncated to that many"
        is_blank, blank = "no text; they are predicted all the same", (strings == "").all(axis=1)
        found = Unseen.among(frame.index, truncated, name, "long", is_long)
        return found + Unseen.among(frame.index, blank, name, "blank", is_blank)

    def chunks(self, inputs: Any, rows: int) -> EncodedChunks:
        frame = self.matched(as_pandas(inputs))
        parts = (frame.iloc[at : at + rows] for at in range(0, len(frame), rows))
        return map(self.encode, parts), self.unseen(frame)

    def joined(self, chunks: Sequence[NDArray[Any]]) -> NDArray[Any]:
        longest, filler = max(one.shape[2] for one in chunks), [[self.pad_id], [PADDING]]
        padded = [np.full((len(one), 2, longest), filler, one.dtype) for one in chunks]
        for whole, one in zip(padded, chunks, strict=True):
            whole[:, :, : one.shape[2]] = one
        return np.concatenate(padded)

    def batches(
        self, encoded: Tensor, size: int | None, device: torch.device, channels_last: bool
    ) -> OrderedBatches:
        """Batch the texts in order of length, so that they need little padding."""
        lengths, order = lengths_of(encoded).sort(stable=True)
        spare = math.inf if is_gpu(device) else SPARE_TOKENS
        sizes = similar_lengths(lengths.tolist(), size or BATCH_TEXTS, spare)
        return list(map(text_inputs, encoded[order].split(sizes))), order.argsort()

    def unbatched(self, batch: Inputs) -> Tensor:
        types = batch["token_type_ids"].where(batch["attention_mask"] > 0, PADDING)
        return torch.stack([batch["input_ids"], types], dim=1)

    def drift_measures(self, encoded: Tensor) -> NDArray[np.float32]:
        return lengths_of(encoded)[:, None].float().numpy()

    def schema(self) -> dict[str, Any]:
        text, title = {"type": "string"}, {"title": " and ".join(self.names)}
        pair = {"type": "array", "items": text, "minItems": 2, "maxItems": 2}
        return text | title if len(self.names) == 1 else pair | title

    def example(self) -> Any:
        return "A text" if len(self.names) == 1 else ["A text", "Another"]

    def as_row(self, item: Any) -> dict[str, Any]:
        if isinstance(item, dict):
            return super().as_row(item)
        if len(texts := item if isinstance(item, list) else [item]) != len(self.names):
            raise InputError(f"it must hold a text for {' and '.join(self.names)}")
        return super().as_row(dict(zip(self.names, texts, strict=True)))

    def to_json(self) -> dict[str, Any]:
        return self.describe() | {"tokenizer": self.tokenizer}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls.of(**stored)

    def _encodings(self, strings: Strings) -> list[Any]:
        most = CHARACTERS_PER_TOKEN * self.max_tokens
        rows = [tuple(text[:most] for text in row) for row in strings]
        tokenizer = _tokenizer(self.tokenizer, self.max_tokens)
        return list(tokenizer.encode_batch([row if row[1:] else row[0] for row in rows]))


def lengths_of(tokens: Tensor) -> Tensor:
    """Count the tokens in each row of what `TextFormat.tokens` returned."""
    return (tokens[:, 1] != PADDING).sum(dim=1)


def similar_lengths(lengths: Sequence[int], most: int, spare: float) -> list[int]:
    """Cut ascending lengths into batches with up to `spare` padding tokens. Return their sizes."""
    sizes, padding = [1], 0
    for before, length in pairwise(lengths):
        padding += sizes[-1] * (length - before)
        if sizes[-1] == most or padding > spare:
            sizes, padding = [*sizes, 0], 0
        sizes[-1] += 1
    return sizes


def text_inputs(tokens: Tensor) -> dict[str, Tensor]:
    """Convert rows of `TextFormat.tokens` to a transformer's arguments, padded to the longest."""
    ids, types = tokens[:, :, : int(lengths_of(tokens).max())].to(torch.int64).unbind(dim=1)
    return {
        "input_ids": ids.contiguous(),
        "attention_mask": (types != PADDING).long(),
        "token_type_ids": types.clamp_min(0),
    }


def _is_text(cell: object) -> bool:
    return not isinstance(cell, bytes) and pd.api.types.is_scalar(cell)


def _normalised(cell: Any) -> str:
    text = "" if pd.isna(cell) else str(cell).encode(errors="replace").decode()
    return composed(text).replace("\r\n", "\n").strip()


@lru_cache(4)
def _tokenizer(content: str, max_tokens: int) -> Any:
    library = import_extra("tokenizers", "hf")
    try:
        tokenizer = library.Tokenizer.from_str(content)
    except Exception as error:  # It raises plain `Exception`s.
        raise InputError(f"the tokenizer is damaged, or from a newer library ({error})") from error
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_tokens)
    return tokenizer
