"""The device of a Ray worker."""

import ray
import torch

from members.nn.devices import dedicate_process
from orchestrator.execution.numerics import threads_for


def claim_device(cpus: float) -> torch.device:
    """Set up this worker process, and return its device: a GPU only if Ray has assigned one."""
    torch.set_num_threads(threads_for(cpus))
    dedicate_process()
    if ray.get_gpu_ids() and torch.cuda.is_available():
        torch.backends.cudnn.benchmark = True
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
