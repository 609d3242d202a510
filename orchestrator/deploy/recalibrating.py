"""`multiswag calibrate`: write a predictor whose calibration is fitted on a file of fresh rows."""

from pathlib import Path

import numpy as np
import torch

from members import Predictor
from members.data.preprocessing.targets import encoded_targets
from members.deploy.bundle import Bundle
from members.deploy.fingerprint import keys_of
from members.deploy.recalibration import IN_DOUBT, FreshRows, adapted, has_target, refitted, widened
from members.errors import InputError, error_context
from members.likelihoods.averaging import concatenate
from orchestrator.data.dataset import as_tensor
from orchestrator.deploy.exporting import checked_out, export_predictor
from orchestrator.deploy.inputs import TableOptions, read_chunks


def calibrate(
    predictor: Predictor,
    source: Path,
    out: str,
    options: TableOptions,
    target: str | None = None,
    adaptive: bool = False,
    all_new: bool = False,
    abstain: float | None = None,
    format: str = "pytorch",
) -> list[str]:
    """Write the folder `out`, and return notes for the user. `adaptive` is `Predictor.update`.

    `all_new` is the user's word that the model trained on none of the rows.
    """
    checked_out(out, format)
    bundle, notes = predictor.bundle, list[str]()
    options.check(bundle)
    form, known = bundle.input_format, bundle.training_range
    predictions, truths, measures, excess, keys = [], [], [], [], []
    for chunk in read_chunks(bundle, source, options, notes, _target_names(bundle, target)):
        predictions.append(predictor.predict_encoded(inputs := as_tensor(chunk.encoded)))
        measures.append(form.drift_measures(inputs))
        excess += [known.excess(inputs)] if known else []
        with error_context(source):
            truths.append(encoded_targets(bundle.likelihood, chunk.targets, form.missing_codes))
        keys.append(keys_of(chunk.values, truths[-1].numpy()))
    with error_context(source):
        targets = torch.cat(truths)
        rows = FreshRows(concatenate(predictions), targets, torch.cat(excess) if known else None)
        if not (labelled := int(bundle.likelihood.labelled(targets).sum())):
            raise InputError("no row has a target")
        if bundle.fingerprint:
            bundle.fingerprint.refuse_trained(np.vstack(keys)[has_target(bundle, rows).numpy()])
        notes.append(f"Calibrated on {labelled:,} targets")
        if (old := bundle.calibration) and (held := old.held(*rows[:2])) is not None:
            notes[-1] += (
                f". The old {100 * old.coverage:g}% bounds held {held:.1%} of them; an empty bound "
                "holds none"
            )
        if adaptive:
            new = adapted(bundle, rows, all_new)
        else:
            new = (refitted if all_new else widened)(bundle, rows, np.vstack(measures))
    if not (all_new or adaptive):
        notes.append(f"No bound is narrowed, since {IN_DOUBT}")
    elif any(one.floors for one in (new.tracks or {}).values()):
        notes.append(f"A bound narrows only after it has had to widen, since {IN_DOUBT}")
    with error_context(f"with {source} as validation rows"):
        new = new.abstaining(bundle.abstain if abstain is None else abstain)
    export_predictor(predictor, out, format=format, bundle=new)
    return notes


def _target_names(bundle: Bundle, given: str | None) -> list[str]:
    if bundle.input_format.kind == "images":
        return ["folder"]
    if names := bundle.likelihood.target_names:
        if given:
            raise InputError(f"--target goes with one target, and this predictor has {len(names)}")
        return list(names)
    if not (name := given or bundle.about.get("target")):
        raise InputError("this predictor does not record its target's name: give it as --target")
    return [name]
