"""The settings of a study."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from orchestrator.settings.checking import Section, shown, storable
from orchestrator.settings.limits import MOST_RUNS
from orchestrator.stages import Stage


def _by_dotted_key(table: Any, prefix: str = "") -> Any:
    """Read `study.grid`. A key without quotes, in TOML or after --set, arrives as nested tables."""
    if not isinstance(table, dict):
        return table
    axes: dict[str, list[Any]] = {}
    for name, values in table.items():
        key = prefix + str(name).strip("\"'")
        if isinstance(values, dict) and values:
            axes |= _by_dotted_key(values, f"{key}.")
        elif isinstance(values, list) and values:
            axes |= storable({key: values})
        else:
            raise ValueError(f"{key} should be a list of one or more values; got {shown(values)}")
    return axes


class Study(Section):
    """The runs of `multiswag study`. Other commands ignore this section."""

    STAGE = Stage.NONE

    seeds: Annotated[int, Field(ge=1, le=MOST_RUNS)] = 1
    """Run each cell with this many seeds: `seed`, and those that follow it."""
    folds: Annotated[int, Field(ge=2, le=MOST_RUNS)] | None = None
    """Test each cell on this many folds in turn. Absent: on the usual test rows."""
    grid: Annotated[dict[str, list[Any]], BeforeValidator(_by_dotted_key)] = {}
    """Any settings, each with a list: {"swag.rank" = [5, 20]}. Every combination is a cell."""
