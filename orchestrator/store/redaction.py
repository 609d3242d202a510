"""Keep the test rows out of the report and the analysis.

People pass a report on. So unless `shows_rows`, an example says only where its row is and how
certain the method is of it, and a band holds only means over groups of rows.
"""

from typing import Any

import numpy as np

from orchestrator.settings.experiment import DATA_SETS, Experiment

# A band without single rows has at most this many groups, each of at least this many rows.
MOST_GROUPS, GROUP_ROWS = 30, 10


def shows_rows(experiment: Experiment) -> bool:
    """Whether the report may hold test rows. By default, only those of the public known sets."""
    asked = experiment.evaluate.examples
    return experiment.data.source in DATA_SETS if asked is None else asked


def without_rows(found: dict[str, Any]) -> dict[str, Any]:
    """Take every row's inputs, target and prediction out of what `examples` returned.

    A confident prediction is left out too, since it is nearly always the row's target.
    """
    kept = {"method": found["method"], "shows_rows": False}
    kept |= {kind: list(map(_certainty, found[kind])) for kind in ("most", "least")}
    if "band" in found and (band := _grouped(found["band"])):
        kept["band"] = band
    bands = {name: _grouped(one) for name, one in found.get("bands", {}).items()}
    return kept | ({"bands": {name: one for name, one in bands.items() if one}} if bands else {})


def _certainty(example: dict[str, Any]) -> dict[str, Any]:
    kept = {key: example[key] for key in ("row", "place", "target") if key in example}
    if "probability" in example:
        return kept | {"probability": example["probability"]}
    lower, upper = np.array(example["interval"], float)
    return kept | {"width": upper - lower}


def _grouped(band: dict[str, Any]) -> dict[str, Any] | None:
    """Average a band over neighbouring rows. `spread` is the standard deviation of their errors."""
    if (count := min(len(band["x"]) // GROUP_ROWS, MOST_GROUPS)) < 2:
        return None
    lines = {key: np.array(band[key], float) for key in ("x", "truth", "mean", "lower", "upper")}
    groups = np.array_split(np.arange(len(band["x"])), count)
    errors = lines["truth"] - lines["mean"]
    means = {key: [line[rows].mean() for rows in groups] for key, line in lines.items()}
    return means | {"input": band["input"], "spread": [errors[rows].std(ddof=1) for rows in groups]}
