"""Compute the table of results and the report's data from the stored predictions."""

import json
import math
from typing import Any

import pandas as pd

from orchestrator.analysis import curves, health
from orchestrator.analysis.choice import choose
from orchestrator.analysis.costs import Costs
from orchestrator.analysis.differences import differences
from orchestrator.analysis.equivalent import equivalents, yardstick
from orchestrator.analysis.examples import examples
from orchestrator.analysis.mistakes import mistakes, single_network
from orchestrator.analysis.predictions import StoredPredictions
from orchestrator.analysis.scores import COLUMNS, ScoresByMethod, score_method, sweep
from orchestrator.analysis.skill import Skill, skill_of
from orchestrator.analysis.unlearned import left_out, unlearned_on_validation
from orchestrator.conditions import CLEAN, VALIDATION
from orchestrator.data import Dataset
from orchestrator.data.dataset import digest_of
from orchestrator.evaluator.surfaces import PLANES, SPLITS
from orchestrator.methods import default_method
from orchestrator.planning.plan import Plan
from orchestrator.store.runs import Analysis, Losses, RunFolder

# Training curves are drawn for this many members.
CURVES = 8


def analyse(
    plan: Plan, data: Dataset, folder: RunFolder, members: list[int]
) -> tuple[pd.DataFrame, Analysis, Losses]:
    """Return the rows of `results.csv`, the analysis, and the losses that `compare` pairs."""
    predictions, costs = StoredPredictions(plan, data, folder, members), Costs(plan, data)
    methods = plan.experiment.ensemble.methods
    by_method: ScoresByMethod = {}
    analysis: Analysis = {
        "members": members,
        "targets": digest_of(predictions.targets[CLEAN].numpy()),
    }
    wrong, skills = {}, {}
    for method in methods:
        by_method[method], whole = score_method(predictions, costs, method)
        wrong[method] = mistakes(predictions, whole)
        if held := predictions.spans.get(VALIDATION):
            by_target = data.rows_by_target("validation")
            skills[method] = skill_of(whole[held], predictions.targets[VALIDATION], by_target)
        if method == default_method(methods):
            analysis["examples"] = examples(predictions, whole, method)
    by_size = [row for method in methods for row in curves.by_size(predictions, method)]
    rows = [row for one in by_method.values() for row in one.rows]
    results = pd.DataFrame([*rows, *equivalents(predictions, by_size)], columns=COLUMNS)
    analysis |= {
        "choice": _choice(predictions, costs, by_method, skills),
        "chosen": plan.chosen,
        "level": plan.experiment.evaluate.coverage,
        "target_names": list(data.likelihood.target_names),
        "mistakes": wrong,
        "single": single_network(predictions, costs),
        "yardstick": yardstick(predictions),
        "methods": {method: one.details for method, one in by_method.items()},
        "differences": differences(predictions, by_method),
        "by_size": by_size,
        "by_draws": [row for method in methods for row in curves.by_draws(predictions, method)],
        "sweep": sweep(predictions, costs),
        "training": {
            phase: [folder.history(member, phase) for member in members[:CURVES]]
            for phase in plan.recipes
        },
        "surfaces": _surfaces(plan, folder, members[0]),
        "health": [finding._asdict() for finding in health.findings(predictions, by_method)],
        "unlearned": left_out(by_method),
    }
    losses = {method: one.losses[CLEAN].float() for method, one in by_method.items()}
    return (
        results,
        _plain(analysis),
        Losses(losses, predictions.item_sizes("test"), predictions.samples[CLEAN]),
    )


def _choice(
    predictions: StoredPredictions,
    costs: Costs,
    by_method: ScoresByMethod,
    skills: dict[str, Skill],
) -> dict[str, Any] | None:
    """Return None without validation rows, since test rows must not choose."""
    losses = {
        method: one.validation_losses
        for method, one in by_method.items()
        if one.validation_losses is not None
    }
    if not losses:
        return None
    # At scale 0 these are one method, which should go by its plainer name.
    for drawn, mean in (("multiswag", "multiswa"), ("multiswag_temp", "multiswa_temp")):
        if predictions.plan.scale(drawn) == 0 and {drawn, mean} <= losses.keys():
            losses[drawn] = losses[mean]
    spent = {method: (costs.passes(method), costs.epochs(method) or 0) for method in losses}
    sizes = predictions.item_sizes("validation")
    return choose(
        losses, sizes, spent, unlearned_on_validation(skills), predictions.samples[VALIDATION]
    )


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
