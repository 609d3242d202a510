"""The verdict's sentences on how well calibrated bounds hold: on test rows, and on later dates."""

from orchestrator.report.summary import Entry
from orchestrator.store.runs import Analysis


def once_calibrated(analysis: Analysis, entry: Entry) -> list[str]:
    """A regression's other figures are for the mixture's own quantiles, before calibration."""
    held = entry.scores.get("conformal_coverage", 0)
    if "level" not in analysis or "rmse" not in entry.scores or not held > 0:
        return []
    return [
        f"Once calibrated, as an export gives them, its {100 * analysis['level']:g}% intervals "
        f"hold {held:.1%} of the test targets."
    ]


def on_later_dates(analysis: Analysis, found: dict[str, Entry], method: str) -> list[str]:
    """Return a sentence for each column whose latest rows were tested."""
    is_regression, sentences = "rmse" in found[method].scores, []
    regions = "intervals" if is_regression else "sets"
    for one in analysis["methods"][method].get("later_dates", ()):
        ahead = f", for up to {one['horizon']:.0%} of the time that training spans"
        has_trend = bool(one.get("growth"))
        if not (one["drifts"] or has_trend):
            outcome = f"later dates keep their {regions}{ahead}"
        elif one["slack"] is not None:
            outcome = f"an export marks later dates, and widens their {regions}{ahead}"
        else:
            given = "leaves their bounds empty" if is_regression else "rules out no class for them"
            outcome = f"an export marks later dates, and {given}"
        sentences.append(
            f"On the latest {one['rows']:,} rows by '{one['column']}', when trained only on "
            f"earlier ones, its {100 * analysis['level']:g}% {regions} held "
            f"{'only ' if one['drifts'] else ''}{one['coverage']:.0%}"
            f"{'. The training rows show a trend over time' if has_trend else ''}, so {outcome}."
        )
    return sentences
