"""Choose the device of this process, and say why a GPU cannot be used."""

import os
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from members.errors import InputError, error_context

SETTING = "resources.gpus_per_member"
NVIDIA_PCI_ID = "0x10de"
# Wheels for CUDA 13 start at this compute capability, and those for CUDA 12.6 at 5.0.
CUDA_13_CAPABILITY = (7, 5)
WHEELS = "https://download.pytorch.org/whl"

Notify = Callable[[str], None]


def to_stderr(message: str) -> None:
    print(message, file=sys.stderr)


def choose_device(gpus: float | None, note: Notify = to_stderr) -> torch.device:
    """Return the device for that value of `resources.gpus_per_member`."""
    with error_context(SETTING):
        return device_named(None if gpus is None else "cuda" if gpus else "cpu", note)


def driver_device(name: str | None, on_ray: bool) -> torch.device:
    """Return this process's device for `--device`: the CPU, if Ray's workers will predict."""
    with error_context("--device"):
        if on_ray and name not in (None, "cpu", "cuda"):
            raise InputError(f"must be cpu or cuda, since Ray assigns the GPUs; got '{name}'")
        return device_named("cpu" if on_ray else name)


def device_named(name: str | torch.device | None, note: Notify = to_stderr) -> torch.device:
    """Return that device, or raise. Without a name, return a GPU if one works, else the CPU."""
    if name is not None and not re.fullmatch("cpu|cuda(:[0-9]{1,2})?", str(name)):
        raise InputError(f"must be cpu, cuda, or a GPU's number such as cuda:1; got '{name}'")
    if str(name) == "cpu" or (name is None and not machine_has_gpu()):
        return torch.device("cpu")
    index = int(str(name).partition(":")[2]) if ":" in str(name) else None
    if not can_use_gpu(gpu_problem(index), name is not None, note):
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


def can_use_gpu(problem: str, requested: bool, note: Notify) -> bool:
    """Return True if there is no `problem`. Else raise if a GPU was requested, or leave a note."""
    if problem and requested:
        raise InputError(f"a GPU was requested and cannot be used: {problem}")
    if problem:
        note(f"Using CPUs, since the GPU cannot be used: {problem}")
    return not problem


def machine_has_gpu() -> bool:
    """Whether there is a GPU that the user has not hidden, even one that PyTorch cannot see."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    vendors = (path.read_text().strip() for path in Path("/sys/bus/pci/devices").glob("*/vendor"))
    return (
        torch.cuda.device_count() > 0
        or torch.backends.mps.is_available()
        or any(Path("/dev").glob("nvidia[0-9]*"))
        or NVIDIA_PCI_ID in vendors
    )


def gpu_problem(index: int | None = None) -> str:
    """Run one kernel on that GPU, or on the current one. Return why it fails, or ""."""
    if torch.backends.mps.is_available():
        return "multiswag does not use Apple's GPUs"
    if not torch.backends.cuda.is_built():
        return f"PyTorch {torch.__version__} is built without CUDA; install a build with it"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns of the same causes, over many lines.
        try:
            torch.cuda.init()
            if index is not None and index >= (count := torch.cuda.device_count()):
                return f"there is no cuda:{index}, since PyTorch sees {count} GPU(s)"
            torch.ones(1, device="cuda" if index is None else f"cuda:{index}").item()
        except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            return _cause(str(error), index)
    return ""


def _cause(error: str, index: int | None) -> str:
    build = f"PyTorch {torch.__version__}"
    if "no NVIDIA driver" in error:
        return (
            "no NVIDIA driver is found; install one, or in a container pass the GPU through and "
            "put the driver's folder in LD_LIBRARY_PATH"
        )
    if "too old" in error or "driver version is insufficient" in error:
        return (
            f"the NVIDIA driver is too old for {build}, which needs CUDA {torch.version.cuda}; "
            f"update it, or install PyTorch for an older CUDA, such as from {WHEELS}/cu126"
        )
    if "no kernel image" in error:
        major, minor = capability = torch.cuda.get_device_capability(index)
        older = capability < CUDA_13_CAPABILITY
        return (
            f"{build} has no kernels for the {torch.cuda.get_device_name(index)}, of compute "
            f"capability {major}.{minor}; install PyTorch "
            + (f"from {WHEELS}/cu126" if older else "for a newer CUDA")
        )
    if "GPUs are available" in error:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        hint = "" if visible is None else f", and CUDA_VISIBLE_DEVICES is {visible!r}"
        return f"PyTorch sees no GPU{hint}"
    return error.strip().partition("\n")[0]
