"""An exported predictor's folder: `predictor.json`, weight files, and the user's code."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import PurePath, PurePosixPath
from typing import Any, Self

from members import files
from members.data.preprocessing.images import ImageFormat
from members.data.preprocessing.names import escaped
from members.data.preprocessing.tables import TableFormat
from members.data.preprocessing.texts import TextFormat
from members.data.preprocessing.training_range import TrainingRange
from members.deploy.abstention import RiskCurve, Threshold, check_error
from members.deploy.bounds import Bounds
from members.deploy.drift import Reference
from members.errors import DamagedError, InputError, error_context
from members.evaluation.calibration import Calibration
from members.files import Readable, Tensors
from members.likelihoods import Likelihood, likelihood_of
from members.networks import HUGGING_FACE, Network, is_hugging_face
from members.networks.huggingface.network import HuggingFaceNetwork
from members.posteriors.base import Base
from members.usercode import Code, split_module, split_reference

FORMAT = 6
MANIFEST = "predictor.json"
# The files of a Hugging Face model.
CONFIG, TOKENIZER = "config.json", "tokenizer.json"

# Maps the name of a file in the folder to that file.
FileOpener = Callable[[str], Readable]
Preprocessing = TableFormat | ImageFormat | None


@dataclass(frozen=True)
class Bundle:
    """The contents of `predictor.json`.

    Each member is a list of files: the tensors that its draws share, then one file for each draw.
    `about` records where the predictor came from. `shares` holds the draws' weights, unless they
    are equal. `temperature` applies to the average if `pooled`, and else to each member. `base` is
    the file of the frozen weights that all members share, if there are any. `risks` and
    `reference` describe the validation rows, and `abstain` is the wanted error, if one is set.
    Up to format 4 there are no `bounds`.
    """

    network: Network
    preprocessing: Preprocessing
    likelihood: Likelihood
    members: list[list[str]]
    about: dict[str, Any]
    shares: list[list[float]] = field(default_factory=list)
    temperature: float | None = None
    calibration: Calibration | None = None
    base: str | None = None
    pooled: bool = False
    risks: RiskCurve | None = None
    reference: Reference | None = None
    abstain: float | None = None
    bounds: Bounds | None = None

    def abstaining(self, error: float | None) -> Self:
        """Set the wanted error, unless it is None. Raise if it cannot be met."""
        if error is None:
            return self
        with error_context("--abstain"):
            check_error(error, self.likelihood.predictive.discrete)
            if self.risks is None:
                raise InputError(
                    "it needs validation rows that each have one target or one set of labels, and "
                    "a predictor that multiswag 0.7 or later exported"
                )
            self.risks.at(error)
        return replace(self, abstain=float(error))

    @cached_property
    def threshold(self) -> Threshold | None:
        return self.risks.at(self.abstain) if self.risks and self.abstain else None

    @cached_property
    def training_range(self) -> TrainingRange | None:
        form = self.preprocessing
        return TrainingRange(form) if type(form) is TableFormat else None

    def shares_of(self, member: int) -> list[float]:
        return self.shares[member] if self.shares else [1.0] * (len(self.members[member]) - 1)

    @property
    def draws(self) -> int:
        return sum(len(member) - 1 for member in self.members)

    @property
    def takes_floats(self) -> bool:
        """Whether the network's input is known to be one float32 tensor."""
        form = self.preprocessing
        return not isinstance(form, TextFormat) if form else self.network.takes_floats

    @property
    def weight_files(self) -> list[str]:
        names = [self.base, *(name for member in self.members for name in member)]
        return list(dict.fromkeys(filter(None, names)))

    @property
    def code_files(self) -> dict[str, str]:
        sources = self.network.code.sources if self.network.code else {}
        return {f"code/{name}": text for name, text in sources.items()}

    def text_files(self) -> Iterator[tuple[str, bytes]]:
        """Yield the name and content of every file except the weights, with the manifest last."""
        network, code = self.network, self.network.code
        sources = dict(code.sources) if code else {}
        form, lora, name = self.preprocessing, None, network.name
        if isinstance(network, HuggingFaceNetwork):
            lora = network.lora
            if (folder := PurePath(name.removeprefix(HUGGING_FACE))).is_absolute():
                name = HUGGING_FACE + folder.name  # The rest would describe the user's machine.
            yield CONFIG, network.config.encode()
        if isinstance(form, TextFormat):
            yield TOKENIZER, form.tokenizer.encode()
        manifest = {
            "format": FORMAT,
            "about": self.about,
            "network": {
                "name": f"{next(iter(sources))}:{code.function}" if code and sources else name,
                "shape": network.shape,
                "outputs": network.outputs,
                "small_stem": network.small_stem,
                "pretrained": network.pretrained,
                "lora": lora,
                "scaling": network.scaling,
                "code": list(sources),
                "digest": (code.digest or code.current_digest()) if code else "",
            },
            "preprocessing": _described(form),
            "likelihood": self.likelihood.describe(),
            "base": self.base,
            "members": self.members,
            "shares": self.shares,
            "temperature": self.temperature,
            "pooled": self.pooled,
            "calibration": self.calibration and asdict(self.calibration),
            "bounds": self.bounds and asdict(self.bounds),
            "abstain": self.abstain,
            "risks": self.risks and asdict(self.risks),
            "reference": self.reference and asdict(self.reference),
        }
        yield from ((name, text.encode()) for name, text in self.code_files.items())
        yield MANIFEST, json.dumps(manifest, indent=2, allow_nan=False).encode()

    @classmethod
    def read(cls, open_file: FileOpener) -> Self:
        """Read the manifest. The user's code is read as text and never run."""
        path = open_file(MANIFEST)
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
                _network(manifest["network"], open_file),
                _preprocessing(manifest["preprocessing"], open_file),
                _likelihood(manifest["likelihood"]),
                members,
                manifest["about"],
                shares,
                manifest.get("temperature"),
                calibration and Calibration(**calibration),
                _inside(manifest["base"]) if manifest.get("base") else None,
                manifest.get("pooled", False),
                RiskCurve(**manifest["risks"]) if manifest.get("risks") else None,
                Reference(**manifest["reference"]) if manifest.get("reference") else None,
                manifest.get("abstain"),
                Bounds.from_json(manifest["bounds"]) if manifest.get("bounds") else None,
            )
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, FileNotFoundError) as error:
            raise DamagedError(f"{path} is damaged, or its folder not whole ({error})") from error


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


def _network(stored: dict[str, Any], open_file: FileOpener) -> Network:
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
        code = Code(
            str(paths[first]) if sources else first, function, sources, stored.get("digest", "")
        )
    scaling = tuple(map(tuple, stored.get("scaling", ())))
    return Network(name, shape and tuple(shape), *options, code, scaling=scaling)


def _likelihood(stored: dict[str, Any]) -> Likelihood:
    """Rebuild the likelihood. Older predictors may have class names that are not valid UTF-8."""
    return likelihood_of(stored | {"classes": list(map(escaped, stored["classes"]))})


def _described(form: Preprocessing) -> dict[str, Any]:
    if isinstance(form, TextFormat):
        return {"text": form.describe()}
    return {"table" if isinstance(form, TableFormat) else "images": asdict(form)} if form else {}


def _preprocessing(stored: dict[str, Any], open_file: FileOpener) -> Preprocessing:
    if "text" in stored:
        return TextFormat.of(tokenizer=open_file(TOKENIZER).read_bytes().decode(), **stored["text"])
    if "table" in stored:
        return TableFormat.from_json(stored["table"])
    return ImageFormat(**stored["images"]) if stored else None


def _inside(name: str) -> str:
    if PurePosixPath(name).is_absolute() or ".." in name or "\\" in name or ":" in name:
        raise ValueError(f"it names {name}, which is outside the folder")
    return name
