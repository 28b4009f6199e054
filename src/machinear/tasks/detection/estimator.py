"""The detector as a scikit-learn estimator."""

from typing import Any

import numpy as np
from sklearn.base import OutlierMixin
from sklearn.metrics import roc_auc_score
from sklearn.utils.validation import check_is_fitted

from machinear.core import Array
from machinear.tasks.datasets import to_clips
from machinear.tasks.detection.data import is_normal
from machinear.tasks.detection.task import Detection
from machinear.tasks.estimator import Estimator


class Detector(OutlierMixin, Estimator, Detection):
    """Learns normal sound, and flags what is unlike it.

    It keeps scikit-learn's signs for outliers: `predict` gives 1 for normal and -1 otherwise, and
    `decision_function` is negative for outliers. A `y` holds the same numbers, or words such as ``"healthy"``.
    """

    @property
    def offset_(self) -> float:
        return -self.model_.threshold

    def score_samples(self, X: Any) -> Array:
        """Return minus each clip's distance from normal."""
        check_is_fitted(self, "model_")
        results_by_clip = self.model_.predict_clip_pieces(to_clips(X, self.rate_hz), self.channel, self.jobs)
        return -np.array([self.model_.combine_results(results)["score"] for results in results_by_clip])

    def decision_function(self, X: Any) -> Array:
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> Array:
        return np.where(self.decision_function(X) < 0, -1, 1)

    def fit_predict(self, X: Any, y: Any = None, **options: Any) -> Array:
        """Learn the clips that `y` calls normal, and judge them all."""
        return self.fit(X, y, **options).predict(X)

    def score(self, X: Any, y: Any) -> float:
        """Return the area under the ROC curve."""
        scores = self.score_samples(X)
        return float(roc_auc_score(is_normal(y, self.normal), scores))
