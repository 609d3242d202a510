"""Remove the secrets that a folder of format 7 or older may hold."""

import html
import json
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import tomli_w

from members.redaction import redacted, redacted_settings
from orchestrator import locations
from orchestrator.locations import Location
from orchestrator.store.phases import INNER


def redacted_record(record: dict[str, Any]) -> dict[str, Any]:
    return record | {key: redacted_settings(record[key]) for key in ("experiment", "evaluated")}


def scrub(folder: Location) -> None:
    """Rewrite the files that hold a secret. `run.json` is last, since it tells what to look for."""
    names = {path.name for path in folder.iterdir()}
    for inner in (folder / INNER).iterdir() if INNER in names else ():
        if (inner / "run.json").is_file():
            scrub(inner)
    for name in sorted(names, key=lambda name: name == "run.json"):
        if name.endswith(".toml") or name in ("run.json", "run.log", "status.json", "report.html"):
            with suppress(ValueError, KeyError):  # A damaged file is reported when it is needed.
                text = locations.read(folder / name).decode(errors="surrogateescape")
                if (clean := _cleaned(folder, name, text)) != text:
                    locations.write(folder / name, clean.encode(errors="surrogateescape"))


def _cleaned(folder: Location, name: str, text: str) -> str:
    if name == "run.log":
        return redacted(text)
    if name == "report.html":
        record = json.loads(locations.read(folder / "run.json"))
        for value in _cells([record["experiment"], record["evaluated"]]):
            if (clean := redacted_settings(value)) != value:
                text = text.replace(_as_html(value), _as_html(clean))
        return text
    if name.endswith(".toml"):
        clean = redacted_settings(stored := tomllib.loads(text))
        return text if clean == stored else tomli_w.dumps(clean)
    stored = json.loads(text)
    if name == "run.json":
        clean = redacted_record(stored)
    else:
        clean = stored | {"error": redacted(stored["error"])}
    return text if clean == stored else json.dumps(clean, indent=2)


def _as_html(value: object) -> str:
    """Escape a value as the report's templates do."""
    return html.escape(str(value)).replace("&#x27;", "&#39;").replace("&quot;", "&#34;")


def _cells(value: Any) -> Iterator[Any]:
    """Yield every table and value in the settings, with each table before its contents."""
    yield value
    if isinstance(value, dict | list):
        for one in value.values() if isinstance(value, dict) else value:
            yield from _cells(one)
