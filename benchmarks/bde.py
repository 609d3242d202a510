"""Score a default run on the splits of scikit-learn-contrib/bde, as its authors do.

python -m benchmarks.bde FOLDER     # it has NAME.train.csv.gz and NAME.test.csv.gz

That is the NLL of one Gaussian with the prediction's mean and spread, on standardised targets.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.stats import norm

from multiswag import Experiment, Predictor, export, run


def score(train: Path, seed: int) -> dict[str, object]:
    test = train.with_name(train.name.replace(".train.", ".test."))
    data = {"source": train, "test_source": test}
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        run(Experiment(seed=seed, data=data, resources={"engine": "local"}), Path(folder, "run"))
        seconds = time.process_time() - start
        model = export(Path(folder, "run"), Path(folder, "model"))
        found = Predictor.load(model).predict(rows := pd.read_csv(test))
    spread = pd.read_csv(train).iloc[:, -1].std()
    nll = -norm.logpdf(rows.iloc[:, -1], found.mean, found.std).mean() - np.log(spread)
    return {"table": train.name.partition(".")[0], "seed": seed, "nll": nll, "seconds": seconds}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    torch.set_num_threads(1)
    tables = sorted(given.folder.glob("*.train.csv.gz"))
    scores = [score(table, seed) for table in tables for seed in range(given.seeds)]
    print(pd.DataFrame(scores).to_string(index=False, float_format="{:.3f}".format))
