"""A search's outcome: the table of trials, the best setting, and warnings about the ranges."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from members.errors import DivergedError, InputError, MultiswagError
from orchestrator.store.searches import TrialRecord
from orchestrator.tuning.space import Space
from orchestrator.tuning.trial_state import is_due, scores_of

AXES = ["lr", "rank", "branchout", "scale"]


def tabulate_trials(space: Space, records: Sequence[TrialRecord]) -> pd.DataFrame:
    """Return one row for each setting, best first. Ties go to the lower NLL, then cost."""
    rows = []
    for record in records:
        scores = scores_of(record)
        for one in space.slices:
            row = {"lr": record.lr, **one._asdict(), "cost": space.costs[one.branchout]}
            if metrics := scores.get(one):
                status = "scored" if space.affordable(one.branchout) else "too_costly"
                row |= {"objective": space.objective(metrics), **metrics}
            elif one in scores:
                status = "diverged"
            else:
                status = "unfinished" if is_due(space, record) else record.status
            rows.append(row | {"status": status})
    columns = [*AXES, "status", "cost", "objective", "nll", *(key for row in rows for key in row)]
    table = pd.DataFrame(rows, columns=list(dict.fromkeys(columns)))
    table.insert(5, "members", space.tune.members)
    return (
        table.assign(lost=table["status"] != "scored")
        .sort_values(
            ["lost", "objective", "nll", "cost"],
            ascending=[True, space.tune.metric != "accuracy", True, True],
        )
        .drop(columns="lost")
        .reset_index(drop=True)
    )


def winner(table: pd.DataFrame, records: Sequence[TrialRecord]) -> dict[str, Any]:
    statuses = set(table["status"])
    if "scored" in statuses:
        return {axis: table[axis].tolist()[0] for axis in AXES}
    if statuses == {"diverged"}:
        lowest = min(records, key=lambda record: record.lr)
        raise DivergedError(
            f"every trial diverged, down to lr {lowest.lr:g} ({lowest.reason}): search "
            "lower rates in tune.lr"
        )
    if "too_costly" in statuses:
        raise InputError("tune.max_cost: every setting within the bound diverged; raise it")
    if statuses == {"diverged", "stopped"}:
        raise DivergedError("every rate that ASHA kept diverged: set tune.early_stop = false")
    raise MultiswagError("no trial has finished: raise tune.minutes, or run the same command again")


def edge_warnings(space: Space, table: pd.DataFrame, best: dict[str, Any]) -> list[str]:
    """Warn of each axis whose best value is at an end of a range that could be wider."""
    tried = table[table["status"] != "unfinished"]
    warnings = []
    for axis in AXES:
        values = list(space.branches) if axis == "branchout" else sorted(set(tried[axis]))
        if len(values) > 1 and best[axis] not in space.limits[axis]:
            ends = ("earliest", "latest") if axis == "branchout" else ("lowest", "highest")
            where = "" if axis in ("lr", "scale") else ", with another --out"
            warnings += [
                f"The best {axis}, {best[axis]}, is the {end} tried: widen tune.{axis}{where}"
                for end, value in zip(ends, (values[0], values[-1]), strict=True)
                if value == best[axis]
            ]
    return warnings
