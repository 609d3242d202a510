"""Publish a command's progress among Ray's metrics, which Prometheus can collect."""

import ray
from ray.util.metrics import Counter, Gauge


class Metrics:
    """Ray adds `ray_` to each name. The tag `JobId` is Ray's id of the driver."""

    def __init__(self) -> None:
        self._job = {"JobId": ray.get_runtime_context().get_job_id()}
        self._progress = Gauge("multiswag_progress", "The share that is done.", ("JobId", "work"))
        self._busy = Gauge("multiswag_busy_workers", "Workers that have a task.", ("JobId",))
        self._lost = Counter("multiswag_lost_workers", "Workers that ended or hung.", ("JobId",))

    def progress(self, work: str, share: float) -> None:
        self._progress.set(share, self._job | {"work": work})

    def busy(self, workers: int) -> None:
        self._busy.set(workers, self._job)

    def lost(self) -> None:
        self._lost.inc(1, self._job)
