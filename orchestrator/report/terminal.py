"""Tables for the terminal."""

from collections.abc import Sequence

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from members.branching import Point
from members.metrics import SCORES
from orchestrator.report.tables import HEADINGS, comparison, trial_rows


def print_summary(results: pd.DataFrame) -> None:
    members = int(results["members"].max())
    numbers = [Column(HEADINGS[metric], justify="right") for metric in SCORES]
    table = Table(
        "Test data", "Method", *numbers, box=box.SIMPLE_HEAD, title=f"{members} member(s)"
    )
    for title, rows in comparison(results, members).items():
        for index, row in enumerate(rows):
            cells = [row.cells[metric] for metric in SCORES]
            texts = [Text(cell.text, style="bold green" if cell.best else "") for cell in cells]
            table.add_row("" if index else title, row.method, *texts)
    Console().print(table)


def print_trials(trials: pd.DataFrame, metric: str) -> None:
    rows = trial_rows(trials[trials["status"] == "scored"].head(5), metric)
    shown = [heading for heading in rows[0] if heading not in ("ECE", "Brier")]
    columns = [Column(heading, justify="right", no_wrap=True) for heading in shown]
    table = Table(*columns, box=box.SIMPLE_HEAD, title="The best settings on validation data")
    for row in rows:
        table.add_row(*(Text(row[heading]) for heading in shown))
    Console().print(table)


def print_points(points: Sequence[Point]) -> None:
    headings = ("Weights sampled", "Of all weights", "Of all operations")
    numbers = [Column(heading, justify="right") for heading in headings]
    table = Table(Column("Branchout", no_wrap=True), *numbers, box=box.SIMPLE_HEAD)
    for point in points:
        shares = (f"{share:.1%}" for share in (point.weight_share, point.operation_share))
        table.add_row(Text(point.name), f"{point.weights:,}", *shares)
    Console().print(table)
