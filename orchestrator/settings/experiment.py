"""The `Experiment` class: all settings, read from a file or a preset, with overrides."""

import tomllib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self, get_type_hints

from pydantic import Field, ValidationError

from members.errors import InputError, error_context
from members.networks import HUGGING_FACE, is_hugging_face
from members.redaction import redacted_settings
from members.usercode import is_user_defined, split_module, split_reference
from members.usercode.held import as_stored, is_held
from orchestrator.locations import Address, Location, absolute, is_uri, locate
from orchestrator.settings.checking import Section, distinct, explain, offer, shown
from orchestrator.settings.limits import LARGEST_FILE_BYTES
from orchestrator.settings.objects import with_names
from orchestrator.settings.sections import (
    Cyclic,
    Data,
    Dropout,
    Ensemble,
    Evaluate,
    Model,
    Resources,
    Sampler,
    Swag,
    Train,
)
from orchestrator.settings.study import Study
from orchestrator.settings.tracking import Tracking
from orchestrator.settings.tuning import Tune
from orchestrator.settings.variational import Variational
from orchestrator.stages import OPTIONAL_STAGES, Changes, Stage

PRESETS = {path.stem: path for path in sorted(Path(__file__).parents[1].glob("presets/*.toml"))}

PHOTO_PATCHES = "photo_patches"
DATA_SETS = (
    *("digits", "mnist", "fashion_mnist", "cifar10", "cifar100", "svhn", "stl10"),
    PHOTO_PATCHES,
)
DATA_FILES = ("data.root", "data.test_source", "data.test_rows", "evaluate.root")
# Each is a path, or the name of a known set.
OTHER_SOURCES = ("evaluate.second_test", "evaluate.ood")

Overrides = Iterable[str] | Mapping[str, Any]


class Experiment(Section):
    """All settings of a run. Sections are given as dicts: `Experiment(swag={"rank": 5})`.

    `model.name`, `train.function` and `data.source` also take a function, and `data.source` a
    DataFrame, a `ray.data.Dataset`, a `Dataset` or a dict of those by split. Each is read when a
    run starts.
    """

    seed: Annotated[int, Field(ge=0, le=2**256 - 1), Changes(Stage.PRETRAINING)] = 0
    """Decides splits, initial weights, batch orders and draws."""
    reuse: Annotated[list[str], distinct, Changes(Stage.NONE)] = []
    """Folders of runs or searches whose training is taken, where the settings behind it match."""
    data: Data = Data()
    model: Model = Model()
    train: Train = Train()
    swag: Swag = Swag()
    cyclic: Cyclic = Cyclic()
    sampler: Sampler = Sampler()
    dropout: Dropout = Dropout()
    variational: Variational = Variational()
    ensemble: Ensemble = Ensemble()
    evaluate: Evaluate = Evaluate()
    resources: Resources = Resources()
    tracking: Tracking = Tracking()
    tune: Tune = Tune()
    study: Study = Study()

    def __init__(self, /, **settings: Any) -> None:
        objects: list[Any] = []
        try:
            super().__init__(**with_names(settings, objects))
        except ValidationError as error:
            raise explain(error, type(self)) from None
        if objects:  # They live as long as this experiment does.
            weakref.finalize(self, objects.clear)
        for key, values in self.tune.space.items():
            if redacted_settings({key: values}) != {key: values}:
                raise InputError(
                    f"tune.space: {key} holds a password, token or signature, and a search lists "
                    "the values that it tries. Search over names, and look them up in your function"
                )

    @property
    def own_training(self) -> bool:
        """Whether the user trains the members, in place of multiswag's loop."""
        return bool(self.train.function or self.model.posteriors)

    @classmethod
    def load(cls, source: Address, overrides: Overrides = ()) -> Self:
        """Read a TOML file or a preset, and apply `overrides`: "a.b=VALUE" texts, or a dict.

        Paths in a file are relative to that file; paths in overrides, to the working directory.
        """
        experiment, folder = cls.read(source)
        return experiment.anchored(folder).override(overrides)

    @classmethod
    def read(cls, source: Address) -> tuple[Self, Location]:
        """Return the settings with their paths as written, and the folder they are relative to."""
        path = locate(source)
        if not path.is_file():
            if str(source) not in PRESETS:
                raise InputError(
                    f"'{source}' is neither an experiment file nor a preset"
                    f"{offer(str(source), PRESETS)}, or give the path of a TOML file"
                )
            path = PRESETS[str(source)]
        return cls(**_read_toml(path)), path.parent

    def override(self, overrides: Overrides) -> Self:
        """Return a copy with some keys changed, as in `load`."""
        if isinstance(overrides, str):
            overrides = [overrides]
        pairs = overrides.items() if isinstance(overrides, Mapping) else map(_parse, overrides)
        settings = self.model_dump(exclude_unset=True)
        for key, value in pairs:
            *sections, name = str(key).split(".")
            table = settings
            for section in sections:
                inner = table.get(section)  # It may be the caller's, from an earlier pair.
                table[section] = dict(inner) if isinstance(inner, dict) else {}
                table = table[section]
            table[name] = value
        return type(self)(**settings)

    def anchored(self, folder: Location, for_job: bool = False) -> Self:
        """Return a copy whose relative paths are resolved against `folder`.

        With `for_job`, `~` and links in paths to data, checkpoints and `reuse` are left for the
        cluster to resolve.
        """

        def resolved(key: str, path: str, here: bool = not for_job) -> str:
            if is_uri(path) or is_held(path) or (not here and path.startswith(("~", "/"))):
                return path
            with error_context(key):
                return str(absolute(path, folder))

        def function(key: str, name: str) -> str:
            """Name a module in `folder` by its file, so that the file is sent to the workers."""
            if module := split_module(name):
                stem = module[0].replace(".", "/")
                files = (f"{stem}.py", f"{stem}/__init__.py")
                with error_context(key):
                    found = [file for file in files if absolute(file, folder).is_file()]
                name = f"{found[0]}:{module[1]}" if found else name
            in_file = None if is_held(name) else split_reference(name)
            return f"{resolved(key, in_file[0], here=True)}:{in_file[1]}" if in_file else name

        def hugging_face(model: str) -> str:
            """Tell a model on the hub from a folder, and from a function in the user's hf.py."""
            with error_context("model.name"):
                if model.isidentifier() and absolute("hf.py", folder).is_file():
                    return function("model.name", f"hf.py:{model}")
                is_folder = model.startswith((".", "~", "/")) or absolute(model, folder).is_dir()
            return HUGGING_FACE + (resolved("model.name", model) if is_folder else model)

        flat, source = self.flat(), self.data.source
        keys = (*DATA_FILES, "data.cache", "model.start_from")
        paths: dict[str, Any] = {key: resolved(key, flat[key]) for key in keys if flat[key]}
        for key in ("reuse", "model.checkpoints", "model.posteriors"):
            if flat[key]:
                paths[key] = [resolved(key, path) for path in flat[key]]
        for key in OTHER_SOURCES:
            if flat[key] not in (None, *DATA_SETS):
                paths[key] = resolved(key, flat[key])
        with error_context("data.source"):
            is_code = is_function(source) and not absolute(source, folder).exists()
        if is_code:
            paths["data.source"] = function("data.source", source)
        elif source not in DATA_SETS:
            paths["data.source"] = resolved("data.source", source)
        if self.train.function:
            paths["train.function"] = function("train.function", self.train.function)
        if is_user_defined(name := self.model.name):
            paths["model.name"] = function("model.name", name)
        elif is_hugging_face(name):
            paths["model.name"] = hugging_face(name.removeprefix(HUGGING_FACE))
        for key in self.tune.space.keys() & {"model.name", "train.function"}:
            if isinstance(names := self.tune.space[key], list):
                each = (self.override({"tune": {}, key: name}) for name in names)
                names = [one.anchored(folder, for_job).flat()[key] for one in each]
                paths["tune.space"] = paths.get("tune.space", self.tune.space) | {key: names}
        if self.study.grid:
            paths["study.grid"] = self._anchored_grid(folder, for_job)
        return self.override(paths | self.tracking.paths(resolved))

    def _anchored_grid(self, folder: Location, for_job: bool) -> dict[str, list[Any]]:
        """Check each value of `study.grid` as its setting, and resolve it if it is a path."""
        plain = self.override({"study": {}})

        def anchored(key: str, value: Any) -> Any:
            flat = plain.override(changes_of(key, value)).anchored(folder, for_job).flat()
            if is_section(key):
                return {name: flat.get(f"{key}.{name}", one) for name, one in value.items()}
            return value if flat.get(key) is None else flat[key]

        with error_context("study.grid"):
            return {key: [anchored(key, v) for v in axis] for key, axis in self.study.grid.items()}

    def to_table(self, exclude: set[str] | None = None) -> dict[str, Any]:
        """Return one run's settings that are not None, without secrets, for TOML or JSON."""
        exclude = {"study", *(exclude or ())}
        return dict(
            as_stored(redacted_settings(self.model_dump(exclude_none=True, exclude=exclude)))
        )

    def flat(self) -> dict[str, Any]:
        """Return every value by its dotted key."""
        flat: dict[str, Any] = {}
        for name, value in self.model_dump().items():
            if isinstance(value, dict):
                flat |= {f"{name}.{key}": item for key, item in value.items()}
            else:
                flat[name] = value
        return flat


def _fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, Any, Changes]]:
    """Yield each setting's dotted key, its type and its stage."""
    kinds = get_type_hints(section)
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _fields(field.annotation, f"{name}.")
        else:
            declared = (one for one in field.metadata if isinstance(one, Changes))
            yield prefix + name, kinds[name], next(declared, None) or Changes(section.STAGE)


_TEXTS = (str, str | None, str | list[str] | None)
_TEXT_SETTINGS = {key for key, kind, _ in _fields(Experiment) if kind in _TEXTS}
# What each setting changes, by its dotted key.
CHANGES = {key: changes for key, _, changes in _fields(Experiment)}
SEARCHED = frozenset(key for key, changes in CHANGES.items() if changes.searched)


def settings_of(*stages: Stage) -> frozenset[str]:
    """The dotted keys of the settings that change those stages first."""
    return frozenset(key for key, changes in CHANGES.items() if changes.stage in stages)


# The settings that only multiswag's own training loop reads.
LOOP_SETTINGS = {
    *(f"train.{key}" for key in Train.model_fields),
    *settings_of(Stage.LATER_PHASES, Stage.OPTIMIZER, Stage.CONSTANT_LR, Stage.SWAG),
    *settings_of(*OPTIONAL_STAGES),
} - {"train.function", "train.params", "train.batch_size"}


def is_section(key: str) -> bool:
    field = Experiment.model_fields.get(key)
    return bool(field and isinstance(field.default, Section))


def changes_of(key: str, value: Any) -> dict[str, Any]:
    """Return the overrides for a value of `study.grid`. A section's sets several keys at once."""
    if is_section(key) and isinstance(value, dict):
        return {f"{key}.{name}": one for name, one in value.items()}
    return {key: value}


def is_function(source: str) -> bool:
    """Whether `data.source` names a user's function, and not a path with a colon in it."""
    return is_user_defined(source) and not absolute(source, Path.cwd()).exists()


def _read_toml(path: Location) -> dict[str, Any]:
    advice = ""
    if path.suffix.lower() != ".toml":
        advice = ". To train on a data file, name it as data.source in an experiment file"
    if path.stat().st_size > LARGEST_FILE_BYTES:
        raise InputError(
            f"{path} is above the {LARGEST_FILE_BYTES / 1e6:g} MB that an experiment file may "
            f"have{advice}"
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8 ({error}){advice}") from None
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{path} nests its lists or tables too deeply{advice}") from None
    except ValueError as error:
        if not advice and "\\" in text:
            advice = ". A path with backslashes goes in single quotes"
        raise InputError(f"{path} is not valid TOML: {error}{advice}") from None


def _parse(override: str) -> tuple[str, Any]:
    key, equals, text = str(override).partition("=")
    if not equals or not key.strip():
        raise InputError(f"an override looks like swag.rank=10; got {shown(override)}")
    key = key.strip()
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return key, text.strip()
    # A layer named 1.0, or a folder named 2024-01-01, is still a name.
    if key in _TEXT_SETTINGS and not isinstance(value, str | list | dict):
        return key, text.strip()
    return key, value
