"""Learning rates as functions of the share of a phase that is done, from 0 up to 1."""

from collections.abc import Callable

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
