"""Find images that occur more than once, as links to one file or as copies."""

import filecmp
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from members.errors import InputError
from orchestrator.data.duplicates import Fingerprints
from orchestrator.data.images.listing import images_under
from orchestrator.data.images.source import Pool
from orchestrator.data.splits import RowNumbers

# For each split, its pool and the rows that it takes. Training comes first, and testing last.
Chosen = dict[str, tuple[Pool, RowNumbers]]


def share_a_file(one: Path, other: Path) -> bool:
    """Whether two folders hold a file with the same content, name and parent folder's name."""
    by_name: dict[tuple[str, ...], list[str]] = {}
    for path in images_under(one):
        by_name.setdefault(Path(path).parts[-2:], []).append(path)
    try:
        return any(
            filecmp.cmp(path, other_path, shallow=False)
            for path in images_under(other)
            for other_path in by_name.get(Path(path).parts[-2:], ())
        )
    except OSError as error:
        raise _unreadable(error) from error


def without_shared_files(chosen: Chosen, notes: list[str]) -> Chosen:
    """Keep a file that is linked into several splits in the first of them only."""
    kept: Chosen = {}
    earlier: dict[object, str] = {}
    for split, (pool, rows) in chosen.items():
        paths = [pool.paths[row] for row in rows]
        files = list(map(_file_id, paths))
        shared = np.array([file in earlier for file in files], bool)
        if shared.any():
            first = int(shared.argmax())
            example = f"{paths[first]} is the same file as {earlier[files[first]]}"
            if shared.all():
                raise InputError(
                    f"every {split} image lies in another split too ({example}); remove the links"
                )
            notes.append(
                f"Leaving out {shared.sum():,} {split} image(s) that links put in another split "
                f"too: {example}"
            )
        kept[split] = pool, rows[~shared]
        earlier |= zip(files, paths, strict=True)
    return kept


def duplicate_notes(chosen: Chosen, hashes: Mapping[str, Fingerprints]) -> Iterator[str]:
    """Yield notes on images whose pixels recur in another split, or under another class."""
    paths = [pool.paths[row] for pool, rows in chosen.values() for row in rows]
    labels = np.concatenate([pool.labels[rows] for pool, rows in chosen.values()])
    splits = np.repeat(np.arange(len(chosen)), [len(rows) for _, rows in chosen.values()])
    together = np.concatenate([hashes[split] for split in chosen])
    _, firsts, groups = np.unique(together, return_index=True, return_inverse=True)
    original = firsts[groups]

    def example(rows: RowNumbers) -> str:
        return f"{paths[rows[0]]} and {paths[original[rows[0]]]}"

    if len(leaked := np.flatnonzero(splits != splits[original])):
        yield (
            f"{len(leaked):,} validation or test image(s) are identical copies of an image in "
            f"another split, so scores may look better than they are: see {example(leaked)}"
        )
    if len(conflicts := np.flatnonzero(labels != labels[original])):
        yield (
            f"{len(conflicts):,} image(s) are identical copies of an image of another class: see "
            f"{example(conflicts)}"
        )


def _file_id(path: str) -> object:
    try:
        status = Path(path).stat()
    except OSError as error:
        raise _unreadable(error) from error
    # Some network file systems number no files.
    return status.st_dev, status.st_ino or Path(path).resolve(), status.st_size


def _unreadable(error: OSError) -> InputError:
    return InputError(f"the image {error.filename} cannot be read ({error.strerror})")
