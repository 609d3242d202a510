"""Learning rates as functions of the share of a phase that is done, from 0 up to 1."""

import math
from collections.abc import Callable
from dataclasses import dataclass

Schedule = Callable[[float], float]


def constant(done: float, *, lr: float) -> float:
    return lr


def hold_then_fall(done: float, *, lr: float, final_lr: float) -> float:
    """`lr` for the first half, a straight line to `final_lr` at 90%, then level."""
    fallen = min(max((done - 0.5) / 0.4, 0.0), 1.0)
    return (1 - fallen) * lr + fallen * final_lr


def anneal(done: float, *, lr: float) -> float:
    """A straight line from `lr` to zero."""
    return lr * (1 - done)


def power_decay(done: float, *, lr: float, offset: float) -> float:
    """SGLD's a (b + t)^−0.55, starting at `lr`. `offset` is b as a share of the phase."""
    return lr * (1 + done / offset) ** -0.55


@dataclass(frozen=True)
class Cycles:
    """`steps` cut into `count` cycles, as equal as can be. The last `sampling` of each samples."""

    steps: int
    count: int
    sampling: float = 1.0

    def of(self, step: int) -> range:
        """The steps of the cycle that `step` lies in."""
        index = self.index(step)
        return range(self._start(index), self._start(index + 1))

    def index(self, step: int) -> int:
        return step * self.count // self.steps

    def linear(self, done: float, *, lr: float, final_lr: float) -> float:
        """A straight line from `lr` at a cycle's first step to `final_lr` at its last."""
        cycle = self.of(step := round(done * self.steps))
        return final_lr + (lr - final_lr) * (cycle[-1] - step) / max(len(cycle) - 1, 1)

    def cosine(self, done: float, *, lr: float) -> float:
        cycle = self.of(step := round(done * self.steps))
        return lr / 2 * (math.cos(math.pi * (step - cycle.start) / len(cycle)) + 1)

    def is_sampling(self, step: int) -> bool:
        return step in self._stage(self.of(step))

    def sample_steps(self, each: int) -> tuple[int, ...]:
        """Up to `each` steps a cycle, spread evenly over its sampling stage and ending with it."""
        stages = (self._stage(self.of(self._start(index))) for index in range(self.count))
        return tuple(step for stage in stages for step in spread(stage, each))

    def _start(self, index: int) -> int:
        return -(-index * self.steps // self.count)

    def _stage(self, cycle: range) -> range:
        return cycle[-max(round(self.sampling * len(cycle)), 1) :]


def spread(steps: range, count: int) -> list[int]:
    """The last step of each of `count` equal parts, or all steps if they are fewer."""
    count = min(count, len(steps))
    return [steps[(part + 1) * len(steps) // count - 1] for part in range(count)]
