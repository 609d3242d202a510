"""Signs that a run's uncertainty or its comparison should not be trusted, each with a remedy."""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from members.evaluation import resampling
from members.evaluation.calibration.temperature import is_flawless
from members.evaluation.resampling import jackknife, jackknife_subsets, log_mean
from members.files import each_loaded
from members.likelihoods.averaging import mean_of
from orchestrator.analysis import coverage, extremes
from orchestrator.analysis.finding import NEGLIGIBLE, Finding, listed
from orchestrator.analysis.scores import ScoredRun
from orchestrator.analysis.unlearned import unlearned, unlearned_targets
from orchestrator.conditions import CLEAN, VALIDATION
from orchestrator.methods import ANNEAL, METHODS, PRETRAIN, SWAG
from orchestrator.settings.experiment import LOOP_SETTINGS
from orchestrator.store.phases import with_retrain_advice

# A smaller rise in NLL is no overtraining: it is 10% of the probability given to the truth.
LEAST_RISE = 0.1
# Curves are averaged over this share of their epochs, so that one lucky epoch is not their best.
SMOOTHING = 0.05
# The minimum standard deviation of the snapshots, relative to the norm of the weights.
LEAST_MOVEMENT = 0.003
# Limits on how far the NLL of one draw, and of the draws' average, may exceed the mean weights'.
DRAW_EXCESS, AVERAGE_EXCESS = 0.25, 0.05
# The minimum share of the ensemble's uncertainty that comes from disagreement between members.
LEAST_DISAGREEMENT = 0.002

IN_OWN_TRAINING = "Make the like change in your own training, which does not read such settings."


def findings(run: ScoredRun) -> Iterator[Finding]:
    """Yield what every check finds: first in the data, then in training, then in the scores."""
    of_learning = unlearned, unlearned_targets
    of_training = _overtrained, _little_movement, _wide_draws, _few_snapshots, _identical_members
    of_counts = _few_draws, _flawless, _few_test_rows
    of_extremes = extremes.outliers, extremes.temperatures, extremes.conformal_width
    of_coverage = coverage.drift, coverage.by_class, coverage.few_rows
    for check in (_of_the_data, *of_learning, *of_training, *of_counts, *of_extremes, *of_coverage):
        for one in check(run):
            if run.experiment.own_training and any(key in one.remedy for key in LOOP_SETTINGS):
                one = one._replace(remedy=f"{one.remedy} {IN_OWN_TRAINING}")
            yield one


def _of_the_data(run: ScoredRun) -> Iterator[Finding]:
    """Report the problems that were found while the data was loaded."""
    for finding, remedy in run.data.cautions:
        yield Finding("extreme_values", finding, remedy)
    for check, leak in run.data.leaks.items():
        yield Finding(check, *leak)


class Peak(NamedTuple):
    """The best `epoch`, from 1, and the members' mean validation NLL there and at the end."""

    epoch: int
    best: float
    last: float


def earlier_peak(curves: Tensor, row_noise: float = 0.0) -> Peak | None:
    """Return the curves' lowest point, if they end above it by more than noise and `LEAST_RISE`.

    `curves` has a validation NLL by member and epoch. `row_noise` is how far another choice of
    validation rows might move the rise.
    """
    if (epochs := curves.shape[1]) < 3:
        return None
    width, mean = math.ceil(SMOOTHING * epochs), curves.mean(dim=0)
    smooth = mean.unfold(0, width, 1).mean(dim=1)
    at = int(smooth.argmin())
    # A second difference takes out the trend, and has six times an epoch's variance. The median
    # ignores the steep start, and is 0.67 standard deviations.
    jitter = float(mean.diff(n=2).abs().median()) / (0.67 * math.sqrt(6))
    # Three standard errors, since the best is the lowest of many.
    noise = math.hypot(3 * jitter * math.sqrt(2 / width), row_noise)
    peak = Peak(at + width // 2 + 1, float(smooth[at]), float(smooth[-1]))
    return peak if peak.last - peak.best > max(LEAST_RISE, noise) else None


def _overtrained(run: ScoredRun) -> Iterator[Finding]:
    """Check the validation curves for members that were trained well past their best.

    It judges the deep ensemble's training, or else pretraining: other phases are noisy by design.
    """
    if not run.validated or PRETRAIN not in run.plan.recipes:
        return
    phases = [name for name in (PRETRAIN, ANNEAL) if name in run.plan.recipes]
    curves = [
        [one.get("validation_nll") for name in phases for one in run.folder.history(member, name)]
        for member in run.members
    ]
    epochs = sum(run.plan.recipes[name].epochs for name in phases)
    if not (curves := [one for one in curves if len(one) == epochs and None not in one]):
        return
    method = "deep_ensemble" if "deep_ensemble" in run.plan.scored else run.default_method
    rows, sample = run.spans[VALIDATION], run.samples[VALIDATION]
    each = torch.stack([log_mean(one.each[rows], one.shares) for one in run.scored(method)], 1)
    # The rows' losses at the best epoch are not kept, so the last ones stand in for the noise.
    peak = earlier_peak(torch.tensor(curves), sample.half_width(each.mean(dim=1)) or math.inf)
    # Averaging repairs some overfitting. If it repairs all, shorter training may be no better.
    if not peak or -float(sample.mean(log_mean(each))) <= peak.best + NEGLIGIBLE:
        return
    finding = (
        f"{METHODS[method].label}: its members were trained well past their best. Their validation "
        f"NLL was {peak.best:.3g} around epoch {peak.epoch}, and {peak.last:.3g} after {epochs}."
    )
    nll = {name: float(sample.mean(one)) for name, one in run.validation_losses().items()}
    if nll[best := min(nll, key=nll.__getitem__)] <= peak.best + NEGLIGIBLE:
        finding += f" {METHODS[best].label} makes up for it, so its lead may be overstated."
        remedy = (
            "To compare the methods fairly, let `multiswag tune` search train.epochs, "
            "train.final_lr and train.weight_decay."
        )
    else:
        first = math.ceil(2 * peak.epoch / 3)
        later = min(max(peak.epoch - first, 2), run.experiment.swag.epochs)
        remedy = (
            f"Run it into a new folder with train.epochs = {first} and swag.epochs = {later}, or "
            "with a higher train.weight_decay."
        )
    yield Finding("overtrained", finding, remedy)


def _little_movement(run: ScoredRun) -> Iterator[Finding]:
    # A rate that validation rows preferred to higher ones is no fault.
    if SWAG not in run.plan.recipes or "swag.lr" in run.plan.chosen:
        return
    stored = run.folder.open_posterior(run.members[0], SWAG).lazy
    with with_retrain_advice():
        spread = sum(float(variance.sum()) for _, variance in each_loaded(stored.variance))
        means = each_loaded({name: stored.mean[name] for name in stored.sampled})
        size = sum(float(mean.abs().square().sum()) for _, mean in means)
    if stored.variance and (movement := math.sqrt(spread / (size or 1))) < LEAST_MOVEMENT:
        lr = run.experiment.swag.lr
        yield Finding(
            "still",
            f"The weights hardly moved at the constant learning rate (by {movement:.2%} of their "
            "size), so SWA has little to average and SWAG's draws are nearly one network.",
            f"Raise swag.lr from {lr:g}, or let `multiswag tune` choose it."
            if lr
            else "Raise swag.lr.",
        )


def _wide_draws(run: ScoredRun) -> Iterator[Finding]:
    rows = _held_out_rows(run)
    for method in run.methods:
        if METHODS[method].tempers or not (mean_method := METHODS[method].mean_method):
            continue
        mean = fmean(-float(one.each[rows].mean()) for one in run.scored(mean_method))
        single, averaged = torch.tensor(
            [
                [-one.each[rows].mean(), -log_mean(one.each[rows]).mean()]
                for one in run.scored(method)
            ]
        ).mean(0)
        if single > mean + DRAW_EXCESS and averaged > mean + AVERAGE_EXCESS:
            yield Finding(
                "wild_draws",
                f"{METHODS[method].label}: draws are far worse than the mean weights. A member's "
                f"NLL is {mean:.3g} at its mean, {single:.3g} for one draw, and {averaged:.3g} "
                "with its draws averaged.",
                METHODS[method].wide_draws_remedy,
                (method,),
            )


def _few_snapshots(run: ScoredRun) -> Iterator[Finding]:
    plan = run.plan
    if (
        "multiswag" in run.methods
        and plan.snapshots
        and plan.scale("multiswag") != 0
        and plan.chosen.get("swag.window") in (None, plan.snapshots)
        and plan.rank < (asked := plan.experiment.swag.rank)
    ):
        batches = run.data.batches("train", plan.batch_size)
        steps = plan.experiment.swag.epochs * len(batches)
        more = f"Set swag.snapshot_every = {steps // asked}" if steps >= asked else "Train longer"
        yield Finding(
            "few_snapshots",
            f"There are {plan.rank} snapshots, too few for rank {asked}.",
            f"{more}, or lower swag.rank.",
        )


def _identical_members(run: ScoredRun) -> Iterator[Finding]:
    if len(run.members) < 2:
        return
    method, rows = run.default_method, _held_out_rows(run)
    each = (one.prediction[rows].to(torch.float64) for one in run.scored(method))
    totals = [float(one.total.mean()) for one in each]
    total = float(run.source.average(method, rows).total.mean())
    if total and (between := max(1 - fmean(totals) / total, 0)) < LEAST_DISAGREEMENT:
        started = run.experiment.model.checkpoints
        faster = "" if "swag.lr" in run.plan.chosen else ", or raise swag.lr"
        yield Finding(
            "copies",
            f"The members are near copies: {between:.2%} of their uncertainty lies between them, "
            "so more members add next to nothing.",
            f"Start each from its own checkpoint{faster}."
            if started
            else "Lower ensemble.members to save the cost; for more variety, lower "
            "train.weight_decay or choose a larger network.",
        )


def _few_draws(run: ScoredRun) -> Iterator[Finding]:
    """Check whether the luck of the draws moves a validation NLL enough to sway the choice."""
    losses = run.validation_losses()
    nll = {method: float(run.samples[VALIDATION].mean(one)) for method, one in losses.items()}
    if len(nll) < 2:
        return
    samples, uncertain = run.experiment.evaluate.samples, []
    sampled = [name for name in nll if METHODS[name].is_random and run.plan.scale(name) != 0]
    for method in sampled if samples > 1 else ():
        gap = abs(nll[method] - min(value for name, value in nll.items() if name != method))
        bias, error = jackknife(run.nll_of_draws(method, VALIDATION, jackknife_subsets(samples)))
        if (noise := abs(bias) + 2 * error) > max(gap, NEGLIGIBLE):
            uncertain.append(f"{METHODS[method].label} by {noise:.2g}")
    if uncertain or (sampled and samples == 1):
        moved = f"of {listed(uncertain)}" if uncertain else "by an unknown amount"
        yield Finding(
            "few_draws",
            f"With {samples} draw(s) per member, other draws could move the validation NLL "
            f"{moved}.",
            f"Run `multiswag evaluate` with --set evaluate.samples={max(4 * samples, 20)}.",
        )


def _flawless(run: ScoredRun) -> Iterator[Finding]:
    flawless = [
        METHODS[method].label
        for method in run.methods
        if METHODS[method].tempers
        and is_flawless(mean_of(run.source.on_validation(method)), run.targets[VALIDATION])
    ]
    if flawless:
        yield Finding(
            "flawless",
            f"The {run.validated:,} validation rows hold no mistake, so they say little about the "
            f"right temperature for {listed(flawless)}.",
            "Raise data.validation_fraction.",
        )


def _few_test_rows(run: ScoredRun) -> Iterator[Finding]:
    items = len(run.item_sizes("test"))
    least = resampling.least_items(run.samples[CLEAN])
    unit = "groups" if run.experiment.data.group else "items"
    if items < least and len(run.methods) > 1:
        yield Finding(
            "few_test_rows",
            f"An interval on a test difference needs {least} {unit}, and there are {items}.",
            "Test on more, or compare over seeds or folds with `multiswag repeat`.",
        )


def _held_out_rows(run: ScoredRun) -> slice:
    """Return the validation rows, or the clean test rows if there are none."""
    return run.spans.get(VALIDATION, run.spans[CLEAN])
