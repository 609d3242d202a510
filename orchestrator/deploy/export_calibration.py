"""Fit an exported predictor's temperature, bounds, abstention and drift test on held-out rows."""

import sys
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from members import Predictor
from members.data.batches import Batches
from members.deploy import drift
from members.deploy.abstention import RiskCurve
from members.deploy.bundle import Bundle
from members.deploy.predictor import chunk_rows
from members.evaluation.calibration.temperature import bound_warning
from members.inference.draws import Masked
from members.likelihoods.averaging import Predictive, concatenate, mean_of, to_temper
from members.nn.devices import worker_numerics
from orchestrator.analysis.calibrating import HeldOut
from orchestrator.data import Dataset
from orchestrator.evaluator.refitting import refitted
from orchestrator.methods import METHODS
from orchestrator.planning.plan import Plan
from orchestrator.planning.refits import Refit, refits_of, split_column, stored_refits
from orchestrator.store.runs import RunFolder


def all_refits(
    folder: RunFolder,
    plan: Plan,
    data: Dataset,
    method: str,
    members: list[int],
    device: torch.device,
) -> dict[Refit, Predictive | None]:
    """Return the refits' predictions. Those that the run lacks are trained here, and not stored."""
    refits = refits_of(plan, data)
    found = stored_refits(plan, folder, refits, method, members)
    if missing := [refit for refit in refits if refit not in found]:
        print(f"Training {len(missing)} refit(s), to calibrate the bounds", file=sys.stderr)
    with worker_numerics(plan.experiment.resources.cpus_per_member):
        found |= {
            one: refitted(plan, data, one, members, [method], device)[method] for one in missing
        }
    return {refit: found[refit] for refit in refits}


def calibrated(
    predictor: Predictor,
    folder: RunFolder,
    plan: Plan,
    data: Dataset,
    refits: dict[Refit, Predictive | None],
    may_temper: bool,
) -> Bundle:
    """Add a temperature and calibration, fitted to the exported weights' validation outputs."""
    bundle, evaluate = predictor.bundle, plan.experiment.evaluate
    method = METHODS[bundle.about["method"]]
    rows = data.batches("validation", evaluate.batch_size)
    cast = Tensor.float if plan.network.takes_floats else lambda inputs: inputs
    pooled = bool(evaluate.pooled_temperature or not method.tempers)

    def predicted(split: str, as_one: bool) -> list[Predictive]:
        pairs, parts = data.batches(split, evaluate.batch_size), []
        batches = (Masked(cast(inputs), data.likelihood.labelled(y)) for inputs, y in pairs)
        while chunk := list(islice(batches, max(chunk_rows(bundle) // evaluate.batch_size, 1))):
            parts.append(to_temper(predictor.by_member(chunk), as_one))
        return list(map(concatenate, zip(*parts, strict=True)))

    validated = predicted("validation", pooled)
    optimism = folder.optimism(method.name, validated[0].target_shape[0] if validated else 0)
    column = split_column(data, plan.experiment.data.time)
    latest = None if column is None else (column, predicted("test", True)[0])
    tempers, cross_fits = bool(method.tempers), folder.calibration.cross_fits
    held = HeldOut(evaluate, data, validated, refits, optimism, tempers, latest, cross_fits)
    if not held.members:
        return replace(bundle, bounds=held.bounds)
    held = held.tempered_if_needed() if may_temper else held
    if held.tempers and not method.tempers:
        print(
            f"Held-out rows call for a temperature of {held.temperature:.3g}, which the predictor "
            f"applies; --method {method.name} exports without it",
            file=sys.stderr,
        )
    if warning := bound_warning(temperature := held.temperature):
        print(warning, file=sys.stderr)
    bundle = replace(bundle, temperature=temperature, pooled=pooled and held.tempers)
    bundle = replace(bundle, calibration=held.calibration, bounds=held.bounds)
    if held.data is not data and not data.likelihood.target_names:  # The folds' rows count too.
        bundle = replace(
            bundle, risks=RiskCurve.fit(held.prediction, held.targets, data.likelihood)
        )
    if not validated:
        return bundle
    prediction = mean_of(validated, temperature)
    targets = data.targets("validation", rows.batch_size)
    if data.likelihood.target_names:  # Whole rows, in their own units, as `predict` gives them.
        found = predictor.by_member([cast(inputs) for inputs, _ in rows])
        prediction = mean_of(to_temper(found, pooled), temperature)
        targets = torch.cat([values for _, values in rows])
    return _with_reference(bundle, rows, prediction, targets, data.sample("validation").groups)


def _with_reference(
    bundle: Bundle, rows: Batches, prediction: Predictive, targets: Tensor, groups: Tensor | None
) -> Bundle:
    """Add what abstention and the drift test need to know about the validation rows."""
    if prediction.target_shape[0] != rows.rows:  # Tokens or nodes are not independent rows.
        return bundle
    known = bundle.likelihood.labelled(targets).view(rows.rows, -1).all(dim=1)
    has_error = prediction.discrete or targets.ndim == 1  # Several units share no RMSE.
    if has_error and known.any() and not bundle.risks:
        risks = RiskCurve.fit(prediction[known], targets[known], bundle.likelihood)
        bundle = replace(bundle, risks=risks)
    if (form := bundle.preprocessing) is None:
        return bundle
    inputs = np.concatenate([drift.of_batch(form, inputs) for inputs, _ in rows])
    measures = drift.measured(inputs, prediction)
    count = None if groups is None else len(groups.unique())
    return replace(
        bundle, reference=drift.Reference.fit(drift.measure_names(form), measures, count)
    )
