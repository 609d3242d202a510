"""Copy a job's run folder from a cluster, as a zip archive of the files that the client lacks."""

import hashlib
import json
import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from members.errors import InputError, MultiswagError
from orchestrator import locations
from orchestrator.locations import Location
from orchestrator.store.choices import GAPS_FILE
from orchestrator.store.folder import COPY_OF
from orchestrator.store.locks import holding
from orchestrator.store.studies import RECORD

# Ray's dashboard ends a download after five minutes, so an archive is sent in parts.
PART_BYTES = 2**25
RECORDS = ("run.json", RECORD)


def identifier(folder: Location) -> str | None:
    """Return the id of the run, search or study in the folder, if it holds one."""
    for record in (folder / name for name in RECORDS):
        if record.exists():
            return str(json.loads(locations.read(record)).get("id", ""))
    return None


def copied_run(out: Location) -> str | None:
    """Return the id of the run that `out` is a copy of, if it is one."""
    return (out / COPY_OF).read_text(encoding="ascii") if (out / COPY_OF).exists() else None


def check_destination(out: Path, run: str | None = None) -> None:
    """Raise unless `out` is empty or is an earlier copy of the same `run`."""
    copied = copied_run(out)
    if locations.is_in_use(out) and (copied is None or run not in (None, copied)):
        raise InputError(
            f"{out} is in use, and is not a copy of this job's run: give another --out"
        )


def inventory(out: Path) -> dict[str, str]:
    """Return the digests of the tensor files in `out`, which need not be sent again."""
    return {
        name: _digest(out / name)
        for name in locations.files_in(out)
        if name.endswith(".safetensors")
    }


def pack(folder: Location, parts: Path, weights: bool, held: Mapping[str, str]) -> int:
    """Zip a run, even a live one, into files 0, 1, ... in `parts`, and return their number.

    `held` is the client's `inventory`.
    """
    with (parts / "whole").open("w+b") as whole:
        with zipfile.ZipFile(whole, "w") as archive:
            for name in locations.files_in(folder):
                # A search's winners need their gaps even if they are trained anew.
                is_optional = name.endswith(".safetensors") and not name.endswith(GAPS_FILE)
                if "/checkpoints/" in f"/{name}" or (is_optional and not weights):
                    continue
                with suppress(FileNotFoundError):
                    if name not in held or held[name] != _digest(folder / name):
                        _add(archive, name, folder / name)
        count = math.ceil(whole.tell() / PART_BYTES)
        for index in reversed(range(count)):  # From the end, so that no byte is stored twice.
            whole.seek(index * PART_BYTES)
            (parts / str(index)).write_bytes(whole.read())
            whole.truncate(index * PART_BYTES)
    return count


def unpack(parts: Iterable[bytes], out: Path) -> None:
    """Extract an archive into `out`, but only once all of it has arrived with valid checksums."""
    with holding(out), tempfile.TemporaryDirectory(prefix=".", dir=out) as scratch:
        file, unpacked = Path(scratch, "archive.zip"), Path(scratch, "files")
        with file.open("wb") as download:
            download.writelines(parts)
        try:
            with zipfile.ZipFile(file) as archive:
                archive.extractall(unpacked)
        except zipfile.BadZipFile as error:
            raise MultiswagError(f"the results were damaged on their way ({error})") from error
        run = identifier(unpacked) or ""
        check_destination(out, run)
        locations.write(out / COPY_OF, run.encode())
        for name in sorted(locations.files_in(unpacked), key=lambda name: name.endswith(RECORDS)):
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (unpacked / name).replace(out / name)


def _add(archive: zipfile.ZipFile, name: str, path: Location) -> None:
    if not name.endswith(".safetensors"):  # A live driver may replace it at any moment.
        archive.writestr(name, locations.read(path))
        return
    with path.open("rb") as source, archive.open(name, "w", force_zip64=True) as entry:
        shutil.copyfileobj(source, entry, PART_BYTES)


def _digest(path: Location) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(PART_BYTES):
            digest.update(block)
    return digest.hexdigest()
