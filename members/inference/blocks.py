"""Average, temper and summarise the class probabilities of a few rows.

It follows `Prediction`, but in the network's precision, on its device, and with no variance.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from members.likelihoods.classification import MAX_SCORE
from members.likelihoods.summaries import CURVE_POINTS, LabelSummary, Summary

# The exponential of a lower logarithm would lose its precision in float32, and be slow.
LEAST_LOG = -70.0
# At every temperature, a class that is this far below the top one has no probability.
WIDEST_GAP = 1e4


class Block:
    """Log probabilities, shaped (rows, classes). `aleatoric` is None for a single draw."""

    def __init__(self, logs: Tensor, aleatoric: Tensor | None = None, draws: int = 1) -> None:
        self.logs, self._aleatoric, self.draws = logs, aleatoric, draws

    @classmethod
    def of_logits(cls, logits: Tensor) -> "Block":
        return cls(logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32)))

    @cached_property
    def values(self) -> Tensor:
        return self.logs.exp()

    @cached_property
    def least(self) -> float:
        """The lowest log probability. It is NaN if any is."""
        return float(self.logs.amin())

    @cached_property
    def total(self) -> Tensor:
        finite = self.logs if self.least > -math.inf else self.logs.clamp_min(-MAX_SCORE)
        return -torch.linalg.vecdot(self.values, finite)

    @property
    def aleatoric(self) -> Tensor:
        return self.total if self._aleatoric is None else self._aleatoric

    @cached_property
    def top(self) -> Tensor:
        if self.logs.is_cpu:  # NumPy is ten times as quick.
            return torch.from_numpy(self.logs.numpy().argmax(axis=-1))
        return self.logs.argmax(dim=-1)

    def tempered(self, temperature: float) -> "Block":
        new = Block.of_logits(self.logs / temperature)
        if self.draws > 1:
            new._aleatoric = new.total * (self.aleatoric / self.total).nan_to_num(1).clamp(0, 1)
            new.draws = self.draws
        return new

    def log_prob(self, classes: Tensor) -> Tensor:
        return self.logs.gather(-1, classes[:, None])[:, 0]

    def label_summary(self, labels: Tensor, with_curve: bool = False) -> LabelSummary:
        return LabelSummary(
            labels=labels.int(),
            top=self.top.int(),
            log_label=self.log_prob(labels),
            log_top=self.log_prob(self.top),
            total=self.total,
            aleatoric=self.aleatoric,
            draws=self.draws,
            curve=self._curve() if with_curve else None,
        )

    def summary(self, labels: Tensor, floors: Tensor | None = None) -> Summary:
        """`floors` has the least log probability at which each class joins a conformal set."""
        brief, covered, sizes = self.label_summary(labels), None, None
        if floors is not None:  # The top class is always in the set.
            within = floors.minimum(brief.log_top[:, None]).expand_as(self.logs).contiguous()
            within.le_(self.logs)  # Floats are summed far faster than booleans.
            covered, sizes = within.gather(-1, labels[:, None])[:, 0].bool(), within.sum(-1).int()
        squares = torch.linalg.vecdot(self.values, self.values)
        return Summary(
            **vars(brief),
            brier=(squares - 2 * brief.log_label.exp() + 1).clamp_min(0),
            covered=covered,
            set_size=sizes,
        )

    def _curve(self) -> Tensor:
        gaps = (self.logs - self.log_prob(self.top)[:, None]).clamp_min_(-WIDEST_GAP)
        second = gaps.scatter_(-1, self.top[:, None], -math.inf).amax(-1, keepdim=True)
        gaps, terms, powers = gaps.sub_(second), torch.empty_like(gaps), (-CURVE_POINTS).exp()
        sums = [
            torch.mul(gaps, power / math.log(2), out=terms).clamp_min_(LEAST_LOG).exp2_().sum(-1)
            for power in powers.tolist()
        ]
        return torch.stack(sums, dim=-1).log_() + second * powers.to(second)


class BlockAverage:
    """A running average of blocks, whose weights must sum to one.

    It sums probabilities, which is ten times as quick as summing by their logarithms. It changes to
    those if a probability is too small, since a high temperature would make that matter again.
    """

    def __init__(self) -> None:
        self._sum: Tensor | None = None
        self._aleatoric: Tensor | float = 0.0
        self._draws, self._has_logs = 0, False

    def add(self, block: Block, weight: float) -> None:
        self._aleatoric = weight * block.aleatoric + self._aleatoric
        self._draws += block.draws
        if not self._has_logs and (weight == 1 or block.least < LEAST_LOG):
            self._has_logs, self._sum = True, None if self._sum is None else self._sum.log_()
        if self._has_logs:
            logs = block.logs if weight == 1 else block.logs + math.log(weight)
            self._sum = logs if self._sum is None else self._sum.logaddexp(logs)
        elif self._sum is None:
            self._sum = block.values * weight
        else:
            self._sum.add_(block.values, alpha=weight)

    def result(self) -> Block:
        """Return the average. Nothing can be added after that."""
        assert self._sum is not None and isinstance(self._aleatoric, Tensor)
        return Block(
            self._sum if self._has_logs else self._sum.log_(), self._aleatoric, self._draws
        )


def mean_of_blocks(blocks: Sequence[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    average = BlockAverage()
    for block in blocks:
        average.add(block, 1 / len(blocks))
    return average.result()
