"""Refuse settings that do not go with each other, the data or the network."""

from torch import nn

from members.errors import InputError, error_context
from members.networks import Network
from members.nn.models import parameters_of
from members.training.trainer import Recipe
from members.usercode import split_module
from members.usercode.held import HeldFunction, is_held, is_table
from orchestrator.data import Dataset
from orchestrator.methods import METHODS
from orchestrator.planning.defaults import pretrained
from orchestrator.planning.own_training import check_own_training
from orchestrator.settings import Experiment
from orchestrator.settings.values import CODE_SETTINGS, values_of


def check_workers_have_code(experiment: Experiment) -> None:
    """A Ray worker's `__main__` is its own program. `experiment` must be anchored."""
    if experiment.resources.engine == "local":
        return
    for key in CODE_SETTINGS:
        for name in values_of(experiment, key):
            if is_held(name) and not is_table(name):
                with error_context(key):
                    _ = HeldFunction(name).pickled
            if (parts := split_module(name)) and parts[0] == "__main__":
                raise InputError(
                    f"{key}: Ray's workers cannot import {name}. Give the function itself, or "
                    f'name it as file.py:{parts[1]}; or set resources.engine = "local"'
                )


def check_built_anew(network: Network, model: nn.Module) -> None:
    """Refuse a caller's function that hands out its own layers, which members would share."""
    if network.code and network.code.held:
        others = set(map(id, network.build().parameters()))
        for name, weight in parameters_of(model).items():
            if weight.requires_grad and id(weight) in others:
                raise InputError(
                    f"model.name: {network.code.function} returns the same weight '{name}' each "
                    "time, and each member needs its own: create the layers inside the function, "
                    "or copy them there with copy.deepcopy"
                )


def check_complex(model: nn.Module, recipes: dict[str, Recipe], surface_points: int) -> None:
    """A sampler's noise and a loss surface's plane are defined for real weights."""
    name = next((name for name, one in parameters_of(model).items() if one.is_complex()), None)
    if name and any(recipe.langevin and recipe.langevin.temperature for recipe in recipes.values()):
        raise InputError(
            f"ensemble.methods: the samplers need real weights, and '{name}' is complex"
        )
    if name and surface_points:
        raise InputError(
            f"evaluate.surface_points: must be 0, since the weight '{name}' is complex"
        )


def check_combinations(experiment: Experiment, data: Dataset) -> None:
    methods, resources = experiment.ensemble.methods, experiment.resources
    check_own_training(experiment)
    needs_pretraining = any(METHODS[name].phase.needs_pretraining for name in methods)
    has_start = experiment.train.epochs or experiment.model.checkpoints or experiment.own_training
    if needs_pretraining and not has_start:
        raise InputError(
            "train.epochs: must be 1 or more, unless model.checkpoints are given or every method "
            "is a sampler"
        )
    if experiment.model.checkpoint_prefix is not None and not experiment.model.checkpoints:
        raise InputError("model.checkpoint_prefix: goes with model.checkpoints")
    for method in (name for name in methods if METHODS[name].tempers):
        if not data.rows("validation"):
            raise InputError(f"data.validation_fraction: {method} needs validation rows")
    if experiment.train.beta_nll and not data.has_gaussian_loss:
        raise InputError("train.beta_nll: must be 0 for classes, or with a loss of your own")
    if experiment.evaluate.class_conditional and not data.likelihood.predictive.discrete:
        raise InputError("evaluate.class_conditional: goes with classes or labels, not regression")
    if experiment.model.small_stem and pretrained(experiment):
        raise InputError("model.small_stem: published weights need the network's own stem")
    if experiment.model.lora is not None and not (data.model_files and pretrained(experiment)):
        raise InputError(
            "model.lora: goes with a pretrained hf: model; add adapters to your own network with "
            "peft, in the function that builds it"
        )
    for key in ("evaluate.shifts", "tune.shifts"):
        for shift in (shift for shift in experiment.flat()[key] if shift not in data.SHIFTS):
            if not data.SHIFTS:
                raise InputError(f"{key}: shifts corrupt a folder of images, a known set or text")
            raise InputError(
                f"{key}: {shift} does not corrupt {data.name}; choose from "
                + ", ".join(data.SHIFTS)
            )
    if min(resources.members_per_worker or 1, resources.workers_per_member) > 1:
        raise InputError("resources.members_per_worker: must be 1 if workers_per_member is above 1")
    if data.has_own_collate and resources.workers_per_member > 1:
        raise InputError(
            "resources.workers_per_member: batches from your own collate cannot be cut into parts"
        )
