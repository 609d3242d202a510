"""The entry point of a submitted job. It checks the cluster's packages before importing them."""

import json
import platform
import socket
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from pkgutil import resolve_name

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet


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
    """Call the function that the spec names: an errand, or that which carries out an order."""
    spec = json.loads(Path(spec_file).read_bytes())
    if lacking := mismatches(spec["python"], spec["requirements"]):
        print(
            f"error: the head ({socket.gethostname()}) needs {'; '.join(lacking)}. Install that on "
            "every node, or pass each package with --pip",
            file=sys.stderr,
        )
        sys.exit(2)

    from orchestrator.cli import plain_errors
    from orchestrator.startup import import_pytorch

    with plain_errors():
        import_pytorch()
        from orchestrator.lacking import naming_lacks

        with naming_lacks("the job"):
            resolve_name(spec["function"])(**spec["arguments"])


if __name__ == "__main__":
    main(sys.argv[1])
