"""A tiny experiment, folders of images, and runs and searches on the local engine."""

import numpy as np
import pandas as pd
import torch
from PIL import Image

from orchestrator import Experiment, run, tune
from orchestrator.actor.initial_weights import InitialWeights
from orchestrator.actor.loop import train_members
from orchestrator.actor.worker import Worker
from orchestrator.coordinator.local import LocalEngine

LOCAL = {"resources.engine": "local"}
CPU = torch.device("cpu")

TINY = Experiment(
    data={"train_examples": 120, "test_examples": 11, "augment": "crop"},
    model={"name": "cnn"},
    train={"epochs": 2},
    swag={"epochs": 4, "rank": 3, "branchout": "layer2"},
    ensemble={"members": 2},
    evaluate={
        "samples": 7,
        "bn_examples": 64,
        "shifts": ["gaussian_blur", "gaussian_noise"],
        "severities": [1, 5],
        "batch_size": 4,
        "branchouts": [],
        "surface_points": 0,
    },
    resources={"gpus_per_member": 0},
)

EVERY_METHOD = TINY.override(
    {
        "ensemble.methods": "all",
        "evaluate": {
            "samples": 3,
            "bn_examples": 64,
            "shifts": ["jpeg"],
            "severities": [5],
            "coverage": 0.8,
            "branchouts": ["fc"],
            "surface_points": 3,
        },
        "sampler.temperature": 0.1,
    }
)


def write_images(root, counts, size=(8, 8), suffix=".png"):
    """`counts` maps a class folder to its number of images, which differ from each other."""
    generator = np.random.default_rng(0)
    for name, count in counts.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            pixels = generator.integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
            Image.fromarray(pixels).save(root / name / f"{index}{suffix}")
    return root


NETWORK = """from torch import nn

from parts.blocks import block


class Odd(Exception):
    pass


class Net(nn.Module):
    def __init__(self, channels, classes):
        super().__init__()
        self.body = block(channels, 4)
        self.fc = nn.Linear(4 * 8 * 8, classes)

    def forward(self, x):
        if self.training and FAILS and len(x) > 3:  # Not in the driver's dry run.
            raise Odd("no")
        return self.fc(self.body(x).view(x.size(0), -1))


def build(num_classes, in_channels):
    return Net(in_channels, num_classes)
"""
BLOCKS = """from torch import nn


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU())
"""


def write_network(root, fails_in_training=False):
    """A user's network in two files, without batch norm, and the `model.name` for it."""
    (root / "parts").mkdir(parents=True, exist_ok=True)
    (root / "net.py").write_text(NETWORK.replace("FAILS", str(fails_in_training)))
    (root / "parts/blocks.py").write_text(BLOCKS)
    return f"{root / 'net.py'}:build"


def with_own_network(root):
    overrides = {"model.name": write_network(root), "swag.branchout": "fc", "train.lr": 0.02}
    return TINY.override(overrides)


def train_here(steps, member, stop=lambda report: False, storage=None):
    """Train one member, and break off at the first update for which `stop` is true."""
    stack_here(steps, [member], stop, storage)


def stack_here(steps, members, stop=lambda report: False, storage=None):
    for reports in updates_of(steps, members, storage):
        for member, report in reports.items():
            steps.folder.commit(member, report.phase, report)
        if stop(report):
            return


def updates_of(steps, members, storage=None):
    resumes = {member: initial_weights(steps).resume(member) for member in members}
    return train_members(steps.plan, worker_of(steps, storage), resumes)


def initial_weights(steps):
    return InitialWeights(steps.plan, steps.folder)


def worker_of(steps, storage=None):
    return Worker(steps.data, storage or steps.folder.storage, CPU)


def evaluate_here(steps):
    """Store an open run's predictions and surfaces with the local engine, whatever its setting."""
    steps.scheduler.engine = LocalEngine(CPU)
    for member in steps.members.remaining:
        steps.scheduler.complete(steps.evaluator.evaluate(steps.plan, steps.plan.scored, member))
    steps.scheduler.complete(steps.evaluator.loss_surfaces(steps.plan))


def run_here(experiment, out):
    return run(experiment.override(LOCAL), out)


def first(results, members):
    """Without the scores that depend on the whole ensemble."""
    whole = results["metric"].str.match("conformal|auroc|fpr95|wasserstein|deep_ensemble_eq")
    return results[(results["members"] <= members) & ~whole].reset_index(drop=True)


def as_in(now, before):
    """Without the metrics that the version which stored `before` did not have."""
    known = now["metric"].isin(before["metric"]) if "metric" in now else slice(None)
    return now[known].reset_index(drop=True)


def contents(folder, pattern="*"):
    files = (path for path in folder.rglob(pattern) if path.is_file())
    return {str(path).removeprefix(f"{folder}/"): path.read_bytes() for path in files}


SEARCH = TINY.override(
    {
        "data.validation_fraction": 0.2,
        "evaluate.samples": 3,
        "evaluate.batch_size": 32,
        "tune": {
            "lr": [0.01, 0.05],
            "rank": [0, 2, 4],
            "branchout": ["layer1", "layer3", "fc"],
            "scale": [0.5, 2.0],
        },
    }
)


def tune_here(experiment, out):
    return tune(experiment.override(LOCAL), out)


def birds(rows=90, seed=0):
    """A made-up table with an identifier, text, empty cells, a class and a quantity."""
    generator = np.random.default_rng(seed)
    kind = np.arange(rows) % 3
    wing = (20 + 6 * kind + generator.normal(size=rows)).round(1)
    table = pd.DataFrame(
        {
            "ring_id": generator.permutation(rows) + 1000,
            "coast": generator.choice(["north", "south", "Øst"], rows),
            "wing": wing,
            "eggs": generator.integers(5, size=rows),
            "grams": (100 * wing + generator.normal(size=rows) * 40).round(2),
            "kind": np.array(["auk", "gull", "tern"])[kind],
        }
    )
    table.loc[3::11, "wing"] = np.nan
    table.loc[5::13, "coast"] = None
    return table


def on_table(root, table=None, **data):
    """A quick experiment on a table, which is written into `root`."""
    (birds() if table is None else table).to_csv(root / "birds.csv", index=False)
    return Experiment(
        data={"source": root / "birds.csv"} | data,
        model={"name": "mlp"},
        train={"epochs": 20, "weight_decay": 0.01},
        swag={"epochs": 4, "rank": 3},
        ensemble={"members": 2},
        evaluate={"samples": 3, "branchouts": [], "surface_points": 0, "calibration_rows": 0},
        resources={"gpus_per_member": 0},
    )
