"""Sort the files of `model.posteriors` into members, by their headers."""

from collections import defaultdict
from typing import Any

from members import files
from members.errors import InputError, error_context
from orchestrator.locations import check_whole, locate
from orchestrator.methods import ANNEAL, SWAG


def files_of_members(paths: list[str]) -> list[dict[str, str]]:
    """Return each member's files by phase.

    SWAG's posteriors and plain sets of weights may both be given, and are then paired in order.
    """
    check_whole("model.posteriors", paths)
    by_phase = defaultdict(list)
    with error_context("model.posteriors"):
        for path in paths:
            header = header_of(path)
            if header["facts"].get("distribution") == "snapshots":
                raise InputError(f"{path} holds the samples of a chain or of FGE, not a Gaussian")
            averaged = header["names"]["variance"] or header["facts"]["snapshots"] > 1
            by_phase[SWAG if averaged else ANNEAL].append(path)
        if len({len(some) for some in by_phase.values()}) > 1:
            raise InputError(
                f"there are {len(by_phase[SWAG])} of SWAG and {len(by_phase[ANNEAL])} with one set "
                f"of weights, such as {by_phase[ANNEAL][0]}; give equally many, or one kind"
            )
    members = zip(*by_phase.values(), strict=True)
    return [dict(zip(by_phase, member, strict=True)) for member in members]


def header_of(path: str) -> dict[str, Any]:
    if not (place := locate(path)).is_file():
        raise InputError(f"{place} is not a file")
    return files.read_header(place, "posterior")
