"""An exported predictor's folder: `predictor.json`, files of weights, and the user's own code."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import PurePosixPath
from typing import Any, Self

from members import files
from members.data.preprocessing.images import ImageFormat
from members.data.preprocessing.names import escaped
from members.data.preprocessing.tables import TableFormat
from members.errors import DamagedError, InputError
from members.evaluation.calibration import Calibration
from members.files import Readable, Tensors
from members.likelihoods import Likelihood, likelihood_of
from members.networks import Network
from members.usercode import Code, split_module, split_reference

FORMAT = 3
MANIFEST = "predictor.json"

# Gives a file of the folder by its name there.
FileOpener = Callable[[str], Readable]
Preprocessing = TableFormat | ImageFormat | None


@dataclass(frozen=True)
class Bundle:
    """Each member is a list of files: what its draws share, then the rest of each draw.

    `about` says where the predictor came from, and changes no prediction. `shares` holds how much
    each of a member's draws counts, if not the same. `temperature` applies to every draw.
    """

    network: Network
    preprocessing: Preprocessing
    likelihood: Likelihood
    members: list[list[str]]
    about: dict[str, Any]
    shares: list[list[float]] = field(default_factory=list)
    temperature: float | None = None
    calibration: Calibration | None = None

    def shares_of(self, member: int) -> list[float]:
        return self.shares[member] if self.shares else [1.0] * (len(self.members[member]) - 1)

    @property
    def weight_files(self) -> list[str]:
        return list(dict.fromkeys(name for member in self.members for name in member))

    @property
    def code_files(self) -> dict[str, str]:
        sources = self.network.code.sources if self.network.code else {}
        return {f"code/{name}": text for name, text in sources.items()}

    def text_files(self) -> Iterator[tuple[str, bytes]]:
        """All but the weights, the manifest last."""
        network, code = self.network, self.network.code
        sources = dict(code.sources) if code else {}
        kind = "table" if isinstance(self.preprocessing, TableFormat) else "images"
        manifest = {
            "format": FORMAT,
            "about": self.about,
            "network": {
                "name": f"{next(iter(sources))}:{code.function}"
                if code and sources
                else network.name,
                "shape": network.shape,
                "outputs": network.outputs,
                "small_stem": network.small_stem,
                "pretrained": network.pretrained,
                "code": list(sources),
            },
            "preprocessing": {kind: asdict(self.preprocessing)} if self.preprocessing else {},
            "likelihood": self.likelihood.describe(),
            "members": self.members,
            "shares": self.shares,
            "temperature": self.temperature,
            "calibration": self.calibration and asdict(self.calibration),
        }
        yield from ((name, text.encode()) for name, text in self.code_files.items())
        yield MANIFEST, json.dumps(manifest, indent=2, allow_nan=False).encode()

    @classmethod
    def read(cls, shelf: FileOpener) -> Self:
        """Reads the user's code as text, and runs none of it."""
        path = shelf(MANIFEST)
        try:
            manifest = json.loads(path.read_bytes())
            if manifest["format"] > FORMAT:
                raise InputError.too_new(path, manifest["format"], FORMAT)
            members = [list(map(_inside, member)) for member in manifest["members"]]
            if min(map(len, members)) < 2:
                raise ValueError("a member has no draw")
            # Format 1 has no shares, temperature or calibration.
            shares, calibration = manifest.get("shares", []), manifest.get("calibration")
            if shares and [len(one) + 1 for one in shares] != list(map(len, members)):
                raise ValueError("its shares do not match its draws")
            return cls(
                _network(manifest["network"], shelf),
                _preprocessing(manifest["preprocessing"]),
                _likelihood(manifest["likelihood"]),
                members,
                manifest["about"],
                shares,
                manifest.get("temperature"),
                calibration and Calibration(**calibration),
            )
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, FileNotFoundError) as error:
            raise DamagedError(f"{path} is damaged, or its folder not whole ({error})") from error


def weight_files(parts: Iterable[Tensors]) -> Iterator[tuple[str, bytes]]:
    """A file is named by its content, so a trunk that members share is stored once too."""
    for tensors in parts:
        content = files.encode("draw", {"weights": tensors}, {})
        yield f"weights/{hashlib.sha256(content).hexdigest()[:24]}.safetensors", content


def read_weights(shelf: FileOpener, name: str) -> Tensors:
    try:
        return files.read(shelf(name), "draw")[0]["weights"]
    except FileNotFoundError as error:
        raise DamagedError(f"{shelf(name)} is missing: copy the whole folder") from error


def _network(stored: dict[str, Any], shelf: FileOpener) -> Network:
    name, shape, code = stored["name"], stored["shape"], None
    if own := split_reference(name) or split_module(name):
        first, function = own
        paths = {file: shelf(f"code/{_inside(file)}") for file in stored["code"]}
        sources = {file: path.read_bytes().decode() for file, path in paths.items()}
        code = Code(str(paths[first]) if sources else first, function, sources)
    options = stored["outputs"], stored["small_stem"], stored["pretrained"], code
    return Network(name, shape and tuple(shape), *options)


def _likelihood(stored: dict[str, Any]) -> Likelihood:
    """Older predictors hold a class's name as the file system gave it, even if not as UTF-8."""
    return likelihood_of(stored | {"classes": list(map(escaped, stored["classes"]))})


def _preprocessing(stored: dict[str, Any]) -> Preprocessing:
    if "table" in stored:
        return TableFormat.from_json(stored["table"])
    return ImageFormat(**stored["images"]) if stored else None


def _inside(name: str) -> str:
    if PurePosixPath(name).is_absolute() or ".." in name or "\\" in name or ":" in name:
        raise ValueError(f"it names {name}, which is outside the folder")
    return name
