"""Turn training histories, results and settings into what every tracker accepts."""

import math
import re
import zlib
from collections.abc import Iterator
from numbers import Real
from typing import Any

import pandas as pd

from members.redaction import redacted_settings
from orchestrator.conditions import CLEAN
from orchestrator.settings import Experiment
from orchestrator.store.phases import Epoch
from orchestrator.tracking.interface import Point

# MLflow's names have at most 250 characters, and a phase and a member are added to these.
LONGEST_NAME = 150
# Above this, a float does not hold every whole number.
LARGEST_EXACT = 2**53


def curve_points(phase: str, history: list[Epoch]) -> Iterator[Point]:
    """Yield the finite numbers. A line's step is its epoch, or else one more than the last."""
    step = -1
    for line in history:
        numbers = {key: _number(value) for key, value in line.items()}
        epoch = numbers.pop("epoch", math.nan)
        step = int(epoch) if epoch.is_integer() and step < epoch < LARGEST_EXACT else step + 1
        for key, value in numbers.items():
            if math.isfinite(value):
                yield Point(f"{phase}/{safe_name(str(key))}", step, value)


def _number(value: object) -> float:
    return float(value) if isinstance(value, Real) else math.nan


def final_scores(results: pd.DataFrame) -> dict[str, float]:
    """Return each method's scores with all its members, from the rows of `results.csv`."""
    whole = results[results["members"] == results.groupby("method")["members"].transform("max")]
    scores = {}
    for row in whole.dropna(subset="value").to_dict("records"):
        condition = f"{row['shift']}_{row['severity']}" if row["severity"] else row["shift"]
        condition = "clean" if condition == CLEAN.shift else condition
        if math.isfinite(row["value"]):
            name = safe_name(f"{row['method']}/{condition}/{row['metric']}")
            scores[f"scores/{name}"] = float(row["value"])
    return scores


def parameters(experiment: Experiment) -> dict[str, Any]:
    """Return the settings that have a value and concern a run, as numbers, booleans and text."""
    found = {}
    for key, value in redacted_settings(experiment.flat()).items():
        if value not in (None, [], {}) and not key.startswith(("tracking.", "tune.")):
            is_number = isinstance(value, int | float) and abs(value) < LARGEST_EXACT
            found[key] = value if is_number else str(value)
    return found


def safe_name(name: str) -> str:
    """Replace what MLflow refuses in a name. A checksum keeps changed names apart."""
    parts = (re.sub(r"[^\w.\- ]", "_", part).strip(". ") or "_" for part in name.split("/"))
    safe = "/".join(parts)[:LONGEST_NAME].rstrip("/")
    return name if safe == name else f"{safe}-{zlib.crc32(name.encode(errors='replace')):08x}"
