"""MultiSWAG experiments on Ray. The names exported here are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.exporting import export
    from orchestrator.report.comparison import compare
    from orchestrator.search import tune
    from orchestrator.settings import Experiment
    from orchestrator.workflow import run

__all__ = ["Experiment", "compare", "export", "run", "tune"]

_HOMES = {
    "Experiment": "orchestrator.settings",
    "compare": "orchestrator.report.comparison",
    "export": "orchestrator.exporting",
    "run": "orchestrator.workflow",
    "tune": "orchestrator.search",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `multiswag --help` does not wait for PyTorch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
