"""A segmenter's training data: the label, group and fold columns of tables, and spans that have no labels."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice, pairwise
from typing import Any

import numpy as np

from machinear.core import OUTLIER, UNKNOWN, InputError, Remedy, Segment, Span, feedback, normalize_label
from machinear.io.annotations.dataset import LabelledSpan, load_labelled_spans
from machinear.io.annotations.proposals import get_proposals_path, select_reviewed_spans
from machinear.io.clips import Clip, resolve_clips
from machinear.io.parallel import map_clips
from machinear.io.recordings import Reader
from machinear.tasks.segmentation.model import SegmenterModel

_EXCLUDED = "(no class)"  # Marks a row without a class while the table is loaded.
_MIN_RUN_EVENTS = 2  # A single detection may be a false positive.
_MAX_RUN_EVENTS = 12  # A run this long is conclusive.
_MAX_PERIOD_RATIO = 3  # Unlabelled events may be this much sparser than labelled ones.
_MIN_SCORE = 0.5  # Only detections that are more likely right than wrong count.
_MIN_SUSPECT_GAP_S = 3.0  # A shorter gap is always background.


@dataclass(frozen=True, slots=True)
class UnlabelledSpan(LabelledSpan):
    """A span whose events, if any, have no labels. It is excluded from training and scoring."""


@dataclass(frozen=True, slots=True)
class FoldSpan(LabelledSpan):
    """A span with its value in the table's `fold` column."""

    fold: str = ""


def select_labelled(spans: Sequence[LabelledSpan]) -> list[LabelledSpan]:
    return [span for span in spans if not isinstance(span, UnlabelledSpan)]


def group_durations(spans: Sequence[LabelledSpan]) -> dict[str, list[float]]:
    """Return the event durations in seconds of each label, with the labels sorted."""
    durations_s = defaultdict(list)
    for span in spans:
        for event in span.events:
            durations_s[event.label].append(event.end_s - event.start_s)
    return dict(sorted(durations_s.items()))


def list_gaps(span: LabelledSpan, intervals: Sequence[LabelledSpan | Segment]) -> list[Span]:
    """Return the parts of `span` outside the sorted `intervals`."""
    edges_s = [span.start_s, *(edge for item in intervals for edge in (item.start_s, item.end_s)), span.end_s]
    return [(start_s, end_s) for start_s, end_s in zip(edges_s[::2], edges_s[1::2]) if end_s > start_s]


def load_spans(
    inputs: Any,
    events: Any,
    groups: Any,
    target: str | None,
    rate_hz: int | None,
    split_recordings: Callable[[list[LabelledSpan]], list[LabelledSpan]],
) -> list[LabelledSpan]:
    """Return `load_labelled_spans` with the class, group and fold of each table row applied.

    Args:
        target: The column that holds the classes. None is `label`, or else `cluster`.
        split_recordings: Separates the spans that have no labels from whole recordings.
    """
    if events is not None:
        return split_recordings(load_labelled_spans(inputs, events, groups, rate_hz))
    items = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    tables = [_read_row_clips(item, rate_hz) for item in items]
    row_clips = [clip for table in tables for clip in table]
    column = _choose_class_column(row_clips, target)
    if column != "label":
        row_clips = [_relabel_clip(clip, column) for clip in row_clips]
        inputs = [*row_clips, *(item for item, table in zip(items, tables) if not table)]
    spans = split_recordings(load_labelled_spans(inputs, None, groups, rate_hz))
    clips_by_source = defaultdict(list)
    for clip in sorted(row_clips, key=lambda clip: clip.start_s):
        clips_by_source[clip.source].append(clip)
    parts = [part for span in spans for part in _split_by_columns(span, clips_by_source[span.source], groups is None)]
    excluded_count = sum(_get_cell(clip, "label") == _EXCLUDED for clip in row_clips)
    if excluded_count:
        feedback.note(
            f"{excluded_count:,} of {len(row_clips):,} rows are left out, because their {column} is empty, "
            f"'{OUTLIER}' or '{UNKNOWN}'."
        )
    return [piece for part in parts for piece in _cut_excluded_events(part)]


def _read_row_clips(item: Any, rate_hz: int | None) -> list[Clip]:
    """Return the rows of `item` if it is a table or a row. `load_labelled_spans` reports any problem."""
    if isinstance(item, np.ndarray) or (isinstance(item, str | os.PathLike) and os.path.isdir(item)):
        return []
    try:
        with feedback.use_listener(feedback.Collector()):
            return [clip for clip in resolve_clips([item], rate_hz) if clip.row is not None]
    except InputError:
        return []


def _get_cell(clip: Clip, column: str) -> str:
    return normalize_label((clip.row or {}).get(column)) or ""


def _choose_class_column(clips: list[Clip], target: str | None) -> str:
    def has_values(column: str) -> bool:
        return any(_get_cell(clip, column) for clip in clips)

    if target not in (None, "label") and not has_values(target):
        columns = ", ".join(dict.fromkeys(column for clip in clips for column in clip.row or ()))
        detail = f"The columns are: {columns}." if clips else "Give a table with path, start, end and that column."
        raise InputError(f"No row has a value in the column {target!r}. {detail}")
    if target is None and has_values("cluster"):
        if not has_values("label"):
            return "cluster"
        remedy = Remedy("To learn the clusters, set {option} to cluster.", "--target")
        feedback.note("The classes come from the table's label column, and not from its cluster column.", remedy)
    return target or "label"


def _relabel_clip(clip: Clip, column: str) -> Clip:
    label = _get_cell(clip, column)
    if label in ("", OUTLIER, UNKNOWN):
        label = "" if clip.end_s is None else _EXCLUDED
    return replace(clip, row=(clip.row or {}) | {"label": label})


def _split_by_columns(span: LabelledSpan, clips: list[Clip], uses_group_column: bool) -> Iterator[LabelledSpan]:
    """Cut `span` midway between consecutive rows that differ in fold or group. `clips` is in time order."""
    if not clips or isinstance(span, UnlabelledSpan):
        yield span
        return

    def get_key(clip: Clip) -> tuple[str, str | None]:
        return _get_cell(clip, "fold"), (_get_cell(clip, "group") or None) if uses_group_column else span.group

    runs = [list(run) for _, run in groupby(clips, get_key)]
    cuts_s = [((before[-1].end_s or before[-1].start_s) + after[0].start_s) / 2 for before, after in pairwise(runs)]
    edges_s = np.clip([span.start_s, *cuts_s, span.end_s], span.start_s, span.end_s).tolist()
    for run, (start_s, end_s) in zip(runs, pairwise(edges_s)):
        if end_s > start_s:
            fold, group = get_key(run[0])
            yield FoldSpan(span.source, span.rate_hz, start_s, end_s, span.crop(start_s, end_s).events, group, fold)


def _cut_excluded_events(span: LabelledSpan) -> list[LabelledSpan]:
    """Turn events without a class into unlabelled spans, since they are not background either."""
    excluded = [_make_unlabelled(span, event.start_s, event.end_s) for event in span.events if event.label == _EXCLUDED]
    return [*(span.crop(*gap) for gap in list_gaps(span, excluded)), *excluded] if excluded else [span]


def split_unlabelled(
    recordings: list[LabelledSpan], train_probe: Callable[[list[LabelledSpan]], SegmenterModel]
) -> list[LabelledSpan]:
    """Separate the long gaps in which a model of the labelled events, from `train_probe`, detects many more.

    In a recording that is under review, everything that has not been reviewed is separated.
    """
    gaps = _find_long_gaps(recordings)
    with feedback.use_listener(feedback.ProgressOnlyListener()):
        reviewed = {
            index: select_reviewed_spans([recording])
            for index, recording in enumerate(recordings)
            if isinstance(recording.source, str) and get_proposals_path(recording.source).is_file()
        }

        def split_at_gaps(unlabelled: set[LabelledSpan]) -> list[LabelledSpan]:
            spans = []
            for index, recording in enumerate(recordings):
                if index in reviewed:
                    spans += reviewed[index]
                    spans += [_make_unlabelled(recording, *gap) for gap in list_gaps(recording, reviewed[index])]
                else:
                    removed = [gap for gap in gaps[index] if gap in unlabelled]
                    spans += [*(recording.crop(*gap) for gap in list_gaps(recording, removed)), *removed]
            return spans

        suspects = [gap for index in range(len(recordings)) if index not in reviewed for gap in gaps[index]]
        confirmed: set[LabelledSpan] = set()
        if suspects:
            labelled = select_labelled(split_at_gaps(set(suspects)))
            model = train_probe(labelled)
            event_count = sum(len(span.events) for span in labelled)
            check = partial(_has_many_events, model, _estimate_period_s(labelled), event_count)
            results = map_clips(check, [gap.clip for gap in suspects], channel=model.resolve_channel(None))
            confirmed = {suspects[index] for index, has_events in results if has_events}
    spans = split_at_gaps(confirmed)
    excluded = [span for span in spans if isinstance(span, UnlabelledSpan)]
    if excluded:
        first = excluded[0]
        others = f", as are {len(excluded) - 1} more such spans" if len(excluded) > 1 else ""
        feedback.note(
            f"{first.name} seems to hold events with no label from {first.start_s:.1f} s to {first.end_s:.1f} s, "
            f"so that span is left out{others}.",
            Remedy("If nothing happens there, {option} keeps it as background.", "--fully-labelled"),
        )
    return spans


def _make_unlabelled(span: LabelledSpan, start_s: float, end_s: float) -> LabelledSpan:
    return UnlabelledSpan(span.source, span.rate_hz, start_s, end_s, (), span.group)


def _find_long_gaps(recordings: Sequence[LabelledSpan]) -> list[list[LabelledSpan]]:
    """Return, for each recording with labels, its gaps that are much longer than is typical between events."""
    median_s = float(np.median([event.end_s - event.start_s for span in recordings for event in span.events] or [0.0]))
    gaps_s = [later.start_s - earlier.end_s for span in recordings for earlier, later in pairwise(span.events)]
    min_gap_s, median_gap_s, long_gap_s = np.percentile(gaps_s or [3 * median_s], [0, 50, 90]).tolist()
    limit_s = max(min(3 * long_gap_s, 10 * median_gap_s), median_s, _MIN_SUSPECT_GAP_S)
    margin_s = min_gap_s / 2  # An unlabelled event may follow as closely as any two labelled ones do.
    long_gaps = []
    for span in recordings:
        padded = [Segment(max(0, item.start_s - margin_s), item.end_s + margin_s, item.label) for item in span.events]
        gaps = list_gaps(span, padded) if padded else []
        long_gaps.append([_make_unlabelled(span, *gap) for gap in gaps if gap[1] - gap[0] > limit_s])
    return long_gaps


def _estimate_period_s(spans: Sequence[LabelledSpan]) -> float:
    """Return the median time between the starts of consecutive events."""
    periods_s = [later.start_s - earlier.start_s for span in spans for earlier, later in pairwise(span.events)]
    return float(np.median(periods_s or [2 * (item.end_s - item.start_s) for span in spans for item in span.events]))


def _has_many_events(model: SegmenterModel, period_s: float, label_count: int, reader: Reader, clip: Clip) -> bool:
    """Return whether `clip` has a run of events at a third of the labelled rate, or half of `label_count` in all."""
    max_period_s = _MAX_PERIOD_RATIO * period_s
    capacity = ((clip.end_s or 0) - clip.start_s) / max_period_s
    run_length = int(np.clip(min(capacity, label_count / 3), _MIN_RUN_EVENTS, _MAX_RUN_EVENTS))
    max_count = max(label_count // 2, run_length + 1)
    detections_s = (row["start"] for row in model.iter_rows(reader, clip) if row["score"] > _MIN_SCORE)
    starts_s = list(islice(detections_s, max_count))
    runs = zip(starts_s, starts_s[run_length - 1 :])
    return len(starts_s) == max_count or any(last - first < max_period_s * (run_length - 1) for first, last in runs)
