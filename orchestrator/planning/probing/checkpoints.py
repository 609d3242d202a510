"""What a user who starts from checkpoints should know before trusting the scores."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from torch import nn

from members.errors import InputError
from members.nn.checkpoints import choose_weights
from orchestrator import locations
from orchestrator.data import Dataset
from orchestrator.settings import Experiment


def checkpoint_notes(experiment: Experiment, data: Dataset, model: nn.Module) -> Iterator[str]:
    members, count = experiment.ensemble.members, len(experiment.model.checkpoints)
    if not count:
        return
    if count != members:
        yield f"{members} member(s) take {count} checkpoint(s) in turn"
    if experiment.model.checkpoint_prefix is None:
        yield from _choices(experiment.model.checkpoints[:members], model)
    yield from held_out_warning("model.checkpoints", data)


def held_out_warning(key: str, data: Dataset) -> Iterator[str]:
    """Warn that the weights from the setting `key` may have been trained on held-out rows."""
    if drawn := [split for split in data.drawn if data.sizes.get(split)]:
        harms = {"validation": "validation scores, tuning and calibration", "test": "test scores"}
        verb, remedy = "been trained", f"from data that the {key.removeprefix('model.')} never saw"
        if key == "train.function":
            verb, remedy = "trained", 'or train on member.dataset("train")'
        yield (
            f"Warning: {key} may have {verb} on the {' and '.join(drawn)} rows, which the seed "
            "draws from your training data. If so, "
            f"{' and '.join(harms[split] for split in drawn)} are too optimistic; give such rows "
            f"as splits of their own, {remedy}"
        )


def _choices(paths: list[str], model: nn.Module) -> Iterator[str]:
    """Say which weights are taken from files that hold several sets. Like files share a note."""
    files = defaultdict(list)
    for path in paths:
        with suppress(InputError, OSError):  # A file is refused only if its member still needs it.
            choice = choose_weights(model, locations.read(locations.locate(path)), path)
            if choice.others:
                files[choice.prefix, *choice.others].append(locations.file_name(path))
    for (taken, *others), names in files.items():
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        alternatives = " or ".join(f'"{other}"' for other in others)
        yield (
            f'There are several sets of weights in {names[0]}{more}: "{taken}" is taken. For '
            f"another, set model.checkpoint_prefix to {alternatives}"
        )
