"""The entry point of a submitted job. It checks the cluster's packages before importing them."""

import json
import platform
import socket
import sys
import time
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from pkgutil import resolve_name

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

# A driver outlives its head by a minute, and its lease outlives it.
PREDECESSOR_SECONDS = 180


def mismatches(python: str, requirements: "list[str]") -> "list[str]":
    found = []
    if not SpecifierSet(python).contains(platform.python_version(), prereleases=True):
        found.append(f"Python {python} (it has {platform.python_version()})")
    for needed in map(Requirement, requirements):
        try:
            if not needed.specifier.contains(version(needed.name), prereleases=True):
                found.append(f"{needed} (it has {version(needed.name)})")
        except PackageNotFoundError:
            found.append(f"{needed} (it has none)")
    return found


def main(spec_file: str) -> None:
    spec = json.loads(Path(spec_file).read_bytes())
    if lacking := mismatches(spec["python"], spec["requirements"]):
        print(f"error: every node of the cluster needs {'; '.join(lacking)}", file=sys.stderr)
        sys.exit(2)

    from orchestrator.cli import plain_errors

    if "errand" in spec:
        with plain_errors():
            resolve_name(spec["errand"])(**spec["arguments"])
        return

    from members import usercode
    from members.errors import InputError
    from orchestrator import Experiment, run, tune
    from orchestrator.locations import from_home
    from orchestrator.report.terminal import print_run, print_search
    from orchestrator.settings.experiment import DATA_FILES, OTHER_SOURCES
    from orchestrator.store.archiving import identifier
    from orchestrator.store.locks import lock_of
    from orchestrator.studies.cells import Grid, has_search
    from orchestrator.studies.running import run_study

    with plain_errors():
        experiment = Experiment(**spec["experiment"]).anchored(Path.home())
        cells = Grid(experiment, False).cells if spec["kind"] == "study" else ()
        for flat in (one.flat() for one in [cell.experiment for cell in cells] or [experiment]):
            for key in ("data.source", *DATA_FILES, *OTHER_SOURCES):
                _check_visible(key, flat[key])
        usercode.shipped.update(spec["code"])
        folder = from_home(spec["storage"])
        deadline = time.monotonic() + PREDECESSOR_SECONDS * spec["again"]
        while time.monotonic() < deadline and lock_of(folder).is_held():
            time.sleep(1)
        if spec["copy_of"] not in (None, identifier(folder)):
            raise InputError(
                f"--out holds a copy of a run that this cluster does not have in {folder}: give "
                "another --out, or the --storage that holds that run"
            )
        if spec["kind"] == "study":
            run_study(experiment, folder, None, has_search(experiment)).show()
        else:
            work, show = (run, print_run) if spec["kind"] == "run" else (tune, print_search)
            work(experiment, folder)
            show(folder)


def _check_visible(key: str, path: "str | None") -> None:
    from members.errors import InputError
    from orchestrator.locations import is_uri
    from orchestrator.settings.experiment import DATA_SETS, is_function

    local = path and path not in DATA_SETS and not is_uri(path) and not is_function(path)
    if path and local and not Path(path).exists():
        raise InputError(
            f"{key}: the cluster cannot see {path}. Data is not sent with a job: put it on "
            f"the head node ({socket.gethostname()}) or a disk that it mounts, and give "
            "its path there; or give data.source a URI"
        )


if __name__ == "__main__":
    main(sys.argv[1])
