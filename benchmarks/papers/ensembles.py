"""Deep ensembles, MultiSWA and MultiSWAG against their size, clean and blurred."""

from pathlib import Path

import pandas as pd

from benchmarks.papers.choosing import choose, reusing
from multiswag import Experiment, run, tune
from orchestrator.store.runs import RunFolder

WEIGHT_DECAYS = [0.001, 0.003, 0.01]
RATES = [0.003, 0.01, 0.03, 0.1]
SCALES = [0.125, 0.25, 0.5, 1.0, 2.0]
BLURRED = {"tune.shifts": ["gaussian_blur"], "tune.severities": [5], "tune.early_stop": False}
# The column of trials.csv that each variant minimises.
TUNED_FOR = {"clean": "nll", "both": "objective"}


def measure(experiment: Experiment, out: Path) -> pd.DataFrame:
    """The deep ensemble chooses the shared recipe, and MultiSWAG only what follows the fork."""
    experiment = choose(experiment, "deep_ensemble", "train.weight_decay", WEIGHT_DECAYS, out)
    experiment = experiment.override(BLURRED)
    rates = tune(experiment.override({"tune.lr": RATES, "tune.scale": [0.5]}), out / "rates")
    experiment = reusing(experiment, out / "rates")
    for name, score in TUNED_FOR.items():
        lr = _best(rates, score)["lr"]
        # One member wants a wider Gaussian than a mixture does, so all of them choose the scale.
        space = {"tune.lr": [lr], "tune.scale": SCALES, "tune.members": experiment.ensemble.members}
        scale = _best(tune(experiment.override(space), out / f"scales-{lr}"), score)["scale"]
        tuned = reusing(experiment, out / f"scales-{lr}")
        run(tuned.override({"swag.lr": lr, "swag.scale": scale}), out / name)
        experiment = reusing(experiment, out / name)
    return pd.concat({name: _scores(RunFolder(out / name)) for name in TUNED_FOR})


def _scores(folder: RunFolder) -> pd.DataFrame:
    """NLL by size, and with all members how far it is below each deep ensemble's."""
    analysis, keys = folder.read_analysis(), ["shift", "severity"]
    sizes = pd.DataFrame(analysis["by_size"]).set_index([*keys, "method", "members"])["nll"]
    gains = pd.DataFrame(analysis["differences"]).query("metric == 'nll'")
    gains["gain"] = gains.apply("{0.value:.4f} ({0.low:.4f} to {0.high:.4f})".format, axis=1)
    gains = gains.pivot(index=[*keys, "other"], columns="method", values="gain")
    baselines = gains.rename_axis([*keys, "method"]).filter(like="deep_ensemble")
    return sizes.unstack().join(baselines.add_prefix("below_")).fillna("")


def _best(trials: pd.DataFrame, score: str) -> pd.Series:
    return trials.loc[trials[score].idxmin()]
