"""The base class of the estimators: scikit-learn's contract, streaming and saving."""

from typing import Any, Self

from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from machinear.io.files import PathLike
from machinear.runtime.model import Stream
from machinear.tasks.base import Task


class Estimator(BaseEstimator, Task):
    """A task whose `fit` stores the frozen model in `model_`."""

    model_: Any

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """Train on `X`. Clips with the same value in `groups` are held out together for calibration."""
        self.resolve_recipes()
        self.model_ = self.train(self.load(X, y, groups))
        return self

    def save(self, path: PathLike) -> None:
        """Write the fitted model to a ``.ear`` file, atomically."""
        check_is_fitted(self, "model_")
        self.model_.save(path)

    def stream(self, rate_hz: int, **options: Any) -> Stream:
        """Return a stream that predicts from blocks of samples; see `Model.stream`."""
        check_is_fitted(self, "model_")
        return self.model_.stream(rate_hz, **options)
