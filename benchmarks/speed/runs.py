"""Measurements of whole runs' steps, on an embedded Ray."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from benchmarks.speed.measure import RANK, Figures, megabytes, table, timed
from members.posteriors.swag import summary_bytes
from multiswag import Experiment
from orchestrator import pipeline

BARE = {"shifts": [], "branchouts": [], "surface_points": 0}


@contextmanager
def started(experiment: Experiment, workers: int) -> Iterator[pipeline.Run]:
    """With Ray and its workers up."""
    experiment = experiment.override({"resources.workers": workers, "resources.gpus_per_member": 0})
    with tempfile.TemporaryDirectory() as out, pipeline.opened(experiment, out) as steps:
        pool = steps.scheduler.engine_for(steps.context).pool
        while len(pool.idle) < workers:
            list(pool.results(workers))
        yield steps


def worker_memory(steps: pipeline.Run, kind: str = "VmHWM") -> float:
    import ray

    calls = [
        handle.actor.__ray_call__.remote(lambda _: os.getpid())
        for handle in steps.scheduler.engine_for(steps.context).pool.handles
    ]
    return max(megabytes(process, kind) for process in ray.get(calls))


def tables(rows: int, epochs: int, swag_epochs: int, members: int, stack: int) -> Figures:
    """Unlike the baselines, this scores validation rows each epoch, and stores its results."""
    inputs, targets = table(rows + 200)
    parts = ["train"] * rows + ["validation"] * 80 + ["test"] * 120
    with tempfile.TemporaryDirectory() as folder:
        frame = pd.DataFrame(inputs).add_prefix("x").assign(part=parts, y=targets)
        frame.to_csv(source := Path(folder, "table.csv"), index=False)
        experiment = Experiment(
            data={"source": source, "split_column": "part"},
            model={"name": "mlp"},
            train={"epochs": epochs, "weight_decay": 0.004},
            swag={"epochs": swag_epochs, "snapshot_every": -(-rows // 32), "lr": 0.003, "scale": 1},
            ensemble={"members": members, "methods": ["multiswag"]},
            evaluate={"calibration_rows": 0},  # Folds would train every member again.
            resources={"members_per_worker": stack},
        )
        with started(experiment, 1) as steps:
            return {"seconds": timed(steps.train), "peak": worker_memory(steps)}


def scaling(workers: int, epochs: int, draws: int) -> Figures:
    """Four PreResNet-20 members on the digits at 32 pixels."""
    experiment = Experiment(
        data={"image_size": 32},
        model={"name": "preresnet20"},
        train={"epochs": epochs},
        swag={"epochs": 2},
        ensemble={"methods": ["multiswag"]},
        evaluate=BARE | {"samples": draws, "bn_examples": 512},
    )
    start = time.perf_counter()
    with started(experiment, workers) as steps:
        figures = {"training": timed(steps.train), "peak": worker_memory(steps)}
        figures["evaluation"] = timed(steps.evaluate)
    return figures | {"whole": time.perf_counter() - start}


def member(method: str, branchout: str | None = None) -> Figures:
    """A worker's peak for a ResNet-18 that fills its rank, and writes checkpoints on the way.

    `shared` is the pages of Ray's object store that it touched, and `own` the rest.
    """
    experiment = Experiment(
        data={"image_size": 32, "train_examples": 16},
        model={"name": "torchvision:resnet18", "small_stem": False},
        train={"epochs": 1, "lr": 0.001, "batch_size": 8, "checkpoint_seconds": 2},
        swag={"epochs": RANK + 10, "rank": RANK, "branchout": branchout},
        ensemble={"members": 1, "methods": [method]},
        evaluate=BARE,
    )
    with started(experiment, 1) as steps:
        steps.train()
        allowed = summary_bytes(steps.plan.new_network(), steps.plan.sampled, RANK + 1)
        shared = worker_memory(steps, "RssShmem")
        return {"own": worker_memory(steps) - shared, "shared": shared, "allowed": allowed / 1e6}
