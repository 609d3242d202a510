"""Choose the device of this process."""

import torch

from members.errors import InputError


def choose_device(gpus: float | None) -> torch.device:
    if gpus != 0 and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if gpus:
        raise InputError(
            f"resources.gpus_per_member: a member asks for {gpus:g} GPU, and PyTorch finds none on "
            "this machine; set it to 0, or leave it out"
        )
    return torch.device("cpu")
