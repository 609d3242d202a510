"""Fit a predictor's temperature, bounds, abstention and drift test on held-out rows."""

import sys
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch

from members.deploy import drift
from members.deploy.abstention import RiskCurve
from members.deploy.bundle import Bundle
from members.inference.draws import Masked, average_draws
from members.inference.summarising import Mix, Summaries
from members.likelihoods.averaging import Predictive, mean_of, to_temper
from members.nn.devices import worker_numerics
from orchestrator.actor.worker import Worker
from orchestrator.analysis.calibrating import HeldOut
from orchestrator.analysis.predictions import StoredPredictions
from orchestrator.conditions import CLEAN, VALIDATION, Condition
from orchestrator.data import Dataset
from orchestrator.deploy.fitted_draws import fitted
from orchestrator.evaluator.refitting import refitted
from orchestrator.evaluator.scoring import Refresh
from orchestrator.evaluator.summarising import SummarisePart, SummaryRequest
from orchestrator.methods import METHODS
from orchestrator.planning.refits import Refit, refits_of, split_column, stored_refits


class Calibrator:
    """Calibrates a run's methods from its stored predictions. `worker` computes what those lack."""

    def __init__(self, run: StoredPredictions, worker: Worker) -> None:
        self._run, self._worker, self._data = run, worker, run.data
        self._evaluate = run.experiment.evaluate

    def held_out(self, name: str, is_scored: bool) -> HeldOut:
        """`is_scored` says whether the run has the predictions that the exported draws give."""
        run, data, method = self._run, self._data, METHODS[name]
        if is_scored:
            held = run.calibrating(name)
            is_whole = len(held.refits) == len(self._refits)
            return held if is_whole else replace(held, refits=self._all_refits(name))
        validated = self._predicted(name, "validation") if data.rows("validation") else []
        column = split_column(data, run.experiment.data.time)
        latest = None if column is None else (column, mean_of(self._predicted(name, "test")))
        refits, optimism = self._all_refits(name), run.folder.optimism(name, run.validated)
        tempers, cross_fits = bool(method.tempers), run.folder.calibration.cross_fits
        return HeldOut(
            self._evaluate, data, validated, refits, optimism, tempers, latest, cross_fits
        )

    def calibrated(self, bundle: Bundle, name: str, held: HeldOut) -> Bundle:
        """Add all that held-out rows decide. The drift reference has only the uncertainties."""
        bundle = replace(bundle, bounds=held.bounds, reference=None)
        if not held.data.rows("validation"):
            return bundle
        return replace(
            bundle,
            temperature=held.temperature,
            pooled=self._pools(name) and held.tempers,
            calibration=held.calibration,
            risks=_risks(held) if _has_uncertainty(held) else None,
            reference=self._uncertainty_reference(name, held) if self._tests_drift else None,
        )

    def input_reference(self) -> drift.Reference | None:
        """Return the part of the drift reference that all methods share."""
        if not (self._tests_drift and (form := self._data.exported_preprocessing)):
            return None
        rows = self._data.batches("validation", self._evaluate.batch_size)
        measures = np.concatenate([drift.of_batch(form, inputs) for inputs, _ in rows])
        return drift.Reference.fit(form.drift_names, measures, self._groups)

    def _uncertainty_reference(self, name: str, held: HeldOut) -> drift.Reference:
        likelihood, prediction = self._data.likelihood, held.prediction[: self._run.validated]
        if not _has_uncertainty(held):  # Without cut points, only the inputs are tested.
            return drift.Reference(len(prediction.total), drift.UNCERTAINTIES, [[], []], [[], []])
        if lacks_targets(self._data):
            members = self._predicted(name, "validation", every_target=True)
            prediction = mean_of(members, held.temperature)
        count = len(likelihood.target_names) or 1
        # `predict` gives each target in its own units.
        each = (
            likelihood.in_own_units(at, prediction[at::count], torch.empty(0))[0]
            for at in range(count)
        )
        measures = np.stack(list(map(drift.of_prediction, each))).mean(axis=0, dtype=np.float64)
        return drift.Reference.fit(drift.UNCERTAINTIES, measures.astype(np.float32), self._groups)

    @property
    def _tests_drift(self) -> bool:
        return bool(self._data.exported_preprocessing and self._data.rows("validation"))

    @cached_property
    def _groups(self) -> int | None:
        groups = self._data.sample("validation").groups
        return None if groups is None else len(groups.unique())

    @cached_property
    def _refits(self) -> list[Refit]:
        return refits_of(self._run.plan, self._data)

    def _pools(self, name: str) -> bool:
        return METHODS[name].pools(self._run.experiment)

    def _all_refits(self, name: str) -> dict[Refit, Predictive | None]:
        """Return the refits' predictions. Those that the run lacks are trained, and not stored."""
        plan, members, method = self._run.plan, self._run.members, METHODS[name].stored_as
        found = stored_refits(plan, self._run.folder, self._refits, method, members)
        if missing := [refit for refit in self._refits if refit not in found]:
            print(f"Training {len(missing)} refit(s), to calibrate the bounds", file=sys.stderr)
        with worker_numerics(plan.experiment.resources.cpus_per_member):
            for one in missing:
                each = refitted(plan, self._data, one, members, [method], self._worker.device)
                found[one] = each[method]
        of_refit = self._run.source.of_refit
        return {one: (own := found[one]) and of_refit(one, own) for one in self._refits}

    def _predicted(self, name: str, split: str, every_target: bool = False) -> list[Predictive]:
        """Predict the labelled targets, or else every one, as `to_temper` gives them."""
        plan, data, device = self._run.plan, self._data, self._worker.device
        if plan.summarises:
            return self._summarised(name, VALIDATION if split == "validation" else CLEAN)
        model = plan.predicting_network(0, device, self._worker.base)
        train = data.batches("train", plan.batch_size, device)
        everything = partial(torch.ones_like, dtype=torch.bool)
        mask_of = everything if every_target else data.likelihood.labelled

        def of_member(member: int) -> Predictive:
            posterior, keys = fitted(plan, self._run.folder, name, member, data, model)
            rows = data.batches(split, self._evaluate.batch_size, device)
            batches = (Masked(inputs, mask_of(targets)) for inputs, targets in rows)
            refresh = Refresh.of(train, plan.experiment, member)
            return average_draws(
                model,
                posterior,
                batches,
                keys,
                plan.scale(name),
                refresh,
                likelihood=data.likelihood,
            )

        return to_temper(map(of_member, self._run.members), self._pools(name))

    def _summarised(self, name: str, rows: Condition) -> list[Predictive]:
        plan, members = self._run.plan, self._run.members
        places = range(len(members))
        groups = [tuple(places)] if self._pools(name) else [(at,) for at in places]
        mixes = {str(some): Mix(some, "curve") for some in groups}
        request = SummaryRequest(METHODS[name].stored_as, members, plan.draws(name), [rows], mixes)
        tasks = (SummarisePart(plan, request, some) for some in request.parts(plan, self._data))
        parts = [part for task in tasks if (part := task.run(self._worker, print))]
        return list(Summaries.concatenate(parts).mixes.values())


def lacks_targets(data: Dataset) -> bool:
    """Whether validation rows lack some of their several targets.

    A run stores no prediction for a missing target, but the drift test needs one.
    """
    positions = data.positions("validation")
    cells = data.rows("validation") * len(data.likelihood.target_names)
    return positions is not None and len(positions) < cells


def _has_uncertainty(held: HeldOut) -> bool:
    """Summaries of members that are tempered one by one lack the uncertainty of their average."""
    return not held.prediction.total.isnan().any()


def _risks(held: HeldOut) -> RiskCurve | None:
    """Fit abstention on the rows that each have one target, or a whole set of labels."""
    likelihood, positions = held.source.likelihood, held.source.positions("validation")
    if positions is None:
        if len(held.targets) != held.data.rows("validation"):  # Tokens are not independent rows.
            return None
        return RiskCurve.fit(held.prediction, held.targets, likelihood)
    rows, count = positions[:, 0], len(likelihood.target_names)
    cells = (rows.bincount()[rows] == count).nonzero().view(-1, count)
    if not (likelihood.predictive.discrete and len(cells)):  # Several units share no RMSE.
        return None
    return RiskCurve.fit(held.prediction[cells], held.targets[cells], likelihood)
