"""A study's summary for the terminal."""

from members.data.preprocessing.names import printable
from members.evaluation.metrics import SCORES
from orchestrator.conditions import CLEAN
from orchestrator.methods import METHODS
from orchestrator.report.study.outcomes import Outcomes
from orchestrator.report.study.results import Cell, StudyResults
from orchestrator.report.study.tables import mean_text, signed
from orchestrator.report.tables import HEADINGS
from orchestrator.report.terminal import MOST_ROWS, print_table, verbatim
from orchestrator.store.studies import StudyFolder


def print_study(folder: StudyFolder) -> None:
    """Print each cell's clean scores, if they are few; then the verdict, and what is missing."""
    study = StudyResults(folder)
    outcomes = Outcomes(study)
    if sum(len(cell.methods) for cell in study.cells) <= MOST_ROWS:
        for cell in (one for one in study.cells if one.repeats):
            _print_cell(cell, outcomes)
    missing = [
        f"No results for {one.path}{f' ({one.cell.name})' if study.axes else ''}: {one.reason}"
        for one in study.missing
    ]
    if len(missing) > MOST_ROWS:
        missing[MOST_ROWS:] = [f"And {len(missing) - MOST_ROWS} more."]
    blocks = ["\n".join(lines) for lines in (outcomes.verdict, outcomes.cautions, missing) if lines]
    print(printable("\n\n".join(blocks)))


def _print_cell(cell: Cell, outcomes: Outcomes) -> None:
    metrics = SCORES[cell.task][:2]
    against = {
        pair.rival: f"{one.text} {signed(one.nll.value)}"
        for pair, contests in outcomes.contests.items()
        if (one := contests.get((cell, CLEAN)))
    }
    rows = [
        [
            METHODS[method].label,
            *(mean_text(metric, cell.scores[CLEAN, method, metric]) for metric in metrics),
            against.get(method, ""),
        ]
        for method in cell.methods
    ]
    last = f"{METHODS[outcomes.subject].label}'s gap" if against else ""
    headings = [*(HEADINGS[metric] for metric in metrics), last]
    runs = f"Clean test rows, {cell.repeats} run{'s' * (cell.repeats > 1)}"
    print_table(["Method"], headings, rows, verbatim(f"{cell.name}\n{runs}".strip()))
