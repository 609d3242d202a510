"""Take a few batches at a time through all members, and keep only a summary of each row.

Memory grows with the batch, the classes and the members, but not with the rows or the draws.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from members.errors import DivergedError, attributed_to_member
from members.inference.blocks import Block, BlockAverage, mean_of_blocks
from members.inference.draws import (
    CACHE_BYTES,
    Masked,
    SampledModel,
    WeightDistribution,
    chunks_of,
    using_mean,
)
from members.inference.shared_trunk import SharedTrunk, identity_of
from members.likelihoods.classification import MAX_SCORE
from members.likelihoods.interface import ConformalThreshold
from members.likelihoods.summaries import LabelSummary
from members.nn.models import Batch, Inputs, assign, cloned, size_of

# Batches share the loading of each draw until the members have this many probabilities for them.
CHUNK_VALUES = 2**26
# The probabilities that are worked on at once. On a CPU they stay in its cache.
CPU_BLOCK_VALUES, GPU_BLOCK_VALUES = 2**18, 2**24


class Mix(NamedTuple):
    """An average of the members at those positions, and what to keep of it for each row.

    "label" keeps a `LabelSummary`, "curve" one that can be tempered, and "scores" a `Summary`,
    whose conformal sets `limit` bounds. Unless `pooled`, each member gets the temperature.
    """

    members: tuple[int, ...]
    keeps: Literal["label", "curve", "scores"]
    temperature: float | None = None
    pooled: bool = True
    limit: ConformalThreshold | None = None

    def of(self, members: Sequence[Block]) -> Block:
        chosen = [members[at] for at in self.members]
        if not self.temperature:
            return mean_of_blocks(chosen)
        chosen = [mean_of_blocks(chosen)] if self.pooled else chosen
        return mean_of_blocks([one.tempered(self.temperature) for one in chosen])

    def summary(self, members: list[Block], labels: Tensor, floors: Tensor | None) -> LabelSummary:
        if self.keeps == "scores":
            return self.of(members).summary(labels, floors)
        return self.of(members).label_summary(labels, self.keeps == "curve")


class Summaries(NamedTuple):
    """The summary of each mix, by its name.

    For each member, `each` has its draws' log likelihoods by row, and `shares` their weights.
    """

    mixes: dict[str, Any]
    each: list[Tensor]
    shares: list[Tensor]

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        mixes = {
            name: first.concatenate([part.mixes[name] for part in parts])
            for name, first in parts[0].mixes.items()
        }
        each = [torch.cat(own) for own in zip(*(part.each for part in parts), strict=True)]
        return cls(mixes, each, parts[0].shares)


class DrawingMember:
    """A member's draws, with batch norm refreshed once for all rows. Members may share `model`.

    With `may_share`, a trunk of frozen weights runs once for all of them.
    """

    def __init__(
        self,
        model: nn.Module,
        posterior: WeightDistribution,
        keys: Sequence[int],
        scale: float | None,
        bn_data: Iterable[Batch] | None,
        example: Inputs,
        may_share: bool = False,
    ) -> None:
        self._model, self._posterior, self._keys = model, posterior, keys
        self.shares = torch.tensor(list(map(posterior.share, keys)), dtype=torch.float64)
        with using_mean(model, posterior) as base:
            shared = may_share and bool(base)
            branch = posterior.sampled or list(posterior.mean if shared else ())
            network = SampledModel(model, posterior, branch, scale, bn_data, example)
            self._network = network
            self._statistics = network.refresh(keys, CACHE_BYTES)
            self._norms = dict(nn.ModuleList(network.norms).named_buffers())
            self._refreshed = cloned(self._norms)
            self._trunk = None
            if shared:
                self._trunk = identity_of(network.split, model, branch, posterior.mean)

    def average(
        self, batches: Sequence[Masked], labels: Sequence[Tensor], rows: int, shared: SharedTrunk
    ) -> tuple[list[Block], Tensor]:
        """Average the draws in blocks of that many rows. Also return each draw's log likelihoods.

        A block never spans two batches, so no number depends on which batches go together.
        """
        network, weights = self._network, (self.shares / self.shares.sum()).tolist()
        averages = [[BlockAverage() for _ in own.split(rows)] for own in labels]
        each = [own.new_empty(len(own), len(weights), dtype=torch.float32) for own in labels]

        def add(draw: int, at: int, outputs: Tensor) -> None:
            blocks = _blocks(outputs, cast(Tensor, batches[at].keep), rows)
            parts = averages[at], labels[at].split(rows), each[at].split(rows)
            for block, average, truth, found in zip(blocks, *parts, strict=True):
                if math.isnan(block.least):
                    raise DivergedError("a draw's outputs are not finite")
                average.add(block, weights[draw])
                found[:, draw] = block.log_prob(truth).clamp_min(-MAX_SCORE)

        with using_mean(self._model, self._posterior):
            assign(self._norms, self._refreshed)
            trunk, start = shared.of(network.split, self._trunk), 0
            features = (Masked(trunk(one.inputs, at)) for at, one in enumerate(batches))
            for chunk in chunks_of(features, CACHE_BYTES):
                for draw in range(len(weights)):
                    network.load_draw(self._keys, self._statistics, draw)
                    for at, one in enumerate(chunk, start):
                        add(draw, at, network.split.branch(cloned(one.inputs)))
                start += len(chunk)
                chunk.clear()
        return [one.result() for own in averages for one in own], torch.cat(each).cpu()


def summarise(
    members: Mapping[int, DrawingMember],
    batches: Iterable[tuple[Masked, Tensor]],
    classes: int,
    mixes: Mapping[str, Mix],
) -> Summaries | None:
    """Summarise each mix on masked batches and their labels. Without a label, return None.

    `members` go by their numbers, and a `DivergedError` has that of the member at fault.
    """
    parts = [
        _summarised(members, chunk, classes, mixes)
        for chunk in _chunks(batches, classes * len(members))
    ]
    return Summaries.concatenate(parts) if parts else None


def summary_of_outputs(outputs: Tensor, keep: Tensor, labels: Tensor) -> LabelSummary:
    """Summarise one draw's outputs at the positions in `keep`, which have those labels."""
    rows = _block_rows(outputs.shape[-1], outputs.device)
    pairs = zip(_blocks(outputs, keep, rows), labels.to(outputs.device).split(rows), strict=True)
    return LabelSummary.concatenate([one.label_summary(truth) for one, truth in pairs]).on_cpu()


def _block_rows(classes: int, device: torch.device) -> int:
    return max((CPU_BLOCK_VALUES if device.type == "cpu" else GPU_BLOCK_VALUES) // classes, 1)


def _blocks(outputs: Tensor, keep: Tensor, rows: int) -> Iterator[Block]:
    logits, kept = outputs.flatten(end_dim=-2), keep.flatten().nonzero()[:, 0]
    return (Block.of_logits(logits.index_select(0, some)) for some in kept.split(rows))


def _summarised(
    members: Mapping[int, DrawingMember],
    chunk: list[tuple[Masked, Tensor]],
    classes: int,
    mixes: Mapping[str, Mix],
) -> Summaries:
    batches, labels = zip(*chunk, strict=True)
    rows = _block_rows(classes, labels[0].device)
    shared, blocks, each = SharedTrunk(CACHE_BYTES), [], []
    for number, member in members.items():
        with attributed_to_member(number):
            averages, log_likelihoods = member.average(batches, labels, rows, shared)
        blocks.append(averages)
        each.append(log_likelihoods)
    floors = {name: _floors(mix.limit, blocks[0][0].logs) for name, mix in mixes.items()}
    # Many small results, kept between the blocks' freed memory, could waste a gigabyte of heap.
    joined: dict[str, LabelSummary] = {}
    start, count = 0, sum(map(len, labels))
    for truth in (some for own in labels for some in own.split(rows)):
        met = [own.pop(0) for own in blocks]
        for name, mix in mixes.items():
            part = mix.summary(met, truth, floors[name])
            if not start:
                joined[name] = part.new_empty(count)
            joined[name][start : start + len(truth)] = part
        start += len(truth)
    joined = {name: one.on_cpu() for name, one in joined.items()}
    return Summaries(joined, each, [member.shares for member in members.values()])


def _floors(limit: ConformalThreshold | None, like: Tensor) -> Tensor | None:
    if limit is None:
        return None
    limits = torch.tensor(limit, dtype=torch.float64)
    return (-limits).where(limits < MAX_SCORE, -math.inf).to(like)


def _chunks(
    batches: Iterable[tuple[Masked, Tensor]], per_label: int
) -> Iterator[list[tuple[Masked, Tensor]]]:
    """Group the batches that have labels, as far as their probabilities and their inputs fit."""
    chunk: list[tuple[Masked, Tensor]] = []
    values = size = 0
    for batch, labels in batches:
        more = per_label * len(labels), size_of(batch.inputs)
        if chunk and (values + more[0] > CHUNK_VALUES or size + more[1] > CACHE_BYTES):
            yield chunk
            chunk, values, size = [], 0, 0
        if len(labels):
            chunk.append((batch, labels))
            values, size = values + more[0], size + more[1]
    if chunk:
        yield chunk
