"""Write a study's CSV files, page, figures and tables, from its folder alone."""

import io
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from orchestrator.output_tables import escape_formulas
from orchestrator.report.figures import data_uri, rendered
from orchestrator.report.page import filled
from orchestrator.report.study import gaps, tables
from orchestrator.report.study.charts import charts_of
from orchestrator.report.study.markup import as_latex, as_markdown
from orchestrator.report.study.outcomes import Outcomes, tally
from orchestrator.report.study.results import StudyResults, label_of
from orchestrator.report.tables import title_of
from orchestrator.store.runs import RunFolder
from orchestrator.store.studies import WRITTEN, Label, StudyFolder

RESULTS = ["method", "members", "samples", "shift", "severity", "metric", "value", "low", "high"]
# The page lists this many cells and runs. The files have them all.
MOST_LISTED = 200


class Drawn(NamedTuple):
    """A figure as the bytes of a PDF, and as an address that holds it for the page."""

    name: str
    section: str
    caption: str
    is_main: bool
    pdf: bytes
    uri: str


def write_study_report(folder: StudyFolder) -> pd.DataFrame:
    """Write every file that reports on the study, and return the rows of `study.csv`."""
    study = StudyResults(folder)
    outcomes = Outcomes(study)
    axes = list(study.record.axes)
    repeat = ["seed", "fold"] if study.has_folds else ["seed"]
    rows = []
    for run, path in study.finished:
        results = RunFolder(folder.path / path).read_results()[0].reindex(columns=RESULTS)
        rows.append((run.cell, results.assign(**{key: getattr(run, key) for key in repeat})))
    _write_csv(folder, "study.csv", axes, [*repeat, *RESULTS], rows)
    paired = [(cell.values, cell.gaps) for cell in study.cells if cell.gaps is not None]
    _write_csv(folder, "gaps.csv", axes, gaps.COLUMNS, paired)

    figures, shown = list(figures_of(outcomes)), list(tables.tables_of(outcomes))
    files = {f"figures/{figure.name}.pdf": figure.pdf for figure in figures}
    for table in shown:
        files[f"tables/{table.name}.tex"] = as_latex(table).encode()
        files[f"tables/{table.name}.md"] = as_markdown(table).encode(errors="replace")
    folder.remove_written(kept=files)
    folder.write(WRITTEN, "".join(f"{name}\n" for name in files).encode())
    for name, content in files.items():
        folder.write(name, content)

    page = filled(
        "study.html",
        study=study,
        outcomes=outcomes,
        figures=figures,
        tables=shown,
        rule=tables.RULE,
        marks=tables.MARKS,
        signed=tables.signed,
        tally=tally,
        title_of=title_of,
        label_of=label_of,
        most=MOST_LISTED,
    )
    folder.write(folder.report.name, page)
    columns = [*axes, *repeat, *RESULTS]
    if not rows:
        return pd.DataFrame(columns=columns)
    return pd.concat((one.assign(**cell)[columns] for cell, one in rows), ignore_index=True)


def figures_of(outcomes: Outcomes) -> Iterator[Drawn]:
    """Draw and render one figure at a time. Matplotlib is imported only here."""
    from orchestrator.report.study.drawing import Labels, chart_figure, gap_figure

    labels = Labels(outcomes.study.axes)
    if outcomes.contests:
        figure, caption = gap_figure(outcomes, labels)
        pdf, svg = (rendered(figure, kind) for kind in ("pdf", "svg"))
        yield Drawn("gaps", "", caption, True, pdf, data_uri(svg))
    for chart in charts_of(outcomes.study):
        figure = chart_figure(chart, labels)
        pdf, svg = (rendered(figure, kind) for kind in ("pdf", "svg"))
        yield Drawn(chart.name, chart.section, chart.caption, chart.is_main, pdf, data_uri(svg))


def _write_csv(
    folder: StudyFolder,
    name: str,
    axes: list[str],
    columns: list[str],
    parts: list[tuple[dict[str, Label], pd.DataFrame]],
) -> None:
    """Write each part's rows after its cell's values. Only those can hold the user's text."""
    file = io.BytesIO()
    header = escape_formulas(pd.DataFrame(columns=[*axes, *columns], dtype=float))[0]
    header.to_csv(file, index=False, lineterminator="\r\n")
    for cell, rows in parts:
        labels = pd.DataFrame({"label": [label_of(cell[axis]) for axis in axes]}, dtype=object)
        safe = dict(zip(axes, escape_formulas(labels)[0]["label"], strict=True))
        # With a carriage return in the line terminator, pandas quotes cells that contain one.
        rows.assign(**safe)[[*axes, *columns]].to_csv(
            file, index=False, header=False, float_format="%.8g", lineterminator="\r\n"
        )
    folder.write(name, file.getvalue())
