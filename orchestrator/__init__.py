"""MultiSWAG experiments on Ray. The names exported here are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.deploy.exporting import export
    from orchestrator.pipeline import run
    from orchestrator.report.comparison import compare
    from orchestrator.report.verdict import verdict
    from orchestrator.search.tuning import tune
    from orchestrator.settings import Experiment
    from orchestrator.studies.running import study
    from orchestrator.studies.winners import run_best

__all__ = ["Experiment", "compare", "export", "run", "run_best", "study", "tune", "verdict"]

_HOMES = {
    "Experiment": "orchestrator.settings",
    "compare": "orchestrator.report.comparison",
    "export": "orchestrator.deploy.exporting",
    "run": "orchestrator.pipeline",
    "run_best": "orchestrator.studies.winners",
    "study": "orchestrator.studies.running",
    "tune": "orchestrator.search.tuning",
    "verdict": "orchestrator.report.verdict",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `multiswag --help` does not wait for PyTorch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
