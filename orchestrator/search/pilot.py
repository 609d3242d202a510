"""The pilot: a short training that chooses a table's unset epochs and weight decay."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from members.data.batches import Vectors
from members.networks import TABULAR
from members.training import table_pilot
from orchestrator.actor.worker import Send, Task, Worker
from orchestrator.coordinator.session import Session
from orchestrator.data import Dataset
from orchestrator.planning.plan import Plan
from orchestrator.planning.table_defaults import LARGE_ROWS, usual_epochs, weight_decay_at
from orchestrator.settings import Experiment
from orchestrator.settings.filling import is_set

EPOCHS, DECAY = "train.epochs", "train.weight_decay"
# The numbers of training rows at which each network gets a pilot. A larger table is seen too few
# times to be memorised.
PILOT_ROWS = {TABULAR: range(8, LARGE_ROWS), "mlp": range(8, 20_000)}
# The precisions of the prior that are tried for each.
PRECISIONS = {TABULAR: (0.25, 2, 8), "mlp": (1, 3, 10, 40)}
# Pretraining takes this share of the pilot's best steps, since a later phase adds half as many.
PILOT_FACTOR = 0.6


def keys_to_pilot(given: Experiment, resolved: Experiment, data: Dataset) -> list[str]:
    """List the settings that a pilot chooses. `given` is the experiment without its defaults."""
    model, train = resolved.model, resolved.train
    is_fresh = train.epochs and not (model.starts_trained or resolved.own_training)
    if not is_fresh or data.rows("train") not in PILOT_ROWS.get(model.name, ()):
        return []
    if train.optimizer != "adam" or not isinstance(data.training_sample(2), Vectors):
        return []
    keys = [key for key in (EPOCHS, DECAY) if not is_set(given, key)]
    return keys if DECAY in keys or model.name == TABULAR else []


async def pilot(session: Session, plan: Plan, keys: list[str]) -> dict[str, Any]:
    """Run the pilot, and return the values of `keys`."""
    session.claim(plan, plan.experiment, awaits_pilot=True)
    rows, display = session.context.data.rows("train"), session.display
    display.note(f"Choosing {' and '.join(keys)} on the {rows:,} training rows (set to skip this)")
    found = await session.run(RunPilot(plan, keys))
    display.note(f"Chose {', '.join(f'{key} = {value:g}' for key, value in found.items())}")
    return found


@dataclass(frozen=True)
class RunPilot(Task[dict[str, Any]]):
    plan: Plan
    keys: list[str]

    ON_RETRY = "is started again"
    MEMORY_SETTINGS = "resources.workers"

    @property
    def label(self) -> str:
        return "the pilot"

    def run(self, worker: Worker, send: Send) -> dict[str, Any]:
        experiment, data = self.plan.experiment, worker.data
        train, rows = experiment.train, data.training_sample(self.plan.batch_size)
        assert isinstance(rows, Vectors) and train.lr
        precisions, batches = PRECISIONS[experiment.model.name], self.plan.size.batches
        precision, steps = table_pilot.run_pilot(
            partial(self.plan.network.build, experiment.seed),
            replace(rows, batch_size=min(rows.batch_size, rows.rows)),
            data.likelihood,
            data.loss_at(train.beta_nll),
            train.lr,
            experiment.seed,
            precisions if DECAY in self.keys else [train.weight_decay * rows.rows],
            table_pilot.STOPS[-1] if EPOCHS in self.keys else train.epochs * batches,
            self.plan.small_and_dense,
        )
        epochs = math.ceil(PILOT_FACTOR * steps / batches) if steps else usual_epochs(batches)
        found = {EPOCHS: epochs, DECAY: weight_decay_at(precision, data.rows("train"))}
        return {key: found[key] for key in self.keys}
