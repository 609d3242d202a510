"""Give names to a caller's Python objects, so that settings, which are text, can refer to them.

A name is `/<python>/ID/DIGEST/LABEL`. `ID` tells equal objects apart within this process, and is
left out of stored settings. A run's folder holds no object, so a later process gives it again.
"""

import re
import sys
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Self
from weakref import WeakValueDictionary

import pandas as pd
from torch.utils.data import Dataset

from members.errors import InputError, first_line
from members.usercode.digests import digest_of
from members.usercode.libraries import is_library
from members.usercode.sources import HELD

# The end of a DataFrame's label, and the label of a `ray.data.Dataset`.
FRAME, RAY_DATASET = ".DataFrame", "ray.data.Dataset"
_ID = re.compile(rf"^{HELD}/\w+(?=/\w+/[^/]+$)")

_objects: WeakValueDictionary[str, Any] = WeakValueDictionary()


class Splits(dict[str, Any]):
    """Datasets by their split. Unlike a plain dict, it can be referred to weakly."""


def name_of(value: Any) -> str:
    """Name a function, a DataFrame or datasets. The name does not keep the object alive."""
    name = f"{HELD}/{id(value):x}/{_digest(value)[:8]}/{_label(value)}"
    _objects[name] = value
    return name


def is_held(name: object) -> bool:
    return isinstance(name, str) and name.startswith(f"{HELD}/")


def is_frame(name: object) -> bool:
    return is_held(name) and str(name).endswith(FRAME)


def is_ray_dataset(name: object) -> bool:
    return is_held(name) and str(name).endswith(RAY_DATASET)


def is_table(name: object) -> bool:
    return is_frame(name) or is_ray_dataset(name)


def is_of_ray_data(value: Any) -> bool:
    """Whether it is a `ray.data.Dataset`. If it is, the caller has imported Ray."""
    return isinstance(value, getattr(sys.modules.get("ray.data"), "Dataset", ()))


def as_stored(value: Any) -> Any:
    """Copy settings without the part of each name that holds only in this process."""
    if isinstance(value, dict):
        return {key: as_stored(one) for key, one in value.items()}
    if isinstance(value, list):
        return list(map(as_stored, value))
    return _ID.sub(HELD, value) if is_held(value) else value


def known(name: str) -> Any:
    """Return the object of that name, or None. Another process's name stands for an equal one."""
    if (found := _objects.get(name)) is not None:
        return found
    digest = name.split("/")[-2]
    equal = [one for other, one in list(_objects.items()) if other.split("/")[-2] == digest]
    return equal[-1] if equal else None


def object_named(name: str) -> Any:
    """Return the object, which a new kernel may also have among its variables."""
    if (found := known(name)) is not None:
        return found
    digest, label = name.split("/")[-2:]
    for variable in list(vars(sys.modules["__main__"]).values()):
        is_alike = callable(variable) or isinstance(variable, pd.DataFrame | Dataset)
        if is_alike and _label(variable) == label and _digest(variable)[:8] == digest:
            return variable
    raise InputError(
        f"'{label.removesuffix(FRAME)}' was given as a Python object, which a folder does not "
        "store, and this process has none like it. Give it again from Python: in the Experiment, "
        "or to `export` in its `overrides`"
    )


class HeldFunction:
    """A caller's function, or one that returns the caller's datasets.

    In this process it is the object itself. Another gets a copy by cloudpickle, which has the
    classes, functions and variables that it uses.
    """

    def __init__(self, name: str) -> None:
        self._value, self._is_copy = object_named(name), False
        self.is_data = isinstance(self._value, Dataset | Splits)
        # Datasets are identified by their items.
        self.digest = "" if self.is_data else _digest(self._value)

    def find(self, again: bool = True) -> Callable[..., Any]:
        """Return the function. With `again`, a copy starts from the variables as they were sent."""
        if self._is_copy and (again or self._value is None):
            import cloudpickle

            self._value = cloudpickle.loads(self.pickled)
        value = self._value
        return (lambda: value) if self.is_data else value

    @cached_property
    def pickled(self) -> bytes:
        try:
            return _pickled_with_own_modules(self._value)
        except Exception as error:  # Any object may refuse in its own way.
            raise InputError(
                f"{_label(self._value)} cannot be sent to Ray's workers ({first_line(error)}). "
                'Create that object inside a function, or set resources.engine = "local"'
            ) from error

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"pickled": self.pickled, "_value": None, "_is_copy": True}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Unpickling a class in its own process would replace the caller's methods."""
        return self


def _pickled_with_own_modules(value: Any) -> bytes:
    """Send the code of the user's modules too, since a worker may not have their files."""
    import cloudpickle

    loaded = dict(sys.modules)
    own = {top for top in {name.partition(".")[0] for name in loaded} if not is_library(top)}
    names = own & loaded.keys() - {"__main__"} - cloudpickle.list_registry_pickle_by_value()
    modules = [one for n in names if getattr(one := loaded[n], "__name__", None) == n]
    modules = [one for one in modules if (vars(one).get("__file__") or ".py").endswith(".py")]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(value)
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _digest(value: Any) -> str:
    if is_of_ray_data(value):  # Only running it would tell its rows, which a run then checks.
        return "0" * 8
    return digest_of(value, "__main__", deep=True).rpartition("-")[2]


def _label(value: Any) -> str:
    if is_of_ray_data(value):
        return RAY_DATASET
    if isinstance(value, pd.DataFrame):
        variables = list(vars(sys.modules["__main__"]).items())
        return next((n for n, one in variables if one is value and n[0] != "_"), "table") + FRAME
    while isinstance(value, partial):
        value = value.func
    name = getattr(value, "__name__", type(value).__name__)
    return name if isinstance(name, str) and name.isidentifier() else "function"
