"""Choose which rows to pass to a person, for a wanted error (Geifman and El-Yaniv, 2017)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from members.errors import InputError
from members.evaluation.calibration.adaptive import HALF_LIFE
from members.likelihoods import Likelihood, Predictive

# The error of the rows that are kept is bounded from above with this confidence.
CONFIDENCE = 0.9
MOST_THRESHOLDS = 200
# Thresholds lie at least this many rows apart, or their bounds would give away single rows' errors.
ROWS_APART = 10
# The bound on a mean of squared errors is a normal approximation, which needs this many rows.
LEAST_ROWS = 30


class Threshold(NamedTuple):
    """A cut at the uncertainty `score`: the share of rows `kept`, and a `bound` on their error."""

    score: float
    kept: float
    bound: float

    def marks(self, prediction: Predictive) -> Tensor:
        """Return whether each row is too uncertain to be answered, or unlike training."""
        marks = row_scores(prediction) > self.score
        return marks if prediction.outside is None else marks | prediction.outside.any(dim=1)


@dataclass(frozen=True)
class RiskCurve:
    """Error against the share of rows kept: a `Threshold` for each of some rising scores.

    It is measured on `rows` validation rows. The error is the share of wrong rows, or for
    regression the RMSE in the target's units. After an update, `recent` has each threshold's error
    on the latest rows, which must be within the wanted error too.
    """

    rows: int
    thresholds: Sequence[Sequence[float]]
    recent: Sequence[float] = ()

    @classmethod
    def fit(cls, prediction: Predictive, targets: Tensor, likelihood: Likelihood) -> Self:
        scores = row_scores(prediction).double().numpy()
        errors = _worst(prediction.errors(targets)).double().numpy()[scores.argsort()]
        ordered = np.sort(scores)
        ranks = np.linspace(0, len(scores) - 1, MOST_THRESHOLDS).round().astype(int)
        kept = _apart(np.searchsorted(ordered, ordered[ranks], side="right"))
        kept = kept if prediction.discrete else kept[kept >= LEAST_ROWS]
        # Cut halfway to the next score, so that rounding cannot move tied rows across a cut.
        cuts = (ordered[kept - 1] + ordered[np.minimum(kept, len(scores) - 1)]) / 2
        bounds = (_share_bounds if prediction.discrete else _mean_bounds)(errors, kept)
        shown = (float(likelihood.from_mean(bound)) for bound in bounds.tolist())
        found = zip(cuts.tolist(), (kept / len(scores)).tolist(), shown, strict=True)
        return cls(len(scores), list(map(list, found)))

    def updated(self, prediction: Predictive, targets: Tensor) -> Self:
        """Move each threshold's recent error towards that of the fresh rows that it would keep."""
        if not self.thresholds:
            return self
        cuts, shares, bounds = np.array(self.thresholds).T
        scores = row_scores(prediction).double().numpy()
        errors = _worst(prediction.errors(targets)).double().numpy()[scores.argsort()]
        kept = np.searchsorted(np.sort(scores), cuts, side="right")
        fresh = np.append(0, errors.cumsum())[kept] / np.maximum(kept, 1)
        # A strict threshold sees few of the rows, but must adapt as soon as the others.
        faded = 0.5 ** (kept / shares / HALF_LIFE)
        power = 1 if prediction.discrete else 2
        mean = faded * np.power(self.recent or bounds, power) + (1 - faded) * fresh
        return replace(self, recent=(mean ** (1 / power)).tolist())

    def at_least(self, other: "RiskCurve | None") -> "RiskCurve | None":
        """Raise each threshold's bound to another curve's for the same share of kept rows."""
        if not (self.thresholds and other and other.thresholds):
            return other
        (cuts, shares, bounds), theirs = np.array(self.thresholds).T, np.array(other.thresholds).T
        floors = np.interp(shares, theirs[1], np.maximum(theirs[2], other.recent or 0))
        raised = np.column_stack([cuts, shares, np.maximum(bounds, floors)])
        return replace(self, thresholds=raised.tolist())

    def at(self, error: float) -> Threshold:
        """Return the threshold that keeps the most rows within the wanted error.

        Raise if the validation rows allow none. If only the recent rows forbid it, keep no row.
        """
        thresholds = [Threshold(*one) for one in self.thresholds]
        if not thresholds:
            raise InputError(f"{self.rows} validation rows are too few; it needs {LEAST_ROWS}")
        if (least := min(one.bound for one in thresholds)) > error:
            raise InputError(
                f"the {self.rows:,} validation rows show no error as low as {error:g}, even among "
                f"the most certain; ask for {1.005 * least:.3g} or more, or train with more "
                "validation rows"
            )
        pairs = zip(thresholds, self.recent or [0.0] * len(thresholds), strict=True)
        within = [one for one, recent in pairs if max(one.bound, recent) <= error]
        return within[-1] if within else Threshold(-1.0, 0.0, 0.0)  # No uncertainty is negative.


def check_error(error: Any, is_share: bool) -> None:
    is_number = isinstance(error, Real) and not isinstance(error, bool)
    if not (is_number and 0 < float(error) < (1 if is_share else np.inf)):
        wanted = "a share of wrong answers, such as 0.05" if is_share else "an RMSE above 0"
        raise InputError(f"it takes {wanted}; got {error!r}")


def row_scores(prediction: Predictive) -> Tensor:
    """Return each row's uncertainty. A row with several targets has that of its least certain."""
    return _worst(prediction.rejection_scores())


def _apart(counts: np.ndarray) -> np.ndarray:
    """Thin out rising counts of rows, from the last one down, until they are `ROWS_APART`."""
    kept = [counts[-1]]
    for count in counts[::-1]:
        if ROWS_APART <= count <= kept[-1] - ROWS_APART:
            kept.append(count)
    return np.array(kept[::-1])


def _worst(values: Tensor) -> Tensor:
    return values.flatten(1).amax(dim=1) if values.ndim > 1 else values


def _share_bounds(errors: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """The one-sided bound of Clopper and Pearson (1934) on the first `kept` rows' error rate."""
    from scipy.special import betaincinv

    wrong = errors.cumsum()[kept - 1]
    return np.where(wrong < kept, betaincinv(wrong + 1, np.maximum(kept - wrong, 1), CONFIDENCE), 1)


def _mean_bounds(errors: np.ndarray, kept: np.ndarray) -> np.ndarray:
    mean, square = (one.cumsum()[kept - 1] / kept for one in (errors, errors**2))
    deviation = np.sqrt(np.maximum(square - mean**2, 0) / (kept - 1))
    return mean + NormalDist().inv_cdf(CONFIDENCE) * deviation
