"""Calibrate a method on held-out rows, for a run's report and for its exported predictor alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from members import Calibration
from members.deploy.bounds import Bounds, Later, reach_of
from members.evaluation.calibration.cross_fitting import (
    ENOUGH_ROWS,
    RowScores,
    cross_fitted_temperature,
)
from members.evaluation.calibration.temperature import fit_temperature
from members.likelihoods.averaging import Predictive, concatenate, mean_of
from members.likelihoods.multilabel import OUTCOMES
from orchestrator.analysis.backtests import TargetRows, Trend, by_target, later_dates, trend_of
from orchestrator.data import Dataset
from orchestrator.data.tables.loading import TableData
from orchestrator.planning.refits import Refit
from orchestrator.settings.sections import Evaluate


@dataclass(frozen=True)
class HeldOut:
    """A method's predictions for the rows that calibrate it: the validation rows, then the folds'.

    `validated` predicts the validation rows, as `to_temper` gives it, and is empty without any.
    `optimism` corrects their scores for the settings that they chose. If an input column split the
    rows by time, `latest` has its position and the members' average for the test rows. Those never
    calibrate, but show best how later dates fare. `cross_fits` is as in `CalibrationSteps`.
    """

    evaluate: Evaluate
    source: Dataset
    validated: list[Predictive]
    refits: Mapping[Refit, Predictive | None]
    optimism: RowScores | None
    tempers: bool
    latest: tuple[int, Predictive] | None = None
    cross_fits: bool = True

    @cached_property
    def _folds(self) -> dict[Refit, Predictive]:
        """A refit keeps only its members' average, so it cannot fit a temperature for each."""
        refits = self.refits.items() if len(self.validated) < 2 else ()
        return {refit: one for refit, one in refits if one and refit.column is None}

    @cached_property
    def data(self) -> Dataset:
        """Data whose validation split is all of these rows."""
        if not self._folds:
            return self.source
        assert isinstance(self.source, TableData)
        rows = {"validation": np.arange(self.source.rows("validation"))}
        rows["train"] = np.concatenate([refit.held for refit in self._folds])
        return self.source.resplit(validation=rows)

    @cached_property
    def members(self) -> list[Predictive]:
        if not self._folds:
            return self.validated
        parts = [*self.validated, *self._folds.values()]
        return [concatenate([one.to(torch.float64) for one in parts])]

    @cached_property
    def targets(self) -> Tensor:
        return self.data.targets("validation", self.evaluate.batch_size)

    @cached_property
    def temperature(self) -> float | None:
        if not self.tempers:
            return None
        return fit_temperature(self.members, self.targets, self.data.sample("validation"))

    @cached_property
    def prediction(self) -> Predictive:
        return mean_of(self.members, self.temperature)

    @cached_property
    def scores(self) -> RowScores:
        """Score each row as if only other rows had chosen the temperature and the settings."""
        if self.tempers:
            sizes = self.data.item_sizes("validation", self.evaluate.batch_size)
            sample = self.data.sample("validation")
            scores = cross_fitted_temperature(self.members, self.targets, sizes, sample)
        else:
            scores = RowScores.of(self.prediction, self.targets)
        for column, gaps in zip(scores, self.optimism or (), strict=False):
            column[: len(gaps)] += gaps
        start = self.validated[0].target_shape[0] if self.validated else 0
        for refit, one in () if self.prediction.discrete else self._folds.items():
            scores.conformal[start : start + one.target_shape[0]] *= refit.shrinkage
            start += one.target_shape[0]
        return scores

    @cached_property
    def calibration(self) -> Calibration:
        coverage, by_class = self.evaluate.coverage, self.evaluate.class_conditional
        if not self.members:
            return Calibration(coverage, None, {})
        held, scores = self.prediction, self.scores.conformal
        if not self.cross_fits:
            scores = held.conformal_scores(self.targets)
        likelihood = self.source.likelihood
        names = OUTCOMES if likelihood.target_names else likelihood.classes
        classes = len(names) if held.discrete and by_class is not False else 0
        return Calibration.fit(held, self.targets, coverage).with_scores(
            scores, self.targets, classes, self.data.rows_by_target("validation"), not by_class
        )

    @cached_property
    def bounds(self) -> Bounds:
        likelihood, reach = self.source.likelihood, []
        if self.members and not likelihood.predictive.discrete:
            parts: Sequence[Any] = self.data.rows_by_target("validation") or [slice(None)]
            reach = [reach_of(self.scores.conformal[rows]) for rows in parts]
        return Bounds(reach, self._later())

    def _later(self) -> dict[int, Later]:
        """Return what is known of each column's later dates."""
        data, trends = self.source, {}
        found: dict[int, Later | None] = {}
        if data.origin and isinstance(data, TableData):  # Its members have seen all old dates.
            names = data.preprocessing.names
            found = {names.index(name): one for name, one in data.origin.later.items()}
        calibration = self.calibration, self.data.rows("validation")

        def tested(rows: Dataset, prediction: Predictive) -> list[TargetRows]:
            return list(by_target(rows, mean_of([prediction], self.temperature)))

        # Where time split the rows, the future begins only after the held-out ones.
        ahead = (data.rows("validation") + data.rows("test")) / data.rows("train")
        split, latest = self.latest or (None, None)
        for refit, one in self.refits.items():
            if one and (column := refit.column) is not None:
                horizon = refit.horizon(data) + (ahead if column == split else 0)
                targets, rows = tested(refit.data_from(data), one), len(refit.held)
                trends[column] = trend_of(targets, rows, torch.from_numpy(refit.calendar(data)))
                found[column] = later_dates(targets, rows, *calibration, horizon, trends[column])
        if split is not None and latest:
            targets, trend = tested(data, latest), trends.get(split, Trend())
            last = later_dates(targets, data.rows("test"), *calibration, 2 * ahead, trend)
            if last and (last.drifts or last.rows >= ENOUGH_ROWS):
                found[split] = last
        return {column: one for column, one in found.items() if one}

    def tempered_if_needed(self) -> "HeldOut":
        """Add a temperature if it lowers the cross-fitted NLL by more than a standard error."""
        if self.tempers or self.data.rows("validation") < ENOUGH_ROWS:
            return self
        other, sample = replace(self, tempers=True), self.data.sample("validation")
        return other if other.scores.beats(self.scores, sample) else self
