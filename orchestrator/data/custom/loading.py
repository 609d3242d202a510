"""Load the `Dataset`s that a user's function returns. Each worker calls the function itself."""

import hashlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset as TorchDataset
from torch.utils.data import IterableDataset, Subset, default_collate

from members.data.batches import batch_slices
from members.data.datasets import Items
from members.errors import InputError, error_context
from members.likelihoods import LIKELIHOODS, Likelihood, TaskKind
from members.likelihoods.summaries import needs_summaries
from members.nn.models import tensors_held
from members.seeds import derive_seed, seeded
from members.sent import here
from members.usercode import Code, one_line
from orchestrator.data import duplicates, label_noise
from orchestrator.data.custom import labels
from orchestrator.data.dataset import Dataset, Device, check_fits, digest_of
from orchestrator.data.label_noise import NOISY_SPLITS, Relabelled
from orchestrator.data.splits import Keys, RowNumbers, choose_rows, drawn_splits
from orchestrator.locations import check_whole
from orchestrator.settings import Experiment
from orchestrator.settings.checking import offer
from orchestrator.settings.sections import Data

SPLITS = ("train", "validation", "test")
KEYS = (*SPLITS, "collate", "loss", "classes")
# Items are read in batches of this size to be checked. Of the inputs, only one batch is hashed.
SCAN_ROWS = 32


@dataclass(frozen=True)
class DatasetFactory:
    """Calls the user's function and checks its result. `folder` is the driver's directory."""

    code: Code
    root: str | None
    seed: int
    folder: str
    params: dict[str, Any]

    def __call__(self) -> dict[str, Any]:
        with suppress(OSError):
            os.chdir(self.folder)
        offered = {"seed": self.seed} | ({"root": Path(here(self.root))} if self.root else {})
        with seeded(self.seed, "data"):
            found = self.code.load(self.params, "data.params")(**offered)
        if _is_splits(found):
            found = dict(zip(SPLITS if len(found) == 3 else SPLITS[::2], found, strict=True))
        parts = dict(found) if isinstance(found, Mapping) else {"train": found}
        if len(twice := sorted(parts.keys() & {"val", "valid", "validation"})) > 1:
            raise InputError(f"its result has both '{twice[0]}' and '{twice[1]}'; return one")
        parts = {"validation" if k in ("val", "valid") else k: v for k, v in parts.items()}
        for key in parts.keys() - set(KEYS):
            raise InputError(f"its result has the unknown key '{key}'{offer(str(key), KEYS)}")
        parts = {key: value for key, value in parts.items() if value is not None}
        for split in (split for split in SPLITS if split in parts or split == "train"):
            one = parts.get(split)
            indexed = hasattr(one, "__getitem__") and not isinstance(one, IterableDataset)
            if not indexed or not hasattr(one, "__len__") or not len(one):  # type: ignore[arg-type]
                raise InputError(
                    f"'{split}' must be a Dataset that has a length above zero and can be indexed; "
                    f"got {type(one).__name__}"
                )
        return parts


@dataclass(frozen=True, kw_only=True)
class CustomData(Dataset):
    """The user's own datasets. `picked` has each split's key in `parts`, and its indices there.

    `digest` hashes the first training batch, so that a worker can check that it has the same data.
    """

    KIND, USER_DEFINED = "own", True
    maker: DatasetFactory
    picked: dict[str, tuple[str, RowNumbers]]
    digest: str
    squeeze: bool
    ignore_index: int | None
    labelled_counts: dict[str, int]
    label_noise: float

    @cached_property
    def parts(self) -> dict[str, Any]:
        with _user_errors(self.maker.code):
            parts = self.maker()
            if _first_batch_digest(_items(parts, *self.picked["train"])) != self.digest:
                raise InputError(
                    "it gave a worker other data than the driver; every node needs the same "
                    "files, and the function must take its randomness from `seed`"
                )
        return parts

    @property
    def loss(self) -> Callable[..., Tensor]:
        return self.parts.get("loss", self.likelihood.loss)

    @property
    def nbytes(self) -> int:
        """What the user's datasets hold is not known, so take each input for dense floats."""
        return 4 * sum(self.sizes.values()) * math.prod(self.shape or ())

    def load_extra(self, key: str, experiment: Experiment) -> Self:
        raise InputError(f"evaluate.{key}: goes with images or a table, not your own datasets")

    def target_count(self, split: str) -> int:
        return self.labelled_counts[split]

    def batches(self, split: str, batch_size: int, device: Device = "cpu") -> Items:
        options = self.squeeze, self.likelihood.task, self.ignore_index, device
        items = _items(self.parts, *self.picked[split], batch_size, *options)
        return replace(items, dataset=self._dataset(split))

    def items(self, split: str) -> Subset[Any]:
        return Subset(self._dataset(split), self.picked[split][1].tolist())

    def _dataset(self, split: str) -> Any:
        """Return the dataset that the split's rows index."""
        name, rows = self.picked[split]
        if not self.label_noise or split not in NOISY_SPLITS:
            return self.parts[name]
        noise = len(self.likelihood.classes), self.label_noise, self.maker.seed, split
        return Relabelled(self.parts[name], rows, *noise, self.ignore_index)

    @property
    def collate(self) -> Callable[[list[Any]], Any]:
        return self.parts.get("collate", default_collate)

    def targets(self, split: str, batch_size: int) -> Tensor:
        with _user_errors(self.maker.code):
            found = (targets for _, targets in self.batches(split, batch_size))
            return torch.cat([targets[self.likelihood.labelled(targets)] for targets in found])

    def item_sizes(self, split: str, batch_size: int) -> Tensor:
        """Count each item's labelled targets.

        If a collate function concatenates the items, the batch is cut into equal parts. If it
        interleaves their targets, the batch counts as one item.
        """
        batches, sizes = self.batches(split, batch_size), []
        with _user_errors(self.maker.code):
            for rows in batch_slices(batches.rows, batch_size):
                labelled = self.likelihood.labelled(batches.batch(rows)[1])
                items = rows.stop - rows.start
                runs = items if labelled.ndim == 1 or len(labelled) == items else 1
                sizes += [int(run.sum()) for run in labelled.flatten().tensor_split(runs)]
        return torch.tensor([size for size in sizes if size])


class MisleadingDataError(InputError):
    """The data would give misleading scores. `data` still lets a trained run be exported."""

    def __init__(self, message: str, data: CustomData | None = None) -> None:
        super().__init__(message)
        self.data = data


def load_custom(settings: Data, seed: int, test: bool) -> CustomData:
    """Load and check the data. Every item is read once, so that a bad one fails before training."""
    with error_context("data.source"):
        code = Code.named(settings.source)
    assert code
    for name, value in settings.params.items():
        check_whole(f"data.params.{name}", value)
    maker = DatasetFactory(code, settings.root, seed, str(Path.cwd()), settings.params)
    with _user_errors(code):
        parts = maker()
        overlap = duplicates.overlap({split: parts[split] for split in SPLITS if split in parts})
    pools = {one: Keys(np.zeros(len(parts[one]), np.int64)) for one in SPLITS if one in parts}
    picked = choose_rows(pools, settings, seed, test, "test" in parts, classes=0)
    notes: list[str] = []
    objections = [overlap] if overlap else []
    with _user_errors(code):
        items = {split: _items(parts, *picked[split]) for split in picked}
        inputs, first = items["train"].batch(slice(SCAN_ROWS))
        task = settings.task or ("regression" if first.is_floating_point() else "classification")
        label_noise.check_has_labels(settings.label_noise, task)
        # A Python object has no file that would show an edit, so all of its items are hashed.
        options = task, settings.ignore_index, notes, bool(code.held)
        scans = {split: _scan(items[split], split, *options) for split in items}
        found = {split: scan.targets for split, scan in scans.items()}
        likelihood = LIKELIHOODS[task]()
        if task == "classification":
            likelihood = labels.classes_of(parts, found, notes, objections)
        else:
            if not settings.task:
                several = first.shape[1:].numel() > 1
                distributions = scans["train"].distributions
                notes += labels.check_quantities(found["train"], several, distributions)
            notes += labels.regression_notes(found, task_given=bool(settings.task))
        # Equal items are no error: data with few possible inputs repeats them.
        for seen, held in combinations(scans, 2):
            prints = scans[held].prints, scans[seen].prints
            notes += duplicates.copies_note(*prints, f"{held} items", f"{seen} items")
        samples = {split: _first_batch_digest(items[split]) for split in items}
        digests = {
            split: samples[split] + digest_of(_rounded(found[split])) + scans[split].digest
            for split in items
        }
        if settings.label_noise:
            label_noise.check_items_hold_labels(items["train"])
            # The clean labels and these two numbers decide the noisy ones.
            noise = digest_of(np.array([settings.label_noise]), np.array([derive_seed(seed)]))
            digests |= {split: digests[split] + noise for split in NOISY_SPLITS}
    if not objections:
        _check_scoring_fits(found, likelihood)
    data = CustomData(
        likelihood=likelihood,
        shape=tuple(inputs.shape[1:]) or None if isinstance(inputs, Tensor) else None,
        chosen={"task": task},
        notes=notes,
        sizes={split: items[split].rows for split in items},
        digests=digests,
        sources={f"data: {name}": text for name, text in code.content().items()},
        has_own_collate="collate" in parts,
        maker=maker,
        picked=picked,
        digest=samples["train"],
        squeeze=first.shape[1:] == (1,),
        ignore_index=settings.ignore_index,
        labelled_counts={split: len(targets) for split, targets in found.items()},
        label_noise=settings.label_noise,
        drawn=drawn_splits(picked),
    )
    vars(data)["parts"] = parts
    if "loss" in parts and settings.ignore_index is not None:
        with _user_errors(code):
            _check_loss_takes_masks(data)
    if objections:
        raise MisleadingDataError(f"{_where(code)}: {objections[0]}", data)
    return data


def _is_splits(found: Any) -> bool:
    """Tell a tuple or list of splits, as from `random_split`, from a list that is a dataset."""
    listed = isinstance(found, list) and all(isinstance(one, TorchDataset) for one in found)
    return (listed or isinstance(found, tuple)) and len(found) in (2, 3)


def _items(
    parts: dict[str, Any], name: str, rows: RowNumbers, batch_size: int = SCAN_ROWS, *options: Any
) -> Items:
    collate = parts.get("collate", default_collate)
    return Items(parts[name], torch.from_numpy(rows.copy()), collate, batch_size, *options)


class _Scan(NamedTuple):
    """A split's labelled targets in float64, and a hash of each item.

    `distributions` says that the targets of every batch sum to one over a dimension. `digest`
    hashes all inputs, if that was asked for.
    """

    targets: Tensor
    prints: duplicates.Fingerprints
    distributions: bool
    digest: str = ""


def _scan(
    items: Items,
    split: str,
    task: TaskKind,
    ignore_index: int | None,
    notes: list[str],
    hashed: bool,
) -> _Scan:
    found, prints, has_nan, distributions = [], [], False, True
    digest = hashlib.sha256()
    for rows in batch_slices(items.rows, items.batch_size):
        inputs, targets = items.batch(rows)
        found.append(targets.flatten().double().cpu())
        prints.append(duplicates.item_fingerprints((inputs, targets), rows.stop - rows.start))
        for one in tensors_held((inputs, targets)) if hashed else ():
            digest.update(
                one.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy().data
            )
        has_nan = has_nan or any(one.isnan().any() for one in tensors_held(inputs))
        distributions = distributions and labels.sums_to_one(targets.double())
    if has_nan:
        notes.append(f"The {split} split's inputs hold NaN, which the network must deal with")
    if not found:
        return _Scan(torch.empty(0, dtype=torch.float64), np.empty(0, np.int64), False)
    targets = labels.labelled(torch.cat(found), split, task, ignore_index)
    return _Scan(targets, np.concatenate(prints), distributions, digest.hexdigest() * hashed)


def _check_loss_takes_masks(data: CustomData) -> None:
    """Check now that the user's loss accepts masked targets, and not in some later batch."""
    batches = (targets for _, targets in data.batches("train", SCAN_ROWS))
    masked = next((one for one in batches if not data.likelihood.labelled(one).all()), None)
    if masked is None:
        return
    mask = str(data.likelihood.predictive.missing).replace("nan", "NaN")
    rule = f"'loss' gets {mask} in place of data.ignore_index, and must leave those targets out"
    try:
        loss = data.loss(torch.zeros(*masked.shape, data.likelihood.outputs), masked)
    except Exception as error:
        raise InputError(f"{rule}; it failed with {one_line(error)}") from error
    if masked.isnan().any() and not masked.isnan().all() and loss.isnan().any():
        raise InputError(f"{rule}; it gave NaN")


def _first_batch_digest(items: Items) -> str:
    batch = items.batch(slice(SCAN_ROWS)) if items.rows else ()
    return digest_of(*map(_rounded, tensors_held(batch)))


def _rounded(tensor: Tensor) -> Any:
    """Round fractions to bfloat16, so that digests agree between machines."""
    values = tensor.detach().to_dense().double()
    return values.where(values % 1 == 0, values.bfloat16().double()).nan_to_num().numpy()


def _check_scoring_fits(found: dict[str, Tensor], likelihood: Likelihood) -> None:
    for split in found.keys() - {"train"}:
        targets, outputs = len(found[split]), likelihood.outputs
        if needs_summaries(likelihood, targets):
            continue
        key = "test_examples" if split == "test" else "validation_fraction"
        # Averaging over draws holds about four predictions at once, in float64.
        check_fits(
            4 * 8 * targets * outputs,
            f"data: predictions for {targets:,} {split} targets of {outputs:,} outputs each",
            f"lower data.{key}, or return a smaller split",
        )


def _where(code: Code) -> str:
    return f"data.source: {Path(code.path).name}:{code.function}"


@contextmanager
def _user_errors(code: Code) -> Iterator[None]:
    where = _where(code)
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from error
    except (Exception, SystemExit) as error:
        raise InputError(f"{where} failed with {one_line(error)}") from error
