"""The settings in `[tune.space]`: which may be searched, and what a change of each one costs."""

from typing import Any

from members.errors import InputError, error_context
from orchestrator.methods import SWAG
from orchestrator.methods.interface import Method, Phase
from orchestrator.settings import Experiment
from orchestrator.settings.checking import offer
from orchestrator.settings.experiment import CHANGES, LOOP_SETTINGS
from orchestrator.settings.tuning import PARAMS, SHORT_NAMES, TABLES, Range, Span
from orchestrator.stages import Stage

Axis = list[Any] | Range[Any]

# These change what the network is given, and not which rows are held out.
PREPARATION = ("data.image_size", "data.ignore", "data.categorical", "data.text")
_ENTRIES = tuple(f"{key}." for key in TABLES)
_OTHER_ROWS = "it changes the validation rows, so the trials could not be compared"
_NO_SCORE = "it changes no score on the validation rows"
_REFUSED: dict[str | Stage, str] = {
    "seed": f"{_OTHER_ROWS}; `multiswag repeat` varies it",
    "data.task": "scores of different tasks cannot be compared",
    **{key: f'name each value, as in "{key}.NAME"' for key in TABLES},
    "ensemble.members": "a search scores tune.members members",
    "ensemble.methods": "every method that it lists is scored",
    "model.checkpoints": "each of its files starts one member of every trial",
    "model.posteriors": "each of its files is one member of every trial",
    **dict.fromkeys(
        ("data.test_source", "evaluate.second_test", "evaluate.ood", Stage.TEST_SPLIT),
        "a search never loads test rows",
    ),
    **dict.fromkeys((Stage.INPUTS, Stage.SPLITS), _OTHER_ROWS),
    **dict.fromkeys((Stage.NONE, Stage.PREDICTIONS, Stage.SCORES, Stage.REPORT), _NO_SCORE),
    **dict.fromkeys((Stage.TRIALS, Stage.SEARCH), "it is a setting of the search itself"),
}


def stage_of(key: str) -> Stage:
    if key.startswith(_ENTRIES) or key in PREPARATION:
        return Stage.PRETRAINING
    return CHANGES[key].stage


def is_free(key: str) -> bool:
    """Whether the setting can be varied without training again."""
    return key in ("swag.rank", "swag.branchout") or stage_of(key) is Stage.DRAWS


def affects(key: str, phase: Phase) -> bool:
    """Whether the setting changes the phase's training, directly or through another's default."""
    follows = {Stage.CYCLIC, Stage.SAMPLER} & set(phase.stages)
    if follows and key in ("swag.lr", "swag.optimizer"):
        return True
    return stage_of(key) in (Stage.PRETRAINING, *phase.stages)


def reads(method: Method, key: str) -> bool:
    """Whether the method's predictions depend on the setting."""
    if not is_free(key):
        return affects(key, method.phase)
    if key in ("swag.rank", "swag.scale"):
        return method.uses_scale
    needs_draws = key in ("swag.branchout", "evaluate.samples")
    in_phase = method.phase.name == SWAG or not key.startswith("swag.")
    return in_phase and (method.is_random or not needs_draws)


def with_checked_space(experiment: Experiment) -> Experiment:
    """Check `tune.space`, and move the settings that have a key of their own in `[tune]` there."""
    tune, space = experiment.tune.model_dump(exclude_unset=True), {}
    plain = experiment.override({"tune": {}})
    with error_context("tune.space"):
        for key, axis in experiment.tune.space.items():
            _check_searchable(key, experiment)
            if key not in SHORT_NAMES:
                space[key] = _converted(key, axis, plain)
            elif tune.get(SHORT_NAMES[key]) is None:
                tune[SHORT_NAMES[key]] = axis if isinstance(axis, list) else axis.model_dump()
            else:
                raise InputError(f"{key} is also searched by tune.{SHORT_NAMES[key]}; keep one")
        experiment = experiment.override({"tune": tune | {"space": space}})
    for key in ("lr", "rank", "branchout", "max_cost"):
        if experiment.own_training and tune.get(key) is not None:
            raise InputError(f"tune.{key}: needs multiswag's own training")
    return experiment


def _check_searchable(key: str, experiment: Experiment) -> None:
    if key.startswith(_ENTRIES):
        is_unread = key.startswith(PARAMS) and not experiment.train.function
        reason = "it goes with train.function" if is_unread else ""
        if key.count(".") > 2:
            reason = "it is within a table; give your function that value as a parameter of its own"
    elif key in CHANGES:
        reason = _refusal(key)
    else:
        possible = [one for one in CHANGES if not _refusal(one)]
        possible += [f"{prefix}NAME" for prefix in _ENTRIES]
        raise InputError(f"{key} is not a setting{offer(key, possible)}")
    if not reason and experiment.model.posteriors and stage_of(key) is not Stage.DRAWS:
        reason = "model.posteriors are trained already"
    if not reason and experiment.own_training and key in LOOP_SETTINGS:
        reason = f'your own training does not read it; search "{PARAMS}NAME"'
    if reason:
        raise InputError(f"{key} cannot be searched: {reason}")


def _refusal(key: str) -> str:
    return _REFUSED.get(key) or _REFUSED.get(stage_of(key), "")


def _converted(key: str, axis: Axis, experiment: Experiment) -> Axis:
    """Check each value as that setting, and give it the setting's type: 1 may become 1.0."""

    def converted(value: Any) -> Any:
        return experiment.override({key: value}).flat().get(key, value)

    if isinstance(axis, Range):
        return Span(min=converted(axis.min), max=converted(axis.max), points=axis.points)
    return list({repr(value): value for value in map(converted, axis)}.values())


def is_whole(axis: Range[Any]) -> bool:
    return isinstance(axis.min, int) and isinstance(axis.max, int)


def grid_of(axis: Axis) -> list[Any]:
    if isinstance(axis, list):
        return axis
    return list(dict.fromkeys(map(round, axis.spaced()))) if is_whole(axis) else axis.spaced()


def holds(axis: Axis, value: Any) -> bool:
    if isinstance(axis, list):
        return value in axis
    return isinstance(value, int | float) and axis.min <= value <= axis.max
