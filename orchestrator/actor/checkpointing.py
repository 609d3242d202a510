"""Write checkpoints beside the training: only what has changed, and as often as their cost allows.

A checkpoint is a set of named groups of tensors, in one or more files. A group with a number in
its name, such as "snapshot-7", always has the same content, so it is written once.
"""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, Self

from members import files
from members.errors import DamagedError
from members.files import Groups, Tensors
from members.nn.models import assign, cpu_copy, size_of
from members.posteriors.base import Base, frozen_weights
from members.posteriors.swag import Collector
from members.training.trainer import Trainer
from orchestrator.store.phases import Checkpoint, checkpoint_name, upload_name
from orchestrator.store.storage import Storage

# The share of a member's time that checkpoints may take, and the longest that they may be put off
# for that: one stall of the storage must not stop them for hours.
COST_SHARE, LONGEST_SECONDS = 0.02, 900
# The cost that is assumed until one has been measured.
SECONDS_PER_BYTE = 3e-9
# Groups share a file up to this size.
PART_BYTES = 2**26


@dataclass
class MemberState:
    """A trainer's state as groups, and the file that holds each as of the last checkpoint.

    `records` are the lists that grow in training, such as the history. Weights that equal those of
    `base` are not stored.
    """

    trainer: Trainer
    swag: Collector | None
    member: int
    phase: str
    records: dict[str, list[Any]]
    base: Base = field(default_factory=Base)
    parts: dict[str, str] = field(default_factory=dict)

    def restore(self, checkpoint: Checkpoint, storage: Storage) -> None:
        """Load a checkpoint, holding one snapshot at a time beside the trainer's own."""
        self.parts = checkpoint.parts
        for name, record in self.records.items():
            record[:] = checkpoint.metadata.get(name, [])
        try:
            names = [name for name in self.parts if self.swag or not name.startswith("swag")]
            state = dict(self._read(storage, [n for n in names if not n.startswith("snapshot")]))
            state = {name.partition("-")[0]: tensors for name, tensors in state.items()}
            shared = self.base.load_into(self.trainer.model)
            state["model"] = shared | state["model"] | state.pop("frozen", {})
            self.trainer.restore(state)
            recent = self._recent()
            for name, snapshot in self._read(storage, [name for name in names if name in recent]):
                assign(recent[name], snapshot)
        except (DamagedError, FileNotFoundError) as error:
            listing = storage.file(checkpoint_name(self.member, self.phase))
            raise DamagedError(
                f"{error}; delete {listing}, and that part is trained again"
            ) from error

    def _read(self, storage: Storage, names: list[str]) -> Iterator[tuple[str, Tensors]]:
        for part in dict.fromkeys(self.parts[name] for name in names):
            groups = files.read_lazily(storage.file(part), "checkpoint")[0]
            for name in (name for name in names if self.parts[name] == part):
                yield name, files.all_loaded(groups[name])

    def _recent(self) -> Groups:
        recent = self.swag.recent() if self.swag else {}
        return {f"snapshot-{number}": tensors for number, tensors in recent.items()}

    def groups(self) -> tuple[Groups, Groups]:
        """Return the groups that only a snapshot changes, oldest first, and then the others."""
        training = self.trainer.live_state()
        swag = training.pop("swag")
        collected = {f"swag-{self.swag.snapshots}": swag} if self.swag else {}
        return collected | self._recent(), training

    def unsaved_bytes(self) -> int:
        collected, training = self.groups()
        new = [collected[name] for name in collected if name not in self.parts]
        own = {n: one for n, one in training["model"].items() if n not in self.base.checksums}
        return size_of([new, training | {"model": own}])

    def with_frozen_apart(self, training: Groups) -> Groups:
        """Name the frozen weights by their checksum, since a network's own code may change them."""
        model = self.base.removed_from(training["model"])
        frozen = {n: one for n, one in frozen_weights(self.trainer.model).items() if n in model}
        rest = {"model": {name: one for name, one in model.items() if name not in frozen}}
        return training | rest | ({f"frozen-{files.checksum(frozen)}": frozen} if frozen else {})


class Checkpointer:
    """Writes the checkpoints of members that train together, in one background thread.

    Weights and optimiser states are copied first. SWAG's tensors are not, so `before_snapshot` must
    be called before each snapshot. The cost is the time that training waits, plus the thread's
    processor time.
    """

    def __init__(self, states: Sequence[MemberState], storage: Storage, seconds: float) -> None:
        self._states, self._storage, self._seconds = states, storage, seconds
        self._thread = ThreadPoolExecutor(1)
        self._checkpoints: dict[int, Checkpoint] = {}
        # Each write, with the groups in it that are views of SWAG's tensors.
        self._writes: list[tuple[Future[float], MemberState, list[str]]] = []
        self._waited, self._bytes, self._rate = 0.0, 0, SECONDS_PER_BYTE
        self._last = time.monotonic()
        self._due = self._last + seconds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Drop an unfinished checkpoint."""
        self._thread.shutdown(cancel_futures=True)

    def is_due(self) -> bool:
        if not self._seconds:
            return True
        if self._writes or time.monotonic() < self._due:
            return False
        cost = self._rate * sum(state.unsaved_bytes() for state in self._states)
        self._due = self._last + min(cost / COST_SHARE, LONGEST_SECONDS)
        return time.monotonic() >= self._due

    def begin(self) -> None:
        self._last = time.monotonic()
        self._due = self._last + self._seconds
        self._bytes = sum(state.unsaved_bytes() for state in self._states)
        for state in self._states:
            self._begin(state)
        self._waited = time.monotonic() - self._last

    def _begin(self, state: MemberState) -> None:
        collected, training = state.groups()
        training = state.with_frozen_apart(training)
        parts = {
            n: state.parts[n] for n in collected | training if _is_constant(n) and n in state.parts
        }
        new = {name: tensors for name, tensors in collected.items() if name not in parts}
        new |= {name: cpu_copy(tensors) for name, tensors in training.items() if name not in parts}
        for groups in _packed(new):
            name = upload_name(state.member, state.phase)
            parts |= dict.fromkeys(groups, name)
            write = self._thread.submit(self._write, name, groups)
            self._writes.append((write, state, [name for name in groups if name in collected]))
        obsolete = sorted({*state.parts.values()} - {*parts.values()})
        step, state.parts = state.trainer.step, parts
        records = {name: list(record) for name, record in state.records.items()}
        self._checkpoints[state.member] = Checkpoint(step, records, parts, obsolete)

    def _write(self, name: str, groups: Groups) -> float:
        start = time.thread_time()
        self._storage.create(name, files.encode_in_chunks("checkpoint", groups, {}))
        return time.thread_time() - start

    def before_snapshot(self, rank: int) -> None:
        """Wait for the writes of what the next snapshot changes: the moments and the oldest one."""
        start = time.monotonic()
        for write, state, names in self._writes:
            oldest = f"snapshot-{state.swag.snapshots + 1 - rank}" if state.swag else ""
            if any(name == oldest or name.startswith("swag") for name in names):
                wait([write])
        self._waited += time.monotonic() - start

    def finished(self, block: bool = False) -> dict[int, Checkpoint]:
        """Return each member's checkpoint once, when all its files are written."""
        # One thread writes in order, so the last write ends last.
        if not self._writes or not (block or not self._seconds or self._writes[-1][0].done()):
            return {}
        cost = self._waited + sum(write.result() for write, *_ in self._writes)
        self._rate, self._writes = cost / self._bytes, []
        checkpoints, self._checkpoints = self._checkpoints, {}
        return checkpoints


def _is_constant(group: str) -> bool:
    return "-" in group


def _packed(groups: Groups) -> Iterator[Groups]:
    """Divide the groups among files. Frozen weights get their own, as they outlive the others."""
    part: Groups = {}
    size = 0
    for name, tensors in groups.items():
        if part and (size + size_of(tensors) > PART_BYTES or name.startswith("frozen")):
            yield part
            part, size = {}, 0
        part[name], size = tensors, size + size_of(tensors)
    yield part
