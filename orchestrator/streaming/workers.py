"""Where work on many files is done: in this process, or by the tasks of Ray Data."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

from orchestrator.devices import Notify
from orchestrator.locations import Location
from orchestrator.store.storage import DirectStorage, Storage

T = TypeVar("T")
R = TypeVar("R")


class Workers(Protocol):
    def map(self, work: Callable[[T], R], items: Iterable[T], in_order: bool = True) -> Iterator[R]:
        """Yield each item's result. `work` may be called again if its worker is lost."""

    def relay_to(self, folder: Location) -> Storage:
        """Return a storage through which `work` can read one of the driver's folders."""

    def way_to(self, file: Location, note: Notify) -> Callable[[], Storage]:
        """Return a function that gives `work` its best way to write beside that file."""


class ThisProcess:
    def map(self, work: Callable[[T], R], items: Iterable[T], in_order: bool = True) -> Iterator[R]:
        return map(work, items)

    def relay_to(self, folder: Location) -> Storage:
        return DirectStorage(folder)

    def way_to(self, file: Location, note: Notify) -> Callable[[], Storage]:
        return lambda: DirectStorage(file.parent)
