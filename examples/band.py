"""1-D regression from a table: train, export, and draw the predictor's uncertainty band."""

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


def draw(predictor: Predictor, seen: pd.DataFrame) -> Figure:
    x = np.linspace(-6, 6, 400)
    prediction = predictor.predict({"x": x})
    figure = Figure(figsize=(7, 5.5), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    above.fill_between(x, prediction.lower, prediction.upper, color="#cfe3f0", label="95% interval")
    above.scatter(seen["x"], seen["y"], s=4, color="#555555", label="Observations")
    above.plot(x, curve(x), "--", color="black", linewidth=1, label="True curve")
    above.plot(x, prediction.mean, color="#0072B2", label="Mean")
    above.set(ylabel="y")
    below.plot(x, prediction.aleatoric.sqrt(), color="#E69F00", label="Noise (aleatoric)")
    below.plot(x, prediction.epistemic.sqrt(), color="#009E73", label="Disagreement (epistemic)")
    below.set(xlabel="x", ylabel="Standard deviation", ylim=(0, None))
    for panel in (above, below):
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
    experiment = Experiment(data={"source": out / "curve.csv", "target": "y"})
    run(experiment.override(arguments.set), out / "run")
    predictor = Predictor.load(export(out / "run", out / "model"))
    draw(predictor, seen).savefig(out / "band.png", dpi=130)
    print(f"Wrote {out / 'band.png'}")
