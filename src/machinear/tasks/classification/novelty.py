"""Checks for input outside the training distribution: another sound, a new condition, or a new speed or state."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from machinear.core import Array, Context
from machinear.core.causes import Cause
from machinear.features.spectral import SpectralFeatures
from machinear.runtime.archive import require
from machinear.runtime.numerics import compute_squared_distances
from machinear.tasks.classification.heads import get_state_key

OTHER_SOUND_DESCRIPTION = "unlike the machine that was learned"
MIN_RESIDUAL = 1e-6  # Keeps the logarithm of a reconstruction residual finite.
_FULL_NOVELTY_RATIO = 1.4  # A residual this many times the threshold is certainly from a new condition.
_PRIOR_TRIAL_COUNT = 4  # The prior is that a model transfers to three new conditions in four.
_SPEED_MARGIN = 1.15  # The ratio by which a speed may lie outside the learned range.


@dataclass(frozen=True, eq=False)
class OutOfDistributionCheck:
    """Distinguishes the learned machine from other sounds, by spectral shape and tonality.

    Attributes:
        prototypes: Typical spectral shapes of the training audio, ``(count, bands)`` in dB.
        limit_db: The maximum RMS distance from the nearest prototype.
        min_detail_db: The minimum fine structure. Audio with less is featureless noise.
        loudness_weight: The fraction of a change in overall level that counts, since a microphone may be moved.
    """

    tag: ClassVar[str] = "Familiarity"
    stored_names: ClassVar = {"prototypes": "outlines", "min_detail_db": "least_detail_db"}
    prototypes: Array
    limit_db: float
    min_detail_db: float
    loudness_weight: float = 0.25

    def compute_shapes(self, views: SpectralFeatures, values: Array) -> Array:
        levels_db = values[:, views.columns["level"]].astype(float)
        return levels_db - (1 - self.loudness_weight) / levels_db.shape[1] * levels_db.sum(axis=1, keepdims=True)

    def compute_distance_db(self, views: SpectralFeatures, values: Array) -> Array:
        distances = compute_squared_distances(self.compute_shapes(views, values), self.prototypes)
        return np.sqrt(distances.min(axis=1) / self.prototypes.shape[1])

    @staticmethod
    def compute_detail_db(views: SpectralFeatures, values: Array) -> Array:
        # The lowest quarter of the bands have few bins, so even noise is uneven there.
        detail_db = values[:, views.columns["detail"]]
        return detail_db[:, detail_db.shape[1] // 4 :].std(axis=1)

    def is_in_distribution(self, views: SpectralFeatures, values: Array) -> Array:
        """Return a boolean for each row of `values`, which starts with the columns of `views`."""
        is_near = self.compute_distance_db(views, values) <= self.limit_db
        return is_near & (self.compute_detail_db(views, values) >= self.min_detail_db)


@dataclass(frozen=True, eq=False)
class ConditionNovelty:
    """Lowers the confidence for audio from a new condition: another day, load, unit or microphone.

    However many clips a condition has, it is one trial of whether the model transfers to the next. Confidence in a
    new condition is therefore limited by Laplace's rule of succession.

    Attributes:
        center, scale: Standardise the features, ``(features,)``.
        basis: The principal subspace of the standardised training features, ``(features, rank)``.
        threshold: The 90th percentile of the residual from `basis`, over held-out pieces of known conditions.
        condition_counts: The number of groups of each class.
        failure_rate: The fraction of confident predictions that were wrong in novel held-out groups.
    """

    tag: ClassVar[str] = "Novelty"
    stored_names: ClassVar = {
        "center": "centre",
        "scale": "spread",
        "threshold": "limit",
        "condition_counts": "conditions",
        "failure_rate": "failures",
    }
    center: Array
    scale: Array
    basis: Array
    threshold: float
    condition_counts: tuple[int, ...]
    failure_rate: float = 0.0

    def __post_init__(self) -> None:
        require(
            self.threshold > 0 and min(self.condition_counts) > 0 and 0 <= self.failure_rate < 0.5,
            "a novelty check needs a positive threshold, positive condition counts and a failure rate in [0, 0.5)",
        )

    def compute_residuals(self, values: Array) -> Array:
        """Return each piece's squared distance from the subspace."""
        standardized = (values - self.center) / self.scale
        explained = np.square(standardized @ self.basis).sum(axis=1)
        return np.maximum(np.square(standardized).sum(axis=1) - explained, MIN_RESIDUAL)

    def compute_novelty(self, values: Array) -> Array:
        """Return 0 for each piece of a known condition, rising to 1 for one that is certainly new."""
        return (np.log(self.compute_residuals(values) / self.threshold) / np.log(_FULL_NOVELTY_RATIO)).clip(0, 1)

    def limit_confidence(self, probabilities: Array, values: Array) -> Array:
        novelties = self.compute_novelty(values)
        if not novelties.any():
            return probabilities
        top_two_classes = probabilities.argsort(axis=1)[:, -2:]
        trial_counts = (np.array(self.condition_counts)[top_two_classes] - 1).sum(axis=1)
        failure_rates = (self.failure_rate * trial_counts + 1) / (trial_counts + _PRIOR_TRIAL_COUNT)
        return smooth_probabilities(probabilities, novelties * failure_rates)


def smooth_probabilities(probabilities: Array, fractions: Array) -> Array:
    """Move `fractions`, ``(pieces,)``, of each probability to the other classes, in equal parts."""
    return probabilities + fractions[:, None] * ((1 - probabilities) / (probabilities.shape[-1] - 1) - probabilities)


@dataclass(frozen=True)
class OperatingRange:
    """The learned states, each as ``(state, min rpm, max rpm)``. The state "" is any, and 0 rpm is no speed."""

    tag: ClassVar[str] = "OperatingRange"
    states: tuple[tuple[str, float, float], ...]

    def to_card(self) -> dict[str, Any]:
        speeds = {state: [round(low), round(high)] for state, low, high in self.states}
        card = {"rpm": speeds[""] if speeds[""][1] else None, "states": list(filter(None, speeds))}
        return {name: value for name, value in card.items() if value}

    def check_context(self, context: Context) -> tuple[Cause, str] | None:
        """Return the cause and a description if `context` is outside the range."""
        speeds = {state: (low, high) for state, low, high in self.states}
        state = get_state_key(context)
        if state and state not in speeds and len(speeds) > 1:
            return Cause.NEW_STATE, f"the state {context.state!r} was not learned"
        low, high = speeds.get(state) or speeds[""]
        if high and context.rpm is not None and not low / _SPEED_MARGIN <= context.rpm <= high * _SPEED_MARGIN:
            learned = f"{low:.0f} to {high:.0f}" if round(high) > round(low) else f"{low:.0f}"
            return Cause.NEW_SPEED, f"{context.rpm:.0f} rpm is far from the {learned} rpm that was learned"
        return None
