"""`report.html`: one file that needs no network, made from the run folder alone."""

from pathlib import PurePath
from typing import Any

import jinja2

from members.metrics import METRICS
from orchestrator.report import plots
from orchestrator.report.tables import HEADINGS, by_condition, comparison
from orchestrator.settings import Experiment
from orchestrator.store.folder import Folder
from orchestrator.store.runs import RunFolder


def render(template: str, folder: Folder, experiment: Experiment, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("orchestrator.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template(template).render(
        experiment=experiment,
        network=PurePath(experiment.model.name).name,
        source=PurePath(experiment.data.source).name,
        data=folder.record["data"],
        regression=folder.task == "regression",
        examples={"table": "rows", "own": "items"}.get(folder.record["data"].get("kind"), "images"),
        versions=folder.record["versions"],
        **values,
    )
    folder.write(folder.report, page.encode())


def write_report(folder: RunFolder) -> None:
    results, experiment = folder.read_results()
    conditions = list(by_condition(results))
    figures = {}
    for shift in experiment.evaluate.shifts or ["none"]:
        shown = [(title, rows) for name, title, rows in conditions if name in ("none", shift)]
        figures[shift.replace("_", " ").capitalize()] = plots.data_uri(plots.nll_by_size(shown))
    members = int(results["members"].max())
    render(
        "run.html",
        folder,
        experiment,
        members=members,
        left_out=folder.left_out,
        headings={metric: HEADINGS[metric] for metric in METRICS[folder.task]},
        tables={size: comparison(results, size) for size in range(members, 0, -1)},
        figures=figures,
    )
