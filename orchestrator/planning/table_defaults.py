"""The defaults for a table: its network, and how long and how strongly regularised that trains."""

import math
from contextlib import suppress
from typing import Any, cast

from members.data.batches import Vectors, batch_count
from members.data.preprocessing.tables import TableFormat
from members.errors import InputError
from members.networks import TABULAR, Network
from members.networks.tabular import Scaling, robust_scaling
from orchestrator.data import Dataset
from orchestrator.locations import files_matching, locate
from orchestrator.settings import Experiment
from orchestrator.settings.filling import filled, is_set, usual_batch_size

TABLE_LR = {"sgd": 0.01, "adam": 0.003, "adamw": 0.003}
# For regression. A higher learning rate's noise keeps `mlp` from memorising a small table.
TABLE_BETA, BETA_LR = 0.5, 0.01
TABULAR_LR = 0.01
TABLE_SNAPSHOTS = 40
LEAST_TABLE_STEPS, MOST_TABLE_STEPS, MOST_TABLE_EPOCHS = 2000, 8000, 200
# The precision of the prior on each weight, unless a pilot chooses it.
USUAL_PRECISION = 3
# `tabular` has no pilot from this many rows, and fewer draws.
LARGE_ROWS = 200_000


def is_tabular(experiment: Experiment) -> bool:
    """Whether a table gets the network `tabular`. Weights and code from elsewhere expect `mlp`."""
    model = experiment.model
    if is_set(experiment, "model.name"):
        return model.name == TABULAR
    if files := model.checkpoints or model.posteriors:
        # Both safetensors and `torch.save` put the tensors' names first, as plain text.
        with suppress(OSError, InputError):  # A missing file is refused later, if it is needed.
            first = files_matching("model", files[0])[0]
            with locate(first).open("rb") as file:
                return b"embedding.gate" in file.read(2**16)
        return False
    return not experiment.own_training and experiment.data.features != "basic"


def tabular_network(data: Dataset) -> Network:
    """Scale by the training rows. A user's own rows are taken to be standardised measurements."""
    rows, form, scaling = data.training_sample(2), data.preprocessing, cast(Scaling, ())
    if data.origin:
        positions, scaling = data.old_features, data.origin.scaling
        if positions:
            scaling = tuple((positions.index(at), centre, by) for at, centre, by in scaling)
    elif isinstance(form, TableFormat) and isinstance(rows, Vectors):
        scaling = robust_scaling(rows.features, form.quantities)
    elif data.shape and len(data.shape) == 1:
        scaling = tuple((at, 0.0, 1.0) for at in range(data.shape[0]))
    return Network(TABULAR, data.shape, data.likelihood.outputs, scaling=scaling)


def with_table_network(experiment: Experiment, data: Dataset) -> Experiment:
    name = TABULAR if data.HAS_COLUMNS and is_tabular(experiment) else "mlp"
    return filled(experiment, {"model.name": name, "evaluate.batch_size": 1024})


def for_tables(experiment: Experiment, data: Dataset) -> Experiment:
    """Fill in a table's defaults. A pilot may replace those of the epochs and the weight decay."""
    rows, from_scratch = data.rows("train"), not experiment.model.checkpoints
    experiment = filled(with_table_network(experiment, data), {"train.optimizer": "adam"})
    if data.has_gaussian_loss:
        experiment = filled(experiment, {"train.beta_nll": TABLE_BETA})
    if experiment.model.name == TABULAR:
        experiment = filled(experiment, _for_tabular(experiment, rows))
    size = 512 if rows >= LARGE_ROWS else usual_batch_size(rows)
    experiment = filled(experiment, {"train.batch_size": size})
    train = experiment.train
    if from_scratch:
        is_noisy = train.beta_nll and (experiment.model.name, train.optimizer) == ("mlp", "adam")
        lr = BETA_LR if is_noisy else TABLE_LR[train.optimizer]
        experiment = filled(experiment, {"train.lr": lr})
    batches = batch_count(rows, train.batch_size or 0)
    epochs, decay = usual_epochs(batches), weight_decay_at(USUAL_PRECISION, rows)
    experiment = filled(experiment, {"train.epochs": epochs, "train.weight_decay": decay})
    swag_epochs = max((experiment.train.epochs or epochs) // 2, 2)
    experiment = filled(experiment, {"swag.epochs": swag_epochs})
    every = max(experiment.swag.epochs * batches // TABLE_SNAPSHOTS, 1)
    return filled(experiment, {"swag.snapshot_every": every})


def _for_tabular(experiment: Experiment, rows: int) -> dict[str, Any]:
    usual: dict[str, Any] = {
        "train.batch_size": 128 if rows >= 2000 else 32,
        "evaluate.samples": 10,
        "evaluate.branchouts": [],
    }
    if not experiment.model.checkpoints and experiment.train.optimizer != "sgd":
        usual["train.lr"] = TABULAR_LR
    if rows >= LARGE_ROWS:
        usual |= {"train.batch_size": 512, "evaluate.samples": 3}
        usual |= {"train.epochs": 2, "swag.epochs": 1}
    return usual


def usual_epochs(batches: int) -> int:
    """Return twenty epochs, within bounds on the number of steps."""
    steps = min(max(20 * batches, LEAST_TABLE_STEPS), MOST_TABLE_STEPS)
    return min(max(math.ceil(steps / batches), 4), MOST_TABLE_EPOCHS)


def weight_decay_at(precision: float, rows: int) -> float:
    """Return the weight decay that stands for a Gaussian prior of that precision on each weight."""
    return float(f"{precision / rows:.3g}")
