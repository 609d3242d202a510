"""Tokenise one or two columns of text, with a pretrained model's own tokenizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from members.data.preprocessing.cells import composed, place
from members.data.preprocessing.columns import Text, Unseen
from members.data.preprocessing.tables import TableFormat
from members.errors import InputError, import_extra

# A text is cut to this many characters for each token allowed, so that a huge cell stays quick.
CHARACTERS_PER_TOKEN = 50
# The token type that marks padding in an encoded array.
PADDING = -1

# Shaped (rows, columns), with a string in each cell.
Strings = NDArray[np.object_]


@dataclass(frozen=True)
class TextFormat(TableFormat):
    """A table whose inputs are a text, or a pair. `tokenizer` is the content of tokenizer.json."""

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
        """The texts also count as identifiers, so that `multiswag predict` copies them."""
        columns = [Text(name, (), complete=False) for name in names]
        return cls(columns, list(names), False, tokenizer, pad_id, max_tokens, missing=missing)

    def describe(self) -> dict[str, Any]:
        """Return the arguments of `of`, without the tokenizer."""
        described = {"names": self.names, "pad_id": self.pad_id, "max_tokens": self.max_tokens}
        return described | ({"missing": self.missing} if self.missing else {})

    def matched(self, inputs: Any) -> pd.DataFrame:
        """Also accept a string, a list of them, or a list of pairs."""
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
        cells, limit = frame[self.names[0]], f"{self.max_tokens:,}"
        kinds = [
            (truncated, "long", f"more than {limit} tokens, and are truncated to that many"),
            ((strings == "").all(axis=1), "blank", "no text; they are predicted all the same"),
        ]
        return [Unseen.among(cells, rows, kind, what) for rows, kind, what in kinds if rows.any()]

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
