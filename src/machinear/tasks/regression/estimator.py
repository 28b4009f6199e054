"""The regressor as a scikit-learn estimator."""

from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_is_fitted

from machinear.core import Array
from machinear.tasks.datasets import to_clips
from machinear.tasks.estimator import Estimator
from machinear.tasks.regression.task import Regression


class Regressor(RegressorMixin, Estimator, Regression):
    """Estimates a number for a clip.

    `X` is a list of paths, `Audio` or arrays at `rate_hz`, or a matrix with a clip in each row. Without `y`,
    it is a table with the column `target`.
    """

    def predict(self, X: Any) -> Array:
        """Return each clip's value, NaN with no signal. For rows that may say `unknown`, use ``model_.predict``."""
        return self._predict_columns(X, ["value"])[:, 0]

    def predict_interval(self, X: Any) -> Array:
        """Return the low and high end of each clip's 90% interval, ``(clips, 2)``."""
        return self._predict_columns(X, ["low", "high"])

    def _predict_columns(self, X: Any, columns: list[str]) -> Array:
        check_is_fitted(self, "model_")
        clip_results = self.model_.predict_clip_pieces(to_clips(X, self.rate_hz), self.channel, self.jobs)
        rows = map(self.model_.combine_results, clip_results)
        return np.array([[row[column] for column in columns] for row in rows], float)
