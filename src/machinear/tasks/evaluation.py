"""Cross-validation steps that piece-based tasks share: the fold loop, data checks and learning curves."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from machinear.core import Array, Row, feedback
from machinear.io.channels import Channel
from machinear.runtime.piecewise import PieceModel
from machinear.tasks.base import Table
from machinear.tasks.datasets import LabelledClips
from machinear.tasks.examples import Examples, RecordingFormat
from machinear.tasks.splits import Split

type FoldPredictor = Callable[[Array, Array], dict[int, Row]]
"""Takes a mask of training pieces and the indices of test pieces, and returns a row for those it can predict."""

GENERALIZATION_CAVEAT = (
    "Clips cut from one take cannot prove that the model holds on another day, load or microphone; "
    "for that, give a table with a group column."
)
LEARNING_CURVE_HELP = "Also evaluate with fractions of the training data, to show how much is enough."
_CURVE_FRACTIONS = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2)  # Together they cost about one more evaluation.
_MIN_PIECES_PER_STRATUM = 2  # Calibration must hold one out.
_MIN_PADDING_AUC = 0.65  # The silent fraction alone must identify a class clearly better than chance (0.5).


def predict_held_out(examples: Examples, split: Split, predict: FoldPredictor, title: str) -> tuple[list[Row], Array]:
    """Call `predict` for each fold, under the progress title `title`.

    Returns:
        The rows in piece order, with `path`, `start`, `end` and `fold`; and the index of each row's piece.
    """
    folds = list(split.iter_folds())
    indexed_rows = []
    for name, train_mask, test_mask in feedback.track_progress(folds, title, len(folds)):
        with feedback.use_listener(feedback.Collector()):
            predictions = predict(train_mask, np.flatnonzero(test_mask))
        for index, row in predictions.items():
            clip = examples.get_piece_clip(index)
            location = {"path": clip.path, "start": clip.start_s, "end": clip.end_s}
            indexed_rows.append((index, location | row | {"fold": name}))
    indexed_rows.sort(key=lambda entry: entry[0])
    return [row for _, row in indexed_rows], np.array([index for index, _ in indexed_rows], int)


def predict_labelled_clips(
    model: PieceModel, data: LabelledClips, truths: Sequence[Any], channel: Channel, jobs: int | None
) -> list[Row]:
    """Return a trained model's row for each readable piece of `data`, with its `group` and its entry of `truths`."""
    from machinear.runtime.batch import predict  # Deferred, because `train` does not need it.

    clips = [
        replace(clip, row=(clip.row or {}) | {"truth": truth, "group": group})
        for clip, truth, group in zip(data.clips, truths, data.groups)
    ]
    rows = predict(model, clips, channel=channel, every_s=model.piece_s, jobs=jobs)
    return [row for row in rows if "problem" not in row]


def describe_split(split: Split) -> str:
    """Return the sentence for `Evaluation.held_out`."""
    sentence = f"Held out {split.describe()}."
    return f"{sentence} {GENERALIZATION_CAVEAT}" if split.unit in ("recordings", "blocks in time") else sentence


def transfer_split(split: Split, source: Examples, target: Examples) -> Split:
    """Give each piece of `target` the fold of the `source` piece that contains its midpoint."""
    if target.pieces == source.pieces:
        return split
    clip_span_s = 2 + max(piece.end_s for piece in source.pieces)
    starts = np.array([piece.clip * clip_span_s + piece.start_s for piece in source.pieces])
    midpoints = [piece.clip * clip_span_s + (piece.start_s + piece.end_s) / 2 for piece in target.pieces]
    order = np.argsort(starts)
    return split.select(order[(np.searchsorted(starts[order], midpoints) - 1).clip(0)])


@dataclass(frozen=True)
class LearningCurve:
    """A cross-validated metric at increasing training sizes.

    Attributes:
        metric: The metric's name, for display.
        piece_counts: The mean number of training pieces in a fold, at each size.
        durations_s: The mean duration of those pieces together.
        values: The metric at each size.
        tolerance: A difference from the last value that is too small to matter.
        higher_is_better: The direction of the metric.
    """

    metric: str
    piece_counts: list[int]
    durations_s: list[float]
    values: list[float]
    tolerance: float
    higher_is_better: bool

    @property
    def sufficient_piece_count(self) -> int | None:
        """The smallest size from which the metric stays within `tolerance`, or None if it still improves at the end."""
        shortfalls = (self.values[-1] - np.array(self.values)) * (1 if self.higher_is_better else -1)
        index = int(np.flatnonzero(shortfalls > self.tolerance).max(initial=-1)) + 1
        return self.piece_counts[index] if index < len(self.values) - 1 else None

    def describe(self) -> str:
        if len(self.values) == 1:
            return "There are too few pieces to train on a fraction of them"
        if self.sufficient_piece_count is None:
            return "The last doubling of the data still helped, so more is likely to help"
        return f"{self.sufficient_piece_count:,} pieces of these conditions do about as well as all"

    def to_table(self) -> Table:
        lines = [
            [count, f"{duration_s:,.1f}", f"{value:.3g}"]
            for count, duration_s, value in zip(self.piece_counts, self.durations_s, self.values)
        ]
        return Table(["training pieces", "seconds", self.metric], lines, f"Learning curve. {self.describe()}")

    def to_dict(self) -> dict[str, Any]:
        return {
            "metric": self.metric,
            "pieces": self.piece_counts,
            "seconds": self.durations_s,
            "values": self.values,
            "sufficient_pieces": self.sufficient_piece_count,
        }


def measure_training_sizes(
    examples: Examples, split: Split, strata: Array, measure: Callable[[Split], float], seed: int
) -> tuple[list[int], list[float], list[float]]:
    """Return `piece_counts`, `durations_s` and `values` of a `LearningCurve`.

    Each fold trains on nested random subsets of its training pieces, and keeps all its test pieces.

    Args:
        examples: The pieces.
        split: The folds.
        strata: Integer codes, ``(pieces,)``. Each subset takes the same fraction of each stratum.
        measure: Cross-validates on a split, and returns the metric.
        seed: Seeds the subsets.
    """
    generator = np.random.default_rng(seed)
    masks = np.array(list(split)).transpose(2, 0, 1)
    ranks = np.zeros(masks.shape[:2])
    sizes = np.zeros(masks.shape[:2])
    for fold, train_mask in enumerate(masks[:, :, 0].T):
        for stratum in set(strata.tolist()):
            indices = generator.permutation(np.flatnonzero(train_mask & (strata == stratum)))
            ranks[indices, fold] = np.arange(len(indices))
            sizes[indices, fold] = len(indices)
    subsets = {}
    for fraction in (*_CURVE_FRACTIONS, 1):
        subset = masks.copy()
        subset[:, :, 0] &= ranks < np.maximum(_MIN_PIECES_PER_STRATUM, np.round(fraction * sizes))
        subsets[round(subset[:, :, 0].sum(axis=0).mean())] = subset
    durations_s = [round(float((examples.durations_s @ subset[:, :, 0]).mean()), 1) for subset in subsets.values()]
    values = [measure(replace(split, fold_names=(), masks=subset)) for subset in subsets.values()]
    return list(subsets), durations_s, values


def find_recording_artifacts(examples: Examples, labels: Array) -> list[str]:
    """Return warnings about duplicate pieces, and about classes that format or padding alone identifies.

    Args:
        examples: The pieces.
        labels: The class of each piece, ``(pieces,)``.
    """
    formats = [examples.formats[examples.clips[piece.clip].source] for piece in examples.pieces]
    silent_fractions = np.array([piece.silent_fraction for piece in examples.pieces])
    warnings = find_duplicates(examples, labels)
    for label in sorted(set(labels.tolist())):
        mask = labels == label
        if mask.all():
            break
        differences = _compare_formats(
            [formats[index] for index in np.flatnonzero(mask)], [formats[index] for index in np.flatnonzero(~mask)]
        )
        if differences:
            warnings.append(
                f"The class {label!r} is given away by its files, which alone have {' and '.join(differences)}. "
                "The model may learn the recorder, not the machine."
            )
        if _compute_auc(silent_fractions[mask], silent_fractions[~mask]) >= _MIN_PADDING_AUC:
            warnings.append(
                f"The class {label!r} is given away by zero padding: {silent_fractions[mask].mean():.0%} of its "
                f"duration is digital silence, against {silent_fractions[~mask].mean():.0%} in the other classes. "
                "The model may learn the padding, not the machine. Trim the silence from the clips."
            )
    return warnings


def _compute_auc(positives: Array, negatives: Array) -> float:
    """Return the probability that a positive exceeds a negative, with ties counted as a half."""
    ordered = np.sort(negatives)
    ranks = np.searchsorted(ordered, positives, "left") + np.searchsorted(ordered, positives, "right")
    return float(ranks.mean() / (2 * len(negatives)))


def find_duplicates(examples: Examples, labels: Array) -> list[str]:
    """Return a warning if some pieces have identical samples. `labels` has a class or value for each piece."""
    indices_by_digest = defaultdict(list)
    for index, piece in enumerate(examples.pieces):
        indices_by_digest[piece.digest].append(index)
    duplicates = [indices for indices in indices_by_digest.values() if len(indices) > 1]
    if not duplicates:
        return []
    clips = map(examples.get_piece_clip, duplicates[0][:2])
    example = " and ".join(f"{os.path.basename(clip.path or 'an array')} at {clip.start_s:g} s" for clip in clips)
    conflict_count = sum(len(set(labels[indices])) > 1 for indices in duplicates)
    effect = f"{conflict_count} of them have conflicting labels." if conflict_count else "They inflate every figure."
    copy_count = sum(map(len, duplicates)) - len(duplicates)
    return [f"{copy_count} pieces are duplicates of others, such as {example}. {effect}"]


def _compare_formats(formats: list[RecordingFormat], other_formats: list[RecordingFormat]) -> list[str]:
    """Describe each property that at least 90% of `formats` have, and at most 10% of `other_formats`."""
    differences = []
    for name, template in {
        "codec": "the codec {}",
        "rate_hz": "a rate of {} Hz",
        "channel_count": "{} channel(s)",
    }.items():
        [(value, count)] = Counter(getattr(entry, name) for entry in formats).most_common(1)
        other_count = sum(getattr(entry, name) == value for entry in other_formats)
        if count >= 0.9 * len(formats) and other_count <= 0.1 * len(other_formats):
            differences.append(template.format(value))
    bandwidths_hz = [entry.bandwidth_hz for entry in formats if entry.bandwidth_hz]
    other_bandwidths_hz = [entry.bandwidth_hz for entry in other_formats if entry.bandwidth_hz]
    if bandwidths_hz and other_bandwidths_hz:
        is_narrower = np.quantile(bandwidths_hz, 0.8) < 0.9 * np.quantile(other_bandwidths_hz, 0.1)
        if is_narrower:
            differences.append(f"no sound above {np.median(bandwidths_hz) / 1000:.1f} kHz")
    return differences
