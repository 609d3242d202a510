"""The interface that training, evaluation and export use for every kind of data."""

import hashlib
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import default_collate

from members.data.batches import Batches
from members.deploy.bundle import Preprocessing
from members.deploy.fingerprint import RowKeys
from members.errors import InputError
from members.evaluation.calibration.targets import rows_by_number
from members.likelihoods import GaussianMixture, Likelihood
from members.likelihoods.scores import PLAIN, WeightsAndGroups
from members.memory import total_memory
from members.networks import Shape
from members.networks.huggingface.download import ModelFiles
from members.nn.devices import has_room, is_gpu
from members.usercode import Sources
from orchestrator.data.origin import Origin
from orchestrator.data.rules import Rules
from orchestrator.locations import Location
from orchestrator.settings import Experiment

Kind = Literal["images", "table", "text", "own"]
NAMES: dict[Kind, str] = {
    "images": "images",
    "table": "a table",
    "text": "a table of text for an hf: model",
    "own": "your own datasets",
}
Device = torch.device | str


class Caution(NamedTuple):
    """A warning about the data that affects the scores. The report's health checks show it."""

    finding: str
    remedy: str


@dataclass(frozen=True, kw_only=True)
class Dataset(ABC):
    """The loaded splits of an experiment, which every worker gets. Not a PyTorch `Dataset`."""

    KIND: ClassVar[Kind]
    # The names of the corruptions that its batches have.
    SHIFTS: ClassVar[Collection[str]] = ()
    # Whether the user's code makes the batches. Their targets may then depend on the batch size.
    USER_DEFINED: ClassVar[bool] = False
    # Whether its inputs are encoded columns, which the network `tabular` is the default for.
    HAS_COLUMNS: ClassVar[bool] = False
    # Whether its training rows are read from shards, and are not in memory.
    STREAMED: ClassVar[bool] = False

    likelihood: Likelihood
    # The shape of one input, if it is fixed.
    shape: Shape | None = None
    preprocessing: Preprocessing = None
    # The `[data]` settings that were inferred, and remarks for the user.
    chosen: dict[str, Any]
    notes: list[str]
    # Each split's number of rows, and its hash.
    sizes: dict[str, int] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    # The hashes of the second test set and the out-of-distribution set. Training ignores them.
    extras: dict[str, str] = field(default_factory=dict)
    # The splits that were held out of the training data, and not given.
    drawn: tuple[str, ...] = ()
    # Warnings about values, and signs that held-out rows are not new, by their health check.
    cautions: Sequence[Caution] = ()
    leaks: Mapping[str, Caution] = field(default_factory=dict)
    # The user's source files that define the data.
    sources: Sources = field(default_factory=dict)
    # The files of the Hugging Face model that the inputs were prepared for.
    model_files: ModelFiles | None = None
    # Whether batches of images may keep their channels last in memory, which is faster.
    channels_last: bool = True
    # Whether the user's function joins items into batches, which then cannot be cut apart.
    has_own_collate: bool = False
    # The run that is being continued, and the hashes of the splits' rows, if they are known.
    origin: Origin | None = None
    keys: dict[str, RowKeys] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what this process has cached."""
        return {one.name: getattr(self, one.name) for one in fields(self)}

    @abstractmethod
    def batches(self, split: str, batch_size: int, device: Device = "cpu") -> Batches: ...

    @abstractmethod
    def targets(self, split: str, batch_size: int) -> Tensor:
        """Return the targets, in the order of a prediction made in batches of that size."""

    @abstractmethod
    def load_extra(self, key: str, experiment: Experiment) -> Self:
        """Return the data with the splits that `evaluate.second_test` or `evaluate.ood` gives."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """About how much memory the loaded splits take."""

    @property
    def name(self) -> str:
        """What a message calls this kind of data."""
        return NAMES[self.KIND]

    @property
    def image_size(self) -> int | None:
        """The side of the images, if `data.image_size` decides it."""
        return self.chosen.get("image_size")

    def training_sample(self, batch_size: int) -> Batches:
        """Return the training rows, or of a streamed table, the random ones that are in memory."""
        return self.batches("train", batch_size)

    def for_workers(self, relay_to: Callable[[Location], Any]) -> Self:
        """Return the data as Ray's workers get it. `relay_to` gives a `Storage` via the driver."""
        return self

    def defaults(self) -> dict[str, Any]:
        """Return the defaults, by dotted key, that follow from the kind of data alone."""
        return {"evaluate.shifts": [], "train.optimizer": "adamw", "train.clip_norm": 1.0}

    def fitted(self, mixtures: list[GaussianMixture], rules: Rules) -> list[GaussianMixture]:
        """Adapt each target's mixture to its training values, if those are at hand."""
        return mixtures

    def place(self, split: str, row: int) -> str:
        """Name a held-out row by its line or its file, or else by its position in the split."""
        return f"position {row}"

    def shown(self, split: str, row: int) -> dict[str, Any]:
        """Return a row's inputs as the report shows them."""
        return {}

    def only_input(self, split: str) -> tuple[str, Tensor] | None:
        """Return the name and the values of the input, if it is a single number."""
        return None

    def items(self, split: str) -> Any:
        """Return the split as a PyTorch `Dataset`, whose items `collate` joins into a batch."""
        return BatchItems(self.batches(split, 1))

    @property
    def collate(self) -> Callable[[list[Any]], Any]:
        return default_collate

    def item_sizes(self, split: str, batch_size: int) -> Tensor:
        """Return each item's number of targets. Items are independent; their targets are not."""
        return torch.ones(self.rows(split), dtype=torch.int64)

    def sample(self, split: str) -> WeightsAndGroups:
        """Return the weights and groups of `targets`, for their scores."""
        return PLAIN

    def positions(self, split: str) -> Tensor | None:
        """With several named targets, return the (row, target column) of each of `targets`."""
        return None

    def rows_by_target(self, split: str) -> list[Tensor]:
        """Return, for each of the likelihood's `target_names`, its indices in `targets`."""
        if (positions := self.positions(split)) is None:
            return []
        return rows_by_number(positions[:, 1], len(self.likelihood.target_names))

    def row_keys(self) -> dict[str, RowKeys]:
        """Return the hashes by which a run that continues this one finds each split's rows."""
        return self.keys

    @property
    def old_features(self) -> list[int] | None:
        """Each feature's position in the run that is being continued, or −1. None if as there."""
        return None

    def row_weights(self, split: str) -> Tensor | None:
        """Return the weight of each of `items`, unless they are equal."""
        return None

    @property
    def loss(self) -> Callable[..., Tensor]:
        return self.likelihood.loss

    @property
    def has_gaussian_loss(self) -> bool:
        return self.likelihood.takes_beta and self.loss == self.likelihood.loss

    def loss_at(self, beta: float) -> Callable[[Tensor, Tensor], Tensor]:
        """Return the loss, weighted as β-NLL (Seitzer et al., 2022) if it is the Gaussian NLL."""
        return partial(self.loss, beta=beta) if beta and self.has_gaussian_loss else self.loss

    @property
    def uneven_batches(self) -> bool:
        """Whether two batches of equally many rows may differ in shape."""
        return self.has_own_collate

    @property
    def exported_preprocessing(self) -> Preprocessing:
        """How a predictor reads its inputs."""
        return self.preprocessing

    def rows(self, split: str) -> int:
        return self.sizes[split]

    def target_count(self, split: str) -> int:
        """How many labelled targets the split's rows have in all."""
        return self.rows(split)

    @property
    def training_targets(self) -> int:
        return self.target_count("train")

    def describe(self) -> dict[str, Any]:
        """Return the metadata that a run records. Digests identify the data even if it moves."""
        shape = self.shape and list(self.shape)
        metadata = {"shape": shape, "rows": self.sizes, "digests": self.digests}
        metadata |= {"extras": self.extras} if self.extras else {}
        return {"kind": self.KIND} | self.likelihood.describe() | metadata

    def _with_split(self, split: str, **entries: Any) -> Self:
        """Return a copy in which each named dict has that entry for the split."""
        return replace(self, **{k: getattr(self, k) | {split: one} for k, one in entries.items()})

    def _inputs_on(self, device: Device, split: str, inputs: NDArray[Any]) -> Tensor:
        """Return a split's inputs, which are uploaded to a GPU only once.

        If they need over a quarter of its free memory they stay on the host, and move by batch.
        """
        device = torch.device(device)
        if not is_gpu(device):
            return as_tensor(inputs, device)
        if (split, device) not in self._uploaded:
            fits = has_room(device, 2 * inputs.nbytes)
            self._uploaded[split, device] = as_tensor(inputs, device if fits else "cpu")
        return self._uploaded[split, device]

    @cached_property
    def _uploaded(self) -> dict[tuple[str, torch.device], Tensor]:
        return {}


class BatchItems(torch.utils.data.Dataset[Any]):
    """A split as `(inputs, target)` for each row, without augmentation."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches

    def __len__(self) -> int:
        return self._batches.rows

    def __getitem__(self, index: int) -> Any:
        row = range(len(self))[index]
        inputs, targets = self._batches.batch(slice(row, row + 1))
        return inputs[0], targets[0]


class TooLarge(InputError):
    """Data does not fit in memory."""


def memory_limit() -> float:
    """Return the most bytes of data. The driver holds a copy, as does Ray's object store (30%)."""
    return total_memory() / 4


def check_fits(needed: int, what: str, remedy: str) -> None:
    """Raise if `needed` bytes exceed the memory limit. `what` names them in the message."""
    if needed > (limit := memory_limit()):
        raise TooLarge(
            f"{what} take {needed / 1e9:,.1f} GB, and the limit is a quarter of the memory, "
            f"{limit / 1e9:,.1f} GB; {remedy}"
        )


def as_tensor(array: NDArray[Any], device: Device = "cpu") -> Tensor:
    with warnings.catch_warnings():
        # Arrays in Ray's object store are read-only, and batches never write to them.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array).to(device)


def digest_of(*arrays: NDArray[Any]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.ravel().data)
    return digest.hexdigest()
