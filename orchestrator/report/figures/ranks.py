"""Figures with a row for each method: its gap in NLL, and its confident mistakes."""

from typing import Any

from matplotlib.figure import Figure

from orchestrator.analysis.finding import NEGLIGIBLE
from orchestrator.conditions import ALL_SHIFTS, CLEAN, SECOND_TEST
from orchestrator.methods import METHODS
from orchestrator.report.figures import plots
from orchestrator.report.results import SINGLE, RunResults
from orchestrator.report.tables import short_title, title_of

INK = "#1c2024"


def opening(run: RunResults) -> Figure | None:
    """Draw what opens the report: the gaps that decided the verdict, and the mistakes."""
    if not (shown := run.shown):
        return None
    conditions = list(shown[SINGLE].mistakes)
    has_gaps = bool(run.analysis["choice"]) and len(shown) > 2
    count = has_gaps + len(conditions)
    width = min(2.2 + 3 * count, 10.4)
    figure, axes = plots.panels(count, count, height=0.9 + 0.3 * len(shown), width=width)
    if has_gaps:
        _gaps(axes[0], run)
    mistake = "Outside the 95% interval" if run.is_regression else "Confidently wrong"
    most = max(share for one in shown.values() for share in one.mistakes.values())
    colours = [plots.GREY if key == SINGLE else plots.style(key)["color"] for key in shown]
    for panel, condition in zip(axes[has_gaps:], conditions, strict=True):
        shares = [100 * one.mistakes[condition] for one in shown.values()]
        bars = panel.barh(range(len(shown)), shares, 0.6, color=colours)
        panel.bar_label(bars, fmt="{:.1f}%", padding=3, fontsize="small")
        panel.set_xlim(0, 130 * max(most, 0.05))
        panel.set_title(short_title(condition), fontsize="medium")
        panel.set_xlabel(f"{mistake}, %")
        if run.is_regression:
            panel.axvline(5, color=INK, lw=0.8, linestyle=":")
    plots.label_rows(axes, [one.label for one in shown.values()])
    for panel in axes:
        panel.grid(False)
    return figure


def differences(run: RunResults) -> Figure | None:
    """Each method's NLL above the best one's, in the order of the clean ranking."""
    rankings = {one: run.ranking(one) for one in (CLEAN, ALL_SHIFTS, SECOND_TEST)}
    rankings = {condition: places for condition, places in rankings.items() if len(places) > 1}
    if not rankings:
        return None
    order = [place.method for place in next(iter(rankings.values()))]
    width = min(3.2 + 3 * len(rankings), 10.4)
    figure, axes = plots.panels(len(rankings), height=0.6 + 0.24 * len(order), width=width)
    for panel, (condition, places) in zip(axes, rankings.items(), strict=True):
        panel.axvline(0, color=plots.GREY, lw=1)
        for place in (place for place in places if place.method in order):
            at, look = order.index(place.method), plots.style(place.method) | {"markersize": 5}
            if place.interval:
                panel.plot(place.interval, [at, at], color=look["color"])
            panel.plot(place.gap, at, **look)
        panel.set(title=title_of(*condition), xlabel="NLL above the best method's")
    plots.label_rows(axes, [METHODS[method].label for method in order])
    return figure


def _gaps(panel: Any, run: RunResults) -> None:
    """Draw each NLL minus the chosen method's. The band holds the gaps that are a tie."""
    shown, choice = run.shown, run.analysis["choice"]
    chosen = choice["method"]
    panel.axvspan(-NEGLIGIBLE, NEGLIGIBLE, color="#eef6f3")
    panel.axvline(0, color=plots.GREY, lw=0.8)
    for at, (key, one) in enumerate(shown.items()):
        tested = one.scores.get("nll", float("nan")) - shown[chosen].scores["nll"]
        points = [("Test", 0.15, "white", tested, run.gap_interval(CLEAN, key, chosen))]
        if held := choice["validation"].get(key):
            ends = None if held["low"] is None else (held["low"], held["high"])
            points.insert(0, ("Validation", -0.15, INK, held["gap"], ends))
        for label, shift, fill, gap, interval in points:
            if interval:
                panel.plot(interval, [at + shift] * 2, color=INK, lw=0.8)
            name = label if key == chosen else None
            panel.plot(gap, at + shift, "o", color=INK, mfc=fill, markersize=4, label=name)
    place = {"loc": "lower center", "bbox_to_anchor": (0.5, 0.97), "ncols": 2}
    panel.legend(frameon=False, handletextpad=0, columnspacing=0.6, borderaxespad=0, **place)
    panel.locator_params(axis="x", nbins=3)
    panel.set_xlabel(f"NLL above {METHODS[chosen].label}")
