"""Copy a job's run or output from a cluster, as a zip of the files that the client lacks."""

import hashlib
import json
import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from members.deploy.bundle import MANIFEST
from members.errors import InputError, MultiswagError
from orchestrator import locations
from orchestrator.locations import Location
from orchestrator.scratch import clean_up_after_kill, move_files, scratch_for
from orchestrator.store.choices import GAPS_FILE
from orchestrator.store.exports import EXPORT_FILE
from orchestrator.store.folder import COPY_OF
from orchestrator.store.locks import holding
from orchestrator.store.studies import RECORD

# Ray's dashboard ends a download after five minutes, so an archive is sent in parts.
PART_BYTES = 2**25
RECORDS = ("run.json", RECORD)
# Marks the folder of an export or a prediction, once its output is whole.
FINISHED = ".finished"


def identifier(folder: Location) -> str | None:
    """Return the id of the run, search or study in the folder, if it holds one."""
    for record in (folder / name for name in RECORDS):
        if record.exists():
            return str(json.loads(locations.read(record)).get("id", ""))
    return None


def copied_run(out: Location) -> str | None:
    """Return the id of the run that `out` is a copy of, if it is one."""
    return (out / COPY_OF).read_text(encoding="ascii") if (out / COPY_OF).exists() else None


def check_destination(out: Path, run: str | None = None, may_be_own: bool = False) -> None:
    """Raise unless `out` is empty, or an earlier copy of `run`, or with `may_be_own` that run."""
    copied = identifier(out) if may_be_own else copied_run(out)
    if may_be_own and copied == "":  # It gets its first id from the job.
        return
    if locations.is_in_use(out) and (copied is None or run not in (None, copied)):
        raise InputError(
            f"{out} is in use, and is not a copy of this job's run: give another --out"
        )


def check_output(out: str) -> None:
    """Raise unless a predictor can be written to `out`."""
    if locations.is_uri(out):
        raise InputError(f"a predictor is written to a local folder; got {out}")
    clean_up_after_kill(Path(out))
    if locations.is_in_use(Path(out)):
        raise InputError(f"{out} is in use: remove it, or give another --out")


def inventory(out: Path) -> dict[str, str]:
    """Return the digests of the tensor files in `out`, which need not be sent again."""
    return {
        name: _digest(out / name)
        for name in locations.files_in(out)
        if name.endswith(".safetensors")
    }


def pack(folder: Location, parts: Path, weights: bool, held: Mapping[str, str]) -> int:
    """Zip an output or a run, even a live one, into files 0, 1, ... in `parts`. Count those.

    `held` is the client's `inventory`.
    """
    is_run = not (folder / FINISHED).exists()
    with (parts / "whole").open("w+b") as whole:
        with zipfile.ZipFile(whole, "w") as archive:
            for name in locations.files_in(folder):
                # A search's winners need their gaps even if they are trained anew.
                is_tensors = name.endswith(".safetensors") and not name.endswith(GAPS_FILE)
                is_optional = is_tensors or name.endswith(EXPORT_FILE)
                if is_run and ("/checkpoints/" in f"/{name}" or (is_optional and not weights)):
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


def unpack(parts: Iterable[bytes], out: Path, may_be_own: bool = False) -> None:
    """Extract a run into `out`, but only once all of it has arrived with valid checksums."""
    with holding(out), tempfile.TemporaryDirectory(prefix=".", dir=out) as scratch:
        _extract(parts, unpacked := Path(scratch, "files"))
        run = identifier(unpacked) or ""
        check_destination(out, run, may_be_own)
        locations.write(out / COPY_OF, run.encode())
        for name in sorted(locations.files_in(unpacked), key=lambda name: name.endswith(RECORDS)):
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (unpacked / name).replace(out / name)


def unpack_output(parts: Iterable[bytes], out: Path) -> None:
    """Write a predictor's folder or a table as `out`, whole or not at all."""
    with scratch_for(out) as unpacked:
        _extract(parts, unpacked.with_name("files"))
        (output,) = unpacked.with_name("files").iterdir()
        if output.is_dir():
            if locations.is_in_use(out):
                raise InputError(f"{out} is in use: remove it, or give another --out")
            move_files(output.rename(unpacked), out, MANIFEST)
        elif output.suffix.lower() != out.suffix.lower() or out.is_dir():
            raise InputError(f"--out must be a file that ends in {output.suffix}; got {out}")
        else:
            output.replace(out)


def _extract(parts: Iterable[bytes], folder: Path) -> None:
    with tempfile.TemporaryFile(dir=folder.parent) as download:
        download.writelines(parts)
        try:
            with zipfile.ZipFile(download) as archive:
                archive.extractall(folder)
        except zipfile.BadZipFile as error:
            raise MultiswagError(f"the results were damaged on their way ({error})") from error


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
