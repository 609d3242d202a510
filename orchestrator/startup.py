"""The slow imports of a process that is multiswag's own: a command or a worker."""

import gc
import sys
from importlib import import_module


def import_pytorch() -> None:
    """Import PyTorch and pandas, and hide their objects from the garbage collector.

    They live as long as the process. Scanning them would add a second or more to its start and end.
    """
    if "torch" in sys.modules:
        return
    gc.disable()
    try:
        import_module("members")
        gc.freeze()
    finally:
        gc.enable()
