"""What tables of numbers and of text share: targets, weights, groups, and adding a split."""

import json
import tempfile
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from members.data.preprocessing.cells import column_name, texts
from members.data.preprocessing.columns import Text
from members.data.preprocessing.tables import TableFormat
from members.deploy.fingerprint import keys_of
from members.likelihoods import GaussianMixture
from members.likelihoods.scores import WeightsAndGroups
from members.likelihoods.summaries import needs_summaries
from orchestrator.data.dataset import Dataset, as_tensor, check_fits, digest_of
from orchestrator.data.duplicates import copies_note, fingerprints
from orchestrator.data.extras import UNKNOWN, extra_source, match_classes, split_rows
from orchestrator.data.rules import USUAL_RULES, Rules
from orchestrator.data.splits import RowNumbers
from orchestrator.data.tables.leaks import leaks_of
from orchestrator.data.tables.rows import RowSample, TableRows
from orchestrator.data.tables.source import SourceTable
from orchestrator.data.tables.splitting import TableSplits
from orchestrator.data.tables.target_scale import likelihood_for, on_its_scale
from orchestrator.data.tables.targets import names_of, quoted
from orchestrator.settings import Experiment

# Warn if at least this share of the test rows duplicate a training row.
MANY_DUPLICATES = 0.01


@dataclass(frozen=True, kw_only=True)
class RowData(Dataset):
    """A table. Each of `splits` has its inputs, and then its labels or unscaled float64 targets."""

    preprocessing: TableFormat
    splits: dict[str, Any] = field(default_factory=dict)
    samples: dict[str, RowSample] = field(default_factory=dict)
    # Each row's line in its file.
    places: dict[str, pd.Index] = field(default_factory=dict)

    @classmethod
    def begun(
        cls, divided: TableSplits, truth: NDArray[Any], text: Sequence[str] = (), **fields: Any
    ) -> Self:
        """Make data with those `fields`, and with a likelihood for the training targets `truth`.

        The columns `text` are the input, so they are not examined for repeated identifiers.
        """
        target, task, classes, parts, drawn, _ = divided
        table = parts["train"].table
        with table.error_context():
            likelihood = likelihood_for(target, classes, truth, table.rules.robust_targets)
        held_out = sum(len(part.rows) for split, part in parts.items() if split != "train")
        check_fits(
            0 if needs_summaries(likelihood, held_out) else 8 * held_out * likelihood.outputs,
            f"data: predictions for {held_out:,} rows of {likelihood.outputs:,} classes",
            "lower data.test_examples and data.validation_fraction",
        )
        sheet = {"sheet": table.chosen_sheet} if table.chosen_sheet else {}
        fields["chosen"] = {"target": target, "task": task} | fields["chosen"] | sheet
        leaks = leaks_of(parts, [*names_of(target), *text])
        return cls(likelihood=likelihood, notes=table.notes, drawn=drawn, leaks=leaks, **fields)

    def with_held_out(self, divided: TableSplits, inputs_named: str) -> Self:
        """Add the other splits, with hashes if the training split has them, and the notes."""
        data = self
        for split, part in divided.parts.items():
            if split != "train":
                inputs = part.inputs(self.preprocessing)
                targets = divided.targets(split)
                data = data.with_rows(split, inputs, targets, part.sample(), f"the {split} split")
                if "train" in self.keys:
                    keys = keys_of(self.preprocessing.identities(inputs), targets)
                    data = data._with_split(split, keys=keys)
        notes = [f"Predicting {quoted(divided.target)} from {inputs_named}"]
        notes += [*map(" ".join, self.cautions), *data.notes]
        if "test" in data.splits:
            tested, trained = (fingerprints(*data.splits[one][:2]) for one in ("test", "train"))
            notes += copies_note(tested, trained, "test rows", "training rows", MANY_DUPLICATES)
        return replace(data, notes=[*notes, *map(" ".join, self.leaks.values())])

    @abstractmethod
    def with_rows(
        self, split: str, inputs: pd.DataFrame, targets: NDArray[Any], sample: RowSample, where: str
    ) -> Self:
        """Encode rows, and return the data with them as a split. Notes call them `where`."""

    def digest(self, split: str, *more: NDArray[Any]) -> str:
        """Hash a split, together with `more` arrays."""
        inputs, targets, *_ = self.splits[split]
        if inputs.dtype == object:
            inputs = np.frombuffer(json.dumps(inputs.tolist()).encode(), np.uint8)
        return digest_of(inputs, targets, *more, *self.samples[split].arrays.values())

    def values(self, split: str) -> Tensor:
        """Return the targets as the batches have them."""
        return as_tensor(self.splits[split][1])

    def targets(self, split: str, batch_size: int) -> Tensor:
        return self.likelihood.labelled_targets(self.values(split))

    def positions(self, split: str) -> Tensor | None:
        is_several = bool(self.likelihood.target_names)
        return self.likelihood.labelled(self.values(split)).nonzero() if is_several else None

    def row_weights(self, split: str) -> Tensor | None:
        return self._of_rows(split)[0]

    def sample(self, split: str) -> WeightsAndGroups:
        weights, groups = self._of_rows(split)
        sample = WeightsAndGroups(None if weights is None else weights.double(), groups)
        if (positions := self.positions(split)) is None:
            return sample
        # The targets of one row are not independent.
        rows = positions[:, 0]
        return sample[rows] if groups is not None else WeightsAndGroups(sample[rows].weights, rows)

    def item_sizes(self, split: str, batch_size: int) -> Tensor:
        if (groups := self.sample(split).groups) is None:
            return super().item_sizes(split, batch_size)
        return torch.unique_consecutive(groups, return_counts=True)[1]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for split in self.splits.values() for array in split)

    def place(self, split: str, row: int) -> str:
        return f"{self.places[split].name or 'index'} {self.places[split][row]}"

    def fitted(self, mixtures: list[GaussianMixture], rules: Rules) -> list[GaussianMixture]:
        found, columns = [], self.values("train").view(-1, len(mixtures)).T.numpy()
        for mixture, values in zip(mixtures, columns, strict=True):
            linear = replace(mixture, nonnegative=not (values < 0).any())
            found.append(on_its_scale(linear, values) if rules.robust_targets else linear)
        return found

    def load_extra(self, key: str, experiment: Experiment) -> Self:
        data = replace(self, notes=list(self.notes))
        whole = data._read_extra(key, experiment)
        labels = data._extra_labels(whole, key)
        for split, rows in split_rows(labels, labels, experiment, key).items():
            if (groups := whole.subset(rows).sample().groups) is not None:
                rows = rows[groups.argsort(kind="stable")]
            part = whole.subset(rows)
            inputs = part.inputs(self.preprocessing)
            targets = self._extra_targets(part, labels[rows], split)
            data = data.with_rows(split, inputs, targets, part.sample(), f"evaluate.{key}")
            data = data._with_split(split, extras=data.digest(split))
        return data

    def _read_extra(self, key: str, experiment: Experiment) -> TableRows:
        """Read the table that `evaluate.KEY` names, as the training table was read."""
        form, target, setting = self.preprocessing, self.chosen["target"], f"evaluate.{key}"
        unread = dict.fromkeys(("target", "group", "weight"))
        changed = unread if key == UNKNOWN else {"target": target}
        settings = experiment.data.model_copy(update=changed)
        trained = form.names, form.names_of(Text), form.decimal_commas, form.decimal
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(extra_source(key, experiment, Path(scratch), table=True))
            table = SourceTable(setting, path, settings, USUAL_RULES, self.notes, *trained)
        if key == UNKNOWN:
            return TableRows(table, table.frame)
        if settings.weight and column_name(settings.weight) not in table.frame:
            self.notes.append(
                f"{setting} lacks the weight '{settings.weight}', so its rows count alike"
            )
        return TableRows.labelled(table, target, form.names, self.chosen["task"])

    def _extra_labels(self, part: TableRows, key: str) -> RowNumbers:
        """Return each row's class: −1 if it is unknown, and 0 if the target is not one class."""
        classes = list(self.likelihood.classes)
        if key == UNKNOWN or not classes or self.likelihood.target_names:
            return np.full(len(part.rows), -1 if key == UNKNOWN else 0)
        with part.table.error_context():
            spelt = texts(part.rows[self.chosen["target"]], literal=True).to_numpy(str)
            names, codes = np.unique(spelt, return_inverse=True)
            return match_classes(names.tolist(), classes, self.notes)[codes]

    def _extra_targets(self, part: TableRows, labels: RowNumbers, split: str) -> NDArray[Any]:
        """Return the targets of an extra split. Those of OOD rows are zeros."""
        classes, trained = list(self.likelihood.classes), self.splits["train"][1]
        if split == UNKNOWN:
            return np.zeros((len(labels), *trained.shape[1:]), trained.dtype)
        if classes and not self.likelihood.target_names:
            return labels
        return part.targets(self.chosen["target"], classes)

    def _of_rows(self, split: str) -> Sequence[Tensor | None]:
        """Return the rows' weights and their groups."""
        return [None if one is None else as_tensor(one) for one in self.samples[split]]
