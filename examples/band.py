"""1-D regression from a table: draw the bands of MultiSWAG and of variational inference."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from multiswag import Experiment, Predictor, export, run


def curve(x: np.ndarray) -> np.ndarray:
    return np.sin(1.5 * x) + 0.3 * x


def observations(rows: int = 600) -> pd.DataFrame:
    """Nothing is seen between −1 and 1, and the noise grows to the right."""
    generator = np.random.default_rng(0)
    x = generator.choice([-1, 1], rows) * generator.uniform(1, 4, rows)
    return pd.DataFrame({"x": x, "y": generator.normal(curve(x), 0.05 + 0.04 * (x + 4))})


def draw(predictors: dict[str, Predictor], seen: pd.DataFrame) -> Figure:
    x = np.linspace(-6, 6, 400)
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    axes = figure.subplots(2, len(predictors), sharex=True, sharey="row", height_ratios=(2, 1))
    for (above, below), (title, predictor) in zip(axes.T, predictors.items(), strict=True):
        found = predictor.predict({"x": x})
        above.fill_between(x, found.lower, found.upper, color="#cfe3f0", label="95% interval")
        above.scatter(seen["x"], seen["y"], s=4, color="#555555", label="Observations")
        above.plot(x, curve(x), "--", color="black", linewidth=1, label="True curve")
        above.plot(x, found.mean, color="#0072B2", label="Mean")
        above.set(title=title)
        below.plot(x, found.aleatoric.sqrt(), color="#E69F00", label="Noise (aleatoric)")
        below.plot(x, found.epistemic.sqrt(), color="#009E73", label="Disagreement (epistemic)")
        below.set(xlabel="x")
    axes[0, 0].set(ylabel="y")
    axes[1, 0].set(ylabel="Standard deviation", ylim=(0, None))
    for panel in axes[:, 0]:
        panel.legend(frameon=False)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    out, seen = arguments.out, observations()
    out.mkdir(parents=True, exist_ok=True)
    seen.to_csv(out / "curve.csv", index=False)
    experiment = Experiment(
        data={"source": out / "curve.csv", "target": "y"},
        ensemble={"methods": ["multiswag", "variational"]},
    )
    run(experiment.override(arguments.set), out / "run")
    models = {
        "MultiSWAG": export(out / "run", out / "model", method="multiswag"),
        "Mean-field VI": export(out / "run", out / "variational", method="variational"),
    }
    predictors = {title: Predictor.load(model) for title, model in models.items()}
    draw(predictors, seen).savefig(out / "band.png", dpi=130)
    print(f"Wrote {out / 'band.png'}")
