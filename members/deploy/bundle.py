"""An exported predictor's folder: `predictor.json`, weight files, and the user's code."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path, PurePath, PurePosixPath
from typing import Any, Self

from members import files
from members.data.preprocessing.formats import InputFormat
from members.data.preprocessing.images import ImageFormat
from members.data.preprocessing.tables import TableFormat
from members.data.preprocessing.texts import TextFormat
from members.data.preprocessing.training_range import TrainingRange
from members.deploy.abstention import RiskCurve, Threshold, check_error
from members.deploy.bounds import Bounds
from members.deploy.drift import Reference
from members.deploy.fingerprint import Fingerprint
from members.deploy.migrations import FORMAT, upgrade
from members.errors import DamagedError, InputError, error_context
from members.evaluation.calibration import Calibration
from members.evaluation.calibration.adaptive import Track
from members.files import FileInMemory, Readable, Tensors
from members.likelihoods import Likelihood, likelihood_of
from members.networks import HUGGING_FACE, Network, is_hugging_face
from members.networks.huggingface.network import HuggingFaceNetwork
from members.posteriors.base import Base
from members.usercode import Code, split_module, split_reference

MANIFEST = "predictor.json"
# The configuration of a Hugging Face model.
CONFIG = "config.json"
_INPUT_FORMATS: tuple[type[InputFormat], ...] = (TableFormat, TextFormat, ImageFormat)

# Maps the name of a file in the folder to that file.
FileOpener = Callable[[str], Readable]
# None stands for the user's own datasets, whose inputs go to the network as they are.
Preprocessing = InputFormat | None


@dataclass(frozen=True)
class Bundle:
    """The contents of `predictor.json`.

    Each member is a list of files: the tensors that its draws share, then one file for each draw.
    `shares` holds each draw's weight within its member. `base` is the file of the frozen weights
    that all members share, if there are any. `about` records where the predictor came from.

    `temperature` applies to the average if `pooled`, and else to each member. `risks` and
    `reference` describe the validation rows, and `abstain` is the wanted error, if one is set.
    `tracks` is the state of `Predictor.update`, and `fingerprint` recognises training data.
    """

    network: Network
    preprocessing: Preprocessing
    likelihood: Likelihood
    members: list[list[str]]
    about: dict[str, Any]
    shares: list[list[float]]
    temperature: float | None = None
    calibration: Calibration | None = None
    base: str | None = None
    pooled: bool = False
    risks: RiskCurve | None = None
    reference: Reference | None = None
    abstain: float | None = None
    bounds: Bounds | None = None
    tracks: Mapping[str, Track] | None = None
    fingerprint: Fingerprint | None = None

    def abstaining(self, error: float | None) -> Self:
        """Set the wanted error, unless it is None. Raise if it cannot be met."""
        if error is None:
            return self
        with error_context("--abstain"):
            check_error(error, self.likelihood.predictive.discrete)
            if self.risks is None:
                raise InputError(
                    "it needs validation rows that each have one target or one set of labels, and "
                    "a predictor that multiswag 0.7 or later exported. With very many classes, a "
                    "tempered method also needs evaluate.pooled_temperature"
                )
            self.risks.at(error)
        return replace(self, abstain=float(error))

    @cached_property
    def threshold(self) -> Threshold | None:
        return self.risks.at(self.abstain) if self.risks and self.abstain else None

    @property
    def input_format(self) -> InputFormat:
        """The preprocessing, for work that cannot do without it."""
        if self.preprocessing is None:
            raise InputError(
                "this predictor was trained on your own datasets, so only your code can prepare "
                "its inputs: call multiswag.Predictor.load(...).predict from Python"
            )
        return self.preprocessing

    @property
    def training_range(self) -> TrainingRange | None:
        return self.preprocessing.training_range if self.preprocessing else None

    @property
    def draws(self) -> int:
        return sum(len(member) - 1 for member in self.members)

    @property
    def weight_files(self) -> list[str]:
        names = [self.base, *(name for member in self.members for name in member)]
        return list(dict.fromkeys(filter(None, names)))

    def with_code(self, **changes: Any) -> Self:
        """Change fields of the user's code, if the network has any."""
        code = self.network.code
        return replace(self, network=replace(self.network, code=code and replace(code, **changes)))

    def text_files(self) -> Iterable[tuple[str, bytes]]:
        """Return the `description` for a new folder. It imports the user's code, for its digest."""
        code = self.network.code
        pinned = self.with_code(digest=code.digest or code.current_digest()) if code else self
        return pinned.description().items()

    def description(self) -> dict[str, bytes]:
        """Return the content of every file except the weights, with the manifest last."""
        manifest, texts = self.to_json()
        texts[MANIFEST] = json.dumps(manifest, indent=2, allow_nan=False)
        return {name: text.encode() for name, text in texts.items()}

    def to_json(self) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the manifest, and the text of the files that it names."""
        network, texts = _network_to_json(self.network)
        preprocessing = {}
        if form := self.preprocessing:
            preprocessing[form.kind] = stored = form.to_json()
            texts |= {name: stored.pop(key) for key, name in form.files.items()}
        manifest = {
            "format": FORMAT,
            "about": self.about,
            "network": network,
            "preprocessing": preprocessing,
            "likelihood": self.likelihood.describe(),
            "base": self.base,
            "members": self.members,
            "shares": self.shares,
            "abstain": self.abstain,
            "tracks": {name: asdict(one) for name, one in (self.tracks or {}).items()},
            "fingerprint": self.fingerprint and asdict(self.fingerprint),
        }
        return manifest | self.fitted_entries(), texts

    def fitted_entries(self) -> dict[str, Any]:
        """Return the manifest's entries that were fitted on held-out rows."""
        return {
            "temperature": self.temperature,
            "pooled": self.pooled,
            "calibration": self.calibration and asdict(self.calibration),
            "bounds": self.bounds and asdict(self.bounds),
            "risks": self.risks and asdict(self.risks),
            "reference": self.reference and asdict(self.reference),
        }

    @classmethod
    def from_json(cls, manifest: dict[str, Any], open_file: FileOpener) -> Self:
        stored = upgrade(manifest)
        return cls(
            network=_network_from_json(stored["network"], open_file),
            preprocessing=_preprocessing(stored["preprocessing"], open_file),
            likelihood=likelihood_of(stored["likelihood"]),
            members=[list(map(_inside, member)) for member in stored["members"]],
            base=stored["base"] and _inside(stored["base"]),
            calibration=stored["calibration"] and Calibration(**stored["calibration"]),
            risks=stored["risks"] and RiskCurve(**stored["risks"]),
            reference=stored["reference"] and Reference(**stored["reference"]),
            bounds=stored["bounds"] and Bounds.from_json(stored["bounds"]),
            tracks={name: Track(**one) for name, one in stored["tracks"].items()} or None,
            fingerprint=stored["fingerprint"] and Fingerprint(**stored["fingerprint"]),
            **{k: stored[k] for k in ("about", "shares", "temperature", "pooled", "abstain")},
        )

    @classmethod
    def read(cls, open_file: FileOpener) -> Self:
        """Read the manifest. The user's code is read as text and never run."""
        path = open_file(MANIFEST)
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] > FORMAT:
                raise InputError.too_new(path, stored["format"], FORMAT)
            bundle = cls.from_json(stored, open_file)
            if min(map(len, bundle.members)) < 2:
                raise ValueError("a member has no draw")
            if [len(one) + 1 for one in bundle.shares] != list(map(len, bundle.members)):
                raise ValueError("its shares do not match its draws")
            return bundle
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, FileNotFoundError) as error:
            raise DamagedError(f"{path} is damaged, or its folder not whole ({error})") from error


def opener_at(path: str | PathLike[str]) -> FileOpener:
    """Return the `FileOpener` of a predictor's folder."""
    folder = Path(path).absolute()
    if not (folder / MANIFEST).is_file():
        run = ": it is a run, which `multiswag export` makes one from"
        why = run if (folder / "run.json").is_file() else f": it has no {MANIFEST}"
        raise InputError(f"{path} is not a predictor{why}")
    return folder.joinpath


def opener_of(contents: Mapping[str, bytes]) -> FileOpener:
    """Return the `FileOpener` of files that are held in memory."""
    return lambda name: FileInMemory(name, contents[name])


def weight_files(parts: Iterable[Tensors]) -> Iterator[tuple[str, bytes]]:
    """Yield files named by their content's hash, so that a shared trunk is stored once."""
    for tensors in parts:
        content = files.encode("draw", {"weights": tensors}, {})
        yield f"weights/{hashlib.sha256(content).hexdigest()[:24]}.safetensors", content


def base_file(base: Base) -> str:
    """Name the file of a base by its content, as for the other weights."""
    digest = hashlib.sha256()
    for chunk in base.in_chunks():
        digest.update(chunk)
    return f"weights/base-{digest.hexdigest()[:24]}.safetensors"


def read_base(open_file: FileOpener, name: str) -> Base:
    if not (base := Base.open(open_file(name))).tensors:
        raise _missing(open_file(name))
    return base


def read_weights(open_file: FileOpener, name: str) -> Tensors:
    try:
        return files.read(open_file(name), "draw")[0]["weights"]
    except FileNotFoundError as error:
        raise _missing(open_file(name)) from error


def _missing(file: Readable) -> DamagedError:
    return DamagedError(f"{file} is missing: copy the whole folder")


def _network_to_json(network: Network) -> tuple[dict[str, Any], dict[str, str]]:
    """Return a network's entry in the manifest, and the text of its files by their names."""
    name, code, lora = network.name, network.code, None
    sources = code.sources if code else {}
    texts = {f"code/{file}": text for file, text in sources.items()}
    if code and sources:
        name = f"{next(iter(sources))}:{code.function}"
    if isinstance(network, HuggingFaceNetwork):
        lora, texts[CONFIG] = network.lora, network.config
        if (folder := PurePath(name.removeprefix(HUGGING_FACE))).is_absolute():
            name = HUGGING_FACE + folder.name  # The rest would describe the user's machine.
    stored = {
        "name": name,
        "shape": network.shape,
        "outputs": network.outputs,
        "small_stem": network.small_stem,
        "pretrained": network.pretrained,
        "lora": lora,
        "scaling": network.scaling,
        "params": network.params or {},
        "code": list(sources),
        "digest": code.digest if code else "",
    }
    return stored, texts


def _network_from_json(stored: dict[str, Any], open_file: FileOpener) -> Network:
    name, shape, code = stored["name"], stored["shape"], None
    options = stored["outputs"], stored["small_stem"], stored["pretrained"]
    if is_hugging_face(name):
        config = open_file(CONFIG).read_bytes().decode()
        return HuggingFaceNetwork(
            name, shape and tuple(shape), *options, None, config, stored["lora"]
        )
    if reference := split_reference(name) or split_module(name):
        first, function = reference
        paths = {file: open_file(f"code/{_inside(file)}") for file in stored["code"]}
        sources = {file: path.read_bytes().decode() for file, path in paths.items()}
        code = Code(str(paths[first]) if sources else first, function, sources, stored["digest"])
    scaling, params = tuple(map(tuple, stored["scaling"])), dict(stored["params"]) or None
    network = Network(name, shape and tuple(shape), *options, code, scaling=scaling, params=params)
    network.check_params()
    return network


def _preprocessing(stored: dict[str, Any], open_file: FileOpener) -> Preprocessing:
    if not stored:
        return None
    ((kind, fields),) = stored.items()
    form = {one.kind: one for one in _INPUT_FORMATS}[kind]
    texts = {key: open_file(name).read_bytes().decode() for key, name in form.files.items()}
    return form.from_json(fields | texts)


def _inside(name: str) -> str:
    if PurePosixPath(name).is_absolute() or ".." in name or "\\" in name or ":" in name:
        raise ValueError(f"it names {name}, which is outside the folder")
    return name
