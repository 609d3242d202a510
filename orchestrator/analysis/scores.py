"""Score each method: at each ensemble size, and in more detail with all its members."""

import math
from collections.abc import Iterator
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from members import Calibration
from members.evaluation.calibration import beta, beta_levels
from members.evaluation.metrics import METRICS, LabelledRows, auroc, fpr95, risk_curve
from members.likelihoods import Predictive
from members.likelihoods.classification import MOST_RANKED, ranking_score
from members.likelihoods.ranking import average_precision, roc_auc
from members.likelihoods.scores import PLAIN, Score, WeightsAndGroups, share_score
from orchestrator.analysis.examples import examples
from orchestrator.analysis.finding import CONFIDENT
from orchestrator.analysis.predictions import StoredPredictions
from orchestrator.analysis.skill import Skill, skill_of
from orchestrator.conditions import CLEAN, OOD, SECOND_TEST, VALIDATION, Condition
from orchestrator.evaluator.scoring import LEAST_LOG
from orchestrator.methods import METHODS, branching_at

COLUMNS = ["method", "members", "samples", "shift", "severity", "metric", "value", "low", "high"]
# The points at which the risk and coverage curves are stored.
SHARES = np.linspace(0.02, 1, 50)
# The metrics of each of several targets, and of each of several labels.
OF_TARGETS = ("nll", "rmse", "crps", "coverage", "width", "aleatoric_std", "epistemic_std")
OF_LABELS = ("nll", "accuracy", "ece")

Scores = dict[str, Score]


class MethodScores(NamedTuple):
    """`rows` go into results.csv. The others are of the whole ensemble.

    `losses` and `errors` have a value for each test row. `skills` are those on the clean rows, and
    on any validation rows. Only the run's default method has `examples`.
    """

    rows: list[tuple[Any, ...]]
    losses: dict[Condition, Tensor]
    errors: dict[Condition, Tensor]
    skills: dict[Condition, Skill]
    details: dict[str, Any]
    mistakes: list[dict[str, Any]]
    examples: dict[str, Any] | None


class ScoredRun(StoredPredictions):
    """A run's predictions together with each method's scores."""

    @cached_property
    def by_method(self) -> dict[str, MethodScores]:
        return {method: _score_method(self, method) for method in self.methods}

    def skills(self, condition: Condition = CLEAN) -> dict[str, Skill]:
        return {method: one.skills[condition] for method, one in self.by_method.items()}


def _score_method(run: StoredPredictions, method: str) -> MethodScores:
    rows: list[tuple[Any, ...]] = []

    def keep(condition: Condition, scores: Scores) -> None:
        start = (method, size, run.plan.draws(method), *condition)
        rows.extend((*start, metric, *score) for metric, score in scores.items())

    for size, whole in enumerate(run.source.ensembles(method, run.temperatures(method)), 1):
        parts = run.parts_of(whole)
        for one in run.tested:
            keep(one, {name: parts[one].score(name) for name in METRICS[run.likelihood.task]})
        if VALIDATION in parts:
            keep(CLEAN, {"validation_nll": parts[VALIDATION].score("nll")})
        values = run.costs.of(method, size) | {"temperature": run.temperature(method, size)}
        keep(CLEAN, {name: Score(value) for name, value in values.items() if value is not None})

    held_out, skills, clean = run.calibrating(method), {}, parts[CLEAN]
    for one, part in parts.items():
        by_target = run.data.rows_by_target(one.split("test"))
        if one in run.tested:
            keep(one, part.region_scores(held_out.calibration, by_target))
        if one in (CLEAN, VALIDATION):
            skills[one] = skill_of(part.prediction, part.targets, by_target)
        else:
            keep(one, _detection(run, whole, one))
    levels = beta_levels(clean.prediction, clean.targets)
    if whole.discrete:
        keep(CLEAN, _wasserstein(held_out.calibration, levels))

    losses, errors = {}, {}
    for one in run.tested:
        prediction, targets, _ = parts[one]
        losses[one] = -prediction.log_prob(targets).clamp_min(LEAST_LOG)
        errors[one] = prediction.errors(targets)
    details = {
        "beta_cases": {shape: len(found) for shape, found in levels.items()},
        "breakdown": dict(_breakdown(run, clean, held_out.calibration)),
        "shares": SHARES.tolist(),
        "conditions": [one._asdict() | _curves(parts[one]) for one in run.tested],
        "later_dates": [
            {"column": run.data.preprocessing.names[at]} | one._asdict()  # type: ignore[union-attr]
            for at, one in held_out.bounds.later.items()
        ],
    }
    shown = examples(run, clean.prediction, method) if method == run.default_method else None
    return MethodScores(rows, losses, errors, skills, details, _mistakes(run, parts), shown)


def sweep(run: StoredPredictions) -> Iterator[dict[str, Any]]:
    """Yield MultiSWAG's scores on clean rows at each branchout."""
    metrics = (*run.likelihood.main_metrics, *run.likelihood.metrics.keys() & {"ece_log"})
    for point, sampled in run.plan.sweep.items():
        name = "multiswag" if sampled == run.plan.sampled else branching_at(point)
        clean = run.average(name, CLEAN)
        scores = {metric: clean.score(metric) for metric in metrics}
        if run.validated:
            scores["validation_nll"] = run.average(name, VALIDATION).score("nll")
        if clean.prediction.discrete:
            levels = beta_levels(clean.prediction, clean.targets)
            scores |= _wasserstein(run.calibrating(name).calibration, levels)
        start = {"branchout": point, "forward_passes": len(run.members) * run.costs.passes(name)}
        yield start | {metric: score.value for metric, score in scores.items()}


def single_network(run: StoredPredictions, method: str | None) -> dict[str, Any]:
    """Average the scores of each member alone: without a `method`, of that with fewest draws."""
    method = method or min((one for one in METHODS if one in run.plan.scored), key=run.plan.draws)
    metrics, scores, wrong = run.likelihood.main_metrics[:2], [], []
    for alone in run.source.alone(method, run.temperature(method, 1)):
        parts = run.parts_of(alone)
        scores.append([parts[CLEAN].score(name).value for name in metrics])
        wrong.append(_mistakes(run, parts))
    means = dict(zip(metrics, map(fmean, zip(*scores, strict=True)), strict=True))
    mistakes = [
        same[0] | {"share": fmean(one["share"] for one in same)}
        for same in zip(*wrong, strict=True)
    ]
    return {"method": method, "scores": means | run.costs.of(method, 1), "mistakes": mistakes}


def confidently_wrong(
    prediction: Any, targets: Tensor | None, sample: WeightsAndGroups = PLAIN
) -> float:
    """Return the share of rows with a wrong class at `CONFIDENT`, or outside their 95% interval.

    `targets` is None for inputs of no known class, to which every answer is wrong.
    """
    if not prediction.discrete:
        return float(sample.mean((targets < prediction.lower) | (targets > prediction.upper)))
    is_sure = (prediction.rejection_scores() <= -math.log(CONFIDENT)).double()
    return float(sample.mean(is_sure if targets is None else is_sure * prediction.errors(targets)))


def _mistakes(run: StoredPredictions, parts: dict[Condition, LabelledRows]) -> list[dict[str, Any]]:
    """Return the share of confident mistakes on each of the test sets that open the report."""
    shown, found = [CLEAN], []
    if shifted := [one for one in run.tested if one.severity]:  # The first shift, at its heaviest.
        shown.append(max(one for one in shifted if one.shift == shifted[0].shift))
    # Among labels, "absent" is a right answer to an unknown input.
    shown += [SECOND_TEST, OOD] if run.likelihood.task == "classification" else [SECOND_TEST]
    for one in filter(run.targets.__contains__, shown):
        prediction, targets, sample = parts[one]
        share = confidently_wrong(prediction, None if one == OOD else targets, sample)
        found.append(one._asdict() | {"share": share})
    return found


def _detection(run: StoredPredictions, whole: Predictive, other: Condition) -> Scores:
    """Score how well uncertainty tells the rows of `other` from the clean ones."""

    def by_row(condition: Condition, kind: str) -> Any:
        values = getattr(whole[run.spans[condition]], kind)
        positions = run.data.positions(condition.split("test"))
        if values is None or positions is None:
            return values
        rows = WeightsAndGroups(groups=positions[:, 0])  # A row of several targets gets their mean.
        return rows.by_group(values) / rows.by_group(torch.ones_like(values))

    scores = {}
    for suffix, kind in (("", "total"), ("_epistemic", "epistemic")):
        ours, theirs = by_row(CLEAN, kind), by_row(other, kind)
        for name, measure in (("auroc", auroc), ("fpr95", fpr95)):
            scores[name + suffix] = Score(None if ours is None else measure(ours, theirs))
    return scores


def _wasserstein(calibration: Calibration, levels: dict[str, beta.Floats]) -> Scores:
    scores = {}
    for shape in beta.SHAPES:
        found, knots = levels.get(shape, np.empty(0)), calibration.maps.get(shape)
        before = after = None
        if len(found) >= beta.LEAST_CASES:
            before = beta.wasserstein(found)
            after = beta.wasserstein(beta.recalibrated(found, knots)) if knots else None
        scores[f"wasserstein_{shape}"] = Score(before)
        scores[f"wasserstein_{shape}_calibrated"] = Score(after)
    return scores


def _curves(rows: LabelledRows) -> dict[str, Any]:
    """Return the risk-coverage curve and the calibration curves."""
    risks, ordered = risk_curve(*rows)
    kept = ordered.shares(len(risks)).cumsum(0).numpy()
    curves = rows.prediction.calibration_curves(rows.targets, torch.tensor(SHARES), rows.sample)
    return {"risk": risks[kept.searchsorted(SHARES - 1e-9)].tolist(), **curves}


def _breakdown(
    run: StoredPredictions, clean: LabelledRows, calibration: Calibration
) -> Iterator[tuple[str, Scores]]:
    """Yield the scores of each label or target, or else of each of up to `MOST_RANKED` classes."""
    likelihood = run.likelihood
    for at, rows in enumerate(run.data.rows_by_target("test")):
        if len(rows):
            prediction, targets, sample = clean.subset(rows)
            own = LabelledRows(*likelihood.in_own_units(at, prediction, targets), sample)
            yield likelihood.target_names[at], _of_target(own, calibration.of_target(at))
    if not likelihood.target_names and 0 < len(likelihood.classes) <= MOST_RANKED:
        chosen = clean.prediction.top_class
        for at in clean.targets.unique().tolist():
            own = clean.subset(clean.targets == at)
            scores = {"rows": Score(len(own.targets)), "nll": own.score("nll")}
            scores |= _of_class(clean, at, chosen) | own.region_scores(calibration)
            yield likelihood.classes[at], scores


def _of_target(rows: LabelledRows, calibration: Calibration) -> Scores:
    metrics = OF_LABELS if rows.prediction.discrete else OF_TARGETS
    scores = {"rows": Score(len(rows.targets))} | {name: rows.score(name) for name in metrics}
    if not rows.prediction.discrete:
        return scores | rows.region_scores(calibration)
    present = rows.subset(rows.targets == 1)
    return {
        **scores,
        "present": Score(len(present.targets)),
        **_of_class(rows, 1, rows.prediction.top_class),
        **rows.region_scores(calibration),
        "conformal_coverage_present": present.region_scores(calibration)["conformal_coverage"],
    }


def _of_class(rows: LabelledRows, at: int, chosen: Tensor) -> Scores:
    """Score one class against all others. `chosen` has each row's top class."""

    def right_among(some: Tensor) -> Score:
        hits = torch.eq(chosen[some], rows.targets[some])
        return share_score(hits, rows.sample[some]) if len(hits) else Score(None)

    return {
        "recall": right_among(rows.targets == at),
        "precision": right_among(chosen == at),
        "roc_auc": ranking_score(roc_auc, *rows, at),
        "average_precision": ranking_score(average_precision, *rows, at),
    }
