"""SWAG, Branch-SWAG and MultiSWAG without Ray. The names exported here are public."""

from members.calibration import Calibration
from members.errors import MultiswagError
from members.likelihoods import gaussian_loss
from members.mixture import Mixture
from members.posterior import Posterior
from members.prediction import Prediction
from members.predictor import Predictor
from members.regression import RegressionPrediction
from members.swag import SWAG

__all__ = [
    "SWAG",
    "Calibration",
    "Mixture",
    "MultiswagError",
    "Posterior",
    "Prediction",
    "Predictor",
    "RegressionPrediction",
    "gaussian_loss",
]
