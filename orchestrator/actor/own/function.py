"""Call the user's training function for one member, and store what it returns."""

import copy
import os
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from members import Posterior, heartbeat
from members.ambient import default_state
from members.errors import DivergedError, InputError, MultiswagError, StorageError
from members.inference.draws import using_mean
from members.nn.models import device_of, forward
from members.seeds import derive_seed, seeded
from members.usercode import own_lines
from orchestrator.actor.initial_weights import starting_network
from orchestrator.actor.loop import REPORT_SECONDS
from orchestrator.actor.own.member import Member
from orchestrator.actor.own.member_folder import MemberFolder, member_folder
from orchestrator.actor.own.results import BUILD_IT, by_phase, write_posterior, write_summary
from orchestrator.actor.worker import Send, TaskStopped, Worker
from orchestrator.data import Dataset
from orchestrator.locations import check_whole
from orchestrator.methods import OWN
from orchestrator.planning.plan import Plan
from orchestrator.store.phases import Checkpoint, Epoch, Resume, TrainingUpdate

WATCH_SECONDS = 2.0


class _Curves:
    """Collects a member's reports, and sends them on. They are stored when its folder changes."""

    def __init__(self, resume: Resume, folder: MemberFolder, device: str, send: Send) -> None:
        saved = resume.checkpoint
        self.history: list[Epoch] = saved.metadata["history"] if saved else []
        self._folder, self._device, self._send = folder, device, send
        self._resumed, self._sent = bool(self.history), -REPORT_SECONDS
        self._lock = threading.Lock()

    def record(self, scores: Epoch) -> None:
        heartbeat.beat()
        with self._lock:
            if self._resumed and (epoch := scores.get("epoch")) is not None:
                # The function goes back to its last checkpoint, and repeats what came after it.
                self.history = [one for one in self.history if (one["epoch"] or 0) < epoch]
            self._resumed = False
            self.history.append({"epoch": len(self.history) + 1.0} | scores)
            self.send()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Also send the folder's changes whenever they have ceased, and at the end of the block."""
        ended = threading.Event()

        def watch() -> None:
            while not ended.wait(WATCH_SECONDS):
                # The next report, or the end, raises these again.
                with self._lock, suppress(OSError, TaskStopped):
                    if self._folder.is_quiet():
                        self.send()

        (thread := threading.Thread(target=watch, daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            self.send()

    def send(self) -> None:
        moves, now = self._folder.changes(), time.monotonic()
        if moves is None and now - self._sent < REPORT_SECONDS:
            return
        history, self._sent = list(self.history), now
        saved = None if moves is None else Checkpoint(len(history), {"history": history}, {})
        update = TrainingUpdate(OWN, len(history), self._device, history, saved, moves=moves or {})
        self._send({self._folder.member: update})


def call_function(plan: Plan, worker: Worker, index: int, resume: Resume, send: Send) -> None:
    """Train the member in this thread. `send` gets each update, and the results last."""
    function, train = plan.function, plan.experiment.train
    data, storage, device = worker.data, worker.storage, worker.device
    assert function
    for name, value in train.params.items():
        check_whole(f"train.params.{name}", value)
    with suppress(OSError):  # Relative paths mean what they do on the driver, if they can.
        os.chdir(function.folder)
    # Reading `data.loss` builds the user's datasets. Do it first: it imports their files anew.
    _, base = data.loss, worker.base
    model = starting_network(plan, index, device, base, resume.start)
    where = f"member {index}: {Path(function.code.path).name}:{function.code.function}"
    with member_folder(storage, index, resume.files) as folder:
        curves = _Curves(resume, folder, device.type, send)
        curves.send()
        seed = derive_seed(plan.experiment.seed, "function", index) % 2**31
        params = copy.deepcopy(train.params)
        member = Member(model, index, seed, device, params, folder.path, data, curves.record)
        with (
            curves.watching(),
            _user_errors(where, index),
            default_state(),
            seeded(seed, device=device, alone=False),
        ):
            returned = function.code.call(member)
    try:
        posteriors, took_rows = by_phase(returned), member._took_rows
        # Evaluation builds the network anew, so it must not matter what the function did to it.
        first = next(iter(posteriors.values()))
        expected = _outputs(model, first, data)
        del member, model
        model = starting_network(plan, index, device, base, resume.start)
        if not _agree(expected, _outputs(model, first, data)):
            raise InputError(
                "it changed what the network computes, beyond its weights, so evaluation would "
                f"score another network. {BUILD_IT}"
            )
        updates = [
            write_posterior(posterior, model, base, storage, index, phase)
            for phase, posterior in posteriors.items()
        ]
    except InputError as error:
        raise InputError(f"{where}: {error}") from error
    except DivergedError as error:
        raise _diverged(where, index, error) from error
    facts = {"phases": list(posteriors), "took_rows": took_rows}
    for update in (*updates, write_summary(storage, index, device.type, curves.history, **facts)):
        send({index: update})


def _outputs(model: nn.Module, posterior: Posterior, data: Dataset) -> Tensor | None:
    """Predict two rows at the posterior's mean. Return None if it does not fit the network."""
    # The function may have left the network in any state.
    with suppress(Exception), using_mean(model, posterior), seeded("outputs"):
        example = data.batches("train", 2, device_of(model)).batch(slice(2))[0]
        return forward(model, example).float().cpu()
    return None


def _agree(trained: Tensor | None, rebuilt: Tensor | None) -> bool:
    """Compare loosely, since a framework may have left mixed precision on."""
    if trained is None or rebuilt is None:
        return True
    limit = 0.05 * max(float(rebuilt.nan_to_num().abs().max()), 1)
    return trained.shape == rebuilt.shape and trained.allclose(rebuilt, 0, limit, equal_nan=True)


@contextmanager
def _user_errors(where: str, index: int) -> Iterator[None]:
    try:
        yield
    except DivergedError as error:
        raise _diverged(where, index, error) from error
    except (StorageError, torch.AcceleratorError):  # Not the function's fault.
        raise
    except (Exception, SystemExit) as error:
        # Lightning turns Ctrl-C into an exit.
        if isinstance(error.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        summary = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])
        failure = MultiswagError("\n".join([f"{where} failed with {summary}", *own_lines(error)]))
        failure.add_note(traceback.format_exc())
        raise failure from error


def _diverged(where: str, index: int, cause: DivergedError) -> DivergedError:
    error = DivergedError(f"{where}: {cause}; lower its learning rate, and give another --out")
    error.member = index
    return error
