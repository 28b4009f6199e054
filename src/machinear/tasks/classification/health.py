"""Training of the detectors that stop a classifier from calling an unseen fault healthy."""

import math
from dataclasses import replace

import numpy as np

from machinear.core import Array
from machinear.tasks.classification.checked_model import CheckedClassifier
from machinear.tasks.classification.model import ClassifierModel
from machinear.tasks.detection.base import ANOMALOUS, DetectionResult
from machinear.tasks.detection.fitting import MIN_PIECE_COUNT, DetectorData
from machinear.tasks.detection.memory_bank import select_evenly
from machinear.tasks.detection.model import NormalDetector
from machinear.tasks.examples import Examples

_MIN_GROUP_COUNT = 3  # With this many healthy groups, their differences can calibrate the threshold.
_MAX_FAULT_SAMPLE_SIZE = 80  # Pieces. Enough to estimate the fraction of known faults that pass.
_MAX_MISSED_FRACTION = 0.1  # Of the known faults, as the cost of accepting new healthy conditions.
_MIN_BAND_RATIO = 1.1  # A band that is less than this much wider does not need a second detector.


def add_detectors(
    model: ClassifierModel, examples: Examples, labels: Array, groups: Array, seed: int, train_mask: Array | None = None
) -> ClassifierModel:
    """Return `model` with a detector of its healthy classes for the whole band, where an unseen fault may lie.

    Args:
        model: A classifier with healthy classes.
        examples: The pieces.
        labels, groups: ``(pieces,)``.
        seed: Seeds the detectors.
        train_mask: The training pieces of a fold. Without it the model is final and may meet other recorders, so it
            also gets a detector for its own band.
    """
    is_healthy = np.isin(labels, model.healthy)
    is_training = np.ones(len(labels), bool) if train_mask is None else train_mask
    healthy_indices = np.flatnonzero(is_training & is_healthy)
    if len(healthy_indices) < MIN_PIECE_COUNT:
        warning = (
            f"With under {MIN_PIECE_COUNT} healthy pieces it cannot train a detector, "
            "and may call an unseen fault healthy."
        )
        return replace(model, metadata=model.metadata | {"warnings": [*model.metadata["warnings"], warning]})
    bands_hz = [model.max_hz]
    if _MIN_BAND_RATIO * model.max_hz < examples.top_hz:
        bands_hz = [math.inf, model.max_hz] if train_mask is None else [math.inf]
    fault_indices = np.flatnonzero(is_training & ~is_healthy)
    detectors = [_fit_detector(examples, groups, max_hz, healthy_indices, fault_indices, seed) for max_hz in bands_hz]
    return CheckedClassifier.from_classifier(model, tuple(detectors))


def detect_examples(detector: NormalDetector, examples: Examples, indices: Array) -> list[DetectionResult]:
    """Return the detector's results for the pieces at `indices`, from cached features."""
    values = examples.extract_features(detector.extractors[0])[indices]
    return detector.predict_from_features(values, [examples.pieces[index].context for index in indices])


def _fit_detector(
    examples: Examples, groups: Array, max_hz: float, healthy_indices: Array, fault_indices: Array, seed: int
) -> NormalDetector:
    """With few healthy groups, calibrate on their differences, unless known faults would then pass as normal."""
    data = DetectorData(examples, groups, max_hz)
    default_group_count = data.groups_to_hold_out
    if not _MIN_GROUP_COUNT <= len(set(groups[healthy_indices].tolist())) < default_group_count:
        return data.fit(healthy_indices, seed=seed).model
    fault_sample = fault_indices[select_evenly(len(fault_indices), _MAX_FAULT_SAMPLE_SIZE)]

    def fit_and_count_misses(groups_to_hold_out: int) -> tuple[NormalDetector, int]:
        data.groups_to_hold_out = groups_to_hold_out
        detector = data.fit(healthy_indices, seed=seed).model
        return detector, sum(result.label != ANOMALOUS for result in detect_examples(detector, examples, fault_sample))

    max_miss_count = _MAX_MISSED_FRACTION * len(fault_sample)
    lenient, lenient_miss_count = fit_and_count_misses(_MIN_GROUP_COUNT)
    if lenient_miss_count <= max_miss_count:
        return lenient
    strict, strict_miss_count = fit_and_count_misses(default_group_count)
    return lenient if lenient_miss_count - strict_miss_count <= max_miss_count else strict
