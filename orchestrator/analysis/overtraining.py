"""Whether the members were trained well past their best, by their recorded validation curves."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from members.evaluation.resampling import log_mean
from orchestrator.analysis.finding import NEGLIGIBLE, Finding
from orchestrator.analysis.scores import ScoredRun
from orchestrator.conditions import VALIDATION
from orchestrator.methods import ANNEAL, METHODS, PRETRAIN

# A smaller rise in NLL is not "well past": it is 10% of the probability given to the truth.
LEAST_RISE = 0.1
# Curves are averaged over this share of their epochs, so that one lucky epoch is not their best.
SMOOTHING = 0.05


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


def overtrained(run: ScoredRun) -> Iterator[Finding]:
    """Judge the deep ensemble's training, or else pretraining: other phases are noisy by design."""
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
