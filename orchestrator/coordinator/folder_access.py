"""Decide for each worker whether it uses the run's folder itself, or through the driver."""

from contextlib import ExitStack, closing
from functools import cached_property

from orchestrator.coordinator.worker_pool import WorkerHandle
from orchestrator.distributed.driver_proxy import driver_proxies
from orchestrator.locations import Location
from orchestrator.progress import Display
from orchestrator.store.storage import DirectStorage, FileServer, RelayedStorage, Storage


class FolderAccess(ExitStack):
    """The relay takes a process, so it starts only when a worker needs it. `close` ends it."""

    def __init__(self, path: Location, display: Display) -> None:
        super().__init__()
        self.server = FileServer(path, display.note)
        self._is_direct: dict[WorkerHandle, bool] = {}

    def storage_for(self, handle: WorkerHandle) -> Storage:
        if handle not in self._is_direct:
            probes = handle.info.probes
            self._is_direct[handle] = all(self.server.passes(one, handle.node) for one in probes)
        return DirectStorage(self.server.path) if self._is_direct[handle] else self._relay

    @cached_property
    def _relay(self) -> RelayedStorage:
        self.enter_context(closing(self.server))
        (proxy,) = self.enter_context(driver_proxies(self.server))
        return RelayedStorage(proxy, str(self.server.path))
