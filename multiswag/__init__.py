"""Every public name of `members` and `orchestrator`. Ray is loaded only by work that uses it."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from members import (
    SWAG,
    Calibration,
    Mixture,
    MultiswagError,
    Posterior,
    Prediction,
    Predictor,
    RegressionPrediction,
    gaussian_loss,
)
from orchestrator import Experiment, compare, export, run, run_best, study, tune, verdict
from orchestrator.version import __version__

if _TYPE_CHECKING:
    from orchestrator.estimators import MultiSWAGClassifier, MultiSWAGRegressor

__all__ = [
    "SWAG",
    "Calibration",
    "Experiment",
    "Mixture",
    "MultiSWAGClassifier",
    "MultiSWAGRegressor",
    "MultiswagError",
    "Posterior",
    "Prediction",
    "Predictor",
    "RegressionPrediction",
    "__version__",
    "compare",
    "export",
    "gaussian_loss",
    "run",
    "run_best",
    "study",
    "tune",
    "verdict",
]


def __getattr__(name: str) -> _Any:
    """These import their frameworks, which takes seconds, so each is loaded when first named."""
    if name in ("MultiSWAGClassifier", "MultiSWAGRegressor"):
        return getattr(_import_module("orchestrator.estimators"), name)
    if name in ("lightning", "transformers"):
        return _import_module(f"{__name__}.{name}")
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
