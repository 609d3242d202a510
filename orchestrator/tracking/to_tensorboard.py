"""Write TensorBoard's event files: a folder for the run, and one inside it for each member.

`SummaryWriter` is not used, since it keeps a thread and an open file for every folder.
"""

import os
import time
from itertools import groupby
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from orchestrator.store.run_log import Ending
from orchestrator.tracking.interface import Reading, TrackedRun, Tracker

EVENTS = "events.out.tfevents"


class TensorBoard(Tracker):
    NAME = "TensorBoard"

    def __init__(self, root: str) -> None:
        self._root = Path(root)
        # TensorBoard reads files in the order of their names. A killed command's may be cut off,
        # so each command starts new ones.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._file_name = f"{EVENTS}.{seconds}.{nanoseconds:09d}.{os.getpid()}"

    def open(self, run: TrackedRun) -> None:
        mark = run.id[:8]
        earlier = sorted(self._root.glob(f"*-{mark}"))  # The run's folder may have been renamed.
        self._run = earlier[0] if earlier else self._root / f"{run.name[:60]}-{mark}"
        if not run.is_choosing:  # TensorBoard shows only the first settings that it gets.
            summary = hparams_pb(run.settings, trial_id=self._run.name)
            self._append(None, [Event(wall_time=time.time(), summary=summary)])

    def last_points(self, member: int | None) -> list[Reading]:
        last = {}
        for path in sorted(self._folder(member).glob(f"{EVENTS}.*")):
            for event in LegacyEventFileLoader(str(path)).Load():
                for value in event.summary.value:
                    if value.HasField("simple_value"):
                        last[value.tag] = Reading(value.tag, event.step, value.simple_value)
        return list(last.values())

    def write(self, member: int | None, points: list[Reading]) -> None:
        events = []
        for step, group in groupby(points, lambda point: point.step):
            values = [Summary.Value(tag=one.name, simple_value=one.value) for one in group]
            events.append(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))
        self._append(member, events)

    def close(self, ending: Ending) -> None:
        """TensorBoard shows no status, and no file is open."""

    def _folder(self, member: int | None) -> Path:
        return self._run if member is None else self._run / f"member_{member:03d}"

    def _append(self, member: int | None, events: list[Event]) -> None:
        folder = self._folder(member)
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / self._file_name).open("ab") as file:
            if not file.tell():
                events = [Event(wall_time=time.time(), file_version="brain.Event:2"), *events]
            for event in events:
                RecordWriter(file).write(event.SerializeToString())
