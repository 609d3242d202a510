"""Batch prediction on Ray Data. Workers read the predictor's files, or ask the driver for them."""

import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import ray

from members import Predictor
from members.deploy.bundle import Bundle
from members.deploy.predictor import WORKER_BYTES
from members.errors import error_context
from orchestrator.deploy.work import Predictors
from orchestrator.devices import Notify, can_use_gpu, to_stderr
from orchestrator.distributed.cluster.devices import claim_device, cluster_gpu_problem
from orchestrator.store.storage import Storage
from orchestrator.streaming.on_ray.workers import RayWorkers


def gpus_to_use(device: str | None, note: Notify) -> int:
    """Return how many of the cluster's GPUs predict, if `device` is "cuda" or not given."""
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if device == "cpu" or not (gpus or device):
        return 0
    problem = cluster_gpu_problem(1) if gpus else "Ray counts no GPU on any node"
    with error_context("--device"):
        return gpus if can_use_gpu(problem, device is not None, note) else 0


def ray_predictors(
    stack: ExitStack, bundle: Bundle, model: Path, most: int | None, device: str | None
) -> Predictors:
    """Use at most `most` workers of the connected cluster. What they need ends with `stack`."""
    workers = RayWorkers(stack, "a prediction", most, min(gpus_to_use(device, to_stderr), 1))
    return Predictors(workers, workers.once(partial(_load, bundle, model, workers.relay_to(model))))


def _load(bundle: Bundle, folder: Path, relay: Storage) -> Predictor:
    # Weight files are named by their content, so any that are there are the right ones.
    is_here = all(os.access(folder / name, os.R_OK) for name in bundle.weight_files)
    opener = folder.joinpath if is_here else relay.file
    # The driver has loaded it already, so any code in it was trusted.
    return Predictor(opener, True, None, claim_device(1), bundle, WORKER_BYTES)
