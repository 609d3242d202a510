"""Tell images and the kinds of table apart, by their names."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from members.sent import here
from members.usercode import held
from orchestrator.locations import WEB, Location, file_name, is_uri, locate

# Photo formats that Pillow needs a plug-in for are listed too: an error beats leaving them out.
IMAGES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".avif", ".heic", ".heif"),
}
PARQUET = (".parquet", ".pq")
TEXT = (".csv", ".tsv", ".tab", ".txt", ".csv.gz", ".tsv.gz")
EXCEL = (".xlsx", ".xlsm")
ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".zip")
UNSUPPORTED = (".xls", ".xlsb", ".ods", ".numbers", ".json", ".jsonl", ".feather", ".arff")


def is_image(path: str | Path) -> bool:
    """Whether a file's name is that of an image. The file is not opened."""
    name = os.path.basename(path)  # noqa: PTH119  # A `Path` for each of many files is slow.
    return name[name.rfind(".") :].lower() in IMAGES and not name.startswith(".")


def is_table(address: str | Path) -> bool:
    if held.is_table(address):
        return True
    if not is_uri(address) and (path := Path(here(str(address)))).is_dir():
        return _holds_table(path, (one.name for one in visible_files(path)))
    if (name := file_name(address).lower()).endswith((*TEXT, *PARQUET, *EXCEL, *UNSUPPORTED)):
        return True
    if not is_uri(address) or name.endswith(ARCHIVES) or str(address).startswith(WEB):
        return False
    if isinstance(folder := locate(address), Path):
        return is_table(folder)
    return _holds_table(folder, (one for *_, files in folder.fs.walk(folder.path) for one in files))


def _holds_table(folder: Location, names: Iterable[str]) -> bool:
    """Whether a folder of those files is a table, and not images with a table of metadata."""
    has_parquet, has_text, has_archive = folder.suffix.lower() in PARQUET, False, False
    for name in map(str.lower, names):
        if is_image(name):
            return False
        has_parquet |= name.endswith(PARQUET)
        has_text |= name.endswith(TEXT) and not name.endswith(".txt")
        has_archive |= name.endswith(ARCHIVES)
    return has_parquet or (has_text and not has_archive)


def visible_files(folder: Path) -> Iterator[Path]:
    """Walk a folder, but skip Spark's and Hive's metadata, whose names start with . or _."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if "=" in name or not name.startswith((".", "_"))]
        yield from (Path(parent, name) for name in files if not name.startswith((".", "_")))
