"""What a run and a search share: a locked folder, and an executor started on demand."""

import math
import textwrap
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import PurePath
from typing import Any, Self

from members.errors import InputError, error_context
from members.memory import total_memory
from members.posteriors.swag import check_memory
from orchestrator.actor.initial_weights import InitialWeights
from orchestrator.actor.own.importing import import_member
from orchestrator.coordinator.active_members import ActiveMembers
from orchestrator.coordinator.executor import Executor
from orchestrator.coordinator.local import LocalExecutor
from orchestrator.coordinator.reuse import reuse_phases
from orchestrator.coordinator.training import Training
from orchestrator.data import Dataset
from orchestrator.distributed.cluster import joining, runtime
from orchestrator.locations import check_installed
from orchestrator.methods import method_named
from orchestrator.planning.plan import Plan
from orchestrator.progress import Display
from orchestrator.settings import Experiment
from orchestrator.store.folder import Folder
from orchestrator.store.run_log import RunLog
from orchestrator.tracking import RunTracking


class Session:
    """One command's work on a folder.

    `address` names a cluster to join. `min_members` is the fewest members to go on with.
    """

    def __init__(
        self,
        plan: Plan,
        data: Dataset,
        folder: Folder,
        address: str | None = None,
        min_members: int | None = None,
    ) -> None:
        self.plan = plan
        self.data = data
        self.folder = folder
        self.initial_weights = InitialWeights(plan, folder)
        self.display = Display(RunLog(folder))
        self.tracking = RunTracking(plan.experiment, folder, plan.recipes)
        self._local = plan.experiment.resources.engine == "local"
        if self._local and address:
            raise InputError(
                "resources.engine: --address joins a Ray cluster, and the engine is local; leave "
                'out the address, or set resources.engine = "ray"'
            )
        self._address = address or ("auto" if joining.in_job() and not self._local else None)
        self._min_members = min_members
        self._cleanup = ExitStack()

    @contextmanager
    def locked(
        self, experiment: Experiment, by_data: Sequence[str] = (), **entries: Any
    ) -> Iterator[Self]:
        """Lock the folder for `experiment`. Workers and an embedded Ray end with the block.

        `by_data` lists the settings whose values were chosen from the data. `entries` go into the
        folder's record.
        """
        plan, data = self.plan, self.data
        if plan.objection and not self.folder.exists():
            raise InputError(plan.objection)
        if experiment.reuse and self.untrained():
            for address in experiment.reuse:  # Otherwise it would be skipped silently.
                check_installed(address)
        with ExitStack() as stack:
            if self._address and not runtime.connected():
                stack.enter_context(joining.joined(self._address))
            if self._local or not runtime.connected():
                with error_context("swag.rank"):
                    check_memory(plan.posterior_bytes, total_memory(), plan.rank)
                self._check_batch_memory()
            self._check_draw_memory()
            notes = [*data.notes, *plan.notes, *self._changes(experiment)]
            stack.enter_context(
                self.folder.claimed(
                    experiment,
                    data.describe(),
                    plan.sources,
                    self.initial_weights.digests(),
                    by_data,
                    **entries,
                )
            )
            self.__dict__.pop("active_members", None)
            if data.model_files:
                self.folder.write_model_files(data.model_files)
            stack.enter_context(self._logging_the_end())
            stack.enter_context(self.tracking.started(self.display.note))
            stack.enter_context(self._cleanup)
            sizes = ", ".join(f"{rows:,} {split}" for split, rows in data.sizes.items())
            classes = data.likelihood.classes
            names = textwrap.shorten(", ".join(classes), 40, placeholder=" ...")
            kind = "labels" if data.likelihood.target_names else "classes"
            task = f"on {len(classes):,} {kind} ({names})" if classes else "for regression"
            self.display.note(f"{PurePath(experiment.model.name).name} {task}: {sizes}")
            for note in notes:
                self.display.note(note)
            if by_data:
                settings = experiment.flat()
                chosen = ", ".join(f"{key} = {settings[key]}" for key in by_data)
                self.display.run_log.log(f"Defaults for this data: {chosen}")
            yield self

    def _check_batch_memory(self) -> None:
        rows = min(self.plan.batch_size, self.data.rows("train"))
        if self.data.KIND == "images":
            _check_fits(
                "train.batch_size, data.image_size",
                f"a batch of {rows:,} images",
                rows * math.prod(self.data.shape or ()),
            )

    def _check_draw_memory(self) -> None:
        """Check that the driver has room for every draw's likelihood of every row."""
        plan = self.plan
        for name in plan.scored:
            if method_named(name).phase.name in plan.recipes:
                rows = sum(self.data.rows(one.split("test")) for one in plan.scored_on(name))
                draws = plan.draws(name)
                _check_fits(
                    "evaluate.samples", f"scoring {rows:,} rows with {draws:,} draws", rows * draws
                )

    def _changes(self, experiment: Experiment) -> Iterator[str]:
        now = experiment.resources.workers_per_member
        before = (
            self.folder.experiment.resources.workers_per_member if self.folder.exists() else now
        )
        if before != now:
            yield (
                f"resources.workers_per_member was {before} and is {now}: batch norm, dropout "
                "and β-NLL will differ from an unbroken run's in what is still to train"
            )

    @contextmanager
    def _logging_the_end(self) -> Iterator[None]:
        run_log = self.display.run_log
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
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

    def use(self, plan: Plan) -> None:
        """Go on with other phases or settings, for the same network and data."""
        self.plan = plan
        self.initial_weights.use(plan)
        if "executor" in vars(self):
            self.executor.use(plan)

    def train_members(self, rates: dict[str, float]) -> None:
        """Train the missing phases that `reuse` does not supply. `rates` are SWAG's, by phase."""
        self.initial_weights.store_base()
        for note in reuse_phases(self.plan, self.folder, rates):
            self.display.note(note)
        self.tracking.send_stored_curves()
        self.active_members.readmit()
        for failure in self.active_members.failures.values():
            self.display.note(f"Left out, as before: {failure.reason}")
        if untrained := self.untrained():
            self.initial_weights.fetch(untrained)
            if self.plan.experiment.model.posteriors:
                self._import(untrained)
                return
            training = Training(
                self.plan,
                self.folder,
                self.display,
                self.active_members,
                self.initial_weights,
                untrained,
                self.tracking.send_update,
            )
            self.executor.train(training)
        else:
            self.display.note(f"Every member has its phases: {', '.join(self.plan.trained_phases)}")

    def _import(self, members: list[int]) -> None:
        self.display.note(f"Copying {len(members)} member(s) from model.posteriors")
        for member in members:
            import_member(self.plan, self.folder, member, self.initial_weights.resume(member).start)

    def untrained(self) -> list[int]:
        return [
            m
            for m in self.active_members.remaining
            if self.folder.missing_phases(m, self.plan.trained_phases)
        ]

    def shut_down(self) -> None:
        """Stop the workers, if any were started."""
        if "executor" in vars(self):
            self.executor.shut_down()

    @cached_property
    def active_members(self) -> ActiveMembers:
        return ActiveMembers(self.plan, self.folder, self._min_members)

    @cached_property
    def executor(self) -> Executor:
        """The engine, started on first use. Ray must be set up before anything imports it."""
        if self._local:
            return LocalExecutor(self.plan, self.data, self.display.note)
        self._cleanup.enter_context(runtime.ray_session())
        from orchestrator.coordinator.on_ray import RayExecutor

        executor = RayExecutor(self.plan, self.data, self.folder.path, self.display)
        self._cleanup.enter_context(executor.access)
        self._cleanup.callback(executor.shut_down)
        return executor


def _check_fits(keys: str, work: str, floats: int) -> None:
    needed, memory = 4 * floats, total_memory()
    if needed > memory:
        raise InputError(
            f"{keys}: {work} needs {needed / 1e9:,.1f} GB, and this machine has "
            f"{memory / 1e9:,.1f} GB of memory; choose a lower value"
        )
