"""That the yardstick is fair, and that the benchmarks run. Nothing here is timed."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.speed import measure, recipe
from members import SWAG
from members.data.images import Images
from members.inference.draws import average_draws


def test_the_recipe_predicts_what_multiswag_does_with_the_same_weights():
    model, rows = recipe.preresnet(8), measure.noise(measure.BATCH)
    ours, theirs = SWAG(model), recipe.Swag(model)
    for _ in range(2):
        ours.collect()
        theirs.collect()
        with torch.no_grad():
            model.fc.weight += torch.randn_like(model.fc.weight)
    moments = 255 * torch.tensor([measure.MEAN, measure.STD])
    images = Images(*map(torch.from_numpy, rows), *moments, measure.BATCH)
    inputs = [images.inputs(slice(None))]
    found = average_draws(model, ours.posterior().at_mean(), inputs, [0], bn_data=images)

    torch.nn.utils.vector_to_parameters(theirs.mean, model.parameters())
    expected = recipe.refreshed(model, *[recipe.loader(rows, train=False)] * 2)
    torch.testing.assert_close(found.mean.float(), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_every_part_gives_its_rows():
    parts = ["averaging", "branching", "stacking", "workers", "training", "memory", "gpu"]
    command = [sys.executable, "-m", "benchmarks.speed", *parts, "--quick", "--device", "cpu"]
    said = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    starts = (
        "Model averaging",
        "ResNet-50",
        "20 MLPs",
        "Two workers",
        "An evaluator",
        "Ten members",
    )
    assert [start for start in starts if f"| {start}" not in said] == []
