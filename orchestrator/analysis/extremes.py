"""The health checks for a few extreme rows that decide a score, a temperature or an interval."""

from collections.abc import Iterator

import torch
from torch import Tensor

from members.evaluation import resampling
from members.evaluation.calibration import conformal
from members.evaluation.calibration.temperature import bound_warning, fit_temperature
from members.likelihoods.averaging import Predictive, mean_of
from orchestrator.analysis.finding import Finding, listed
from orchestrator.analysis.predictions import StoredPredictions
from orchestrator.analysis.scores import MethodScores
from orchestrator.analysis.skill import wild_errors, wild_losses
from orchestrator.conditions import CLEAN, SECOND_TEST, VALIDATION, Condition
from orchestrator.methods import METHODS, default_method

# In nats: what a few rows may add to the NLL, if they also add more than all other bad rows.
ROW_EXCESS = 0.1
# By what factor a few rows may raise the RMSE, and move a temperature.
RMSE_FACTOR, TEMPERATURE_FACTOR = 2.0, 1.5
# A conformal threshold as a multiple of the median score. For Gaussian errors at 95% it is 3.
THRESHOLD_FACTOR = 20.0
# Beyond both this many rows and this share of them, they are the rule and no exception.
FEW_ROWS, FEW_SHARE = 5, 0.05

TEST_SETS = {CLEAN: "test", SECOND_TEST: "second-test"}


def outliers(predictions: StoredPredictions, judged: dict[str, MethodScores]) -> Iterator[Finding]:
    """One finding for each test set: on its NLL, or else on its RMSE."""
    learned = {method: one for method, one in judged.items() if one.skill.learned} or judged
    for condition in (one for one in TEST_SETS if one in predictions.targets):
        finding = _decided_nll(predictions, learned, condition)
        if not predictions.likelihood.predictive.discrete:
            finding = finding or _decided_rmse(predictions, learned, condition)
        if finding:
            yield Finding(
                "outlier",
                finding,
                "Look for faulty inputs or targets in those rows. If there are none, the model is "
                "too sure of rare cases: compare over folds with `multiswag repeat`.",
            )


def temperatures(
    predictions: StoredPredictions, judged: dict[str, MethodScores]
) -> Iterator[Finding]:
    for method in (name for name in judged if METHODS[name].tempers):
        heat = predictions.temperature(method, len(predictions.members))
        label = METHODS[method].label
        assert heat
        if warning := bound_warning(heat):
            yield Finding(
                "temperature_bound",
                f"{label}: {warning}",
                "Look for faulty validation rows and for members that learned nothing, or use a "
                "method without a temperature.",
            )
        members, targets = _on_validation(predictions, method), predictions.targets[VALIDATION]
        wild = wild_losses(-mean_of(members).log_prob(targets), predictions.likelihood)
        if not 0 < wild.sum() <= max(FEW_ROWS, FEW_SHARE * len(wild)):
            continue
        without = fit_temperature([one[~wild] for one in members], targets[~wild])
        if heat > TEMPERATURE_FACTOR * without:
            yield Finding(
                "outlier",
                f"{_subject(predictions, VALIDATION, wild)} the temperature of {label}: it is "
                f"{heat:.3g}, and the other rows give {without:.3g}.",
                "Look for faulty validation rows, or raise data.validation_fraction.",
            )


def conformal_width(
    predictions: StoredPredictions, judged: dict[str, MethodScores]
) -> Iterator[Finding]:
    """With few validation rows the threshold is their largest score, or nearly."""
    if predictions.likelihood.predictive.discrete or VALIDATION not in predictions.targets:
        return
    method, targets = default_method(list(judged)), predictions.targets[VALIDATION]
    heat = predictions.temperature(method, len(predictions.members))
    held = mean_of(_on_validation(predictions, method), heat)
    limit = conformal.threshold(held, targets, predictions.plan.experiment.evaluate.coverage)
    scores = held.conformal_scores(targets)
    # An interval within 3 deviations is not wide, however small the usual error is.
    if limit and limit > max(THRESHOLD_FACTOR * float(scores.median()), 3):
        yield Finding(
            "outlier",
            f"{_subject(predictions, VALIDATION, scores >= limit)} the conformal intervals of "
            f"{METHODS[method].label}: they reach {limit:.3g} standard deviations each way, and "
            f"the median row is off by {scores.median():.2g}.",
            "Look for faulty validation rows, or raise data.validation_fraction.",
        )


def _decided_nll(
    predictions: StoredPredictions, judged: dict[str, MethodScores], condition: Condition
) -> str | None:
    swayed = []
    for method, one in judged.items():
        losses = one.losses[condition]
        excess = (losses - losses.median()).clamp_min(0)
        rows = wild_losses(losses, predictions.likelihood)
        if not rows.any() and len(losses) >= resampling.LEAST_ITEMS:
            rows[excess.argmax()] = True
        added = float(excess[rows].sum()) / len(losses)
        if added > max(ROW_EXCESS, float(excess.mean()) / 2):
            swayed.append((added, METHODS[method].label, rows))
    if not swayed:
        return None
    added, label, rows = max(swayed, key=lambda one: one[0])
    return (
        f"{_subject(predictions, condition, rows)} the NLL of {len(swayed)} method(s), adding "
        f"{added:.3g} to that of {label}."
    )


def _decided_rmse(
    predictions: StoredPredictions, judged: dict[str, MethodScores], condition: Condition
) -> str | None:
    for method, one in judged.items():
        squared = one.errors[condition]
        rows = wild_errors(squared)
        whole, rest = squared.mean().sqrt(), squared[~rows].mean().sqrt()
        if whole > RMSE_FACTOR * rest:
            return (
                f"{_subject(predictions, condition, rows)} the RMSE of {METHODS[method].label}: "
                f"it is {whole:.3g}, and {rest:.3g} on the other rows."
            )
    return None


def _on_validation(predictions: StoredPredictions, method: str) -> list[Predictive]:
    """Each member's prediction, copied so that its other rows do not stay in memory."""
    span = predictions.spans[VALIDATION]
    rows = torch.arange(span.start, span.stop)
    return [one.prediction[rows] for one in predictions.scored(method)]


def _subject(predictions: StoredPredictions, condition: Condition, rows: Tensor) -> str:
    """A sentence's start, such as "2 of 90 test targets (4.5 and 7) decide"."""
    targets, classes = predictions.targets[condition][rows].tolist(), predictions.likelihood.classes
    shown = [repr(classes[at]) for at in targets] if classes else [f"{one:g}" for one in targets]
    return (
        f"{len(targets):,} of {len(rows):,} {TEST_SETS.get(condition, 'validation')} targets "
        f"({listed(list(dict.fromkeys(shown)))}) {'decides' if len(targets) == 1 else 'decide'}"
    )
