"""Find the file or folder that a setting names, and download it if it is remote."""

from pathlib import Path

from members.errors import InputError, error_context
from members.redaction import redacted_settings
from members.usercode import held
from orchestrator.data.file_kinds import is_table
from orchestrator.data.frames import FRAME_FILE, plain_table
from orchestrator.locations import check_whole, download, file_name, is_uri, locate
from orchestrator.settings.checking import offer
from orchestrator.settings.experiment import DATA_SETS, OTHER_SOURCES


def local_path(key: str, address: str, scratch: Path) -> Path:
    """Return the file or folder that the setting `key` names, downloaded if it is a URI.

    A DataFrame is written to `scratch`, and then read as any other table is.
    """
    if held.is_frame(address):
        (scratch / key).mkdir()
        with error_context(key):
            plain_table(held.object_named(address)).to_parquet(path := scratch / key / FRAME_FILE)
        return path
    check_whole(key, address)
    place = locate(address)
    if not place.exists():
        message = f"{key}: {address} does not exist"
        if key in ("data.source", *OTHER_SOURCES) and not (is_uri(address) or is_table(address)):
            others = "a table, or file.py:function" if key == "data.source" else "or a table"
            message += f", and '{place.name}' is not a known data set{offer(place.name, DATA_SETS)}"
            message += f", a folder of images by class, {others}"
        elif redacted_settings(address) != address:
            message += ", or its password or signature is wrong or has expired"
        raise InputError(message)
    if isinstance(place, Path):
        return place
    copy = scratch / key / (file_name(address) or "bucket")
    copy.parent.mkdir()
    download(place, copy)
    return copy
