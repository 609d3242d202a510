"""SWAG, Branch-SWAG and MultiSWAG without Ray. The names exported here are public."""

from members.deploy.predictor import Predictor
from members.errors import MultiswagError
from members.evaluation.calibration import Calibration
from members.inference.mixture import Mixture
from members.likelihoods import gaussian_loss
from members.likelihoods.classification import Prediction
from members.likelihoods.regression_prediction import RegressionPrediction
from members.posteriors.posterior import Posterior
from members.posteriors.swag import SWAG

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
