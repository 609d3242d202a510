"""Recognise split folders by name, and refuse layouts whose folders cannot be classes."""

import re
from collections.abc import Iterator
from pathlib import Path

from members.errors import InputError
from orchestrator.data.images.listing import images_under, subfolders
from orchestrator.data.images.overlaps import share_a_file
from orchestrator.data.splits import SPLIT_NAMES, SPLIT_OF_WORD

_TRAIN_AND_VALIDATION = {"trainval", "trainvalid", "trainvalidation"}
# Folder names in detection and segmentation sets, with split words and separators removed.
_IMAGES = re.compile("(jpeg|png)?(image|img)s?(dir)?|leftimgbit")
_ANNOTATIONS = re.compile(
    "(label|mask|annotation|ann|trimap|groundtruth|gt)s?(dir)?"
    "|segmentation(s|class|object)?|gt(fine|coarse)|imagesets"
)
# These words select no split, but a folder so named beside `train` is not a class either.
_OTHER_PARTS = (
    *("traintest", "valtest", "testval", "dev", "eval", "evaluation", "holdout"),
    *("pred", "predict", "prediction", "inference", "unlabeled", "unlabelled"),
)
_PART_OF = SPLIT_OF_WORD | {word: word for word in (*_TRAIN_AND_VALIDATION, *_OTHER_PARTS)}
_FILLER = re.compile("(dataset|set|data|split|images|imgs)$")


def find_splits(root: Path) -> tuple[dict[str, Path], list[str]]:
    """Return each split's folder, and notes. Without splits, `root` is the training split."""
    folders, splits = subfolders(root), named_splits(root)
    # A class may be called "train"; the split of that name holds the classes' folders.
    if "train" not in splits or len(subfolders(splits["train"])) < 2:
        notes = list(check_classes(root))
        _check_not_repeated(root, folders)
        return {"train": root}, notes
    reasons = {}
    for split in ("test", "validation"):
        if split in splits and (other := _overlapping_split(split, splits)):
            reasons[splits.pop(split)] = f"it shares images with {other.name}"
    notes = []
    for folder in folders:
        if folder not in splits.values():
            notes.append(f"Ignoring {folder}: {reasons.get(folder) or _why_unused(folder, splits)}")
        elif missing := _splits_in(folder) - set(splits):
            used = next(split for split in splits if splits[split] == folder)
            notes.append(
                f"{folder.name} is named for several splits and serves as the {used} split; "
                f"{' and '.join(sorted(missing))} images are held out of the train split"
            )
    return splits, [*notes, *check_classes(splits["train"])]


def named_splits(root: Path) -> dict[str, Path]:
    """Match folders to splits by a word in their names, as in `training_set`, one split each.

    A folder named for that split alone wins, then the shortest name, then the last by name.
    """

    def rank(folder: Path) -> tuple[bool, bool, int, int]:
        run_together = not SPLIT_OF_WORD.keys() & _words(folder)
        return _is_annotations(folder), run_together, len(_splits_in(folder)), len(folder.name)

    free, splits = sorted(subfolders(root), key=rank, reverse=True), {}
    for split, words in SPLIT_NAMES.items():
        names = {*words, *_TRAIN_AND_VALIDATION} if split == "train" else set(words)
        if folder := next((one for one in reversed(free) if names.intersection(_words(one))), None):
            splits[split] = folder
            free.remove(folder)
    return splits


def check_classes(parent: Path) -> Iterator[str]:
    """Refuse subfolders that are plainly splits or annotations, and note those that may be."""
    folders = subfolders(parent)
    _check_not_annotated(parent, folders)
    parts = _split_like(folders)
    names = ", ".join(folder.name for folder in parts[:4])
    if 2 * len(parts) > len(folders):
        raise InputError(
            f"the folders in {parent} ({names}) are splits without classes; each split needs a "
            "subfolder of images for each of two or more classes, as in train/cat/1.jpg"
        )
    inner = {folder: subfolders(folder) for folder in folders}
    flat = {folder.name for folder in folders if not inner[folder]}
    for folder, within in inner.items():
        if len(within) > 1 and flat.issuperset(one.name for one in within):
            cause = (
                f"{folder} holds folders named as the classes beside it, such as {within[0].name}"
            )
            if _splits_in(folder):
                raise InputError(f"{cause}; move the classes beside it into a folder named train")
            yield f"{cause}, but is taken for one class"
        elif folder in parts or folder.name.lower() in ("test", "val", "validation"):
            yield f"{folder} is named like a split, but is taken for a class"
        masks = (one for one in within if _is_annotations(one))
        if any(next(images_under(one), None) for one in masks):
            _check_not_annotated(folder, within)
    if divided := [folder for folder, within in inner.items() if _split_like(within)]:
        yield (
            f"The splits inside class folders such as {divided[0]} are not kept apart; to keep "
            "them, put the classes inside the splits, as in train/cat/1.jpg"
        )


def _check_not_annotated(parent: Path, folders: list[Path]) -> None:
    annotations = list(filter(_is_annotations, folders))
    images = [folder for folder in folders if _IMAGES.fullmatch("".join(_other_words(folder)))]
    if sum(bool(_splits_in(folder)) for folder in folders) > 1:
        images += [folder for folder in folders if _splits_in(folder) and not _other_words(folder)]
    if images and annotations and 2 * len(images + annotations) > len(folders):
        raise InputError(
            f"{parent} holds images ({images[0].name}) and their annotations "
            f"({annotations[0].name}), not classes; detection labels and segmentation masks are "
            "not supported in folders: give a folder with one subfolder of images for each class, "
            "or load your own datasets"
        )


def _check_not_repeated(root: Path, folders: list[Path]) -> None:
    inner = {tuple(sub.name for sub in subfolders(folder)) for folder in folders}
    if len(inner) != 1 or len(names := inner.pop()) < 2:
        return
    advice = (
        "if those are the classes, name the outer folders train, test and val, and if not, move "
        "the images up into the class folders"
    )
    if len(folders) == 1:
        advice = f"if those are the classes or the splits, give {folders[0]} itself"
    elif _split_like(subfolders(folders[0])):
        advice = "put the classes inside the splits, as in train/cat/1.jpg"
    raise InputError(
        f"each folder in {root} holds the same subfolders ({names[0]}, {names[1]}); {advice}"
    )


def _split_like(folders: list[Path]) -> list[Path]:
    """Return folders whose names differ only in a split word: `train`, `test`, not `test_tube`."""
    by_subject: dict[tuple[str, ...], dict[Path, frozenset[str]]] = {}
    for folder in folders:
        words = [_FILLER.sub("", word) for word in _words(folder)]
        if parts := frozenset(_PART_OF[word] for word in words if word in _PART_OF):
            subject = tuple(word for word in words if word and word not in _PART_OF)
            by_subject.setdefault(subject, {})[folder] = parts
    return [one for group in by_subject.values() if len(set(group.values())) > 1 for one in group]


def _overlapping_split(split: str, splits: dict[str, Path]) -> Path | None:
    """Find an earlier split that shares a word and files with this one, as `train_val` may."""
    for other in list(splits.values())[: list(splits).index(split)]:
        if _splits_in(other) & _splits_in(splits[split]) and share_a_file(other, splits[split]):
            return other
    return None


def _why_unused(folder: Path, splits: dict[str, Path]) -> str:
    for split, used in splits.items():
        if split in _splits_in(folder):
            return f"{used.name} is the {split} split, and a split has one folder"
    return "splits are named train, test and val"


def _words(folder: Path) -> list[str]:
    return re.findall("[a-z]+", folder.name.lower())


def _splits_in(folder: Path) -> frozenset[str]:
    words = _words(folder)
    both = ["train", "validation"] if _TRAIN_AND_VALIDATION.intersection(words) else []
    return frozenset([*both, *(SPLIT_OF_WORD[word] for word in words if word in SPLIT_OF_WORD)])


def _other_words(folder: Path) -> list[str]:
    """Return the words of a folder's name that name no split."""
    return [w for w in _words(folder) if w not in SPLIT_OF_WORD and w not in _TRAIN_AND_VALIDATION]


def _is_annotations(folder: Path) -> bool:
    return bool(_ANNOTATIONS.fullmatch("".join(_other_words(folder))))
