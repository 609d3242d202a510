"""Figures of calibration, selective prediction and predictive intervals."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from orchestrator.methods import METHODS
from orchestrator.report.figures import plots
from orchestrator.report.tables import title_of
from orchestrator.store.runs import Analysis

LOG_TICKS = {0.001: "0.001", 0.5: "0.5", 0.999: "0.999"}
# A frequency of exactly 0 or 1 is drawn at this distance from it.
EDGE = 2e-5
DOTS = "#444444"


def reliability(analysis: Analysis, bins: str) -> Figure | None:
    """Draw a reliability diagram for each method. A point's area grows with its bin's cases."""
    methods, shown = analysis["methods"], _shown(analysis)
    if bins not in next(iter(methods.values()))["conditions"][0]:
        return None

    def placed(values: Any) -> Any:
        inside = np.clip(values, EDGE, 1 - EDGE)
        return np.log(inside / (1 - inside)) if bins == "log_bins" else values

    figure, axes = plots.panels(len(methods), columns=5, height=2.1 if len(methods) > 3 else 2.7)
    for panel, (method, details) in zip(axes, methods.items(), strict=True):
        panel.plot(placed([0, 1]), placed([0, 1]), color=plots.GREY, lw=1)
        for colour, (at, title) in zip(plots.COLOURS, shown.items(), strict=False):
            found = details["conditions"][at][bins]
            points = placed(found["predicted"]), placed(found["observed"])
            sizes = 5 + 70 * np.sqrt(np.array(found["cases"]) / sum(found["cases"]))
            panel.scatter(*points, sizes, colour, alpha=0.75, linewidths=0, label=title)
        ticks = LOG_TICKS if bins == "log_bins" else {0: "0", 0.5: "0.5", 1: "1"}
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_ticks(placed(list(ticks)), ticks.values(), fontsize="small")
        panel.set_title(METHODS[method].label, fontsize="small")
    whose = "each class" if bins == "log_bins" else "the top class"
    figure.supxlabel(f"Predicted probability of {whose}", fontsize="medium")
    figure.supylabel("Observed frequency", fontsize="medium")
    return plots.with_legend(figure)


def coverage(analysis: Analysis) -> Figure:
    figure = _by_share(analysis, lambda found, shares: found["coverage"] - shares)
    for panel in figure.axes:
        panel.axhline(0, color=plots.GREY, lw=1)
        panel.set(xlabel="Level of the central interval", ylabel="Coverage minus level")
    return figure


def risk(analysis: Analysis, error: str) -> Figure:
    figure = _by_share(analysis, lambda found, _: found["risk"])
    for panel in figure.axes:
        panel.set(xlabel="Share of rows kept, most certain first", ylabel=error)
    return figure


def band(analysis: Analysis, target: str | None) -> Figure | None:
    examples = analysis["examples"]
    if not (bands := {target: examples["band"]} if "band" in examples else examples.get("bands")):
        return None
    figure, axes = plots.panels(len(bands), 1, height=3.4 if len(bands) == 1 else 2.4, width=9)
    for panel, (name, found) in zip(axes, bands.items(), strict=True):
        _draw_band(panel, found, name)
    return plots.with_legend(figure)


def _draw_band(panel: Any, found: dict[str, Any], target: str | None) -> None:
    along = found["x"] if found["input"] else np.arange(1, len(found["x"]) + 1)
    blue, orange = plots.COLOURS[:2]
    panel.fill_between(
        along, found["lower"], found["upper"], color=blue, alpha=0.2, lw=0, label="95% interval"
    )
    panel.plot(along, found["mean"], color=blue, label="Prediction")
    if "spread" in found:
        label, reach = "Mean target, ± 2 deviations of the errors", 2 * np.array(found["spread"])
        panel.errorbar(along, found["truth"], reach, fmt="o", ms=3, lw=0.8, c=DOTS, label=label)
    else:
        truth = np.array(found["truth"])
        inside = (truth >= found["lower"]) & (truth <= found["upper"])
        for rows, colour, label in ((inside, DOTS, "Target"), (~inside, orange, "Outside it")):
            panel.scatter(np.array(along)[rows], truth[rows], 10, colour, linewidths=0, label=label)
    shown = "Groups of test rows" if "spread" in found else "Test rows"
    order = f"{shown}, in order of their prediction"
    panel.set_xlabel(plots.named(found["input"], "Input") if found["input"] else order)
    panel.set_ylabel(plots.named(target, "Target"))


def _by_share(analysis: Analysis, values: Callable[..., Any]) -> Figure:
    shown = _shown(analysis)
    figure, axes = plots.panels(len(shown), height=3, width=7 if len(shown) == 1 else 10)
    for panel, (at, title) in zip(axes, shown.items(), strict=True):
        for method, details in analysis["methods"].items():
            shares = np.array(details["shares"])
            found = values(details["conditions"][at], shares)
            panel.plot(shares, found, markevery=(9, 10), **plots.style(method))
        panel.set_title(title)
    return plots.with_legend(figure)


def _shown(analysis: Analysis) -> dict[int, str]:
    """Return titles by index for the clean rows, the worst shift and the second test set."""
    conditions = next(iter(analysis["methods"].values()))["conditions"]
    shifted = [at for at, one in enumerate(conditions) if one["severity"]]
    worst = max(shifted, key=lambda at: conditions[at]["risk"][-1], default=None)
    return {
        at: title_of(one["shift"], one["severity"])
        for at, one in enumerate(conditions)
        if at == worst or at not in shifted
    }
