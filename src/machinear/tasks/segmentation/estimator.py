"""The segmenter as a scikit-learn estimator."""

from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from machinear.core import Array, Segment
from machinear.io.clips import resolve_clips
from machinear.tasks.estimator import Estimator
from machinear.tasks.segmentation.metrics import rows_to_events
from machinear.tasks.segmentation.task import Segmentation


class Segmenter(Estimator, Segmentation):
    """Learns to find and name events from recordings `X` and one list of segments for each, or from label files."""

    @property
    def classes_(self) -> Array:
        return np.array(self.model_.classes)

    def predict(self, X: Any) -> list[list[Segment]]:
        """Return the events in each recording of `X`. ``model_.predict`` returns them as rows, with scores."""
        check_is_fitted(self, "model_")
        return [
            rows_to_events(self.model_.predict_clips([clip], self.channel, None))
            for clip in resolve_clips(X, self.rate_hz)
        ]

    def score(self, X: Any, y: Any = None) -> float:
        """Return the event F1 on the labelled parts of `X`."""
        check_is_fitted(self, "model_")
        return self.test(self.model_, self.load(X, y)).figures["event_f1"]
