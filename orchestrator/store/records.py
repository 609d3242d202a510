"""Read a folder's JSON files with validation, so that a damaged or edited one is reported."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from members.errors import DamagedError
from members.likelihoods import TaskKind
from orchestrator.data.rules import Rules
from orchestrator.locations import Location, read

T = TypeVar("T")

_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def parsed(
    shape: type[T], content: bytes, upgrade: Callable[[Any], Any] = lambda found: found
) -> T:
    """Parse JSON as a dataclass or model. A `ValueError` names the first entry that is wrong."""
    try:
        found: T = _adapter(shape).validate_python(upgrade(json.loads(content)))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise ValueError(f"{where}: {first['msg']}" if where else first["msg"]) from None
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"an entry is missing or of the wrong type: {error}") from None
    return found


def read_json(
    shape: type[T],
    path: Location,
    remedy: str = "it can be deleted",
    upgrade: Callable[[Any], Any] = lambda found: found,
) -> T:
    try:
        return parsed(shape, read(path), upgrade)
    except ValueError as error:
        raise DamagedError(f"{path} is damaged; {remedy} ({error})") from error


class _Settings(BaseModel):
    data: dict[str, Any]
    train: dict[str, Any]
    swag: dict[str, Any]
    evaluate: dict[str, Any]


class _Data(BaseModel):
    kind: str
    task: TaskKind
    classes: list[Any]
    rows: dict[str, int]
    digests: dict[str, str]


@dataclass(frozen=True)
class Failure:
    """Why a member was dropped, and in which phase of training or evaluation."""

    phase: str
    diverged: bool
    reason: str


@dataclass(frozen=True)
class CalibrationSteps:
    """The steps by which a run and its export calibrate. A folder keeps those that it began with.

    With `cross_fits`, thresholds allow for the choices that validation rows made. With `refits`, a
    table's run trains folds and backtests. With `tempers_export`, an export may add a temperature.
    With `same_draws`, the stored predictions come from the draws that an export makes.
    """

    cross_fits: bool = True
    refits: bool = True
    tempers_export: bool = True
    same_draws: bool = True


class _Outcome(BaseModel):
    best: dict[str, Any]
    winners: dict[str, dict[str, Any]]
    branchouts: list[str]
    warnings: list[str]


class RunRecord(BaseModel):
    """What readers rely on in `run.json`. Other entries are ignored."""

    kind: Literal["run", "search"]
    experiment: _Settings
    evaluated: _Settings | None
    data: _Data
    versions: list[dict[str, str]]
    base: int | None = None
    published: int | None = None
    by_data: list[str]
    defaults: list[str]
    rules: Rules = Rules()
    calibration: CalibrationSteps = CalibrationSteps()
    to_choose: list[str] = []
    chosen: dict[str, float | None] = {}
    piloted: dict[str, float] = {}
    starts: dict[int, str]
    left_out: dict[int, str] = {}
    failures: dict[int, Failure] = {}
    outcome: _Outcome | None = None
