"""The running mean and variance of weight snapshots, and the most recent snapshots."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Literal

import torch
from torch import Tensor

from members.errors import InputError
from members.files import Groups, Tensors

Centre = Literal["final", "running"]

# An update works on about this many values at a time, so it needs next to no memory of its own.
BLOCK = 2**18


class RunningMoments:
    """Tracks every tensor's mean and, for those in `branch`, a variance and `rank` snapshots.

    It uses Welford's update, in float32 or better:

        δ = θ − mean;  mean += δ / n;  squares += δ · (θ − mean)

    A complex weight's variance is the mean of |θ − mean|². Snapshots are kept in a ring buffer, on
    the weights' device unless `on_host`.
    """

    def __init__(
        self, branch: Collection[str], rank: int, centre: Centre, on_host: bool = False
    ) -> None:
        self.branch = branch
        self.rank = rank
        self.centre = centre
        self.on_host = on_host
        self.count = 0
        self.mean: Tensors = {}
        self.squares: Tensors = {}
        self._rings: Tensors = {}
        # The ring is filled backwards, so older snapshots follow the newest.
        self._newest = 0

    @torch.no_grad()
    def update(self, weights: Mapping[str, Tensor]) -> None:
        self.count += 1
        self._newest = (self._newest - 1) % (self.rank or 1)
        blocks: list[list[Tensor]] = []
        size = 0
        # The branch goes first, so that its moments are kept in its order, that of execution.
        for name in dict.fromkeys([*self.branch, *weights]):
            if self.count == 1:
                self._start(name, weights[name])
            tensors = [weights[name], self.mean[name]]
            if name in self.branch:
                tensors += [self.squares[name], *self._rings[name][self._newest :][:1]]
            for block in _blocks(tensors):
                if blocks and (size >= BLOCK or len(block) != len(blocks[0])):
                    self._add(blocks)
                    blocks, size = [], 0
                blocks.append(block)
                size += block[0].numel()
        self._add(blocks)

    @torch.no_grad()
    def widen(self, constants: Mapping[str, Tensor], branch: Collection[str]) -> None:
        """Begin to track more tensors, as if every snapshot so far had held these values."""
        self.branch = branch
        for name, value in constants.items():
            self._start(name, value)
            if name in branch:
                self._rings[name].copy_(self.mean[name] * (self.centre == "final"))
        self.mean = {name: self.mean[name] for name in [*branch, *self.mean]}
        self.squares = {name: self.squares[name] for name in branch}
        self._rings = {name: self._rings[name] for name in branch}

    def state(self, snapshots: bool = True) -> Groups:
        """Return the tensors without copying. The next update changes them."""
        return {
            "count": {"count": torch.tensor(self.count)},
            "mean": self.mean,
            "squares": self.squares,
            "recent": self._columns() if snapshots else {},
        }

    def snapshots(self) -> dict[int, Tensors]:
        """Return views of the kept snapshots by their number from 1, oldest first.

        Update `number + rank` overwrites a snapshot.
        """
        return {
            self.count - age: {
                name: ring[(self._newest + age) % self.rank] for name, ring in self._rings.items()
            }
            for age in reversed(range(min(self.count, self.rank)))
        }

    def restore(self, state: Groups, weights: Mapping[str, Tensor], snapshots: bool = True) -> None:
        """Resume from a `state()`, by copying each tensor to the device of its weight."""
        self.count = int(state["count"]["count"])
        self._newest = max(self.rank - self.count, 0)
        for name in dict.fromkeys([*self.branch, *state["mean"]]):
            self._start(name, state["mean"][name].to(weights[name].device))
            if name in self.branch:
                check_variance(name, state["squares"][name])
                self.squares[name].copy_(state["squares"][name])
                if snapshots:
                    self._rings[name][self._newest :] = state["recent"][name]

    def finished(self, in_place: bool) -> tuple[Tensors, Tensors, Tensors]:
        """Return CPU copies of the mean, the variance (with divisor n) and the deviations.

        Deviations are shaped `(k, *weight shape)`, newest first, so a lower rank is a prefix.
        With `in_place`, nothing is copied, and no update may follow.
        """
        mean, variance, deviations = (
            tensors if in_place else {n: t.to("cpu", copy=True) for n, t in tensors.items()}
            for tensors in (self.mean, self.squares, self._columns())
        )
        for name in variance:
            variance[name] /= self.count
            if self.centre == "final":
                deviations[name] -= mean[name].to(deviations[name].device)
        return mean, variance, deviations

    def _start(self, name: str, weight: Tensor) -> None:
        precision = precision_of(weight.dtype)
        mean = weight.detach().to(precision, copy=True, memory_format=torch.contiguous_format)
        self.mean[name] = mean
        if name in self.branch:
            self.squares[name] = torch.zeros_like(mean, dtype=precision.to_real())
            device = "cpu" if self.on_host else mean.device
            self._rings[name] = mean.new_empty((self.rank, *mean.shape), device=device)

    def _add(self, blocks: list[list[Tensor]]) -> None:
        """Apply the update to all blocks at once, so that each operation is one kernel on a GPU.

        A block is a weight and its mean. In the branch, its squares and its newest snapshot follow.
        """
        weights, means, *branch = zip(*blocks, strict=True)
        values = [
            weight.to(mean.dtype, memory_format=torch.contiguous_format)
            for weight, mean in zip(weights, means, strict=True)
        ]
        deltas = torch._foreach_sub(values, means)
        torch._foreach_add_(means, torch._foreach_div(deltas, self.count))
        if branch:
            squares, *snapshots = branch
            deviations = torch._foreach_sub(values, means)
            torch._foreach_mul_(deltas, [one.conj() for one in deviations])
            torch._foreach_add_(squares, [one.real for one in deltas])
            if snapshots:
                torch._foreach_copy_(snapshots[0], values if self.centre == "final" else deviations)

    def _columns(self) -> Tensors:
        if self.count > self.rank and self._newest:
            with torch.inference_mode():  # They may have been collected in it.
                for ring in self._rings.values():
                    _rotate(ring, self._newest)
            self._newest = 0
        return {name: ring[self._newest :] for name, ring in self._rings.items()}


def precision_of(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which weights of that type are averaged."""
    whole = dtype in (torch.int32, torch.int64)  # float32 would round these.
    return torch.float64 if whole else torch.promote_types(dtype, torch.float32)


def check_variance(name: str, variance: Tensor) -> None:
    if variance.is_complex():
        raise InputError(
            f"an earlier multiswag stored a wrong variance for the complex weight '{name}': "
            "collect the snapshots again"
        )


def _blocks(tensors: list[Tensor]) -> Iterable[list[Tensor]]:
    if (size := tensors[0].numel()) <= BLOCK:
        return [tensors]
    rows = max(len(tensors[0]) * BLOCK // size, 1)
    return map(list, zip(*(tensor.split(rows) for tensor in tensors), strict=True))


def _rotate(ring: Tensor, first: int) -> None:
    """Bring that row to the front, in place."""
    flat = ring.view(len(ring), math.prod(ring.shape[1:]))
    for block in flat.split(max(BLOCK // len(ring), 1), dim=1):
        block.copy_(block.roll(-first, 0))
