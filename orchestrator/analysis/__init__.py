"""Compute the table of results and the report's data from the stored predictions."""

import json
import math
from typing import Any

import pandas as pd

from orchestrator.analysis import comparing, curves, health
from orchestrator.analysis.scores import COLUMNS, ScoredRun, single_network, sweep
from orchestrator.analysis.unlearned import left_out
from orchestrator.conditions import CLEAN
from orchestrator.data import Dataset
from orchestrator.data.dataset import digest_of
from orchestrator.evaluator.surfaces import PLANES, SPLITS
from orchestrator.planning.plan import Plan
from orchestrator.store.runs import Analysis, Losses, RunFolder

# Training curves are drawn for this many members.
CURVES = 8


def analyse(
    plan: Plan, data: Dataset, folder: RunFolder, members: list[int]
) -> tuple[pd.DataFrame, Analysis, Losses]:
    """Return the rows of `results.csv`, the analysis, and the losses that `compare` pairs.

    It only reads the folder, and prints nothing, so a worker can run it.
    """
    run = ScoredRun(plan, data, folder, members)
    by_method = run.by_method
    by_size = [row for method in run.methods for row in curves.by_size(run, method)]
    rows = [row for one in by_method.values() for row in one.rows]
    results = pd.DataFrame([*rows, *curves.equivalents(run, by_size)], columns=COLUMNS)
    choice = comparing.choice(run)
    alone = comparing.one_member(run, choice["method"]) if choice else None
    is_enough = alone and alone["would_do"]
    analysis = {
        "members": members,
        "targets": digest_of(run.targets[CLEAN].numpy()),
        "examples": by_method[run.default_method].examples,
        "choice": choice,
        "one_member": alone,
        "chosen": plan.chosen,
        "level": plan.experiment.evaluate.coverage,
        "target_names": list(data.likelihood.target_names),
        "mistakes": {method: one.mistakes for method, one in by_method.items()},
        "single": single_network(run, choice["method"] if choice and is_enough else None),
        "yardstick": curves.yardstick(run),
        "methods": {method: one.details for method, one in by_method.items()},
        "differences": list(comparing.differences(run)),
        "by_size": by_size,
        "by_draws": [row for method in run.methods for row in curves.by_draws(run, method)],
        "sweep": list(sweep(run)),
        "training": {
            phase: [folder.history(member, phase) for member in members[:CURVES]]
            for phase in plan.recipes
        },
        "surfaces": _surfaces(plan, folder, members[0]),
        "health": [finding._asdict() for finding in health.findings(run)],
        "unlearned": left_out(run),
    }
    analysis |= {"summarised": True} if plan.summarises else {}
    losses = {method: one.losses[CLEAN].float() for method, one in by_method.items()}
    return results, _plain(analysis), Losses(losses, run.item_sizes("test"), run.samples[CLEAN])


def _surfaces(plan: Plan, folder: RunFolder, member: int) -> dict[str, Any]:
    surfaces = {}
    for name in PLANES if plan.surface_points else ():
        if found := folder.read_surface(name, member):
            losses, plane = found
            grids = losses.T.reshape(len(SPLITS), len(plane["ys"]), -1).tolist()
            surfaces[name] = plane | dict(zip(SPLITS, grids, strict=True))
    return surfaces


def _plain(analysis: Analysis) -> Analysis:
    """Round numbers as in `results.csv`, and replace non-finite ones with None for valid JSON."""

    def number(text: str) -> float | None:
        return float(f"{value:.8g}") if math.isfinite(value := float(text)) else None

    return dict(json.loads(json.dumps(analysis), parse_float=number, parse_constant=number))
