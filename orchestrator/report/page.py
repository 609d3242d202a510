"""Write a run's self-contained `report.html` and its figure files, from its folder alone."""

from functools import cache
from pathlib import PurePath
from typing import Any

import jinja2
import pandas as pd

from members.evaluation.calibration.beta import SHAPES
from members.evaluation.metrics import METRICS, SCORES
from orchestrator import locations
from orchestrator.analysis.finding import CONFIDENT, NEGLIGIBLE
from orchestrator.analysis.redaction import shows_rows, without_rows
from orchestrator.conditions import CLEAN
from orchestrator.deploy.output import escape_formulas
from orchestrator.methods import METHODS
from orchestrator.report import plots, summary
from orchestrator.report.breakdown import (
    breakdown_cells,
    breakdown_table,
    breakdowns,
    opens_breakdown,
    part_of,
)
from orchestrator.report.figures import figures_of
from orchestrator.report.ranking import ranking
from orchestrator.report.tables import (
    COSTS,
    HEADINGS,
    comparison,
    gap_text,
    number,
    title_of,
    to_width,
)
from orchestrator.report.verdict import read_verdict, unlearned_in
from orchestrator.settings import Experiment
from orchestrator.settings.experiment import LOOP_SETTINGS
from orchestrator.store.folder import Folder, ReportFiles
from orchestrator.store.runs import EQUIVALENT, Analysis, RunFolder

DETECTION = ("auroc", "fpr95", "auroc_epistemic", "fpr95_epistemic")
BETAS = tuple(f"wasserstein_{shape}{stage}" for shape in SHAPES for stage in ("", "_calibrated"))
CALIBRATION = ("ece", "ece_log", "coverage", "width", "temperature")
CONFORMAL = ("conformal_coverage", "conformal_size", "conformal_width")
EXAMPLES = {"table": "rows", "text": "texts", "own": "items"}
# The page has tables for this many of the largest ensemble sizes. results.csv has them all.
MOST_SIZES = 10


@cache
def _templates() -> jinja2.Environment:
    """One environment for the process, since it keeps the templates that it has compiled."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("orchestrator.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"gap": gap_text, "to_width": to_width, "title_of": summary.short_title}
    environment.globals |= {"number": number}
    return environment


def filled(template: str, **values: Any) -> bytes:
    page = _templates().get_template(template).render(headings=HEADINGS, **values)
    return page.encode(errors="replace")


def page_of(template: str, folder: Folder, experiment: Experiment, **values: Any) -> bytes:
    return filled(
        template,
        experiment=experiment,
        network=PurePath(experiment.model.name).name,
        source=locations.file_name(experiment.data.source),
        data=folder.record["data"],
        task=folder.task,
        examples=EXAMPLES.get(folder.record["data"].get("kind"), "images"),
        unread=LOOP_SETTINGS if experiment.own_training else (),
        versions=folder.record["versions"],
        **values,
    )


def write_report(folder: RunFolder) -> None:
    folder.write_report(report_files(folder))


def report_files(folder: RunFolder) -> ReportFiles:
    """Make the page, its figures and its table. It only reads the folder, so a worker can."""
    files: ReportFiles = {}
    (results, experiment), analysis = folder.read_results(), folder.read_analysis()
    if analysis and not shows_rows(experiment):  # An earlier version stored them unasked.
        analysis["examples"] = without_rows(analysis["examples"])
    members, task = int(results["members"].max()), folder.task
    sizes = range(members, 0, -1)[:MOST_SIZES]
    tables = {size: comparison(results, size) for size in sizes}
    present, is_current = set(results["metric"]), summary.has_summary(analysis)
    columns = {
        "ranking": (*SCORES[task], "roc_auc", "average_precision", EQUIVALENT, *COSTS),
        "scores": (*METRICS[task], EQUIVALENT),
        "calibration": CALIBRATION + CONFORMAL,
        "betas": BETAS,
        "detection": DETECTION,
    }
    if len(by_name := breakdown_table(analysis)):
        content = escape_formulas(by_name)[0].to_csv(index=False, float_format="%.8g")
        files[folder.breakdown.name] = content.encode(errors="replace")
    files[folder.report.name] = page_of(
        "run.html",
        folder,
        experiment,
        members=members,
        left_out=folder.left_out,
        analysis=analysis,
        verdict=read_verdict(folder),
        summary=summary.shown(results, analysis) if analysis and is_current else None,
        point_metric=SCORES[task][1],
        confident=CONFIDENT,
        negligible=NEGLIGIBLE,
        unlearned=unlearned_in(analysis),
        ranking=ranking(results, analysis, CLEAN),
        columns={
            key: [name for name in names if name in present] for key, names in columns.items()
        },
        tables=tables,
        breakdowns={method: breakdown_cells(one) for method, one in breakdowns(analysis).items()},
        part_name=part_of(folder.record["data"]),
        opens_breakdown=opens_breakdown(folder.experiment, folder.record["data"]),
        clean={row.method: row.cells for row in tables[members][title_of(*CLEAN)]},
        figures=_figures(files, results, analysis, experiment),
        methods=METHODS,
    )
    return files


def _figures(
    files: ReportFiles, results: pd.DataFrame, analysis: Analysis | None, experiment: Experiment
) -> dict[str, str]:
    """Add each figure to `files`, and return it as a data URI."""
    uris = {}
    for name, make in figures_of(results, analysis, experiment):
        figure = make()
        for kind in ("svg", "pdf"):
            files[f"figures/{name}.{kind}"] = plots.rendered(figure, kind) if figure else None
        if svg := files[f"figures/{name}.svg"]:
            uris[name] = plots.data_uri(svg)
    return uris
