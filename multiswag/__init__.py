"""Every public name of `members` and `orchestrator`. Ray is loaded only by work that uses it."""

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
from orchestrator import Experiment, compare, export, run, tune
from orchestrator.version import __version__

__all__ = [
    "SWAG",
    "Calibration",
    "Experiment",
    "Mixture",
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
    "tune",
]
