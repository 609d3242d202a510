"""Load a table whose input is a column of text, or two, for a Hugging Face model."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from members.data.preprocessing.cells import column_name, place
from members.data.preprocessing.texts import Strings, TextFormat, text_inputs
from members.data.shifts import TEXT_SHIFTS
from members.data.texts import Texts
from members.errors import InputError
from members.networks.huggingface.download import USUAL_MAX_TOKENS, Tokenizer
from members.nn.models import Batch
from orchestrator.data.dataset import Device, as_tensor, digest_of
from orchestrator.data.rules import Rules
from orchestrator.data.tables import targets
from orchestrator.data.tables.dataset import RowData
from orchestrator.data.tables.leaks import leaks_of
from orchestrator.data.tables.loading import (
    check_predictions_fit,
    duplicates_note,
)
from orchestrator.data.tables.pools import choose_columns
from orchestrator.data.tables.roles import RowSample
from orchestrator.data.tables.source import SourceTable
from orchestrator.data.tables.splitting import open_table, split_table
from orchestrator.settings.sections import Data

# The report shows this many characters of a text.
TEXT_SHOWN = 300


class TextSplit(NamedTuple):
    """Texts, their targets, and their numbers of tokens."""

    strings: Strings
    targets: NDArray[Any]
    lengths: NDArray[np.int64]

    def digest(self, sample: RowSample) -> str:
        texts = np.frombuffer(json.dumps(self.strings.tolist()).encode(), np.uint8)
        return digest_of(texts, self.targets, *sample.arrays)


@dataclass(frozen=True)
class TextData(RowData):
    KIND, SHIFTS = "text", TEXT_SHIFTS
    preprocessing: TextFormat
    splits: dict[str, TextSplit]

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

    def _with_rows(
        self, split: str, inputs: pd.DataFrame, targets: NDArray[Any], sample: RowSample, where: str
    ) -> Self:
        rows, sample, places = text_split(
            self.preprocessing, inputs, targets, sample, where, self.notes
        )
        digest = rows.digest(sample)
        return self._with_split(
            split, splits=rows, sizes=len(targets), extras=digest, samples=sample, places=places
        )


def load_texts(
    paths: dict[str, Path],
    settings: Data,
    seed: int,
    test: bool,
    tokenizer: Tokenizer,
    rules: Rules,
) -> TextData:
    """Load a table. `paths` maps each `[data]` setting that names a file to its local path."""
    table = open_table(paths, settings, rules)
    target, others = choose_columns(table)
    names, notes = _text_columns(table, target, others), table.notes
    limit, missing = _limit(settings, tokenizer), settings.missing or ()
    form = TextFormat.of(names, tokenizer.content, tokenizer.pad_id, limit, missing)
    _skip_empty_texts(table, form)
    task, classes, parts, drawn = split_table(table, target, names, paths, seed, test)
    splits, samples, leaks = {}, {}, leaks_of(parts, [*targets.names_of(target), *names])
    places = {}
    for split, part in parts.items():
        with part.table.error_context():
            frame = form.matched(part.rows)
        truth, where = part.targets(target, classes), f"the {split} split"
        splits[split], samples[split], places[split] = text_split(
            form, frame, truth, part.sample(), where, notes, by_length=split != "train"
        )
    del places["train"]
    with table.error_context():
        trained = splits["train"].targets
        likelihood = targets.likelihood_for(target, classes, trained, rules.robust_targets)
    sizes = {split: len(one.targets) for split, one in splits.items()}
    check_predictions_fit(likelihood, sum(sizes.values()) - sizes["train"])
    if "test" in splits:
        notes += duplicates_note(*(_hashes(splits[split]) for split in ("train", "test")))
    inputs = " and ".join(map(repr, names))
    notes.insert(0, f"Predicting {targets.quoted(target)} from the text in {inputs}")
    notes += map(" ".join, leaks.values())
    chosen = {"target": target, "task": task, "text": names, "max_tokens": form.max_tokens}
    chosen |= {"sheet": table.chosen_sheet} if table.chosen_sheet else {}
    digests = {split: one.digest(samples[split]) for split, one in splits.items()}
    common = likelihood, None, form, sizes, digests, chosen, notes, splits
    return TextData(*common, drawn=drawn, samples=samples, places=places, leaks=leaks)


def text_split(
    form: TextFormat,
    frame: pd.DataFrame,
    truth: NDArray[Any],
    sample: RowSample,
    where: str,
    notes: list[str],
    by_length: bool = True,
) -> tuple[TextSplit, RowSample, pd.Index]:
    """Return the split, and its rows' weights, groups and lines. Note truncated texts.

    Sorting `by_length` saves padding in evaluation.
    """
    strings = form.strings(frame)
    lengths, truncated = form.measure(strings)
    for one in form.remarks(frame, strings, truncated):
        advice = "; data.max_tokens sets the limit" if one.kind == "long" else ""
        notes.append(f"In {where} of {len(frame):,} rows, {one.note}{advice}")
    order = np.argsort(lengths, kind="stable") if by_length else np.arange(len(frame))
    if sample.groups is not None:  # A group's rows stay together.
        order = order[np.argsort(sample.groups[order], kind="stable")]
    split = TextSplit(strings[order], truth[order], lengths[order])
    return split, sample.subset(order), frame.index[order]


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
    if empty.any():
        first = place(table.frame, int(empty.argmax()))
        table.notes.append(f"Skipping {empty.sum():,} row(s) without text; the first is {first}")
        table.skipped = empty


def _hashes(split: TextSplit) -> NDArray[np.uint64]:
    rows = pd.concat([pd.DataFrame(split.strings), pd.DataFrame(split.targets)], axis=1)
    return np.asarray(pd.util.hash_pandas_object(rows, index=False), np.uint64)
