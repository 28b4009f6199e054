"""The classifier as a scikit-learn estimator, and its features as a transformer."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from machinear.core import Array
from machinear.features.encoder import limit_encoder_band, resolve_encoder
from machinear.io.channels import Channel
from machinear.runtime.piecewise import map_clip_pieces
from machinear.tasks.base import select_recipes
from machinear.tasks.classification.task import RECIPES, Classification
from machinear.tasks.datasets import check_one_per_clip, to_clips
from machinear.tasks.estimator import Estimator
from machinear.tasks.examples import Examples


class Classifier(ClassifierMixin, Estimator, Classification):
    """Predicts the class of a clip.

    `X` is a list of paths, `Audio` or arrays at `rate_hz`, or a matrix with a clip in each row. Without `y`,
    it is a directory with a subdirectory for each class, or a table.
    """

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        self.resolve_recipes()
        data = self.load(X, y, groups)
        self.model_ = self.train(data)
        # The model stores classes as text, and scikit-learn expects the original values in sorted order.
        originals = dict(zip(data.labels, data.labels if y is None else check_one_per_clip(y, data.clips, "labels")))
        classes = np.array([originals[name] for name in self.model_.classes])
        self._class_order = np.argsort(classes)
        self.classes_ = classes[self._class_order]
        return self

    def predict_proba(self, X: Any) -> Array:
        """Return calibrated probabilities, ``(clips, classes)``, in the order of `classes_`."""
        check_is_fitted(self, "model_")
        clip_results = self.model_.predict_clip_pieces(to_clips(X, self.rate_hz), self.channel, self.jobs)
        return np.array(
            [self.model_.pool_results(results).probabilities[self._class_order] for results in clip_results]
        )

    def predict(self, X: Any) -> Array:
        """Return the most probable class of each clip. For rows that may say `unknown`, use ``model_.predict``."""
        indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[indices]


@dataclass(eq=False, repr=False)
class Features(TransformerMixin, BaseEstimator):
    """Transforms each clip to the features of a classifier's recipe, averaged over its pieces.

    `fit` only chooses the band, the channel and the piece length. The arguments are those of `Classifier`.
    """

    recipe: Any = "default"
    _: KW_ONLY
    settings: Mapping[str, Any] | None = None
    encoder: Any = None
    max_hz: float | None = None
    rate_hz: int | None = None
    channel: Channel = None
    jobs: int | None = None

    def fit(self, X: Any, y: Any = None) -> Self:
        [recipe] = select_recipes(RECIPES, [self.recipe], self.settings or {}).values()
        encoder = resolve_encoder(self.encoder)
        clips = to_clips(X, self.rate_hz)
        examples = Examples(clips, piece_s=recipe.piece_s, max_hz=self.max_hz, channel=self.channel, jobs=self.jobs)
        self.piece_s_ = examples.piece_s
        self.channel_ = examples.channel
        self.max_hz_ = recipe.list_bands_hz(examples.rate_hz, examples.top_hz)[-1]
        self.features_ = recipe.features(examples.rate_hz, self.max_hz_)
        self._extractors = [self.features_]
        if encoder:
            self._extractors.append(limit_encoder_band(encoder, self.max_hz_))
        return self

    def transform(self, X: Any) -> Array:
        """Return ``(clips, features)``."""
        check_is_fitted(self, "features_")
        clips = to_clips(X, self.rate_hz)
        clip_values = map_clip_pieces(
            self._extract_features, clips, self.piece_s_, self.max_hz_, self.channel_, self.jobs
        )
        return np.array([np.mean(values, axis=0) for values in clip_values])

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        check_is_fitted(self, "features_")
        return np.array([name for extractor in self._extractors for name in extractor.column_names()], object)

    def _extract_features(self, pieces: Array, rate_hz: int) -> Array:
        return np.hstack([extractor(pieces, rate_hz).reshape(len(pieces), -1) for extractor in self._extractors])
