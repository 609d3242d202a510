"""Where a run's members come from: the built-in loop, the user's function, or posterior files."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, ClassVar, NamedTuple

from members import Posterior, files
from members.errors import DivergedError, InputError, error_context
from orchestrator import locations
from orchestrator.actor.initial_weights import starting_network
from orchestrator.actor.loop import train_members
from orchestrator.actor.own.function import call_function
from orchestrator.actor.own.results import write_posterior, write_summary
from orchestrator.actor.stack_size import MeasureStack
from orchestrator.actor.worker import Place, Send, Task, Worker
from orchestrator.data import Dataset
from orchestrator.methods import METHODS, OWN, SWAG, phase_named
from orchestrator.planning.plan import Plan
from orchestrator.planning.posterior_files import files_of_members
from orchestrator.planning.probing.checkpoints import held_out_warning
from orchestrator.stages import OPTIONAL_STAGES
from orchestrator.store.folder import Folder
from orchestrator.store.phases import (
    Resume,
    TrainingUpdate,
    open_result,
    result_name,
    with_retrain_advice,
)
from orchestrator.store.storage import Storage

# A phase can have hundreds of epochs, which is too many to log a line for each.
LINES_PER_PHASE = 20
SCORES_SHOWN = 5
SCORE_FORMATS = {
    "loss": "loss {:.3f}",
    "validation_accuracy": "val {:.1%}",
    "validation_rmse": "val RMSE {:.4g}",
}


class MemberProgress(NamedTuple):
    """How far a member is, in epochs. `status` is logged whenever `milestone` changes."""

    done: float
    total: float | None
    status: str
    milestone: object


@dataclass(frozen=True)
class MemberSource(ABC):
    """A way to get a plan's members. Only `train` runs on a worker."""

    plan: Plan

    PLACE: ClassVar[Place] = Place.WORKER
    # A member that is started this often ends the run, even if each attempt made progress.
    MOST_STARTS: ClassVar[float] = math.inf

    @abstractmethod
    def train(self, worker: Worker, resumes: dict[int, Resume], send: Send) -> None:
        """Write each member's missing phases, and announce them as `TrainingUpdates`."""

    @abstractmethod
    def progress(self, update: TrainingUpdate) -> MemberProgress | None: ...

    def explain(self, error: DivergedError, phase: str) -> DivergedError:
        """Name the member that diverged in that phase, and add a remedy."""
        return error

    def forget_incomplete(self, folder: Folder) -> None:
        """Mark as untrained each member that has lost a file that training wrote."""
        return

    def usable_plan(self, storage: Storage, members: Iterable[int]) -> Plan:
        """Return the plan without the methods that the trained members turned out not to allow."""
        return self.plan

    def leak_warnings(self, data: Dataset, storage: Storage, member: int) -> Iterator[str]:
        """Warn if the member's training cannot have known which rows the run holds out."""
        return iter(())


def source_of(plan: Plan) -> MemberSource:
    if plan.experiment.model.posteriors:
        return PosteriorFiles(plan)
    return UsersFunction(plan) if plan.experiment.train.function else BuiltInLoop(plan)


@dataclass(frozen=True)
class TrainMembers(Task[None]):
    """Trains one member, or a stack of them, and sends `TrainingUpdates`.

    The driver fills in `resumes`, which say where each member stands, when a worker takes the task.
    """

    plan: Plan
    members: list[int]
    resumes: dict[int, Resume] = field(default_factory=dict)

    ON_RETRY = "resumes from its checkpoint"
    MEMORY_SETTINGS = "resources.workers"

    @property
    def label(self) -> str:
        first, *others = self.members
        return f"the stack of members {first} to {others[-1]}" if others else f"member {first}"

    @property
    def place(self) -> Place:
        return source_of(self.plan).PLACE

    @property
    def processes(self) -> int:
        return self.plan.experiment.resources.workers_per_member

    @property
    def parts(self) -> int:
        return len(self.members)

    def run(self, worker: Worker, send: Send) -> None:
        source_of(self.plan).train(worker, self.resumes, send)


class BuiltInLoop(MemberSource):
    def train(self, worker: Worker, resumes: dict[int, Resume], send: Send) -> None:
        """Stack the members that are at the same step, as many at a time as the device holds."""
        plan, limit = self.plan, 1
        if len(resumes) > 1:
            limit, _ = MeasureStack(plan).run(worker, send)
        worker.release(keep=MeasureStack)
        by_position = defaultdict(list)
        for member, resume in resumes.items():
            by_position[resume.position].append(member)
        for members in map(iter, by_position.values()):
            while stack := {member: resumes[member] for member in islice(members, limit)}:
                for updates in train_members(plan, worker, stack):
                    send(updates)

    def progress(self, update: TrainingUpdate) -> MemberProgress:
        epochs = {phase: recipe.epochs for phase, recipe in self.plan.recipes.items()}
        phases = list(epochs)
        before = sum(epochs[phase] for phase in phases[: phases.index(update.phase)])
        done, total = int(update.epochs), epochs[update.phase]
        last = update.history[-1] if update.history else {}
        scores = [form.format(last[key]) for key, form in SCORE_FORMATS.items() if key in last]
        status = ", ".join([f"{update.phase} {done}/{total} on {update.device}", *scores])
        milestone = update.phase, done * LINES_PER_PHASE // max(total, 1)
        return MemberProgress(before + update.epochs, sum(epochs.values()), status, milestone)

    def explain(self, error: DivergedError, phase: str) -> DivergedError:
        kind = phase_named(phase)
        reuse = ", with this one in `reuse`" if OPTIONAL_STAGES.intersection(kind.stages) else ""
        return DivergedError(
            f"member {error.member}, {kind.name} phase: {error}; lower {kind.lr_setting} or set "
            f"train.clip_norm, and give another --out{reuse}"
        )


class _TrainedByUser(MemberSource):
    """Each of a member's posteriors is a phase's result. The phase `OWN`, last, lists them."""

    # The setting that names the source, and the verb for what it gives.
    SETTING: ClassVar[str]
    GIVES: ClassVar[str]

    def forget_incomplete(self, folder: Folder) -> None:
        for member in range(self.plan.experiment.ensemble.members):
            marker = folder.phase_path(member, OWN)
            phases = _facts(folder.storage, member)["phases"] if marker.exists() else []
            if phases and folder.missing_phases(member, phases):
                locations.remove(marker)

    def usable_plan(self, storage: Storage, members: Iterable[int]) -> Plan:
        """Keep the methods for which every member has a posterior. Raise for one that was named."""
        plan, members = self.plan, list(members)
        with with_retrain_advice():
            stored = {
                (member, phase): open_result(storage, member, phase)
                for member in members
                for phase in _facts(storage, member)["phases"]
            }

        def lacking(name: str) -> list[int]:
            found = ((m, stored.get((m, METHODS[name].phase.name))) for m in members)
            return [member for member, one in found if not (one and METHODS[name].accepts(one))]

        asked = plan.experiment.ensemble.methods
        kept = [name for name in asked if not lacking(name)]
        if kept != asked and (plan.methods_given or not kept):
            name = next(name for name in asked if name not in kept)
            possible = ", ".join(name for name in METHODS if not lacking(name)) or "no method"
            raise InputError(
                f"ensemble.methods: {self.SETTING} {self.GIVES} no posterior for {name} of member "
                f"{lacking(name)[0]}. The members are stored, and all of them allow {possible}"
            )
        phases = {OWN, *(METHODS[name].phase.name for name in kept)}
        return replace(
            plan,
            experiment=plan.experiment.override({"ensemble.methods": kept}),
            recipes={phase: recipe for phase, recipe in plan.recipes.items() if phase in phases},
            sampled=list(stored[members[0], SWAG].sampled) if SWAG in phases else plan.sampled,
            ranks={SWAG: stored[members[0], SWAG].rank} if SWAG in phases else {},
            sweep=plan.sweep if "multiswag" in kept else {},
            surface_points=plan.surface_points if SWAG in phases else 0,
        )

    def leak_warnings(self, data: Dataset, storage: Storage, member: int) -> Iterator[str]:
        if not _facts(storage, member).get("took_rows"):
            yield from held_out_warning(self.SETTING, data)


class UsersFunction(_TrainedByUser):
    SETTING, GIVES = "train.function", "returned"
    # A change in `member.folder` counts as progress, so a function that never resumes from it would
    # be retried for ever.
    MOST_STARTS = 30

    def train(self, worker: Worker, resumes: dict[int, Resume], send: Send) -> None:
        worker.release()
        for member, resume in resumes.items():
            call_function(self.plan, worker, member, resume, send)

    def progress(self, update: TrainingUpdate) -> MemberProgress | None:
        """Show the function's last scores. How far it has to go is not known."""
        if update.phase != OWN:
            return None
        last = update.history[-1] if update.history else {}
        scores = [f"{name} {value:.4g}" for name, value in last.items() if value is not None]
        status = ", ".join([f"training on {update.device}", *scores[:SCORES_SHOWN]])
        # Every report is logged at first, then one for each tenth more, and then the last.
        milestone = int(math.log(len(update.history) + 1, 1.1)), bool(update.result)
        return MemberProgress(len(update.history), None, status, milestone)


class PosteriorFiles(_TrainedByUser):
    SETTING, GIVES = "model.posteriors", "has"
    PLACE = Place.DRIVER

    def train(self, worker: Worker, resumes: dict[int, Resume], send: Send) -> None:
        """Copy the files. The network's initial weights supply any that a posterior leaves out."""
        plan, storage, base = self.plan, worker.storage, worker.base
        for member, resume in resumes.items():
            model = starting_network(plan, member, worker.device, base, resume.start)
            paths = files_of_members(plan.experiment.model.posteriors)[member]
            for phase, path in paths.items():
                with error_context(f"model.posteriors: {path}"):
                    try:
                        posterior = Posterior.load(locations.locate(path))
                        update = write_posterior(posterior, model, base, storage, member, phase)
                    except DivergedError as error:
                        raise InputError(str(error)) from error
                del posterior  # Before the next is read.
                send({member: update})
            send({member: write_summary(storage, member, "", [], phases=list(paths))})

    def progress(self, update: TrainingUpdate) -> MemberProgress:
        return MemberProgress(0, None, "copying from model.posteriors", None)


def _facts(storage: Storage, member: int) -> dict[str, Any]:
    with with_retrain_advice():
        header = files.read_header(storage.file(result_name(member, OWN)), "checkpoint")
    return dict(header["facts"])
