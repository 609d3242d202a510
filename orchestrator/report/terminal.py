"""Tables for the terminal."""

from collections.abc import Iterable, Sequence
from operator import itemgetter

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from members.data.preprocessing.names import printable
from members.evaluation.metrics import SCORES
from members.nn.branching import BranchPoint
from orchestrator.analysis.finding import CONFIDENT
from orchestrator.locations import Address
from orchestrator.methods import METHODS
from orchestrator.report.comparison import Comparison
from orchestrator.report.results import SINGLE, RunResults
from orchestrator.report.search_page import trial_rows, winner_rows
from orchestrator.report.tables import HEADINGS, has_any, score_tables, short_title
from orchestrator.report.verdict import WITHHELD, Verdict, judged
from orchestrator.store.runs import RunFolder
from orchestrator.store.searches import SearchFolder

MOST_ROWS = 40
BREAKDOWN = {
    "class": ("rows", "recall", "roc_auc", "average_precision", "conformal_coverage"),
    "label": ("present", "roc_auc", "average_precision", "conformal_coverage_present"),
    "target": ("rows", "nll", "rmse", "coverage", "width"),
}


def print_run(address: Address) -> None:
    run = RunResults(RunFolder(address))
    _print_scores(run)
    for reason in run.folder.left_out:
        print(f"Left out: {reason}")
    verdict = judged(run)
    if run.opens_breakdown:
        _print_breakdown(run, verdict.method or run.analysis["examples"]["method"])
    if run.shown:
        _print_mistakes(run)
    _print_verdict(verdict)


def _print_scores(run: RunResults) -> None:
    metrics, left_out = SCORES[run.folder.task], len(run.folder.left_out)
    title = f"{run.members}{f' of {run.members + left_out}' if left_out else ''} member(s)"
    tables = score_tables(run.table, run.members)
    scores = [(condition, rows) for condition, rows in tables.items() if has_any(rows, metrics)]
    caption = ""
    if "targets" in run.data and run.is_regression:
        caption = "Pooled, in each target's standard deviations"
    if sum(len(rows) for _, rows in scores) > MOST_ROWS:
        caption, scores = "The report has the scores on the other test data", scores[:1]
    lines: list[list[str | Text]] = []
    for condition, rows in scores:
        for index, (method, cells) in enumerate(rows.items()):
            texts = [Text(cells[n].text, "bold green" if cells[n].best else "") for n in metrics]
            lines.append(["" if index else condition, method, *texts])
    print_table(["Test data", "Method"], [HEADINGS[n] for n in metrics], lines, title, caption)


def _print_breakdown(run: RunResults, method: str) -> None:
    by_name, kind = run.breakdown_tables().get(method, {}), run.part_name
    if 0 < len(by_name) <= MOST_ROWS:
        metrics, title = BREAKDOWN[kind], f"{METHODS[method].label}, by {kind}"
        rows = ([name, *(row[n].text for n in metrics)] for name, row in by_name.items())
        print_table([kind.capitalize()], [HEADINGS[metric] for metric in metrics], rows, title)


def _print_mistakes(run: RunResults) -> None:
    wrong = f"Wrong, and at least {CONFIDENT:.0%} sure"
    title = "Outside the 95% interval" if run.is_regression else wrong
    rows = ([one.label, *(f"{n:.1%}" for n in one.mistakes.values())] for one in run.shown.values())
    print_table([""], map(short_title, run.shown[SINGLE].mistakes), rows, title)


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
        print_table(shown[:1], shown[1:], map(itemgetter(*shown), rows), verbatim(group))
    print(*map(printable, [*found.chosen, *found.verdict, *found.cautions]), sep="\n")


def print_search(address: Address) -> None:
    folder = SearchFolder(address)
    trials = folder.read_table()[0]
    rows = trial_rows(folder, trials[trials["status"] == "scored"].head(5))
    shown = list(rows[0])[:-2]
    columns = [Column(heading, justify="right", no_wrap=True) for heading in shown]
    print_table(columns, [], map(itemgetter(*shown), rows), "The best settings on validation data")
    if len(winners := winner_rows(folder)) > 1:
        shown = list(winners[0])[:3]
        print_table(shown, [], map(itemgetter(*shown), winners), "Each method's winner")


def print_points(points: Sequence[BranchPoint]) -> None:
    headings = ("Weights sampled", "Of all weights", "Of all operations")
    rows = (
        [one.name, f"{one.weights:,}", f"{one.weight_share:.1%}", f"{one.operation_share:.1%}"]
        for one in points
    )
    print_table([Column("Branchout", no_wrap=True)], headings, rows)


def print_table(
    first: Iterable[str | Column],
    numbers: Iterable[str],
    rows: Iterable[Iterable[str | Text]],
    title: str | Text = "",
    caption: str = "",
) -> None:
    """Print rows under the headings of the `first` columns, and of those that hold `numbers`."""
    right = [Column(heading, justify="right") for heading in numbers]
    table = Table(*first, *right, box=box.SIMPLE_HEAD, title=title, caption=caption)
    for row in rows:
        table.add_row(*(verbatim(cell) if isinstance(cell, str) else cell for cell in row))
    Console().print(table)


def verbatim(text: str) -> Text:
    """Show text as it is, whatever markup or control characters it holds."""
    return Text(printable(text))
