"""Let only a trial's latest attempt use the folder, since Tune retries a trial that seems lost."""

import threading
from collections import Counter
from functools import partial
from typing import Any

from members.errors import StorageError
from orchestrator.search.trials import Search


class Attempts:
    """Runs in the driver, and numbers the attempts at each trial."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._latest: Counter[str] = Counter()
        self._locks: dict[str, threading.Lock] = {}

    def begin(self, name: str) -> int:
        with self._locks.setdefault(name, threading.Lock()):
            self._latest[name] += 1
            return self._latest[name]

    def call(self, name: str, attempt: int, method: str, *arguments: Any) -> Any:
        with self._locks[name]:
            folder = self._search.running.get(name)
            if attempt != self._latest[name] or folder is None:
                label = self._search.specs[name].label
                raise StorageError(f"another worker has taken over the trial of {label}")
            return getattr(folder, method)(*arguments)


class AttemptFolder:
    """Stands for the `TrialFolder` in one attempt. `attempts` may be a proxy."""

    def __init__(self, attempts: Attempts, name: str) -> None:
        self._call = partial(attempts.call, name, attempts.begin(name))

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)
