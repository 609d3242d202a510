"""Running moments of a trajectory of weights."""

from collections import deque
from collections.abc import Collection, Mapping
from typing import Literal

import torch
from torch import Tensor

from members.files import Groups, Tensors
from members.models import cpu_copy

Centre = Literal["final", "running"]


class Moments:
    """The mean of every tensor; for those in `branch`, a variance and the last `rank` snapshots.

    Welford's update, in float32 or better:

        δ = θ − mean;  mean += δ / n;  squares += δ · (θ − mean)
    """

    def __init__(self, branch: Collection[str], rank: int, centre: Centre) -> None:
        self.branch = branch
        self.centre = centre
        self.count = 0
        self.mean: Tensors = {}
        self.squares: Tensors = {}
        self.recent: dict[str, deque[Tensor]] = {name: deque(maxlen=rank) for name in branch}

    @torch.no_grad()
    def update(self, weights: Mapping[str, Tensor]) -> None:
        self.count += 1
        # The branch goes first, so that its moments are kept in its order, that of execution.
        for name in dict.fromkeys([*self.branch, *weights]):
            weight = weights[name]
            precision = torch.promote_types(weight.dtype, torch.float32)
            value = weight.detach().to(precision, copy=True, memory_format=torch.contiguous_format)
            if self.count == 1:
                self.mean[name] = value.clone()
            mean = self.mean[name]
            delta = value - mean
            mean += delta / self.count
            if name in self.branch:
                if self.count == 1:
                    self.squares[name] = torch.zeros_like(value)
                deviation = value - mean
                self.squares[name] += delta * deviation
                self.recent[name].appendleft(value if self.centre == "final" else deviation)

    def variance(self) -> Tensors:
        """On the CPU, with divisor n."""
        return {name: squares.cpu() / self.count for name, squares in self.squares.items()}

    def deviations(self) -> Tensors:
        """On the CPU, shaped `(k, *weight shape)`, newest first: a lower rank is a prefix."""
        columns = self._columns()
        if self.centre == "final":
            for name, snapshots in columns.items():
                snapshots -= self.mean[name].cpu()
        return columns

    def state(self) -> Groups:
        """A copy, on the CPU."""
        return {
            "count": {"count": torch.tensor(self.count)},
            "mean": cpu_copy(self.mean),
            "squares": cpu_copy(self.squares),
            "recent": self._columns(),
        }

    def restore(self, state: Groups, weights: Mapping[str, Tensor]) -> None:
        """Take `state` back, each tensor to the device of its weight."""

        def placed(name: str, tensor: Tensor) -> Tensor:
            return tensor.to(weights[name].device, copy=True)

        self.count = int(state["count"]["count"])
        self.mean = {name: placed(name, value) for name, value in state["mean"].items()}
        self.squares = {name: placed(name, value) for name, value in state["squares"].items()}
        for name, columns in state["recent"].items():
            self.recent[name].extend(placed(name, column) for column in columns)

    def _columns(self) -> Tensors:
        columns = {}
        for name, squares in self.squares.items():
            recent = self.recent[name]
            columns[name] = torch.empty((len(recent), *squares.shape), dtype=squares.dtype)
            for index, column in enumerate(recent):
                columns[name][index] = column
        return columns
