"""Choose how long a table's network trains, and its weight decay, by a pilot on the training rows.

A noisy table is memorised within a few hundred steps and needs a strong prior. A precise one keeps
gaining for thousands of steps under a weak prior.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from members.data.batches import Vectors
from members.evaluation.calibration.temperature import bounded
from members.likelihoods import Likelihood, Predictive
from members.likelihoods.log_mixture import LogMixture
from members.nn.devices import one_thread
from members.seeds import derive_seed, seeded_generator
from members.training.schedules import spread
from members.training.stacking import Stack
from members.training.trainer import Loss, Recipe, Trainer

HELD_SHARE, MOST_HELD = 0.2, 2000
# The candidates are scored after these steps, each time by a mixture of some snapshots since the
# last. The pilot ends when `PATIENCE` scorings in a row bring no gain.
STOPS, SNAPSHOTS, PATIENCE = (70, 100, 150, 220, 330, 500, 750, 1100), 5, 2
# One wild row can make a standard error as large as any gap, so the gap has this bound in nats.
LARGEST_GAP = 0.15
# A table is precise if the errors are under this share of its targets' spread.
PRECISE = 0.1
# Such errors come from the noise of training, which moves a score by up to this many nats.
JITTER = 0.3


class Pilot(NamedTuple):
    """The best `precision`, and its best number of `steps`: None if it was still gaining."""

    precision: float
    steps: int | None


@one_thread()
def run_pilot(
    build: Callable[[], nn.Module],
    train: Vectors,
    likelihood: Likelihood,
    loss: Loss,
    lr: float,
    seed: int,
    precisions: Sequence[float],
    most_steps: int = STOPS[-1],
    replays: bool = False,
) -> Pilot:
    """Train a network at each precision, on the same batches, and score it on held-out rows.

    A precision is that of a Gaussian prior on each weight: the weight decay times the rows.
    """
    stops = [stop for stop in STOPS if stop <= most_steps] or [most_steps]
    order = train.shuffled(seeded_generator(seed, "pilot"))
    count = min(max(int(HELD_SHARE * train.rows), 1), MOST_HELD)
    held, kept = train.subset(order[:count]), train.subset(order[count:])
    recipe = Recipe(STOPS[-1], lambda _: lr, "adam", clip_norm=1.0, slack=None)
    shuffling = derive_seed(seed, "pilot")
    trainer = partial(Trainer, data=kept, recipe=recipe, seed=shuffling, loss=loss, replays=replays)
    stack = _Candidates([trainer(build()) for _ in precisions])
    stack.decays = torch.tensor(precisions) / kept.rows
    inputs, targets = held.batch(slice(None))
    labelled, steps, scores = likelihood.labelled(targets), stack.steps(), []
    weights = torch.ones(held.rows) if held.weights is None else held.weights / held.weights.mean()
    weights, is_precise = weights[labelled.nonzero()[:, 0]], False
    for stop in stops:
        snapshots = []
        for step in spread(range(max(stack.step, stop // 2), stop), SNAPSHOTS):
            while stack.step <= step:
                next(steps)
            with torch.no_grad():
                each = list(map(likelihood.predict, stack.outputs(inputs)))
                snapshots.append(torch.stack([one.log_prob(targets)[labelled] for one in each]))
        mixed = torch.stack(snapshots).logsumexp(dim=0).nan_to_num(-1e30).clamp_min(-1e30)
        scores.append(weights * (mixed if likelihood.predictive.discrete else bounded(mixed)))
        is_precise = is_precise or any(_is_precise(one, targets, weights) for one in each)
        at, best = _longest_of_the_best(torch.stack(scores), JITTER if is_precise else 0.0)
        # The few large targets of a skewed table may be learned long after the others.
        if at + PATIENCE < len(scores) and not (is_precise or isinstance(likelihood, LogMixture)):
            break
    return Pilot(precisions[best], None if stops[at] == stops[-1] else stops[at])


def _is_precise(prediction: Predictive, targets: Tensor, weights: Tensor) -> bool:
    """Whether the errors are tiny. `weights` has one number for each target that is not missing.

    A high density would be no sign of that: a mixture can put spikes on repeated values.
    """
    if prediction.discrete:
        return False
    variances = (targets - targets.nanmean(dim=0)).square().nanmean(dim=0)
    ratios = (prediction.errors(targets) / variances)[~targets.isnan()]
    varies = (variances > 0).expand_as(targets)[~targets.isnan()]
    return bool((weights * ratios)[varies].sum() < PRECISE**2 * weights[varies].sum())


def _longest_of_the_best(scores: Tensor, tie: float) -> tuple[int, int]:
    """Return the latest stop, and its weakest prior, within a standard error of the best score.

    `scores` has a log likelihood by stop, precision and row. Averaging over members repairs some
    overfitting, but no underfitting. A gap of up to `tie` nats never counts.
    """
    each = scores.flatten(0, 1)
    gaps = each[each.mean(dim=1).argmax()] - scores
    means, errors = gaps.mean(dim=2), gaps.std(dim=2, correction=0) / gaps.shape[2] ** 0.5
    is_close = means <= errors.clamp_max(LARGEST_GAP).clamp_min(tie)
    at = int(is_close.any(dim=1).nonzero().max())
    return at, int(is_close[at].nonzero().min())


class _Candidates(Stack):
    """A stack whose members differ in their weight decay, which follows clipping as in Adam."""

    decays: Tensor

    def _clip(self, limit: float) -> None:
        super()._clip(limit)
        for weight in self._weights.values():
            if weight.grad is not None:
                decays = self.decays.view(-1, *[1] * (weight.ndim - 1))
                weight.grad.addcmul_(weight.detach(), decays)
