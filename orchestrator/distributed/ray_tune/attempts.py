"""Let only a trial's latest attempt use the folder, since Tune retries a trial that seems lost."""

import threading
from collections import Counter
from functools import partial
from typing import Any

from members.errors import StorageError
from orchestrator.store.searches import SearchFolder


class Attempts:
    """Runs in the driver, and numbers the attempts at each learning rate."""

    def __init__(self, folder: SearchFolder) -> None:
        self._folder = folder
        self._latest: Counter[float] = Counter()
        self._locks: dict[float, threading.Lock] = {}

    def begin(self, lr: float) -> int:
        with self._locks.setdefault(lr, threading.Lock()):
            self._latest[lr] += 1
            return self._latest[lr]

    def call(self, lr: float, attempt: int, method: str, *arguments: Any) -> Any:
        with self._locks[lr]:
            if attempt != self._latest[lr]:
                raise StorageError(f"another worker has taken over the trial of lr {lr:g}")
            return getattr(self._folder, method)(*arguments)


class AttemptFolder:
    """Stands for the `SearchFolder` in one attempt. `attempts` may be a proxy."""

    def __init__(self, attempts: Attempts, lr: float) -> None:
        self._call = partial(attempts.call, lr, attempts.begin(lr))

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)
