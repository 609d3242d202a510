"""Torch `Dataset`s from a function of the user's. Each worker calls that function for itself."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset as TorchDataset
from torch.utils.data import IterableDataset, Subset, default_collate

from members.batches import batch_slices
from members.datasets import Items
from members.errors import InputError, blame
from members.likelihoods import UNLABELLED, Categorical, Gaussian, Likelihood, Task
from members.models import Batch, tensors_held
from members.usercode import Code, Sources, one_line, seeded
from orchestrator.data.dataset import Dataset, Device, check_fits, digest_of
from orchestrator.data.splits import Rows, choose_rows
from orchestrator.settings.checking import offer
from orchestrator.settings.sections import Data

SPLITS = ("train", "validation", "test")
KEYS = (*SPLITS, "collate", "loss", "classes")
# Items are read in batches of this size to be checked. The first batch's inputs join the digest.
SURVEY_ROWS = 32


@dataclass(frozen=True)
class Maker:
    """`folder` is the driver's working directory, where the function's relative paths start."""

    code: Code
    root: str | None
    seed: int
    folder: str

    def __call__(self) -> dict[str, Any]:
        with suppress(OSError):
            os.chdir(self.folder)
        offered = {"seed": self.seed} | ({"root": Path(self.root)} if self.root else {})
        with seeded(self.seed, "data"):
            found = self.code.load()(**offered)
        if _is_splits(found):
            found = dict(zip(SPLITS if len(found) == 3 else SPLITS[::2], found, strict=True))
        parts = dict(found) if isinstance(found, Mapping) else {"train": found}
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


@dataclass(frozen=True)
class OwnData(Dataset):
    """`picked` gives each split's dataset and rows, and `sample` the digest of a first batch."""

    KIND = "own"
    maker: Maker
    picked: dict[str, tuple[str, Rows]]
    sample: str
    collates: bool
    squeeze: bool

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "parts"}

    @cached_property
    def parts(self) -> dict[str, Any]:
        with _explained(self.maker.code):
            parts = self.maker()
            if _sample(_items(parts, *self.picked["train"])) != self.sample:
                raise InputError(
                    "it gave a worker other data than the driver; every node needs the same "
                    "files, and the function must take its randomness from `seed`"
                )
        return parts

    @property
    def loss(self) -> Callable[..., Tensor]:
        return self.parts.get("loss", self.likelihood.loss)

    @property
    def sources(self) -> Sources:
        return {f"data: {name}": text for name, text in self.maker.code.sources.items()}

    def batches(self, split: str, batch_size: int, device: Device = "cpu") -> Items:
        kind = torch.int64 if isinstance(self.likelihood, Categorical) else None
        return _items(self.parts, *self.picked[split], batch_size, self.squeeze, kind, device)

    def targets(self, split: str, batch_size: int) -> Tensor:
        with _explained(self.maker.code):
            found = (targets for _, targets in self.batches(split, batch_size))
            return torch.cat([targets[self.likelihood.labelled(targets)] for targets in found])

    def item_sizes(self, split: str, batch_size: int) -> Tensor:
        """Where a collate joins items end to end, these are equal runs of its batch.

        A batch in which the items' targets are interleaved counts as one item.
        """
        batches, sizes = self.batches(split, batch_size), []
        with _explained(self.maker.code):
            for rows in batch_slices(batches.rows, batch_size):
                labelled = self.likelihood.labelled(batches.batch(rows)[1])
                items = rows.stop - rows.start
                runs = items if labelled.ndim == 1 or len(labelled) == items else 1
                sizes += [int(run.sum()) for run in labelled.flatten().tensor_split(runs)]
        return torch.tensor([size for size in sizes if size])


def load_own(settings: Data, seed: int, test: bool) -> OwnData:
    """Every item is read here once, so that a bad one stops no member."""
    with blame("data.source"):
        code = Code.named(settings.source)
    assert code
    maker = Maker(code, settings.root, seed, str(Path.cwd()))
    with _explained(code):
        parts = maker()
    strata = {split: np.zeros(len(parts[split]), np.int64) for split in SPLITS if split in parts}
    picked = choose_rows(strata, settings, seed, test, "test" in parts)
    notes: list[str] = []
    with _explained(code):
        items = {split: _items(parts, *picked[split]) for split in picked}
        inputs, first = items["train"].batch(slice(SURVEY_ROWS))
        task = settings.task or ("regression" if first.is_floating_point() else "classification")
        found = {split: _labelled(items[split], split, task, notes) for split in items}
        likelihood = Gaussian() if task == "regression" else _classes(parts, found)
        samples = {split: _sample(items[split]) for split in items}
    _check_scoring_fits(found, likelihood)
    data = OwnData(
        likelihood,
        tuple(inputs.shape[1:]) or None if isinstance(inputs, Tensor) else None,
        None,
        {split: items[split].rows for split in items},
        {split: samples[split] + digest_of(_rounded(found[split])) for split in items},
        {"task": task},
        [*notes, *(_scale_notes(found["train"]) if task == "regression" else ())],
        maker,
        picked,
        samples["train"],
        "collate" in parts,
        first.shape[1:] == (1,),
    )
    vars(data)["parts"] = parts
    return data


def _is_splits(found: Any) -> bool:
    """A list is a dataset itself, unless it holds datasets, as `random_split`'s does."""
    listed = isinstance(found, list) and all(isinstance(one, TorchDataset) for one in found)
    return (listed or isinstance(found, tuple)) and len(found) in (2, 3)


def _items(
    parts: dict[str, Any], name: str, rows: Rows, batch_size: int = SURVEY_ROWS, *options: Any
) -> Items:
    collate = parts.get("collate", default_collate)
    return Items(parts[name], torch.from_numpy(rows.copy()), collate, batch_size, *options)


def _labelled(batches: Iterable[Batch], split: str, task: Task, notes: list[str]) -> Tensor:
    """All of a split's targets that count, in float64."""
    found, has_nan = [], False
    for inputs, targets in batches:
        found.append(targets.flatten().double())
        has_nan = has_nan or any(one.isnan().any() for one in tensors_held(inputs))
    if has_nan:
        notes.append(f"The {split} split's inputs hold NaN, which the network must deal with")
    if not found:
        return torch.empty(0, dtype=torch.float64)
    targets = torch.cat(found)
    targets = targets[(Gaussian() if task == "regression" else Categorical()).labelled(targets)]
    wrong = targets.isinf() if task == "regression" else (targets < 0) | (targets % 1 != 0)
    if wrong.any():
        rule = f"labels count from 0, and {UNLABELLED} masks one"
        raise InputError(
            f"the {split} split has the target {targets[wrong][0]:g}; "
            + ("targets are finite, and NaN masks one" if task == "regression" else rule)
        )
    if not len(targets):
        raise InputError(f"every target of the {split} split is masked")
    return targets


def _classes(parts: dict[str, Any], found: dict[str, Tensor]) -> Categorical:
    """Test labels have no say, so that a search and a run agree."""
    seen = torch.cat([found["train"], found["validation"]])
    own = {split: _names(parts[split]) for split in SPLITS if split in parts}
    for split, names in own.items():
        if names and own["train"] and names != own["train"]:
            raise InputError(
                f"the {split} split's classes ({', '.join(names):.60}) are not the train split's "
                f"({', '.join(own['train']):.60}), so their labels mean different things"
            )
    given = parts.get("classes", own["train"] or int(seen.max()) + 1)
    classes = list(map(str, range(given) if isinstance(given, int | np.integer) else given))
    for split, labels in found.items():
        if len(classes) < 2 or (len(labels) and labels.max() >= len(classes)):
            raise InputError(
                f"the {split} split has the label {labels.max():.0f}, and there are "
                f"{len(classes)} class(es); return two or more as 'classes', by number or by name"
            )
    return Categorical(classes)


def _names(dataset: Any) -> list[str]:
    if isinstance(dataset, Subset):
        return _names(dataset.dataset)
    classes = getattr(dataset, "classes", None)
    return list(map(str, classes)) if isinstance(classes, Iterable) else []


def _sample(items: Items) -> str:
    batch = items.batch(slice(SURVEY_ROWS)) if items.rows else ()
    return digest_of(*map(_rounded, tensors_held(batch)))


def _rounded(tensor: Tensor) -> Any:
    """Floats lose their last bits, in which machines may differ. Whole numbers stay exact."""
    values = tensor.detach().to_dense().double()
    return values.where(values % 1 == 0, values.bfloat16().double()).nan_to_num().numpy()


def _scale_notes(targets: Tensor) -> Iterator[str]:
    mean, std = float(targets.mean()), float(targets.std(correction=0))
    if not 0.01 < std < 20 or abs(mean) > 20:
        yield (
            f"Targets have mean {mean:.3g} and deviation {std:.3g}, and are not rescaled: have the "
            "network or the dataset bring them near 0 and 1"
        )


def _check_scoring_fits(found: dict[str, Tensor], likelihood: Likelihood) -> None:
    for split in found.keys() - {"train"}:
        targets, outputs = len(found[split]), likelihood.outputs
        key = "test_examples" if split == "test" else "validation_fraction"
        # An average by halves holds several predictions at once, in float64.
        check_fits(
            4 * 8 * targets * outputs,
            f"data: predictions for {targets:,} {split} targets of {outputs:,} outputs each",
            f"lower data.{key}, or return a smaller split",
        )


@contextmanager
def _explained(code: Code) -> Iterator[None]:
    where = f"data.source: {Path(code.path).name}:{code.function}"
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from error
    except (Exception, SystemExit) as error:
        raise InputError(f"{where} failed with {one_line(error)}") from error
