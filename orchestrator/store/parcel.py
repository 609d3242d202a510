"""A folder as one zip file, on its way from a cluster to its sender."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from members.errors import InputError, MultiswagError
from orchestrator import places
from orchestrator.places import Place
from orchestrator.store.locks import holding

# In a copy, this file names the folder on the cluster.
ORIGIN = ".origin"


def pack(folder: Place, file: Path, weights: bool) -> None:
    """All but checkpoints and hidden files. The folder may be at work meanwhile."""
    with zipfile.ZipFile(file, "w") as archive:
        paths: Iterable[Place] = folder.rglob("*")
        for path in list(paths):
            parts = path.parts[len(folder.parts) :]
            unwanted = "checkpoints" in parts or any(part.startswith(".") for part in parts)
            if not unwanted and (weights or path.suffix != ".safetensors") and path.is_file():
                with (
                    suppress(FileNotFoundError),
                    path.open("rb") as source,
                    archive.open("/".join(parts), "w", force_zip64=True) as entry,
                ):
                    shutil.copyfileobj(source, entry, 2**24)


def origin_of(folder: Place) -> str | None:
    marker = folder / ORIGIN
    return marker.read_text(encoding="utf-8") if marker.exists() else None


def check_room(out: Path, origin: str) -> None:
    """A copy overwrites nothing but an earlier copy of the same folder."""
    if out.is_file() or (any(out.glob("[!.]*")) and origin_of(out) != origin):
        raise InputError(f"{out} is in use, and is not a copy of {origin}: give another --out")


def unpack(chunks: Iterable[bytes], out: Path, origin: str) -> None:
    """Nothing in `out` changes until the whole parcel has come and its checksums hold."""
    with holding(out), tempfile.TemporaryDirectory(prefix=".", dir=out) as scratch:
        check_room(out, origin)
        file, unpacked = Path(scratch, "parcel.zip"), Path(scratch, "files")
        with file.open("wb") as download:
            download.writelines(chunks)
        try:
            with zipfile.ZipFile(file) as archive:
                archive.extractall(unpacked)
        except zipfile.BadZipFile as error:
            raise MultiswagError(f"the results were damaged on their way ({error})") from error
        places.write(out / ORIGIN, origin.encode())
        files = (path for path in unpacked.rglob("*") if path.is_file())
        for path in sorted(files, key=lambda path: path.name == "run.json"):
            target = out / path.relative_to(unpacked)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
