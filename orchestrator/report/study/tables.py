"""A study's tables: the count of outcomes, and the scores and gaps on each test set."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

import pandas as pd

from members.data.shifts import SHIFTS
from members.evaluation.metrics import SCORES
from members.likelihoods import TaskKind
from orchestrator.analysis.finding import NEGLIGIBLE
from orchestrator.conditions import CLEAN, Condition
from orchestrator.methods import METHODS
from orchestrator.report.study.markup import Bold, Table
from orchestrator.report.study.outcomes import LOSS, TIE, UNTESTED, WIN, Gap, Outcomes
from orchestrator.report.study.results import Cell, Mean, StudyResults
from orchestrator.report.tables import HEADINGS, SHOWN, gap_text, title_of, with_error

RULE = (
    "A win or a loss is a gap in test NLL whose paired 95% interval excludes zero, and which is "
    f"above {NEGLIGIBLE}. Any other gap is a tie, or untested if it has no interval."
)
MARKS = "? marks an undecided tie, and † a method that a health check found unusable."


def tables_of(outcomes: Outcomes) -> Iterator[Table]:
    """Yield every table that has rows. Cells of different tasks get different tables."""
    study = outcomes.study
    tables = [outcome_table(outcomes)]
    for task in study.tasks:
        for condition in study.conditions:
            tables += [score_table(study, task, condition), gap_table(outcomes, task, condition)]
    return (table for table in tables if table.groups)


def outcome_table(outcomes: Outcomes) -> Table:
    groups = []
    for pair in outcomes.contests:
        rows = []
        for shift in dict.fromkeys(one.shift for one in outcomes.study.conditions):
            conditions = [one for one in outcomes.study.conditions if one.shift == shift]
            if counts := Counter(one.outcome for one in outcomes.of(pair, conditions)):
                title = SHIFTS[shift].label if shift in SHIFTS else title_of(shift, 0)
                rows.append([title, *(str(counts[one]) for one in (WIN, TIE, LOSS, UNTESTED))])
        groups.append(_headed([METHODS[method].label for method in pair], rows))
    caption = f"Each cell counts once at each severity. {RULE}"
    headings = ["Method", "Rival", "Test data", "Wins", "Ties", "Losses", "Untested"]
    return Table("outcomes", "Wins, ties and losses, counted", caption, headings, 3, groups)


def score_table(study: StudyResults, task: TaskKind, condition: Condition) -> Table:
    groups = [
        _headed(cell.labels.values(), rows)
        for cell in study.cells
        if cell.task == task and (rows := _score_rows(cell, condition))
    ]
    caption = (
        f"{title_of(*condition)}: the mean over {study.unit} ± its standard error, with all the "
        "members. Bold marks a cell's best mean, whether or not its lead is beyond noise."
    )
    headings = [*study.axes, "Method", "Runs", *(HEADINGS[metric] for metric in SCORES[task])]
    name, title = _named("scores", study, task, condition)
    return Table(name, title, caption, headings, len(study.axes) + 1, groups, len(study.axes))


def _score_rows(cell: Cell, condition: Condition) -> list[list[str]]:
    methods = [method for method in cell.methods if (condition, method, "nll") in cell.scores]
    rows = [[METHODS[m].label, str(cell.scores[condition, m, "nll"].repeats)] for m in methods]
    for metric in SCORES[cell.task]:
        means = [cell.scores[condition, method, metric] for method in methods]
        shortfall = SHOWN[metric].shortfall or (lambda values: 0 * values)
        behind = shortfall(pd.Series([mean.value for mean in means], dtype=float))
        least, most = behind.min(), behind.max()
        for row, mean, one in zip(rows, means, behind, strict=True):
            row.append((Bold if one == least < most else str)(mean_text(metric, mean)))
    return rows


def gap_table(outcomes: Outcomes, task: TaskKind, condition: Condition) -> Table:
    study, point, groups = outcomes.study, SCORES[task][1], []
    # The first method needs a column only if a tempered form of it competes too.
    names = ["Method", "Rival"] if len({pair.ours for pair in outcomes.contests}) > 1 else ["Rival"]
    for cell in (one for one in study.cells if one.task == task):
        rows = [
            [
                *(METHODS[method].label for method in pair[-len(names) :]),
                contest.text,
                _gap_text(contest.nll),
                _gap_text(contest.point, 100 if SHOWN[point].form == "share" else 1),
            ]
            for pair, contests in outcomes.contests.items()
            if (contest := contests.get((cell, condition)))
        ]
        groups += [_headed(cell.labels.values(), rows)] if rows else []
    ours = {METHODS[pair.ours].label for pair in outcomes.contests}
    caption = (
        f"{title_of(*condition)}: {ours.pop() if len(ours) == 1 else 'the method'} minus its "
        f"rival, with the paired 95% interval. {RULE} {MARKS}"
    )
    in_points = ", points" if SHOWN[point].form == "share" else ""
    headings = [*study.axes, *names, "Outcome", "NLL", HEADINGS[point] + in_points]
    name, title = _named("gaps", study, task, condition)
    return Table(name, title, caption, headings, len(headings) - 2, groups, len(study.axes))


def signed(value: float) -> str:
    """Format a gap with two significant digits and its sign."""
    text = gap_text(abs(value))
    return text if text == "0" else ("−" if value < 0 else "+") + text


def suffix_of(condition: Condition) -> str:
    """Name a test set in a file's name."""
    if condition.severity:
        return f"{condition.shift}-{condition.severity}"
    return "clean" if condition == CLEAN else condition.shift


def _named(kind: str, study: StudyResults, task: TaskKind, condition: Condition) -> tuple[str, str]:
    """Return a table's name and title, which give the task only if the study has several."""
    parts = [kind, task] if len(study.tasks) > 1 else [kind]
    title = f"{', '.join(parts).capitalize()}: {title_of(*condition)}"
    return "-".join([*parts, suffix_of(condition)]), title


def _headed(labels: Iterable[str], rows: list[list[str]]) -> list[list[str]]:
    """Start the first row with the labels, and the others with as many empty entries."""
    first = list(labels)
    return [[*([""] * len(first) if at else first), *row] for at, row in enumerate(rows)]


def mean_text(metric: str, mean: Mean) -> str:
    return with_error(metric, mean.value, mean.error).replace("-", "−", mean.value < 0)


def _gap_text(gap: Gap | None, scale: float = 1) -> str:
    if gap is None:
        return "n/a"
    if math.isnan(gap.low):
        return signed(scale * gap.value)
    value, low, high = (signed(scale * one) for one in gap[:3])
    return f"{value} ({low} to {high})"
