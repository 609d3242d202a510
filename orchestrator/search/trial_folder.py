"""The driver's side of one trial's files, and a worker's way into an inner folder."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from members.evaluation.calibration.cross_fitting import RowScores
from members.files import Readable
from orchestrator.actor.initial_weights import InitialWeights
from orchestrator.actor.own.outcome import forget_incomplete
from orchestrator.coordinator.reuse import reuse_phases
from orchestrator.methods import OWN, PRETRAIN, SWAG
from orchestrator.search.spec import TrialSpec
from orchestrator.search.variant import Slice
from orchestrator.store.phases import Resume, TrainingUpdate
from orchestrator.store.searches import INNER, SearchFolder, TrialRecord
from orchestrator.store.storage import DirectStorage, Storage


class TrialFolder:
    """All that a trial asks of the driver. `folder` is the search's, or its inner one."""

    def __init__(self, spec: TrialSpec, search: SearchFolder, folder: SearchFolder) -> None:
        self._spec, self._search, self._folder = spec, search, folder
        self._initial = InitialWeights(spec.plan, folder)

    def prepare(self, sources: list[str]) -> Iterator[str]:
        """Fetch what training starts from, and copy what `sources` have. Yield messages."""
        spec, plan = self._spec, self._spec.plan
        if spec.phase == OWN:
            forget_incomplete(plan, self._folder)
        if not self.untrained():
            return
        self._initial.store_base()
        if sources:
            plan = replace(plan, experiment=plan.experiment.override({"reuse": sources}))
            rates = {spec.stored_as: spec.lr} if spec.phase == SWAG and spec.lr else {}
            yield from reuse_phases(plan, self._folder, rates)
        self._initial.fetch(self.untrained())

    def read_record(self) -> TrialRecord:
        return self._spec.record_in(self._search)

    def write_record(self, record: TrialRecord) -> None:
        self._search.write_trial(record)

    def write_row_scores(self, method: str, one: Slice, scores: RowScores) -> None:
        self._search.write_row_scores(self._spec.name, method, one, scores)

    def pretraining_failure(self) -> str:
        """Say why the trial's pretraining diverged, if it did."""
        record = self._spec.after and self._spec.after.record_in(self._search)
        return f"in pretraining, {record.reason}" if record and record.status == "diverged" else ""

    def untrained(self) -> list[int]:
        members = range(self._spec.tune.members)
        return [m for m in members if self._folder.missing_phases(m, [self._spec.stored_as])]

    def resume(self, member: int) -> Resume:
        if self._spec.phase in (PRETRAIN, OWN):
            return self._initial.resume(member)
        return self._folder.resume(member, [self._spec.stored_as])

    def commit(self, member: int, update: TrainingUpdate) -> None:
        name = self._spec.stored_as if update.phase == self._spec.phase else update.phase
        self._folder.commit(member, name, update)


def storage_of(spec: TrialSpec, search: Storage) -> Storage:
    """Return the storage of the folder that holds the trial's phase."""
    if not spec.inner:
        return search
    if isinstance(search, DirectStorage):
        return DirectStorage(search.path / INNER / spec.inner)
    return _Within(search, f"{INNER}/{spec.inner}/")


@dataclass(frozen=True)
class _Within:
    storage: Storage
    prefix: str

    def file(self, name: str) -> Readable:
        return self.storage.file(self.prefix + name)

    def create(self, name: str, chunks: Iterable[bytes]) -> None:
        self.storage.create(self.prefix + name, chunks)
