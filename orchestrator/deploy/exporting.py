"""Export a trained run as a predictor's folder, with the same draws as the run's evaluation."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track

from members import Predictor
from members.ambient import default_state, in_turn
from members.data.preprocessing.columns import Text
from members.data.preprocessing.tables import TableFormat
from members.deploy.bundle import MANIFEST, Bundle, base_file, weight_files
from members.errors import DamagedError, InputError, error_context
from members.evaluation.calibration.temperature import bound_warning
from members.nn.models import state_of
from members.nn.precision import match_precision, without_tf32
from members.onnx import MODEL_FILE, check_exportable
from orchestrator import locations
from orchestrator.deploy.exported_run import ExportedRun
from orchestrator.deploy.held_code import exportable
from orchestrator.devices import device_named
from orchestrator.locations import Address
from orchestrator.methods import METHODS, default_method
from orchestrator.report.verdict import recommended
from orchestrator.scratch import move_files, scratch_for
from orchestrator.settings.experiment import Overrides
from orchestrator.store.archiving import check_output
from orchestrator.store.exports import ExportFacts, MethodFacts
from orchestrator.store.origins import fingerprint_of
from orchestrator.store.phases import open_base, with_retrain_advice
from orchestrator.store.runs import RunFolder
from orchestrator.version import __version__

FORMATS = ("pytorch", "onnx")
# The empty category, and what stands for a rare one in an earlier run's encoding.
_NO_VALUE = re.compile(r"|\(rare value \d+\)")


@in_turn("workflow")
@default_state()
def export(
    run: Address | Predictor,
    out: str | os.PathLike[str],
    *,
    method: str | None = None,
    overrides: Overrides = (),
    device: str | torch.device | None = None,
    abstain: float | None = None,
    format: str = "pytorch",
) -> Path:
    """Write the folder `out`, which `members.Predictor.load` opens, and return its path.

    `run` is a run's folder, or a `Predictor`, as after its `update`.
    `method` is one that the run trained, or "best" for the one that its verdict recommends; by
    default multiswag, or else its first. Unless it is named, it gets a temperature if held-out rows
    show that it needs one.
    `overrides` may change what `multiswag evaluate` could, such as `evaluate.samples` or the
    data's path. The data is read only if batch norm must be refreshed, or if the run has not stored
    the calibration for these settings.
    `device` is cpu, cuda or cuda:N; by default a GPU if one works, unless the run was set to CPUs.
    `abstain` is the wanted error rate, or RMSE, of the rows that the predictor does not mark.
    With `format="onnx"`, the folder also gets `model.onnx`, which needs only an ONNX runtime.
    """
    if isinstance(run, Predictor):
        if method or overrides:
            raise InputError("method and overrides go with a run, and this is a predictor")
        return export_predictor(run, out, abstain=abstain, format=format)
    out = checked_out(out, format)
    source, facts, bundle = opened(run, method, overrides, device)
    check_options(bundle, abstain, format)
    _print_remarks(source.folder, source.method.name, bundle)
    with new_folder(out) as scratch:
        bundle = write_weights(scratch, source, bundle, facts.methods[source.method.name], format)
        describe(scratch, bundle.abstaining(abstain), source, facts, format)
    return out


def opened(
    run: Address, method: str | None, overrides: Overrides, device: str | torch.device | None
) -> tuple[ExportedRun, ExportFacts, Bundle]:
    """Check that a run can be exported, and describe its predictor apart from the weights."""
    folder = RunFolder(run)
    if (kind := folder.record["kind"]) != folder.KIND:
        raise InputError(f"{run} holds a {kind}: run its best.toml, and export that run")
    experiment = folder.experiment.override(overrides)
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
    source = ExportedRun(folder, experiment, method, members, device)
    facts = source.facts(may_temper)
    return source, facts, source.with_code(facts.bundle(method, may_temper))


def describe(
    out: Path, bundle: Bundle, source: ExportedRun, facts: ExportFacts, format: str
) -> None:
    """Add the network's code and the manifest to a folder that has a run's weights."""
    network = exportable(bundle.network, facts.outline, source.example)
    _write_description(out, replace(bundle, network=network), format)


@in_turn("workflow")
@default_state()
def export_predictor(
    predictor: Predictor,
    out: str | os.PathLike[str],
    *,
    abstain: float | None = None,
    format: str = "pytorch",
    bundle: Bundle | None = None,
) -> Path:
    """Write a loaded predictor's folder, or its weights with another `bundle`. See `export`."""
    out, bundle = checked_out(out, format), (bundle or predictor.bundle).abstaining(abstain)
    check_options(bundle, abstain, format)
    with new_folder(out) as partial:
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


def checked_out(out: str | os.PathLike[str], format: str) -> Path:
    if format not in FORMATS:
        raise InputError(f"--format is {' or '.join(FORMATS)}; got '{format}'")
    check_output(str(out))
    return Path(out)


def check_options(bundle: Bundle, abstain: float | None, format: str) -> None:
    """Refuse what the predictor cannot give, before any weights are written."""
    bundle.abstaining(abstain)
    if format == "onnx":
        with error_context("--format onnx"):
            check_exportable(bundle.preprocessing)


def _print_remarks(folder: RunFolder, method: str, bundle: Bundle) -> None:
    with suppress(DamagedError):  # The predictor does not need the analysis.
        if folder.record["evaluated"] and method in folder.read_analysis()["unlearned"]:
            warning = f"The run's health checks found that {method} learned nothing; see its report"
            print(warning, file=sys.stderr)
    if bundle.temperature and not METHODS[method].tempers:
        print(
            f"Held-out rows call for a temperature of {bundle.temperature:.3g}, which the "
            f"predictor applies; --method {method} exports without it",
            file=sys.stderr,
        )
    if at_bound := bound_warning(bundle.temperature):
        print(at_bound, file=sys.stderr)


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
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


def write_weights(
    out: Path, source: ExportedRun, bundle: Bundle, facts: MethodFacts, format: str = "pytorch"
) -> Bundle:
    """Write the members' draws and the frozen weights that they share, and describe them."""
    folder, experiment, members = source.folder, source.experiment, source.members
    bundle = replace(bundle, fingerprint=fingerprint_of(folder))
    stored: list[list[str]] = []
    shares, console = [], Console(stderr=True)
    with with_retrain_advice():
        base = open_base(folder.storage)
        match_precision(model := bundle.network.build(experiment.seed, 0, source.device, base), {})
    for member in members:  # The predictor's base is what every member shares.
        base = base.only(folder.open_posterior(member, source.method.phase.name).lazy.base)
    sizes: dict[str, int] = {}

    def write_member(member: int) -> None:
        """A function of its own, so that one posterior is freed before the next is read."""
        nonlocal base
        posterior = source.distribution(member, model, facts)
        base = base.only(base.checksums.keys() - posterior.sampled)  # Laplace's may be frozen.
        frozen = sum(one.nbytes for name, one in state_of(model).items() if name in base.checksums)
        keys = posterior.draw_keys(experiment.seed, member, range(facts.draws))
        stored.append([])
        shares.append(list(map(posterior.share, keys)))
        drawn = source.draws(member, model, posterior, keys, base.checksums)
        for name, content in weight_files(drawn):
            stored[-1].append(name)
            sizes[name] = len(content)
            if format == "onnx" and len(stored[-1]) == 2:  # The others are as large as this draw.
                to_come = len(keys) * (len(members) - len(stored) + 1) - 1
                _check_onnx_size(frozen + sum(sizes.values()) + to_come * len(content))
            locations.write(out / name, content)

    for member in track(members, "Drawing", console=console, disable=not console.is_interactive):
        with with_retrain_advice(), without_tf32(source.device):
            write_member(member)
    if base_name := base_file(base) if base.tensors else None:
        with locations.creating(out / base_name) as file:
            file.writelines(base.in_chunks())
    about = {
        "multiswag": __version__,
        "torch": str(torch.__version__),
        "method": source.method.name,
        "run": folder.record.get("id"),
        "target": experiment.data.target,
    }
    return replace(bundle, members=stored, shares=shares, base=base_name, about=about)


def _check_onnx_size(weight_bytes: int) -> None:
    from members.onnx.graph import check_size

    with error_context("--format onnx"):
        check_size(weight_bytes)
