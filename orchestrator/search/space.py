"""The search space: its candidates, and the trials that each candidate needs.

A candidate is a set of values for the searched settings of training. It needs one trial for each
phase that the compared methods use. A trial is named after the settings of its phase, so candidates
that agree on those share it.
"""

import math
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from members.data.batches import batch_count
from members.errors import InputError, error_context
from members.evaluation.metrics import SCORES
from orchestrator.data import Dataset
from orchestrator.methods import METHODS, OWN, PHASES, PRETRAIN, SWAG
from orchestrator.planning.defaults import left_to_defaults, resolved
from orchestrator.planning.loading import data_of
from orchestrator.planning.plan import Plan
from orchestrator.search import candidates
from orchestrator.search.axes import Axis, affects, grid_of, holds, is_free, reads, stage_of
from orchestrator.search.branchouts import points_of, spread
from orchestrator.search.candidates import Candidate, key_of
from orchestrator.search.pilot import DECAY, EPOCHS, keys_to_pilot
from orchestrator.search.spec import TrialSpec
from orchestrator.search.variant import Variant, make_variant, measure
from orchestrator.settings import Experiment
from orchestrator.settings.filling import filled
from orchestrator.settings.limits import LARGEST_RATE, MOST_SEARCH_ROWS, check_at_most
from orchestrator.settings.tuning import SHORT_NAMES, Range, Tune, described, rounded, unmoved
from orchestrator.stages import Stage
from orchestrator.store.searches import SearchFolder, digest_of, stored_phase

USUAL_TRIALS = 8
MOST_TRIALS = 1000
USUAL_SCALES = [0.25, 0.5, 1.0]
# Keys that start like these can change the branchout points, or the number of snapshots.
RESHAPING = ("model.", "data.", "train.epochs", "train.batch_size", "swag.epochs", "swag.snapshot")


class Space:
    """The settings that a search tries. Building it raises for each value that cannot work.

    `given` has passed `with_checked_space`. `experiment` is its resolved form, which the folder
    records. `axes` has the searched settings of training. `folder` is the search being resumed.
    `piloted` has the values that the search's pilot chose.
    """

    def __init__(
        self,
        given: Experiment,
        data: Dataset,
        folder: SearchFolder | None = None,
        piloted: Candidate | None = None,
    ) -> None:
        if not data.rows("validation"):
            raise InputError(
                "data.validation_fraction: a search needs validation rows, and has none"
            )
        if (metric := given.tune.metric) not in SCORES[task := data.likelihood.task]:
            raise InputError(f"tune.metric: {metric} does not score {task}")
        self.data, self._folder, self.piloted = data, folder, piloted or {}
        self.multiswag_only = bool(folder and folder.multiswag_only and not given.tune.space)
        stored, own = folder.experiment if folder else None, given
        if DECAY in given.tune.space:  # No trial uses this value, so a pilot need not choose it.
            own = filled(given, {DECAY: (stored or given).train.weight_decay})
        kept = self.piloted | (folder.defaults if folder else {})
        self.experiment = _resolved_with_axes(filled(own, kept), data, stored)
        self.to_pilot = keys_to_pilot(own, self.experiment, data)
        self.tune = tune = self.experiment.tune
        self.axes = _training_axes(tune)
        self.methods = ["multiswag"] if self.multiswag_only else _methods(self.experiment)
        self.searched = [
            key for key, name in SHORT_NAMES.items() if _is_searched(given, tune, name)
        ]
        self.searched += tune.space
        # After a search of `tune.space`, the winner's run chooses an unset scale for itself.
        is_unset = given.swag.scale is None and "swag.scale" not in self.searched
        self.leaves_scale = is_unset and bool(tune.space)
        # Each candidate is resolved anew, since some defaults follow other settings.
        bare = tune.model_dump(exclude={"space", *SHORT_NAMES.values()})
        self._given = given.override({"tune": bare})
        self._resolved: dict[str, Experiment] = {}
        self._data: dict[str, Dataset] = {key_of({}): data}
        self._variants: dict[str, Variant] = {}
        self._trials: dict[str, list[TrialSpec]] = {}
        self._check()

    @property
    def budget(self) -> int:
        """The most candidates that the settings allow."""
        possible = candidates.combinations(self.axes)
        if self._has_range:
            usual = MOST_TRIALS if self.tune.minutes else USUAL_TRIALS
            return int(min(self.tune.trials or usual, possible))
        return int(min(self.tune.trials or possible, possible))

    @property
    def open_ended(self) -> bool:
        """Whether the search is meant to go on until its time is up."""
        return self._has_range and bool(self.tune.minutes) and not self.tune.trials

    @property
    def proposes(self) -> bool:
        """Whether Optuna chooses the candidates."""
        return self._has_range and self.tune.search == "optuna"

    @property
    def varies_pretraining(self) -> bool:
        return any(stage_of(key) is Stage.PRETRAINING for key in self.axes)

    @cached_property
    def plan(self) -> Plan:
        """The plan of the folder's own pretraining, with room for the largest variant."""
        plan = self.variant({}).plan
        plans = [one.plan for one in self._variants.values()]
        notes = [note for one in plans for note in one.notes]
        if self.tune.search == "optuna" and not self.proposes:
            notes.append("Optuna needs a range of a setting of training; lists go in random order")
        return replace(
            plan,
            recipes=dict([next(iter(plan.recipes.items()))]),
            notes=list(dict.fromkeys(notes)),
            posterior_bytes=max(one.posterior_bytes for one in plans),
            member_bytes=max(one.member_bytes for one in plans),
            objection=next((one.objection for one in plans if one.objection), ""),
        )

    def candidates(self, begun: list[Candidate]) -> list[Candidate]:
        """Return the candidates in running order. Optuna's are those `begun` that fit the space."""
        if self.proposes:
            fitting = (one for one in begun if one.keys() == self.axes.keys())
            return [one for one in fitting if all(holds(self.axes[k], one[k]) for k in one)]
        if self.tune.search == "grid":
            return candidates.on_grid({k: grid_of(v) for k, v in self.axes.items()}, self.budget)
        return candidates.at_random(self.axes, self.budget, self.experiment.seed)

    def resolved(self, settings: Candidate) -> Experiment:
        if (key := key_of(settings)) not in self._resolved:
            given, data = self._given.override(settings), self.data_for(settings)
            if DECAY in self.axes:
                given = filled(given, {DECAY: self.experiment.train.weight_decay})
            given = filled(given, self._kept_defaults(settings))
            found = resolved(given, data, self.experiment)
            if piloted := self._piloted_for(found, keys_to_pilot(given, found, data)):
                found = resolved(given.override(piloted), data, self.experiment)
            self._resolved[key] = found
        return self._resolved[key]

    def left_to_defaults(self, settings: Candidate) -> list[str]:
        """List the defaults that the folder of that pretraining keeps."""
        return left_to_defaults(self._given.override(settings))

    def _kept_defaults(self, settings: Candidate) -> Candidate:
        """Return the defaults that the candidate's folder keeps, but none that it may change."""
        pretraining = of_pretraining(settings)
        folder = self._inner_folder(settings) if pretraining else self._folder
        kept = folder.defaults if folder else {}
        return of_pretraining(kept) if settings.keys() - {*pretraining, "swag.lr"} else kept

    def _piloted_for(self, candidate: Experiment, keys: list[str]) -> Candidate:
        """Return the pilot's values for those keys. Other batches keep the number of steps."""
        piloted = {key: value for key, value in self.piloted.items() if key in keys}
        if EPOCHS in piloted:
            theirs, ours = (
                batch_count(self.data.rows("train"), one.train.batch_size or 0)
                for one in (self.experiment, candidate)
            )
            piloted[EPOCHS] = math.ceil(piloted[EPOCHS] * theirs / ours)
        return piloted

    def _inner_folder(self, settings: Candidate) -> SearchFolder | None:
        """Return the folder of the candidate's pretraining, if it has its own and has begun."""
        name = self._inner_name(settings)
        inner = self._folder.inner(name) if self._folder and name else None
        return inner if inner and inner.exists() else None

    def data_for(self, settings: Candidate) -> Dataset:
        """Return the data as those settings prepare it."""
        deciding = ("data.", "model.name", "model.pretrained", "model.components")
        changes = {key: value for key, value in settings.items() if key.startswith(deciding)}
        if (key := key_of(changes)) not in self._data:
            streaming = (key for key in ("stream", "cache") if key in self.data.chosen)
            same = {f"data.{key}": self.data.chosen[key] for key in streaming}
            experiment = self._given.override(same | changes)
            data = data_of(experiment, False, self._inner_folder(settings) or self._folder)
            size = experiment.evaluate.batch_size
            if not torch.equal(*(one.targets("validation", size) for one in (data, self.data))):
                raise InputError("it changes the validation rows, so trials could not be compared")
            self._data[key] = data
        return self._data[key]

    def variant(self, candidate: Candidate) -> Variant:
        others = {key: value for key, value in candidate.items() if key != "swag.lr"}
        if (key := key_of(others)) not in self._variants:
            where = f"tune.space, at {self._label(others)}"
            with error_context(where) if others else nullcontext():
                experiment, data = self.resolved(others), self.data_for(others)
                self._variants[key] = make_variant(experiment, data, self.tune, self.methods)
        variant = self._variants[key]
        return variant.at_rate(self.resolved(candidate)) if "swag.lr" in candidate else variant

    def trials(self, candidate: Candidate) -> list[TrialSpec]:
        """Return the trials that score the candidate, the first method's first."""
        if (key := key_of(candidate)) not in self._trials:
            variant, by_phase = self.variant(candidate), defaultdict(list)
            usable = variant.plan.experiment.ensemble.methods
            for name in sorted(usable, key=lambda name: name != "multiswag"):
                by_phase[OWN if self._given.own_training else METHODS[name].phase.name].append(name)
            self._trials[key] = [self._trial(candidate, variant, *one) for one in by_phase.items()]
        return self._trials[key]

    def _trial(
        self, candidate: Candidate, variant: Variant, phase: str, methods: list[str]
    ) -> TrialSpec:
        settings = {key: one for key, one in candidate.items() if affects(key, PHASES[phase])}
        inner = self._inner_name(candidate)
        folders = self.resolved(of_pretraining(candidate))
        stored_as = stored_phase(phase, variant.plan.experiment, folders)
        lead = [] if phase in (SWAG, OWN) and settings else [phase]
        label = ", ".join(filter(None, [*lead, self._label(settings)]))
        needed = inner and phase not in (PRETRAIN, OWN)
        after = self._trial(candidate, variant, PRETRAIN, []) if needed else None
        return TrialSpec(phase, stored_as, inner, label, settings, variant, methods, after)

    def _inner_name(self, candidate: Candidate) -> str:
        """Name the folder of the candidate's pretraining, or return "" if that is not searched."""
        settings = {k: unmoved(v, self.axes[k]) for k, v in of_pretraining(candidate).items()}
        return digest_of(settings) if settings else ""

    def _label(self, settings: Candidate) -> str:
        return described({SHORT_NAMES.get(k, k): v for k, v in settings.items()}, self.axes)

    @property
    def _has_range(self) -> bool:
        return any(isinstance(axis, Range) for axis in self.axes.values())

    def _check(self) -> None:
        for key in self.tune.space:
            if not any(reads(METHODS[name], key) for name in self.methods):
                raise InputError(f"tune.space: no method in ensemble.methods depends on {key}")
        count = self.budget if self._has_range else int(candidates.combinations(self.axes))
        keys = "tune.space, " * bool(self.tune.space)
        keys += "tune.lr, tune.trials, tune.rank, tune.branchout, tune.scale"
        check_at_most(keys, count * self.variant({}).slice_count, MOST_SEARCH_ROWS, "combinations")
        if self.proposes or self.open_ended:  # Too many to plan, so try each value or end alone.
            ends = {k: v if isinstance(v, list) else [v.min, v.max] for k, v in self.axes.items()}
            first = {key: values[0] for key, values in ends.items()}
            tried = [first | {key: value} for key in ends for value in ends[key]]
        else:
            tried = self.candidates([])
        for candidate in tried:
            self.trials(candidate)


def of_pretraining(candidate: Candidate) -> Candidate:
    return {key: value for key, value in candidate.items() if stage_of(key) is Stage.PRETRAINING}


def _methods(experiment: Experiment) -> list[str]:
    """MultiSWAG is always scored, unless the user's own training is said to give other methods."""
    listed = experiment.ensemble.methods
    return listed if experiment.own_training or "multiswag" in listed else [*listed, "multiswag"]


def _is_searched(given: Experiment, tune: Tune, name: str) -> bool:
    axis = getattr(tune, name)
    return bool(getattr(given.tune, name) or isinstance(axis, Range) or len(axis or ()) > 1)


def _training_axes(tune: Tune) -> dict[str, Axis]:
    axes: dict[str, Axis] = {key: axis for key, axis in tune.space.items() if not is_free(key)}
    axes |= {"swag.lr": tune.lr} if tune.lr else {}
    if tune.search != "grid":
        return axes
    for key, axis in axes.items():
        if isinstance(axis, Range) and len(axes) == 1:  # A budget thins it, and keeps both ends.
            axis = axis.model_copy(update={"points": min(axis.points, tune.trials or axis.points)})
        axes[key] = grid_of(axis)
    return axes


def _resolved_with_axes(given: Experiment, data: Dataset, stored: Experiment | None) -> Experiment:
    """Resolve the experiment's defaults, with those of tune.lr, rank, branchout and scale."""
    experiment = resolved(given, data, stored)
    swag, tune, names = experiment.swag, experiment.tune, set(SHORT_NAMES.values())
    stated = tune.model_dump(exclude_none=True)
    everything = not (names & stated.keys() or tune.space)
    kept = {}
    if stored and not everything:  # The earlier values stay, unless [swag] now gives another.
        same = {name for name in names if getattr(swag, name) == getattr(stored.swag, name)}
        kept = stored.tune.model_dump(include=same)
    scales = [] if swag.scale is None else [swag.scale]
    axes: dict[str, Any] = {"scale": (USUAL_SCALES * everything + scales) or None}
    if experiment.own_training:
        return experiment.override({"tune": axes | kept | stated})

    assert swag.lr
    points, snapshots = measure(experiment, data)
    branchout = swag.branchout or points[0].name
    reshapes = any(key.startswith(RESHAPING) for key in tune.space)
    axes["lr"] = None if tune.space else [swag.lr]
    axes["rank"] = [swag.rank]
    axes["branchout"] = None if reshapes and not swag.branchout else [branchout]
    if everything:
        axes["lr"] = {"min": rounded(swag.lr / 4), "max": rounded(min(swag.lr * 2, LARGEST_RATE))}
    if everything and not swag.window:  # A window needs its rank, and the whole network.
        rank = min(swag.rank or 20, snapshots)
        axes["rank"] = [0, rank // 2, rank]
        axes["branchout"] = [branchout, *(point.name for point in spread(points, 4))]
    tune = Tune.model_validate(axes | kept | stated)
    assert tune.rank and tune.scale
    listed: dict[str, Any] = {"scale": sorted(grid_of(tune.scale))}
    if not reshapes:
        listed["rank"] = sorted({min(rank, snapshots) for rank in grid_of(tune.rank)})
        with error_context("tune.branchout"):
            listed["branchout"] = [p.name for p in points_of(tune.branchout or [branchout], points)]
    return experiment.override({"tune": tune.model_dump() | listed})
