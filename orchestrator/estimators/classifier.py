"""MultiSWAG for classes, as a scikit-learn estimator."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d

from members.data.preprocessing.cells import parsed, texts
from members.data.preprocessing.columns import Text
from members.data.preprocessing.numbers import UNKNOWN
from members.errors import InputError
from orchestrator.estimators.base import MultiSWAGEstimator


class MultiSWAGClassifier(ClassifierMixin, MultiSWAGEstimator):
    """Classifies the rows of a DataFrame or an array, and says how sure it is.

    It has the parameters and attributes of `MultiSWAGRegressor`, and `classes_`.
    """

    def _targets(self, y: Any, fitting: bool) -> tuple[str, NDArray[Any]]:
        labels = column_or_1d(y, warn=True)
        check_array(labels, dtype=None, ensure_2d=False, input_name="y")
        check_classification_targets(labels)
        if fitting:
            self.classes_ = np.unique(labels)
            if len(self.classes_) < 2:
                raise InputError("y has only one class, and two are needed")
        return "classification", labels[:, None]

    def predict(self, X: Any) -> NDArray[Any]:
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Return each row's probabilities, in the order of `classes_`."""
        return self._by_class(self.predict_distribution(X).mean.numpy())

    def predict_set(self, X: Any) -> NDArray[np.bool_]:
        """Mark the `classes_` in each row's conformal set, which has the true one at `coverage`."""
        prediction, calibration = self.predict_distribution(X), self.predictor_.calibration
        if not calibration or (sets := calibration.conformal_set(prediction)) is None:
            raise self._too_few_rows()
        return self._by_class(sets.numpy())

    def _labelled(self, table: pd.DataFrame, values: NDArray[Any]) -> pd.DataFrame:
        """Write each class under a name that a run reads as itself, and as no other."""
        if (codes := pd.Index(self.classes_).get_indexer(pd.Index(values[:, 0]))).min() < 0:
            raise InputError(f"y has the class '{values[codes.argmin(), 0]}', which fit lacked")
        return super()._labelled(table, np.array(self._class_names)[codes, None])

    @property
    def _class_names(self) -> list[str]:
        """The labels as text, or numbered names if a table would confuse them, as "1" and "01"."""
        names = texts(pd.Series(self.classes_.astype(str)))
        numbers = pd.Series(parsed(names)[0]).dropna()
        is_clear = names.is_unique and numbers.is_unique and not names.isin(UNKNOWN).any()
        return names.tolist() if is_clear else [f"class {at}" for at in range(len(names))]

    def _by_class(self, columns: NDArray[Any]) -> NDArray[Any]:
        """Order the predictor's columns as `classes_`. A class with no usable row gets zeros."""
        at = Text("", self.predictor_.classes, complete=True).codes(pd.Series(self._class_names))
        return columns[:, at] * (at >= 0)
