"""Fill in the defaults that depend on an experiment's data and network."""

from collections.abc import Iterable
from typing import Any

from members.data.batches import batch_count
from members.data.shifts import IMAGE_SHIFTS
from members.errors import error_context
from members.likelihoods import GaussianMixture, SeveralTargets
from members.networks import is_pretrained
from members.posteriors.posterior import default_scale
from orchestrator.data import Dataset
from orchestrator.locations import files_matching
from orchestrator.methods import METHODS, PHASES, SWAG
from orchestrator.planning.own_training import SUPPLIED
from orchestrator.planning.posterior_files import files_of_members
from orchestrator.planning.table_defaults import for_tables, with_table_network
from orchestrator.settings import Experiment
from orchestrator.settings.experiment import LOOP_SETTINGS, settings_of
from orchestrator.settings.filling import filled, is_set, usual_batch_size
from orchestrator.settings.limits import LARGEST_RATE, MOST_CHAIN_SAMPLES, check_at_most
from orchestrator.stages import Stage

USUAL_LR = {"sgd": 0.1, "adam": 1e-3, "adamw": 1e-3}
# The fraction of the usual learning rate to use when starting from trained weights.
FINE_TUNING = 0.2
# For a Hugging Face model: the learning rate with and without adapters, and the steps to train.
ADAPTER_LR, TRANSFORMER_LR = 2e-3, 5e-5
FINE_TUNING_STEPS, MOST_FINE_TUNING_EPOCHS = 250, 20
# A sampler's step size after Adam, whose learning rate is no guide to a plain gradient step.
SAMPLER_LR = 0.05
# Defaults that may differ between seeds or folds of one experiment.
BY_DATA = (
    *("train.epochs", "train.batch_size", "train.weight_decay"),
    *("swag.epochs", "swag.snapshot_every", "sampler.temperature"),
)


def left_to_data(given: Experiment, resolved: Experiment) -> list[str]:
    return [key for key in BY_DATA if is_set(resolved, key) and not is_set(given, key)]


def left_to_defaults(given: Experiment, phases: Iterable[str] = ()) -> list[str]:
    """List the unset settings of pretraining, SWAG and `phases`. A folder keeps their values."""
    stages = (stage for name in (SWAG, *phases) for stage in PHASES[name].stages)
    training = settings_of(Stage.PRETRAINING, *stages) - {"seed"}
    return [key for key in training if not key.startswith("data.") and not is_set(given, key)]


def pretrained(experiment: Experiment) -> bool:
    with error_context("model.pretrained"):
        return is_pretrained(experiment.model.name, experiment.model.pretrained)


def resolved(experiment: Experiment, data: Dataset, stored: Experiment | None = None) -> Experiment:
    """Return the experiment with every default filled in. It trains nothing.

    `stored` is the experiment being resumed, whose checkpoints and posteriors may be gone by now.
    """
    experiment = experiment.override({f"data.{key}": value for key, value in data.chosen.items()})
    experiment = filled(experiment, {"evaluate.pooled_temperature": True})
    likelihood = data.likelihood
    first = likelihood.parts[0] if isinstance(likelihood, SeveralTargets) else likelihood
    if isinstance(first, GaussianMixture):
        experiment = filled(experiment, {"model.components": first.components})
    for key in ("model.checkpoints", "model.posteriors"):
        if patterns := experiment.flat()[key]:
            used = stored.flat()[key] if stored else []
            files = [path for one in patterns for path in files_matching(key, one, used)]
            experiment = experiment.override({key: files})
    rows, published = data.rows("train"), pretrained(experiment)
    started, axes = len(experiment.model.checkpoints), len(data.shape or ())
    # A row of whole numbers is a run of tokens, not a table's.
    flat = axes == 1 and data.batches("train", 2).batch(slice(2))[0].is_floating_point()

    for key in ("evaluate.shifts", "tune.shifts"):
        if data.SHIFTS and experiment.flat()[key] == list(IMAGE_SHIFTS):  # What "all" stands for.
            experiment = experiment.override({key: list(data.SHIFTS)})
    # A key keeps the first default that it is given.
    if experiment.own_training:
        return _for_own_training(experiment, data, flat, stored)
    if started:
        experiment = filled(experiment, {"train.epochs": 0, "ensemble.members": started})
        experiment = filled(experiment, {"train.optimizer": "sgd"} if axes == 3 else {})
    if published and data.model_files:
        experiment = _for_hugging_face(experiment, rows)
    if published:
        experiment = filled(experiment, _fine_tuning(rows))
    if experiment.model.name == "vgg16" and experiment.train.optimizer == "sgd" and not started:
        # It has no batch norm, and at the usual learning rate its units die at once.
        experiment = filled(experiment, {"train.lr": 0.02, "train.clip_norm": 1.0})
    if flat:
        experiment = for_tables(experiment, data)
    experiment = filled(experiment, data.defaults())

    train, swag = experiment.train, experiment.swag
    share = FINE_TUNING if started or published else 1
    usual = {rule: float(f"{share * lr:g}") for rule, lr in USUAL_LR.items()}
    lr = train.lr or usual[train.optimizer]
    final_lr = train.final_lr or lr / 2
    optimizer = swag.optimizer or train.optimizer
    last = {
        "model.small_stem": _has_small_stem(data, trained=bool(published or started)),
        "train.lr": lr,
        "train.final_lr": final_lr,
        "train.batch_size": usual_batch_size(rows),
        "swag.optimizer": optimizer,
        "swag.lr": final_lr if optimizer == train.optimizer else usual[optimizer] / 2,
        "swag.scale": default_scale(swag.rank),
    }
    experiment = filled(experiment, last)
    _check_chains(experiment, rows)
    return _fill_later_phases(experiment, rows, trained=bool(started or published))


def _for_own_training(
    experiment: Experiment, data: Dataset, is_table: bool, stored: Experiment | None
) -> Experiment:
    """Fill in what evaluation needs. `swag.scale` stays unset, so each posterior decides."""
    model, rows, published = experiment.model, data.rows("train"), pretrained(experiment)
    if model.posteriors and not is_set(experiment, "ensemble.members"):
        if stored and stored.model.posteriors == model.posteriors:  # They may be gone by now.
            count = stored.ensemble.members
        else:
            count = len(files_of_members(model.posteriors))
        experiment = filled(experiment, {"ensemble.members": count})
    if model.checkpoints:
        experiment = filled(experiment, {"ensemble.members": len(model.checkpoints)})
    if experiment.ensemble.methods == list(METHODS):
        experiment = experiment.override({"ensemble.methods": SUPPLIED})
    experiment = filled(experiment, _for_evaluation(data.defaults()))
    if published:
        usual = _fine_tuning(rows) | ({"evaluate.samples": 5} if data.model_files else {})
        experiment = filled(experiment, _for_evaluation(usual))
    if is_table:
        experiment = with_table_network(experiment, data)
    small_stem = _has_small_stem(data, trained=published or bool(model.checkpoints))
    return filled(
        experiment, {"train.batch_size": usual_batch_size(rows), "model.small_stem": small_stem}
    )


def _for_evaluation(defaults: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in defaults.items() if key not in LOOP_SETTINGS}


def _has_small_stem(data: Dataset, trained: bool) -> bool | None:
    if not data.shape or len(data.shape) != 3:
        return None
    return not trained and data.shape[1] <= 64


def _check_chains(experiment: Experiment, rows: int) -> None:
    """Refuse a chain with too many samples, since the plan lists the step of each."""
    if any(Stage.SAMPLER in METHODS[method].phase.stages for method in experiment.ensemble.methods):
        sampler, batches = experiment.sampler, batch_count(rows, experiment.train.batch_size or 0)
        steps = int(sampler.sampling_share * experiment.swag.epochs * batches)
        samples = min(sampler.cycles * sampler.samples_per_cycle, steps)
        keys = "sampler.cycles, sampler.samples_per_cycle"
        check_at_most(keys, samples, MOST_CHAIN_SAMPLES, "samples in a chain")


def _fill_later_phases(experiment: Experiment, rows: int, trained: bool) -> Experiment:
    swag = experiment.swag
    assert swag.lr
    highest = experiment.cyclic.lr or 2 * swag.lr
    # A sampler has almost no momentum, so it needs SGD's effective learning rate.
    effective_lr = swag.lr / (1 - experiment.train.momentum)
    step = effective_lr if swag.optimizer == "sgd" else SAMPLER_LR * (FINE_TUNING if trained else 1)
    values = {
        "cyclic.lr": highest,
        "cyclic.final_lr": highest / 100,
        "sampler.lr": step,
        "sampler.temperature": 1 / rows,
    }
    rounded = {key: float(f"{min(value, LARGEST_RATE):.4g}") for key, value in values.items()}
    return filled(experiment, rounded)


def _fine_tuning(rows: int) -> dict[str, Any]:
    return {
        "train.epochs": 5,
        "train.optimizer": "adamw",
        "train.batch_size": 16 if rows < 2000 else 32,
        "swag.epochs": 5,
        "evaluate.samples": 10,
        "evaluate.bn_examples": 512,
        "evaluate.batch_size": 32,
    }


def _for_hugging_face(experiment: Experiment, rows: int) -> Experiment:
    """Fill in the defaults of fine-tuning: a few hundred steps, within bounds on the epochs."""
    adapted, fresh = experiment.model.lora is not None, not experiment.model.checkpoints
    first = {
        "train.optimizer": "adamw",
        "train.batch_size": _fine_tuning(rows)["train.batch_size"],
        "train.weight_decay": 0.01,
        "train.clip_norm": 1.0,
        # A snapshot or a draw of all weights takes as much room as the model.
        "swag.rank": 10 if adapted else 5,
        "evaluate.samples": 5,
    }
    experiment = filled(experiment, first)
    if fresh and experiment.train.optimizer != "sgd":
        experiment = filled(experiment, {"train.lr": ADAPTER_LR if adapted else TRANSFORMER_LR})
    batches = batch_count(rows, experiment.train.batch_size or 0)
    epochs = min(max(round(FINE_TUNING_STEPS / batches), 2), MOST_FINE_TUNING_EPOCHS)
    experiment = filled(experiment, {"train.epochs": epochs})
    swag_epochs = max(round(0.6 * (experiment.train.epochs or epochs)), 1)
    experiment = filled(experiment, {"swag.epochs": swag_epochs})
    every = max(experiment.swag.epochs * batches // max(experiment.swag.rank, 10), 1)
    return filled(experiment, {"swag.snapshot_every": every})
