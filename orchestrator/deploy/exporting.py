"""Export a trained run as a predictor's folder, with the same draws as the run's evaluation."""

import os
import re
import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track
from torch import nn

from members import Predictor
from members.ambient import default_state, in_turn
from members.data.preprocessing.columns import Text
from members.data.preprocessing.tables import TableFormat
from members.deploy.abstention import check_error
from members.deploy.bundle import MANIFEST, Bundle, base_file, weight_files
from members.deploy.predictor import WORKER_BYTES
from members.errors import DamagedError, DivergedError, InputError, error_context
from members.files import Tensors
from members.inference.draws import WeightDistribution, exported_draws
from members.nn.models import device_of, state_of
from members.nn.precision import without_tf32
from members.onnx import MODEL_FILE, check_exportable
from orchestrator import locations
from orchestrator.data import Dataset
from orchestrator.data.custom.loading import MisleadingDataError
from orchestrator.deploy.export_calibration import all_refits, calibrated
from orchestrator.deploy.held_code import exportable
from orchestrator.devices import device_named
from orchestrator.evaluator.scoring import Refresh
from orchestrator.locations import Address
from orchestrator.methods import METHODS, SWAG, default_method
from orchestrator.methods.interface import MemberContext
from orchestrator.planning.building import make_plan
from orchestrator.planning.defaults import resolved
from orchestrator.planning.loading import data_of
from orchestrator.planning.plan import NOT_PORTABLE, Plan
from orchestrator.planning.probing.dry_run import dry_run_notes
from orchestrator.report.verdict import recommended
from orchestrator.scratch import move_files, scratch_for
from orchestrator.search.choice_space import ChoiceSpace
from orchestrator.settings.experiment import Overrides
from orchestrator.store.archiving import check_output
from orchestrator.store.phases import open_base, with_retrain_advice
from orchestrator.store.runs import RunFolder
from orchestrator.version import __version__

FORMATS = ("pytorch", "onnx")
# The empty category, and what stands for a rare one in an earlier run's encoding.
_NO_VALUE = re.compile(r"|\(rare value \d+\)")


@in_turn("workflow")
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
    may_temper = method in (None, "best") and folder.calibration.tempers_export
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
    plan = make_plan(resolved(experiment, data, folder.experiment), data, dry_run=False)
    plan = replace(plan, chosen=folder.record.get("chosen", {}))
    folder.check_same(plan.experiment, data.describe(), plan.sources)
    keys = folder.record.get("to_choose")
    if keys and METHODS[method].phase.name == SWAG and ChoiceSpace(plan, data, keys).is_possible:
        raise InputError(f"{run} has not yet chosen {', '.join(keys)}: finish it first")
    if not plan.portable:
        raise InputError(f"model.name: {NOT_PORTABLE}")
    try:
        dry_run_notes(plan.network, data, plan.experiment, plan.recipes)
    except InputError as error:  # It would stop a new run, but these weights are trained.
        warnings.warn(str(error), stacklevel=3)

    with suppress(DamagedError):  # The predictor does not need the analysis.
        if folder.record["evaluated"] and method in folder.read_analysis()["unlearned"]:
            warning = f"The run's health checks found that {method} learned nothing; see its report"
            print(warning, file=sys.stderr)

    with _new_folder(out) as partial:
        with without_tf32(device):
            bundle = _write_weights(partial, folder, plan, data, method, members, device, format)
            refits = all_refits(folder, plan, data, METHODS[method].stored_as, members, device)
            predictor = Predictor(partial.joinpath, True, None, device, bundle, WORKER_BYTES)
            bundle = calibrated(predictor, folder, plan, data, refits, may_temper)
        bundle = replace(bundle, network=exportable(plan.network, data))
        _write_description(partial, bundle.abstaining(abstain), format)
    return out


@in_turn("workflow")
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


def stored_values_note(form: TableFormat, bundle: Bundle) -> str:
    """Say of which text columns a predictor stores values, and how many of each."""
    texts = (c for c in form.columns if isinstance(c, Text) and form.defaults.get(c.name) != "")
    counts = {one.name: sum(not _NO_VALUE.fullmatch(n) for n in one.categories) for one in texts}
    if bundle.likelihood.task == "classification":
        counts[bundle.about.get("target") or "the target"] = len(bundle.likelihood.classes)
    if stored := [f"{name!r} ({count:,})" for name, count in counts.items() if count]:
        return f"The predictor stores values of these text columns: {', '.join(stored)}"
    return "The predictor stores no values of any text column"


def _checked(out: str | os.PathLike[str], format: str) -> Path:
    if format not in FORMATS:
        raise InputError(f"--format is {' or '.join(FORMATS)}; got '{format}'")
    check_output(str(out))
    return Path(out)


@contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """Yield a scratch folder, whose files then move to `out`, with the manifest last."""
    with scratch_for(out) as partial:
        yield partial
        move_files(partial, out, MANIFEST)


def _write_description(out: Path, bundle: Bundle, format: str) -> None:
    """Add all other files to a folder that has the weights."""
    for name, content in bundle.text_files():
        locations.write(out / name, content)
    if format == "onnx":
        from members.onnx.ensemble import to_onnx

        with error_context("--format onnx"):
            locations.write(out / MODEL_FILE, to_onnx(bundle, out.joinpath))
    if isinstance(bundle.preprocessing, TableFormat):
        print(stored_values_note(bundle.preprocessing, bundle), file=sys.stderr)


def _write_weights(
    out: Path,
    folder: RunFolder,
    plan: Plan,
    data: Dataset,
    method: str,
    members: list[int],
    device: torch.device,
    format: str,
) -> Bundle:
    """Write the members' draws and the frozen weights that they share, and describe them."""
    stored: list[list[str]] = []
    shares, console, phase = [], Console(stderr=True), METHODS[method].phase.name
    with with_retrain_advice():
        base = open_base(folder.storage)
        model = plan.predicting_network(0, device, base)
    for member in members:  # The predictor's base is what every member shares.
        base = base.only(folder.open_posterior(member, phase).lazy.base)
    base = base.only(base.checksums.keys() - _sampled_by(method, plan, data, model))

    frozen = sum(one.nbytes for name, one in state_of(model).items() if name in base.checksums)
    sizes: dict[str, int] = {}

    def write_member(member: int) -> None:
        """A function of its own, so that one posterior is freed before the next is read."""
        context = MemberContext(plan, data, member, model, device)
        posterior = plan.distribution(method, folder.open_posterior(member, phase))
        posterior = METHODS[method].fit(posterior, context)
        keys = posterior.draw_keys(plan.experiment.seed, member, range(plan.draws(method)))
        stored.append([])
        shares.append(list(map(posterior.share, keys)))
        drawn = _draws(plan, context, posterior, keys, method, base.checksums)
        for name, content in weight_files(drawn):
            stored[-1].append(name)
            sizes[name] = len(content)
            if format == "onnx" and len(stored[-1]) == 2:  # The others are as large as this draw.
                to_come = len(keys) * (len(members) - len(stored) + 1) - 1
                _check_onnx_size(frozen + sum(sizes.values()) + to_come * len(content))
            locations.write(out / name, content)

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
    form = data.exported_preprocessing
    return Bundle(plan.network, form, data.likelihood, stored, about, shares, base=base_name)


def _check_onnx_size(weight_bytes: int) -> None:
    from members.onnx.graph import check_size

    with error_context("--format onnx"):
        check_size(weight_bytes)


def _sampled_by(method: str, plan: Plan, data: Dataset, model: nn.Module) -> list[str]:
    """Return the weights that the method names as sampled. Laplace's may be frozen ones."""
    example = data.batches("train", 2, device_of(model)).batch(slice(2))[0]
    branch = METHODS[method].branch(plan, model, example) if plan.frozen else None
    return branch[1] if branch else []


def _draws(
    plan: Plan,
    context: MemberContext,
    posterior: WeightDistribution,
    keys: Sequence[int],
    method: str,
    base: Collection[str],
) -> Iterator[Tensors]:
    """Yield the member's drawn weights, each with refreshed batch norm statistics."""
    _, data, member, model, device = context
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
