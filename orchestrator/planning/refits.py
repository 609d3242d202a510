"""Plan refits: the ensemble trained again on some training rows, to be scored on the others.

Folds give a small table enough held-out rows to calibrate on. A backtest holds out the latest rows
of a column of dates, to show whether bounds hold for later ones.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from members.data.preprocessing.columns import Date
from members.evaluation.calibration.conformal import least_rows
from members.likelihoods import Predictive
from members.seeds import derive_seed
from orchestrator.data import Dataset
from orchestrator.data.dataset import digest_of
from orchestrator.data.splits import RowNumbers
from orchestrator.data.tables.loading import TableData
from orchestrator.methods import METHODS
from orchestrator.planning.plan import Plan
from orchestrator.store.runs import RunFolder

FOLDS = 5
# With `data.time`, each fold is a block of this share of the rows, and trains on those before it.
BLOCK_SHARE, MOST_BLOCKS = 0.15, 3
# A backtest holds out this share of the rows, and scores at most so many of them.
LATEST_SHARE, MOST_TESTED = 0.25, 4000
MOST_BACKTESTS = 3
# Columns of dates that correlate this strongly, as an order's and its delivery's do, move together.
TOGETHER = 0.9
# A random fold trains on fewer rows than the predictor, so its errors are larger: by about this
# share for a table of up to this many training rows, and less with the cube root of more.
PESSIMISM, SMALL_ROWS = 0.08, 100


@dataclass(frozen=True, eq=False)
class Refit:
    """`trained` and `held` are rows of the training split.

    `shrinkage` turns the size of its errors into that of the predictor's. A backtest has its
    input's `column`. It also predicts some `earlier` rows, which it trained on, to find a trend.
    """

    name: str
    trained: RowNumbers
    held: RowNumbers
    column: int | None = None
    shrinkage: float = 1.0
    earlier: RowNumbers = field(default_factory=lambda: np.arange(0))

    @property
    def predicted(self) -> RowNumbers:
        return np.concatenate([self.held, self.earlier])

    def data_from(self, data: Dataset) -> TableData:
        """Return data whose test split is `predicted`. Rows repeat, so epochs keep their steps.

        In a backtest, the `earlier` rows get the last time that was trained on, as later dates do.
        """
        assert isinstance(data, TableData)
        found = data.resplit(
            train={"train": np.resize(self.trained, data.rows("train"))},
            validation={"validation": np.arange(data.rows("validation"))},
            test={"train": self.predicted},
        )
        for at in () if self.column is None else _moving_with(data, self.column):
            times, last = time_feature(found, at, "test"), time_feature(found, at).max()
            times[len(self.held) :] = last
            if isinstance(column := data.preprocessing.columns[at], Date) and column.clamped:
                times[:] = times.clip(max=last)
        return found

    def horizon(self, data: Dataset) -> float:
        """Return how far a backtest looks ahead, in widths of its column's range."""
        assert isinstance(data, TableData) and self.column is not None
        times = time_feature(data, self.column)
        return float((times.max() - times[self.trained].max()) / np.ptp(times))

    def calendar(self, data: Dataset) -> np.ndarray:
        """Return the features of a backtest's column for `predicted`, such as the season.

        The first is the time, in widths of its range.
        """
        assert isinstance(data, TableData) and self.column is not None
        features = data.splits["train"][0][:, data.preprocessing.spans[self.column]]
        found = features[self.predicted].astype(np.float64)
        found[:, 0] /= np.ptp(features[:, 0])
        return found


def refits_of(plan: Plan, data: Dataset) -> list[Refit]:
    """Plan the folds and backtests of a table in memory that multiswag trains from scratch."""
    experiment = plan.experiment
    is_ours = plan.portable and not (experiment.own_training or experiment.model.starts_trained)
    if not isinstance(data, TableData) or data.STREAMED or not is_ours or plan.frozen:
        return []
    groups = data.samples["train"].groups
    groups = np.arange(data.rows("train")) if groups is None else groups
    generator = np.random.default_rng(derive_seed(experiment.seed, "refits"))
    numbers = generator.permutation(groups.max() + 1)[groups] % FOLDS
    if experiment.data.time:  # The rows are in order of time.
        firsts = np.unique(groups, return_index=True)[1][groups]
        numbers = ((len(groups) - 1 - firsts) // max(BLOCK_SHARE * len(groups), 1)).astype(int)
    found, rows = [], data.rows("validation")
    pessimism = PESSIMISM * min(SMALL_ROWS / len(groups), 1) ** (1 / 3)
    shrinkage = 1.0 if experiment.data.time else 1 - pessimism
    for fold in range(MOST_BLOCKS if experiment.data.time else FOLDS):
        held = np.flatnonzero(numbers == fold)
        trained = np.flatnonzero(numbers > fold if experiment.data.time else numbers != fold)
        if rows < experiment.evaluate.calibration_rows and len(held) and len(trained) > 1:
            trained, held = generator.permutation(trained), _by(groups, held)
            found.append(Refit(f"fold-{fold}", trained, held, shrinkage=shrinkage))
            rows += len(held)
    least = least_rows(experiment.evaluate.coverage)
    if rows < least:  # There is no threshold for a backtest to test.
        return found
    for column in list(_columns_of_time(data, experiment.data.time))[:MOST_BACKTESTS]:
        times = time_feature(data, column)
        is_latest = times > np.quantile(times, 1 - LATEST_SHARE, method="lower")
        generator = np.random.default_rng(derive_seed(experiment.seed, "backtest", column))
        trained, held = (
            generator.permutation(np.flatnonzero(one)) for one in (~is_latest, is_latest)
        )
        if len(held) >= least:
            held, earlier = (_by(groups, one[:MOST_TESTED]) for one in (held, trained))
            found.append(Refit(f"latest-{column}", trained, held, column, earlier=earlier))
    return found


def refit_basis(
    plan: Plan, folder: RunFolder, refit: Refit, method: str, members: Sequence[int]
) -> dict[str, Any]:
    """Return what a refit's prediction depends on, to detect when it is out of date."""
    phase = METHODS[method].phase.name
    return {
        "rows": digest_of(refit.predicted),
        "posteriors": [folder.checksum(member, phase) for member in members],
        "draws": [plan.draws(method), plan.scale(method), plan.experiment.swag.window],
    }


def stored_refits(
    plan: Plan, folder: RunFolder, refits: list[Refit], method: str, members: Sequence[int]
) -> dict[Refit, Predictive | None]:
    """Return the predictions that are stored and up to date. None is that of a diverged refit."""
    found = {}
    for refit in refits:
        with suppress(KeyError):
            basis = refit_basis(plan, folder, refit, method, members)
            found[refit] = folder.read_refit(refit.name, method, basis)
    return found


def time_feature(data: TableData, column: int, split: str = "train") -> np.ndarray:
    """Return a view of the feature that grows with that column, which is its first."""
    return data.splits[split][0][:, data.preprocessing.spans[column].start]


def split_column(data: Dataset, time: str | None) -> int | None:
    """Return the position of `data.time` among the inputs, if it is one."""
    columns = data.preprocessing.columns if isinstance(data, TableData) and time else ()
    named = (at for at, one in enumerate(columns) if one.name.casefold() == str(time).casefold())
    return next((at for at in named if columns[at].quantities), None)


def _columns_of_time(data: TableData, time: str | None) -> Iterator[int]:
    """Yield `data.time` if it is an input, and then the columns of dates that end latest."""
    columns = list(enumerate(data.preprocessing.columns))
    if (named := split_column(data, time)) is not None:
        yield named
    # A column of times of day alone spans little more than one day.
    dates = [(one.high, at) for at, one in columns if isinstance(one, Date) and one.high > 2]
    yield from (at for _, at in sorted(dates, reverse=True) if at != named)


def _moving_with(data: TableData, column: int) -> list[int]:
    """Return that column, and the columns of dates that rise with it."""
    columns, times = data.preprocessing.columns, time_feature(data, column)
    dates = (at for at, one in enumerate(columns) if isinstance(one, Date) and at != column)
    together = (at for at in dates if np.corrcoef(times, time_feature(data, at))[0, 1] > TOGETHER)
    return [column, *together]


def _by(groups: RowNumbers, rows: RowNumbers) -> RowNumbers:
    """Sort rows so that each group's are together."""
    return rows[groups[rows].argsort(kind="stable")]
