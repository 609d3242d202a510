"""The driver's side of members' files: which phases are stored, and accepting new files."""

import io
import re
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, cast

import pandas as pd
import torch

from members import Posterior, files
from members.errors import DamagedError, InputError, StorageError
from members.files import Tensors
from members.posteriors.base import BASE_FILE, Base, check_base
from members.posteriors.stored import StoredPosterior
from orchestrator import locations
from orchestrator.locations import Address, Location
from orchestrator.methods import OWN, PRETRAIN
from orchestrator.store.locks import Lockable
from orchestrator.store.storage import PROBE_PREFIX, DirectStorage, RelayedPath, Storage

# One epoch's line of a training history.
Epoch = dict[str, float | None]
# The folder in which a search keeps one folder for each pretraining.
INNER = "pretrainings"
_UPLOAD = re.compile(r"members/(\d+)/checkpoints/([^/]+)/[0-9a-f]{16}\.safetensors")

_WEIGHTS = re.compile(r"members/(\d+)/(?:checkpoints/)?([^/]+)\.safetensors")


def member_name(member: int) -> str:
    return f"members/{member:03d}"


def result_name(member: int, phase: str) -> str:
    """Name a phase's result: a checkpoint for pretraining, or else a posterior."""
    return f"{member_name(member)}/{phase}.safetensors"


def open_base(storage: Storage) -> Base:
    """Open the frozen weights that the members' files leave out. Most folders have none."""
    return Base.open(storage.file(BASE_FILE))


def missing_base(storage: Storage) -> str:
    return (
        f"{storage.file(BASE_FILE)} is missing: restore it, or let `multiswag train` write it again"
    )


def open_result(storage: Storage, member: int, phase: str) -> StoredPosterior:
    """Open a phase's posterior, and check that the folder has the weights that it leaves out."""
    stored = StoredPosterior.open(storage.file(result_name(member, phase)))
    if stored.lazy.base:
        if not (checksums := open_base(storage).checksums):
            raise InputError(missing_base(storage))
        check_base(stored.lazy.base, checksums, str(storage.file(BASE_FILE)))
    return stored


def checkpoint_name(member: int, phase: str) -> str:
    return f"{member_name(member)}/checkpoints/{phase}.safetensors"


def own_files(member: int) -> str:
    """Name the folder in which the user's training function keeps its files."""
    return f"checkpoints/{member:03d}"


def upload_name(member: int, phase: str) -> str:
    """Make up a name for a worker's file, which no other worker will use."""
    return f"{_uploads(member, phase)}/{secrets.token_hex(8)}.safetensors"


def _uploads(member: int, phase: str) -> str:
    return f"{member_name(member)}/checkpoints/{phase}"


@dataclass(frozen=True)
class Checkpoint:
    """An unfinished phase. `parts` names the file that holds each group of tensors.

    `obsolete` names the files that only the checkpoint before this one needed.
    """

    step: int
    metadata: dict[str, Any]
    parts: dict[str, str]
    obsolete: list[str] = field(default_factory=list)


@dataclass
class Resume:
    """The phases that a member still needs, and the checkpoint that the first starts from.

    `start` has trained weights to load over the initial ones, less the frozen ones that the
    folder's base holds. `files` lists what the user's training function has saved so far.
    """

    phases: list[str]
    checkpoint: Checkpoint | None = None
    start: Tensors | None = None
    files: list[str] = field(default_factory=list)

    @property
    def position(self) -> tuple[tuple[str, ...], int]:
        return tuple(self.phases), self.checkpoint.step if self.checkpoint else 0


@dataclass(frozen=True)
class TrainingUpdate:
    """A member's progress in a phase. It may announce a checkpoint, or the file of the result.

    `moves` has the upload for each changed file in `own_files`, and None for a deleted one.
    """

    phase: str
    epochs: float
    device: str
    history: list[Epoch]
    checkpoint: Checkpoint | None = None
    result: str | None = None
    moves: dict[str, str | None] = field(default_factory=dict)

    @property
    def has_files(self) -> bool:
        return bool(self.checkpoint or self.result)


class PhaseFiles(Lockable):
    """The members' files in a folder. Only the driver that holds its lock commits a file."""

    def __init__(self, address: Address) -> None:
        # A worker that cannot reach the folder reads it through the driver.
        is_relayed = isinstance(address, RelayedPath)
        self.path = cast(Location, address) if is_relayed else locations.locate(address).absolute()
        self.storage = DirectStorage(self.path)

    def write(self, path: Location, content: bytes) -> None:
        self._check_lock()
        locations.write(path, content)

    def phase_path(self, member: int, phase: str) -> Location:
        return self.path / result_name(member, phase)

    def checkpoint_path(self, member: int, phase: str) -> Location:
        return self.path / checkpoint_name(member, phase)

    def member_files(self, member: int | None = None) -> list[str]:
        """Name the files of one member or of all, without the parts of checkpoints."""
        within = "members" if member is None else member_name(member)
        return [name for name in self._files_in(within) if not _UPLOAD.fullmatch(name)]

    def has_training(self) -> bool:
        """Whether any member has weights stored. The curves of a user's function do not count."""
        return any(
            not name.endswith(f"/checkpoints/{OWN}.safetensors") for name in self.member_files()
        )

    def missing_phases(self, member: int, phases: Iterable[str]) -> list[str]:
        """List unfinished phases. Lost pretraining is ignored if all later phases are stored."""
        phases = list(phases)
        missing = [phase for phase in phases if not self.phase_path(member, phase).exists()]
        return [] if missing == [PRETRAIN] and len(phases) > 1 else missing

    def resume(self, member: int, phases: Iterable[str]) -> Resume:
        missing = self.missing_phases(member, phases)
        with with_retrain_advice():
            checkpoint = self.read_checkpoint(member, missing[0])
        stored = locations.files_in(self.path / own_files(member)) if missing[0] == OWN else []
        return Resume(missing, checkpoint, files=stored)

    def read_checkpoint(self, member: int, phase: str) -> Checkpoint | None:
        try:
            groups, metadata = files.read(self.checkpoint_path(member, phase), "checkpoint")
        except FileNotFoundError:
            return None
        # A checkpoint that lists no parts holds all groups itself.
        parts = metadata.pop("parts", dict.fromkeys(groups, checkpoint_name(member, phase)))
        return Checkpoint(int(groups["loop"]["step"]), metadata, parts)

    def commit(self, member: int, phase: str, update: TrainingUpdate) -> None:
        """Accept the files that an update announces."""
        for name, upload in update.moves.items():
            self._check_lock()
            target = self.path / own_files(member) / name
            locations.move(self.path / upload, target) if upload else locations.remove(target)
        if checkpoint := update.checkpoint:
            for name in set(checkpoint.parts.values()):
                if not (self.path / name).exists():  # A worker may have lost its mount.
                    raise StorageError(
                        f"a worker wrote {self.path / name}, and the driver does not see it: check "
                        "that their disk is still shared. The same command resumes"
                    )
            step = {"loop": {"step": torch.tensor(checkpoint.step)}}
            metadata = checkpoint.metadata | {"parts": checkpoint.parts}
            content = files.encode("checkpoint", step, metadata)
            self.write(self.checkpoint_path(member, phase), content)
            for name in filter(_UPLOAD.fullmatch, checkpoint.obsolete):
                locations.remove(self.path / name)
        elif update.result:
            history = pd.DataFrame(update.history).to_csv(index=False).encode()
            self.commit_result(member, phase, update.result, history)

    def commit_result(self, member: int, phase: str, upload: str, history: bytes) -> None:
        self.write(self._member(member) / f"{phase}.csv", history)
        locations.move(self.path / upload, self.phase_path(member, phase))
        self.remove(self._unneeded(member, phase))
        locations.remove_if_empty(self.path / _uploads(member, phase))

    def keep_variant(self, phase: str, variant: str) -> None:
        """Rename `variant`, such as "swag-0.01", to `phase` in each member. Delete the others."""
        self._check_lock()
        names = self.member_files()
        # The history moves first, since a result marks its phase as stored.
        for name in sorted(names, key=lambda name: name.endswith(".safetensors")):
            path = self.path / name
            if path.stem == variant and path.parent.name != "checkpoints":
                locations.move(path, path.with_name(phase + path.suffix))
            elif path.stem.startswith(f"{phase}-"):
                locations.remove(path)

    def leftovers(self) -> Iterator[Location]:
        """Yield the files that were never committed, or that finished phases have left behind."""
        written = "members", "trials", "summaries", "surfaces", "figures"
        yield from locations.partial_files(self.path, written)
        for path in self.path.iterdir():
            if path.name.startswith(PROBE_PREFIX):
                yield from (path / name for name in locations.files_in(path))
        uploads = filter(None, map(_UPLOAD.fullmatch, self._files_in("members")))
        for member, phase in {(int(match[1]), match[2]) for match in uploads}:
            with suppress(InputError):  # A damaged checkpoint is reported if it is needed.
                yield from self._unneeded(member, phase)

    def remove_leftovers(self) -> None:
        """No worker of this driver may be writing."""
        self.remove(self.leftovers())
        for path in self.path.iterdir():
            if path.name.startswith(PROBE_PREFIX):
                locations.remove_if_empty(path)

    def remove(self, paths: Iterable[Location]) -> None:
        """Delete files, and any folder of uploads that this leaves empty."""
        for path in list(paths):
            self._check_lock()
            locations.remove(path)
            if path.parent.parent.name == "checkpoints":
                locations.remove_if_empty(path.parent)

    def phase_files(self) -> dict[str, list[Location]]:
        """Return every member's weights by the phase's stored name: results, and checkpoints."""
        found = defaultdict(list)
        for name in self._files_in("members"):
            if match := _UPLOAD.fullmatch(name) or _WEIGHTS.fullmatch(name):
                found[match[2]].append(self.path / name)
        return found

    def _unneeded(self, member: int, phase: str) -> Iterator[Location]:
        """Yield a finished phase's checkpoint, and every upload that no checkpoint lists."""
        checkpoint = None
        if not self.phase_path(member, phase).exists():
            checkpoint = self.read_checkpoint(member, phase)
        elif (listing := self.checkpoint_path(member, phase)).exists():
            yield listing
        for name in filter(_UPLOAD.fullmatch, self._files_in(_uploads(member, phase))):
            if not checkpoint or name not in checkpoint.parts.values():
                yield self.path / name

    def read_history(self, member: int, phase: str) -> bytes:
        """Return a phase's CSV file, or no bytes if it is gone."""
        try:
            return (self._member(member) / f"{phase}.csv").read_bytes()
        except FileNotFoundError:
            return b""

    def history(self, member: int, phase: str) -> list[Epoch]:
        """Return a phase's training history, or [] if its file is gone."""
        try:
            return pd.read_csv(io.BytesIO(self.read_history(member, phase))).to_dict("records")  # type: ignore[return-value]
        except ValueError:
            return []

    def open_posterior(self, member: int, phase: str) -> StoredPosterior:
        with with_retrain_advice():
            return open_result(self.storage, member, phase)

    def read_posterior(self, member: int, phase: str) -> Posterior:
        with with_retrain_advice():
            return Posterior.load(self.phase_path(member, phase))

    def _member(self, member: int) -> Location:
        return self.path / member_name(member)

    def _files_in(self, folder: str) -> list[str]:
        return [f"{folder}/{name}" for name in locations.files_in(self.path / folder)]


@contextmanager
def with_retrain_advice() -> Iterator[None]:
    """Add to the error for a member's damaged file that deleting it retrains that part."""
    try:
        yield
    except DamagedError as error:
        raise DamagedError(f"{error}; delete it, and that part is trained again") from error
