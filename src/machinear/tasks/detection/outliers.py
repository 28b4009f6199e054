"""Finding rare, outlying pieces in sound that is meant to be normal."""

import math
import os
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from machinear.core import Array, Context, Row, feedback, format_count
from machinear.tasks.detection.calibration import DEFAULT_FALSE_ALARM_RATE, Calibration
from machinear.tasks.detection.explanation import describe_fault
from machinear.tasks.detection.features import SteadyFeatures
from machinear.tasks.detection.memory_bank import ContextCoverage, MemoryBank, select_evenly

MAX_OUTLIER_FRACTION = 0.04  # Sound that fills more of the training data is a state of the machine.
_STATE_DURATION_S = 60.0  # So is one kind of sound that lasts this long in all: twice what `adapt` needs.
_MIN_OUTLIER_SCORE = 1.3  # Clear of the threshold, so that the tail of normal sound stays in the data.
_SAME_KIND_SIMILARITY = 0.5  # A cosine: deviations within 60 degrees are of one kind.
_RELATED_SIMILARITY = 0.25  # Looser, because the backgrounds of separate recordings differ.
_MIN_PIECE_COUNT = 20  # Fewer pieces cannot show what is rare.
_MAX_REFERENCE_COUNT = 500
_NEIGHBOR_COUNT = 4
_MAX_LISTED_COUNT = 50
_MAX_NOTED_COUNT = 5
_MIN_COLUMN_SCALE_DB = 0.5


class Outlier(NamedTuple):
    """A piece that is unlike the common sound.

    Attributes:
        piece: Its index.
        score: Its score against the common sound.
        change: The difference in words.
        is_state: Whether its kind of sound lasts long enough to be learned as a rare state of the machine.
    """

    piece: int
    score: float
    change: str
    is_state: bool


def find_outliers(
    features: SteadyFeatures,
    values: Array,
    contexts: Sequence[Context],
    piece_s: float,
    max_fraction: float = MAX_OUTLIER_FRACTION,
) -> list[Outlier]:
    """Return, in order of time, the pieces that are anomalous once the pieces most like them are set aside.

    A fault that fills several pieces matches itself, so ordinary cross-validation does not reveal it.

    Args:
        features: The extractor of `values`.
        values: Shape ``(pieces, columns)``.
        contexts: The speed and state of each piece. A rare speed or a named state is not an outlier.
        piece_s: The duration of sound that each piece stands for.
        max_fraction: The largest fraction of the pieces that may be returned.
    """
    if len(values) < _MIN_PIECE_COUNT or not max_fraction:
        return []
    reference = select_evenly(len(values), _MAX_REFERENCE_COUNT)
    memory = MemoryBank.build(features, values[reference], [contexts[index] for index in reference], _NEIGHBOR_COUNT)
    directions = _compute_directions(features, values, reference)
    similarities = directions @ directions[reference].T
    excluded_count = math.ceil(max_fraction * len(reference)) + 1
    mask = similarities < np.partition(similarities, -excluded_count, axis=1)[:, [-excluded_count]]
    comparison = memory.compare(values, contexts, mask)
    residuals = comparison.residuals
    max_count = math.ceil(max_fraction * len(values))
    scores = Calibration.fit(residuals, DEFAULT_FALSE_ALARM_RATE).compute_evidence(residuals)[1]
    inliers = np.argsort(scores)[:-max_count]
    evidence, scores = Calibration.fit(residuals[inliers], DEFAULT_FALSE_ALARM_RATE).compute_evidence(residuals)
    state_counts = Counter(context.state for context in contexts)
    has_common_state = np.array([state_counts[context.state] > 2 * max_count for context in contexts])
    scores = scores * has_common_state * (comparison.coverage == ContextCoverage.KNOWN)
    candidates = np.sort(np.argsort(scores)[-max_count:])
    is_outlier = scores[candidates] > _MIN_OUTLIER_SCORE
    if scores[candidates].min() > 1:
        # Unusual sound is not rare in this data, so the extremes of a common variation belong to the machine.
        common_similarities = similarities[candidates][:, ~np.isin(reference, candidates)]
        is_outlier &= common_similarities.max(axis=1) < _SAME_KIND_SIMILARITY
    outliers = []
    for index in candidates[is_outlier].tolist():
        same_kind_count = np.count_nonzero(directions[candidates] @ directions[index] > _RELATED_SIMILARITY)
        change = describe_fault(memory.aligner, features.split_blocks(values[index]), residuals[index], evidence[index])
        outliers.append(
            Outlier(
                index, round(float(scores[index]), 2), change.text, bool(same_kind_count * piece_s >= _STATE_DURATION_S)
            )
        )
    return outliers


def _compute_directions(features: SteadyFeatures, values: Array, reference: Array) -> Array:
    """Return each piece's deviation from the median as a unit vector, which tells its kind but not its size."""
    points = values[:, : features.width] - np.median(values[reference, : features.width], axis=0)
    features.split_blocks(points).pulse_hz[:] = 0
    points /= np.maximum(np.median(np.abs(points[reference]), axis=0), _MIN_COLUMN_SCALE_DB)
    return points / (np.linalg.norm(points, axis=1, keepdims=True) + 1e-9)


def record_outliers(
    outliers: Sequence[Outlier], locate_piece: Callable[[int], tuple[str | None, float, float]]
) -> dict[str, list[Row]]:
    """Tell the user of `outliers`, and return them as metadata: `outliers` (left out) and `rare_states` (learned).

    Args:
        outliers: The result of `find_outliers`.
        locate_piece: Returns a piece's path, start and end.
    """
    metadata = {}
    for key, is_state in (("outliers", False), ("rare_states", True)):
        selected = [outlier for outlier in outliers if outlier.is_state == is_state]
        worst = sorted(sorted(selected, key=lambda outlier: -outlier.score)[:_MAX_LISTED_COUNT])
        if not worst:
            continue
        metadata[key] = [
            dict(zip(("path", "start", "end"), locate_piece(outlier.piece)), score=outlier.score, change=outlier.change)
            for outlier in worst
        ]
        locations = ", ".join(map(format_location, metadata[key][:_MAX_NOTED_COUNT]))
        outcome = "learned as a rare state, because it lasts a minute or more" if is_state else "left out"
        feedback.note(
            f"Rare sound, unlike the rest, was {outcome}: {format_count(len(selected), 'piece')}, such as {locations}. "
            f"Listen to it, and {'remove it if it is a fault' if is_state else 'adapt to it if it is normal'}."
        )
    return metadata


def format_location(row: Row) -> str:
    """Return an outlier's file name and time."""
    time = f"{row['start']:g}-{row['end']:g} s"
    return f"{os.path.basename(row['path'])} {time}" if row["path"] else time
