"""What one member of each method costs, in units that are the same on any hardware."""

from functools import cached_property

from torch import nn

from members.branching import describe_points
from members.dropout import thinned_names
from members.models import Inputs
from orchestrator.data import Dataset
from orchestrator.methods import PRETRAIN, parts_of
from orchestrator.plan import Plan
from orchestrator.probing import branch_of, probe, split_warnings


class Costs:
    def __init__(self, plan: Plan, data: Dataset) -> None:
        self._plan, self._data = plan, data
        self._shares: dict[tuple[str, ...], float] = {}

    def epochs(self, name: str) -> int:
        recipes = self._plan.recipes
        return recipes[PRETRAIN].epochs + recipes[parts_of(name)[0].tail].epochs

    def passes(self, name: str) -> float:
        """Forward passes for one input: the trunk runs once, and the branch once a draw."""
        plan, (method, branchout) = self._plan, parts_of(name)
        share = 1.0
        if method.reading == "dropout":
            first = next(iter(plan.dropout.rates))
            share = self._share(first, thinned_names(self._probe[0], plan.dropout.rates))
        elif method.sampled and (point := branchout or plan.experiment.swag.branchout):
            share = self._share(point, branch_of(*self._probe, point))
        return 1 + (plan.draws(name) - 1) * share

    def _share(self, point: str, sampled: list[str]) -> float:
        if (key := tuple(sampled)) not in self._shares:
            whole = split_warnings(*self._probe, sampled)
            self._shares[key] = 1.0 if whole else self._points[point]
        return self._shares[key]

    @cached_property
    def _probe(self) -> tuple[nn.Module, Inputs]:
        return probe(self._plan.network, self._data, self._plan.experiment.seed)

    @cached_property
    def _points(self) -> dict[str, float]:
        return {point.name: point.operation_share for point in describe_points(*self._probe)}
