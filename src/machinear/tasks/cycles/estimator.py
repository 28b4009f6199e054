"""The cycle model as a scikit-learn estimator."""

from typing import Any

import numpy as np
from sklearn.base import OutlierMixin
from sklearn.utils.validation import check_is_fitted

from machinear.core import Array, InputError, Row
from machinear.io.clips import resolve_clips
from machinear.tasks.cycles.model import NORMAL
from machinear.tasks.cycles.task import Cycles, select_worst_row
from machinear.tasks.estimator import Estimator


class CycleDetector(OutlierMixin, Estimator, Cycles):
    """Learns a machine's cycle from healthy sound, and flags cycles that differ from it.

    `predict_cycles` and `predict_steps` return rows. The other methods give one value for each recording, from its
    worst cycle, with scikit-learn's signs for outliers: 1 is normal, and a low score is anomalous.
    """

    def predict_cycles(self, X: Any) -> list[Row]:
        """Return a row for each cycle in the recordings `X`."""
        check_is_fitted(self, "model_")
        return self.model_.predict(X, rate_hz=self.rate_hz, channel=self.channel)

    def predict_steps(self, X: Any) -> list[Row]:
        """Return a row for each step in the recordings `X`."""
        check_is_fitted(self, "model_")
        return self.model_.select_table("steps").predict(X, rate_hz=self.rate_hz, channel=self.channel)

    def predict(self, X: Any) -> Array:
        """Return 1 for each recording whose cycles are all normal, and -1 for any other or one with no cycle."""
        return np.array([1 if row["label"] == NORMAL else -1 for row in self._find_worst_rows(X)])

    def score_samples(self, X: Any) -> Array:
        """Return minus the score of each recording's worst cycle."""
        return -np.array([row["score"] for row in self._find_worst_rows(X)])

    def decision_function(self, X: Any) -> Array:
        """Return `score_samples` shifted so that an anomalous recording is negative."""
        return self.score_samples(X) + self.model_.threshold

    def score(self, X: Any, y: Any) -> float:
        """Return the area under the ROC curve, for a `y` of 1 and -1 or of labels such as ``"healthy"``."""
        check_is_fitted(self, "model_")
        auc = self.test(self.model_, self.load(X, y)).figures["auc"]
        if auc is None:
            raise InputError("y must hold both healthy and faulty recordings.")
        return auc

    def _find_worst_rows(self, X: Any) -> list[Row]:
        check_is_fitted(self, "model_")
        clips = resolve_clips(X, self.rate_hz)
        cycles = self.find_clip_rows(self.model_, clips)
        return [select_worst_row(rows, clip, self.model_.threshold) for rows, clip in zip(cycles, clips)]
