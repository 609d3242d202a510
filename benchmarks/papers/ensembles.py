"""Deep ensembles, MultiSWA and MultiSWAG against their size, clean and blurred."""

from pathlib import Path

from benchmarks.papers.choosing import choose
from orchestrator import Experiment, run, tune

WEIGHT_DECAYS = [0.001, 0.003, 0.01]
RATES = [0.01, 0.03, 0.1]
SCALES = [0.25, 0.5, 1.0, 2.0]


def measure(experiment: Experiment, out: Path) -> None:
    """The deep ensemble chooses the shared recipe, and MultiSWAG only what follows the fork."""
    experiment = choose(experiment, "deep_ensemble", "train.weight_decay", WEIGHT_DECAYS, out)
    rates = {"tune.lr": RATES, "tune.scale": [0.5], "tune.early_stop": False}
    lr = tune(experiment.override(rates), out / "rates")["lr"].iloc[0]
    experiment = experiment.override({"reuse": [*experiment.reuse, str(out / "rates")]})
    # One member wants a wider Gaussian than a mixture does, so all of them choose the scale.
    scales = {"tune.lr": [lr], "tune.scale": SCALES, "tune.members": experiment.ensemble.members}
    scale = tune(experiment.override(scales), out / "scales")["scale"].iloc[0]
    tuned = {"swag.lr": lr, "swag.scale": scale, "reuse": [*experiment.reuse, str(out / "scales")]}
    run(experiment.override(tuned), out / "tuned")
