"""Batch prediction as Ray tasks. The predictor's files are sent through the object store."""

import io
import secrets
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd
import ray
from numpy.typing import NDArray

from members import MultiswagError, Predictor
from members.deploy.bundle import MANIFEST, Bundle, FileOpener
from members.errors import error_context
from orchestrator.batch_predict.inputs import Chunk
from orchestrator.batch_predict.output import rows_of
from orchestrator.distributed.cluster.devices import claim_device, cluster_gpu_problem
from orchestrator.distributed.pool.failures import LostWorker, explained, fetch
from orchestrator.execution.devices import Note, can_use_gpu

# The predictor that this worker process last used, by the token of the command that sent it.
_loaded: dict[str, Predictor] = {}


@dataclass(frozen=True)
class _SharedFile:
    """A file in the object store, with the methods of `Path` that a predictor uses."""

    name: str
    content: ray.ObjectRef

    def __str__(self) -> str:
        return self.name

    def open(self, mode: str) -> io.BytesIO:
        return io.BytesIO(self.read_bytes())

    def read_bytes(self) -> bytes:
        return ray.get(self.content)


def gpus_to_use(device: str | None, note: Note) -> int:
    """Return how many of the cluster's GPUs predict, if `device` is "cuda" or not given."""
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if device == "cpu" or not (gpus or device):
        return 0
    problem = cluster_gpu_problem(1) if gpus else "Ray counts no GPU on any node"
    with error_context("--device"):
        return gpus if can_use_gpu(problem, device is not None, note) else 0


def predict_chunks(
    bundle: Bundle, opener: FileOpener, chunks: Iterable[Chunk], workers: int | None, gpus: int
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Yield each chunk's kept columns and its predictions, in order.

    At most one chunk for each worker is in flight. Ray runs a task again if its worker is lost.
    """
    names = [MANIFEST, *bundle.code_files, *bundle.weight_files]
    files = {
        name: _SharedFile(str(opener(name)), ray.put(opener(name).read_bytes())) for name in names
    }
    shared, token = ray.put(files), secrets.token_hex(8)
    # By default, a task that had a GPU ends its process.
    score = ray.remote(num_cpus=1, num_gpus=min(gpus, 1), max_calls=0)(_score)
    pending: deque[tuple[pd.DataFrame, ray.ObjectRef]] = deque()
    for chunk in chunks:
        pending.append((chunk.kept, score.remote(token, shared, chunk.encoded)))
        if len(pending) >= (workers or gpus or ray.cluster_resources().get("CPU", 1)):
            yield _finished(*pending.popleft())
    yield from (_finished(*one) for one in pending)


def _score(token: str, files: dict[str, _SharedFile], encoded: NDArray[Any]) -> pd.DataFrame:
    with explained("a prediction"):
        if token not in _loaded:
            _loaded.clear()
            # The driver has loaded it already, so any code in it was trusted.
            _loaded[token] = Predictor(files.__getitem__, trust_code=True, device=claim_device(1))
        return rows_of(_loaded[token], encoded)


def _finished(kept: pd.DataFrame, call: ray.ObjectRef) -> tuple[pd.DataFrame, pd.DataFrame]:
    try:
        return kept, fetch(call)
    except LostWorker as error:
        raise MultiswagError(f"a chunk kept losing its worker ({error.cause})") from error
