"""A task, and the worker that runs it: in a Ray actor, or in the driver's own process."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

import torch

from members.errors import LostWorker
from members.posteriors.base import Base
from members.training.parallel import DataParallelRank
from orchestrator.data import Dataset
from orchestrator.store.base_copies import fetch_base
from orchestrator.store.phases import with_retrain_advice
from orchestrator.store.storage import Storage

T = TypeVar("T")
# Passes an update from a running task to the driver.
Send = Callable[[Any], None]


@dataclass
class Worker:
    """What a process has loaded of one run. It is kept until the process takes another run's task.

    `parallel` is set if the process is one of several that train a member together. Setting
    `pause` asks the built-in loop to write a checkpoint and raise `Paused`.
    """

    data: Dataset
    storage: Storage
    device: torch.device
    parallel: DataParallelRank | None = None
    pause: threading.Event = field(default_factory=threading.Event)
    _held: dict[object, Any] = field(default_factory=dict, init=False)

    @cached_property
    def base(self) -> Base:
        """The frozen weights, which every member, phase and evaluation shares."""
        with with_retrain_advice():
            return fetch_base(self.storage)

    def hold(self, kind: object, build: Callable[[], T]) -> T:
        """Keep what `build` returns for the next task of that kind. It replaces any other kind's.

        Each kind of task has a network of its own, and a GPU may have room for only one.
        """
        if kind not in self._held:
            self._held.clear()
            self._held[kind] = build()
        return self._held[kind]

    def release(self, keep: object = None) -> None:
        """Free what is held, unless it is of the kind `keep`."""
        if keep not in self._held:
            self._held.clear()


class TaskStopped(BaseException):
    """Raised by `send` to end a task early. The user's `except Exception` lets it through."""


class Paused(LostWorker):
    """The task has stored all its progress and stopped, as it was asked to."""


class Hung(LostWorker):
    """The task has stopped making progress. The message has its stack."""


class Place(Enum):
    """Where a task may run."""

    WORKER = auto()
    # It needs no GPU, so the driver runs it if that holds up no other task.
    ANYWHERE = auto()
    # It reads files that only the driver may have.
    DRIVER = auto()


class Task(ABC, Generic[T]):
    """A piece of work that any worker can run, given the data and the folder of the task's run.

    A task changes no file. It only creates files under new names, which the driver then accepts, so
    it can be run again after its worker is lost.
    """

    # What the user is told when the task is retried, and which settings save memory if it keeps on.
    ON_RETRY: ClassVar[str] = "is retried on another"
    MEMORY_SETTINGS: ClassVar[str] = "evaluate.batch_size or resources.workers"

    @property
    @abstractmethod
    def label(self) -> str:
        """What messages call the task, such as "member 3"."""

    @property
    def place(self) -> Place:
        return Place.WORKER

    @property
    def processes(self) -> int:
        """The number of processes that run the task together."""
        return 1

    @property
    def parts(self) -> int:
        """The number of tasks that it could be divided into, if more workers came."""
        return 1

    @abstractmethod
    def run(self, worker: Worker, send: Send) -> T:
        """Do the work, and return its result. Updates and the result hold only CPU data."""
