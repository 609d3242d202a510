"""One method's scores at each ensemble size, and further analysis of the whole ensemble."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from members import Calibration
from members.evaluation import selective
from members.evaluation.calibration import beta, beta_levels, conformal, has_betas
from members.evaluation.metrics import METRICS, nll
from members.likelihoods.averaging import Predictive, mean_of
from members.likelihoods.scores import Sample, Score
from orchestrator.analysis.breakdown import breakdown
from orchestrator.analysis.costs import Costs
from orchestrator.analysis.predictions import StoredPredictions
from orchestrator.analysis.skill import Skill, skill_of
from orchestrator.conditions import CLEAN, VALIDATION, Condition
from orchestrator.evaluator.scoring import LEAST_LOG
from orchestrator.methods import branching_at

COLUMNS = ["method", "members", "samples", "shift", "severity", "metric", "value", "low", "high"]
# The points at which the risk and coverage curves are stored.
SHARES = np.linspace(0.02, 1, 50)

Named = Iterable[tuple[str, Score]]


class MethodScores(NamedTuple):
    """`rows` go into results.csv. `losses` and `errors` are the whole ensemble's, by test row.

    `validation_losses` are cross-fitted, and None without validation rows.
    """

    rows: list[tuple[Any, ...]]
    losses: dict[Condition, Tensor]
    errors: dict[Condition, Tensor]
    details: dict[str, Any]
    skill: Skill
    validation_losses: Tensor | None = None


ScoresByMethod = dict[str, MethodScores]


def score_method(
    predictions: StoredPredictions, costs: Costs, method: str
) -> tuple[MethodScores, Predictive]:
    """Score the first 1, 2, 3, ... members. Also return the prediction of all members."""
    rows: list[tuple[Any, ...]] = []
    metrics = METRICS[predictions.likelihood.task]

    def keep(condition: Condition, scores: Named) -> None:
        start = (method, size, predictions.plan.draws(method), *condition)
        rows.extend((*start, metric, *score) for metric, score in scores)

    for size, whole in enumerate(predictions.ensembles(method), 1):
        parts = {one: whole[span] for one, span in predictions.spans.items()}
        for one in predictions.tested:
            scored, sample = (parts[one], predictions.targets[one]), predictions.samples[one]
            keep(one, ((name, f(*scored, sample=sample)) for name, f in metrics.items()))
        keep(CLEAN, _validation_nll(predictions, whole))
        values = {
            "training_epochs": None if (epochs := costs.epochs(method)) is None else size * epochs,
            "forward_passes": size * costs.passes(method),
            "temperature": predictions.temperature(method, size),
        }
        keep(CLEAN, ((name, Score(value)) for name, value in values.items() if value is not None))

    held_out = predictions.calibrating(method)
    calibration = held_out.calibration
    for one, part in parts.items():
        if one in predictions.tested:
            keep(one, _conformal(predictions, one, part, calibration))
        if one not in (CLEAN, VALIDATION):
            keep(one, _detection(predictions, parts, one))
    levels = beta_levels(parts[CLEAN], predictions.targets[CLEAN])
    if has_betas(whole):
        keep(CLEAN, _wasserstein(calibration, levels))

    tested = {one: (parts[one], predictions.targets[one]) for one in predictions.tested}
    losses = {one: -part.log_prob(y).clamp_min(LEAST_LOG) for one, (part, y) in tested.items()}
    errors = {one: part.errors(y) for one, (part, y) in tested.items()}
    details: dict[str, Any] = {"beta_cases": {shape: len(found) for shape, found in levels.items()}}
    details["breakdown"] = breakdown(predictions, parts[CLEAN], calibration)
    skill = skill_of(*tested[CLEAN], predictions.data.rows_by_target("test"))
    details |= _curves(tested, predictions.samples)
    details["later_dates"] = [
        {"column": predictions.data.preprocessing.names[at]} | one._asdict()  # type: ignore[union-attr]
        for at, one in held_out.bounds.later.items()
    ]
    validated = len(predictions.targets.get(VALIDATION, ()))
    cross_fitted = held_out.scores.nll[:validated] if validated else None
    return MethodScores(rows, losses, errors, details, skill, cross_fitted), whole


def sweep(predictions: StoredPredictions, costs: Costs) -> list[dict[str, Any]]:
    """MultiSWAG's scores on clean rows at each branchout."""
    plan, rows = predictions.plan, []
    for point, sampled in plan.sweep.items():
        name = "multiswag" if sampled == plan.sampled else branching_at(point)
        whole = mean_of(one.prediction for one in predictions.scored(name))
        part, targets = whole[predictions.spans[CLEAN]], predictions.targets[CLEAN]
        metrics, scores = METRICS[predictions.likelihood.task], {}
        for metric in (*predictions.likelihood.main_metrics, *metrics.keys() & {"ece_log"}):
            scores[metric] = metrics[metric](part, targets, sample=predictions.samples[CLEAN])
        scores |= _validation_nll(predictions, whole)
        if has_betas(whole):
            scores |= _wasserstein(
                predictions.calibrating(name).calibration, beta_levels(part, targets)
            )
        cost = {"forward_passes": len(predictions.members) * costs.passes(name)}
        rows.append({"branchout": point} | cost | {key: one.value for key, one in scores.items()})
    return rows


def _validation_nll(predictions: StoredPredictions, whole: Predictive) -> Named:
    if VALIDATION in predictions.targets:
        held = whole[predictions.spans[VALIDATION]], predictions.targets[VALIDATION]
        yield "validation_nll", nll(*held, predictions.samples[VALIDATION])


def _conformal(
    predictions: StoredPredictions, condition: Condition, part: Predictive, calibration: Calibration
) -> Named:
    targets, sample = predictions.targets[condition], predictions.samples[condition]
    if not calibration.by_target:
        return conformal.region_scores(part, targets, calibration.limit, sample).items()
    rows = predictions.data.rows_by_target(condition.split("test"))
    return conformal.pooled_scores(part, targets, calibration.by_target, rows, sample).items()


def _detection(
    predictions: StoredPredictions, parts: dict[Condition, Predictive], other: Condition
) -> Named:
    def by_row(condition: Condition, kind: str) -> Any:
        """A row of several targets has the mean of their uncertainties."""
        values = getattr(parts[condition], kind)
        positions = predictions.data.positions(condition.split("test"))
        if values is None or positions is None:
            return values
        rows = Sample(groups=positions[:, 0])
        return rows.by_group(values) / rows.by_group(torch.ones_like(values))

    for suffix, kind in (("", "total"), ("_epistemic", "epistemic")):
        ours, theirs = by_row(CLEAN, kind), by_row(other, kind)
        for name, measure in (("auroc", selective.auroc), ("fpr95", selective.fpr95)):
            yield name + suffix, Score(None if ours is None else measure(ours, theirs))


def _wasserstein(calibration: Calibration, levels: dict[str, beta.Floats]) -> Named:
    for shape in beta.SHAPES:
        found, knots = levels.get(shape, np.empty(0)), calibration.maps.get(shape)
        before = after = None
        if len(found) >= beta.LEAST_CASES:
            before = beta.wasserstein(found)
            after = beta.wasserstein(beta.recalibrated(found, knots)) if knots else None
        yield f"wasserstein_{shape}", Score(before)
        yield f"wasserstein_{shape}_calibrated", Score(after)


def _curves(
    tested: dict[Condition, tuple[Predictive, Tensor]], samples: dict[Condition, Sample]
) -> dict[str, Any]:
    """Return the risk and calibration curves of each condition, in the order of `results.csv`."""
    curves = []
    for condition, (part, targets) in tested.items():
        risks = selective.risks(part, targets, sample := samples[condition])
        kept = sample[selective.rejection_order(part)].shares(len(risks)).cumsum(0).numpy()
        found: dict[str, Any] = condition._asdict()
        found["risk"] = risks[kept.searchsorted(SHARES - 1e-9)].tolist()
        curves.append(found | part.calibration_curves(targets, torch.tensor(SHARES), sample))
    return {"shares": SHARES.tolist(), "conditions": curves}
