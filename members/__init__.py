"""SWAG, Branch-SWAG and MultiSWAG in PyTorch alone. The names exported here are public."""

from members.errors import MultiswagError
from members.mixture import Mixture
from members.posterior import Posterior
from members.prediction import Prediction
from members.swag import SWAG

__all__ = ["SWAG", "Mixture", "MultiswagError", "Posterior", "Prediction"]
