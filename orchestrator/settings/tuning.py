"""The settings of a search."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

import numpy as np
from pydantic import BeforeValidator, Discriminator, Field, Tag, ValidationError, model_validator

from members.usercode import split_reference
from orchestrator.settings.checking import Section, distinct, shown, storable
from orchestrator.settings.sections import (
    MemberCount,
    NonNegative,
    Positive,
    Rank,
    Rate,
    Severities,
    Shifts,
)
from orchestrator.stages import Changes, Stage

T = TypeVar("T")

# The settings that have a key of their own in `[tune]`, and a column of that name in `trials.csv`.
SHORT_NAMES = {f"swag.{name}": name for name in ("lr", "rank", "branchout", "scale")}
PARAMS = "train.params."
# Each entry of these settings is searched by a key of its own, such as "model.params.width".
TABLES = ("data.params", "model.params", "train.params")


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
        """Return geometrically spaced points, or evenly spaced ones unless min is above 0."""
        spacing = np.geomspace if self.min > 0 else np.linspace
        return [rounded(value) for value in spacing(self.min, self.max, self.points)]


def rounded(value: float) -> float:
    """Round to four digits, so that a learning rate reads well in a file's name."""
    return float(f"{value:.4g}")


def described(settings: Mapping[Any, Any], space: Mapping[str, Any] | None = None) -> str:
    """Put settings on one line, as in "lr 0.05, rank 4". `space` is `tune.space`."""
    axes = space or {}
    return ", ".join(f"{key} {written(value, axes.get(key))}" for key, value in settings.items())


def written(value: Any, axis: Any = None) -> str:
    return f"{value:g}" if isinstance(value, float) else str(unmoved(value, axis))


def unmoved(value: Any, axis: Any) -> Any:
    """Shorten the path of a user's code, which may move, to what is unique on its axis."""
    if not (isinstance(value, str) and split_reference(value)):
        return value
    parts, depth = PurePath(value).parts, 1
    others = {PurePath(str(one)).parts for one in axis} - {parts} if isinstance(axis, list) else ()
    while any(other[-depth:] == parts[-depth:] for other in others):
        depth += 1
    return "/".join(parts[-depth:])


def _form(value: Any) -> str:
    return "range" if isinstance(value, dict | Range) else "list"


class Rates(Range[Rate]):
    """A range of learning rates."""


class Ranks(Range[Rank]):
    pass


class Branchouts(Range[str]):
    pass


class Scales(Range[NonNegative]):
    pass


class Span(Range[Any]):
    """A range in `tune.space`. Its ends are checked later, as values of its setting."""

    def spaced(self) -> list[float]:
        """Return the points, with the ends unrounded: a momentum of 0.99999 must not become 1."""
        inner = [value for value in super().spaced()[1:-1] if self.min < value < self.max]
        return [self.min, *dict.fromkeys(inner), self.max]


def _by_dotted_key(table: Any, prefix: str = "") -> Any:
    """Read `tune.space`. A key without quotes, in TOML or after --set, arrives as nested tables."""
    if not isinstance(table, dict):
        return table
    axes: dict[str, Any] = {}
    for name, axis in table.items():
        key = prefix + str(name).strip("\"'")
        axis = axis.model_dump() if isinstance(axis, Range) else axis
        if isinstance(axis, dict) and axis and all(map(_holds_axes, axis.values())):
            axes |= _by_dotted_key(axis, f"{key}.")
        else:
            axes[key] = _axis(key, storable({key: axis})[key])
    return axes


def _holds_axes(value: Any) -> bool:
    return isinstance(value, list | dict | Range)


def _axis(key: str, given: Any) -> list[Any] | Span:
    if isinstance(given, list) and given:
        return given
    if isinstance(given, dict):
        kinds = (str,) if key == "swag.branchout" else (int, float)
        if all(type(given.get(end)) in kinds for end in ("min", "max")):
            with suppress(ValidationError):
                return Span(**given)
    raise ValueError(
        f"{key} should be a list of values, or a range such as {{min = 0.01, max = 0.1, points = "
        f"4}} with min below max and 2 to 100 points; got {shown(given)}"
    )


Listed = Annotated[list[T], Field(min_length=1), distinct, Tag("list")]
Ranged = Annotated[T, Tag("range")]
# Telling the forms apart first keeps an error to the form that the user meant.
ListOrRange = Annotated[T, Discriminator(_form)]


class Tune(Section):
    """The search. If nothing to search is given, lr, rank, branchout and scale all are."""

    STAGE = Stage.SEARCH

    lr: ListOrRange[Listed[Rate] | Ranged[Rates]] | None = None
    """Learning rates: a list, or a range such as {min = 0.01, max = 0.1, points = 4}."""
    rank: Annotated[ListOrRange[Listed[Rank] | Ranged[Ranks]] | None, Changes(Stage.TRIALS)] = None
    """Values of swag.rank: a list or a range."""
    branchout: Annotated[
        ListOrRange[Listed[str] | Ranged[Branchouts]] | None, Changes(Stage.TRIALS)
    ] = None
    """Values of swag.branchout: a list, or a range such as {min = "layer2", max = "fc"}."""
    scale: ListOrRange[Listed[NonNegative] | Ranged[Scales]] | None = None
    """Values of swag.scale: a list or a range."""
    space: Annotated[dict[str, list[Any] | Span], BeforeValidator(_by_dotted_key)] = {}
    """Any settings, each as a list or a range: {"train.weight_decay" = [0.0003, 0.003]}."""
    search: Literal["grid", "random", "optuna"] = "grid"
    """grid, random or optuna, for settings that need training. Other values are all scored."""
    trials: Annotated[int, Field(ge=1, le=10**6)] | None = None
    """The most trainings to try. Absent: the whole grid; or 8, unless minutes is given."""
    minutes: Positive | None = None
    """Stop trials after this long, each time the command runs. Absent: no limit."""
    early_stop: bool = True
    """Let ASHA stop trials that are far behind."""
    members: Annotated[MemberCount, Changes(Stage.TRIALS)] = 1
    """Score each setting as a mixture of this many members."""
    metric: Literal["nll", "accuracy", "ece", "brier", "rmse"] = "nll"
    """The objective, on validation data: nll; accuracy, ece or brier; or rmse for regression."""
    shifts: Annotated[Shifts, Changes(Stage.TRIALS)] = []
    """Average the objective over clean validation data and these shifts of it."""
    severities: Annotated[Severities, Changes(Stage.TRIALS)] = [3]
    """The severities of those shifts."""
    max_cost: Annotated[float, Field(ge=1)] | None = None
    """The most that a member's prediction may cost, in forward passes. Absent: no limit."""
