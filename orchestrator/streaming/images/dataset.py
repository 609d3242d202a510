"""Images whose pixels are read from shards. Only the labels of held-out ones are in memory."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from members.data.images import Images
from members.data.preprocessing.images import ImageFormat
from members.data.shards import Shards
from members.data.streamed import Streamed
from members.likelihoods import Categorical
from members.nn.transfer import send
from orchestrator.data.dataset import Device, as_tensor
from orchestrator.data.images.loading import ImageData, with_moments
from orchestrator.data.splits import RowNumbers
from orchestrator.locations import Location
from orchestrator.settings.sections import Data
from orchestrator.streaming.cache import Stored, relayed


@dataclass(frozen=True, kw_only=True)
class StreamedImages(ImageData):
    """`splits` has only a second test set and out-of-distribution images, which are in memory."""

    STREAMED = True
    shards: dict[str, Shards]
    labels: dict[str, RowNumbers]

    @classmethod
    def of(cls, stored: Stored, test: bool, settings: Data, is_published: bool) -> Self:
        facts, arrays, held = stored.facts, stored.arrays, ["validation", *["test"] * test]
        shards = {split: stored.shards[split] for split in ("train", *held)}
        form = ImageFormat(**facts["format"])
        return cls(
            likelihood=Categorical(facts["classes"]),
            shape=(form.channels, form.size, form.size),
            preprocessing=with_moments(form, None if is_published else arrays["counts"], settings),
            chosen=facts["chosen"] | {"augment": settings.augment or facts["augment"]},
            notes=facts["notes"],
            sizes={split: one.rows for split, one in shards.items()},
            digests={split: facts["digests"][split] for split in shards},
            drawn=tuple(split for split in facts["drawn"] if split in held),
            splits={},
            places={split: arrays[f"{split} names"].tolist() for split in held},
            shards=shards,
            labels={split: arrays[f"{split} labels"] for split in held},
        )

    def batches(self, split: str, batch_size: int, device: Device = "cpu") -> Any:
        if split not in self.shards:
            return super().batches(split, batch_size, device)

        def in_memory(pixels: Tensor, labels: Tensor, first_row: int) -> Images:
            images = self._images(send(pixels, device), send(labels, device), batch_size)
            return replace(images, first_row=first_row)

        return Streamed(self.shards[split], batch_size, in_memory)

    def targets(self, split: str, batch_size: int) -> Tensor:
        if split not in self.shards:
            return super().targets(split, batch_size)
        return as_tensor(self.labels[split])

    def for_workers(self, relay_to: Callable[[Location], Any]) -> Self:
        shards = {split: relayed(one, relay_to) for split, one in self.shards.items()}
        return replace(self, shards=shards)

    def hashed_as_in_memory(self) -> Self:
        """Return the data with the digests that `load_images` gives. That reads every shard."""
        digests = {}
        for split, shards in self.shards.items():
            digest, labels = hashlib.sha256(), [np.arange(0)]
            for fields in shards.in_order():
                digest.update(fields["inputs"].data)
                labels.append(fields["targets"])
            digest.update(np.concatenate(labels).data)
            digests[split] = digest.hexdigest()
        return replace(self, digests=digests)
