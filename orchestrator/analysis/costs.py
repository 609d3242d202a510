"""The cost of each method, in epochs and forward passes."""

from functools import cached_property

from torch import nn

from members.nn.branching import describe_points
from members.nn.models import Inputs
from orchestrator.data import Dataset
from orchestrator.methods import PRETRAIN, method_named
from orchestrator.planning.plan import Plan
from orchestrator.planning.probing import split_warnings


class Costs:
    def __init__(self, plan: Plan, data: Dataset) -> None:
        self._plan, self._data = plan, data
        self._shares: dict[tuple[str, ...], float] = {}

    def of(self, name: str, members: int) -> dict[str, float | None]:
        """Return the cost of an ensemble, under the names that `results.csv` gives it."""
        epochs, passes = self.epochs(name), self.passes(name)
        return {"training_epochs": epochs and members * epochs, "forward_passes": members * passes}

    def epochs(self, name: str) -> int | None:
        """Count one member's epochs. They are not known for the user's own training."""
        if self._plan.experiment.own_training:
            return None
        recipes = self._plan.recipes
        return recipes[PRETRAIN].epochs + recipes[method_named(name).phase.name].epochs

    def passes(self, name: str) -> float:
        """Count the passes for one input. The trunk runs once, and the branch for each draw."""
        draws = self._plan.draws(name)
        branch = draws > 1 and method_named(name).branch(self._plan, *self._probe)
        return 1 + (draws - 1) * (self._share(*branch) if branch else 1.0)

    def _share(self, point: str, sampled: list[str]) -> float:
        """The share of a pass that a draw repeats: all of it, if the network cannot be split."""
        if (key := tuple(sampled)) not in self._shares:
            whole = split_warnings(*self._probe, sampled)
            self._shares[key] = 1.0 if whole else self._points[point]
        return self._shares[key]

    @cached_property
    def _probe(self) -> tuple[nn.Module, Inputs]:
        return self._plan.new_network(), self._data.batches("train", 2).batch(slice(2))[0]

    @cached_property
    def _points(self) -> dict[str, float]:
        return {point.name: point.operation_share for point in describe_points(*self._probe)}
