"""What a run and a search share: a locked folder, its log, and a way to run tasks in it."""

import math
import textwrap
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import PurePath
from typing import Any, TypeVar

from members.errors import InputError, error_context
from members.memory import total_memory
from members.posteriors.swag import check_memory
from orchestrator.actor.initial_weights import InitialWeights
from orchestrator.actor.worker import Task
from orchestrator.coordinator.disk import DiskUse
from orchestrator.coordinator.scheduler import Scheduler
from orchestrator.coordinator.tasks import Context, Supervisor
from orchestrator.data import Dataset
from orchestrator.distributed.cluster import runtime
from orchestrator.locations import check_installed
from orchestrator.methods import method_named
from orchestrator.planning.plan import Plan
from orchestrator.settings import Experiment
from orchestrator.store.folder import Folder
from orchestrator.store.run_log import RunLog
from orchestrator.tracking import RunTracking
from orchestrator.tracking.run import trackers_for

T = TypeVar("T")


class Session(ExitStack):
    """One command's hold on a folder, until the `with` block ends. Call `lock`, and then `begin`.

    `name` precedes its messages, if the command works in several folders. `siblings` are those of
    them from which it may copy phases.
    """

    context: Context
    tracking: RunTracking

    def __init__(
        self, scheduler: Scheduler, folder: Folder, name: str = "", siblings: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self.scheduler, self.folder, self.name, self.siblings = scheduler, folder, name, siblings
        self.run_log = RunLog(folder)
        self.display = scheduler.display.for_folder(self.run_log, name)

    async def run(self, task: Task[T], supervisor: Supervisor | None = None) -> T:
        return await self.scheduler.run(self.context, task, supervisor)

    def check(self, plan: Plan, data: Dataset) -> None:
        """Refuse a plan that this machine cannot carry out. It writes nothing."""
        if plan.objection and not self.folder.exists():
            raise InputError(plan.objection)
        members = range(plan.experiment.ensemble.members)
        for address in plan.experiment.reuse:  # Otherwise it would be skipped silently.
            if any(self.folder.missing_phases(member, plan.trained_phases) for member in members):
                check_installed(address)
        trackers_for(plan.experiment, self.folder)  # Refuses a missing package.
        _check_memory(plan, data)
        DiskUse(plan, data).check(self.folder)

    def lock(self, plan: Plan, data: Dataset) -> None:
        """Check the plan, and lock the folder."""
        self.check(plan, data)
        self._starts = InitialWeights(plan, self.folder).digests()
        self.enter_context(self.folder.locked())
        self.enter_context(self.display.shown())
        self.context = Context(plan, data, self.folder.storage, self.display)

    def claim(self, plan: Plan, experiment: Experiment, **entries: Any) -> None:
        """Record `experiment` in the folder, with the `entries` of `Folder.claimed`, and log."""
        folder, data = self.folder, self.context.data
        notes = [_summary(experiment, data), *data.notes, *plan.notes, *self._changes(experiment)]
        self.enter_context(
            folder.claimed(experiment, data.describe(), plan.sources, self._starts, **entries)
        )
        if not self.run_log.is_open:
            self.enter_context(self._logging())
        # Workers must have stopped writing before the folder is cleared of their leftovers.
        self.callback(self.scheduler.forget, self.context)
        for note in notes:
            self.display.note_once(note)

    def begin(self, plan: Plan, experiment: Experiment, **entries: Any) -> None:
        """Claim the folder for the final settings, and start any tracking."""
        if "swag.lr" in entries.get("to_choose", ()):  # Choosing stores a second SWAG phase.
            DiskUse(plan, self.context.data).check(self.folder, rates=2)
        self.claim(plan, experiment, **entries)
        if files := self.context.data.model_files:
            self.folder.write_model_files(files)
        self.tracking = RunTracking(plan.experiment, self.folder, plan.recipes)
        self.enter_context(self.tracking.started(self.display.note))
        self.callback(self.scheduler.forget, self.context)  # A tracker may be slow to end.

    def _changes(self, experiment: Experiment) -> Iterator[str]:
        now = experiment.resources.workers_per_member
        stored = self.folder.experiment if self.folder.exists() else experiment
        if (before := stored.resources.workers_per_member) != now:
            yield (
                f"resources.workers_per_member was {before} and is {now}: batch norm, dropout "
                "and β-NLL will differ from an unbroken run's in what is still to train"
            )

    @contextmanager
    def _logging(self) -> Iterator[None]:
        run_log = self.run_log
        run_log.open()
        try:
            yield
        except (KeyboardInterrupt, SystemExit, GeneratorExit):
            with suppress(OSError):
                self.display.note("Interrupted: the same command resumes")
                run_log.end("interrupted")
            raise
        except Exception as error:
            with suppress(OSError):
                run_log.log(traceback.format_exc())
                run_log.end("failed", str(error))
            raise
        run_log.end("finished")


def _summary(experiment: Experiment, data: Dataset) -> str:
    sizes = ", ".join(f"{rows:,} {split}" for split, rows in data.sizes.items())
    classes = data.likelihood.classes
    names = textwrap.shorten(", ".join(classes), 40, placeholder=" ...")
    kind = "labels" if data.likelihood.target_names else "classes"
    task = f"on {len(classes):,} {kind} ({names})" if classes else "for regression"
    return f"{PurePath(experiment.model.name).name} {task}: {sizes}"


def _check_memory(plan: Plan, data: Dataset) -> None:
    """Check that this machine has room for its part. A cluster's nodes are checked later."""
    if plan.experiment.resources.engine == "local" or runtime.embedded() or not runtime.connected():
        with error_context("swag.rank"):
            check_memory(plan.posterior_bytes, total_memory(), plan.rank)
        if data.image_size:
            rows = min(plan.batch_size, data.rows("train"))
            floats = rows * math.prod(data.shape or ())
            _check_fits("train.batch_size, data.image_size", f"a batch of {rows:,} images", floats)
        keys = "evaluate.batch_size, swag.rank, ensemble.members"
        _check_fits(keys, "scoring a batch with all members", plan.summarising_bytes(data) // 4)
    for name in plan.scored:  # The driver holds every draw's likelihood of every row.
        if method_named(name).phase.name in plan.recipes:
            rows, draws = plan.scored_rows(name, data), plan.draws(name)
            work = f"scoring {rows:,} rows with {draws:,} draws"
            _check_fits("evaluate.samples", work, rows * draws)


def _check_fits(keys: str, work: str, floats: int) -> None:
    needed, memory = 4 * floats, total_memory()
    if needed > memory:
        raise InputError(
            f"{keys}: {work} needs {needed / 1e9:,.1f} GB, and this machine has "
            f"{memory / 1e9:,.1f} GB of memory; choose a lower value"
        )
