"""Checks that a network is fully described by its stored parameters and buffers."""

import torch
from torch import nn

from members.errors import InputError
from members.files import checksum
from members.nn.models import SHARED, check_sized, state_of


def check_storable(model: nn.Module) -> None:
    """Refuse a network whose weights cannot be written to a file."""
    check_sized(model)
    for name, tensor in state_of(model).items():
        if tensor.layout != torch.strided:
            raise InputError(
                f"'{name}' is a sparse tensor, which cannot be stored; make it dense, or if it "
                "never changes, register it as a buffer with persistent=False"
            )


def check_modes_keep_weights(model: nn.Module) -> None:
    """Raise if `train()` or `eval()` changes a weight, as LoRA layers that merge do."""
    if all(type(module).train is nn.Module.train for module in model.modules()):
        return
    modes = {module: module.training for module in model.modules()}
    trained = {weight: weight.requires_grad for weight in model.parameters()}
    weights = {name: one for name, one in model.named_parameters() if not hasattr(one, SHARED)}
    # Checksums, since a copy would double a large network's memory.
    before, training = {name: checksum({name: weights[name]}) for name in weights}, model.training
    model.train(not training)
    changed = [name for name in weights if checksum({name: weights[name]}) != before[name]]
    model.train(training)
    for module, mode in modes.items():
        module.training = mode
    for weight, requires_grad in trained.items():
        weight.requires_grad_(requires_grad)
    if changed:
        raise InputError(
            f"switching between train() and eval() changes '{changed[0]}', so drawn weights would "
            "be misread; turn that off, as merge_weights=False does for LoRA layers"
        )
