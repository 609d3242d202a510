"""Find the files on this machine that a job's settings name."""

import glob
import json
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from members.networks import HUGGING_FACE, is_hugging_face
from members.networks.huggingface.source import ADAPTER_CONFIG
from orchestrator.locations import is_uri
from orchestrator.settings import Experiment
from orchestrator.settings.experiment import DATA_FILES, DATA_SETS, OTHER_SOURCES, is_function
from orchestrator.settings.values import values_of

DATA_SETTINGS = ("data.source", *DATA_FILES, *OTHER_SOURCES)
PATTERN_SETTINGS = ("model.checkpoints", "model.posteriors")
PATH_SETTINGS = (*DATA_SETTINGS, *PATTERN_SETTINGS, "model.name", "model.start_from", "reuse")


def named_paths(experiment: Experiment, keys: Collection[str] = PATH_SETTINGS) -> dict[str, str]:
    """Return each path of an anchored experiment, on whichever machine, with its setting."""
    found: dict[str, str] = {}
    for key in keys:
        for value in values_of(experiment, key):
            found = dict.fromkeys(_paths_in(key, value), key) | found
    return found


def is_here(path: str) -> bool:
    """Whether this machine has it. An empty folder may be where the cluster mounts a disk."""
    local = Path(path)
    return local.is_absolute() and (local.is_file() or (local.is_dir() and any(local.iterdir())))


def read_by_workers(experiment: Experiment) -> list[str]:
    """Return the paths that workers open themselves. The driver reads all others for them."""
    sources = values_of(experiment, "data.source")
    return values_of(experiment, "data.root") if any(map(is_function, sources)) else []


def with_own_home(experiment: Experiment) -> Experiment:
    """Spell out `~` in the paths that this machine has. In others it means the head's home."""
    changes = {}
    for key in PATH_SETTINGS:
        for value in values_of(experiment, key):
            start = HUGGING_FACE * value.startswith(f"{HUGGING_FACE}~")
            whole = start + os.path.expanduser(value.removeprefix(start))  # noqa: PTH111
            if whole != value and any(map(is_here, _paths_in(key, whole))):
                changes[value] = whole

    def changed(value: Any) -> Any:
        if isinstance(value, dict):
            return {k: one if k == "params" else changed(one) for k, one in value.items()}
        if isinstance(value, list):
            return list(map(changed, value))
        return changes.get(value, value) if isinstance(value, str) else value

    return Experiment(**changed(experiment.model_dump(exclude_unset=True)))


def _paths_in(key: str, value: str) -> Iterator[str]:
    if key == "model.name":
        folder = value.removeprefix(HUGGING_FACE)
        if is_hugging_face(value) and (folder.startswith("~") or Path(folder).is_absolute()):
            yield folder
            with suppress(OSError, ValueError, KeyError, TypeError):  # An adapter names its base.
                base = json.loads(Path(folder, ADAPTER_CONFIG).read_bytes())
                yield from filter(is_here, [base["base_model_name_or_path"]])
    elif is_uri(value) or value in DATA_SETS or (key == "data.source" and is_function(value)):
        return
    elif key in PATTERN_SETTINGS and "*" in value and not Path(value).exists():
        yield from glob.glob(glob.escape(value).replace("[*]", "*")) or [value]  # noqa: PTH207
    else:
        yield value
