"""Check an experiment whose members the user trains, by `train.function` or beforehand."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from members.errors import InputError, error_context
from members.usercode import Code, one_line
from orchestrator.data import Dataset
from orchestrator.methods import ANNEAL, METHODS, SWAG
from orchestrator.settings import Experiment
from orchestrator.settings.experiment import LOOP_SETTINGS

# The methods whose posteriors a user can supply.
SUPPLIED = [name for name, method in METHODS.items() if method.phase.name in (ANNEAL, SWAG)]


@dataclass(frozen=True)
class TrainingFunction:
    """The user's function, and the driver's working directory."""

    code: Code
    folder: str


def training_function(experiment: Experiment) -> TrainingFunction | None:
    """Import the function, and check that it can be called with a member."""
    if not experiment.train.function:
        return None
    with error_context("train.function"):
        code = Code.named(experiment.train.function)
        assert code
        try:
            signature = inspect.signature(code.find())
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(f"{Path(code.path).name} failed with {one_line(error)}") from error
        try:
            signature.bind("member")
        except TypeError:
            raise InputError(
                f"{code.function}{signature} must take one argument, the member; train.params "
                "passes anything else"
            ) from None
    return TrainingFunction(code, str(Path.cwd()))


def check_own_training(experiment: Experiment) -> None:
    model, train, resources = experiment.model, experiment.train, experiment.resources
    if train.params and not train.function:
        raise InputError("train.params: goes with train.function")
    if not experiment.own_training:
        return
    key = "train.function" if train.function else "model.posteriors"
    clashes = {
        "model.posteriors": train.function and model.posteriors,
        "model.checkpoints": model.posteriors and model.checkpoints,
        "resources.workers_per_member": resources.workers_per_member > 1,
        "resources.members_per_worker": (resources.members_per_worker or 1) > 1,
    }
    for other in (other for other, given in clashes.items() if given):
        raise InputError(f"{other}: does not go with {key}")
    for name in (name for name in experiment.ensemble.methods if name not in SUPPLIED):
        raise InputError(
            f"ensemble.methods: {name} needs multiswag's own training; with {key}, choose from "
            + ", ".join(SUPPLIED)
        )


def own_training_notes(experiment: Experiment, data: Dataset) -> Iterator[str]:
    usual, given = Experiment().flat(), experiment.flat()
    if unused := [key for key in given if key in LOOP_SETTINGS and given[key] != usual[key]]:
        yield f"Your own training does not read {', '.join(unused)}; they have no effect"
    if experiment.train.function and experiment.data.augment not in (None, "none"):
        yield "member.dataset does not augment its images, whatever data.augment is"
    if experiment.data.weight:
        yield "data.weight weights the scores; your own training finds it in member.weights()"
    if experiment.model.posteriors and data.preprocessing:
        yield (
            "model.posteriors get inputs as this run prepares them, and its order of classes or "
            "scale of targets (see run.json). If they were trained on others, give your own "
            "datasets as data.source"
        )


def lightning_objection(model: nn.Module) -> str:
    """Say why the built-in loop must not train this network, or return "" if it may."""
    base = next((one for one in type(model).__mro__ if one.__name__ == "LightningModule"), None)
    if not base or inspect.getattr_static(model, "training_step") is vars(base)["training_step"]:
        return ""
    return (
        f"model.name: {type(model).__name__} is a LightningModule, whose training_step and "
        "optimiser multiswag's loop would ignore. Train it in a train.function, with "
        "multiswag.lightning.SWAGCallback (see docs/frameworks.md), or return its inner network"
    )
