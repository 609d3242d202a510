"""A search's outcome: each method's table and winner, that winner's optimism, and warnings."""

import ast
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd

from members.errors import DivergedError, InputError, MultiswagError
from members.evaluation.calibration.cross_fitting import RowScores
from members.usercode import Code
from orchestrator.methods import METHODS, SWAG
from orchestrator.search.candidates import Candidate, key_of
from orchestrator.search.selection import select
from orchestrator.search.space import Space
from orchestrator.search.spec import Metrics, TrialSpec
from orchestrator.settings import Experiment
from orchestrator.settings.tuning import PARAMS, SHORT_NAMES
from orchestrator.store.choices import SearchGap, searchable_values
from orchestrator.store.searches import SearchFolder, TrialRecord


@dataclass(frozen=True)
class Row:
    """One method at one set of settings. `metrics` is as in `TrialSpec.scores`.

    `without_fold` has the metrics on all validation rows but those of each fold.
    """

    spec: TrialSpec
    record: TrialRecord
    slice: Candidate
    metrics: Metrics | None
    status: str
    without_fold: list[Metrics]

    @property
    def settings(self) -> dict[str, Any]:
        """The values that tell this row from the method's others, by dotted key."""
        values = ({"swag.lr": self.spec.lr} if self.spec.lr else {}) | self.spec.settings
        values |= self.slice
        if values.get("swag.scale", 0) is None:
            values["swag.scale"] = self.record.scale
        return {key: values[key] for key in (*SHORT_NAMES, *values) if key in values}

    @property
    def objective(self) -> float | None:
        return self.spec.objective(self.metrics) if self.metrics else None

    def place(self) -> tuple[Any, ...]:
        """Sort the best first. Ties go to the lower NLL, then the lower cost."""
        cost = self.spec.variant.cost(self.slice) or 0
        if not self.metrics:
            return True, True, 0, 0, cost
        objective = self.spec.to_minimise(self.metrics)
        return self.status != "scored", False, objective, self.metrics["nll"], cost

    def places(self) -> list[tuple[Any, ...]]:
        """Return its `place` on all rows, and then on all but each fold."""
        return [replace(self, metrics=one).place() for one in (self.metrics, *self.without_fold)]


def ranked_rows(
    space: Space, folder: SearchFolder, candidates: list[Candidate]
) -> dict[str, list[Row]]:
    """Return each method's rows, best first. MultiSWAG is the first method, if it was scored."""
    rows: dict[str, list[Row]] = defaultdict(list)
    trials = {spec.name: spec for one in candidates for spec in space.trials(one)}
    records = {name: spec.record_in(folder) for name, spec in trials.items()}
    for name, spec in trials.items():
        record = records[name]
        unscored = "unfinished" if spec.is_due(record) else record.status
        for method in spec.methods:
            without_fold = spec.without_fold(record, method)
            for one, metrics in spec.scores(record, method):
                status = "scored" if spec.affordable(one) else "too_costly"
                if not metrics:
                    status = unscored if metrics is None else "diverged"
                by_fold = without_fold.get(key_of(one), [])
                rows[method].append(Row(spec, record, one, metrics, status, by_fold))
    # A function that diverged did not show which posteriors it returns; its other trials did.
    lacking = {name for record in records.values() for name in record.lacking}
    kept = [n for n in rows if n not in lacking or any(row.metrics for row in rows[n])]
    order = sorted(kept, key=lambda name: (name != "multiswag", list(METHODS).index(name)))
    return {method: sorted(rows[method], key=Row.place) for method in order}


def tabulate(space: Space, rows: list[Row]) -> pd.DataFrame:
    """Make a method's table. The column of a setting that the method does not read is empty."""
    searched = [] if space.multiswag_only else space.searched
    lines = []
    for row in rows:
        settings = {key: _cell(value) for key, value in row.settings.items()}
        line = {short: settings.get(key) for key, short in SHORT_NAMES.items()}
        line |= {"status": row.status, "members": space.tune.members}
        line |= {"cost": row.spec.variant.cost(row.slice), "objective": row.objective, "nll": None}
        lines.append(line | (row.metrics or {}) | {key: settings.get(key) for key in searched})
    scores = dict.fromkeys(key for line in lines for key in line if key not in searched)
    return pd.DataFrame(lines, columns=[*scores, *searched])


def _cell(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | dict) else value


def why_no_winner(rows: list[Row]) -> MultiswagError | None:
    statuses = {row.status for row in rows}
    if "scored" in statuses:
        return None
    if statuses == {"diverged"}:
        if all(row.spec.settings.keys() == {"swag.lr"} for row in rows):
            lowest = min(rows, key=lambda row: row.spec.settings["swag.lr"])
            return DivergedError(
                f"every trial diverged, down to {lowest.spec.label} ({lowest.record.reason}): "
                "search lower rates in tune.lr"
            )
        return DivergedError(
            f"every trial diverged ({rows[0].spec.label}: {rows[0].record.reason}): search lower "
            "learning rates"
        )
    if "too_costly" in statuses:
        return InputError("tune.max_cost: every setting within the bound diverged; raise it")
    if statuses == {"diverged", "stopped"}:
        return DivergedError("every rate that ASHA kept diverged: set tune.early_stop = false")
    return MultiswagError(
        "no trial has finished: raise tune.minutes, or run the same command again"
    )


def winning_experiment(space: Space, row: Row, methods: list[str]) -> Experiment:
    """Return the experiment that gave that row, with its defaults pinned."""
    variant, experiment = row.spec.variant, space.resolved(row.spec.settings)
    # A method that does not read them still needs a rank and a branchout that the search stored.
    values = (variant.widest if row.spec.phase == SWAG else {}) | row.settings
    if branchout := experiment.evaluate.branchouts and values.get("swag.branchout"):
        values["evaluate.branchouts"] = variant.swept_after(branchout)
    if experiment.swag.scale is None:
        values.setdefault("swag.scale", row.record.scale)
    if space.leaves_scale:
        values["swag.scale"] = None
    return experiment.override(values | {"ensemble.methods": methods})


def search_gaps(
    space: Space, folder: SearchFolder, ranked: dict[str, list[Row]]
) -> Iterator[SearchGap]:
    """Measure how much the winners are flattered by the validation rows that picked them.

    Yield each method's gap at its own winner, and then at the first method's. The second kind is
    for `best.toml`, which runs every method at the settings that one picked.
    """
    first, *others = ranked
    sizes = space.data.item_sizes("validation", space.experiment.evaluate.batch_size)
    for picker, method in [*zip(ranked, ranked, strict=True), *((first, one) for one in others)]:
        winner = ranked[picker][0]
        if not winner.without_fold:
            continue
        eligible = [row for row in ranked[picker] if row.status == "scored" and row.without_fold]
        scores_of = partial(_row_scores, folder, method, ranked[method])
        if gaps := select(eligible, Row.places).optimism(scores_of, sizes):
            values = searchable_values(winning_experiment(space, winner, [picker]))
            yield SearchGap(
                method,
                {key: values[key] for key in space.searched if key in winner.settings},
                space.data_for(winner.spec.settings).digests["validation"],
                gaps,
            )


def _row_scores(folder: SearchFolder, method: str, rows: list[Row], pick: Row) -> RowScores | None:
    """Read the method's scores at the settings of `pick`, if the search scored it there."""
    settings = pick.settings.items()
    row = next((one for one in rows if one.without_fold and one.settings.items() <= settings), None)
    return folder.read_row_scores(row.spec.name, method, row.slice) if row else None


def range_warnings(space: Space, ranked: dict[str, list[Row]]) -> list[str]:
    """Warn of each setting without effect, and each winner at an end of a range that could grow."""
    idle = {
        key: {
            m: _is_idle(space, key, rows) for m, rows in ranked.items() if key in rows[0].settings
        }
        for key in space.searched
    }
    methods_at: dict[tuple[str, Any, str], list[str]] = defaultdict(list)
    for method, rows in ranked.items():
        best, variant = rows[0].settings, rows[0].spec.variant
        tried = [row.settings for row in rows if row.status != "unfinished"]
        for key, value in best.items():
            if idle.get(key, {}).get(method):
                continue
            if key == "swag.branchout":
                values, ends = list(variant.branches), ("earliest", "latest")
            elif key in space.searched and all(type(one[key]) in (int, float) for one in tried):
                values, ends = sorted({one[key] for one in tried}), ("lowest", "highest")
            else:
                continue
            if len(values) > 1 and value not in variant.limits.get(key, (0,)):
                for end, edge in zip(ends, (values[0], values[-1]), strict=True):
                    if value == edge:
                        methods_at[key, value, end].append(method)
    warnings = [
        f"{key} had no effect"
        + (": check that train.function reads it" if key.startswith(PARAMS) else " on the scores")
        for key, by_method in idle.items()
        if by_method and all(by_method.values())
    ]
    for (key, value, end), methods in methods_at.items():
        whose = "" if methods[0] == next(iter(ranked)) else f" for {', '.join(methods)}"
        where = ", with another --out" if key in ("swag.rank", "swag.branchout") else ""
        name, axis = SHORT_NAMES.get(key, key), SHORT_NAMES.get(key, "space")
        warnings.append(
            f"The best {name}{whose}, {value}, is the {end} tried: widen tune.{axis}{where}"
        )
    return warnings


def _is_idle(space: Space, key: str, rows: list[Row]) -> bool:
    """Whether some rows differ in this setting alone, and all that do have equal scores.

    A random search has no such rows, so there the training function's text decides.
    """
    ended = [row for row in rows if row.status != "unfinished"]
    all_tie = all(row.metrics == ended[0].metrics for row in ended)
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in ended:
        others = {k: v for k, v in row.settings.items() if k in space.searched and k != key}
        groups["" if all_tie else key_of(others)].append(row)
    varied = [one for one in groups.values() if len({repr(r.settings[key]) for r in one}) > 1]
    if not varied and (function := space.plan.function) and key.startswith(PARAMS):
        return _never_reads(function.code, key.removeprefix(PARAMS))
    return any(one[0].metrics for one in varied) and all(
        row.metrics == one[0].metrics for one in varied for row in one
    )


def _never_reads(code: Code, name: str) -> bool:
    """Whether the function keeps its member to itself, and reads only other, spelt-out keys."""
    tree = ast.parse(next(iter(code.sources.values()), ""))
    for function in (one for one in tree.body if isinstance(one, ast.FunctionDef)):
        if function.name == code.function and function.args.args and not function.decorator_list:
            member, text = function.args.args[0].arg, "\n".join(map(ast.unparse, function.body))
            spelt = rf"\b{member}\.params(?:\['(\w+)'\]|\.get\('(\w+)'[,)])"
            keys = {key for found in re.findall(spelt, text) for key in found}
            other_use = re.search(rf"\b{member}\b(?!\.(?!params\b))", re.sub(spelt, "", text))
            return name.partition(".")[0] not in keys and not other_use
    return False
