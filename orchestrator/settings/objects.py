"""Replace the functions, datasets and DataFrames among the settings by names for them."""

import os
from collections.abc import Mapping
from typing import Any

import pandas as pd
from torch import nn
from torch.utils.data import Dataset

from members.errors import InputError
from members.usercode import held

_TABLE = "a path or a DataFrame"
# What each setting takes from Python.
_TAKES = {
    "data.source": "a path, a DataFrame, a Dataset, a dict of Datasets or a function",
    "model.name": "a name, or a function that builds a new network",
    "train.function": "a function",
    **dict.fromkeys(("data.test_source", "evaluate.second_test", "evaluate.ood"), _TABLE),
}
_AXES = ("study.grid.", "tune.space.")

# Each setting's last object. `export` needs it, and the caller may not have kept it.
_latest: dict[str, Any] = {}


def with_names(settings: Any, objects: list[Any], path: str = "") -> Any:
    """Copy the settings, and add to `objects` all that they refer to."""
    key = path.removeprefix(_AXES[0]).removeprefix(_AXES[1])
    if isinstance(settings, dict) and key not in _TAKES:
        prefix = f"{path}." if path else ""
        return {n: with_names(one, objects, f"{prefix}{n}") for n, one in settings.items()}
    if key != path and isinstance(settings, list | tuple):
        return [with_names(one, objects, key) for one in settings]
    if key not in _TAKES:
        return settings
    if held.is_held(settings):
        objects.append(held.known(settings))
    if _is_plain(settings):
        return settings
    objects.append(_checked(key, settings))
    _latest[key] = objects[-1]
    return held.name_of(objects[-1])


def _is_plain(value: Any) -> bool:
    """Whether TOML could hold it, so that the setting's own checks apply."""
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, str | os.PathLike | int | float)


def _checked(key: str, value: Any) -> Any:
    is_function = callable(value) and not isinstance(value, nn.Module)
    if key == "data.source" and isinstance(value, Mapping):
        return held.Splits(value)
    if key == "data.source":
        is_data = isinstance(value, pd.DataFrame | Dataset)
        fits = is_function or is_data or held.is_of_ray_data(value)
    else:
        fits = isinstance(value, pd.DataFrame) if _TAKES[key] == _TABLE else is_function
    if not fits:
        raise InputError(f"{key}: should be {_TAKES[key]}; got a {type(value).__name__}")
    return value
