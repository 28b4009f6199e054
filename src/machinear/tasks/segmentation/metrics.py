"""Agreement between predicted and true events: by event, by time, and by the robot actuation paper's areas."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from machinear.core import Row, Segment

type Comparison = tuple[Sequence[Segment], Sequence[Segment], float]
"""The true events, predicted events and duration in seconds of one span. Each list is sorted, without overlaps."""


class Overlap(NamedTuple):
    """A true and a predicted event that intersect for `duration_s`."""

    true: Segment
    predicted: Segment
    duration_s: float

    @property
    def is_match(self) -> bool:
        """Whether the intersection over union exceeds one half, so that no event can match two others."""
        union_s = max(self.true.end_s, self.predicted.end_s) - min(self.true.start_s, self.predicted.start_s)
        return 2 * self.duration_s > union_s


def rows_to_events(rows: Iterable[Row]) -> list[Segment]:
    return [Segment(row["start"], row["end"], row["label"]) for row in rows]


def iter_overlaps(truth: Sequence[Segment], predictions: Sequence[Segment]) -> Iterator[Overlap]:
    """Yield each intersecting pair of two sorted event lists, regardless of label."""
    true_index = predicted_index = 0
    while true_index < len(truth) and predicted_index < len(predictions):
        true = truth[true_index]
        predicted = predictions[predicted_index]
        duration_s = min(true.end_s, predicted.end_s) - max(true.start_s, predicted.start_s)
        if duration_s > 0:
            yield Overlap(true, predicted, duration_s)
        if true.end_s <= predicted.end_s:
            true_index += 1
        else:
            predicted_index += 1


def compute_edit_distance(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the Levenshtein distance, by the bit-parallel algorithm of Myers (1999)."""
    label_masks: dict[str, int] = defaultdict(int)
    for index, label in enumerate(first):
        label_masks[label] |= 1 << index
    all_bits = (1 << len(first)) - 1
    vertical_plus = all_bits
    vertical_minus = 0
    for label in second:
        matches = label_masks[label] | vertical_minus
        diagonal_zero = (((matches & vertical_plus) + vertical_plus) ^ vertical_plus) | matches
        horizontal_plus = (vertical_minus | ~(diagonal_zero | vertical_plus)) << 1 | 1
        horizontal_minus = (diagonal_zero & vertical_plus) << 1
        vertical_plus = (horizontal_minus | ~(diagonal_zero | horizontal_plus)) & all_bits
        vertical_minus = diagonal_zero & horizontal_plus & all_bits
    return len(second) + vertical_plus.bit_count() - vertical_minus.bit_count()


def compute_event_scores(comparisons: Sequence[Comparison]) -> dict[str, Any]:
    """Return the metrics over all classes, and for each under ``"classes"``. docs/segmenting.md defines them."""
    truth: list[Segment] = []
    predictions: list[Segment] = []
    overlaps: list[Overlap] = []
    edit_count = 0
    for true, predicted, _ in comparisons:
        truth += true
        predictions += predicted
        overlaps += [pair for pair in iter_overlaps(true, predicted) if pair.true.label == pair.predicted.label]
        edit_count += compute_edit_distance([event.label for event in true], [event.label for event in predicted])
    total_s = sum(duration_s for *_, duration_s in comparisons)
    classes = {
        label: _compute_metrics(
            [event for event in truth if event.label == label],
            [event for event in predictions if event.label == label],
            [pair for pair in overlaps if pair.true.label == label],
            total_s,
        )
        for label in sorted({event.label for event in truth + predictions})
    }
    overall = _compute_metrics(truth, predictions, overlaps, total_s)
    return overall | {"sequence_error": edit_count / max(1, len(truth)), "seconds": total_s, "classes": classes}


def _compute_fraction(part: float, total: float) -> float:
    return min(1.0, max(0.0, part / total)) if total else 0.0


def _compute_metrics(
    truth: list[Segment], predictions: list[Segment], overlaps: list[Overlap], total_s: float
) -> dict[str, Any]:
    matches = [pair for pair in overlaps if pair.is_match]
    errors_s = [(true.start_s - predicted.start_s, true.end_s - predicted.end_s) for true, predicted, _ in matches]
    true_s = sum(event.end_s - event.start_s for event in truth)
    predicted_s = sum(event.end_s - event.start_s for event in predictions)
    correct_s = sum(pair.duration_s for pair in overlaps)
    time_recall = _compute_fraction(correct_s, true_s)
    false_positive_area = _compute_fraction(predicted_s - correct_s, total_s)
    false_negative_area = _compute_fraction(true_s - correct_s, total_s)
    return {
        "true_events": len(truth),
        "found_events": len(predictions),
        "event_f1": _compute_fraction(2 * len(matches), len(truth) + len(predictions)),
        "event_precision": _compute_fraction(len(matches), len(predictions)),
        "event_recall": _compute_fraction(len(matches), len(truth)),
        "boundary_error_s": float(np.abs(errors_s).mean()) if errors_s else None,
        "time_f1": _compute_fraction(2 * correct_s, true_s + predicted_s),
        "time_precision": _compute_fraction(correct_s, predicted_s),
        "time_recall": time_recall,
        "overlap_area": time_recall,
        "false_positive_area": false_positive_area,
        "false_negative_area": false_negative_area,
        "paper_f1": _compute_fraction(2 * time_recall, 2 * time_recall + false_positive_area + false_negative_area),
    }
