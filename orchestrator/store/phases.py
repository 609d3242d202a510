"""Store the checkpoints, posteriors and histories of members' phases, and resume from them."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from members import Posterior, files
from members.errors import DamagedError, StorageError
from members.files import Groups, Tensors
from orchestrator import locations
from orchestrator.locations import Address, Location
from orchestrator.methods import PRETRAIN
from orchestrator.store.chunks import ChunkAssembler
from orchestrator.store.locks import Lock, holding, lock_of

# One epoch's line of a training history.
Epoch = dict[str, float | None]
Checkpoint = tuple[Groups, dict[str, Any]]


@dataclass
class Resume:
    """The phases that a member still needs, and the stored state that the first starts from.

    `start` holds trained weights that take the place of some or all of the initial ones.
    """

    phases: list[str]
    pretrained: Groups | None = None
    checkpoint: Checkpoint | None = None
    start: Tensors | None = None

    @property
    def position(self) -> tuple[list[str], int]:
        return self.phases, int(self.checkpoint[0]["loop"]["step"]) if self.checkpoint else 0


@dataclass(frozen=True)
class TrainingUpdate:
    """A member's progress in a phase, perhaps with a serialised checkpoint or result.

    A large file is sent as one `piece` in each update, and its last chunk as the `checkpoint` or
    the `result`. `offset` is the position of those bytes in the file.
    """

    phase: str
    epochs: float
    device: str
    history: list[Epoch]
    checkpoint: bytes | None = None
    result: bytes | None = None
    piece: bytes | None = None
    offset: int = 0

    @property
    def content(self) -> bytes | None:
        return self.piece or self.checkpoint or self.result


class PhaseFiles:
    """The members' files in a folder. Only the driver that holds its lock writes, atomically."""

    def __init__(self, address: Address) -> None:
        self.path = locations.locate(address).absolute()
        self._lock: Lock | None = None
        self._chunks = ChunkAssembler(self.path if isinstance(self.path, Path) else None)

    def is_held(self) -> bool | None:
        return lock_of(self.path).is_held()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with holding(self.path) as self._lock:
                yield
        finally:
            self._lock = None
            self._chunks.close()

    def write(self, path: Location, content: bytes) -> None:
        if self._lock:
            self._lock.check()
        locations.write(path, content)

    def phase_path(self, member: int, phase: str) -> Location:
        """Locate a phase's result: a checkpoint for pretraining, or else a posterior."""
        return self._member(member) / f"{phase}.safetensors"

    def checkpoint_path(self, member: int, phase: str) -> Location:
        return self._member(member) / "checkpoints" / f"{phase}.safetensors"

    def missing_phases(self, member: int, phases: Iterable[str]) -> list[str]:
        """List unfinished phases. Lost pretraining is ignored if all later phases are stored."""
        phases = list(phases)
        missing = [phase for phase in phases if not self.phase_path(member, phase).exists()]
        return [] if missing == [PRETRAIN] != phases else missing

    def resume(self, member: int, phases: Iterable[str]) -> Resume:
        missing = self.missing_phases(member, phases)
        pretrained = self.phase_path(member, PRETRAIN)
        checkpoint = self.checkpoint_path(member, missing[0])
        with replaceable():
            return Resume(
                missing,
                None if PRETRAIN in missing else files.read(pretrained, "checkpoint")[0],
                files.read(checkpoint, "checkpoint") if checkpoint.exists() else None,
            )

    def keep(self, member: int, phase: str, update: TrainingUpdate) -> None:
        """Store the file, or the chunk of one, that an update carries."""
        if not (content := update.content):
            return
        if update.piece or update.offset:
            key, is_last = (member, phase), not update.piece
            try:
                content = self._chunks.add(key, update.offset, content, is_last)
            except OSError as error:
                raise StorageError.writing(self.phase_path(member, phase), error) from error
        if update.checkpoint:
            self.write(self.checkpoint_path(member, phase), content)
        elif update.result:
            history = pd.DataFrame(update.history).to_csv(index=False).encode()
            self.write_phase(member, phase, content, history)

    def write_phase(self, member: int, phase: str, content: bytes, history: bytes) -> None:
        self.write(self._member(member) / f"{phase}.csv", history)
        self.write(self.phase_path(member, phase), content)
        self.checkpoint_path(member, phase).unlink(missing_ok=True)

    def read_history(self, member: int, phase: str) -> bytes:
        return (self._member(member) / f"{phase}.csv").read_bytes()

    def history(self, member: int, phase: str) -> list[Epoch]:
        """Return a phase's training history, or [] if its file is gone."""
        try:
            return pd.read_csv(io.BytesIO(self.read_history(member, phase))).to_dict("records")  # type: ignore[return-value]
        except (FileNotFoundError, ValueError):
            return []

    def read_posterior(self, member: int, phase: str) -> Posterior:
        with replaceable():
            return Posterior.load(self.phase_path(member, phase))

    def _member(self, member: int) -> Location:
        return self.path / "members" / f"{member:03d}"


@contextmanager
def replaceable() -> Iterator[None]:
    """Add to the error for a member's damaged file that deleting it retrains that part."""
    try:
        yield
    except DamagedError as error:
        raise DamagedError(f"{error}; delete it, and that part is trained again") from error
