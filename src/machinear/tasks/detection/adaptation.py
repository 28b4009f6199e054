"""Teaching a detector more normal sound, without the recordings that it first learned from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from machinear.core import Array, Context, InputError, Remedy, feedback
from machinear.dsp.quality import is_dead
from machinear.io.channels import Channel
from machinear.io.clips import Clip
from machinear.runtime import batch
from machinear.runtime.piecewise import map_clip_pieces
from machinear.tasks.base import Table, format_percent
from machinear.tasks.detection.base import ANOMALOUS, NORMAL
from machinear.tasks.detection.data import load_labelled_clips
from machinear.tasks.detection.memory_bank import select_evenly
from machinear.tasks.detection.model import NormalDetector
from machinear.tasks.detection.outliers import find_outliers, record_outliers
from machinear.tasks.detection.sensitivity import SYNTHETIC_FAULTS

MIN_PIECE_COUNT = 3
_RECOMMENDED_DURATION_S = 20.0
_FOLD_COUNT = 3
_MAX_CHECKED_COUNT = 300
_ADJACENT_ENTRY_COUNT = 2  # Entries this close in time are left out when the old sound is checked.
_MIN_RETAINED_FRACTION = 0.6  # Of each known fault's detections, unless half of its pieces are still caught.


@dataclass(frozen=True, eq=False, repr=False)
class Adaptation:
    """The adapted `model`, and for each kind of sound its `pieces` and the fractions flagged `before` and `after`."""

    model: NormalDetector
    figures: dict[str, dict[str, Any]]

    @property
    def table(self) -> Table:
        lines = [
            [name, entry["pieces"], format_percent(entry["before"]), format_percent(entry["after"])]
            for name, entry in self.figures.items()
        ]
        return Table(["sound", "pieces", "flagged before", "flagged after"], lines)

    def __repr__(self) -> str:
        changes = (f"{name} {before} to {after}" for name, _, before, after in self.table.lines)
        return f"Adaptation({', '.join(changes)})"


class _Pieces(NamedTuple):
    values: Array
    contexts: list[Context]
    locations: list[tuple[str | None, float, float]]

    def select(self, indices: Array) -> _Pieces:
        contexts = [self.contexts[index] for index in indices]
        return _Pieces(self.values[indices], contexts, [self.locations[index] for index in indices])


def adapt(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    normal: list[str] | None = None,
    target: str = "label",
    rate_hz: int | None = None,
    channel: Channel = None,
    jobs: int | None = None,
) -> Adaptation:
    """Return a detector that also takes the healthy sound in `X` as normal, with figures from before and after.

    Args:
        model: A detector, frozen or as a fitted estimator.
        X: Recordings, directories, tables or arrays. Faults and rare outliers in them are not learned.
        y: A label for each clip; by default from `target` or from the paths.
        normal: The labels that mean healthy.
        target: The table column that holds the labels.
        rate_hz: The sample rate of arrays.
        channel: The channel to read.
        jobs: The number of cores.

    Raises:
        InputError: If a kind of fault in `X` would then pass, or if the model already passes all the sound.
    """
    model, rate_hz, channel = batch.resolve_model(model, rate_hz, channel)
    if not (isinstance(model, NormalDetector) and model.can_adapt):
        raise InputError("Only a detector of the default recipe, from machinear 0.2 or later, can adapt. Train again.")
    data = load_labelled_clips(X, y, None, normal, rate_hz, target)
    pieces = _extract_pieces(model, data.select_normal()[0], channel, jobs)
    piece_count = len(pieces.values)
    if piece_count < MIN_PIECE_COUNT:
        raise InputError(f"There are only {piece_count} usable pieces of normal sound. Record half a minute of it.")
    if piece_count * model.piece_s < _RECOMMENDED_DURATION_S:
        feedback.note(
            f"{piece_count * model.piece_s:.0f} s of sound may not show all of its variety. Give half a minute."
        )
    outliers = find_outliers(model.memory.features, pieces.values, pieces.contexts, model.piece_s)
    outlier_metadata = record_outliers(outliers, pieces.locations.__getitem__)
    excluded = [outlier.piece for outlier in outliers if not outlier.is_state]
    pieces = pieces.select(np.delete(np.arange(piece_count), excluded))
    flagged_before = _flag(model, pieces.values, pieces.contexts)
    if not flagged_before.any():
        raise InputError(
            f"The model already passes all {len(pieces.values)} pieces, so adapting would change nothing.",
            Remedy("Give the sound that it flags."),
        )
    adapted = model.adapt_to(pieces.values, pieces.contexts)

    trials = {"the new sound, held out": (flagged_before, _flag_held_out(model, pieces))}
    trials["its old normal sound"] = _flag_old_entries(model, adapted)
    for name, probes in zip(SYNTHETIC_FAULTS, model.probes):
        trials[f"planted {name}"] = _flag(model, probes), _flag(adapted, probes)
    fault_trials = []
    for label, clips in data.group_faults().items():
        faults = _extract_pieces(model, clips, channel, jobs)
        before, after = (_flag(detector, faults.values, faults.contexts, (ANOMALOUS,)) for detector in (model, adapted))
        if after.sum() < min(_MIN_RETAINED_FRACTION * before.sum(), len(after) / 2):
            raise InputError(
                f"If this sound were normal, the faults labelled {label!r} would pass: {after.sum()} of their "
                f"{len(after)} pieces would be flagged, and {before.sum()} are now. Check that the sound is healthy."
            )
        fault_trials.append((before, after))
    if fault_trials:
        before, after = map(np.concatenate, zip(*fault_trials))
        trials["the faults given"] = before, after
    figures = {
        name: {"pieces": len(before), "before": float(before.mean()), "after": float(after.mean())}
        for name, (before, after) in trials.items()
        if len(before)
    }
    metadata = model.metadata | outlier_metadata | {"adapted": [*model.metadata.get("adapted", []), len(pieces.values)]}
    return Adaptation(replace(adapted, metadata=metadata), figures)


def _flag(
    model: NormalDetector,
    values: Array,
    contexts: Sequence[Context] | None = None,
    labels: tuple[str, ...] | None = None,
    mask: Array | None = None,
) -> Array:
    """Return the mask of pieces that get one of `labels`, by default any but normal."""
    results = model.predict_from_features(values, contexts, mask)
    return np.array([result.label in labels if labels else result.label != NORMAL for result in results], bool)


def _flag_held_out(model: NormalDetector, pieces: _Pieces) -> Array:
    """Flag each block of `pieces` with the model adapted to the other blocks."""
    flags = []
    for indices in np.array_split(np.arange(len(pieces.values)), _FOLD_COUNT):
        train = pieces.select(np.delete(np.arange(len(pieces.values)), indices))
        test = pieces.select(indices[select_evenly(len(indices), _MAX_CHECKED_COUNT // _FOLD_COUNT)])
        flags.append(_flag(model.adapt_to(train.values, train.contexts), test.values, test.contexts))
    return np.concatenate(flags)


def _flag_old_entries(model: NormalDetector, adapted: NormalDetector) -> tuple[Array, Array]:
    """Flag a sample of the old entries before and after. Only adjacent entries are left out, not whole states."""
    memory = model.memory
    indices = select_evenly(len(memory), _MAX_CHECKED_COUNT)
    contexts = memory.get_contexts()
    contexts = [contexts[index] for index in indices]
    mask = np.abs(np.arange(len(adapted.memory)) - indices[:, None]) > _ADJACENT_ENTRY_COUNT
    before = _flag(model, memory.values[indices], contexts, mask=mask[:, : len(memory)])
    return before, _flag(adapted, memory.values[indices], contexts, mask=mask)


def _extract_pieces(model: NormalDetector, clips: list[Clip], channel: Channel, jobs: int | None) -> _Pieces:
    """Return the pieces that have sound, are whole, and are not clipped."""

    def extract(pieces: Array, rate_hz: int, contexts: Sequence[Context] | None = None) -> list[Any]:
        values = model.extract_features(pieces, rate_hz)
        is_usable = ~is_dead(pieces) & (model.memory.features.split_blocks(values).clipped == 0)
        is_usable &= not model.is_short(pieces, rate_hz)
        return list(zip(values, contexts or [Context()] * len(values), is_usable))

    def iter_usable() -> Iterator[tuple[Array, Context, tuple[str | None, float, float]]]:
        results = map_clip_pieces(
            extract, clips, model.piece_s, model.max_hz, model.resolve_channel(channel), jobs, True
        )
        for clip, clip_results in zip(clips, results):
            for index, (values, context, is_usable) in enumerate(clip_results):
                start_s = round(clip.start_s + index * model.piece_s, 6)
                if is_usable:
                    yield values, context, (clip.path, start_s, round(start_s + model.piece_s, 6))

    usable = list(iter_usable())
    return _Pieces(
        np.array([entry[0] for entry in usable]), [entry[1] for entry in usable], [entry[2] for entry in usable]
    )
