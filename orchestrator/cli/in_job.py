"""On the head, carry out an order: call the ordinary command, with its paths as they are here."""

import os
import shlex
import shutil
import socket
import time
from pathlib import Path
from typing import Any

from members import sent, usercode
from members.errors import InputError, MultiswagError
from orchestrator import locations, outages
from orchestrator.cli.jobs import COMMANDS
from orchestrator.locations import Location, from_home, is_uri
from orchestrator.settings import Experiment
from orchestrator.store import archiving, head
from orchestrator.store.folder import COPY_OF
from orchestrator.store.locks import holding, lock_of

# A driver outlives its head by a minute, and its lease outlives it.
PREDECESSOR_SECONDS = 180
# A run may go on without these: their content is in its folder, or they only save time.
_MAY_BE_GONE = ("model.name", "model.checkpoints", "model.posteriors", "model.start_from", "reuse")


def carry_out(
    record: dict[str, Any],
    arguments: dict[str, Any],
    storage: str,
    seed: str | None,
    copy_of: str | None,
    code: dict[str, usercode.Sources],
    not_sent: dict[str, str],
    address: str,
    again: bool,
) -> None:
    """See `Order`. `not_sent` has the paths that the sender lacks, each with its setting."""
    if again:
        os.environ[outages.AWAIT_VARIABLE] = "1"
    job, folder = head.JobRecord(**record), from_home(storage)
    absent = {str(from_home(p)): key for p, key in not_sent.items() if not from_home(p).exists()}
    for path, key in absent.items():
        if key not in _MAY_BE_GONE and job.kind != "export":  # That says if it needs the data.
            raise InputError(f"{key}: the cluster cannot see {path}. {_nowhere()}")
    job.save()
    usercode.shipped.update(code)
    deadline = time.monotonic() + PREDECESSOR_SECONDS * again
    while time.monotonic() < deadline and lock_of(folder).is_held():
        time.sleep(1)
    if copy_of not in (None, archiving.identifier(folder)):
        raise InputError(
            f"{job.out} holds a copy of a run that this cluster does not have in {folder}: give "
            "another --out, or the --storage that holds that run"
        )
    try:
        if has_output := job.kind in head.OUTPUT_KINDS and not is_uri(storage):
            if job.kind == "export":  # Predictions resume.
                shutil.rmtree(str(folder), ignore_errors=True)
            folder.mkdir(parents=True, exist_ok=True)
            locations.remove(folder / archiving.FINISHED)
        elif seed:
            _start_from(Path(sent.here(seed)), folder)
        COMMANDS[job.kind](**{name: _decoded(value) for name, value in arguments.items()})
        if has_output:
            (folder / archiving.FINISHED).touch()
    except MultiswagError as error:
        message = str(error)
        for given, place in sent.places().items():
            message = message.replace(place, given)
        if any(path in message for path in absent):
            message += f". {_nowhere()}"
        elif (
            str(folder) in message
            and any(one in message for one in ("another --out", "another run"))
            and not (job.kind == "predict" and is_uri(storage))  # The head has no copy of that.
        ):
            clear = shlex.join(["multiswag", "submit", "delete", job.name, "--address", address])
            message += f". To start afresh, delete any copy of yours, and the cluster's: {clear}"
        error.args = (message,)
        raise


def _nowhere() -> str:
    return f"That path is neither on your machine nor on the head ({socket.gethostname()})"


def _decoded(value: Any) -> Any:
    match value:
        case {"settings": settings}:
            return Experiment(**settings).anchored(Path.home())
        case {"path": path}:
            place = path if is_uri(path) else sent.here(str(from_home(path).resolve()))
            return place if is_uri(place) else from_home(place)
    return value


def _start_from(run: Path, folder: Location) -> None:
    """Copy a run that was sent. The sent files themselves must stay as they are."""
    if archiving.identifier(folder) not in (None, archiving.identifier(run)):
        raise InputError(f"{folder} holds another run")
    with holding(folder):
        ignored = shutil.ignore_patterns(".lock", COPY_OF)
        shutil.copytree(run, str(folder), ignore=ignored, dirs_exist_ok=True)
