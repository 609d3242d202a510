"""`multiswag clean`: find the files that no result, resume or export needs, and delete them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from enum import Enum
from pathlib import Path
from typing import Any

from members.errors import InputError
from orchestrator import locations
from orchestrator.locations import Address, Location
from orchestrator.methods import PRETRAIN, SWAG, phase_named, phases_for
from orchestrator.settings import Experiment
from orchestrator.settings.experiment import settings_of
from orchestrator.stages import Stage
from orchestrator.store.folder import DATA_FUNCTION, Folder, identity
from orchestrator.store.runs import RunFolder
from orchestrator.store.searches import SearchFolder, digest_of, stored_phase
from orchestrator.store.studies import StudyFolder, StudyRun

# Runs are looked for this many folders down, which reaches the runs of the studies in a folder.
DEEPEST = 3


class Kind(Enum):
    """What some files are, and what is given up with them."""

    LEFTOVERS = "leftovers of interrupted work", ""
    PRETRAINING = (
        "checkpoints of pretraining",
        "A method that you add later, or a run that reuses this one, will pretrain again. The loss "
        "surface through the pretrained weights cannot be drawn for other settings.",
    )
    LOSERS = (
        "weights of trials that lost",
        "A wider search will train those trials again, to score them at new settings.",
    )


class Cleaning:
    """What can be freed in a run, a search or a study, or in a folder of those. It changes nothing.

    `sizes` and `counts` have the bytes and the number of files of each kind, which lie in `folders`
    folders. `spared` folders keep their weights, since an unfinished run may copy from them.
    """

    def __init__(self, address: Address) -> None:
        self.path = locations.locate(address).absolute()
        found = list(_find(self.path, DEEPEST)) if self.path.is_dir() else []
        if not found:
            raise InputError(f"{self.path} holds no run, search or study")
        for folder in found:
            if folder.is_held():
                raise InputError(f"another multiswag is at work in {folder.path}")
        self._studies = [one for one in found if isinstance(one, StudyFolder)]
        folders = [one for one in found if isinstance(one, Folder)]
        self._awaited = {*_awaited_by_runs(folders), *_awaited_in_studies(self._studies, folders)}
        self._files = {one: files for one in folders if (files := self._unneeded(one))}
        self.folders, self.spared = len(self._files), len(self._awaited)
        self.sizes, self.counts = Counter[Kind](), Counter[Kind]()
        for files in self._files.values():
            for path, kind in files.items():
                self.sizes[kind] += path.stat().st_size
                self.counts[kind] += 1

    def delete(self) -> int:
        """Delete the files that were found and are still unneeded, and return their bytes."""
        freed = 0
        with ExitStack() as locks:
            for study in self._studies:
                locks.enter_context(study.locked())
            for folder, announced in self._files.items():
                with folder.locked():  # Another command may have worked in it meanwhile.
                    now = self._unneeded(folder)
                    paths = [path for path, kind in now.items() if announced.get(path) is kind]
                    freed += sum(path.stat().st_size for path in paths)
                    folder.remove(paths)
        return freed

    def _unneeded(self, folder: Folder) -> dict[Location, Kind]:
        parts = [folder, *(folder.inner_folders() if isinstance(folder, SearchFolder) else ())]
        found = {path: Kind.LEFTOVERS for part in parts for path in part.leftovers()}
        if folder in self._awaited:
            return found
        if isinstance(folder, SearchFolder):
            return found | {one: Kind.LOSERS for one in _losers(folder, parts) if one not in found}
        return found | dict.fromkeys(_pretraining(folder), Kind.PRETRAINING)


def _find(path: Location, depth: int) -> Iterator[Folder | StudyFolder]:
    """Links to folders are not followed, since they lead out of the one that the user named."""
    if (folder := Folder(path)).exists():
        yield (SearchFolder if folder.record["kind"] == SearchFolder.KIND else RunFolder)(path)
        return
    if (study := StudyFolder(path)).exists():
        yield study
    for name in sorted(one.name for one in path.iterdir()) if depth else ():
        inner = path / name
        is_link = isinstance(inner, Path) and inner.is_symlink()
        if inner.is_dir() and not is_link and not name.startswith("."):
            yield from _find(inner, depth - 1)


def _is_finished(folder: Folder) -> bool:
    return bool(folder.record["evaluated"] == folder.record["experiment"])


def _pretraining(run: Folder) -> list[Location]:
    """List the pretraining of each member that has all its later phases.

    Until the run is evaluated, the first of them is kept, since a loss surface may need it.
    """
    experiment = run.experiment
    phases = [one.name for one in phases_for(experiment.ensemble.methods, experiment.own_training)]
    members = range(experiment.ensemble.members if PRETRAIN in phases else 0)
    whole = [member for member in members if not run.missing_phases(member, phases)]
    paths = (run.phase_path(member, PRETRAIN) for member in whole[not _is_finished(run) :])
    return [path for path in paths if path.exists()]


def _losers(search: SearchFolder, parts: list[Folder]) -> Iterator[Location]:
    """Yield the weights that no winner's run would copy. The trials' scores are in other files."""
    has_ended = _is_finished(search) and search.record.get("outcome")
    if not has_ended or any(trial.status == "unfinished" for trial in search.trials()):
        return
    keys = {part: _pretraining_key(part.experiment) for part in parts}
    winners = []
    for method, path in search.winners().items():
        # If a winner's file was moved or edited, its trial is not known.
        if not path.exists():
            return
        winners.append(winner := Experiment.read(path)[0])
        phase = phases_for([method], winner.own_training)[-1].name
        if not any(
            part.phase_path(0, stored_phase(phase, winner, part.experiment)).exists()
            for part in parts
            if keys[part] == _pretraining_key(winner)
        ):
            return
    for part in parts:
        own = [one for one in winners if _pretraining_key(one) == keys[part]]
        if own and search.experiment.own_training:
            continue
        kept = {
            stored_phase(phase.name, one, part.experiment)
            for one in own
            for phase in phases_for(one.ensemble.methods)
        }
        for name, paths in part.phase_files().items():
            # A search with a time limit may go on, and its new trials share the other phases.
            may_be_shared = search.experiment.tune.minutes and phase_named(name).name != SWAG
            if name not in kept and not may_be_shared:
                yield from paths


def _pretraining_key(experiment: Experiment) -> str:
    return _key_of(identity(experiment))


def _key_of(settings: dict[str, Any]) -> str:
    """Hash those of the settings that decide pretraining."""
    deciding = {DATA_FUNCTION, *settings_of(Stage.PRETRAINING)}
    return digest_of({key: value for key, value in settings.items() if key in deciding})


def _awaited_by_runs(folders: list[Folder]) -> Iterator[Folder]:
    """Yield the folders from which another, unfinished one may still copy."""
    keys = {folder: _pretraining_key(folder.experiment) for folder in folders}
    waiting = Counter(keys[folder] for folder in folders if not _is_finished(folder))
    return (one for one in folders if waiting[keys[one]] > (not _is_finished(one)))


def _awaited_in_studies(studies: list[StudyFolder], folders: list[Folder]) -> Iterator[Folder]:
    """Yield the folders from which a study's runs may still copy, even those not yet begun."""

    def key(run: StudyRun) -> tuple[object, ...]:
        return run.seed, run.fold, _key_of(run.cell)

    for study in studies:
        runs, waiting = study.record.runs, set()
        for run in runs:
            finished = sum(map(_is_finished, study.folders_of(run)))
            if run.pending or finished < max(len(run.winners), 1):
                waiting.add(key(run))
        paths = {study.path / run.name for run in runs if key(run) in waiting}
        yield from (one for one in folders if {one.path, one.path.parent} & paths)
