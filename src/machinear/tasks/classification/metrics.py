"""A classifier's balanced accuracy, its interval, and the warning about scarce classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from machinear.core import Array, format_count

_DRAW_COUNT = 4000  # Posterior draws. They give the interval's ends to about a point.
# A class is scarce if it has both fewer recordings and less audio than this.
_MIN_RECORDING_COUNT = 10
_MIN_DURATION_S = 30.0
_MAX_LISTED_CLASSES = 5  # Keeps the warning readable.


def compute_balanced_accuracy(truth: Array, predicted: Array) -> float:
    """Return the mean recall over the classes in `truth`. Both arguments are ``(pieces,)``."""
    return float(np.mean([np.mean(predicted[truth == label] == label) for label in sorted(set(truth.tolist()))]))


def compute_accuracy_interval(truth: Array, predicted: Array, members: Array) -> tuple[float, float]:
    """Return a 95% interval for the balanced accuracy, from the Jeffreys posterior of each class's recall.

    The errors within one of `members` (a group, recording or block) are correlated, so the number of trials is
    Kish's effective sample size of the members.
    """
    generator = np.random.default_rng(0)
    draws = []
    for label in sorted(set(truth.tolist())):
        sizes = np.unique(members[truth == label], return_counts=True)[1]
        trial_count = sizes.sum() ** 2 / np.square(sizes).sum()
        recall = np.mean(predicted[truth == label] == label)
        draws.append(generator.beta(trial_count * recall + 0.5, trial_count * (1 - recall) + 0.5, _DRAW_COUNT))
    low, high = np.quantile(np.mean(draws, axis=0), [0.025, 0.975]).tolist()
    accuracy = compute_balanced_accuracy(truth, predicted)
    return min(low, accuracy), max(high, accuracy)


def find_scarce_classes(labels: Sequence[str], recordings: Sequence[Any], durations_s: Sequence[float]) -> list[str]:
    """Return a warning if some classes have too little audio to trust. Each argument has one entry for each piece."""
    class_recordings: dict[str, set[Any]] = {}
    class_durations_s: dict[str, float] = {}
    for label, recording, duration_s in zip(labels, recordings, durations_s):
        class_recordings.setdefault(label, set()).add(recording)
        class_durations_s[label] = class_durations_s.get(label, 0.0) + duration_s
    scarce = [
        f"{label!r} ({total_s:.3g} s in {format_count(len(class_recordings[label]), 'recording')})"
        for label, total_s in sorted(class_durations_s.items())
        if len(class_recordings[label]) < _MIN_RECORDING_COUNT and round(total_s, 6) < _MIN_DURATION_S
    ]
    if not scarce:
        return []
    listing = ", ".join(scarce[:_MAX_LISTED_CLASSES])
    if len(scarce) > _MAX_LISTED_CLASSES:
        listing += f" and {len(scarce) - _MAX_LISTED_CLASSES} more"
    return [
        f"There is little sound of {listing}. The model may miss other examples, whatever it scores here. "
        "Record more, on other days or units."
    ]
