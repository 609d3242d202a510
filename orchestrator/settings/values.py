"""All the texts that a setting takes, in an experiment and in its search or study."""

from orchestrator.settings.experiment import Experiment, changes_of

# The settings that may name a function of the user's.
CODE_SETTINGS = ("model.name", "data.source", "train.function")


def values_of(experiment: Experiment, key: str) -> list[str]:
    """Return a setting's text or texts, and those that `tune.space` or `study.grid` gives it."""
    grid = experiment.study.grid
    changes = [changes_of(name, one) for name, axis in grid.items() for one in axis]
    values = [experiment.flat()[key], experiment.tune.space.get(key)]
    values += [one.get(key) for one in changes]
    listed = (one for value in values for one in (value if isinstance(value, list) else [value]))
    return list(dict.fromkeys(one for one in listed if isinstance(one, str)))
