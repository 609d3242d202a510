"""Write a run's self-contained `report.html` and its figure files, from its folder alone."""

from functools import cache
from pathlib import PurePath
from typing import Any

import jinja2
import pandas as pd

from members.evaluation.calibration.beta import SHAPES
from members.evaluation.metrics import METRICS, SCORES
from members.likelihoods.summaries import SUMMARISED
from orchestrator import locations
from orchestrator.analysis.finding import CONFIDENT, NEGLIGIBLE
from orchestrator.conditions import CLEAN
from orchestrator.methods import METHODS
from orchestrator.output_tables import escape_formulas
from orchestrator.report.figures import data_uri, figures_of, rendered
from orchestrator.report.results import RunResults
from orchestrator.report.tables import (
    COSTS,
    HEADINGS,
    gap_text,
    has_any,
    number,
    score_tables,
    short_title,
    to_width,
)
from orchestrator.report.verdict import judged
from orchestrator.settings import Experiment
from orchestrator.settings.experiment import LOOP_SETTINGS
from orchestrator.store.folder import Folder, ReportFiles
from orchestrator.store.runs import EQUIVALENT, RunFolder

DETECTION = ("auroc", "fpr95", "auroc_epistemic", "fpr95_epistemic")
BETAS = tuple(f"wasserstein_{shape}{stage}" for shape in SHAPES for stage in ("", "_calibrated"))
CALIBRATION = ("ece", "ece_log", "coverage", "width", "temperature")
CONFORMAL = ("conformal_coverage", "conformal_size", "conformal_width")
EXAMPLES = {"table": "rows", "text": "texts", "own": "items"}
# The page has tables for this many of the largest ensemble sizes. results.csv has them all.
MOST_SIZES = 10
BREAKDOWN_COLUMNS = ["method", "name", "metric", "value", "low", "high"]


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
    environment.filters |= {"gap": gap_text, "to_width": to_width, "title_of": short_title}
    environment.globals |= {"number": number, "headings": HEADINGS}
    environment.tests["has_any"] = has_any
    return environment


def filled(template: str, **values: Any) -> bytes:
    return _templates().get_template(template).render(**values).encode(errors="replace")


def page_of(template: str, folder: Folder, experiment: Experiment, **values: Any) -> bytes:
    return filled(
        template,
        experiment=experiment,
        network=PurePath(experiment.model.name).name,
        source=locations.file_name(experiment.data.source),
        data=folder.record["data"],
        task=folder.task,
        examples=EXAMPLES.get(folder.record["data"]["kind"], "images"),
        unread=LOOP_SETTINGS if experiment.own_training else (),
        versions=folder.record["versions"],
        **values,
    )


def write_report(folder: RunFolder, with_pdfs: bool = False) -> None:
    folder.write_report(report_files(folder, with_pdfs))


def report_files(folder: RunFolder, with_pdfs: bool = False) -> ReportFiles:
    """Make the page, its figures and its table. It only reads the folder, so a worker can.

    PDFs of the figures take longer than all the rest. Without them, any older ones are deleted.
    """
    files: ReportFiles = {}
    run, task, figures = RunResults(folder), folder.task, {}
    if run.breakdown:
        table = pd.DataFrame(run.breakdown, columns=BREAKDOWN_COLUMNS)
        table = escape_formulas(table.astype(dict.fromkeys(BREAKDOWN_COLUMNS[3:], float)))[0]
        content = table.to_csv(index=False, float_format="%.8g")
        files[folder.breakdown.name] = content.encode(errors="replace")
    for name, figure in figures_of(run):
        for kind in ("svg", "pdf"):
            wanted = figure if with_pdfs or kind == "svg" else None
            files[f"figures/{name}.{kind}"] = rendered(wanted, kind) if wanted else None
        if svg := files[f"figures/{name}.svg"]:
            figures[name] = data_uri(svg)
    present, sizes = set(run.table["metric"]), range(run.members, 0, -1)[:MOST_SIZES]
    columns = {
        "ranking": (*SCORES[task], "roc_auc", "average_precision", EQUIVALENT, *COSTS),
        "scores": (*METRICS[task], EQUIVALENT),
        "calibration": CALIBRATION + CONFORMAL,
        "betas": BETAS,
        "detection": DETECTION,
    }
    files[folder.report.name] = page_of(
        "run.html",
        folder,
        run.experiment,
        members=run.members,
        left_out=folder.left_out,
        analysis=run.analysis,
        summarised=SUMMARISED if run.analysis.get("summarised") else "",
        verdict=judged(run),
        summary=run.shown,
        point_metric=SCORES[task][1],
        confident=CONFIDENT,
        negligible=NEGLIGIBLE,
        ranking=run.ranking(CLEAN),
        columns={key: [one for one in names if one in present] for key, names in columns.items()},
        tables={size: score_tables(run.table, size) for size in sizes},
        breakdowns=run.breakdown_tables(),
        part_name=run.part_name,
        opens_breakdown=run.opens_breakdown,
        figures=figures,
        methods=METHODS,
    )
    return files
