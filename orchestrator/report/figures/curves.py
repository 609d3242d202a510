"""NLL against members, draws, cost, branchout and epochs."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from orchestrator.conditions import CLEAN
from orchestrator.methods import OWN, PHASES, PRETRAIN
from orchestrator.report.figures import plots
from orchestrator.report.tables import COSTS, HEADINGS, by_condition
from orchestrator.store.runs import Analysis

MOST_REPORTED = 6


def nll_by_size(analysis: Analysis, shift: str) -> Figure | None:
    """A panel for clean rows and for each severity, each on its own scale."""
    shifts = {one["shift"] for one in analysis["by_size"]}
    if shift not in shifts or (shift == CLEAN.shift and len(shifts) > 1):
        return None
    curves = pd.DataFrame(analysis["by_size"])
    shown = [one for one in by_condition(curves) if one[0] in (CLEAN.shift, shift)]
    figure, axes = plots.panels(len(shown))
    for panel, (_, title, rows) in zip(axes, shown, strict=True):
        _lines(panel, rows, "members")
        panel.set(title=title, xlabel="Members")
        panel.locator_params(axis="x", integer=True, min_n_ticks=1, nbins=6)
    figure.supylabel("Test NLL", fontsize="medium")
    return plots.with_legend(figure)


def nll_by_cost(analysis: Analysis, results: pd.DataFrame) -> Figure:
    curves = pd.DataFrame(analysis["by_size"])
    costs = results[results["metric"].isin(COSTS)]
    units = [unit for unit in COSTS if unit in set(costs["metric"])]
    costs = costs.pivot(index=["method", "members"], columns="metric", values="value")
    rows = curves[curves["shift"] == CLEAN.shift].join(costs, on=["method", "members"])
    figure, axes = plots.panels(len(units), height=3, width=5 + 2 * len(units))
    for panel, unit in zip(axes, units, strict=True):
        _lines(panel, rows, unit)
        panel.set(xlabel=COSTS[unit], ylabel="Clean test NLL")
    plots.logarithmic(axes[-1])
    return plots.with_legend(figure)


def nll_by_draws(analysis: Analysis) -> Figure | None:
    if not analysis["by_draws"]:
        return None
    figure, (panel,) = plots.panels(1, height=3, width=7)
    _lines(panel, pd.DataFrame(analysis["by_draws"]), "samples")
    panel.set(xlabel="Draws per member", ylabel="Clean test NLL")
    plots.logarithmic(panel)
    return plots.with_legend(figure)


def sweep(analysis: Analysis) -> Figure | None:
    if not analysis["sweep"]:
        return None
    table = pd.DataFrame(analysis["sweep"]).dropna(axis=1, how="all")
    beta = "wasserstein_unimodal"
    lines = {
        "Test NLL": {"nll": ""},
        "Validation NLL": {"validation_nll": ""},
        **{HEADINGS[name]: {name: ""} for name in ("ece", "ece_log", "rmse", "coverage")},
        "Wasserstein, unimodal": {beta: "Before", f"{beta}_calibrated": "After recalibration"},
        "Forward passes per input": {"forward_passes": ""},
    }
    lines = {title: some for title, some in lines.items() if next(iter(some)) in table}
    figure, axes = plots.panels(len(lines), height=2.2)
    names = [plots.named(name, f"point {at + 1}") for at, name in enumerate(table["branchout"])]
    slant = {"rotation": 40, "ha": "right"} if len("".join(names)) > 22 else {}
    for panel, (title, some) in zip(axes, lines.items(), strict=True):
        for index, column in enumerate(name for name in some if name in table):
            panel.plot(table[column], label=some[column], **plots.look(index))
        if len(some) > 1:
            panel.legend(frameon=False, fontsize="small")
        panel.set_xticks(range(len(names)), names, **slant)
        panel.set_title(title, fontsize="medium")
    return figure


def training(analysis: Analysis) -> Figure | None:
    """Plot each phase's history, averaged over members. Later phases start after pretraining."""
    histories = {
        phase: pd.DataFrame([epoch for member in members for epoch in member], dtype=float)
        for phase, members in analysis["training"].items()
    }
    means = {
        phase: rows.groupby("epoch").mean().dropna(axis=1, how="all")
        for phase, rows in histories.items()
        if "loss" in rows or (phase == OWN and "epoch" in rows)
    }
    titles = {"lr": "Learning rate at each epoch's end", "loss": "Training loss"}
    titles |= {f"validation_{name}": f"Validation {HEADINGS[name]}" for name in ("nll", "rmse")}
    titles["validation_accuracy"] = "Validation accuracy"
    titles = {key: text for key, text in titles.items() if any(key in m for m in means.values())}
    if OWN in means:  # The user chose these names.
        reported = list(map(str, means[OWN]))[:MOST_REPORTED]
        titles = {key: plots.named(key, f"Score {at + 1}") for at, key in enumerate(reported)}
    if not titles:
        return None
    fork = means[PRETRAIN].index.max() if PRETRAIN in means else 0
    figure, axes = plots.panels(len(titles), columns=2, width=9)
    for panel, (key, title) in zip(axes, titles.items(), strict=True):
        for phase, rows in means.items():
            if key not in rows:  # It was reused from a run with other validation rows, or none.
                continue
            look = plots.look(list(PHASES).index(phase)) | {"marker": "." if len(rows) < 3 else ""}
            epochs = rows.index + (0 if phase == PRETRAIN else fork)
            panel.plot(epochs, rows[key], label=PHASES[phase].label, **look)
        values = np.concatenate([line.get_ydata() for line in panel.lines])
        if np.nanmin(values) > 0 and np.nanmax(values) > 20 * np.nanmin(values):
            panel.set_yscale("log")
        panel.set(title=title, xlabel="Epoch")
    return plots.with_legend(figure)


def _lines(panel: Any, rows: pd.DataFrame, along: str) -> None:
    for method, curve in rows.groupby("method", sort=False):
        panel.plot(curve[along], curve["nll"], **plots.style(str(method)))
