"""Record the driver's progress: `run.log` for people, `status.json` for `multiswag status`."""

import json
import math
import os
import socket
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from members.data.preprocessing.names import printable
from members.errors import StorageError
from members.redaction import redacted
from orchestrator import locations
from orchestrator.store.folder import Folder
from orchestrator.store.records import read_json

SAVE_SECONDS = 2.0
UPLOAD_SECONDS = 30.0

Ending = Literal["finished", "interrupted", "failed"]


@dataclass
class Activity:
    """The driver's status. `work` maps each active task, such as "member 3", to its progress."""

    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    updated: float = 0.0
    work: dict[str, str] = field(default_factory=dict)
    lost_workers: int = 0
    ending: Ending | None = None
    error: str = ""


class RunLog:
    """Keeps what it is given until `open`, since the folder may turn out to be another run's."""

    def __init__(self, folder: Folder) -> None:
        self.activity = Activity()
        self._folder, self.is_open = folder, False
        self._saved = self._uploaded = -math.inf
        self._unsaved = ""

    def open(self) -> None:
        self.is_open = True

    def log(self, text: str) -> None:
        self._unsaved += f"{time.strftime('%Y-%m-%d %H:%M:%S')} {printable(redacted(text))}\n"
        # An object cannot be appended to, so there lines gather until the next upload.
        if self.is_open and isinstance(log := self._folder.log, Path):
            lines, self._unsaved = self._unsaved, ""
            try:
                with log.open("a", encoding="utf-8", errors="replace") as file:
                    file.write(lines)
            except OSError as error:
                raise StorageError.writing(log, error) from error
        self.save_if_due()

    def save_if_due(self) -> None:
        if self.is_open and time.monotonic() - self._saved >= SAVE_SECONDS:
            self._save()

    def end(self, ending: Ending, error: str = "") -> None:
        self.activity.ending, self.activity.error, self.activity.work = ending, redacted(error), {}
        self._save()

    def _save(self) -> None:
        folder, now = self._folder, time.monotonic()
        self.activity.updated = time.time()
        folder.write(folder.status, json.dumps(asdict(self.activity), indent=2).encode())
        if self._unsaved and (self.activity.ending or now - self._uploaded >= UPLOAD_SECONDS):
            earlier = locations.read(folder.log) if folder.log.exists() else b""
            folder.write(folder.log, earlier + self._unsaved.encode(errors="replace"))
            self._unsaved, self._uploaded = "", now
        self._saved = time.monotonic()


def read_activity(folder: Folder) -> Activity | None:
    """Read the last driver's status, if one was stored."""
    return read_json(Activity, folder.status) if folder.status.exists() else None
