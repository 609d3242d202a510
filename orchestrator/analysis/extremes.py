"""Health checks for a few outlying rows that dominate a score, a temperature or an interval."""

from collections.abc import Iterator

from torch import Tensor

from members.evaluation import resampling
from members.evaluation.calibration import conformal
from members.evaluation.calibration.temperature import bound_warning, fit_temperature
from members.likelihoods.averaging import mean_of
from orchestrator.analysis.finding import Finding, listed
from orchestrator.analysis.scores import ScoredRun
from orchestrator.analysis.skill import outlying_errors
from orchestrator.conditions import CLEAN, SECOND_TEST, VALIDATION, Condition
from orchestrator.data import Dataset
from orchestrator.methods import METHODS

# Outliers are reported if they add this many nats to the NLL, and more than all other rows add.
ROW_EXCESS = 0.1
# Outliers are reported if they raise the RMSE, or the temperature, by this factor.
RMSE_FACTOR, TEMPERATURE_FACTOR = 2.0, 1.5
# A conformal threshold this many times the median score is reported. Gaussian errors give 3 at 95%.
THRESHOLD_FACTOR = 20.0
# Rows count as outliers only if there are at most this many, or at most this share.
FEW_ROWS, FEW_SHARE = 5, 0.05

TEST_SETS = {CLEAN: "test", SECOND_TEST: "second-test"}


def outliers(run: ScoredRun) -> Iterator[Finding]:
    """Yield at most one finding for each test set: about its NLL, or else its RMSE."""
    learned = [method for method, skill in run.skills().items() if skill.learned] or run.methods
    for condition in (one for one in TEST_SETS if one in run.targets):
        finding = _nll_finding(run, learned, condition)
        if not run.likelihood.predictive.discrete:
            finding = finding or _rmse_finding(run, learned, condition)
        if finding:
            yield Finding(
                "outlier",
                finding,
                "Look for faulty inputs or targets in those rows. If there are none, the model is "
                "too sure of rare cases: compare over folds with `multiswag repeat`.",
            )


def temperatures(run: ScoredRun) -> Iterator[Finding]:
    for method in (name for name in run.methods if METHODS[name].tempers):
        held, label = run.calibrating(method), METHODS[method].label
        members, targets, temperature = held.members, held.targets, held.temperature
        assert temperature
        if warning := bound_warning(temperature):
            yield Finding(
                "temperature_bound",
                f"{label}: {warning}",
                "Look for faulty validation rows and for members that learned nothing, or use a "
                "method without a temperature.",
                (method,),
            )
        outlying = _outlying_losses(run, -mean_of(members).log_prob(targets))
        if not 0 < outlying.sum() <= max(FEW_ROWS, FEW_SHARE * len(outlying)):
            continue
        others = targets[~outlying], held.data.sample("validation")[~outlying]
        without = fit_temperature([one[~outlying] for one in members], *others)
        if temperature > TEMPERATURE_FACTOR * without:
            yield Finding(
                "outlier",
                f"{_subject(held.data, VALIDATION, outlying)} the temperature of {label}: it is "
                f"{temperature:.3g}, and the other rows give {without:.3g}.",
                "Look for faulty inputs or targets in those rows.",
                (method,),
            )


def conformal_width(run: ScoredRun) -> Iterator[Finding]:
    """Check for a threshold set by an outlier: with few rows it is nearly their largest score."""
    if run.likelihood.predictive.discrete or not run.validated:
        return
    held = run.calibrating(method := run.default_method)
    limit = conformal.quantile(scores := held.scores.conformal, held.evaluate.coverage)
    # An interval within 3 deviations is not wide, however small the usual error is.
    if limit and limit > max(THRESHOLD_FACTOR * float(scores.median()), 3):
        yield Finding(
            "outlier",
            f"{_subject(held.data, VALIDATION, scores >= limit)} the conformal intervals of "
            f"{METHODS[method].label}: they reach {limit:.3g} standard deviations each way, and "
            f"the median row is off by {scores.median():.2g}.",
            "Look for faulty inputs or targets in those rows.",
        )


def _nll_finding(run: ScoredRun, methods: list[str], condition: Condition) -> str | None:
    affected = []
    for method in methods:
        losses = run.by_method[method].losses[condition]
        excess = (losses - losses.median()).clamp_min(0)
        rows = _outlying_losses(run, losses)
        if not rows.any() and len(losses) >= resampling.LEAST_ITEMS:
            rows[excess.argmax()] = True
        added = float(excess[rows].sum()) / len(losses)
        if added > max(ROW_EXCESS, float(excess.mean()) / 2):
            affected.append((added, METHODS[method].label, rows))
    if not affected:
        return None
    added, label, rows = max(affected, key=lambda one: one[0])
    return (
        f"{_subject(run.data, condition, rows)} the NLL of {len(affected)} method(s), "
        f"adding {added:.3g} to that of {label}."
    )


def _rmse_finding(run: ScoredRun, methods: list[str], condition: Condition) -> str | None:
    for method in methods:
        squared = run.by_method[method].errors[condition]
        rows = outlying_errors(squared)
        whole, rest = squared.mean().sqrt(), squared[~rows].mean().sqrt()
        if whole > RMSE_FACTOR * rest:
            return (
                f"{_subject(run.data, condition, rows)} the RMSE of "
                f"{METHODS[method].label}: it is {whole:.3g}, and {rest:.3g} on the other rows."
            )
    return None


def _outlying_losses(run: ScoredRun, losses: Tensor) -> Tensor:
    """Mark each row whose NLL is far above the median row's."""
    return losses - losses.median() > run.likelihood.predictive.outlier_nll


def _subject(data: Dataset, condition: Condition, rows: Tensor) -> str:
    """Return the start of a sentence, such as "1 of 90 test targets (line 7) decides"."""
    split = condition.split("test")
    found, positions = rows.nonzero().flatten().tolist(), data.positions(split)
    if positions is None:
        shown = [data.place(split, row) for row in found]
    else:
        names, cells = data.likelihood.target_names, positions[rows].tolist()
        shown = [f"{names[at]!r} in {data.place(split, row)}" for row, at in cells]
    return (
        f"{len(found):,} of {len(rows):,} {TEST_SETS.get(condition, 'held-out')} targets "
        f"({listed(shown)}) {'decides' if len(found) == 1 else 'decide'}"
    )
