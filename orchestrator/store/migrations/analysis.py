"""Bring an `analysis.json` of an earlier format up to date, as it is read."""

import re
from typing import Any

import pandas as pd

from orchestrator.settings import Experiment
from orchestrator.store.redaction import shows_rows, without_rows

# Where the health findings of multiswag 0.7 and earlier quote cells of the data.
_QUOTED_CELLS = re.compile(
    r"(?<= targets) \(.*\)(?= decides? )|(?<=\d) \(-?\d[-+.\de]*\)"
    r"|, far from the range \S+ to \S+ of its usual training values"
    r"|, from \S+ to \S+ around a median of [^\s,]+"
)


def upgrade_analysis(analysis: dict[str, Any], experiment: Experiment) -> dict[str, Any]:
    """Fill in every key that it lacks, and take out the rows that `experiment` does not show.

    What was not computed becomes empty. Before format 7 that includes `single` and `mistakes`, so
    there is no verdict.
    """
    empty: dict[str, Any] = dict.fromkeys(("targets", "level", "choice", "single", "yardstick"))
    empty |= {key: {} for key in ("chosen", "mistakes", "methods", "training", "surfaces")}
    empty |= {key: [] for key in ("target_names", "differences", "by_draws", "sweep")}
    analysis = empty | {"one_member": None, "health": [], "unlearned": []} | analysis
    for details in analysis["methods"].values():
        details.setdefault("breakdown", {})
        details["later_dates"] = [{"growth": 0} | one for one in details.get("later_dates", ())]
    for finding in analysis["health"]:
        finding.setdefault("spoils", [])
    if "shows_rows" not in (examples := analysis["examples"]):  # Rows were stored unasked.
        for example in (*examples["most"], *examples["least"]):
            example.setdefault("place", f"position {example['row']}")
        examples["shows_rows"] = True
        analysis["examples"] = examples if shows_rows(experiment) else without_rows(examples)
        for finding in analysis["health"]:
            if finding["check"] in ("outlier", "extreme_values"):
                finding["finding"] = _QUOTED_CELLS.sub("", finding["finding"])
    return analysis


def analysis_of_results(results: pd.DataFrame) -> dict[str, Any]:
    """Stand in for the analysis of a run of format 3 or earlier, which stored only its results."""
    curves = results[results["metric"] == "nll"].rename(columns={"value": "nll"})
    return {
        "members": list(range(results["members"].max())),
        "examples": {"method": results["method"].iloc[0], "most": [], "least": []},
        "by_size": curves.to_dict("records"),
    }
