"""SWAG, Branch-SWAG and MultiSWAG without Ray. The names exported here are public."""

import sys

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

# Earlier versions' pickles, and warning filters, name these modules by their old paths.
_MOVED = {
    "branching": "nn.branching",
    "calibration": "evaluation.calibration",
    "mixture": "inference.mixture",
    "moments": "posteriors.moments",
    "posterior": "posteriors.posterior",
    "prediction": "likelihoods.classification",
    "predictor": "deploy.predictor",
    "preprocessing": "data.preprocessing",
    "preprocessing.tables": "data.preprocessing.tables",
    "regression": "likelihoods.regression",
    "splitting": "nn.splitting",
    "swag": "posteriors.swag",
}
for _old, _new in _MOVED.items():
    globals()[_old] = sys.modules[f"members.{_old}"] = sys.modules[f"members.{_new}"]
