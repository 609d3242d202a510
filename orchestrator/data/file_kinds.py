"""Tell images and the kinds of table apart, by their names."""

import os
from collections.abc import Iterator
from pathlib import Path

from members.sent import here
from members.usercode.held import is_frame
from orchestrator.locations import file_name, is_uri

# Photo formats that Pillow needs a plug-in for are listed too: an error beats leaving them out.
IMAGES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".avif", ".heic", ".heif"),
}
PARQUET = (".parquet", ".pq")
TEXT = (".csv", ".tsv", ".tab", ".txt", ".csv.gz", ".tsv.gz")
EXCEL = (".xlsx", ".xlsm")
UNSUPPORTED = (".xls", ".xlsb", ".ods", ".numbers", ".json", ".jsonl", ".feather", ".arff")


def is_image(path: Path) -> bool:
    """Whether a file's name is that of an image. The file is not opened."""
    return path.suffix.lower() in IMAGES and not path.name.startswith(".")


def is_table(address: str | Path) -> bool:
    if is_frame(address):
        return True
    if not is_uri(address) and (path := Path(here(str(address)))).is_dir():
        return _is_parquet_folder(path)
    return file_name(address).lower().endswith((*TEXT, *PARQUET, *EXCEL, *UNSUPPORTED))


def _is_parquet_folder(folder: Path) -> bool:
    """Whether a folder is a Parquet table, and not images with a Parquet file of metadata."""
    found = False
    for path in visible_files(folder):
        if is_image(path):
            return False
        found = found or path.suffix.lower() in PARQUET
    return found or folder.suffix.lower() in PARQUET


def visible_files(folder: Path) -> Iterator[Path]:
    """Walk a folder, but skip Spark's and Hive's metadata, whose names start with . or _."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if "=" in name or not name.startswith((".", "_"))]
        yield from (Path(parent, name) for name in files if not name.startswith((".", "_")))
