"""Let only a trial's latest attempt use the folder, since one that seemed lost may go on."""

import threading
from collections import Counter
from functools import partial
from typing import Any

from members.errors import StorageError
from orchestrator.search.trial_folder import TrialFolder


class Attempts:
    """Runs in the driver, and numbers the attempts at each of the `running` trials."""

    def __init__(self, running: dict[str, TrialFolder]) -> None:
        self._running = running
        self._latest: Counter[str] = Counter()
        self._locks: dict[str, threading.Lock] = {}

    def begin(self, name: str) -> int:
        with self._locks.setdefault(name, threading.Lock()):
            self._latest[name] += 1
            return self._latest[name]

    def call(self, name: str, attempt: int, method: str, *arguments: Any) -> Any:
        with self._locks[name]:
            folder = self._running.get(name)
            if attempt != self._latest[name] or folder is None:
                raise StorageError(f"another worker has taken over the trial {name}")
            return getattr(folder, method)(*arguments)


class AttemptFolder:
    """Stands for the `TrialFolder` in one attempt. `attempts` may be a proxy."""

    def __init__(self, attempts: Attempts, name: str) -> None:
        self._call = partial(attempts.call, name, attempts.begin(name))

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)
