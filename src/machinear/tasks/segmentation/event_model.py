"""Classifiers of one whole event.

Each takes band levels in dB, ``(frames + 2 * CONTEXT, bands)``, and the tagger's log probability of each class,
and returns the probability of each class.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from machinear.core import Array
from machinear.dsp.spectra import average_time_slices
from machinear.runtime.archive import require
from machinear.tasks.segmentation.tagging import log_softmax

CONTEXT = 7
"""Frames before and after an event that its classifier also receives."""

LOG_POWER_PER_DB = np.float32(np.log(10) / 10)
"""Converts dB to the natural logarithm of power."""

_PEAK_OFFSETS = np.arange(2 * CONTEXT + 1)
# Sums the frames around a peak into nine slices, finest at the peak.
_PEAK_POOLING = np.repeat(np.eye(9, dtype=np.float32), [3, 2, 1, 1, 1, 1, 1, 2, 3], axis=1)
_SCALAR_REPEATS = 16  # Scalar features are repeated, or the spectra would outweigh them.


@dataclass(frozen=True, eq=False)
class EventClassifier:
    """The fields that both classifiers share.

    Attributes:
        max_frames: Later frames of an event are ignored, which bounds memory if it never ends.
        tagger_weight: The weight of the tagger's log probabilities in the logits.
    """

    stored_names: ClassVar = {"max_frames": "longest", "tagger_weight": "vote"}
    max_frames: int
    tagger_weight: float

    def __post_init__(self) -> None:
        require(1 <= self.max_frames <= 1 << 20, f"max_frames must be from 1 to {1 << 20}, got {self.max_frames}")


@dataclass(frozen=True, eq=False)
class LinearClassifier(EventClassifier):
    """Logistic regression on level statistics and log duration. Only format 1 model files contain it."""

    tag: ClassVar[str] = "Namer"
    weights: Array
    biases: Array

    def __call__(self, levels: Array, tagger_log_p: Array) -> Array:
        event = levels[CONTEXT:-CONTEXT]
        logits = np.concatenate([*_summarize_levels(event), [math.log(len(event))]]) @ self.weights + self.biases
        return np.exp(log_softmax(logits + self.tagger_weight * tagger_log_p))


@dataclass(frozen=True, eq=False)
class KernelClassifier(EventClassifier):
    """Kernel ridge regression with a Gaussian kernel, on a projection of `extract_event_features`.

    Attributes:
        floor: The median background power in each band.
        centre: The mean feature vector.
        axes: The projection, shape ``(features, dimensions)``.
        exemplars: The projected training events.
        weights: Shape ``(exemplars, classes)``.
    """

    tag: ClassVar[str] = "KernelClassifier"
    floor: Array
    centre: Array
    axes: Array
    exemplars: Array
    weights: Array

    @cached_property
    def _squared_norms(self) -> Array:
        return np.square(self.exemplars).sum(axis=1)

    def __call__(self, levels: Array, tagger_log_p: Array) -> Array:
        point = (extract_event_features(levels, self.floor) - self.centre) @ self.axes
        distances = np.maximum(self._squared_norms - self.exemplars @ (2 * point) + point @ point, 0)
        return np.exp(log_softmax(np.exp(-distances) @ self.weights + self.tagger_weight * tagger_log_p))


def extract_event_features(levels: Array, floor: Array) -> Array:
    """Return an event's level statistics, its timing, and the frames around the peak of each half.

    Peak-aligned frames are insensitive to errors in the event's boundaries, and keep a transient sharp.

    Args:
        levels: In dB, shape ``(frames + 2 * CONTEXT, bands)``.
        floor: The power that is added to each band, so that differences below the background do not count.
    """
    power = np.exp(levels * LOG_POWER_PER_DB) + floor
    event = np.log(power[CONTEXT:-CONTEXT]) / LOG_POWER_PER_DB
    frame_count = len(event)
    loudness = event.sum(axis=1)
    half = max(1, frame_count // 2)
    first_peak = int(loudness[:half].argmax())
    second_peak = frame_count - half + int(loudness[-half:].argmax())
    peaks = np.log(_PEAK_POOLING @ power[np.add.outer([first_peak, second_peak], _PEAK_OFFSETS)]) / LOG_POWER_PER_DB
    quantiles = np.sort(event, axis=0)[[round(fraction * (frame_count - 1)) for fraction in (0.5, 0.75, 0.9)]]
    timing = np.repeat([10 * math.log(frame_count), 10 * math.log(1 + second_peak - first_peak)], _SCALAR_REPEATS)
    return np.concatenate([*_summarize_levels(event), peaks.ravel(), quantiles.ravel(), timing], dtype=np.float32)


def _summarize_levels(event: Array) -> list[Array]:
    """Return each band's mean in each quarter of the event, its maximum and its standard deviation."""
    return [average_time_slices(event, 4).ravel(), event.max(axis=0), event.std(axis=0)]
