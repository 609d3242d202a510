"""Choose among settings by their validation NLL."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from multiswag import Experiment, run

# A pilot must have test rows, but nothing reads their scores.
PILOT = {"ensemble.members": 1, "data.test_examples": 10, "evaluate.shifts": []}


def choose(
    experiment: Experiment, method: str, key: str, values: Sequence[Any], out: Path
) -> Experiment:
    """The experiment with the value that suits one member of `method`, set to reuse its pilot."""
    pilot = experiment.override(PILOT | {"ensemble.methods": [method]})
    folders = {value: out / f"{method}-{key}-{value}" for value in values}
    scores = {
        value: validation_nll(run(pilot.override({key: value}), folder))
        for value, folder in folders.items()
    }
    print(f"{method}, validation NLL by {key}:", *(f"{v} {s:.4f};" for v, s in scores.items()))
    best = min(scores, key=scores.__getitem__)
    return reusing(experiment.override({key: best}), folders[best])


def reusing(experiment: Experiment, folder: Path) -> Experiment:
    return experiment.override({"reuse": [*experiment.reuse, str(folder)]})


def validation_nll(results: pd.DataFrame) -> float:
    return float(results.query("metric == 'validation_nll'")["value"].iloc[-1])
