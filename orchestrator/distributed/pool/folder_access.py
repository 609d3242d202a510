"""Decide for each worker whether it uses the run's folder itself, or through the driver."""

from contextlib import ExitStack, closing
from functools import cached_property

from orchestrator.distributed.pool.driver_proxy import driver_proxies
from orchestrator.distributed.pool.worker_pool import WorkerHandle
from orchestrator.locations import Location
from orchestrator.progress import Display
from orchestrator.store.storage import DirectStorage, FileServer, RelayedStorage, Storage


class FolderAccess(ExitStack):
    """The relay takes a process, so it starts only when a worker needs it. `close` ends it."""

    def __init__(self, path: Location, display: Display) -> None:
        super().__init__()
        self.server = FileServer(path)
        self._display = display
        self._obstacles: dict[WorkerHandle, str] = {}

    def storage_for(self, handle: WorkerHandle) -> Storage:
        if handle not in self._obstacles:
            obstacle = max(map(self.server.obstacle, handle.info.probes))
            if obstacle and obstacle not in self._obstacles.values():
                self._display.note(
                    f"The worker on {handle.node} cannot use the folder ({obstacle}), so its files "
                    "pass through the driver; a shared disk or a bucket is faster for large members"
                )
            self._obstacles[handle] = obstacle
        return self._relay if self._obstacles[handle] else DirectStorage(self.server.path)

    @cached_property
    def _relay(self) -> RelayedStorage:
        self.enter_context(closing(self.server))
        (proxy,) = self.enter_context(driver_proxies(self.server))
        return RelayedStorage(proxy, str(self.server.path))
