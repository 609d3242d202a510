"""`multiswag status`: the progress of a run or a search, whether or not its driver is alive."""

import time
from collections import Counter
from itertools import groupby
from pathlib import PurePath
from typing import Any

from members import files
from members.data.preprocessing.names import printable
from members.errors import DamagedError, InputError
from members.posteriors.base import BASE_FILE
from orchestrator.locations import Address, Location
from orchestrator.methods import METHODS, OWN, PRETRAIN, phases_for
from orchestrator.report.terminal import print_table
from orchestrator.settings.tuning import described
from orchestrator.store.archiving import copied_run
from orchestrator.store.folder import Folder
from orchestrator.store.phases import missing_base
from orchestrator.store.run_log import Activity, read_activity
from orchestrator.store.runs import RunFolder
from orchestrator.store.searches import SearchFolder
from orchestrator.store.summaries import SummaryFiles


class Status:
    """A folder's state. Checks files' headers and lengths, and with `verify` their data."""

    def __init__(self, address: Address, verify: bool = False) -> None:
        self.damage: list[str] = []
        self._verify = verify
        folder = Folder(address)
        self._searching = folder.record["kind"] == SearchFolder.KIND
        self._folder = (SearchFolder if self._searching else RunFolder)(folder.path)
        self._experiment = folder.experiment
        self._held = folder.is_held()
        self._activity = self._unless_damaged(read_activity, folder)
        self._work = self._activity.work if self._activity and self._held else {}
        self._inner = SearchFolder(folder.path).inner_folders() if self._searching else []
        # The metadata of each tensor file; None if it is damaged.
        self._files = {
            one.path / name: self._unless_damaged(self._metadata, one.path / name)
            for one in (folder, *self._inner)
            for name in one.member_files()
            if name.endswith(".safetensors")
        }
        # A job's copy may have been fetched without weights.
        if "base" in folder.record and copied_run(folder.path) is None:
            if (folder.path / BASE_FILE).exists():
                self._unless_damaged(self._read, folder.path / BASE_FILE, "base")
            elif folder.has_training():
                self.damage.append(missing_base(folder.storage))

    def show(self) -> None:
        folder, experiment = self._folder, self._experiment
        names = (PurePath(name).name for name in (experiment.model.name, experiment.data.source))
        print(f"{folder.path}: a {folder.KIND} of {' on '.join(names)}")
        print(f"State: {printable(self._state(self._activity))}")
        if copied_run(folder.path) is not None:
            print("This is a job's copy: the table counts only the files that were fetched")
        for name in ("waiting", "evaluating"):
            if name in self._work:
                print(f"{name.capitalize()}: {self._work[name]}")
        if self._activity and self._activity.lost_workers:
            print(f"Workers lost and replaced: {self._activity.lost_workers}")
        if not self._inner:  # Otherwise pretraining is among the trials.
            self._show_members()
        if isinstance(folder, SearchFolder):
            self._show_trials(folder)
        print(f"Results: {self._unless_damaged(self._results) or 'damaged'}")
        for failure in folder.failures.values():
            print(f"Failed: {failure.reason}")
        for damage in self.damage:
            print(f"Damaged: {damage}")

    def _state(self, activity: Activity | None) -> str:
        if not activity:
            return "running" if self._held else "not running"
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(activity.updated))
        driver = f"on {activity.host} (process {activity.pid})"
        if self._held:
            return f"running {driver}, last heard from at {when}"
        if activity.ending:
            error = f": {activity.error}" if activity.error else ""
            return f"{activity.ending} at {when}{error}"
        if self._held is None or copied_run(self._folder.path) is not None:
            return f"was running {driver} at {when}; that is all this copy or reader can tell"
        return f"dead: its driver {driver} was last heard from at {when}. The same command resumes"

    def _show_members(self) -> None:
        experiment, failed = self._experiment, self._folder.failures
        methods = [] if self._searching else experiment.ensemble.methods
        phases = [phase.name for phase in phases_for(methods, experiment.own_training)]
        # More columns would not fit a terminal.
        phases, others = (phases[:3], phases[3:]) if len(phases) > 4 else (phases, [])
        count = experiment.tune.members if self._searching else experiment.ensemble.members

        def cells(member: int) -> list[str]:
            row = [self._phase(member, phase) for phase in phases]
            if others:
                states = [self._phase(member, phase) for phase in others]
                done = f"{states.count('done')}/{len(others)} done"
                row.append("damaged" if "damaged" in states else done)
            if methods:
                scored = [self._scored(member, METHODS[method].stored_as) for method in methods]
                row.append(f"{scored.count(True)}/{len(methods)}")
            return [*row, "failed" if member in failed else self._work.get(f"member {member}", "")]

        headings = [*phases, "other phases"] if others else [*phases]
        if methods:
            headings.append("evaluated")
        rows = []
        for row, alike in groupby(range(count), cells):
            first, *rest = alike
            rows.append([f"{first}-{rest[-1]}" if rest else str(first), *row])
        print_table(["Member", *headings, ""], [], rows)

    def _phase(self, member: int, phase: str) -> str:
        folder, experiment = self._folder, self._experiment
        done, saved = folder.phase_path(member, phase), folder.checkpoint_path(member, phase)
        if done in self._files:
            return "damaged" if self._files[done] is None else "done"
        if phase == PRETRAIN and saved not in self._files and folder.read_history(member, phase):
            return "done"  # `multiswag clean` has deleted its checkpoint.
        if (metadata := self._files.get(saved, {})) is None:
            return "damaged"
        if phase == OWN and metadata:
            return f"{len(metadata['history'])} report(s) saved"
        epochs = experiment.train.epochs if phase == PRETRAIN else experiment.swag.epochs
        return f"{len(metadata['history'])}/{epochs} saved" if metadata else "-"

    def _scored(self, member: int, method: str) -> bool:
        assert isinstance(self._folder, RunFolder)
        if SummaryFiles(self._folder, method, "scoring").covers(member):
            return True
        metadata = self._files.get(self._folder.prediction_path(method, member))
        try:
            return (metadata or {}).get("basis") == self._folder.basis(method, member)
        except (FileNotFoundError, InputError):  # The posterior is missing or damaged.
            return False

    def _metadata(self, path: Location, again: bool = False) -> dict[str, Any]:
        kind = "prediction" if path.parent.name == "predictions" else "posterior"
        if path.stem in (PRETRAIN, OWN) or path.parent.name == "checkpoints":
            kind = "checkpoint"
        try:
            metadata = self._read(path, kind)
            for part in set(metadata.get("parts", {}).values()):
                self._read(path.parents[3] / part, kind)
            return metadata
        except (InputError, OSError) as error:
            if not path.exists():  # A running driver removes checkpoints.
                return {}
            if not again:  # It may also replace one while it is read.
                return self._metadata(path, again=True)
            if str(path) in str(error):
                raise
            # A running driver deletes the parts of each checkpoint once it has the next.
            if self._held and isinstance(error, FileNotFoundError):
                return self._read(path, kind)
            raise DamagedError(f"{path} has a missing or damaged part: {error}") from error

    def _read(self, path: Location, kind: str) -> dict[str, Any]:
        if not self._verify:
            return dict(files.read_header(path, kind)["facts"])
        groups, metadata = files.read_lazily(path, kind)
        for tensor in (tensor for group in groups.values() for tensor in group.values()):
            files.loaded(tensor)
        return metadata

    def _show_trials(self, folder: SearchFolder) -> None:
        rows = []
        for trial in self._unless_damaged(folder.trials) or ():
            note = self._work.get(trial.label, trial.reason)
            scored = max(Counter(row["method"] for row in trial.scores).values(), default=0)
            rows.append([trial.label, trial.status, str(scored), note])
        if rows:
            print_table(["Trial", "State", "Settings scored", ""], [], rows)

    def _results(self) -> str:
        folder = self._folder
        if folder.record["evaluated"] is None:
            return "none yet"
        if isinstance(folder, SearchFolder):
            folder.read_table()
            best = described(folder.record["outcome"]["best"], folder.space)
            return f"the best is {best or 'as given'}"
        assert isinstance(folder, RunFolder)
        if not folder.results.exists():
            return "none yet"
        results, evaluated = folder.read_results()
        folder.read_analysis()
        older = "" if evaluated == self._experiment else ", with earlier settings"
        return f"on {results['members'].max()} of {evaluated.ensemble.members} member(s){older}"

    def _unless_damaged(self, read: Any, *arguments: Any) -> Any:
        try:
            return read(*arguments)
        except InputError as error:
            self.damage.append(str(error))
            return None
