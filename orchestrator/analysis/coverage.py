"""Health checks for conformal regions that fall short: for a class, a target, or in later rows."""

from collections.abc import Iterator

import torch

from members.evaluation.calibration.conformal import least_rows
from members.likelihoods.multilabel import OUTCOMES
from members.likelihoods.scores import Score
from orchestrator.analysis.finding import Finding, listed
from orchestrator.analysis.scores import ScoredRun
from orchestrator.conditions import CLEAN
from orchestrator.methods import METHODS

# Coverage is reported if it is this far below its level, and its whole interval is below it.
SHORTFALL = 0.1
# A class with fewer test rows shows too little: one miss among three is outside the interval.
LEAST_TESTED = 10
MORE_ROWS = "Raise data.validation_fraction, or lower evaluate.coverage."


def by_class(run: ScoredRun) -> Iterator[Finding]:
    """Name the classes or labels whose test rows are covered far too seldom."""
    likelihood, evaluate = run.likelihood, run.experiment.evaluate
    if not likelihood.predictive.discrete:
        return
    method, labels = run.default_method, bool(likelihood.target_names)
    rows, metric = "rows", "conformal_coverage"
    if labels:
        rows, metric = "present", "conformal_coverage_present"
    short = sorted(
        (scores[metric].value, f"{scores[metric].value:.0%} for '{name}'")
        for name, scores in run.by_method[method].details["breakdown"].items()
        if scores[rows].value >= LEAST_TESTED and _falls_short(scores[metric], evaluate.coverage)
    )
    if short:
        where = "where the label is present" if labels else "of a class"
        yield Finding(
            "class_coverage",
            f"The {100 * evaluate.coverage:g}% conformal sets of {METHODS[method].label} cover far "
            f"fewer of the test rows {where}: {listed([text for _, text in short])}.",
            "Raise data.validation_fraction, and check that validation and test rows are alike."
            if evaluate.class_conditional is not False
            else "Run `multiswag evaluate` with --set evaluate.class_conditional=true, which "
            "covers each class at the price of larger sets.",
        )


def few_rows(run: ScoredRun) -> Iterator[Finding]:
    """Name the classes and targets that have too few validation rows for a threshold."""
    held_out = run.calibrating(run.default_method)
    data, evaluate = held_out.data, held_out.evaluate
    names, least = data.likelihood.target_names, least_rows(evaluate.coverage)
    needs = f"Conformal prediction at {100 * evaluate.coverage:g}% needs {least} validation rows"
    if (rows := len(held_out.targets) if held_out.members else 0) < least:
        yield Finding("few_rows", f"{needs}, and there are {rows}.", MORE_ROWS)
        return
    counts = zip(names, map(len, data.rows_by_target("validation")), strict=True)
    if few := [f"'{name}' has {count}" for name, count in counts if count < least]:
        finding = f"{needs} of each target, and {listed(few)}, so it is left out for those."
        yield Finding("few_rows", finding, MORE_ROWS)
    if not data.likelihood.predictive.discrete or evaluate.class_conditional is False:
        return
    classes = [f"'{name}'" for name in data.likelihood.classes]
    classes = [f"{name} {one}" for name in classes for one in OUTCOMES] if names else classes
    each = [held_out.targets[rows] for rows in data.rows_by_target("validation")]
    each, size = (each, 2) if each else ([held_out.targets], len(classes))
    counts = zip(classes, torch.cat([one.bincount(minlength=size) for one in each]), strict=True)
    few = [f"{name} has {int(count)}" for name, count in counts if count < least]
    if few and (evaluate.class_conditional or names or len(few) == 1):
        yield Finding(
            "few_class_rows",
            f"{needs} of each class, and {listed(few)}. Such a class is put in every set, which "
            "covers it, but can never rule it out.",
            f"{MORE_ROWS} With evaluate.class_conditional = false, sets are smaller and cover only "
            "on average over the classes.",
        )


def drift(run: ScoredRun) -> Iterator[Finding]:
    """Check that what was calibrated on earlier rows holds for the latest."""
    method, level = run.default_method, run.experiment.evaluate.coverage
    if not (column := run.experiment.data.time):
        return
    for _, _, _, *key, value, low, high in run.by_method[method].rows:
        if key == [*CLEAN, "conformal_coverage"] and _falls_short(Score(value, low, high), level):
            yield Finding(
                "drift",
                f"Conformal prediction at {100 * level:g}% covers {value:.0%} of the test rows for "
                f"{METHODS[method].label}: by '{column}', the latest rows are unlike the earlier "
                "ones.",
                "Expect as much of future rows, and train again often. A season is told from a "
                "trend only if it recurs in the training rows.",
            )


def _falls_short(score: Score, level: float) -> bool:
    value, _, high = score
    return value is not None and high is not None and value < level - SHORTFALL and high < level
