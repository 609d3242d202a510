"""Copy finished phases from another run or search, instead of training them again."""

import csv
import io
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from members import files
from members.errors import InputError
from orchestrator.data import Dataset
from orchestrator.methods import OWN, PHASES, PRETRAIN, SWAG, phases_for
from orchestrator.planning.plan import Plan
from orchestrator.settings import Experiment
from orchestrator.settings.experiment import SEARCHED, settings_of
from orchestrator.stages import Stage
from orchestrator.store.choices import add_gaps, gaps_for
from orchestrator.store.folder import DATA_FUNCTION, Folder, identity
from orchestrator.store.phases import upload_name
from orchestrator.store.searches import SearchFolder, digest_of, stored_phase, trial_phase

# A posterior can be cut down to a lower rank or a later branchout.
SLICED = {"swag.rank", "swag.branchout"}
EVALUATED_INPUTS = {"evaluate.second_test", "evaluate.ood"}
PILOTED = ("train.epochs", "train.weight_decay")


class ReuseNote(NamedTuple):
    """A message, and whether it says that something was copied."""

    text: str
    is_copy: bool = False


def reuse_phases(
    plan: Plan,
    folder: Folder,
    rates: dict[str, float],
    members: Sequence[int] | None = None,
    siblings: Sequence[str] = (),
) -> Iterator[ReuseNote]:
    """Copy the phases that `folder` lacks from the folders in `reuse`, and yield messages.

    `rates` maps the name of each SWAG phase that `folder` needs to its learning rate. `siblings`
    are more folders to copy from. The user did not name those, so only a copy gives a message.
    """
    sources, errors = _opened(plan.experiment.reuse)
    members = range(plan.experiment.ensemble.members) if members is None else members
    names = [*(name for name in plan.trained_phases if name != SWAG and name not in rates), *rates]
    sources = [source for source in sources if source.path != folder.path]
    # A search's best.toml gives two paths to it, and one may be stale: so warn only if none opens.
    if not sources and any(folder.missing_phases(member, names) for member in members):
        yield from (ReuseNote(f"Nothing to reuse: {error}") for error in errors)
    for source in [*sources, *_opened(siblings)[0]]:
        parts = [one for one in _with_inner(source) if one.path != folder.path]
        differences = [_difference(plan, part, folder, PRETRAIN) for part in parts]
        if all(differences) and source in sources:
            yield ReuseNote(f"Nothing to reuse in {source.path}: it differs in {differences[-1]}")
        alike = [part for part, differs in zip(parts, differences, strict=True) if not differs]
        for part, member in product(alike, members):
            taken = [
                name
                for name in folder.missing_phases(member, names)
                if _copy_phase(plan, part, folder, member, name, rates.get(name))
            ]
            if taken:
                yield ReuseNote(f"member {member} reuses {', '.join(taken)} from {part.path}", True)


def reuse_gaps(run: Folder) -> None:
    """If the run is a winner of a search in `reuse`, copy the corrections for that choice."""
    sources, _ = _opened(run.experiment.reuse)
    add_gaps(run, [gap for source in sources for gap in gaps_for(run, source)])


def phase_keys(experiment: Experiment) -> list[str]:
    """Hash the settings that decide each phase, with pretraining's first.

    Runs with an equal key can probably copy that phase. A copy still compares data and defaults.
    """
    settings, keys = identity(experiment), []
    for phase in phases_for(experiment.ensemble.methods, experiment.own_training):
        stages = (Stage.INPUTS, Stage.SPLITS, Stage.PRETRAINING, *phase.stages)
        deciding = sorted(settings_of(*stages) - SLICED - EVALUATED_INPUTS)
        keys.append(digest_of({"phase": phase.name} | {key: settings[key] for key in deciding}))
    return keys


def shared_pilot(
    plan: Plan, data: Dataset, keys: list[str], siblings: Sequence[str]
) -> dict[str, Any]:
    """Return the values that a sibling's pilot chose for `keys`, if it was the same pilot."""
    for source in _opened(siblings)[0]:
        record, stored = source.record, source.experiment.flat()
        found = {key: stored[key] for key in record["by_data"] if key in PILOTED}
        if (
            found.keys() == set(keys)
            and record["data"]["digests"]["train"] == data.digests["train"]
            and _target_scales(record["data"]) == _target_scales(data.describe())
            and not _setting_that_differs(
                source.experiment, plan.experiment.override(found), PRETRAIN
            )
        ):
            return found
    return {}


def _opened(paths: Sequence[str]) -> tuple[list[Folder], list[InputError]]:
    """The folders that can be read, and why each of the others cannot."""
    sources, errors = [], []
    for path in paths:
        try:
            if (source := Folder(path)).record:
                sources.append(source)
        except InputError as error:
            errors.append(error)
    return sources, errors


def _with_inner(source: Folder) -> list[Folder]:
    """Add the folders that a search has for its pretrainings, less any that cannot be read."""
    if source.record["kind"] != SearchFolder.KIND:
        return [source]
    return [source, *_opened([str(f.path) for f in SearchFolder(source.path).inner_folders()])[0]]


def _name_in(folder: Folder, plan: Plan, phase: str, lr: float | None = None) -> str:
    """Return the name under which the folder would store that phase of the plan."""
    if folder.record["kind"] == SearchFolder.KIND:
        experiment = plan.experiment.override({"swag.lr": lr} if lr else {})
        return stored_phase(phase, experiment, folder.experiment)
    # Until a run has chosen its rate, even the default one is stored under the rate's name.
    is_choosing = "swag.lr" in folder.record.get("to_choose", ())
    return trial_phase(lr) if lr and (is_choosing or lr != folder.experiment.swag.lr) else phase


def _copy_phase(
    plan: Plan, source: Folder, folder: Folder, member: int, name: str, lr: float | None
) -> bool:
    phase = name.partition("-")[0]
    stored_name = _name_in(source, plan, phase, lr)
    path = source.phase_path(member, stored_name)
    if not path.exists() or source.start_of(member) != folder.start_of(member):
        return False
    # In a search, the name already says that the phase's own settings match.
    if source.record["kind"] != SearchFolder.KIND and _difference(plan, source, folder, phase):
        return False
    if (published := source.record.get("published")) is not None:
        folder.pin_published(published)
    if name == OWN:
        return _copy_own_training(source, folder, member)
    if name == PRETRAIN:
        chunks = files.encode_in_chunks("checkpoint", *files.read_lazily(path, "checkpoint"))
    else:
        posterior = source.open_posterior(member, stored_name).lazy
        if lr is None:
            posterior = plan.with_kind(name, posterior)  # A file need not record it.
        elif posterior.rank >= plan.rank and posterior.variance.keys() >= set(plan.sampled):
            posterior = posterior.sliced(plan.rank, plan.sampled)
        else:
            return False
        chunks = posterior.in_chunks()
    history = source.read_history(member, stored_name)
    if not _same_validation_rows(source, folder):
        history = _without_validation_scores(history)
    folder.storage.create(upload := upload_name(member, name), chunks)
    folder.commit_result(member, name, upload, history)
    return True


def _copy_own_training(source: Folder, folder: Folder, member: int) -> bool:
    """Copy all that the user's function returned. It may have used the validation rows."""
    _, facts = files.read(source.phase_path(member, OWN), "checkpoint")
    if source.missing_phases(member, facts["phases"]) or not _same_validation_rows(source, folder):
        return False
    results = {
        name: source.open_posterior(member, name).lazy.in_chunks() for name in facts["phases"]
    }
    for name, chunks in (results | {OWN: files.encode_in_chunks("checkpoint", {}, facts)}).items():
        folder.storage.create(upload := upload_name(member, name), chunks)
        folder.commit_result(member, name, upload, source.read_history(member, name))
    return True


def _same_validation_rows(*folders: Folder) -> bool:
    return len({one.record["data"]["digests"].get("validation") for one in folders}) == 1


def _without_validation_scores(history: bytes) -> bytes:
    """The same table, with the cells of its validation columns left empty."""
    epochs, text = csv.DictReader(io.StringIO(history.decode())), io.StringIO()
    columns = epochs.fieldnames or []
    blanks = {column: "" for column in columns if column.startswith("validation_")}
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(epoch | blanks for epoch in epochs)
    return text.getvalue().encode()


def _setting_that_differs(first: Experiment, second: Experiment, phase: str) -> str | None:
    """Return the first differing setting that affects the phase. Data is compared elsewhere."""
    deciding = {DATA_FUNCTION, *settings_of(Stage.PRETRAINING, *PHASES[phase].stages)}
    if phase == SWAG:  # `_copy_phase` finds the learning rate, and slices the posterior.
        deciding -= SEARCHED
    theirs, ours = identity(first), identity(second)
    return next((key for key in ours if key in deciding and theirs[key] != ours[key]), None)


def _difference(plan: Plan, source: Folder, folder: Folder, phase: str) -> str | None:
    if key := _setting_that_differs(source.experiment, plan.experiment, phase):
        return key
    if plan.sources and not source.was_built_by(plan.sources):
        return "your code"
    if source.record.get("base") not in (None, folder.record.get("base")):
        return "its frozen weights"
    models = (one.model_files(plan.experiment) for one in (source, folder))
    published = {one.record.get("published") for one in (source, folder)} - {None}
    if len(published) > 1 or len({tuple(one.pins) for one in models if one and one.pins}) > 1:
        return "the version of its pretrained model"
    data = [one.record["data"] for one in (source, folder)]
    same = len({(one["digests"]["train"], len(one["classes"])) for one in data}) == 1
    if same and _target_scales(data[0]) != _target_scales(data[1]):
        return "the scale of its target"
    return None if same else "its training data"


def _target_scales(data: dict[str, Any]) -> list[tuple[bool, str]]:
    """Return whether each numeric target is on a logarithmic scale, and its spread."""
    return [("origin" in one, f"{one.get('spread', 0):.6g}") for one in data.get("parts", [data])]
