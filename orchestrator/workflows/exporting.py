"""Export a trained run as a predictor's folder, with the same draws as the run's evaluation."""

import os
import sys
import tempfile
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from members import Predictor
from members.ambient import default_state
from members.data.batches import Batches
from members.data.preprocessing.columns import Text
from members.data.preprocessing.tables import TableFormat
from members.deploy import drift
from members.deploy.abstention import RiskCurve, check_error
from members.deploy.bundle import MANIFEST, Bundle, base_file, weight_files
from members.deploy.predictor import WORKER_BYTES, chunk_rows
from members.errors import DamagedError, DivergedError, InputError, error_context
from members.evaluation.calibration.temperature import bound_warning
from members.files import Tensors
from members.inference.draws import Masked, WeightDistribution, exported_draws
from members.likelihoods.averaging import Predictive, concatenate, mean_of, to_temper
from members.nn.models import device_of
from members.nn.precision import without_tf32
from members.onnx import MODEL_FILE, check_exportable
from orchestrator import locations
from orchestrator.analysis.calibrating import HeldOut
from orchestrator.data import Dataset
from orchestrator.data.custom.loading import MisleadingDataError
from orchestrator.evaluation.scoring import Refresh
from orchestrator.execution.devices import device_named
from orchestrator.execution.numerics import worker_numerics
from orchestrator.execution.refitting import refitted
from orchestrator.locations import Address
from orchestrator.methods import METHODS, default_method
from orchestrator.methods.interface import MemberContext
from orchestrator.planning.building import make_plan
from orchestrator.planning.loading import data_of
from orchestrator.planning.plan import NOT_PORTABLE, Plan
from orchestrator.planning.probing.dry_run import dry_run_notes
from orchestrator.planning.refits import Refit, refits_of, stored_refits
from orchestrator.report.verdict import recommended, unlearned_in
from orchestrator.settings.experiment import Overrides
from orchestrator.store.phases import open_base, with_retrain_advice
from orchestrator.store.runs import RunFolder
from orchestrator.version import __version__

FORMATS = ("pytorch", "onnx")


@default_state()
def export(
    run: Address,
    out: str | os.PathLike[str],
    *,
    method: str | None = None,
    overrides: Overrides = (),
    device: str | torch.device | None = None,
    abstain: float | None = None,
    format: str = "pytorch",
) -> Path:
    """Write the folder `out`, which `members.Predictor.load` opens, and return its path.

    `method` is one that the run trained, or "best" for the one that its verdict recommends; by
    default multiswag, or else its first. Unless it is named, it gets a temperature if held-out rows
    show that it needs one.
    `overrides` may change what `multiswag evaluate` could, such as `evaluate.samples` or the
    data's path.
    `device` is cpu, cuda or cuda:N; by default a GPU if one works, unless the run was set to CPUs.
    `abstain` is the wanted error rate, or RMSE, of the rows that the predictor does not mark.
    With `format="onnx"`, the folder also gets `model.onnx`, which needs only an ONNX runtime.
    """
    folder, out = RunFolder(run), _checked(out, format)
    if (kind := folder.record["kind"]) != folder.KIND:
        raise InputError(f"{run} holds a {kind}: run its best.toml, and export that run")
    experiment = folder.experiment.override(overrides).anchored(Path.cwd())
    with error_context("--device"):
        on_cpus = device is None and experiment.resources.gpus_per_member == 0
        device = device_named("cpu" if on_cpus else device)
    methods = experiment.ensemble.methods
    may_temper = method in (None, "best") and not folder.has_earlier_encoding
    method = recommended(folder) if method == "best" else method or default_method(methods)
    if method not in methods:
        raise InputError(f"the run has no method '{method}'; choose from {', '.join(methods)}")
    members = [m for m in range(experiment.ensemble.members) if m not in folder.failures]
    untrained = [m for m in members if folder.missing_phases(m, [METHODS[method].phase.name])]
    if untrained or len(members) < (experiment.ensemble.min_members or experiment.ensemble.members):
        listed = ", ".join(map(str, sorted([*untrained, *folder.failures])))
        raise InputError(f"{run} has members that are not trained ({listed}): finish it first")
    try:
        data = data_of(experiment, folder=folder)
    except MisleadingDataError as error:  # It spoils scores, but not the weights.
        assert error.data
        warnings.warn(str(error), stacklevel=3)
        data = error.data
    if abstain is not None:
        with error_context("--abstain"):
            check_error(abstain, data.likelihood.predictive.discrete)
    if format == "onnx":
        with error_context("--format onnx"):
            check_exportable(data.preprocessing)
    plan = make_plan(experiment, data, dry_run=False)
    plan = replace(plan, chosen=folder.record.get("chosen", {}))
    folder.check_same(plan.experiment, data.describe(), plan.sources)
    if not plan.portable:
        raise InputError(f"model.name: {NOT_PORTABLE}")
    try:
        dry_run_notes(plan.network, data, plan.experiment, plan.recipes)
    except InputError as error:  # It would stop a new run, but these weights are trained.
        warnings.warn(str(error), stacklevel=3)

    with suppress(DamagedError):  # The predictor does not need the analysis.
        if folder.record["evaluated"] and method in unlearned_in(folder.read_analysis()):
            warning = f"The run's health checks found that {method} learned nothing; see its report"
            print(warning, file=sys.stderr)

    with _new_folder(out) as partial:
        with without_tf32(device):
            bundle = _write_weights(partial, folder, plan, data, method, members, device)
            refits = _refits(folder, plan, data, METHODS[method].stored_as, members, device)
            predictor = Predictor(partial.joinpath, True, None, device, bundle, WORKER_BYTES)
            bundle = _calibrated(predictor, folder, plan, data, refits, may_temper)
        _write_description(partial, bundle.abstaining(abstain), format)
    return out


@default_state()
def export_predictor(
    predictor: Predictor,
    out: str | os.PathLike[str],
    *,
    abstain: float | None = None,
    format: str = "pytorch",
) -> Path:
    """Write a loaded predictor's folder, without its run. The options are those of `export`."""
    out, bundle = _checked(out, format), predictor.bundle.abstaining(abstain)
    if format == "onnx":
        with error_context("--format onnx"):
            check_exportable(bundle.preprocessing)
    with _new_folder(out) as partial:
        for name in bundle.weight_files:
            locations.write(partial / name, predictor.file_content(name))
        _write_description(partial, bundle, format)
    return out


def stored_values_note(form: TableFormat) -> str:
    """Say of which text columns a predictor stores values, and how many of each."""
    texts = (column for column in form.columns if isinstance(column, Text))
    counts = {column.name: sum(map(bool, column.categories)) for column in texts}
    if stored := [f"{name!r} ({count:,})" for name, count in counts.items() if count]:
        return f"The predictor stores values of these text columns: {', '.join(stored)}"
    return "The predictor stores no values of any text column among its inputs"


def _checked(out: str | os.PathLike[str], format: str) -> Path:
    if format not in FORMATS:
        raise InputError(f"--format is {' or '.join(FORMATS)}; got '{format}'")
    if locations.is_uri(out):
        raise InputError(f"a predictor is written to a local folder; got {out}")
    if locations.is_in_use(out := Path(out)):
        raise InputError(f"{out} is in use: remove it, or give another --out")
    return out


@contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """Yield a scratch folder, whose files then move to `out`, with the manifest last."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=out.parent) as scratch:
        yield (partial := Path(scratch, "predictor"))
        out.mkdir(exist_ok=True)
        for path in sorted(partial.iterdir(), key=lambda path: path.name == MANIFEST):
            path.rename(out / path.name)


def _write_description(out: Path, bundle: Bundle, format: str) -> None:
    """Add all other files to a folder that has the weights."""
    for name, content in bundle.text_files():
        locations.write(out / name, content)
    if format == "onnx":
        from members.onnx.ensemble import to_onnx

        with error_context("--format onnx"):
            locations.write(out / MODEL_FILE, to_onnx(bundle, out.joinpath))
    if isinstance(bundle.preprocessing, TableFormat):
        print(stored_values_note(bundle.preprocessing), file=sys.stderr)


def _write_weights(
    out: Path,
    folder: RunFolder,
    plan: Plan,
    data: Dataset,
    method: str,
    members: list[int],
    device: torch.device,
) -> Bundle:
    """Write the members' draws and the frozen weights that they share, and describe them."""
    stored: list[list[str]] = []
    shares, console, phase = [], Console(stderr=True), METHODS[method].phase.name
    with with_retrain_advice():
        base = open_base(folder.storage)
        model = plan.new_network(device=device, base=base)
    for member in members:  # The predictor's base is what every member shares.
        base = base.only(folder.open_posterior(member, phase).lazy.base)
    base = base.only(base.checksums.keys() - _sampled_by(method, plan, data, model))

    def write_member(member: int) -> None:
        """A function of its own, so that one posterior is freed before the next is read."""
        context = MemberContext(plan, data, member, model, device)
        posterior = plan.distribution(method, folder.open_posterior(member, phase))
        posterior = METHODS[method].fit(posterior, context)
        keys = posterior.draw_keys(plan.experiment.seed, member, range(plan.draws(method)))
        stored.append([])
        shares.append(list(map(posterior.share, keys)))
        for name, content in weight_files(_draws(context, posterior, keys, method, base.checksums)):
            locations.write(out / name, content)
            stored[-1].append(name)

    for member in track(members, "Drawing", console=console, disable=not console.is_interactive):
        with with_retrain_advice():
            write_member(member)
    if base_name := base_file(base) if base.tensors else None:
        with locations.creating(out / base_name) as file:
            file.writelines(base.in_chunks())
    about = {
        "multiswag": __version__,
        "torch": str(torch.__version__),
        "method": method,
        "run": folder.record.get("id"),
        "target": plan.experiment.data.target,
    }
    return Bundle(
        plan.network, data.preprocessing, data.likelihood, stored, about, shares, base=base_name
    )


def _sampled_by(method: str, plan: Plan, data: Dataset, model: nn.Module) -> list[str]:
    """Return the weights that the method names as sampled. Laplace's may be frozen ones."""
    example = data.batches("train", 2, device_of(model)).batch(slice(2))[0]
    branch = METHODS[method].branch(plan, model, example) if plan.frozen else None
    return branch[1] if branch else []


def _draws(
    context: MemberContext,
    posterior: WeightDistribution,
    keys: Sequence[int],
    method: str,
    base: Collection[str],
) -> Iterator[Tensors]:
    """Yield the member's drawn weights, each with refreshed batch norm statistics."""
    plan, data, member, model, device = context
    train = data.batches("train", plan.batch_size, device)
    # A buffer may hold NaN on purpose.
    marked = {name for name, buffer in posterior.buffers.items() if buffer.isnan().any()}
    example, refresh = train.batch(slice(2))[0], Refresh.of(train, plan.experiment, member)
    for tensors in exported_draws(
        model, posterior, example, keys, plan.scale(method), refresh, base
    ):
        if any(tensors[name].isnan().any() for name in tensors.keys() - marked):
            raise DivergedError(f"member {member}: a draw is not finite; lower swag.scale")
        yield tensors


def _refits(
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


def _calibrated(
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
    batches = (Masked(cast(inputs), data.likelihood.labelled(targets)) for inputs, targets in rows)
    parts, pooled = [], bool(evaluate.pooled_temperature or not method.tempers)
    while chunk := list(islice(batches, max(chunk_rows(bundle) // evaluate.batch_size, 1))):
        parts.append(to_temper(predictor.by_member(chunk), pooled))
    validated = list(map(concatenate, zip(*parts, strict=True)))
    optimism = folder.optimism(method.name, validated[0].target_shape[0] if validated else 0)
    held = HeldOut(evaluate, data, validated, refits, optimism, method.tempers)
    if not held.members:
        return replace(bundle, bounds=held.bounds)
    if may_temper and not held.tempers and (other := replace(held, tempers=True)).gains_over(held):
        held = other
        print(f"Held-out rows call for a temperature of {held.temperature:.3g}", file=sys.stderr)
    if warning := bound_warning(temperature := held.temperature):
        print(warning, file=sys.stderr)
    bundle = replace(bundle, temperature=temperature, pooled=pooled and held.tempers)
    bundle = replace(bundle, calibration=held.calibration, bounds=held.bounds)
    if not validated:
        return bundle
    prediction, targets = (
        mean_of(validated, temperature),
        data.targets("validation", rows.batch_size),
    )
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
    if known.any() and (prediction.discrete or targets.ndim == 1):  # Several units share no RMSE.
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
