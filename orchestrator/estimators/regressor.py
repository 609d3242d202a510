"""MultiSWAG for quantities, as a scikit-learn estimator."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_array

from orchestrator.estimators.base import MultiSWAGEstimator


class MultiSWAGRegressor(MultiOutputMixin, RegressorMixin, MultiSWAGEstimator):
    """Predicts a distribution for each row of a DataFrame or an array.

    X may have text columns, dates and empty cells, and y several targets with gaps in some. A
    parameter that is None is chosen from the data.

    Args:
        members: The networks that are trained independently.
        method: Any of a run's methods, such as "deep_ensemble" or "multiswag_temp".
        epochs: The epochs of pretraining.
        learning_rate: The first learning rate.
        weight_decay: The strength of the prior on the weights.
        coverage: The share of targets that conformal sets and intervals are to contain.
        settings: Any others of an experiment, by dotted key, as in {"data.group": "school"}.
        address: A Ray cluster to train on. Without one, all work runs in this process.
        random_state: The seed of the validation split, the weights and the draws.
        verbose: Whether to print the run's notes and progress.

    Attributes:
        predictor_: The `Predictor`.
        experiment_: The `Experiment`, with every default and choice filled in.
        notes_: Remarks on the data, such as the columns that were left out.
    """

    def _targets(self, y: Any, fitting: bool) -> tuple[str, NDArray[Any]]:
        is_several = np.asarray(y).shape[1:] > (1,)
        gaps = "allow-nan" if is_several else True
        values = check_array(
            y, dtype=np.float64, ensure_2d=False, ensure_all_finite=gaps, input_name="y"
        )
        return "regression", values.reshape(len(values), -1)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return each row's mean, and with `return_std` also its standard deviation."""
        found = self.predict_distribution(X)
        return (found.mean.numpy(), found.std.numpy()) if return_std else found.mean.numpy()

    def predict_interval(self, X: Any, conformal: bool = True) -> NDArray[np.float64]:
        """Return a lower and an upper bound, along the last axis, at `coverage`.

        They are calibrated on held-out rows if `conformal`, and else plain quantiles. A row that
        `outside_training` marks has wider ones, or NaN.
        """
        found, calibration = self.predict_distribution(X), self.predictor_.calibration
        if not conformal:
            tail = (1 - self.experiment_.evaluate.coverage) / 2
            return np.stack([found.quantile(tail), found.quantile(1 - tail)], axis=-1)
        if not calibration or not (ends := calibration.conformal_interval(found)):
            raise self._too_few_rows()
        return np.stack(ends, axis=-1)
