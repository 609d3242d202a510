"""Check the targets of user-defined datasets, and warn if they seem to be misread."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from members.errors import InputError
from members.likelihoods import LIKELIHOODS, UNLABELLED, Categorical, TaskKind

MOST_CLASSES = 1_000_000
# What segmentation masks usually hold where a pixel has no label.
USUAL_VOID = 255
# Floats with no more values than this, all whole, may be meant as classes.
FEW_VALUES = 10
# A target is extreme if it lies this many times the width of the central 80% outside them.
EXTREME_WIDTHS = 20
LIKE_SOFT_LABELS = (
    "floats that sum to 1, like one-hot or soft labels, which are not supported: give each class "
    "as its number, with argmax"
)

# Each split's labelled targets, in float64.
Found = Mapping[str, Tensor]


def labelled(targets: Tensor, split: str, task: TaskKind, ignore_index: int | None) -> Tensor:
    """Check a split's targets, and return those that are not masked."""
    likelihood = LIKELIHOODS[task]()
    counts = likelihood.labelled(targets)
    targets = targets[counts if ignore_index is None else counts & (targets != ignore_index)]
    if not likelihood.predictive.discrete:
        wrong, rule = targets.isinf(), "targets are finite, and NaN masks one"
    elif (wrong := targets % 1 != 0).any():
        rule = "labels are whole numbers, and soft labels are not supported"
        rule += '; for quantities, set data.task = "regression"'
    else:
        wrong = (targets < 0) | (targets >= MOST_CLASSES)
        rule = f"labels count from 0, for at most {MOST_CLASSES:,} classes, and {UNLABELLED} or "
        rule += "data.ignore_index masks one"
    if wrong.any():
        raise InputError(f"the {split} split has the target {targets[wrong][0]:g}; {rule}")
    if not len(targets):
        raise InputError(f"every target of the {split} split is masked")
    return targets


def sums_to_one(targets: Tensor) -> bool:
    """Whether a batch of targets could be a distribution over classes for each row or position."""
    if targets.ndim < 2 or (targets < 0).any():
        return False
    return any(bool((targets.sum(dim) - 1).abs().le(0.01).all()) for dim in (1, -1))


def check_quantities(train: Tensor, several: bool, distributions: bool) -> Iterator[str]:
    """Refuse or warn about float targets that look like labels. `several`: many in one row."""
    regress = 'To regress them as numbers, set data.task = "regression"'
    binary = torch.isin(train, train.new_tensor([0, 1, UNLABELLED])).all()
    if several and distributions:
        if binary:
            raise InputError(f"the targets are {LIKE_SOFT_LABELS}. {regress}")
        yield f"The targets are regressed as shares, but they are {LIKE_SOFT_LABELS}"
    if several and binary:
        raise InputError(
            "the targets are floats of 0 and 1, several to a row, like multi-label targets or a "
            "binary mask. One logit for each label is not supported: set data.task = "
            f'"classification", and give two logits for each, in a last dimension. {regress}'
        )


def classes_of(
    parts: Mapping[str, Any], found: Found, notes: list[str], objections: list[str]
) -> Categorical:
    """Determine the classes without the test labels, so that a search and a run agree.

    Problems that should stop a run, but not an export, are added to `objections`.
    """
    declared = {split: _names(parts.get(split)) for split in ("train", "validation", "test")}
    for split, names in declared.items():
        if names and declared["train"] and names != declared["train"]:
            raise InputError(
                f"the {split} split's classes ({', '.join(names):.60}) are not the train split's "
                f"({', '.join(declared['train']):.60}), so their labels mean different things"
            )
    given = parts.get("classes", declared["train"] or None)
    if given is None:
        given = _count_classes(torch.cat([found["train"], found["validation"]]), notes, objections)
    classes = _listed(given)
    for split, labels in found.items():
        if len(classes) < 2 or (len(labels) and labels.max() >= len(classes)):
            top = f"{labels.max():.0f}"
            void = f", or set data.ignore_index = {top} if it stands for no label"
            raise InputError(
                f"the {split} split has the label {top}, and there are {len(classes)} class(es); "
                "return two or more as 'classes', by number or by name"
                + (void if labels.max() >= len(classes) else "")
            )
    return Categorical(classes)


def regression_notes(found: Found, task_given: bool) -> Iterator[str]:
    train = found["train"]
    values = np.unique(train.numpy())
    if not task_given and 1 < len(values) <= FEW_VALUES and not (values % 1).any():
        yield (
            f"The targets are floats, and so are regressed, but their only values are "
            f"{', '.join(f'{value:g}' for value in values)}: if these are classes, set data.task "
            '= "classification"'
        )
    if UNLABELLED in values and not ((values > UNLABELLED) & (values < UNLABELLED / 2)).any():
        yield (
            f"The target {UNLABELLED} is regressed like any other: if it stands for no target, "
            f"use NaN or set data.ignore_index = {UNLABELLED}"
        )
    # Among the distinct values, so that targets which are mostly zero still have a width.
    low, high = np.quantile(values, [0.1, 0.9], method="lower")
    if len(values) > 3:
        low = max(low, values[1])
    reach = EXTREME_WIDTHS * (high - low)
    for split, targets in found.items() if reach else ():
        if len(extreme := np.flatnonzero((targets < low - reach) | (targets > high + reach))):
            yield (
                f"The {split} split has {len(extreme):,} extreme target(s), the first at position "
                f"{int(extreme[0])} among its targets. They can decide the fit and the scores: "
                "correct them, or mask them with NaN or data.ignore_index"
            )
    mean, std = float(train.mean()), float(train.std(correction=0))
    if not 0.01 < std < 20 or abs(mean) > 20:
        yield (
            f"Targets have mean {mean:.3g} and deviation {std:.3g}, and are not rescaled: have the "
            "network or the dataset bring them near 0 and 1"
        )


def _count_classes(seen: Tensor, notes: list[str], objections: list[str]) -> int:
    """Count up to the highest label, and warn if that label may mean "unlabelled"."""
    *others, top = map(int, seen.unique()[-2:])
    below = max(others, default=0)
    gap = f"the label {top} lies far above the next, {below}, and would make {top + 1} classes"
    remedy = (
        f"set data.ignore_index = {top} if it stands for no label, or else number the classes "
        "from 0 without gaps, or return 'classes'"
    )
    # Bytes of text also reach 255, and their letters start at 97.
    if top == USUAL_VOID and below < 97:
        objections.append(f"{gap}: {remedy}")
    elif top - below > 50 and (top == USUAL_VOID or top > 2 * below):
        notes.append(f"In your data, {gap}: {remedy}")
    return top + 1


def _listed(classes: Any) -> list[str]:
    if isinstance(classes, Tensor | np.ndarray | np.integer) and not classes.ndim:
        classes = classes.item()
    if isinstance(classes, int) and classes <= MOST_CLASSES:
        classes = range(classes)
    if not isinstance(classes, Iterable):
        raise InputError(
            f"'classes' must be their names, or a whole number up to {MOST_CLASSES:,}; got "
            f"{classes!r:.60}"
        )
    return list(map(str, classes))


def _names(dataset: Any) -> list[str]:
    if isinstance(dataset, Subset):
        return _names(dataset.dataset)
    classes = getattr(dataset, "classes", None)
    return list(map(str, classes)) if isinstance(classes, Iterable) else []
