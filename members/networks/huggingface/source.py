"""Find the folders or hub repositories that a model's name stands for, and pin their contents."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from members.errors import InputError
from members.networks import HUGGING_FACE
from members.networks.huggingface import transformers
from members.sent import here

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin", "adapter_*.*")


@dataclass(frozen=True)
class PinnedModel:
    """A folder, pinned by the checksum of its weights, or a repository, pinned by its commit."""

    place: str
    pin: str

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that make `from_pretrained` read this version."""
        return {} if Path(self.place).is_dir() else {"revision": self.pin}

    def file(self, name: str) -> Path | None:
        return _file(self.place, name, **self.options)

    @contextmanager
    def without_adapter(self) -> Iterator[str]:
        """Yield a place to load from. transformers would attach an adapter that lies beside it."""
        if not Path(self.place, ADAPTER_CONFIG).is_file():
            yield self.place
            return
        with TemporaryDirectory() as folder:
            for path in Path(self.place).absolute().iterdir():
                if path.name != ADAPTER_CONFIG:
                    Path(folder, path.name).symlink_to(path)
            yield folder


def sources_of(name: str, pins: Sequence[str] = ()) -> tuple[PinnedModel, PinnedModel | None]:
    """Return the whole model, and the adapter to merge into it, if any.

    `pins` are those of an earlier call, the adapter's first. A folder whose weights have changed
    since is refused.
    """
    place, revision = here(name.removeprefix(HUGGING_FACE)), None
    if "@" in place and not (Path(place).is_absolute() or Path(place).is_dir()):
        place, _, revision = place.partition("@")
    named = _pinned(place, revision, pins[0] if pins else None)
    if not (adapter := named.file(ADAPTER_CONFIG)):
        return named, None
    if Path(place, CONFIG).is_file():
        return named, named
    settings = json.loads(adapter.read_bytes())
    if not (base := settings.get("base_model_name_or_path")):
        raise InputError(f"{place} holds an adapter, and its {ADAPTER_CONFIG} names no base model")
    return _pinned(here(base), settings.get("revision"), pins[-1] if pins else None), named


def _pinned(place: str, revision: str | None, pin: str | None) -> PinnedModel:
    folder = Path(place)
    if folder.is_absolute() or folder.is_dir():
        if not any((folder / name).is_file() for name in (CONFIG, ADAPTER_CONFIG)):
            raise InputError(f"{place} has no {CONFIG}; give a folder that save_pretrained wrote")
        found = _checksum(folder)
        if pin and found != pin:
            raise InputError(
                f"the weights in {place} have changed since this run began: restore them, or give "
                "another --out"
            )
        return PinnedModel(place, found)
    if pin:
        return PinnedModel(place, pin)
    path = _file(place, ADAPTER_CONFIG, revision=revision)
    path = path or Path(transformers().utils.cached_file(place, CONFIG, revision=revision))
    return PinnedModel(place, path.parent.name)  # The hub's cache has a folder for each commit.


def _file(place: str, name: str, revision: str | None = None) -> Path | None:
    path = transformers().utils.cached_file(
        place,
        name,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(path) if path else None


def _checksum(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(path for pattern in WEIGHT_FILES for path in folder.glob(pattern)):
        found = path.stat()
        digest.update(_file_digest(path.resolve(), found.st_size, found.st_ctime_ns))
    return f"sha256:{digest.hexdigest()}"


@cache
def _file_digest(path: Path, size: int, changed: int) -> bytes:
    """Hash a file. It is read again only if its size or its time of change differs."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
