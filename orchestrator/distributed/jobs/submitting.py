"""Send an order as a job, and see it through: a job that is lost is sent again, and resumes."""

import secrets
import sys
import time
from pathlib import Path
from typing import Any

from members.errors import InputError, MultiswagError
from members.redaction import redacted_settings
from orchestrator.devices import to_stderr
from orchestrator.distributed.jobs.client import MOST_RESENDS, Jobs, SubmittedJob
from orchestrator.distributed.jobs.delivery import Delivery, Shipment
from orchestrator.distributed.jobs.following import Follower
from orchestrator.distributed.jobs.local_files import is_here, read_by_workers
from orchestrator.distributed.jobs.needs import needs, own_code
from orchestrator.distributed.jobs.orders import Order
from orchestrator.locations import is_uri
from orchestrator.settings import Experiment
from orchestrator.store import archiving, head
from orchestrator.version import __version__


class Submission:
    """An order, and the job that last took it. `storage` is that job's folder."""

    name: str
    storage: str

    def __init__(self, jobs: Jobs, order: Order) -> None:
        self._jobs, self.order, self.storage = jobs, order, order.storage
        # Code and data are read once, so that an edit cannot keep a lost job from resuming.
        self._code = own_code(order.experiment, order.kind) if order.experiment else {}
        local = {path: key for path, key in order.paths.items() if is_here(path)}
        self._shipment = Shipment(local, read_by_workers(order.experiment or Experiment()))

    @property
    def is_shared(self) -> bool:
        """Whether the job writes to `out` itself, so that nothing needs downloading."""
        if (out := self.order.out) != self.storage:
            return False
        if is_uri(out) or (self.order.kind == "evaluate" and not Path(out).exists()):
            return True
        return archiving.identifier(Path(out)) is not None and not archiving.copied_run(Path(out))

    def send(self, again: bool = False) -> None:
        jobs, order = self._jobs, self.order
        read = (order.arguments.get(name, {}).get("path", "") for name in ("run", "source"))
        uris = [order.storage, *read]
        needs(jobs.dashboard, order.kind, order.experiment, uris)  # It refuses an old Ray early.
        self._check_free()
        delivered = self._shipment.deliver(jobs)
        if order.seed and order.seed not in delivered.digests:  # The cluster has that run itself.
            self.storage = delivered.places[order.seed]
            self._check_free()
        self.name = f"{head.slug(order.out)}-{secrets.token_hex(3)}"
        labels = redacted_settings({"kind": order.kind, "storage": self.storage, "out": order.out})
        record = labels | {"job": self.name, "started": time.time()}
        record["contents"] = sorted(delivered.digests.values())
        uris += delivered.places.values()
        spec = needs(jobs.dashboard, order.kind, order.experiment, uris)
        spec["function"] = "orchestrator.cli.in_job:carry_out"
        spec["arguments"] = self._arguments(delivered) | {"record": record, "again": again}
        labels["multiswag"] = __version__
        # The run must not land in the head's copy of a sent folder that holds its path.
        places = ({} if is_uri(self.storage) else {self.storage: self.storage}) | delivered.places
        jobs.dashboard.patiently(
            lambda: jobs.start(self.name, spec, labels, places, delivered.packages)
        )
        to_stderr(f"Sent {self.name}, which keeps its files in {labels['storage']}")

    def see_through(self) -> SubmittedJob:
        """Follow the job until it succeeds, is stopped, or fails with an error of its own."""
        resends = 0
        while not (job := Follower(self._jobs, self.name, sys.stderr).follow()) or job.was_lost:
            fate = f"was lost ({job.cause})" if job else "was lost when the head restarted"
            if (resends := resends + 1) > MOST_RESENDS:
                raise MultiswagError(
                    f"{self.name} {fate}, and was sent {resends} times; the same command resumes"
                )
            to_stderr(
                f"{self.name} {fate}: sending it again to resume ({resends} of {MOST_RESENDS})"
            )
            self.send(again=True)
        return job

    def _arguments(self, delivered: Delivery) -> dict[str, Any]:
        order = self.order
        is_seeded = order.seed in delivered.digests
        is_copy = not (is_uri(order.out) or order.output or is_seeded)
        folder = {"path": "/".join(filter(None, [self.storage, order.output]))}
        return {
            "arguments": order.arguments | {order.folder_as: folder},
            "storage": self.storage,
            "seed": order.seed if is_seeded else None,
            "copy_of": archiving.copied_run(Path(order.out)) if is_copy else None,
            "code": self._code,
            "not_sent": {p: key for p, key in order.paths.items() if p not in delivered.places},
            "address": self._jobs.dashboard.address,
        }

    def _check_free(self) -> None:
        for job in self._jobs.dashboard.patiently(self._jobs.all):
            if job.storage == redacted_settings(self.storage) and not job.ended:
                raise InputError(
                    f"{job.name} is at work in {self.storage}: follow it, or stop it first"
                )
