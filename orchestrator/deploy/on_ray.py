"""Batch prediction as Ray tasks. Workers read the predictor's files, or ask the driver for them."""

import os
import secrets
from collections import deque
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any

import pandas as pd
import ray
from numpy.typing import NDArray

from members import MultiswagError, Predictor
from members.deploy.bundle import Bundle
from members.deploy.predictor import WORKER_BYTES
from members.errors import LostWorker, error_context
from orchestrator.deploy.inputs import Chunk
from orchestrator.devices import Notify, can_use_gpu
from orchestrator.distributed.cluster.devices import claim_device, cluster_gpu_problem
from orchestrator.distributed.driver_proxy import driver_proxies
from orchestrator.distributed.failures import as_multiswag_error, fetch, short_cause
from orchestrator.output_tables import PredictedChunk, rows_of
from orchestrator.store.storage import FileServer, RelayedStorage

# The predictor that this worker process last used, by the token of the command that sent it.
_loaded: dict[str, Predictor] = {}


def gpus_to_use(device: str | None, note: Notify) -> int:
    """Return how many of the cluster's GPUs predict, if `device` is "cuda" or not given."""
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if device == "cpu" or not (gpus or device):
        return 0
    problem = cluster_gpu_problem(1) if gpus else "Ray counts no GPU on any node"
    with error_context("--device"):
        return gpus if can_use_gpu(problem, device is not None, note) else 0


def predict_chunks(
    bundle: Bundle, folder: Path, chunks: Iterable[Chunk], workers: int | None, gpus: int
) -> Generator[tuple[pd.DataFrame, PredictedChunk], None, None]:
    """Yield each chunk's kept columns and its predictions, in order.

    At most one chunk for each worker is in flight. Ray runs a task again if its worker is lost.
    """
    shared, token = ray.put(bundle), secrets.token_hex(8)
    # By default, a task that had a GPU ends its process.
    score = ray.remote(num_cpus=1, num_gpus=min(gpus, 1), max_calls=0)(_score)
    pending: deque[tuple[pd.DataFrame, ray.ObjectRef]] = deque()
    with driver_proxies() as proxy_for:
        relay = RelayedStorage(proxy_for(FileServer(folder)), str(folder))
        for chunk in chunks:
            pending.append((chunk.kept, score.remote(token, shared, relay, chunk.encoded)))
            if len(pending) >= (workers or gpus or ray.cluster_resources().get("CPU", 1)):
                yield _finished(*pending.popleft())
        yield from (_finished(*one) for one in pending)


def _score(
    token: str, bundle: Bundle, relay: RelayedStorage, encoded: NDArray[Any]
) -> PredictedChunk:
    with as_multiswag_error("a prediction"):
        if token not in _loaded:
            _loaded.clear()
            # Weight files are named by their content, so any that are there are the right ones.
            folder = Path(relay.address)
            is_here = all(os.access(folder / name, os.R_OK) for name in bundle.weight_files)
            opener = folder.joinpath if is_here else relay.file
            # The driver has loaded it already, so any code in it was trusted.
            _loaded[token] = Predictor(opener, True, None, claim_device(1), bundle, WORKER_BYTES)
        return rows_of(_loaded[token], encoded)


def _finished(kept: pd.DataFrame, call: ray.ObjectRef) -> tuple[pd.DataFrame, PredictedChunk]:
    try:
        return kept, fetch(call)
    except LostWorker as error:
        raise MultiswagError(f"a chunk kept losing its worker ({short_cause(error)})") from error
