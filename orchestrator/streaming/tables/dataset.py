"""A table whose training rows are read from shards. Its held-out rows are in memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from torch import Tensor

from members.data.batches import Batches, Vectors
from members.data.preprocessing.tables import TableFormat
from members.data.shards import WEIGHT, Shards, is_weighted
from members.data.streamed import Streamed
from members.likelihoods.scores import PLAIN, WeightsAndGroups
from members.nn.transfer import send
from orchestrator.data.dataset import Caution, Device, as_tensor
from orchestrator.data.tables.loading import TableData
from orchestrator.data.tables.rows import RowSample
from orchestrator.data.tables.target_scale import likelihood_for
from orchestrator.locations import Location
from orchestrator.streaming.cache import Stored, relayed


@dataclass(frozen=True, kw_only=True)
class StreamedTable(TableData):
    """Among `splits`, "train" is the random sample to which the encoding was fitted."""

    STREAMED = True
    shards: Shards

    @classmethod
    def of(cls, stored: Stored, test: bool) -> Self:
        facts, arrays, shards = stored.facts, stored.arrays, stored.shards["train"]
        held, whole = ["validation", *["test"] * test], TableFormat.from_json(facts["format"])
        names, truth = ["train", *held], arrays["train targets"]
        # The few extreme targets of a sample stand for many, which can be learned.
        is_whole = len(truth) == shards.rows

        def places(split: str) -> pd.Index:
            lines, files = pd.Index(arrays[f"{split} lines"]), pd.Index(facts["files"][split])
            named = lines.astype(str) + " of " + files[arrays[f"{split} files"]]
            return (named if len(files) > 1 else lines).rename(facts["unit"])

        return cls(
            likelihood=likelihood_for(facts["chosen"]["target"], facts["classes"], truth, is_whole),
            shape=(whole.required.width,),
            preprocessing=whole.required,
            with_constants=whole,
            hides_categories=False,
            chosen=facts["chosen"],
            notes=facts["notes"],
            cautions=[Caution(*one) for one in facts["cautions"]],
            leaks={check: Caution(*one) for check, one in facts["leaks"].items()},
            drawn=tuple(one for one in facts["drawn"] if one in held),
            sizes={"train": shards.rows} | {one: len(arrays[f"{one} targets"]) for one in held},
            digests={one: facts["digests"][one] for one in names},
            splits={one: (arrays[f"{one} inputs"], arrays[f"{one} targets"]) for one in names},
            samples={
                one: RowSample(arrays.get(f"{one} weights"), arrays.get(f"{one} groups"))
                for one in names
            },
            places={one: places(one) for one in held},
            shards=shards,
        )

    def batches(self, split: str, batch_size: int, device: Device = "cpu") -> Any:
        if split != "train":
            return super().batches(split, batch_size, device)

        def in_memory(inputs: Tensor, targets: Tensor, first_row: int) -> Vectors:
            return Vectors(send(inputs, device), send(targets, device), batch_size)

        return Streamed(self.shards, batch_size, in_memory)

    def training_sample(self, batch_size: int) -> Batches:
        return super().batches("train", batch_size)

    def for_workers(self, relay_to: Callable[[Location], Any]) -> Self:
        return replace(self, shards=relayed(self.shards, relay_to))

    def row_weights(self, split: str) -> Tensor | None:
        return self._training_weights[0] if split == "train" else super().row_weights(split)

    def sample(self, split: str) -> WeightsAndGroups:
        """Shards have no groups, which only the intervals of held-out scores need."""
        if split != "train":
            return super().sample(split)
        weights, targets = self._training_weights
        return PLAIN if weights is None else WeightsAndGroups(weights.double()[targets])

    @cached_property
    def _training_weights(self) -> tuple[Tensor | None, Tensor | None]:
        """Read each training row's weight, and the row of each labelled target."""
        if not is_weighted(self.shards.record):
            return None, None
        pairs = [(one[WEIGHT], one["targets"]) for one in self.shards.in_order()]
        weights, targets = (as_tensor(np.concatenate(each)) for each in zip(*pairs, strict=True))
        return weights / weights.mean(), self.likelihood.labelled(targets).nonzero()[:, 0]
