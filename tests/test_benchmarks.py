"""That the baseline computes what multiswag does, and that the benchmarks run. Nothing is timed."""

import ast
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.testing import assert_close

from benchmarks.speed import measure, recipe
from members import SWAG
from members.data.images import Images
from members.inference.draws import average_draws
from members.seeds import derive_seed

ROOT = Path(__file__).parents[1]
ROWS = measure.noise(16)


@pytest.fixture
def collected():
    """Our posterior and the recipe's, from more snapshots than the rank keeps."""
    model = recipe.preresnet(8)
    ours, theirs = SWAG(model, measure.RANK, centre="running"), recipe.Swag(model)
    start = parameters_to_vector(model.parameters()).detach()
    for _ in range(measure.RANK + 3):
        vector_to_parameters(start + 0.05 * torch.randn_like(start), model.parameters())
        ours.collect()
        theirs.collect()
    return ours.posterior(), theirs


def flat(tensors, model, start_dim=0):
    return torch.cat([tensors[name].flatten(start_dim) for name, _ in model.named_parameters()], -1)


def recipe_draw(theirs, seed):
    """The recipe's sample for the random numbers of our draw. Its columns are oldest first."""
    z1 = {
        name: torch.randn(weight.shape, generator=torch.manual_seed(derive_seed(seed, name)))
        for name, weight in theirs.model.named_parameters()
    }
    z2 = torch.from_numpy(np.random.default_rng(seed).standard_normal(measure.RANK))
    return theirs.weights(flat(z1, theirs.model), z2.float().flip(0))


def our_prediction(model, posterior, seeds):
    moments = 255 * torch.tensor([measure.MEAN, measure.STD])
    images = Images(*map(torch.from_numpy, ROWS), *moments, measure.BATCH)
    inputs = [images.inputs(slice(None))]
    return average_draws(model, posterior, inputs, seeds, bn_data=images).mean.float()


def recipe_prediction(model, weights):
    vector_to_parameters(weights, model.parameters())
    return recipe.refreshed(model, *[recipe.loader(ROWS, train=False)] * 2)


def test_the_recipe_has_our_mean_variance_deviations_and_draws(collected):
    ours, theirs = collected
    assert_close(flat(ours.mean, theirs.model), theirs.mean)
    assert_close(flat(ours.variance, theirs.model), theirs.variance(), atol=0, rtol=2e-3)
    assert_close(flat(ours.deviations, theirs.model, 1), torch.stack(theirs.columns).flip(0))
    drawn = flat(ours.sample_branch(7, None), theirs.model)
    assert_close(drawn, recipe_draw(theirs, 7), atol=1e-4, rtol=0)


def test_the_recipe_predicts_what_multiswag_does_at_the_mean_and_over_draws(collected):
    ours, theirs = collected
    model, seeds = theirs.model, [1, 2, 3]
    at_mean, averaged = (
        our_prediction(model, ours.at_mean(), [0]),
        our_prediction(model, ours, seeds),
    )

    assert_close(at_mean, recipe_prediction(model, theirs.mean), atol=1e-4, rtol=0)
    each = [recipe_prediction(model, recipe_draw(theirs, seed)) for seed in seeds]
    assert_close(averaged, torch.stack(each).mean(0), atol=1e-4, rtol=0)
    assert (averaged - at_mean).abs().max() > 0.01


def test_the_benchmarks_import_only_names_that_exist():
    """They are parsed and not imported, since some change the settings of the whole process."""
    names = {
        f"{node.module}.{alias.name}"
        for path in ROOT.glob("benchmarks/**/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and re.match("members|orchestrator|multi", node.module)
        for alias in node.names
    }
    assert names
    assert [name for name in names if pkgutil.resolve_name(name) is None] == []


def test_the_gpu_script_names_every_file_of_cuda_tests():
    named = set(re.findall(r"tests/[\w/]+\.py", (ROOT / "benchmarks/gpu.sh").read_text()))
    marked = {
        path.relative_to(ROOT).as_posix()
        for path in ROOT.glob("tests/*/**/test_*.py")
        if "mark.cuda" in path.read_text()
    }
    assert marked <= named
    assert [path for path in named if not (ROOT / path).exists()] == []


@pytest.mark.skipif(sys.platform != "linux", reason="the script is for Linux")
def test_the_gpu_script_names_a_failed_step_and_runs_the_rest_within_nine_minutes(tmp_path):
    (python := tmp_path / "python").write_text('#!/bin/sh\necho "ran $*"\n[ "$3" != gpu ]\n')
    python.chmod(0o755)
    script, variables = ROOT / "benchmarks/gpu.sh", os.environ | {"PYTHON": str(python)}
    done = subprocess.run([script, "--quick"], env=variables, capture_output=True, text=True)
    assert "ran -m benchmarks.speed job --quick" in done.stdout
    assert done.returncode == 1
    assert done.stdout.endswith("\n\nFAILED: Ten members, scaled to 300 epochs\n")
    limits = re.findall(r'^step ".*?" (\d+)', script.read_text(), re.MULTILINE)
    assert len(limits) == done.stdout.count("ran -m")
    assert sum(int(seconds) + 1 for seconds in limits) <= 9 * 60


@pytest.mark.slow
def test_every_part_gives_its_rows():
    parts = ["averaging", "branching", "stacking", "workers", "training", "memory", "gpu", "job"]
    parts += ["tables", "analysis"]
    command = [sys.executable, "-m", "benchmarks.speed", *parts, "--quick", "--device", "cpu"]
    said = subprocess.check_output(command, cwd=ROOT, text=True)
    starts = (
        "Model averaging",
        "ResNet-50",
        "20 MLPs",
        "Two workers",
        "An evaluator",
        "Ten members",
        "2 steps of",
        "3 classes",
        "`predict`",
    )
    assert [start for start in starts if f"| {start}" not in said] == []
