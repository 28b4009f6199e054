"""Loading recordings with their timed events, from label files, tables, exports or Python lists."""

import math
import os
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from machinear.core import Audio, InputError, Remedy, Row, Segment, feedback, normalize_label
from machinear.io.annotations.files import (
    LABEL_SUFFIXES,
    convert_to_segments,
    find_label_candidates,
    find_label_file,
    list_stems,
    read_annotations,
    read_recording_annotations,
    sanitize_stem,
)
from machinear.io.annotations.formats import DEFAULT_LABEL, Annotation
from machinear.io.clips import Clip, find_recordings, make_clip_from_row, resolve_clips
from machinear.io.files import read_text_head
from machinear.io.recordings import Reader
from machinear.io.tables import read_table, resolve_recording_path
from machinear.io.tables.cells import unify_spellings

_MAX_END_TO_GAP_RATIO = 3  # A longer stretch without labels at either end was probably never reviewed.
_MIN_TRIMMED_S = 3.0  # A shorter one is always used.
_HEADER_LENGTH_RELIABILITY = 0.9  # The fraction of its header length that a compressed file is assumed to have.


@dataclass(frozen=True, slots=True)
class LabelledSpan:
    """A span of a recording in which every event is labelled. All times count from the start of the recording."""

    source: str | Audio
    rate_hz: int
    start_s: float
    end_s: float
    events: tuple[Segment, ...]
    group: str | None = None

    @property
    def duration_s(self) -> float:
        return self.end_s - self.start_s

    @property
    def name(self) -> str:
        return self.source if isinstance(self.source, str) else "The sound"

    @property
    def clip(self) -> Clip:
        return Clip(self.source, self.start_s, self.end_s)

    def crop(self, start_s: float, end_s: float) -> LabelledSpan:
        """Return a part of this span, with the events cut to it."""
        events = tuple(
            Segment(max(event.start_s, start_s), min(event.end_s, end_s), event.label)
            for event in self.events
            if event.end_s > start_s and event.start_s < end_s
        )
        return replace(self, start_s=start_s, end_s=end_s, events=events)

    def split(self, every_s: float) -> list[LabelledSpan]:
        """Return this span in equal parts of about `every_s`. A boundary inside an event moves to its end."""
        starts_s = [event.start_s for event in self.events]
        part_count = max(1, round(self.duration_s / every_s))
        boundaries_s = set()
        for time_s in np.linspace(self.start_s, self.end_s, part_count + 1).tolist():
            index = bisect_left(starts_s, time_s)
            boundaries_s.add(max(time_s, self.events[index - 1].end_s) if index else time_s)
        parts = []
        for start_s, end_s in pairwise(sorted(boundaries_s)):
            events = self.events[bisect_left(starts_s, start_s) : bisect_left(starts_s, end_s)]
            parts.append(replace(self, start_s=start_s, end_s=end_s, events=events))
        return parts


@dataclass(frozen=True, slots=True)
class _Entry:
    """A recording with its annotations, which are None if they are in the label file beside it."""

    clip: Clip
    annotations: list[Annotation] | None
    group: str | None = None


def load_labelled_spans(
    inputs: Any, events: Any = None, groups: Any = None, rate_hz: int | None = None
) -> list[LabelledSpan]:
    """Return each recording with its events. One that cannot be used is reported as a failure.

    Args:
        inputs: Recordings, directories, arrays, tables, rows, or exports that name their recordings.
        events: One list of segments for each recording; None reads label files, or the rows.
        groups: One group for each recording; None reads a table's `group`.
        rate_hz: The sample rate of arrays.
    """
    entries = _find_entries(inputs, rate_hz) if events is None else _pair_events(resolve_clips(inputs, rate_hz), events)
    if groups is not None:
        groups = list(groups)
        if len(groups) != len(entries):
            raise InputError(f"There are {len(entries)} recordings but {len(groups)} groups. Give one for each.")
        entries = [replace(entry, group=str(group)) for entry, group in zip(entries, groups)]
    spans = []
    unlabelled_names = []
    for entry in entries:
        path = entry.clip.path
        try:
            label_path = find_label_file(path) if path and entry.annotations is None else None
            annotations = read_recording_annotations(label_path, path) if label_path else entry.annotations
            if annotations is None:
                unlabelled_names.append(path or "The sound")
            else:
                spans.append(_make_span(entry, annotations))
        except InputError as error:
            feedback.report_failure(error)
    if unlabelled_names:
        _report_unlabelled(unlabelled_names, is_fatal=len(unlabelled_names) == len(entries))
    labels = iter(unify_spellings([event.label for span in spans for event in span.events]))
    return [replace(span, events=tuple(replace(event, label=next(labels)) for event in span.events)) for span in spans]


def list_input_files(inputs: Iterable[Path]) -> list[str | Path]:
    """Return every file that `load_labelled_spans` would read, so that no output overwrites one."""
    with feedback.use_listener(feedback.Collector()):
        recordings = [entry.clip.path for entry in _find_entries(inputs, None) if entry.clip.path]
    return [*inputs, *recordings, *filter(None, map(find_label_file, recordings))]


def trim_unlabelled_ends(spans: list[LabelledSpan]) -> list[LabelledSpan]:
    """Remove what lies before the first label or after the last, if it is far longer than the gaps between labels."""
    durations_s = [event.end_s - event.start_s for span in spans for event in span.events]
    if not durations_s:
        return spans
    median_duration_s = float(np.median(durations_s))
    gaps_s = [later.start_s - earlier.end_s for span in spans for earlier, later in pairwise(span.events)]
    min_gap_s, long_gap_s = np.percentile(gaps_s or [3 * median_duration_s], [0, 90]).tolist()
    max_end_s = max(_MAX_END_TO_GAP_RATIO * long_gap_s, median_duration_s, _MIN_TRIMMED_S)
    margin_s = min_gap_s / 2  # An unlabelled event may follow as closely as any two labelled ones do.
    parts = []
    messages = []
    for span in spans:
        start_s = span.start_s
        end_s = span.end_s
        if span.events and span.events[0].start_s - start_s > max_end_s:
            start_s = span.events[0].start_s - margin_s
        if span.events and end_s - span.events[-1].end_s > max_end_s:
            end_s = span.events[-1].end_s + margin_s
        parts.append(span.crop(start_s, end_s))
        if end_s - start_s < span.duration_s:
            messages.append(f"{span.name} is used only from {start_s:.1f} s to {end_s:.1f} s of {span.end_s:.1f} s")
    if messages:
        others = f" (and {len(messages) - 1} more in part)" if len(messages) > 1 else ""
        feedback.note(
            f"{messages[0]}{others}: the rest has no labels, and is left out.",
            Remedy("If nothing happens there, {option} keeps it as background.", "--fully-labelled"),
        )
    return parts


def _report_unlabelled(names: list[str], is_fatal: bool) -> None:
    message = f"{names[0]} and {len(names) - 1} more have" if len(names) > 1 else f"{names[0]} has"
    message += " no label file"
    candidates = find_label_candidates(names[0])
    if candidates:
        message += f" ({candidates[0].name} holds notes or readings, not labels)"
    if is_fatal:
        raise InputError(f"{message}. Export labels beside each recording under its name, as a.txt for a.wav.")
    feedback.note(f"{message}, and will be left out. An empty label file means that nothing happens.")


def _make_span(entry: _Entry, annotations: list[Annotation]) -> LabelledSpan:
    clip = entry.clip
    last_end_s = max((annotation.end_s for annotation in annotations), default=math.inf)
    with Reader(clip.source) as reader:
        frame_count = reader.header_frame_count or 0
        # Counting the frames of a compressed file decodes all of it, which only labels near its end require.
        if reader.has_exact_seek or last_end_s >= _HEADER_LENGTH_RELIABILITY * frame_count / reader.rate_hz:
            frame_count = reader.count_frames()
    duration_s = frame_count / reader.rate_hz
    events = tuple(convert_to_segments(annotations, duration_s))
    span = LabelledSpan(clip.source, reader.rate_hz, 0, duration_s, events, entry.group)
    return span.crop(clip.start_s, min(clip.end_s or math.inf, duration_s))


def _pair_events(clips: list[Clip], events: Any) -> list[_Entry]:
    event_lists = list(events)
    if len(clips) == 1 and all(hasattr(event, "start_s") for event in event_lists):
        event_lists = [event_lists]
    if len(event_lists) != len(clips):
        raise InputError(
            f"There are {len(clips)} recordings but {len(event_lists)} lists of events. Give one for each."
        )
    return [
        _Entry(clip, [_convert_event(event, f"y[{index}], event {number}") for number, event in enumerate(clip_events)])
        for index, (clip, clip_events) in enumerate(zip(clips, event_lists))
    ]


def _convert_event(event: Any, location: str) -> Annotation:
    """Convert a `Segment`, a row or a ``(start, end, label)`` tuple."""
    try:
        if isinstance(event, Mapping):
            event = event["start"], event["end"], event.get("label")
        *times, label = (event.start_s, event.end_s, event.label) if hasattr(event, "start_s") else event
        start_s, end_s = map(float, times)
    except TypeError, ValueError, KeyError:
        raise InputError(f"{location}: an event needs a start, an end and a label, got {event!r}.") from None
    if not 0 <= start_s <= end_s < math.inf:
        raise InputError(f"{location}: the label runs from {start_s:g} s to {end_s:g} s. It must run forwards from 0.")
    return Annotation(start_s, end_s, normalize_label(label) or DEFAULT_LABEL, location)


def _find_entries(inputs: Any, rate_hz: int | None) -> list[_Entry]:
    items = inputs if isinstance(inputs, list | tuple) else [inputs]
    clips = resolve_clips([item for item in items if not _is_export(item)], rate_hz)
    recordings = [clip.path for clip in clips if clip.path]
    entries = [entry for item in filter(_is_export, items) for entry in _read_export(os.fspath(item), recordings)]
    entries += _group_rows([clip for clip in clips if clip.row is not None], "The table", [])
    labelled_sources = {entry.clip.source for entry in entries}
    other_clips = dict.fromkeys(clip for clip in clips if not clip.row and clip.source not in labelled_sources)
    return entries + [_Entry(clip, None) for clip in other_clips]


def _is_export(item: Any) -> bool:
    if not isinstance(item, str | os.PathLike):
        return False
    return Path(item).suffix.lower() in (*LABEL_SUFFIXES, ".jsonl") and not os.path.isdir(item)


def _group_rows(clips: list[Clip], table_name: str, locations: list[str]) -> Iterator[_Entry]:
    """Group a table's rows by recording. A recording that is listed without times has a label file beside it.

    `locations` gives the file and line of each row, or is empty.
    """
    indices_by_source = defaultdict(list)
    for index, clip in enumerate(clips):
        indices_by_source[clip.source].append(index)
    for source, indices in indices_by_source.items():
        annotations = []
        for index in indices:
            clip = clips[index]
            label = (clip.row or {}).get("label")
            location = locations[index] if locations else f"{table_name}, row {index + 1}"
            if clip.end_s is not None:
                annotations.append(_convert_event((clip.start_s, clip.end_s, label), location))
            elif clip.start_s or (isinstance(label, str) and label):
                raise InputError(f"{location}: an event needs an end. For whole clips, train a classifier.")
        group = (clips[indices[0]].row or {}).get("group")
        yield _Entry(Clip(source), annotations or None, None if group in (None, "") else str(group))


def _read_export(path: str, recordings: list[str]) -> Iterator[_Entry]:
    """Read a table, a file that names its recordings, or the label file of one recording, perhaps in `recordings`."""
    try:
        rows = read_table(path)
    except InputError:
        if path.lower().endswith(".jsonl"):
            raise
        return _match_recordings(path, recordings)
    annotations = []
    with suppress(InputError):
        annotations = read_annotations(path)
    if not _is_standard_table(path, rows, annotations):
        return _match_recordings(path, recordings)
    locations = [annotation.location for annotation in annotations] if len(annotations) == len(rows) else []
    return _group_rows([make_clip_from_row(row) for row in rows], path, locations)


def _is_standard_table(path: str, rows: list[Row], annotations: list[Annotation]) -> bool:
    """Return whether `rows` hold all that the file says. If not, it is a labelling tool's export."""
    if any("Selection" in row for row in rows):  # Raven's times are offsets into a sequence of files.
        return False
    if not any("label" in row for row in rows) and any(event.label != DEFAULT_LABEL for event in annotations):
        return False
    # An export may give bare names for recordings in directories below it.
    has_path_heading = re.search(r"(?i)\bpath\b", read_text_head(path)[:1000])
    return bool(has_path_heading) or all(os.path.exists(row["path"]) for row in rows)


def _match_recordings(path: str, given_recordings: list[str]) -> Iterator[_Entry]:
    """Find the recordings of an export's annotations, among `given_recordings` and below its directory."""
    directory = os.path.dirname(os.path.abspath(path))
    recordings = list(dict.fromkeys([*given_recordings, *find_recordings(directory)]))
    by_stem = defaultdict(list)
    by_sanitized_stem = defaultdict(list)
    for recording in recordings:
        by_stem[Path(recording).stem.casefold()].append(recording)
        by_sanitized_stem[sanitize_stem(Path(recording).stem)].append(recording)

    def find_matches(name: str | None) -> list[str]:
        if name is None:
            owners = [
                recording for recording in recordings if find_label_file(recording) == Path(os.path.abspath(path))
            ]
            return owners or (given_recordings if len(given_recordings) == 1 else [])
        direct_path = resolve_recording_path(name, directory)
        if os.path.isfile(direct_path):
            return [direct_path]
        stems = list_stems(name)
        candidates = [by_stem[stem] for stem in stems] + [by_sanitized_stem[sanitize_stem(stem)] for stem in stems]
        return next(filter(None, candidates), [])

    annotations_by_name = defaultdict(list)
    for annotation in read_annotations(path):
        annotations_by_name[annotation.recording].append(annotation)
    for name, annotations in annotations_by_name.items():
        matches = find_matches(name)
        if len(matches) == 1:
            yield _Entry(Clip(matches[0]), annotations)
            continue
        problem = f"{annotations[0].location}: {len(matches) or 'no'} recordings match {name or 'its name'}."
        feedback.report_failure(InputError(f"{problem} Put the one that is meant beside this file."))
