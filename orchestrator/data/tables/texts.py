"""Load a table whose input is a column of text, or two, for a Hugging Face model."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from members.data.preprocessing.cells import column_name
from members.data.preprocessing.texts import Strings, TextFormat, text_inputs
from members.data.shifts import TEXT_SHIFTS
from members.data.texts import Texts
from members.deploy.fingerprint import keys_of
from members.errors import InputError
from members.networks.huggingface.download import USUAL_MAX_TOKENS, Tokenizer
from members.nn.models import Batch
from orchestrator.data.dataset import Device, as_tensor
from orchestrator.data.origin import EARLIER, Origin
from orchestrator.data.rules import Rules
from orchestrator.data.tables import targets
from orchestrator.data.tables.continuing import in_old_splits
from orchestrator.data.tables.dataset import RowData
from orchestrator.data.tables.rows import RowSample
from orchestrator.data.tables.source import SourceTable
from orchestrator.data.tables.splitting import Paths, choose_columns, open_table, split_table
from orchestrator.settings.sections import Data

# The report shows this many characters of a text.
TEXT_SHOWN = 300


class TextSplit(NamedTuple):
    """Texts, their targets, and their numbers of tokens."""

    strings: Strings
    targets: NDArray[Any]
    lengths: NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class TextData(RowData):
    KIND, SHIFTS = "text", TEXT_SHIFTS
    preprocessing: TextFormat

    @property
    def uneven_batches(self) -> bool:
        return True

    def batches(self, split: str, batch_size: int, device: Device = "cpu") -> Texts:
        strings, values, lengths = self.splits[split]
        tensors = as_tensor(lengths), as_tensor(values, device)
        return Texts(strings, *tensors, self.preprocessing, batch_size, self.row_weights(split))

    def items(self, split: str) -> list[tuple[Any, Tensor]]:
        """Each item is a text, or a pair of them, and its target."""
        texts = (tuple(row) if len(row) > 1 else row[0] for row in self.splits[split].strings)
        return list(zip(texts, self.values(split), strict=True))

    @property
    def collate(self) -> Callable[[list[Any]], Any]:
        return partial(_collated, self.preprocessing)

    def describe(self) -> dict[str, Any]:
        return super().describe() | self.preprocessing.describe()

    @property
    def nbytes(self) -> int:
        texts = (text for split in self.splits.values() for text in split.strings.flat)
        return super().nbytes + sum(map(sys.getsizeof, texts))

    def shown(self, split: str, row: int) -> dict[str, Any]:
        return {"texts": [text[:TEXT_SHOWN] for text in self.splits[split].strings[row]]}

    def with_rows(
        self, split: str, inputs: pd.DataFrame, targets: NDArray[Any], sample: RowSample, where: str
    ) -> Self:
        """Add the texts, and note truncated ones. Held-out rows go by length, to save padding."""
        strings = self.preprocessing.strings(inputs)
        lengths, truncated = self.preprocessing.measure(strings)
        for one in self.preprocessing.remarks(inputs, strings, truncated):
            advice = "; data.max_tokens sets the limit" if one.kind == "long" else ""
            self.notes.append(f"In {where} of {len(inputs):,} rows, {one.note}{advice}")
        order = np.arange(len(inputs)) if split == "train" else np.argsort(lengths, kind="stable")
        if sample.groups is not None:  # A group's rows stay together.
            order = order[np.argsort(sample.groups[order], kind="stable")]
        return self._with_split(
            split,
            splits=TextSplit(strings[order], targets[order], lengths[order]),
            sizes=len(order),
            samples=sample.subset(order),
            places=inputs.index[order],
        )


def load_texts(
    paths: Paths,
    settings: Data,
    seed: int,
    test: bool,
    tokenizer: Tokenizer,
    rules: Rules,
    origin: Origin | None = None,
) -> TextData:
    table = open_table(paths, settings, rules)
    target, others = choose_columns(table)
    names = _text_columns(table, target, others)
    limit, missing = _limit(settings, tokenizer), settings.missing or ()
    form = TextFormat.of(names, tokenizer.content, tokenizer.pad_id, limit, missing)
    _skip_empty_texts(table, form)
    divided = split_table(table, target, names, paths, seed, test)
    keys = {}
    if origin:
        divided, keys[EARLIER] = in_old_splits(divided, origin, form)
    train, truth = divided.parts["train"], divided.targets("train")
    keys["train"] = keys_of(form.identities(inputs := train.inputs(form)), truth)
    chosen = {"text": names, "max_tokens": form.max_tokens}
    data = TextData.begun(
        divided, truth, names, preprocessing=form, chosen=chosen, origin=origin, keys=keys
    )
    data = data.with_rows("train", inputs, truth, train.sample(), "the train split")
    data = data.with_held_out(divided, f"the text in {' and '.join(map(repr, names))}")
    return replace(data, digests={split: data.digest(split) for split in data.splits})


def _collated(form: TextFormat, items: list[tuple[Any, Tensor]]) -> Batch:
    texts, values = zip(*items, strict=True)
    tokens = form.encode(form.matched(texts))
    return text_inputs(torch.from_numpy(tokens)), torch.stack(values)


def _text_columns(table: SourceTable, target: targets.Target, others: list[str]) -> list[str]:
    others = [name for name in others if name != column_name(table.settings.time or "")]
    if not (given := table.settings.text):
        if len(others) != 1:
            raise InputError(
                "data.text: name the column of text, or a list of two; the table has "
                + (", ".join(others[:30]) or "only the target")
            )
        return others
    names = [table.column("text", name) for name in given]
    for name in (name for name in names if name in targets.names_of(target)):
        raise InputError(f"data.text: '{name}' is the target; set data.target to another column")
    if unused := [name for name in others if name not in names]:
        table.notes.append(f"Only the text is an input, and not {', '.join(unused):.80}")
    return names


def _limit(settings: Data, tokenizer: Tokenizer) -> int:
    most = tokenizer.max_tokens
    if settings.max_tokens and most and settings.max_tokens > most:
        raise InputError(f"data.max_tokens: the model takes {most:,}; got {settings.max_tokens:,}")
    return settings.max_tokens or min(most or USUAL_MAX_TOKENS, USUAL_MAX_TOKENS)


def _skip_empty_texts(table: SourceTable, form: TextFormat) -> None:
    with table.error_context():
        empty = (form.strings(table.frame) == "").all(axis=1)
        if empty.all():
            raise InputError(f"the text '{form.names[0]}' is empty in every row")
    table.note_skipped(table.frame, empty, "without text")
    table.skipped = empty
