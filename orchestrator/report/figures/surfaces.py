"""A member's loss on a plane of weights."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from members.evaluation.planes import SIGMAS
from orchestrator.report.figures import plots
from orchestrator.store.runs import Analysis

MARKS = {"Snapshots": ("o", 16), "Pretrained": ("s", 50), "Last": ("^", 60), "SWA": ("*", 150)}
AXES = {
    "swa": ("Distance toward the pretrained weights", "Distance across"),
    "principal": ("First principal component", "Second principal component"),
}


def surface(analysis: Analysis, name: str) -> Figure | None:
    plane = analysis["surfaces"].get(name)
    if not plane or np.isnan(np.array([plane["train"], plane["test"]], float)).all((1, 2)).any():
        return None
    figure, axes = plots.panels(2, height=3.4, width=10)
    for panel, split, title in zip(axes, ("train", "test"), ("Training", "Test"), strict=True):
        losses = np.ma.masked_invalid(np.array(plane[split], float))
        # Contours are denser at low losses, where the marked weights lie.
        span = max(np.ptp(losses.compressed()), 1e-6)
        levels = losses.min() + span * np.linspace(0, 1, 13) ** 2.5
        colours = colormaps["YlGnBu"](np.linspace(0.02, 0.85, len(levels) - 1))
        filled = panel.contourf(plane["xs"], plane["ys"], losses, levels, colors=colours)
        figure.colorbar(filled, format="{x:.4g}", ticks=levels[::2])
        _mark(panel, plane["marks"])
        panel.grid(False)
        panel.set(title=f"{title} NLL", xlabel=AXES[name][0], ylabel=AXES[name][1])
    return plots.with_legend(figure)


def _mark(panel: Any, marks: dict[str, Any]) -> None:
    look = {"color": plots.COLOURS[4], "edgecolors": "white", "linewidths": 0.6, "zorder": 3}
    for label, (marker, size) in MARKS.items():
        if label in marks:
            points = np.reshape(marks[label], (-1, 2)).T
            panel.scatter(*points, size, marker=marker, label=label, **look)
    if np.any(marks.get("covariance", 0)):
        variances, directions = np.linalg.eigh(marks["covariance"])
        angles = np.linspace(0, 2 * np.pi, 100)
        circle = SIGMAS * np.stack([np.cos(angles), np.sin(angles)])
        ellipse = (directions * np.sqrt(variances.clip(0))) @ circle
        panel.plot(*ellipse, color="black", lw=1.2, label=f"SWAG's {SIGMAS}σ region")
