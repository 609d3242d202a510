"""The settings of a search."""

from typing import Annotated, Any, Generic, Literal, Self, TypeVar

import numpy as np
from pydantic import Discriminator, Field, Tag, model_validator

from orchestrator.settings.checking import Section, distinct, shown
from orchestrator.settings.sections import Count, NonNegative, Positive, Rank, Severities, Shifts
from orchestrator.stages import Changes, Stage

T = TypeVar("T")


class Range(Section, Generic[T]):
    min: T
    max: T
    points: Annotated[int, Field(ge=2, le=100)] = 4

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if isinstance(self.min, int | float) and self.min >= self.max:  # type: ignore[operator]
            raise ValueError(f"min must be below max; got {shown(self.min)} and {shown(self.max)}")
        return self

    def spaced(self: "Range[Any]") -> list[float]:
        """Return geometrically spaced points, or evenly spaced ones if the range starts at 0."""
        spacing = np.geomspace if self.min else np.linspace
        return [rounded(value) for value in spacing(self.min, self.max, self.points)]


def rounded(value: float) -> float:
    """Round to four digits, so that a learning rate reads well in a file's name."""
    return float(f"{value:.4g}")


def _form(value: Any) -> str:
    return "range" if isinstance(value, dict | Range) else "list"


class Rates(Range[Positive]):
    """A range of learning rates."""


class Ranks(Range[Rank]):
    pass


class Branchouts(Range[str]):
    pass


class Scales(Range[NonNegative]):
    pass


Listed = Annotated[list[T], Field(min_length=1), distinct, Tag("list")]
Ranged = Annotated[T, Tag("range")]
# Telling the forms apart first keeps an error to the form that the user meant.
Axis = Annotated[T, Discriminator(_form)]


class Tune(Section):
    """The search. If none of the four axes is given, all are searched; else only those given."""

    STAGE = Stage.SEARCH

    lr: Axis[Listed[Positive] | Ranged[Rates]] | None = None
    """Learning rates: a list, or a range such as {min = 0.01, max = 0.1, points = 4}."""
    rank: Annotated[Axis[Listed[Rank] | Ranged[Ranks]] | None, Changes(Stage.TRIALS)] = None
    """A list or a range."""
    branchout: Annotated[Axis[Listed[str] | Ranged[Branchouts]] | None, Changes(Stage.TRIALS)] = (
        None
    )
    """A list, or a range such as {min = "layer2", max = "fc"}."""
    scale: Axis[Listed[NonNegative] | Ranged[Scales]] | None = None
    """A list or a range."""
    search: Literal["grid", "random", "optuna"] = "grid"
    """How to pick learning rates: grid, random or optuna. Each is scored at all other settings."""
    trials: Count | None = None
    """The most learning rates to try. Absent: the whole grid; or 8, unless minutes is given."""
    minutes: Positive | None = None
    """Stop trials after this long, each time the command runs. Absent: no limit."""
    early_stop: bool = True
    """Let ASHA stop trials that are far behind."""
    members: Annotated[Count, Changes(Stage.TRIALS)] = 1
    """Score each setting as a mixture of this many members."""
    metric: Literal["nll", "accuracy", "ece", "brier", "rmse"] = "nll"
    """The objective, on validation data: nll; accuracy, ece or brier; or rmse for regression."""
    shifts: Annotated[Shifts, Changes(Stage.TRIALS)] = []
    """Average the objective over clean validation data and these shifts of it."""
    severities: Annotated[Severities, Changes(Stage.TRIALS)] = [3]
    """The severities of those shifts."""
    max_cost: Annotated[float, Field(ge=1)] | None = None
    """The most that a member's prediction may cost, in forward passes. Absent: no limit."""
