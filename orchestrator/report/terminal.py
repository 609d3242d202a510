"""Tables for the terminal."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from members.data.preprocessing.names import printable
from members.evaluation.metrics import SCORES
from members.nn.branching import Point
from orchestrator.analysis.finding import CONFIDENT
from orchestrator.locations import Address
from orchestrator.methods import METHODS
from orchestrator.report import summary
from orchestrator.report.breakdown import breakdown_cells, breakdowns, opens_breakdown, part_of
from orchestrator.report.comparison import Comparison
from orchestrator.report.search_page import trial_rows, winner_rows
from orchestrator.report.tables import HEADINGS, comparison
from orchestrator.report.verdict import WITHHELD, Verdict, read_verdict
from orchestrator.store.runs import RunFolder
from orchestrator.store.searches import SearchFolder

MOST_ROWS = 40
BREAKDOWN = {
    "class": ("rows", "recall", "roc_auc", "average_precision", "conformal_coverage"),
    "label": ("present", "roc_auc", "average_precision", "conformal_coverage_present"),
    "target": ("rows", "nll", "rmse", "coverage", "width"),
}


def print_run(address: Address) -> None:
    folder = RunFolder(address)
    results, left_out = folder.read_results()[0], folder.left_out
    members = int(results["members"].max())
    asked = f" of {members + len(left_out)}" if left_out else ""
    numbers = [Column(HEADINGS[metric], justify="right") for metric in SCORES[folder.task]]
    table = Table(
        "Test data", "Method", *numbers, box=box.SIMPLE_HEAD, title=f"{members}{asked} member(s)"
    )
    scores = {t: rows for t, rows in comparison(results, members).items() if "nll" in rows[0].cells}
    if "targets" in (data := folder.record["data"]) and not data["classes"]:
        table.caption = "Pooled, in each target's standard deviations"
    if sum(map(len, scores.values())) > MOST_ROWS:
        table.caption = "The report has the scores on the other test data"
        scores = dict([next(iter(scores.items()))])
    for title, rows in scores.items():
        for index, row in enumerate(rows):
            cells = [row.cells[metric] for metric in SCORES[folder.task]]
            texts = [_text(cell.text, "bold green" if cell.best else "") for cell in cells]
            table.add_row("" if index else title, row.method, *texts)
    Console().print(table)
    for reason in left_out:
        print(f"Left out: {reason}")
    analysis, verdict = folder.read_analysis(), read_verdict(folder)
    if analysis and opens_breakdown(folder.experiment, data):
        method = verdict.method or analysis["examples"]["method"]
        _print_breakdown(breakdowns(analysis).get(method, {}), method, part_of(data))
    if analysis and summary.has_summary(analysis):
        _print_mistakes(summary.shown(results, analysis))
    _print_verdict(verdict)


def _print_breakdown(by_name: dict[str, Any], method: str, kind: str) -> None:
    if not 0 < len(by_name) <= MOST_ROWS:
        return
    numbers = [Column(HEADINGS[metric], justify="right") for metric in BREAKDOWN[kind]]
    title = f"{METHODS[method].label}, by {kind}"
    table = Table(kind.capitalize(), *numbers, box=box.SIMPLE_HEAD, title=title)
    for name, cells in breakdown_cells(by_name).items():
        table.add_row(_text(name), *(cells[metric].text for metric in BREAKDOWN[kind]))
    Console().print(table)


def _print_mistakes(shown: dict[str, summary.Entry]) -> None:
    single = shown[summary.SINGLE]
    title = f"Wrong, and at least {CONFIDENT:.0%} sure"
    if "rmse" in single.scores:
        title = "Outside the 95% interval"
    numbers = [Column(summary.short_title(one), justify="right") for one in single.mistakes]
    table = Table("", *numbers, box=box.SIMPLE_HEAD, title=title)
    for one in shown.values():
        table.add_row(one.label, *(f"{share:.1%}" for share in one.mistakes.values()))
    Console().print(table)


def _print_verdict(verdict: Verdict) -> None:
    def health(findings: list[dict[str, str]]) -> list[str]:
        return [f"Health: {one['finding']} Remedy: {one['remedy']}" for one in findings]

    lines = [*health(verdict.serious), WITHHELD] if verdict.serious else verdict.sentences
    print(*map(printable, lines), sep="\n")
    if more := [*verdict.notes, *health(verdict.cautions)]:
        print("", *map(printable, more), sep="\n")


def print_comparison(found: Comparison) -> None:
    """Print a table for each group of runs. The HTML page has more columns."""
    for group, rows in found.rows().items():
        shown = list(rows[0])[:5]
        numbers = [Column(heading, justify="right") for heading in shown[1:]]
        table = Table(shown[0], *numbers, box=box.SIMPLE_HEAD, title=_text(group))
        for row in rows:
            table.add_row(*(_text(row[heading]) for heading in shown))
        Console().print(table)
    print(*map(printable, [*found.chosen, *found.verdict, *found.cautions]), sep="\n")


def print_search(address: Address) -> None:
    folder = SearchFolder(address)
    trials = folder.read_table()[0]
    rows = trial_rows(folder, trials[trials["status"] == "scored"].head(5))
    shown = list(rows[0])[:-2]
    columns = [Column(heading, justify="right", no_wrap=True) for heading in shown]
    table = Table(*columns, box=box.SIMPLE_HEAD, title="The best settings on validation data")
    for row in rows:
        table.add_row(*(_text(row[heading]) for heading in shown))
    Console().print(table)
    if len(winners := winner_rows(folder)) > 1:
        table = Table(*list(winners[0])[:3], box=box.SIMPLE_HEAD, title="Each method's winner")
        for row in winners:
            table.add_row(*map(Text, list(row.values())[:3]))
        Console().print(table)


def print_points(points: Sequence[Point]) -> None:
    headings = ("Weights sampled", "Of all weights", "Of all operations")
    numbers = [Column(heading, justify="right") for heading in headings]
    table = Table(Column("Branchout", no_wrap=True), *numbers, box=box.SIMPLE_HEAD)
    for point in points:
        shares = (f"{share:.1%}" for share in (point.weight_share, point.operation_share))
        table.add_row(_text(point.name), f"{point.weights:,}", *shares)
    Console().print(table)


def _text(text: str, style: str = "") -> Text:
    """Show a cell as it is, whatever markup or control characters it holds."""
    return Text(printable(text), style)
