"""Measure the drift test and abstention of a run's predictor, on the run's test rows.

python -m benchmarks.drift RUN --abstain 0.01 0.03

RUN is a finished run on a table or on images. A table's batches have the units of one measured
column changed, for each such column in turn; images are blurred.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from members import MultiswagError, Predictor
from members.data.preprocessing.columns import Numeric
from members.data.preprocessing.images import ImageFormat
from members.data.preprocessing.tables import TableFormat
from members.data.shifts import gaussian_blur
from orchestrator import export
from orchestrator.pipeline import prepare
from orchestrator.store.runs import RunFolder

SIZES, BATCHES, MOST_ROWS = (1, 8, 32, 128, 512), 400, 1500
# A column counts as measured if it has this many different values.
LEAST_VALUES = 20


def changes(form, clean):
    """Yield each change's name, and the test rows under each of its variants."""
    yield "Clean", [clean]
    if isinstance(form, ImageFormat):
        images = clean.permute(0, 3, 1, 2).float()
        for sigma in (0.5, 1.0):
            blurred = gaussian_blur(images, sigma, ()).round().byte().permute(0, 2, 3, 1)
            yield f"Blurred, σ = {sigma} pixels", [blurred]
        return
    for factor in (2.54, 1000):
        variants = []
        for column, span in zip(form.columns, form.spans, strict=True):
            if isinstance(column, Numeric) and len(clean[:, span.start].unique()) >= LEAST_VALUES:
                features = clean.numpy().copy()
                values = column.restored(features[:, span.start]).round(6)
                values[features[:, span][:, 1:].any(axis=1)] = np.nan
                table = pd.DataFrame({column.name: factor * values})
                features[:, span] = TableFormat([column]).encode(table)
                variants.append(torch.from_numpy(features))
        yield f"One of {len(variants)} columns times {factor}", variants


def show_drift(predictor, clean):
    form, reference = predictor.bundle.preprocessing, predictor.bundle.reference
    sizes, generator = [size for size in SIZES if size <= len(clean)], np.random.default_rng(0)
    print(f"| Batches reported, of {BATCHES} | {' | '.join(f'{size} rows' for size in sizes)} |")
    for name, variants in changes(form, clean):
        measures = [
            predictor.drift_measures(one, predictor.predict_encoded(one)) for one in variants
        ]
        shares = []
        for size in sizes:
            picks = (generator.choice(len(clean), size, replace=False) for _ in range(BATCHES))
            batches = (measures[at % len(measures)][rows] for at, rows in enumerate(picks))
            shares.append(np.mean([bool(reference.drifts(reference.tally(b))) for b in batches]))
        print(f"| {name} | {' | '.join(f'{share:.1%}' for share in shares)} |")


def show_abstention(predictor, encoded, targets, wanted):
    prediction, bundle = predictor.predict_encoded(encoded), predictor.bundle
    errors, shown = prediction.errors(targets), bundle.likelihood.from_mean
    print("| Wanted error | Test rows answered | Their error |")
    print(f"| None | 100% | {shown(errors.mean()):.3g} |")
    for error in wanted:
        try:
            kept = ~bundle.abstaining(error).threshold.marks(prediction)
            print(f"| {error:g} | {kept.double().mean():.0%} | {shown(errors[kept].mean()):.3g} |")
        except MultiswagError as refusal:
            print(f"| {error:g} | {refusal} | |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--abstain", type=float, nargs="*", default=[])
    options = parser.parse_args()
    data = prepare(RunFolder(options.run).experiment)[1]
    test = data.batches("test", data.rows("test"))
    encoded = test.features if data.KIND == "table" else test.pixels[:].to("cpu")
    with tempfile.TemporaryDirectory() as folder:
        predictor = Predictor.load(export(options.run, Path(folder, "model")))
        print(f"{data.rows('validation'):,} validation rows and {len(encoded):,} test rows")
        order = torch.randperm(len(encoded), generator=torch.manual_seed(0))
        show_drift(predictor, encoded[order[:MOST_ROWS]])
        show_abstention(predictor, encoded, data.targets("test", len(encoded)), options.abstain)


if __name__ == "__main__":
    main()
