"""The steps of a search: run the trials, and choose each method's best settings."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import pandas as pd

from members.ambient import default_state, in_turn
from members.errors import InputError
from orchestrator.actor.sources import source_of
from orchestrator.coordinator.active_members import ActiveMembers
from orchestrator.coordinator.disk import check_room, free_bytes
from orchestrator.coordinator.engines import scheduler_for
from orchestrator.coordinator.local import LocalEngine
from orchestrator.coordinator.members import Coordinator
from orchestrator.coordinator.scheduler import Scheduler
from orchestrator.coordinator.session import Session
from orchestrator.locations import Address
from orchestrator.planning.checks import check_workers_have_code
from orchestrator.planning.loading import data_of
from orchestrator.report import write_search_report
from orchestrator.search import outcome
from orchestrator.search.axes import with_checked_space
from orchestrator.search.disk import trial_bytes
from orchestrator.search.pilot import pilot
from orchestrator.search.space import Space
from orchestrator.search.trials import Search
from orchestrator.settings import Experiment
from orchestrator.settings.filling import filled
from orchestrator.settings.tuning import SHORT_NAMES
from orchestrator.store.choices import add_gaps
from orchestrator.store.searches import SearchFolder

# A resumed search gives these defaults to its new pretrainings too, so that all are comparable.
SHARED_DEFAULTS = ("model.name", "train.beta_nll", "data.keep_outliers")


@in_turn("workflow")
@default_state()
def tune(
    experiment: Experiment | Address, out: Address, *, address: str | None = None
) -> pd.DataFrame:
    """Search the settings in `[tune]` on validation data, and return the rows of `trials.csv`.

    Those are MultiSWAG's. Its winner is the first row, and `out` gets it as `best.toml`. Each other
    method gets `trials-METHOD.csv` and `best-METHOD.toml`. Trials that `out` already holds are not
    repeated. The engine is chosen as in `run`.
    """
    if not isinstance(experiment, Experiment):
        experiment = Experiment.load(experiment)
    with (
        scheduler_for(experiment.resources, address, out) as scheduler,
        Tuning(scheduler, experiment, out) as this,
    ):
        scheduler.complete(this.finish())
        return this.folder.read_table()[0]


class Tuning(Session):
    """A search's steps. One that has a `name` shares its workers, and so does without Ray Tune."""

    folder: SearchFolder

    def __init__(
        self,
        scheduler: Scheduler,
        given: Experiment,
        out: Address,
        name: str = "",
        siblings: Sequence[str] = (),
    ) -> None:
        super().__init__(scheduler, SearchFolder(out), name, siblings)
        self._given = given

    def rehearse(self, repeats: Sequence[Address] = ()) -> int:
        """Raise what `finish` would raise about the settings, and return bytes as a run does."""
        _, space = self._planned()
        self.check(space.plan, space.data)
        if self.folder.has_begun():
            self.folder.check_same(space.experiment, space.data.describe(), space.plan.sources)
        return sum(
            trial_bytes(space, SearchFolder(path)) for path in repeats if not space.tune.minutes
        )

    def _planned(self) -> tuple[Experiment, Space]:
        """Return the checked experiment, and its space."""
        experiment, folder = with_checked_space(self._given.anchored(Path.cwd())), self.folder
        if experiment.model.start_from:
            raise InputError(
                "model.start_from: a search trains anew; a study can vary a continuation"
            )
        check_workers_have_code(experiment)
        folder.check_free()
        resumed = folder if folder.has_begun() else None
        kept, piloted = (folder.defaults, folder.record.get("piloted", {})) if resumed else ({}, {})
        experiment = filled(experiment, {key: kept[key] for key in SHARED_DEFAULTS if key in kept})
        data = data_of(experiment, False, resumed, self.scheduler.site)
        space = Space(experiment, data, resumed, piloted)
        if space.proposes and not find_spec("optuna"):
            raise InputError("tune.search: Optuna is not installed; run `pip install optuna`")
        return experiment, space

    async def finish(self) -> None:
        """Do all that the folder lacks."""
        experiment, space = self._planned()
        folder, is_new = self.folder, not self.folder.has_begun()
        if not space.tune.minutes and free_bytes(folder.path) is not None:
            check_room(folder.path, trial_bytes(space, folder))
        self.lock(space.plan, space.data)
        if space.to_pilot and is_new:
            piloted = await pilot(self, space.plan, space.to_pilot)
            space = Space(experiment, space.data, None, piloted)
        defaults = space.left_to_defaults({})
        self.begin(space.plan, space.experiment, defaults=defaults, piloted=space.piloted)
        folder.keep_multiswag_only(space.multiswag_only)
        if space.tune.space:
            folder.write_as_given(experiment)
        search = Search(space, folder, self.display, self.siblings)
        if search.count:
            if not space.varies_pretraining:
                await self._pretrain(search)
            await self._run_trials(search)
        for warning in _conclude(search):
            self.display.note(warning)
        write_search_report(folder)

    async def _pretrain(self, search: Search) -> None:
        """Train the members from which every trial starts."""
        plan = search.space.plan
        members = ActiveMembers(plan, self.folder)
        members.readmit()
        if not members.untrained(plan):
            self.display.note(f"Every member has its phases: {', '.join(plan.trained_phases)}")
        await Coordinator(self, plan, members, search.rates()).gather()

    async def _run_trials(self, search: Search) -> None:
        engine = self.scheduler.engine_for(self.context)
        if self.name or isinstance(engine, LocalEngine):
            with search.started(engine.slots(), engine.where()):
                await search.run_on(self.scheduler, engine)
            return
        # Importing Ray Tune takes a while, and Ray must be set up first.
        from orchestrator.search.on_ray.search import run_trials

        run_trials(search, cast(Any, engine), self.context)


def _conclude(search: Search) -> list[str]:
    """Write the tables and the winners, and return the warnings."""
    space, folder = search.space, search.folder
    ranked = outcome.ranked_rows(space, folder, search.tabulated) or {"multiswag": []}
    folder.write_tables({method: outcome.tabulate(space, rows) for method, rows in ranked.items()})
    first, failures = next(iter(ranked)), []
    for method, rows in list(ranked.items()):
        if error := outcome.why_no_winner(rows):
            if method == first:
                raise error
            failures.append(f"{method} has no winner: {error}")
            del ranked[method]
    warnings = [*failures, *outcome.range_warnings(space, ranked)]
    if not (space.open_ended or search.is_complete):
        warnings.append("Time ran out before every trial had ended: the same command goes on")
    spec = ranked[first][0].spec
    warnings += source_of(spec.plan).leak_warnings(space.data, spec.storage_in(folder.storage), 0)

    # best.toml compares all methods, as the experiment does. Any other file is for one method.
    compared = space.experiment.ensemble.methods
    if space.experiment.own_training:
        compared = [name for name in compared if name not in ranked[first][0].record.lacking]
    experiments, winners = {}, {}
    for method, (row, *_) in ranked.items():
        methods = compared if method == first else [method]
        experiments[method] = outcome.winning_experiment(space, row, methods)
        settings = {SHORT_NAMES.get(key, key): value for key, value in row.settings.items()}
        winners[method] = {"settings": settings, "objective": row.objective}
    entries = {"best": winners[first]["settings"], "winners": winners, "warnings": warnings}
    names = (name for row in ranked[first] for name in row.spec.variant.branches)
    add_gaps(folder, list(outcome.search_gaps(space, folder, ranked)))
    folder.write_winners(experiments, entries | {"branchouts": list(dict.fromkeys(names))})
    return warnings
