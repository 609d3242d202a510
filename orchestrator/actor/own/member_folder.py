"""`member.folder`: a part of the run's folder, or else a local copy that is kept in step."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from members import files
from orchestrator import locations
from orchestrator.methods import OWN
from orchestrator.store.phases import own_files, upload_name
from orchestrator.store.storage import DirectStorage, Storage


@dataclass
class MemberFolder:
    """The function's files are in `path`. If that is a copy, changes go to `storage`."""

    path: Path
    member: int
    storage: Storage | None = None

    def __post_init__(self) -> None:
        # The time of change and the size of each file, when it was last seen.
        self._seen = self._polled = self._listing()

    def is_quiet(self) -> bool:
        """Whether nothing has changed since this was last asked, as when writing has ended."""
        before, self._polled = self._polled, self._listing()
        return before == self._polled

    def changes(self) -> dict[str, str | None] | None:
        """Return None if no file has changed. A copy uploads those that have, oldest first.

        The result then names each one's upload, or has None for a file that was deleted.
        """
        if (found := self._listing()) == self._seen:
            return None
        uploads: dict[str, str | None] = {}
        if self.storage:
            changed = [name for name in found if found[name] != self._seen.get(name)]
            for name in sorted(changed, key=found.__getitem__):
                with suppress(FileNotFoundError), (self.path / name).open("rb") as file:
                    upload = upload_name(self.member, OWN)
                    self.storage.create(upload, iter(partial(file.read, files.CHUNK_BYTES), b""))
                    uploads[name] = upload
            uploads |= dict.fromkeys(self._seen.keys() - found.keys())
        self._seen = found
        return uploads

    def _listing(self) -> dict[str, tuple[int, int]]:
        found = {}
        for name in locations.files_in(self.path):
            with suppress(FileNotFoundError):  # Another thread may be rotating checkpoints.
                status = (self.path / name).stat()
                found[name] = status.st_mtime_ns, status.st_size
        return found


@contextmanager
def member_folder(storage: Storage, member: int, stored: list[str]) -> Iterator[MemberFolder]:
    """Open the member's folder. `stored` names the files that the run has in it.

    A worker that seemed lost may still be at work there. Its successor then works in a copy.
    """
    if isinstance(storage, DirectStorage) and isinstance(storage.path, Path):
        (path := storage.path / own_files(member)).mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(path.with_name(f".{path.name}.lock"), timeout=0))
            except Timeout:
                pass
            else:
                yield MemberFolder(path, member)
                return
    with tempfile.TemporaryDirectory(prefix="multiswag-") as copy:
        for name in stored:
            with (
                suppress(FileNotFoundError),  # That worker may have deleted an old checkpoint.
                storage.file(f"{own_files(member)}/{name}").open("rb") as source,
                files.writing(Path(copy, name)) as target,
            ):
                shutil.copyfileobj(source, target, files.CHUNK_BYTES)
        yield MemberFolder(Path(copy), member, storage)
