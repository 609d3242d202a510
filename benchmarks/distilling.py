"""Distil runs of one experiment, and compare each student with its ensemble.

python -m benchmarks.distilling EXPERIMENT --out runs/students [--set KEY=VALUE]...

With `evaluate.ood`, it adds their AUROC for unknown inputs, by total and epistemic uncertainty.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd

from members.evaluation.metrics import auroc
from multiswag import Experiment, Predictor, export, run
from orchestrator.deploy.distilling import distill
from orchestrator.pipeline import prepare


def measure(experiment, out):
    run(experiment, out)
    with tempfile.TemporaryDirectory() as folder:
        kept = distill(out, student := Path(folder, "student"))
        row = {name: getattr(kept, name).nll for name in ("single", "ensemble", "student")}
        row |= {"share": kept.share, "time": kept.student.seconds / kept.single.seconds}
        if experiment.evaluate.ood:
            data, ensemble = prepare(experiment)[1], export(out, Path(folder, "ensemble"))
            for name, model in (("ensemble", ensemble), ("student", student)):
                known, unknown = (
                    Predictor.load(model).predict_batches([x for x, _ in data.batches(split, 64)])
                    for split in ("test", "ood")
                )
                for kind in ("total", "epistemic"):
                    row[f"{name} {kind}"] = auroc(getattr(known, kind), getattr(unknown, kind))
    return {"seed": experiment.seed} | row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("experiment")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--out", type=Path, default=Path("runs/students"))
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    for seed in range(given.seeds):
        sets = [*given.set, f"seed={seed}", "resources.engine=local"]
        found = measure(Experiment.load(given.experiment, sets), given.out / str(seed))
        print(pd.DataFrame([found]).round(4).to_string(index=False), flush=True)
